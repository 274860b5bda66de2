"""How runs are cut into tiles, and tiles into batches.

A tile is one vmapped program's worth of runs. Its runs may share their point or their seed, which
is then computed once; or, if points are few, it holds every point for each of several seeds. A
batch is the tiles that one worker takes from start to end. The layout is chosen from a model of the
cost, never from a timing, so a call gives the same bits every time.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from optlab_jax.engine.request import Rules
from optlab_jax.engine.survey import Cost

Shared = Literal["point", "seed", "seeds"] | None
Calls = Literal["each step", "each record", "seldom"]  # how often `advance` comes back to the host

_MIB = 2**20
_MAX_TILES_A_BATCH = 32
_MAX_BATCH_BYTES = 32 * _MIB
_BATCHES_A_WORKER = 4  # enough to even out the load; with more, a batch has little to repack


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What one worker is like."""

    workers: int
    cache_bytes: float  # a tile whose state is larger runs slower
    memory_bytes: float  # what a tile may take
    operation_seconds: float  # the fixed cost of each operation
    addition_seconds: float
    call_seconds: float  # a trip to the host
    is_cpu: bool = False


def hardware(devices: Sequence[Any]) -> Hardware:
    if devices[0].platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return Hardware(
            max(cores or 1, len(devices)), 2 * _MIB, 256 * _MIB, 8e-9, 5e-11, 1e-4, True
        )
    memory = devices[0].memory_stats() or {}
    free = memory.get("bytes_limit", 8192 * _MIB) - memory.get("bytes_in_use", 0)
    return Hardware(len(devices), math.inf, free / 4, 1e-6, 1e-12, 1e-3)


