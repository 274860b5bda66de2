"""What a search may try: ranges, choices and fixed values, as a cube of unit sides."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from optlab_jax import checks
from optlab_jax.engine.axes import Axis, Setting, parse_grid

_EDGE = 0.02  # of a range's length


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, spread evenly on some scale."""

    low: float
    high: float
    _allowed: ClassVar[checks.Range] = checks.FINITE

    def checked(self, name: str) -> Self:
        """With plain floats for ends, as the range of `name`; or an error that names it."""
        kind, ends = type(self).__name__, []
        for end in (self.low, self.high):
            value = checks.number(f"each end of {name}'s {kind} range", end, self._allowed)
            if not isinstance(value, float):
                raise TypeError(f"Each end of `{name}`'s range must be one number, not {end!r}.")
            ends.append(value)
        low, high = ends
        if low == high:
            raise ValueError(f"The range of `{name}` is empty. Widen it, or give {low} as a value.")
        if low > high:
            raise ValueError(f"The range of `{name}` is reversed. Write {kind}({high}, {low}).")
        return type(self)(low, high)

    def at(self, shares: np.ndarray) -> np.ndarray:
        """The values that lie so far along the range."""
        inside = np.clip(self._between(shares), self.low, self.high)
        return np.select([shares <= 0, shares >= 1], [self.low, self.high], inside)

    def _between(self, shares: np.ndarray) -> np.ndarray:
        return self.low + shares * (self.high - self.low)


class Linear(Range):
    """A range for `tune` in which equal differences matter equally, such as a warmup's share."""


class Log(Range):
    """A range for `tune` in which equal factors matter equally, such as a learning rate."""

    _allowed = checks.POSITIVE

    def _between(self, shares: np.ndarray) -> np.ndarray:
        return self.low ** (1 - shares) * self.high**shares


class Decay(Range):
    """A range for `tune` that is log-spaced in 1 − value, such as a momentum from 0.5 to 0.999."""

    _allowed = checks.DECAY

    def _between(self, shares: np.ndarray) -> np.ndarray:
        return 1 - (1 - self.low) ** (1 - shares) * (1 - self.high) ** shares


def _is_ordered(axis: Axis) -> bool:
    return axis.labels.dtype.kind in "fi"


class Space:
    """A `point` has a number from 0 to 1 for each side; a choice has an equal part of its side."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        if not isinstance(given := {} if given is None else given, Mapping):
            raise TypeError(
                "`space` must be a dict such as {'learning_rate': ol.Log(1e-4, 1.0)}, not a"
                f" {type(given).__name__}."
            )
        ranges = {name: x.checked(name) for name, x in given.items() if isinstance(x, Range)}
        for name, x in given.items():
            if isinstance(x, list | tuple) and any(isinstance(each, Range) for each in x):
                raise TypeError(f"`{name}` has a range inside a list. Give the range alone.")
        axes, fixed = parse_grid({k: x for k, x in given.items() if k not in ranges})
        for name, axis in axes.items():
            if _is_ordered(axis):
                order = np.argsort(axis.labels)
                axes[name] = Axis([axis.values[i] for i in order], axis.labels[order])
        self.fixed: Setting = fixed
        self.sides: dict[str, Range | Axis] = {
            name: ranges.get(name) or axes[name] for name in given if name not in fixed
        }
        # For each side, how many choices it has, or 0 for a range.
        self.counts = np.array([len(axes[k].values) if k in axes else 0 for k in self.sides], int)
        self.ordered = np.array([k in ranges or _is_ordered(axes[k]) for k in self.sides], bool)

    @property
    def is_grid(self) -> bool:
        return bool(self.counts.all())

    @property
    def combinations(self) -> int:
        """Of the choices."""
        return math.prod(int(count) for count in self.counts if count)

    def corners(self) -> np.ndarray:
        """Every combination of choices: with all ranges at their low ends, and at their high."""
        sizes = np.maximum(self.counts, 1)
        grid = (np.indices(sizes.tolist()).reshape(len(sizes), self.combinations).T + 0.5) / sizes
        ends = [0.0] if self.is_grid else [0.0, 1.0]
        return np.concatenate([np.where(self.counts, grid, end) for end in ends])

    def _chosen(self, points: np.ndarray) -> np.ndarray:
        return np.minimum((points * self.counts).astype(int), self.counts - 1)

    def snapped(self, points: np.ndarray) -> np.ndarray:
        """The nearest points that are inside, and in the middle of each choice's part."""
        points = np.clip(points, 0, 1).round(7)
        middles = (self._chosen(points) + 0.5) / np.maximum(self.counts, 1)
        return np.where(self.counts, middles, points)

    def features(self, points: np.ndarray) -> np.ndarray:
        """Coordinates in which near points are alike: choices without an order are equally far."""
        columns = [
            points[:, [i]]
            if self.ordered[i]
            else 0.5 * np.eye(self.counts[i])[self._chosen(points)[:, i]]
            for i in range(len(self.sides))
        ]
        return np.concatenate([np.zeros((len(points), 0)), *columns], axis=1)

    def columns(self, points: np.ndarray) -> dict[str, tuple[Axis, np.ndarray]]:
        """For each name an axis, and the position on it of each point."""
        found = {}
        for i, (name, side) in enumerate(self.sides.items()):
            if isinstance(side, Range):
                values, positions = np.unique(side.at(points[:, i]), return_inverse=True)
                found[name] = Axis(values.tolist(), values), positions
            else:
                found[name] = side, self._chosen(points)[:, i]
        return found

    def labels(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {name: axis.labels[at] for name, (axis, at) in self.columns(points).items()}

    def at_edge(self, point: np.ndarray) -> list[str]:
        """The names whose value is at an end of a range, or of a list of numbers."""
        margins = np.where(self.counts, 1 / np.maximum(self.counts, 1), _EDGE)
        near = (np.minimum(point, 1 - point) < margins) & (self.counts != 1)
        return list(itertools.compress(self.sides, near & self.ordered))

    def described(self) -> dict[str, list[Any]]:
        """For JSON."""
        return {
            name: [type(side).__name__, side.low, side.high]
            if isinstance(side, Range)
            else ["choice", *side.labels.tolist()]
            for name, side in self.sides.items()
        }
