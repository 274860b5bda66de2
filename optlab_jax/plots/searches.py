"""The figures of `tune` and `compare`: what each trial scored, and what was chosen."""

import json
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optlab_jax.analysis import stats
from optlab_jax.plots import lines, looks, overview, runs, scales
from optlab_jax.plots.runs import SETTING

type Range = list[Any]  # as in a result's `space`: its kind, then its ends or its choices

_POINTS_SHOWN = 3  # of `over`, each in a row of panels
_BEST: looks.Look = {"marker": "*", "ms": 14, "mec": "black", "mew": 0.6, "ls": "", "zorder": 4}


class _Trials(NamedTuple):
    """One search's trials."""

    settings: list[dict[str, Any]]
    score: np.ndarray
    failed: np.ndarray  # whether any of its runs did
    early: np.ndarray  # whether it was stopped before the end
    best: np.ndarray  # whether it has the setting that was chosen

    def values(self, name: str) -> np.ndarray:
        return np.array([setting[name] for setting in self.settings], object)


def _trials(own: xr.Dataset) -> _Trials:
    own = own.squeeze(SETTING)
    own = own.isel(trial=(own["trial_setting"] != "").values)
    settings, chosen = map(json.loads, own["trial_setting"].values), own["setting"].item()
    score, failed = own["trial_score"].values, own["trial_failed"].values > 0
    steps = own["trial_steps"].values if "trial_steps" in own else np.zeros(len(score))
    early = steps < steps.max(initial=0)
    if own.attrs["tuning_metric"] == "steps" and "trial_steps" in own:
        early = (score >= steps) & (steps < own.attrs["steps"])  # the others got there in time
    best = (own["trial_setting"].values == chosen) & np.isfinite(score)
    best &= steps == steps[best].max(initial=0)
    return _Trials(list(settings), score, failed | ~np.isfinite(score), early, best)


def _scores(
    ax: Axes, x: np.ndarray, trials: _Trials, higher: bool, look: looks.Look, row: int
) -> None:
    """Dots for the trials: hollow if stopped early, and crosses at the edge if they failed."""
    dots: looks.Look = look | {"linestyle": ""}
    hollow: looks.Look = {
        "markerfacecolor": "none",
        "markeredgewidth": 0.7,
        "alpha": 0.5,
        "label": None,
    }
    for which, own in ((trials.early, dots | hollow), (~trials.early, dots)):
        ax.plot(x[which & ~trials.failed], trials.score[which & ~trials.failed], **own)
    ax.plot(x[trials.best], trials.score[trials.best], color=look["color"], **_BEST)
    lines.mark_failed(ax, x[trials.failed], higher, look["color"], row)


def _explain(ax: Axes, each: list[_Trials], higher: bool) -> None:
    """The scale of the scores, and the legend's entries for the kinds of trial."""
    sound = np.concatenate([trials.score[~trials.failed] for trials in each])
    scales.fit_scores(ax, sound, higher)
    if not sound.size:
        looks.say(ax, "Every trial failed.")
    if any(trials.failed.any() for trials in each):
        ax.margins(y=0.08 + 0.04 * len(each))
    if any((trials.early & ~trials.failed).any() for trials in each):
        ax.plot([], [], "o", color="0.3", ms=4, markerfacecolor="none", label="stopped early")
    if any(trials.best.any() for trials in each):
        ax.plot([], [], color="0.3", label="chosen", **_BEST)


def _placed(ax: Axes, direction: scales.Direction, values: np.ndarray, span: Range) -> np.ndarray:
    kind, *ends = span
    if kind == "choice":  # a choice may be a number in one place and its label in another
        values, ends = np.array([looks.shortly(v) for v in values]), [*map(looks.shortly, ends)]
    return scales.place(ax, direction, values, kind, ends)


def _placed_rates(ax: Axes, direction: scales.Direction, values: np.ndarray) -> np.ndarray:
    rates = values.astype(float)
    if not rates.size:
        return rates
    return scales.place(ax, direction, rates, "Log" if rates.min() > 0 else "Linear")


