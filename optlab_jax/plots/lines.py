"""Curves with their spread over seeds, error bars, and lines from theory."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from optlab_jax import checks
from optlab_jax.analysis import stats
from optlab_jax.plots import looks, runs, scales
from optlab_jax.plots.runs import SETTING

_MOST_LINES = 16
_BLOWN_UP = 100  # times its start, above which a curve leaves the panel


def _held(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Runs that have stopped keep their last value, for as long as any other goes on."""
    known = values.notnull()
    last = known * xr.DataArray(np.arange(values.sizes[dim]), dims=dim)
    index = np.maximum.accumulate(last.values, axis=last.get_axis_num(dim))
    held = values.copy(data=np.take_along_axis(values.values, index, values.get_axis_num(dim)))
    return held.where(known.any("seed"))


def spread(ax: Axes, values: xr.DataArray, dim: str, **line: Any) -> None:
    """The median over seeds against `dim`, in a band from the 5th to the 95th percentile.

    Along `step`, a run that has stopped keeps its last value until all have. Along anything else,
    NaN ranks last. Where the band takes in an infinite value, it runs out of the panel.
    """
    if bool(values.isnull().any()):
        is_time = "step" in values.coords and values["step"].dims == (dim,)
        values = _held(values, dim) if is_time else values.fillna(np.inf)
    x = values[dim].values
    low, middle, high = (stats.quantile(values, q).values for q in (0.05, 0.5, 0.95))
    line.setdefault("markevery", max(1, len(x) // 12))
    (drawn,) = ax.plot(x, middle, **line)
    ends, shown = np.array([low, high], float), np.isfinite(middle)
    low, high = np.where(np.isinf(ends), middle, ends)
    band = ax.fill_between(x, low, high, shown.tolist(), color=drawn.get_color(), alpha=0.2, lw=0)
    if np.isinf(ends[:, shown]).any():  # set afterwards, so that the limits stay
        far = 1e12 * (1 + np.abs(middle[shown]).max())
        low, high = np.where(np.isinf(ends), np.sign(ends) * far, ends)
        band.set_data(ax.convert_xunits(x), low, high, where=shown.tolist())


def estimates(ax: Axes, x: ArrayLike, values: Sequence[stats.Estimate], **line: Any) -> None:
    """Estimates with their intervals as error bars. An arrow says that one has no end."""
    value, low, high = np.array(values, float).reshape(-1, 3).T
    value = np.where(np.isfinite(value), value, np.nan)
    lengths = np.nan_to_num(np.abs([value - low, high - value]), posinf=0)
    bars = ax.errorbar(x, value, lengths, capsize=2, elinewidth=1, **line)
    arrow = {"arrowstyle": "<-", "color": bars.lines[0].get_color(), "shrinkA": 0}
    for end, points in ((low, -22), (high, 22)):
        for at in np.flatnonzero(np.isinf(end) & np.isfinite(value)):
            start = np.ravel(x)[at], value[at]
            ax.annotate("", start, (0, points), textcoords="offset points", arrowprops=arrow)


def prediction(ax: Axes, x: ArrayLike, y: ArrayLike, name: str | None = "theory") -> None:
    """A line from theory: thin, dotted and dark, over the measurement. It is named once."""
    fresh = name not in ax.get_legend_handles_labels()[1]
    ax.plot(x, y, color="0.25", linestyle=":", linewidth=1, zorder=3, label=name if fresh else None)


def mark_failed(ax: Axes, x: ArrayLike, higher: bool, color: ColorType, row: int = 0) -> None:
    """Crosses along the panel's worst edge, in the `row`-th row from it."""
    if not (x := np.asarray(x)).size:
        return
    height = np.full(x.shape, 0.025 + 0.035 * row if higher else 0.975 - 0.035 * row)
    ax.plot(x, height, "x", color=color, markersize=5, transform=ax.get_xaxis_transform())
    if "runs failed" not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], "x", color="0.3", markersize=5, label="runs failed")


def lines_of(flat: xr.Dataset, by: Sequence[str]) -> list[tuple[xr.Dataset, looks.Look]]:
    """The runs of each line, with a look and a label that tell it from the others."""
    count = len(runs.settings(flat)[list(by)].drop_duplicates()) if by else 1
    if count > max(_MOST_LINES, len(list(runs.split(flat, ["optimizer"])))):
        raise ValueError(
            f"These runs would make {count:,} lines, one for each {' and '.join(by)}, and at most"
            f" {_MOST_LINES} can be told apart. Choose some with `.sel`, or use `plots.heatmap`."
        )
    lines = list(runs.split(flat, by))
    names = [setting.get("optimizer") for setting, _ in lines]

    def look(i: int, setting: dict[Hashable, Any]) -> looks.Look:
        if None not in names and len(set(names)) == count:
            return looks.style(str(setting["optimizer"]), names)
        if count <= len(looks.LOOKS):
            return looks.look(i)
        return looks.look(i) | {"color": matplotlib.colormaps["viridis"](0.9 * i / count)}

    return [
        (own, look(i, setting) | {"label": looks.setting_words(setting) or None})
        for i, (setting, own) in enumerate(lines)
    ]


