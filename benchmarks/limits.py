"""How near a sweep comes to the bare arithmetic of its steps.

    python benchmarks/limits.py [WORKLOAD ...]

The limit is the steps that the runs needed, with nothing around them: no start, no stopping, no
record and no host. With a tolerance, a step includes its error. They are taken in the fastest of
several tiles of plain JAX, on a thread for each core, in turn with the sweep and for as long.
"""

import functools
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from sweeps import WORKLOADS, begin
from timing import headings, python, race, row, seconds

import optlab_jax as ol
from optlab_jax.engine import cpu

CORES = os.process_cpu_count()
SAMPLE = 30  # the tiles are tried on one step in so many
TILES = (1, 1), (64, 1), (1, 32), (16, 128)  # at most so many settings and seeds
SHOWN = "charges", "eigenvector", "normalised", "quantiles", "denoising", "experts"  # held out
SHOWN += "logistic", "million", "many_seeds"


def bare(work, tile):
    """A function that takes so many steps of a run, shared among the cores and the tile."""
    problem, axes = work["problem"], work["axes"]
    points = {name: np.resize(values[:1], tile[0]) for name, values in axes.items()}

    def run(point, seed, steps):
        optimizer = work["optimizer"](**point)
        _, params, step = begin(problem, optimizer, seed)

        def body(t, carry):
            loss, params, state = step(t, *carry[1:])
            error = problem.error(params) if problem.error else loss
            return jnp.minimum(carry[0], error) if "tol" in work else carry[0], params, state

        return jax.lax.fori_loop(0, steps, body, (jnp.inf, params, optimizer.init(params)))

    def runs(points, seeds, steps):
        if tile == (1, 1):
            return run(*jax.tree.map(lambda x: x[0], (points, seeds)), steps)
        return jax.vmap(jax.vmap(run, (None, 0, None)), (0, None, None))(points, seeds, steps)

    @functools.cache
    def program():
        traced = jax.jit(runs).trace(*args, 0)
        options = cpu.options(traced.jaxpr, alone=False, brief=False, packed=False)
        return traced.lower().compile(options)

    def on_one_core(steps):
        for done in range(0, steps, work["steps"]):
            jax.block_until_ready(program()(*args, min(work["steps"], steps - done)))

    def take(steps):
        program()
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(on_one_core, [steps // (math.prod(tile) * CORES)] * CORES))

    args = points, np.arange(tile[1])
    return take


def measure(name, work):
    """In a fresh process, so that the first call of each side is as a user meets it."""
    run = functools.partial(ol.sweep, **work, progress=False)
    first, steps = seconds(run), run().steps
    shape, total = (steps.size // work["seeds"], work["seeds"]), steps.sum().item()
    loops = [bare(work, tile) for tile in {tuple(map(min, x, shape, strict=True)) for x in TILES}]
    compiling = [seconds(loop, 0) for loop in loops]
    best = np.argmin(race(*(functools.partial(x, total // SAMPLE) for x in loops), rounds=2))
    ours, limit = race(run, functools.partial(loops[best], total), rounds=2)
    cells = [
        (f"{least:.1f} s", f"{found:.1f} s", f"{found / least - 1:+.0%}")
        for least, found in ((limit, ours), (limit + compiling[best], first))
    ]
    row(name, *cells[0], *cells[1])


def main(names):
    headings("workload", "bare steps", "`sweep`", "excess", "compiling too", "`sweep`", "excess")
    for name in names or SHOWN:
        print(python(__file__, "--one", name), end="", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(sys.argv[2], WORKLOADS[sys.argv[2]]())
    else:
        main(sys.argv[1:])
