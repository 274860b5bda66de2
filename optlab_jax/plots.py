"""Figures. An optimizer has one colour, line and marker throughout, so colour is never needed."""

import json
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optlab_jax.analysis import stats

# Okabe and Ito's colours, which stay apart for the colour-blind.
_LOOKS = [
    ("#000000", "-", "o"),
    ("#0072B2", "--", "s"),
    ("#D55E00", "-", "D"),
    ("#009E73", "-.", "^"),
    ("#CC79A7", (0, (5, 1)), "v"),
    ("#E69F00", (0, (3, 1, 1, 1, 1, 1)), "P"),
    ("#56B4E9", (0, (8, 2)), "X"),
]
_KNOWN = {
    "gd": 0,
    "heavy_ball": 1,
    "sgd": 1,
    "adam": 2,
    "corrected": 2,
    "nesterov": 3,
    "uncorrected": 4,
    "warmup": 5,
    "fixed_momentum": 6,
}


def text(label: object) -> str:
    """A user's label as Matplotlib must be given it to show it as it is."""
    plain = str(label).replace("$", r"\$")
    return " " + plain if plain.startswith("_") else plain  # a legend would hide it


def style(name: str, among: Any = ()) -> dict[str, Any]:
    """The look and label of an optimizer's line. Unknown names `among` those drawn differ."""
    names = [str(other) for other in among] or [name]
    taken = {_KNOWN[other] for other in names if other in _KNOWN}
    free = [i for i in range(len(_LOOKS)) if i not in taken] or [0]
    unknown = [other for other in names if other not in _KNOWN]
    look = _LOOKS[_KNOWN[name] if name in _KNOWN else free[unknown.index(name) % len(free)]]
    line = dict(zip(("color", "linestyle", "marker"), look, strict=True))
    return line | {"markersize": 4, "linewidth": 1.5, "label": text(name)}


def panels(columns: int = 1, rows: int = 1, size: tuple[float, float] = (4.2, 3.4)) -> Any:
    """A figure and the flat list of its axes, apart from pyplot's global state."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="0.92", linewidth=0.6)
        ax.set_axisbelow(True)
    return figure, axes


def label(ax: Axes, title: str, x: str, y: str, log: str = "", **legend: Any) -> None:
    """Title, axis labels and legend. `log` names the logarithmic axes: "x", "y" or "xy"."""
    ax.set(xlabel=x, ylabel=y, **{f"{axis}scale": "log" for axis in log})
    if "x" in log:
        ax.tick_params(axis="x", which="minor", labelbottom=False)  # they would overlap
    ax.set_title(title, loc="left", fontsize=10, fontweight="bold")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize=8, handlelength=3, **legend)


def spread(ax: Axes, values: xr.DataArray, dim: str, **line: Any) -> None:
    """The median over seeds against `dim`, in a band from the 5th to the 95th percentile."""
    low, middle, high = (stats.quantile(values, q) for q in (0.05, 0.5, 0.95))
    (drawn,) = ax.plot(values[dim], middle, markevery=max(1, values.sizes[dim] // 12), **line)
    ax.fill_between(values[dim], low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)


def estimates(ax: Axes, x: Any, values: list[stats.Estimate], **line: Any) -> None:
    """Estimates with their intervals as error bars."""
    value, low, high = np.where(np.isfinite(values), values, np.nan).T
    ax.errorbar(x, value, np.abs([value - low, high - value]), capsize=2, elinewidth=1, **line)


def prediction(ax: Axes, x: Any, y: Any, name: str | None = "theory") -> None:
    """A line from theory: thin, dotted and dark, over the measurement. It is named once."""
    fresh = name not in ax.get_legend_handles_labels()[1]
    ax.plot(x, y, color="0.25", linestyle=":", linewidth=1, zorder=3, label=name if fresh else None)


def _sensitivity(own: xr.Dataset, higher: bool) -> dict[float, tuple[float, float]]:
    """For each rate that was tried, the share of failed runs and the score of its best trial."""
    best: dict[float, tuple[float, float]] = {}
    sign = -1 if higher else 1
    trials = (own[f"trial_{name}"].values for name in ("setting", "failed", "score"))
    for setting, lost, score in zip(*trials, strict=True):
        values = json.loads(setting or "{}")
        numbers = (v for v in values.values() if isinstance(v, float))
        if (rate := values.get("learning_rate", next(numbers, None))) is not None:
            tried = [(lost, score), best.get(rate, (np.inf, 0.0))]
            best[rate] = min(tried, key=lambda trial: (trial[0], sign * trial[1]))
    return dict(sorted(best.items()))


def comparison(result: xr.Dataset) -> Figure:
    """The result of `compare`: learning curves, and each optimizer's sensitivity to its rate."""
    metric, tuned = result.attrs["metric"], result.attrs["tuning_metric"]
    higher, names = bool(result.attrs["higher_is_better"]), result["optimizer"].values
    curves = {"training loss": "train_loss_history" if "train_loss" in result else "loss"}
    if f"{metric}_history" in result and metric != "train_loss":
        curves[metric] = f"{metric}_history"
    figure, (*left, right) = panels(len(curves) + 1)
    for name in names:
        own, look = result.sel(optimizer=name), style(str(name), names)
        for ax, (title, variable) in zip(left, curves.items(), strict=True):
            # After a run has stopped it keeps its last value, or ranks last if it diverged.
            last = own[variable.removesuffix("_history") if variable != "loss" else "final_loss"]
            worst = -np.inf if higher and title == metric else np.inf
            curve = own[variable].fillna(last.where(own["status"] != "diverged", worst))
            spread(ax, curve.sel(step=slice(0, int(own["steps"].max()))), "step", **look)
        if rates := _sensitivity(own, higher):
            lost, score = np.array(list(rates.values())).T
            if not higher and (lost == 0).any():  # a blown-up loss would flatten all the others
                score = np.where(
                    lost > 0, np.minimum(score, 10 * abs(score[lost == 0].max())), score
                )
            right.plot(list(rates), score, **look)
            right.plot(np.array(list(rates))[lost > 0], score[lost > 0], "x", color="0.2", ms=9)
    for ax, (title, variable) in zip(left, curves.items(), strict=True):
        positive = "accuracy" not in title and bool(result[variable].min() > 0)
        rows = variable != "loss" and result.attrs.get("curve_rows")
        sample = f"\n(on at most {rows:,} rows)" if rows else ""
        label(ax, f"Tuned runs: {text(title)}", "step", text(title) + sample, "y" * positive)
    positive = not higher and bool(result["trial_score"].min() > 0)
    label(right, "Tuning (× marks failed runs)", "learning rate", text(tuned), "x" + "y" * positive)
    return figure
