"""One batch from start to end.

Its tiles advance in rounds that grow with the step count. After a round, the runs that are still
going are repacked into fewer or narrower tiles, and the others are finished and handed on.
"""

import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine.layout import Batch
from optlab_jax.engine.programs import Programs
from optlab_jax.engine.run import RECORDS_A_CALL, RUNNING, State, as_record

_CALL_SECONDS = 0.2  # the longest that Ctrl-C waits for
_ROUND_CALLS = 10  # a round has at least this many steps, and outlasts this many trips to the host


class Report(NamedTuple):
    """What a worker has done since its last report."""

    progress: float  # in runs
    runs: Batch | None = None  # the runs that have ended
    columns: Mapping[str, np.ndarray] = {}  # and their results


class _Tile(NamedTuple):
    rows: np.ndarray  # its runs, as positions in the batch; any further lanes are padding
    identity: tuple[Any, Any]  # their points and seeds
    state: State


class _Worker:
    def __init__(self, programs: Programs, batch: Batch, device: Any) -> None:
        self.programs, self.batch, self.device = programs, batch, device
        self.layout, self.rules = programs.layout, programs.request.rules
        grid, dtype = programs.request.grid, jnp.result_type(float)
        values = grid.values_at(batch.points)
        self.values = {k: values[k].astype(dtype) for k in programs.run.request.example_point}
        self.seeds = grid.seeds[batch.seeds].astype(np.uint32)
        self.histories = {
            name: np.empty((len(self.seeds), self.rules.records), column.dtype)
            for name, column in as_record(programs.run.finish.result).items()
            if self.rules.records
        }

    def _program(self, name: str, width: int) -> Any:
        return self.programs.get(name, width, self.device).result()

    def _identity(self, rows: np.ndarray, width: int) -> tuple[Any, Any]:
        lanes = np.resize(rows, width)  # padding repeats runs, so it stops when they do
        point, seed = (rows[0] if self.layout.shared == x else lanes for x in ("point", "seed"))
        return {name: values[point] for name, values in self.values.items()}, self.seeds[seed]

    def start(self) -> list[_Tile]:
        width, rows = self.layout.width, np.arange(len(self.seeds))
        self.programs.prepare(self.device)

        def tile(part: np.ndarray) -> _Tile:
            who = self._identity(part, width)
            state = self._program("start", width)(*who)
            opt_state = self._program("prime", width)(*who, state.params)
            return _Tile(part, who, state._replace(opt_state=opt_state))

        return [tile(rows[i : i + width]) for i in rows[::width]]

    def _measure(self, name: str, tile: _Tile, t: int, width: int) -> dict[str, np.ndarray]:
        state = self.programs.run.measured(tile.state)
        results = self._program(name, width)(*tile.identity, state, np.int32(t))
        return {key: np.asarray(column)[: len(tile.rows)] for key, column in results.items()}

    def advance(self, tile: _Tile, t: int, end: int, width: int) -> tuple[_Tile, int]:
        """Move a tile from step t towards `end`, in one call that is short enough to wait for."""
        every, program = self.rules.record_every, self._program("advance", width)
        stride = self.programs.steps_a_call
        until = min(end, t + stride)
        if every is not None and self.programs.calls == "seldom":
            until = min(until, t + every * RECORDS_A_CALL)
        elif every is not None:
            until = min(until, t + every - t % every)
            if t % every == 0:
                measured = self._measure(self.programs.recorder, tile, t, width)
                for name, column in as_record(measured).items():
                    self.histories[name][tile.rows, t // every] = column
        began = time.perf_counter()
        reached, state, records = program(*tile.identity, tile.state, np.int32(t), np.int32(until))
        reached = int(np.asarray(reached).max())
        fitting = int((reached - t) * _CALL_SECONDS / (time.perf_counter() - began))
        self.programs.steps_a_call = max(1, min(fitting, 32 * stride))
        if every is not None and (first := -(-t // every)) < (last := -(-reached // every)):
            for name, column in records.items():
                new = np.asarray(column)[: len(tile.rows), : last - first]
                self.histories[name][tile.rows, first:last] = new
        return tile._replace(state=state), reached

    def cut(self, rows: np.ndarray, state: State, picked: np.ndarray, width: int) -> list[_Tile]:
        """Tiles of the `picked` runs among `rows`, whose states are stacked in `state`."""
        parts = [picked[i : i + width] for i in range(0, len(picked), width)]
        return [
            _Tile(
                rows[part],
                self._identity(rows[part], width),
                jax.tree.map(operator.itemgetter(np.resize(part, width)), state),
            )
            for part in parts
        ]

    def finish(self, tile: _Tile) -> tuple[Batch, dict[str, np.ndarray]]:
        rows, state = tile.rows, tile.state
        if self.rules.tol is not None and np.any(np.asarray(state.first_error) < 0):
            raise ValueError(
                "`tol` is a share of the starting error, but that is negative. Give the Problem"
                " an `error` that is 0 at the solution and positive elsewhere."
            )
        columns = self._measure("finish", tile, self.rules.steps, self.layout.width)
        for name, history in self.histories.items():
            reached = self.rules.recorded_steps <= np.asarray(state.stopped_at)[: len(rows), None]
            columns[name] = np.where(reached, history[rows], np.nan)
        return Batch(self.batch.group, self.batch.points[rows], self.batch.seeds[rows]), columns


def _running(tile: _Tile) -> int:
    return int(np.count_nonzero(np.asarray(tile.state.stopped_at)[: len(tile.rows)] == RUNNING))


def _stack(tiles: list[_Tile]) -> tuple[np.ndarray, State]:
    def join(*leaves: Any) -> np.ndarray:
        pairs = zip(leaves, tiles, strict=True)
        return np.concatenate([np.asarray(leaf)[: len(tile.rows)] for leaf, tile in pairs])

    return np.concatenate([t.rows for t in tiles]), jax.tree.map(join, *(t.state for t in tiles))


def run_batch(programs: Programs, batch: Batch, device: Any) -> Iterator[Report]:
    """Run `batch`, reporting after every call of a program, so that the caller can stop it."""
    worker, layout = _Worker(programs, batch, device), programs.layout
    last, width = programs.request.rules.steps + 1, layout.width
    shortest = last  # without a tolerance there is nothing to repack, and one round will do
    if programs.request.rules.can_converge:
        trips = _ROUND_CALLS * layout.hardware.call_seconds
        shortest = max(_ROUND_CALLS, int(trips / layout.step_seconds(width)))
    # Narrower tiles need another program: compile it once padding has cost this batch its share.
    patience = layout.compile_seconds * min(1.0, 8 * len(batch.seeds) / (layout.tiles * width))
    tiles, t, wasted = worker.start(), 0, 0.0
    while tiles:
        end = min(last, t + max(shortest, t // 8))
        for i, tile in enumerate(tiles):
            now, share = t, len(tile.rows) / last
            while now < end and _running(tiles[i]):
                tiles[i], reached = worker.advance(tiles[i], now, end, width)
                yield Report(share * (reached - now))
                now = reached
            yield Report(share * (end - now))
        running, narrow = sum(map(_running, tiles)), max(1, width // 4)
        if running <= narrow:
            wasted += (end - t) * (layout.step_seconds(width) - layout.step_seconds(narrow))
        t = end
        if wasted > patience:
            width, wasted = narrow, 0.0
        elif -(-running // width) == len(tiles):
            continue
        rows, state = _stack(tiles)
        going = state.stopped_at == RUNNING
        for tile in worker.cut(rows, state, np.flatnonzero(~going), layout.width):
            yield Report(len(tile.rows) * (last - t) / last, *worker.finish(tile))
        tiles = worker.cut(rows, state, np.flatnonzero(going), width)