def _chosen_against(ax: Axes, flat: xr.Dataset, name: str, span: Range | None) -> None:
    """The best value of a searched name against the first axis of `over`."""
    axis, *_ = runs.axes_of(flat)
    chosen = [json.loads(setting or "{}").get(name) for setting in flat["setting"].values]
    found = np.array([value is not None for value in chosen])
    values, x = np.array(chosen, object)[found], scales.place(ax, "x", flat[axis].values)
    y = np.full(len(x), np.nan)
    y[found] = _placed(ax, "y", values, span) if span else _placed_rates(ax, "y", values)
    flat = flat.assign({"x of a figure": (SETTING, x), "y of a figure": (SETTING, y)})
    for own, look in lines.lines_of(flat, [k for k in runs.settings(flat) if k != axis]):
        own = own.sortby("x of a figure")
        ax.plot(own["x of a figure"], own["y of a figure"], **look)
    ax.set(xlabel=looks.words(axis), ylabel=looks.words(name))
    looks.titled(ax, f"The best {looks.words(name)}")


def _outcome(ax: Axes, flat: xr.Dataset) -> None:
    """What the chosen settings gave on fresh seeds, against the first axis of `over`."""
    metric, higher = flat.attrs["metric"], bool(flat.attrs["higher_is_better"])
    lines.over_axis(ax, flat, metric, higher, runs.axes_of(flat)[0])
    looks.titled(ax, f"At the best settings\n{lines.spread_words(flat)}")


def _require(result: xr.Dataset, kind: str, call: str) -> xr.Dataset:
    flat = runs.flattened(result)
    if flat.attrs.get("kind") != kind:
        raise ValueError(
            f"This figure needs the result of `{call}`. For a sweep's, use `plots.sweep`; for"
            " `tune`'s, `plots.search`; and for `compare`'s, `plots.comparison`."
        )
    return flat


def search(result: xr.Dataset) -> Figure:
    """The result of `tune`: each trial's score against each searched name.

    A trial that was stopped early is hollow, and has the score of that moment. With `over`, the
    first panels have the result and the best values against its first axis, and the others show
    the trials of up to three of its points. For another point, pass `result.sel(...)`.
    """
    flat = _require(result, "search", "tune")
    space, higher = json.loads(flat.attrs["space"]), bool(flat.attrs["higher_is_better"])
    if not space:
        return overview.sweep(result)
    over, points = runs.settings(flat), flat.sizes[SETTING]
    shown = np.unique(np.linspace(0, points - 1, _POINTS_SHOWN).round().astype(int))
    if points > 1:
        figure, axes = looks.panels(len(space) + 1, len(shown) + 1, (3.9, 3.1))
        (first, *best), *rest = np.reshape(np.array(axes), (len(shown) + 1, -1))
        _outcome(first, flat)
        for ax, (name, span) in zip(best, space.items(), strict=True):
            _chosen_against(ax, flat, name, span)
        for row in rest:
            row[0].set_axis_off()
        homes, rows = [row[0] for row in rest], [row[1:] for row in rest]
    else:
        figure, axes = looks.some_panels(len(space))
        homes, rows = [], [axes]
    for i, (point, row) in enumerate(zip(shown, rows, strict=True)):
        trials = _trials(flat.isel({SETTING: [point]}))
        for ax, (name, span) in zip(row, space.items(), strict=True):
            x = _placed(ax, "x", trials.values(name), span)
            _scores(ax, x, trials, higher, looks.look(1) | {"marker": "o", "label": "trial"}, 0)
            _explain(ax, [trials], higher)
            ax.set(xlabel=looks.words(name), ylabel=looks.words(flat.attrs["tuning_metric"]))
        entries = row[0].get_legend_handles_labels()
        if homes:
            title = looks.setting_words(over.iloc[[point]].to_dict("records")[0])
            homes[i].legend(*entries, title=f"Trials at {title}", loc="right", frameon=False)
        else:
            figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _rate_name(each: list[_Trials]) -> str | None:
    """The name to show a comparison's trials against: the learning rate, or the first number."""
    first = (trials.settings[0].items() for trials in each if trials.settings)
    numbers = [name for setting in first for name, value in setting if isinstance(value, float)]
    return "learning_rate" if "learning_rate" in numbers else next(iter(numbers), None)


