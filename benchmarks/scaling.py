"""How sweeps grow: memory, time, the store, and a Dask task."""

import functools
import tempfile

import numpy as np
from timing import headings, python, race, row, seconds

import optlab_jax as ol

PEAK = """
import resource, sys, optlab_jax as ol
ol.sweep(ol.problems.quadratic(10.0, 200_000), ol.adam(0.01), seeds=int(sys.argv[1]), steps=5)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def sweep(points, seeds, steps, **more):
    axes = {"kappa": np.geomspace(10, 1000, points)}
    ol.sweep(
        ol.problems.quadratic, ol.sgd(1e-3), axes, seeds=seeds, steps=steps, progress=False, **more
    )


def stored(*sizes):
    with tempfile.TemporaryDirectory() as folder:
        sweep(*sizes, store=folder)


def cluster():
    import distributed

    from optlab_jax.engine import cluster

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(host="127.0.0.1", **options) as client:
        row(
            "first sweep on two new Dask workers", f"{seconds(sweep, 2, 2, 1, client=client):.1f} s"
        )
        # The same nearly empty runs, one to a batch, as many tasks and as few.
        work = functools.partial(
            ol.sweep,
            ol.problems.quadratic(2.0, 50_000),
            ol.sgd(0.1),
            seeds=500,
            steps=0,
            progress=False,
            client=client,
        )
        usual, times = cluster.TASKS_A_WORKER, []
        for cluster.TASKS_A_WORKER in (250, 5):
            times += race(work, rounds=3)
        cluster.TASKS_A_WORKER = usual
        row("one more Dask task", f"{(times[0] - times[1]) / 490 * 1000:.1f} ms")
        here, there = race(
            *(functools.partial(sweep, 200, 500, 40_000, client=c) for c in (None, client)),
            rounds=1,
        )
        row("a sweep in this process, and on two workers", f"{here:.1f} s, {there:.1f} s")


def main():
    headings("what", "measured")
    few, many = (int(python("-c", PEAK, runs)) for runs in (160, 1600))
    row("peak memory, 1,600 over 160 runs of 200,000 parameters", f"{many / few:.2f}x")
    times = race(*(functools.partial(sweep, points, 1000, 200) for points in (100, 1000)), rounds=2)
    row("100,000 and a million small runs, compiled", f"{times[0]:.2f} s, {times[1]:.2f} s")
    plain, kept = race(
        *(functools.partial(run, 200, 500, 50_000) for run in (sweep, stored)), rounds=2
    )
    row(f"storing a sweep of {plain:.0f} s", f"{kept / plain - 1:+.0%}")
    with tempfile.TemporaryDirectory() as folder:
        first, again = (seconds(sweep, 1000, 1000, 200, store=folder) for _ in range(2))
        row("a million runs into a store, and resumed from it", f"{first:.1f} s, {again:.1f} s")
    cluster()


if __name__ == "__main__":
    main()
