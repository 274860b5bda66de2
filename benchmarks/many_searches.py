"""A search from nothing at each of 100 condition numbers, beside Polyak's formula."""

import time

import numpy as np
from timing import headings, row

import optlab_jax as ol


def main():
    over, rules = {"kappa": np.logspace(1, 4, 100)}, {"seeds": 16, "steps": 5000, "tol": 1e-4}
    space = {"learning_rate": ol.Log(1e-5, 1.0), "momentum": ol.Decay(0.0, 0.999)}
    began = time.perf_counter()
    found = ol.tune(ol.problems.quadratic, ol.sgd, space, over=over, progress=False, **rules)
    seconds = time.perf_counter() - began
    polyak = ol.sweep(
        ol.problems.quadratic, lambda kappa: ol.sgd(**ol.theory.polyak(kappa)), over,
        progress=False, **rules,
    )  # fmt: skip
    ours, theirs = (ol.stats.ranked(x, "steps").median("seed") for x in (found, polyak))
    ratio = ours / theirs
    headings("time", "steps over Polyak's: median", "largest", "values of κ at which it needs more")
    row(f"{seconds:.0f} s", f"{ratio.median():.2f}", f"{ratio.max():.2f}", int((ratio > 1).sum()))


if __name__ == "__main__":
    main()
