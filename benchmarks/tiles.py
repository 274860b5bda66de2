"""The tile that the plan chooses, beside narrower and wider ones. Compiling does not count.

python benchmarks/tiles.py WORKLOAD ...
"""

import functools
import sys

from sweeps import WORKLOADS
from timing import headings, race, row

import optlab_jax as ol
from optlab_jax.engine import plan

PLANNED = plan._tile


def scaled(factor, seen, shapes, *args):
    """The planned tile, with each side so many times as long."""
    tile = PLANNED(shapes, *args)
    if factor != 1:
        sides = zip(tile[:2], shapes[0], strict=True)
        tile = plan.Tile(*(max(1, min(size, round(side * factor))) for side, size in sides))
    seen[:] = tile
    return tile


def main(names):
    factors = 0, 0.5, 1, 2
    headings("workload", "one run", "half the sides", "as planned", "twice the sides")
    for name in names:
        run, cells = functools.partial(ol.sweep, **WORKLOADS[name](), progress=False), []
        for factor in factors:
            plan._tile = functools.partial(scaled, factor, tile := [])
            (time,) = race(run, rounds=2)
            cells.append(f"{tile[0]} × {tile[1]}{', packed' * tile[2]}: {time:.1f} s")
        row(name, *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
