"""`diagnose`'s advice, held against tuned comparisons.

python benchmarks/advice.py [FILE]   keeps finished problems in FILE, and goes on from them
"""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from advice_problems import PROBLEMS
from timing import headings, row

import optlab_jax as ol
from optlab_jax.diagnostics import diagnosis

STEPS = 200
SOLVED = 1e-6  # of the first loss; below that, optimizers are equal
CALLS_FOR = {"neither": "sgd", "coupling": "momentum", "scale": "adam", "both": "adam"}


def tuned_losses(problem, stable_rate):
    """Each optimizer's loss after half and all of the steps: tuned for each, then on new seeds."""
    name = "train_loss_history" if problem.metrics else "loss"
    if problem.metrics:
        problem = dataclasses.replace(problem, metrics={"train_loss": problem.error})
    rates = stable_rate * np.geomspace(0.9 / 256, 0.9 * 256, 17)
    heavy_ball, adam = (
        ol.sweep(problem, *x, seeds=4, steps=STEPS, record_every=STEPS // 2, progress=False)[name]
        for x in (
            (ol.sgd, {"learning_rate": rates, "momentum": [0.0, 0.9]}),
            (ol.adam, {"learning_rate": np.geomspace(2.0**-12, 1, 13)}),
        )
    )
    curves = {"sgd": heavy_ball.sel(momentum=0), "momentum": heavy_ball.sel(momentum=0.9)}
    losses = {}
    for optimizer, curve in (curves | {"adam": adam}).items():
        curve = curve.fillna(np.inf).clip(min=SOLVED * float(curve.isel(step=0).mean()))
        best = curve.sel(seed=[0, 1]).mean("seed").argmin("learning_rate")
        losses[optimizer] = curve.isel(learning_rate=best).sel(seed=[2, 3]).mean("seed")[1:]
    return {optimizer: x.values.tolist() for optimizer, x in losses.items()}


def winner(losses):
    """The simplest that no other beats, by half its loss or by its loss in half the steps."""

    def is_beaten(name):
        end = losses[name][1]
        others = (x for other, x in losses.items() if other != name)
        return any(last < end / 2 or max(half, last) < 0.999 * end for half, last in others)

    return next(name for name in losses if not is_beaten(name))


def withheld(problem, advice):
    """What the Hessian would say in place of "unknown", if every loss were taken for quadratic."""
    with mock.patch.object(diagnosis, "_BENT", np.inf):
        return ol.diagnose(problem, seconds=2).advice if advice == "unknown" else None


def score(title, pairs):
    """`pairs` are of an advice and the losses. The guess is the best single answer for them."""
    names = ["sgd", "momentum", "adam"]
    tests = {
        "names the winner": lambda name, losses: name == winner(losses),
        "has the lowest loss": lambda name, losses: (
            losses[name][1] <= 1.001 * min(last for _, last in losses.values())
        ),
    }
    for text, is_right in tests.items():
        right = sum(is_right(CALLS_FOR[advice], losses) for advice, losses in pairs)
        guess, name = max((sum(is_right(n, losses) for _, losses in pairs), n) for n in names)
        row(title, text, f"{right} of {len(pairs)}", f"{guess} ({name})")


def measure(problem):
    found = ol.diagnose(problem, seconds=2)
    losses = tuned_losses(problem, found.stable_rate["gd"])
    return {"advice": found.advice, "withheld": withheld(problem, found.advice), "losses": losses}


if __name__ == "__main__":
    file = Path(sys.argv[1]) if sys.argv[1:] else None
    done = json.loads(file.read_text()) if file and file.exists() else {}
    headings("problem", "sgd", "momentum", "adam", "winner", "advice")
    for name, make in PROBLEMS.items():
        found = done[name] = done.get(name) or measure(make())
        if file:
            file.write_text(json.dumps(done))
        ends = (f"{last:.3g}" for _, last in found["losses"].values())
        row(name, *ends, winner(found["losses"]), found["advice"])
    print()
    headings("advice", "test", "right", "best constant guess")
    for title, field in (("given", "advice"), ("withheld", "withheld")):
        score(title, [(x[field], x["losses"]) for x in done.values() if x[field] in CALLS_FOR])
