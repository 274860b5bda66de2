"""How sweeps grow: memory, time, the store and Dask; and `train` beside a hand-written scan."""

import functools
import tempfile

import jax
import numpy as np
import optax
from timing import headings, python, race, row, seconds

import optlab_jax as ol
from optlab_jax.engine import compile, pieces, store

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


def network(width):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((4096, 128)), rng.integers(0, 10, 4096)
    return ol.from_flax(ol.networks.MLP([width, width, 10]), data, batch_size=128)


def scanned(problem, optimizer, steps):
    @jax.jit
    def run(key):
        def step(carry, t):
            grads = jax.grad(problem.loss)(carry[0], jax.random.fold_in(key, t))
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = problem.init(jax.random.fold_in(key, 0))
        carry = jax.lax.scan(step, (params, optimizer.init(params)), np.arange(1, steps + 1))[0]
        return problem.assess(*carry)

    return lambda: jax.block_until_ready(run(jax.random.key(0)))


def training():
    def afresh(run, *args, **kwargs):
        jax.clear_caches()
        compile._executables.clear()
        return seconds(run, *args, **kwargs)

    for width, steps in ((64, 80_000), (1024, 2000)):
        problem, adam = network(width), optax.adam(1e-4)
        run = functools.partial(ol.train, problem, adam, steps=steps, progress=False)
        rounds = [(afresh(scanned(problem, adam, steps)), afresh(run)) for _ in range(2)]
        theirs, ours = np.min(rounds, axis=0)
        times = f"{ours:.1f} s, {theirs:.1f} s ({ours / theirs - 1:+.0%})"
        row(f"`train` and a scan, with compiling: width {width}, {steps:,} steps", times)
    # One checkpoint's whole cost, as a share of the time between two.
    with tempfile.TemporaryDirectory() as folder:
        usual, store.Store.checkpoint_seconds = store.Store.checkpoint_seconds, 0
        written, write = [], pieces.write
        pieces.write = lambda *args: written.append(write(*args))
        extra = afresh(run, store=folder) - ours
        store.Store.checkpoint_seconds, pieces.write = usual, write
    row("checkpoints of that larger network", f"{extra / len(written) / usual:+.1%}")


def cluster():
    import distributed

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(host="127.0.0.1", **options) as client:
        row(
            "first sweep on two new Dask workers", f"{seconds(sweep, 2, 2, 1, client=client):.1f} s"
        )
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
    training()
    cluster()


if __name__ == "__main__":
    main()
