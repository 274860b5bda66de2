"""The results of a grid's runs as they come in, and the Dataset that they make."""

import contextlib
import gc
import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil

from optlab_jax.engine.grid import Grid
from optlab_jax.engine.layout import Batch
from optlab_jax.engine.request import Request, Rules
from optlab_jax.engine.run import as_record
from optlab_jax.engine.tracing import TracedRun
from optlab_jax.results import mark_failures

if TYPE_CHECKING:
    import xarray as xr

STATUSES = np.array(["converged", "diverged", "max_steps", "pending"])  # `run` has the codes
PENDING = 3
_BYTES_A_RUN = 64  # its status as text, and its place in a batch


class Column(NamedTuple):
    dtype: str
    is_history: bool


def columns_of(
    runs: list[TracedRun], request: Request, metrics: Collection[str] | None
) -> dict[str, Column]:
    """The variables of the result. A metric that only some groups have is NaN in the others."""
    columns = {name: Column("int8", False) for name in ("status", "steps", "final_loss")}
    grid, kept = request.grid, None if metrics is None else {*columns, *metrics}
    taken = {*grid.axes, "optimizer", "seed", "step"}
    if len(taken) < len(grid.axes) + 3:
        raise ValueError("No axis may be named optimizer, seed or step: those are dimensions.")
    for run in runs:
        finals = {k: x for k, x in run.finish.result.items() if kept is None or k in kept}
        histories = as_record(finals) if request.rules.records else {}
        for is_history, results in enumerate((finals, dict(sorted(histories.items())))):
            for name, shape in results.items():
                old = columns.get(name, Column("int8", bool(is_history)))
                if name in taken or old.is_history != is_history:
                    raise ValueError(
                        f"The result would have two things named {name!r}. Rename one."
                    )
                columns[name] = old._replace(dtype=np.promote_types(old.dtype, shape.dtype).name)
    return columns


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Table:
    """One array for each column, over groups, points and seeds (and records)."""

    def __init__(self, grid: Grid, rules: Rules, columns: Mapping[str, Column]) -> None:
        self.grid, self.rules, self.columns = grid, rules, columns
        shapes = {n: grid.shape + (rules.records,) * c.is_history for n, c in columns.items()}
        size = _BYTES_A_RUN * math.prod(grid.shape) + sum(
            math.prod(shapes[name]) * np.dtype(c.dtype).itemsize for name, c in columns.items()
        )
        if size > (free := psutil.virtual_memory().available) * 0.8:
            raise ValueError(
                f"The results would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory"
                " is free. Raise `record_every`, or use fewer seeds, axis values or metrics."
            )
        blank = {"status": PENDING, "steps": 0}
        self.data = {
            n: np.full(shapes[n], blank.get(n, np.nan), c.dtype) for n, c in columns.items()
        }

    def todo(self, group: int) -> np.ndarray:
        return self.data["status"][group] == PENDING

    def add(self, runs: Batch, columns: Mapping[str, np.ndarray]) -> None:
        for name in columns.keys() & self.data.keys():
            self.data[name][runs] = columns[name]

    def empty_dataset(self, attrs: Mapping[str, Any]) -> "xr.Dataset":
        coords = self.grid.coords()
        if self.rules.record_every is not None:
            coords["step"] = self.rules.recorded_steps
        with _collector_paused():  # a first Dataset imports much, and collecting doubles that time
            import xarray as xr

            return xr.Dataset(coords=coords, attrs=attrs)

    def fill(self, dataset: "xr.Dataset") -> "xr.Dataset":
        grid, sizes = self.grid, dataset.sizes
        first = [] if grid.optimizers is None else ["optimizer"]
        stored = [*first, *grid.sizes(False), *grid.sizes(True), "seed"]
        variables = {}
        for name, values in self.data.items():
            dims = stored + ["step"] * self.columns[name].is_history
            values = STATUSES[values] if name == "status" else values
            variables[name] = dims, values.reshape([sizes[dim] for dim in dims])
        return mark_failures(dataset.assign(variables).transpose(*grid.coords(), ...))
