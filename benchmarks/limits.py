"""How near a sweep comes to the bare arithmetic of its steps. Compiling does not count.

    python benchmarks/limits.py [WORKLOAD ...]

The limit is as many steps with nothing around them: no stopping test, no record and no host. It is
the fastest of several widths of vmap, on a thread for each core.
"""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from sweeps import WORKLOADS
from timing import headings, race, row

import optlab_jax as ol

CORES, SECONDS = os.process_cpu_count(), 0.3
ONE_CORE = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
}


def bare(problem, optimizer, axes, width):
    """The seconds of one run's step, with all cores at work on `width` settings each."""
    points = {name: np.resize(values[:1], width) for name, values in axes.items()}

    def run(point, steps):
        key, rule = jax.random.key(0), optimizer(**point)

        def step(t, carry):
            grads = jax.grad(problem.loss)(carry[0], jax.random.fold_in(key, t))
            updates, state = rule.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        params = problem.init(key)
        return jax.lax.fori_loop(0, steps, step, (params, rule.init(params)))

    program = jax.jit(jax.vmap(run, (0, None)), compiler_options=ONE_CORE)

    def on_all_cores(steps):
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(lambda _: jax.block_until_ready(program(points, steps)), range(CORES)))

    steps = 1
    while (time := race(functools.partial(on_all_cores, steps), rounds=2)[0]) < SECONDS:
        steps *= 4
    return time / (steps * width * CORES)


def main(names):
    headings("workload", "bare steps", "`sweep`", "its excess")
    for name in names or ("autoencoder", "logistic", "million"):
        work = WORKLOADS[name]()
        run = functools.partial(ol.sweep, **work, progress=False)
        steps, (ours,) = run().steps.sum().item(), race(run, rounds=1)
        pieces = work["problem"], work["optimizer"], work["axes"]
        runs = work["seeds"] * np.prod([len(values) for values in work["axes"].values()])
        limit = steps * min(bare(*pieces, width) for width in (1, 12, 48) if width < runs)
        row(name, f"{limit:.1f} s", f"{ours:.1f} s", f"{ours / limit - 1:+.0%}")


if __name__ == "__main__":
    main(sys.argv[1:])
