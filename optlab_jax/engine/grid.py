"""The axes and seeds of a sweep.

Runs that share their optimizer and their static values form a group, which is compiled once. In a
group, a run is a point (one value of each traced axis) and a seed.
"""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optlab_jax import checks

MAX_GROUPS = 1000
MAX_RUNS = 10**9


class Axis(NamedTuple):
    values: Sequence[Any] | np.ndarray  # what the factories are given
    labels: np.ndarray  # the coordinate in the result

    @property
    def traced(self) -> bool:
        return self.labels.dtype.kind == "f"


class Group(NamedTuple):
    optimizer: str | None
    static: dict[str, int]  # a position on each static axis


@dataclasses.dataclass(frozen=True)
class Grid:
    optimizers: list[str] | None  # None for a single optimizer, which has no dimension
    axes: dict[str, Axis]
    seeds: np.ndarray

    def sizes(self, traced: bool) -> dict[str, int]:
        return {n: len(axis.labels) for n, axis in self.axes.items() if axis.traced == traced}

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of groups, points and seeds."""
        groups = len(self.optimizers or [None]) * math.prod(self.sizes(False).values())
        return groups, math.prod(self.sizes(True).values()), len(self.seeds)

    def groups(self) -> list[Group]:
        static = self.sizes(False)
        names: Sequence[str | None] = self.optimizers or [None]
        return [
            Group(name, dict(zip(static, positions, strict=True)))
            for name in names
            for positions in itertools.product(*map(range, static.values()))
        ]

    def group_labels(self, group: Group) -> dict[str, Any]:
        labels = {name: self.axes[name].labels[i].item() for name, i in group.static.items()}
        return labels if group.optimizer is None else {"optimizer": group.optimizer, **labels}

    def values_at(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The traced axes' values at these points."""
        sizes = self.sizes(True)
        positions = np.unravel_index(points, tuple(sizes.values())) if sizes else ()
        return {name: self.axes[name].labels[i] for name, i in zip(sizes, positions, strict=True)}

    def coords(self) -> dict[str, np.ndarray]:
        first = {} if self.optimizers is None else {"optimizer": np.array(self.optimizers)}
        return {
            **first,
            **{name: axis.labels for name, axis in self.axes.items()},
            "seed": self.seeds,
        }


def label(value: Any) -> str:
    """A setting as text that is the same in every process."""
    return str(getattr(value, "__name__", value))


def _is_setting(value: Any) -> bool:
    single = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return single or callable(value) or not isinstance(value, Iterable)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _as_number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _axis(name: str, given: Any) -> Axis:
    if getattr(given, "ndim", 1) != 1:
        raise ValueError(
            f"The axis `{name}` has shape {given.shape}, but must be a flat list of values."
            " Give a factory its data through a closure or functools.partial."
        )
    if hasattr(given, "dtype"):
        values = np.asarray(given).tolist()
    else:
        values = [_plain(v) for v in (sorted(given) if isinstance(given, set) else given)]
    if not values:
        raise ValueError(f"The axis `{name}` is empty. Give it at least one value.")
    kinds = set(map(type, values))
    if str in kinds and kinds & {int, float}:  # YAML reads [0.1, 1e-3] as a number and a text
        values = [_as_number(v) for v in values]
        kinds = set(map(type, values))
    if kinds & {float} and any(isinstance(v, float) and math.isnan(v) for v in values):
        raise ValueError(f"The axis `{name}` holds NaN. Remove it, or mend what computed it.")
    if kinds in ({int}, {bool}, {str}):
        labels = np.array(values)
    elif bool not in kinds and all(issubclass(kind, numbers.Number) for kind in kinds):
        values = labels = np.array(values, np.float64)
    else:
        labels = np.array([label(v) for v in values])
    _refuse_repeats(f"The axis `{name}`", labels)
    return Axis(values, labels)


def _refuse_repeats(what: str, labels: np.ndarray) -> None:
    distinct, counts = np.unique(labels, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"{what} holds {distinct[counts.argmax()]} twice. Give each value once.")


def parse_seeds(seeds: Any, name: str = "seeds") -> np.ndarray:
    """A count or a list of seeds, as an array."""
    if _is_setting(seeds):
        return np.arange(checks.count(name, seeds, most=10**8))
    known = np.atleast_1d(
        checks.number(name, list(seeds), checks.Range(0, 2**32 - 1, "whole numbers below 2³²"))
    )
    if known.ndim != 1 or not known.size or np.any(known % 1):
        raise ValueError(f"`{name}` must be a count, or a list of at least one whole number.")
    _refuse_repeats(f"`{name}`", known.astype(np.int64))
    return known.astype(np.int64)


def parse(optimizers: list[str] | None, axes: Any, seeds: Any) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the scalars among `axes`, which are fixed settings."""
    axes = {} if axes is None else axes
    if not isinstance(axes, Mapping):
        raise TypeError(f"`axes` must be a dict such as {{'kappa': [10.0, 100.0]}}, not {axes!r}.")
    fixed = {name: _plain(value) for name, value in axes.items() if _is_setting(value)}
    for name, value in fixed.items():
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"The setting `{name}` is NaN. Mend what computed it.")
    swept = {name: _axis(name, values) for name, values in axes.items() if name not in fixed}
    grid = Grid(optimizers, swept, parse_seeds(seeds))
    if grid.shape[0] > MAX_GROUPS:
        raise ValueError(
            f"The axes {', '.join(grid.sizes(False))} need {grid.shape[0]:,} compilations, and the"
            f" limit is {MAX_GROUPS:,}. Write numbers as floats, which are traced, or sweep fewer."
        )
    if math.prod(grid.shape) > MAX_RUNS:
        raise ValueError(
            f"This sweep has {math.prod(grid.shape):,} runs, and the limit is {MAX_RUNS:,}."
            " Use fewer seeds or axis values."
        )
    return grid, fixed