def over_steps(
    ax: Axes, flat: xr.Dataset, name: str, higher: bool, named: Sequence[str] = ()
) -> None:
    """A learning curve for each setting. Its label has the `named` axes, even if they are fixed."""
    records, shown = runs.history(flat, name), []
    for own, look in lines_of(flat, list(runs.settings(flat))):
        # After a run has stopped it keeps its last value, or ranks last if it diverged.
        worst = -np.inf if higher else np.inf
        last = own[name].where(own["status"] != "diverged").fillna(worst)
        curve = own[str(records.name)].fillna(last).squeeze(SETTING, drop=True)
        ended = np.searchsorted(curve["step"].values, int(own["steps"].max()))
        shown.append(curve.isel(step=slice(ended + 1)))
        if named:
            axes = [axis for axis in ("optimizer", *named) if axis in own.coords]
            look["label"] = looks.setting_words({axis: own[axis].item() for axis in axes})
        if lost := int((own["status"] == "diverged").sum()):
            count = f"{lost:,} of {own['status'].size:,} diverged"
            look["label"] = f"{look['label']} ({count})" if look["label"] else count
        spread(ax, shown[-1], "step", **look)
        ax.collections[-1].set_alpha(
            min(0.2, 0.7 / flat.sizes[SETTING])
        )  # many would hide the lines
    values = np.concatenate([curve.values.ravel() for curve in shown])
    start = float(abs(records.isel(step=0)).max())
    top = _BLOWN_UP * start if start > 0 and not higher else np.inf
    scales.fit_scores(ax, np.where(np.isinf(values), np.nan, np.minimum(values, top)), higher)
    if (values[np.isfinite(values)] > top).any():  # or it would flatten all the others
        is_log = ax.get_yscale() == "log"
        least = values[values > (0 if is_log else -np.inf)].min()
        ax.set_ylim(least / 3 if is_log else least - abs(least) / 2, top)
    rows = name != "final_loss" and flat.attrs.get("curve_rows")
    sample = f"\n(on at most {rows:,} rows)" if rows else ""
    ax.set(xlabel="step", ylabel=looks.words("loss" if name == "final_loss" else name) + sample)


def over_axis(ax: Axes, flat: xr.Dataset, name: str, higher: bool, axis: str) -> None:
    """Where the runs ended against one axis, with a line for each value of the others."""
    table, place = runs.settings(flat), "place on the axis"
    labels = flat[axis].values
    if axis == "optimizer":
        labels = np.array([looks.said(each) for each in labels])
    at = xr.DataArray(scales.place(ax, "x", labels), dims=SETTING)
    lines = lines_of(flat.assign({place: at}), [other for other in table if other != axis])
    is_unordered = labels.dtype.kind not in "fiu"
    for row, (own, look) in enumerate(lines):
        own = own.sortby(place)
        x = own[place].values + is_unordered * 0.3 * ((row + 0.5) / len(lines) - 0.5)
        values = stats.ranked(own, name, higher_is_better=higher)
        if is_unordered:
            ends = (stats.quantile(values, q).values for q in (0.5, 0.05, 0.95))
            bars = [stats.Estimate(*each) for each in zip(*ends, strict=True)]
            estimates(ax, x, bars, **look | {"linestyle": ""})
        else:
            alone = {"markevery": 1} if len(x) < 40 else {}
            spread(ax, values.assign_coords({SETTING: x}), SETTING, **look | alone)
        lost = stats.failed(own).any("seed").values
        mark_failed(ax, x[lost], higher, look["color"], row)
    middle = runs.medians(flat, name, higher)
    scales.fit_scores(ax, middle, higher)
    if not np.isfinite(middle).any():
        looks.say(ax, "Most runs failed at every setting.")
    elif stats.failed(flat).any():
        ax.margins(y=0.08 + 0.04 * len(lines))  # room for the crosses
    ax.set(xlabel="" if axis == "optimizer" else looks.words(axis), ylabel=looks.words(name))


def spread_words(flat: xr.Dataset) -> str:
    seeds = flat.sizes["seed"]
    return f"Median of {seeds:,} seeds, and 5% to 95%" if seeds > 1 else "One seed"


def curves(
    result: xr.Dataset,
    name: str | None = None,
    *,
    x: str | None = None,
    higher_is_better: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Curves with their spread over seeds, one for each setting.

    Along `step`, a run that has stopped keeps its last value, and one that diverged ranks last.
    Along an axis every failed run ranks last, and a cross marks its setting.

    Args:
        result: a sweep, or a part of one from `.sel`.
        name: a metric or "loss"; against an axis, also "steps". By default the loss, or against an
            axis `steps` if there was a tolerance.
        x: "step", or an axis. By default "step" if the runs were recorded, else the first axis.
        higher_is_better: whether failed runs rank at the bottom. By default, for an accuracy.
        ax: a panel to draw in. Without it, each optimizer that has several lines gets its own.
    """
    flat = runs.flattened(result)
    axes = runs.axes_of(flat)
    x = x or ("step" if "step" in flat.dims or not axes else axes[0])
    if x not in (known := ["step", *runs.settings(flat)]):
        raise ValueError(f"The runs do not vary in {x!r}. {checks.choices(x, known)}")
    name = name and name.removesuffix("_history")
    name = runs.chosen(
        flat, "final_loss" if name == "loss" or (x, name) == ("step", None) else name
    )
    higher = runs.is_higher_better(flat, name, higher_is_better)
    is_apart = ax is None and x != "optimizer" and bool(set(axes) - {x})
    parts = list(runs.split(flat, ["optimizer"] * is_apart))
    panels = [ax] if ax else looks.some_panels(len(parts))[1]
    for panel, (setting, own) in zip(panels, parts, strict=True):
        own = own.drop_vars(setting)
        if x == "step":
            over_steps(panel, own, name, higher)
        else:
            over_axis(panel, own, name, higher, x)
        looks.titled(
            panel, "\n".join(filter(None, [looks.setting_words(setting), spread_words(flat)]))
        )
    return looks.figure_of(panels[0])
