"""The results of the trials as they come in, and the Dataset that they make."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optlab_jax import results
from optlab_jax.engine import limits
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.trials import BYTES_A_RUN, Trials
from optlab_jax.importing import preload

if TYPE_CHECKING:
    import xarray as xr

STATUSES = np.array(["converged", "diverged", "max_steps", "pending"])
CONVERGED, DIVERGED, MAX_STEPS, PENDING = range(4)
WAY = "way_to_goal"  # a column on request: the share of the way to the tolerance, on a log scale


class Column(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()  # of one value
    history_of: str | None = None


class Piece(NamedTuple):
    """Some runs of one group, as far as they have got: what workers report, and stores keep."""

    rows: np.ndarray
    columns: dict[str, np.ndarray]  # until the runs have ended, only their histories
    reached: np.ndarray  # the step from which each would go on
    states: np.ndarray | None = None  # a row of bytes for each

    @property
    def ended(self) -> bool:
        return "status" in self.columns

    def take(self, which: np.ndarray) -> Piece:
        columns = {name: column[which] for name, column in self.columns.items()}
        states = None if self.states is None else self.states[which]
        return Piece(self.rows[which], columns, self.reached[which], states)


def concatenated(pieces: Sequence[Piece]) -> Piece:
    """Pieces that have the same columns, as one."""
    rows, columns, reached, states = zip(*pieces, strict=True)
    return Piece(
        np.concatenate(rows),
        {name: np.concatenate([own[name] for own in columns]) for name in columns[0]},
        np.concatenate(reached),
        None if states[0] is None else np.concatenate(states),
    )


def history_name(name: str) -> str:
    return "loss" if name == "final_loss" else f"{name}_history"


def joined(each: Iterable[Mapping[str, Column]]) -> dict[str, Column]:
    """The columns of several groups. What a group lacks, or has less of, will be NaN."""
    columns: dict[str, Column] = {}
    for name, new in (pair for own in each for pair in own.items()):
        old = columns.get(name, new)
        if old.history_of != new.history_of:
            raise ValueError(f"The result would have two things named {name!r}. Rename one.")
        if len(old.shape) != len(new.shape):
            raise ValueError(
                f"The metric {name!r} has the shapes {old.shape} and {new.shape}."
                " Give it as many dimensions at every setting."
            )
        shape = tuple(map(max, old.shape, new.shape, strict=True))
        columns[name] = Column(np.promote_types(old.dtype, new.dtype).name, shape, new.history_of)
    return columns


def columns_for(
    measured: Iterable[Mapping[str, Column]], recorded: bool, metrics: Collection[str] | None
) -> dict[str, Column]:
    """The variables of a result, from what its groups measure, of which `metrics` are kept."""
    kept = {
        name: column
        for name, column in joined(measured).items()
        if metrics is None or name in ("final_loss", *metrics)
    }
    histories = {history_name(name): c._replace(history_of=name) for name, c in kept.items()}
    always = {"status": Column("int8"), "steps": Column("int32")}
    always |= {WAY: Column("float32")} if WAY in (metrics or ()) else {}
    return joined([always, kept, histories if recorded else {}])


@functools.cache
def import_xarray() -> None:
    """With all that a first Dataset imports."""
    preload("xarray")
    import xarray as xr

    xr.Dataset({"x": ("y", [0])}, {"y": [0]})


class Table:
    """An array for each column, with a row for each trial."""

    def __init__(
        self, trials: Trials, rules: Rules, columns: Mapping[str, Column], attrs: dict[str, Any]
    ) -> None:
        self.trials, self.rules, self.columns, self.attrs = trials, rules, columns, attrs
        taken = [*trials.dims, *trials.axes, "step"]
        own_dims = (dim for name in columns for dim in self._own_dims(name))
        for name in {*columns} & {*taken} | {*own_dims} & {*columns, *taken}:
            raise ValueError(f"The result would have two things named {name!r}. Rename one.")
        records = rules.records(int(trials.steps.max()))
        shapes = {
            name: (len(trials), *[records] * bool(column.history_of), *column.shape)
            for name, column in columns.items()
        }
        sizes = (math.prod(shapes[n]) * np.dtype(c.dtype).itemsize for n, c in columns.items())
        limits.require_memory(
            BYTES_A_RUN * len(trials) + sum(sizes),
            "Raise `record_every`, or use fewer seeds, axis values or metrics.",
        )
        blank = {"status": PENDING, "steps": 0}
        self.data = {
            n: np.full(shapes[n], blank.get(n, np.nan), c.dtype) for n, c in columns.items()
        }

    def pending_at(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.data["status"][rows] == PENDING

    def add(self, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        for name in columns.keys() & self.data.keys():
            sizes = columns[name].shape[1:], self.data[name].shape[1:]
            common: list[Any] = [slice(size) for size in map(min, *sizes, strict=True)]
            self.data[name][rows, *common] = columns[name][:, *common]

    def _own_dims(self, name: str) -> list[str]:
        column = self.columns[name]
        return [f"{column.history_of or name}_dim_{i}" for i in range(len(column.shape))]

    def dataset(self) -> "xr.Dataset":
        import xarray as xr

        dims = self.trials.dims
        coords: dict[str, Any] = dims | {
            name: ("point", labels) for name, labels in self.trials.point_coords.items()
        }
        if self.rules.record_every is not None:
            coords["step"] = self.rules.recorded_steps(int(self.trials.steps.max()))
        variables = {}
        for name, values in self.data.items():
            own = ["step"] * bool(self.columns[name].history_of) + self._own_dims(name)
            values = STATUSES[values] if name == "status" else values
            variables[name] = (
                [*dims, *own],
                values.reshape(*map(len, dims.values()), *values.shape[1:]),
            )
        return results.mark_failures(xr.Dataset(variables, coords, self.attrs))
