"""Every interface, on a small and a large input."""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from optlab_jax.experiments import NAMES
from timing import headings, python, race, row, seconds

import optlab_jax as ol

IMPORTS = """
from timeit import timeit
print(timeit("import optax", number=1), timeit("import optlab_jax as ol; ol.adam(0.1)", number=1))
"""
rng = np.random.default_rng(0)
optlab = functools.partial(python, "-m", "optlab_jax")


def classifier(widths, examples, features):
    data = rng.random((examples, features)), rng.integers(0, widths[-1], examples)
    return ol.from_flax(ol.networks.MLP(widths), data, data, batch_size=128)


def starting():
    theirs, ours = np.min([list(map(float, python("-c", IMPORTS).split())) for _ in range(5)], 0)
    row("`import optlab_jax` and `ol.adam`", f"{ours / theirs:.0%} on top of `import optax`", "")
    for command in ("--help", "list"):
        row(f"`optlab {command}`", f"{race(lambda c=command: optlab(c), rounds=3)[0]:.2f} s", "")


def experiments():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for name in NAMES:
            times = (
                seconds(optlab, "run", name, "--quick", "--out", small),
                seconds(optlab, "run", name, "--out", large),
            )
            row(f"`optlab run {name}`: `--quick`, full", *(f"{t:.0f} s" for t in times))
        row(
            "`optlab report` of those",
            *(f"{seconds(optlab, 'report', x):.1f} s" for x in (small, large)),
        )


def own_model():
    grids = {
        name: (getattr(ol, name), {"learning_rate": np.geomspace(1e-4, 0.1, 7)})
        for name in ("sgd", "adam")
    }
    options = {"seeds": 16, "steps": 500, "progress": False, "show": False}
    small, medium = classifier([32, 3], 200, 13), classifier([128, 128, 10], 10_000, 256)
    times = (seconds(ol.compare, problem, grids, **options) for problem in (small, medium))
    row("`compare`, 88 runs of 500 steps: 550, 51,000 parameters", *(f"{t:.0f} s" for t in times))
    times = (
        seconds(ol.diagnose, problem) for problem in (small, classifier([768, 512, 10], 5000, 784))
    )
    row("`diagnose`: 550, a million parameters", *(f"{t:.1f} s" for t in times))


def trainer(problem, optimizer, read):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, t):
        params, state = carry
        grads = jax.grad(problem.loss)(params, jax.random.fold_in(jax.random.key(0), t))
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = problem.init(jax.random.key(0))
    carry = [params, optimizer.init(params)]

    def hundred_steps():
        for t in range(100):
            carry[:] = step(tuple(carry), jnp.int32(t))
        read(jax.block_until_ready(carry)[1])

    return hundred_steps


def monitoring():
    costs = []
    for tokens, width, rounds in ((8, 32, 200), (32, 96, 20)):
        data = rng.random((512, tokens * 8)), rng.integers(0, 10, 512)
        problem = ol.from_flax(
            ol.networks.Transformer(10, tokens, 2, width, 4 * width), data, batch_size=32
        )
        adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        loops = trainer(problem, adam, id), trainer(problem, ol.monitor(adam), ol.readings)
        plain, watched = np.transpose([list(map(seconds, loops)) for _ in range(rounds)])
        costs.append(f"{np.median(watched / plain) - 1:+.0%}")  # single rounds differ by as much
    row("`monitor`, read every 100 steps: transformer of width 32, 96", *costs)


def statistics_and_files():
    found = []
    for points in (10, 1000):
        kappa = np.geomspace(10, 100, points)
        result = ol.sweep(
            ol.problems.quadratic,
            ol.sgd(0.01),
            {"kappa": kappa},
            seeds=1000,
            steps=50,
            progress=False,
        )
        losses = ol.stats.ranked(result, "final_loss")
        flat = losses.values.ravel()
        with tempfile.TemporaryDirectory() as folder:
            work = [
                functools.partial(ol.stats.slope, losses, "kappa"),
                functools.partial(ol.stats.paired, flat, flat[::-1]),
                functools.partial(ol.results.save, folder, "r", result),
                functools.partial(xr.load_dataset, Path(folder, "r.nc")),
            ]
            found.append([f"{seconds(each):.2f} s" for each in work])
    for name, *times in zip(
        ("`stats.slope`", "`stats.paired`", "saving", "loading"), *found, strict=True
    ):
        row(f"{name}: 10,000, a million runs", *times)


def main():
    headings("interface", "small", "large")
    for part in (starting, experiments, own_model, monitoring, statistics_and_files):
        part()


if __name__ == "__main__":
    main()
