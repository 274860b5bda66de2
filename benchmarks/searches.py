"""`tune` against Optuna, each in a fresh process, compiling included. It needs `optuna`.

    python benchmarks/searches.py [SEARCH ...]

Optuna has 100 trials of TPE, its median pruner, a thread a core, and one compilation for each
choice. Both sides end by scoring their best setting on 8 fresh seeds.
"""

import functools
import json
import os
import sys
import time

import jax
import numpy as np
import optax
from search_problems import SEARCHES
from timing import headings, python, row

import optlab_jax as ol

ROUNDS, SEEDS, REPORTS = 3, 8, 20


def trainer(search):
    """A function of a setting and a seed that yields the score as the run goes on."""
    length = search.steps // REPORTS

    @functools.cache
    def compiled(*choices):
        def optimizer(numbers):
            return search.optimizer(**numbers, **dict(choices), steps=search.steps)

        def start(numbers, seed):
            params = search.init(jax.random.fold_in(jax.random.key(seed), 0))
            return params, optimizer(numbers).init(params)

        def advance(numbers, seed, carry, first):
            def step(t, carry):
                key = jax.random.fold_in(jax.random.key(seed), first + t + 1)
                grads = jax.grad(search.loss)(carry[0], key)
                updates, state = optimizer(numbers).update(grads, carry[1], carry[0])
                return optax.apply_updates(carry[0], updates), state

            carry = jax.lax.fori_loop(0, length, step, carry)
            return carry, search.score(carry[0])

        return jax.jit(start), jax.jit(advance)

    def train(setting, seed):
        numbers = {name: x for name, x in setting.items() if isinstance(x, float)}
        start, advance = compiled(*(x for x in setting.items() if x[0] not in numbers))
        carry = start(numbers, seed)
        for first in range(0, search.steps, length):
            carry, score = advance(numbers, seed, carry, first)
            yield float(np.nan_to_num(score, nan=np.inf))

    return train


def optunas_best(search, train, seed, threads):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def suggest(trial, name, side):
        if isinstance(side, list):
            return trial.suggest_categorical(name, side)
        if isinstance(side, ol.Decay):
            return 1 - trial.suggest_float(name, 1 - side.high, 1 - side.low, log=True)
        return trial.suggest_float(name, side.low, side.high, log=isinstance(side, ol.Log))

    def objective(trial):
        setting = {name: suggest(trial, name, side) for name, side in search.space.items()}
        trial.set_user_attr("setting", setting)
        for i, score in enumerate(train(setting, 1000 + trial.number)):
            trial.report(score, i)
            if trial.should_prune():
                raise optuna.TrialPruned
        return score

    sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.MedianPruner()
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.optimize(objective, 100, n_jobs=threads)
    return study.best_trial.user_attrs["setting"]


def by_optuna(search, seed):
    best = optunas_best(search, train := trainer(search), seed, os.process_cpu_count())
    return np.mean([list(train(best, i))[-1] for i in range(SEEDS)])


def by_tune(search, seed):
    problem = ol.Problem(search.init, search.loss, metrics={"validation_loss": search.score})
    options = {"seeds": SEEDS, "steps": search.steps, "search_seed": seed, "progress": False}
    found = ol.tune(problem, search.optimizer, search.space, **options)
    return found.validation_loss.mean(skipna=False).item()


def main(names):
    headings("search", "Optuna", "`tune`", "ratio", "score, of Optuna's")
    for name in names or SEARCHES:
        rounds = [
            [json.loads(python(__file__, "--one", name, side, i)) for side in ("optuna", "tune")]
            for i in range(ROUNDS)
        ]
        (theirs, their_score), (ours, score) = np.median(rounds, axis=0)
        times = f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.1f}x"
        row(name, *times, f"{score / their_score:.3f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        name, side, seed = sys.argv[2:]
        search, began = SEARCHES[name](), time.perf_counter()
        score = (by_tune if side == "tune" else by_optuna)(search, int(seed))
        print(json.dumps([time.perf_counter() - began, float(score)]))
    else:
        main(sys.argv[1:])