def _sensitivity(ax: Axes, flat: xr.Dataset, name: str) -> None:
    """Every optimizer's trials against one name."""
    higher = bool(flat.attrs["higher_is_better"])
    each = [(_trials(own), look) for own, look in lines.lines_of(flat, ["optimizer"])]
    each = [(trials, look) for trials, look in each if trials.settings]
    each = [(trials, look) for trials, look in each if name in trials.settings[0]]
    _placed_rates(ax, "x", np.concatenate([trials.values(name) for trials, _ in each]))
    for row, (trials, look) in enumerate(each):
        x = trials.values(name).astype(float)
        _scores(ax, x, trials, higher, look, row)
        whole = ~trials.failed & ~trials.early
        if not trials.early.any() and (len(trials.settings[0]) == 1 or len(set(x)) <= len(x) / 2):
            rates = np.unique(x[whole])  # of a grid: join the best trial at each
            best = [(max if higher else min)(trials.score[whole & (x == rate)]) for rate in rates]
            ax.plot(rates, best, color=look["color"], linestyle=look["linestyle"])
    _explain(ax, [trials for trials, _ in each], higher)
    ax.set(xlabel=looks.words(name), ylabel=looks.words(flat.attrs["tuning_metric"]))
    looks.titled(ax, "Tuning", beside=True)


def _verdict(ax: Axes, flat: xr.Dataset) -> None:
    """Each optimizer's seeds, beside their centre and its interval."""
    metric, higher = flat.attrs["metric"], bool(flat.attrs["higher_is_better"])
    places = scales.place(ax, "x", [looks.said(str(name)) for name in flat["optimizer"].values])
    for x, (own, look) in zip(places, lines.lines_of(flat, ["optimizer"]), strict=True):
        values = stats.ranked(own, metric, higher_is_better=higher).values.ravel()
        beside = x - np.linspace(0.05, 0.3, len(values))
        ax.plot(beside, values, ".", color=look["color"], alpha=0.4, markersize=4)
        lines.mark_failed(ax, beside[np.isinf(values)], higher, look["color"])
        lines.estimates(ax, [x + 0.1], [stats.centre(values)], **look | {"label": None})
    scales.fit_scores(ax, stats.ranked(flat, metric), higher)
    if stats.failed(flat).all():
        looks.say(ax, "Every run failed.")
    ax.margins(y=0.12)
    ax.set_ylabel(looks.words(metric))
    looks.titled(ax, "Each seed, and the 95% interval")


def comparison(result: xr.Dataset) -> Figure:
    """The result of `compare`: learning curves, each seed's score, and the trials by their rate.

    With `over`, it has the score and the best rate against the first axis. For the curves and the
    trials of one point, pass `result.sel(...)`.
    """
    flat = _require(result, "comparison", "compare")
    metric, higher = flat.attrs["metric"], bool(flat.attrs["higher_is_better"])
    rate = _rate_name([_trials(flat.isel({SETTING: [i]})) for i in range(flat.sizes[SETTING])])
    if runs.axes_of(flat):
        figure, axes = looks.some_panels(1 + (rate is not None))
        _outcome(axes[0], flat)
        if rate:
            _chosen_against(axes[1], flat, rate, None)
        return figure
    curves = {"train_loss" if "train_loss" in flat else "final_loss": False}
    if f"{metric}_history" in flat:
        curves[metric] = higher
    curves = curves if "step" in flat.dims else {}
    figure, axes = looks.some_panels(len(curves) + 1 + (rate is not None))
    for ax, (name, is_higher) in zip(axes, curves.items(), strict=False):
        lines.over_steps(ax, flat, name, is_higher)
        looks.titled(ax, f"Tuned runs\n{lines.spread_words(flat)}")
    _verdict(axes[len(curves)], flat)
    if rate:
        _sensitivity(axes[-1], flat, rate)
    return figure
