"""`compare` against the same tuning and runs written by hand, each in a fresh process.

    python benchmarks/comparisons.py [EXAMPLE:STEPS ...]

The hand-written versions are spared what `compare` adds: curves, failures and intervals.
"""

import functools
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from timing import headings, python, row, seconds

import optlab_jax as ol
from optlab_jax.problems.base import gradient, trained, with_trained

CASES = "regression:2000", "convnet:500", "characters:400"
SEEDS, TUNING_SEEDS = np.arange(16), np.arange(100, 104)


def pieces(problem, optimizer):
    def start(rate, seed):
        params = problem.init(jax.random.key(seed))
        return params, optimizer(rate).init(trained(params))

    def step(rate, seed, t, carry):
        key = jax.random.fold_in(jax.random.key(seed), t)
        _, grads, kept = gradient(lambda params: problem.evaluate(params, key), carry[0])
        params = carry[0] if kept is None else carry[0]._replace(state=kept)
        updates, state = optimizer(rate).update(grads, carry[1], trained(params))
        return with_trained(params, optax.apply_updates(trained(params), updates)), state

    return start, step, lambda carry: problem.assess(*carry)[1]


def by_steps(problem, optimizer, steps):
    """One jitted step, called for each setting and seed."""
    start, step, measure = map(jax.jit, pieces(problem, optimizer))

    def run(rate, seed):
        carry = start(rate, seed)
        for t in range(steps):
            carry = step(rate, seed, t, carry)
        return measure(carry)["validation_loss"]

    return lambda rates, seeds: [[run(r, s) for s in seeds.tolist()] for r in rates.tolist()]


def by_vmap(problem, optimizer, steps):
    start, step, measure = pieces(problem, optimizer)

    def run(rate, seed):
        body = functools.partial(step, rate, seed)
        return measure(jax.lax.fori_loop(0, steps, body, start(rate, seed)))["validation_loss"]

    return jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))


def by_hand(how, problem, optimizers, steps):
    for factory, axes in optimizers.values():
        fixed = dict(axes)
        rates = fixed.pop("learning_rate")
        run = how(problem, functools.partial(factory, **fixed), steps)
        best = np.nanargmin(np.mean(run(rates, TUNING_SEEDS), axis=1))
        np.asarray(run(rates[[best]], SEEDS))


def by_compare(problem, optimizers, steps):
    ol.compare(problem, optimizers, seeds=SEEDS, steps=steps, progress=False, show=False)


CONTENDERS = {
    "compare": by_compare,
    "steps": functools.partial(by_hand, by_steps),
    "vmap": functools.partial(by_hand, by_vmap),
}


def main(cases=()):
    headings("example", "steps", "`compare`", "a jitted step in a loop", "one `vmap`")
    for case in cases or CASES:
        ours, *others = (float(python(__file__, "--one", case, c)) for c in CONTENDERS)
        row(*case.split(":"), f"{ours:.0f} s", *(f"{t:.0f} s ({t / ours:.1f}x)" for t in others))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        (name, steps), contender = sys.argv[2].split(":"), CONTENDERS[sys.argv[3]]
        example = runpy.run_path(str(Path(__file__).parents[1] / f"docs/examples/{name}.py"))
        print(seconds(contender, example["problem"], example["optimizers"], int(steps)))
    else:
        main(sys.argv[1:])
