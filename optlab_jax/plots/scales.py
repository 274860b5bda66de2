"""The scale that suits some values: linear, logarithmic, a decay's, or a list of choices."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from optlab_jax.plots import looks

type Direction = Literal["x", "y"]

_MOST_TICKS = 7
_WIDE = 20  # the ratio of the largest value to the smallest from which a scale is logarithmic


def _memory(decay: ArrayLike) -> np.ndarray:
    return -np.log10(np.maximum(1 - np.asarray(decay), 1e-16))


def _decay(memory: ArrayLike) -> np.ndarray:
    return 1 - 10.0 ** -np.asarray(memory)


def is_wide(values: ArrayLike) -> bool:
    """Whether measured values are best shown by their logarithm. Some may be exactly 0."""
    values = np.asarray(values, float)
    positive = values[np.isfinite(values) & (values > 0)]
    if not positive.size or (values[np.isfinite(values)] < 0).any():
        return False
    return bool(positive.max() > _WIDE * positive.min())


def fit_scores(ax: Axes, values: ArrayLike, higher: bool) -> None:
    """Make y logarithmic for a loss that spans much, and linear near 0 if noise takes it below."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if higher or not values.size:
        return
    if is_wide(values):
        ax.set_yscale("log")
    elif 0 < _WIDE * -values.min() < values.max():
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(-values.min())))


def kind_of(values: np.ndarray) -> str:
    """The kind of range on which an axis's values are spaced most evenly."""
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        return "choice"
    values = np.unique(values).astype(float)
    if len(values) < 3:
        return "choice"
    spaced = {"Linear": values}
    if values[0] > 0:
        spaced["Log"] = np.log(values)
    if values[0] >= 0 and 0.9 <= values[-1] < 1:
        spaced["Decay"] = _memory(values)
    even = np.linspace(0, 1, len(values))
    off = {kind: np.abs((x - x[0]) / np.ptp(x) - even).mean() for kind, x in spaced.items()}
    kind = min(off, key=lambda kind: off[kind] * (1 if kind == "Linear" else 1.5))
    is_lopsided = off[kind] > 0.2 and len(values) <= _MOST_TICKS  # such as 0, 1e-4, 1e-3, 1e-2
    return "choice" if is_lopsided else kind


def _round_ticks(low: float, high: float) -> np.ndarray:
    """Round numbers from `low` to `high`, evenly spaced in their logarithm."""
    for steps in ((1,), (1, 3), (1, 2, 5), range(1, 10)):
        powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
        ticks = np.outer(powers, steps).ravel()
        if len(ticks := ticks[(ticks > 0.999 * low) & (ticks < 1.001 * high)]) >= 3:
            return ticks[:: -(-len(ticks) // _MOST_TICKS)]
    return np.array([low, high])


def place(
    ax: Axes,
    direction: Direction,
    values: ArrayLike,
    kind: str | None = None,
    span: Sequence[object] | None = None,
) -> np.ndarray:
    """Give an axis its scale and ticks, and return where on it the values lie.

    `span` is the ends of a range, or all the choices. By default the values tell it and the kind.
    """
    values = np.asarray(values)
    if values.dtype == object:
        values = np.array(values.tolist())
    kind, axis = kind or kind_of(values), getattr(ax, f"{direction}axis")
    if kind == "choice":
        given = np.sort(values) if values.dtype.kind in "fiu" else values
        choices = list(dict.fromkeys([*(span or ()), *given.tolist()]))
        names = [looks.text(looks.shortly(choice)) for choice in choices]
        is_crowded = direction == "x" and len(names) * max(map(len, names), default=0) > 52
        slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axis.set_ticks(range(len(names)), names, **slant)
        ax.set(**{f"{direction}lim": (-0.5, max(1, len(names)) - 0.5)})
        where = {choice: i for i, choice in enumerate(choices)}
        return np.array([where[value] for value in values.tolist()], float)
    ends = np.array(span or [np.nanmin(values), np.nanmax(values)], float)
    set_scale = getattr(ax, f"set_{direction}scale")
    if kind == "Log":
        set_scale("log")
        axis.set_minor_formatter(ticker.NullFormatter())
        if ends[0] < ends[1] < 100 * ends[0]:
            axis.set_ticks(ticks := _round_ticks(*ends), [f"{tick:.3g}" for tick in ticks])
    elif kind == "Decay":
        set_scale("function", functions=(_memory, _decay))
        axis.set_ticks(ticks := 1 - _round_ticks(*1 - ends[::-1]), [f"{t:.8g}" for t in ticks])
    if span:
        low, high = axis.get_transform().transform(ends)
        padded = np.array([low, high]) + (high - low) * np.array([-0.04, 0.04])
        ax.set(**{f"{direction}lim": axis.get_transform().inverted().transform(padded)})
    return values.astype(float)


def name_cells(ax: Axes, direction: Direction, centres: np.ndarray) -> None:
    """A tick for each of a few cells. Round ones would name values that no run had, or can have."""
    axis = getattr(ax, f"{direction}axis")
    if len(centres) <= _MOST_TICKS and axis.get_ticklocs().tolist() != centres.tolist():
        axis.set_ticks(centres, [looks.shortly(centre) for centre in centres.tolist()])
        axis.set_minor_locator(ticker.NullLocator())


def edges(ax: Axes, direction: Direction, centres: np.ndarray) -> np.ndarray:
    """The borders of cells around sorted `centres`, halfway between them on the axis's scale."""
    scale = getattr(ax, f"{direction}axis").get_transform()
    at = scale.transform(centres)
    at = np.pad(at, 1, "reflect", reflect_type="odd") if len(at) > 1 else at + np.arange(-1, 2)
    return scale.inverted().transform((at[1:] + at[:-1]) / 2)
