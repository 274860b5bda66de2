"""How rows are cut into tiles, and tiles into batches.

A tile is some points by some seeds, vmapped together, so what its runs of one point or one seed
have in common is computed once. A batch is the tiles over which one call of a program loops. The
layout follows from a model of the cost, never from a timing or from `steps`, so a call gives the
same bits every time.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optlab_jax.engine.cost import Cost
from optlab_jax.engine.hardware import Hardware
from optlab_jax.engine.trials import partition

# `python benchmarks/tiles.py` times the other layouts beside the one that these choose.
_OPERATION = 2000  # on a CPU, the fixed cost of an operation, in additions
_PACK = 32  # runs: LLVM unrolls a loop over fewer, in place of vectorising it
_PACKED, _MOST_PACKED = 0.5, 32_000  # the time of packed work, and beyond how much it spills
_WHOLE_LOOP = 16_000  # one run with less work is compiled in one piece: a twentieth of that cost
_REGISTERS = 1000  # one run with less work stays in registers, where it takes a third of the time
_BATCHED = 1.25  # a run takes so much longer under each vmap
_VMAP = 1e5  # what vmap adds to the compiling, spread over a long run's steps
_CACHE_BYTES = 2**20  # a tile whose state is larger runs slower
_WAITING = 0.05  # the share of time lost to a tile's slowest run, each time that its runs double
_BATCHES_A_WORKER, _PACKED_BATCHES = 24, 2  # enough to even out the load
_BATCH_BYTES, _TILE_BYTES = 2**22, 2**28  # of a batch's states, and of all in a CPU's tile
_CONVOLVED_BYTES = 2**23  # in a tile: beyond that, convolving for many runs at once gains nothing
_BATCH_WORK = 4e5  # in one step: enough that calling a program costs little
_MOST_SLOTS = 256

type Shape = tuple[int, int]  # of points and seeds


@dataclasses.dataclass(frozen=True)
class Layout:
    points: int  # in a tile
    seeds: int
    tiles: int  # in a batch
    slots: int  # the records that one call can make
    alone: bool  # whether there are cores without a tile
    packed: bool = False  # whether a tile is any `points` rows, with its runs on the last axis

    @property
    def width(self) -> int:
        return self.points * self.seeds

    def singly(self) -> Layout:
        """The same batch, one run after another."""
        return Layout(1, 1, self.tiles * self.width, self.slots, self.alone)

    def halved(self) -> Layout | None:
        """A layout that takes about half of the memory, if there is one."""
        for name in ("tiles", "slots", "points" if self.points > self.seeds else "seeds"):
            if (size := getattr(self, name)) > 1:
                return dataclasses.replace(self, **{name: -(-size // 2)})  # type: ignore[arg-type]
        return None


class Tile(NamedTuple):
    points: int
    seeds: int
    packed: bool = False

    @property
    def width(self) -> int:
        return self.points * self.seeds


def _count(tile: Tile, shape: Shape) -> int:
    points, seeds = (math.prod(shape), 1) if tile.packed else shape
    return math.ceil(points / tile.points) * math.ceil(seeds / tile.seeds)


def _time(tile: Tile, shape: Shape, cost: Cost, machine: Hardware, uneven: bool) -> float:
    """Of one step of all the runs, in additions."""
    points, seeds, width = tile.points, tile.seeds, tile.width
    rounds = math.ceil(_count(tile, shape) / machine.workers)
    if not machine.is_cpu:  # an accelerator is as fast for many runs as for one, until it is full
        return rounds * (1 + 1e-9 * width)
    if tile.packed:
        return rounds * (width * _PACKED * cost.packed_work + _OPERATION * cost.operations // 20)
    spill = math.log2(max(1, width * cost.state_bytes / _CACHE_BYTES))
    shared = seeds * cost.seed_work + points * cost.point_work + cost.data_work
    own, fixed = width * cost.own_work * (1 + 0.2 * spill), _OPERATION * cost.operations
    if width == 1 and cost.self_contained and own + shared < _WHOLE_LOOP:
        own, fixed = own / 3 if own < _REGISTERS else own, fixed // 20
    shared += cost.apart_work * width * (seeds > 1)
    work = own * _BATCHED ** ((points > 1) + (seeds > 1)) + shared + fixed
    # The runs of one point tend to end nearer to each other than those of one seed.
    waiting = _WAITING * math.log2(points * math.sqrt(seeds)) if uneven else 0
    return rounds * work * (1 + waiting)


def _sides(size: int) -> set[int]:
    """The lengths of the even cuts of `size`, more thinly as they grow in number."""
    parts = {*range(1, 17), *np.geomspace(1, size, 24).astype(int).tolist()}
    return {-(-size // count) for count in parts} | {1}


def extent(rows: np.ndarray, seeds: int) -> Shape:
    """How many points and how many seeds these rows have."""
    points, own = (np.count_nonzero(np.bincount(x)) for x in np.divmod(rows, seeds))
    return int(points), int(own)


def _tile(shapes: Sequence[Shape], cost: Cost, machine: Hardware, uneven: bool) -> Tile:
    widest = machine.memory // cost.peak_bytes if cost.vectorises else 1
    if machine.is_cpu:  # where vmap makes other convolutions twice as slow
        room = _CONVOLVED_BYTES if cost.convolves else _TILE_BYTES
        widest = min(widest, room // cost.peak_bytes) if cost.vmaps_well else 1
    sides = (set().union(*map(_sides, sizes)) for sizes in zip(*shapes, strict=True))
    tiles = [Tile(p, s) for p, s in itertools.product(*sides)]
    tiles += [Tile(_PACK, 1, True)] * (machine.is_cpu and cost.packed_work < _MOST_PACKED)
    times = {
        tile: sum(_time(tile, shape, cost, machine, uneven) for shape in shapes)
        + _VMAP * (machine.is_cpu and tile.width > 1)
        for tile in tiles
        if tile.width <= max(1, widest)
    }
    # Of those that are nearly as fast, the narrowest compiles soonest.
    near = 1.05 * min(times.values()) if machine.is_cpu else min(times.values())
    return min((t for t in times if times[t] <= near), key=lambda t: (t.width, times[t], t))


def choose(
    shapes: Sequence[Shape],
    cost: Cost,
    machine: Hardware,
    uneven: bool,
    records: int,
    left: Shape | None = None,
) -> Layout:
    """One layout for tables of all these shapes, unless it is slow for what is `left` of the first.

    `uneven` is whether the runs can differ in length.
    """
    tile = _tile(shapes, cost, machine, uneven)
    if left is not None and left != shapes[0]:
        # A resumed sweep keeps the tiles of an unbroken one, and so its bits.
        thin = _tile([left], cost, machine, uneven)
        pairs = (tile, left), (thin, left), (tile, shapes[0])
        kept, best, whole = (_time(*pair, cost, machine, uneven) for pair in pairs)
        if kept > max(2 * best, whole / 2):
            tile, shapes = thin, [left]
    counts = [_count(tile, shape) for shape in shapes]
    room = max(1, _BATCH_BYTES // (tile.width * cost.state_bytes))
    slots = max(1, min(records, room, _MOST_SLOTS))
    even = min(counts) // (_BATCHES_A_WORKER * machine.workers)
    cheap = int(_BATCH_WORK / (tile.width * cost.own_work))  # the loop takes long to compile
    if tile.packed and uneven:  # those that go on are gathered from all of a batch's tiles
        even = cheap = math.ceil(min(counts) / (_PACKED_BATCHES * machine.workers))
    tiles = max(1, min(even, room // slots, cheap)) if cost.vectorises else 1
    alone = max(counts) < machine.workers
    return Layout(tile.points, tile.seeds, tiles, slots, alone, tile.packed)


def _tiles(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """A matrix of rows over points and seeds, as tiles. Its edges repeat to fill the last ones."""
    p, s = layout.points, layout.seeds
    padded = np.pad(rows, [(0, -rows.shape[0] % p), (0, -rows.shape[1] % s)], "edge")
    return padded.reshape(-1, p, padded.shape[1] // s, s).swapaxes(1, 2).reshape(-1, p * s)


def batches(rows: np.ndarray, seeds: int, layout: Layout) -> Iterator[np.ndarray]:
    """These rows, of a table with so many seeds, as the lanes of batches. Some may repeat."""
    if layout.packed:  # each batch is a sample of all, so that they take equally long
        tiles = _tiles(rows[:, None], layout)
        count = -(-len(tiles) // layout.tiles)
        yield from (np.resize(tiles[i::count], layout.tiles * layout.width) for i in range(count))
        return
    points, point_of = np.unique(rows // seeds, return_inverse=True)
    wanted = np.zeros((len(points), seeds), bool)
    wanted[point_of, rows % seeds] = True
    packed = np.packbits(wanted, axis=1)
    patterns = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    tiles = np.concatenate(
        [
            _tiles(points[alike, None] * seeds + np.flatnonzero(wanted[alike[0]]), layout)
            for alike in partition(np.arange(len(points)), [patterns])
        ]
    )
    count = -(-len(tiles) // layout.tiles)
    # Runs tend to be longest at one end of an axis. Work inwards, so that none of them comes last.
    for i in range(count):
        first = layout.tiles * (count - 1 - i // 2 if i % 2 else i // 2)
        yield np.resize(tiles[first : first + layout.tiles], layout.tiles * layout.width)
