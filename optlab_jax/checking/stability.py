"""How steep a quadratic can it descend at a given rate without blowing up?"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr

from optlab_jax.checking.findings import NOT_APPLICABLE, NOT_CONVERGED, Finding
from optlab_jax.checking.subject import Subject
from optlab_jax.engine.api import sweep
from optlab_jax.problems.base import Problem

NAME = "stable_rate"
LOWEST, HIGHEST = 1e-4, 1e6  # of rate times curvature
POINTS, STEPS = 64, 1000
RATE = 1e-3

_MINIMUM = np.random.default_rng(0).standard_normal((4, 4))


def _problem(probe_curvature: jax.Array) -> Problem:
    def distance(w: jax.Array) -> jax.Array:
        return jnp.linalg.norm(w - _MINIMUM) / 4  # 1 at the start

    return Problem(
        lambda key: jnp.asarray(_MINIMUM + scipy.linalg.hadamard(4)),
        lambda w, key: 0.5 * probe_curvature * jnp.sum((w - _MINIMUM) ** 2),
        distance,
        {"distance": distance},
    )


def measure(subject: Subject) -> list[Finding]:
    # The curvature varies, not the rate: Adam at a rate of 1e6 lands far off, but is not unstable.
    known = subject.rate and subject.setting.get(subject.rate, RATE)
    rate = known or RATE

    def blown(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        axes = {"probe_curvature": products / rate}
        runs = sweep(_problem, subject.at(RATE), axes, seeds=1, steps=STEPS, progress=False)
        lost = (runs["status"] == "diverged").values[:, 0]
        return lost, np.where(lost, np.inf, runs["distance"].values[:, 0])

    products = np.geomspace(LOWEST, HIGHEST, POINTS)
    lost, distance = blown(products)
    curve = xr.DataArray(distance, {"curvature": products / rate}, attrs={"rate": known or 0.0})
    if lost[0]:
        sentence = f"It blows up even on a curvature of {LOWEST / rate:.3g}."
        return [Finding.missing(NAME, float, NOT_CONVERGED, sentence, final_distance=curve)]
    if np.allclose(distance, 1, rtol=1e-12, atol=0):
        sentence = f"It did not move the weights in {STEPS:,} steps."
        return [Finding.missing(NAME, float, NOT_APPLICABLE, sentence)]
    if not lost.any():
        sentence = f"No curvature up to {HIGHEST / rate:.0e} makes it blow up"
        sentence += f" at a rate of {rate:g}." if known else "."
        return [Finding(NAME, math.inf, "no limit", sentence, {"final_distance": curve})]
    closer = np.geomspace(products[lost.argmax() - 1], products[lost.argmax()], POINTS)
    limit = float(closer[blown(closer)[0].argmax() - 1])
    if not known:
        sentence = (
            f"It blows up on a curvature above {limit / rate:.3g}, but has no rate in `space` to"
            " multiply that by."
        )
        return [Finding.missing(NAME, float, NOT_APPLICABLE, sentence, final_distance=curve)]
    sentence = (
        f"It blows up in {STEPS:,} steps once its rate times the curvature passes {limit:.2g}."
    )
    return [Finding(NAME, limit, f"{limit:.2g}", sentence, {"final_distance": curve})]