@dataclasses.dataclass(frozen=True)
class Layout:
    shared: Shared
    width: int
    cost: Cost
    hardware: Hardware
    tiles: int
    points: int = 1  # in the grid
    waiting: float = 0.0  # the share of extra time in which runs wait for a tile's slowest

    @property
    def unfolds(self) -> bool:
        """Whether the step's convolutions become matrix products."""
        machine = self.hardware
        return machine.is_cpu and 0 < self.cost.patch_bytes <= machine.cache_bytes

    @property
    def steps_singly(self) -> bool:
        """Whether a larger one makes it faster to come back to the host after every step."""
        machine = self.hardware
        return machine.is_cpu and self.cost.patch_bytes > machine.cache_bytes

    def calls(self, rules: Rules) -> Calls:
        """Records that are few are made between calls, so that `advance` need not compile them."""
        if self.steps_singly:
            return "each step"
        trips = 3 * rules.records * self.tiles * self.hardware.call_seconds
        spare = 0.3 * self.compile_seconds + 0.1 * self.total_seconds(rules.steps, rules.records)
        return "each record" if trips <= spare or self.unfolds else "seldom"

    def over(self, todo: np.ndarray) -> "Layout":
        """The same tiles for other runs."""
        tiles = int(np.sum(-(-_families(todo, self.shared) // self.width)))
        return dataclasses.replace(self, tiles=tiles)

    def step_seconds(self, width: int) -> float:
        """The estimated time of one step of a tile."""
        cost, machine = self.cost, self.hardware
        seeds = {"seed": 1, "seeds": width / self.points}.get(self.shared or "", width)
        spill = max(1.0, width * cost.state_bytes / machine.cache_bytes)
        work = (
            width * cost.own_work * (1 + 0.1 * math.log2(spill))
            + cost.seed_work * seeds
            + cost.point_work * (1 if self.shared == "point" else width)
            + cost.data_work
        )
        fixed = cost.operations * machine.operation_seconds
        trip = machine.call_seconds if self.steps_singly else 0.0
        return fixed + trip + work * machine.addition_seconds

    @property
    def seconds(self) -> float:
        """The estimated time of one step of all the runs."""
        rounds = math.ceil(self.tiles / self.hardware.workers)
        return rounds * self.step_seconds(self.width) * (1 + self.waiting)

    @property
    def compile_seconds(self) -> float:
        """The estimated time to compile one program."""
        return 0.1 + 5e-4 * self.cost.code

    def total_seconds(self, steps: int, measurings: int) -> float:
        """The estimated time in which all the runs take `steps`, and are measured so often."""
        runs = math.ceil(self.tiles / self.hardware.workers) * self.width
        measuring = runs * self.cost.measuring_work * self.hardware.addition_seconds
        return steps * self.seconds + measurings * measuring


def _families(todo: np.ndarray, shared: Shared) -> np.ndarray:
    """The sizes of the sets of runs that may share a tile."""
    sizes = np.atleast_1d(todo.sum(axis={"point": 1, "seed": 0}.get(shared or "")))
    return sizes[sizes > 0]


def _candidates(
    todo: np.ndarray, cost: Cost, machine: Hardware, can_converge: bool
) -> Iterator[Layout]:
    options: list[Shared] = ["seed", "point", None]
    if cost.seed_work and not can_converge and np.all(todo == todo[0]):  # never repacked
        options.append("seeds")
    for shared in options:
        unit = len(todo) if shared == "seeds" else 1
        widest = max(1, int(machine.memory_bytes // cost.peak_bytes)) // unit
        sizes, counts = np.unique(_families(todo, shared) // unit, return_counts=True)
        cuts = np.concatenate([np.arange(1, 17), np.geomspace(16, sizes[-1] + 16, 48)]).astype(int)
        for units in set(np.minimum(-(-sizes[-1] // cuts), widest).tolist()) - {0}:
            tiles = int(counts @ -(-sizes // units))
            # A tile of one seed spans part of the grid, over which the runs' lengths differ.
            waiting = 0.5 * (units - 1) / len(todo) if can_converge and shared == "seed" else 0.0
            yield Layout(shared, units * unit, cost, machine, tiles, len(todo), waiting)


def _best(candidates: Iterable[Layout], seconds: Callable[[Layout], float]) -> Layout:
    timed = [(seconds(layout), layout) for layout in candidates]
    least = min(time for time, _ in timed)
    # Of those that are nearly as fast, narrow tiles wait least for their slowest run.
    near = ((time, layout) for time, layout in timed if time <= 1.05 * least)
    return min(near, key=lambda pair: (pair[1].width, pair[0]))[1]


def choose(
    todo: np.ndarray, cost: Cost, machine: Hardware, can_converge: bool, whole: Layout | None = None
) -> Layout:
    """The layout for the runs marked in `todo`, a mask over points and seeds.

    `whole` is the layout for all of them, if that is settled.
    """

    def best(mask: np.ndarray) -> Layout:
        return _best(_candidates(mask, cost, machine, can_converge), lambda x: x.seconds)

    whole = whole or best(np.ones_like(todo))
    if todo.all():
        return whole
    # A resumed sweep keeps the program of an unbroken one, and so its bits, unless that is slow.
    layout = best(todo)
    if whole.shared == "seeds" and np.any(todo != todo[0]):
        return layout
    kept = whole.over(todo).seconds <= max(2 * layout.seconds, whole.seconds / 2)
    return whole if kept else layout


def common(
    shapes: Sequence[tuple[int, int]], cost: Cost, machine: Hardware, rules: Rules
) -> Layout | None:
    """One layout for several grids of points and seeds, unless one for each repays compiling."""
    masks = [np.ones(shape, bool) for shape in shapes]

    def seconds(layout: Layout) -> float:
        return sum(layout.over(mask).seconds for mask in masks)

    each = (x for mask in masks for x in _candidates(mask, cost, machine, rules.can_converge))
    one = _best((layout for layout in each if layout.shared != "seeds"), seconds)
    apart = sum(choose(mask, cost, machine, rules.can_converge).seconds for mask in masks)
    if rules.steps * (seconds(one) - apart) > one.compile_seconds:
        return None
    return dataclasses.replace(one, tiles=sum(one.over(mask).tiles for mask in masks))


class Batch(NamedTuple):
    """Runs of one group, as positions among the grid's points and seeds."""

    group: int
    points: np.ndarray
    seeds: np.ndarray


def batches(group: int, todo: np.ndarray, layout: Layout, can_converge: bool) -> list[Batch]:
    """Cut the runs into batches. If their lengths can differ, each has tiles to repack."""
    tiles = 1
    if can_converge:
        for_balance = todo.sum() // (layout.width * _BATCHES_A_WORKER * layout.hardware.workers)
        for_memory = _MAX_BATCH_BYTES // (layout.width * layout.cost.state_bytes)
        tiles = max(1, min(for_balance, for_memory, _MAX_TILES_A_BATCH))
    size = tiles * layout.width
    by_seed = layout.shared in ("seed", "seeds")
    points, seeds = np.nonzero(todo.T)[::-1] if by_seed else np.nonzero(todo)
    ends = np.cumsum(_families(todo, layout.shared)).tolist()
    cut = [
        Batch(group, points[i : min(i + size, end)], seeds[i : min(i + size, end)])
        for start, end in zip([0, *ends], ends, strict=False)
        for i in range(start, end, size)
    ]
    # Runs tend to be longest at one end of an axis. Work inwards, so that none of them comes last.
    return [cut[~(i // 2) if i % 2 else i // 2] for i in range(len(cut))]
