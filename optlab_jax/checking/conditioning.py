"""How do its steps grow with the condition number, when it is tuned at each?"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optlab_jax import theory
from optlab_jax.analysis import stats
from optlab_jax.analysis.spaces import Log, Range
from optlab_jax.analysis.tuning import tune
from optlab_jax.checking import rates
from optlab_jax.checking.findings import NOT_CONVERGED, Finding
from optlab_jax.checking.rates import OptimizerFactory
from optlab_jax.checking.subject import Subject
from optlab_jax.problems.base import Problem
from optlab_jax.problems.synthetic import spectrum

NAME = "kappa_slope"
KAPPAS = np.geomspace(1e2, 1e4, 3)
TOL, STEPS, SEEDS = 1e-2, 40_000, 8
RATE = 1e-3  # for a free rate that cannot be swept
SHRINKINGS = Log(1e-6, 1e6)

_RNG = np.random.default_rng(0)
_ROTATION = np.linalg.qr(_RNG.standard_normal((16, 16)))[0]
_MINIMUM = _RNG.standard_normal((4, 4))  # not at 0, to which weight decay would lead for nothing


def _problem(
    probe_kappa: jax.Array, probe_top: float = 1.0, probe_shrinking: jax.Array | float = 1.0
) -> Problem:
    """A rotated quadratic in a 4 × 4 matrix, whose top curvature is `probe_top`.

    Shrinking its distances and keeping its gradients is as good as multiplying the rate.
    """
    curvature = probe_top * spectrum(probe_kappa) / probe_kappa

    def init(key: jax.Array) -> jax.Array:
        # Equally far along every eigenvector, so that few seeds are enough.
        away = jax.random.rademacher(key, (16,), float) @ _ROTATION.T
        return (away.reshape(4, 4) + _MINIMUM) / probe_shrinking

    def away(w: jax.Array) -> jax.Array:
        return (w * probe_shrinking - _MINIMUM).ravel()

    return Problem(
        init,
        lambda w, key: 0.5 / probe_shrinking * jnp.sum(curvature * (away(w) @ _ROTATION) ** 2),
        lambda w: jnp.linalg.norm(away(w)),
    )


def references(kappas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps of gradient descent and of heavy ball on this problem, at theory's settings."""
    return (
        theory.steps(spectrum(kappas), TOL, **theory.gradient_descent(kappas)),
        theory.steps(spectrum(kappas), TOL, **theory.polyak(kappas)),
    )


def _top(subject: Subject, rate: str) -> float:
    """A curvature at which descent's best rate is among those that may be tried.

    A gentle slope keeps clear of clipping, and a steep one keeps weight decay from moving the
    minimum.
    """
    share = 0.25 if rates.moves_unpulled(subject.at(RATE)) else 0.75
    side = subject.space.sides[rate]
    if isinstance(side, Range):  # heavy ball wants up to four times 1 / curvature
        best = min(float(side.at(np.array(share))), side.high / 5)
    else:
        best = float(np.median(side.labels))
    return 1 / best if best > 0 else 1.0


def _bends(slope: float, last: float) -> bool:
    """Whether the slope between the two largest κ is well above that over all of them."""
    return last > max(0.6, slope + 0.1)


def _meaning(slope: float, last: float, is_fast: bool) -> str:
    if _bends(slope, last):
        return f", but as κ^{last:.2f} from {KAPPAS[-2]:,.0f} on"
    if slope > 0.6:
        return ", as gradient descent's do" if slope >= 0.85 else ", between √κ and κ"
    if not is_fast:
        return ", but only because it is slow at a small κ too"
    return ": it turns κ into √κ" if slope >= 0.4 else ", more slowly than √κ in 16 dimensions"


def _tune(optimizer: OptimizerFactory, space: Mapping[str, Any], kappas: np.ndarray) -> xr.Dataset:
    """For each κ: `steps`, infinite where a run failed; the `setting`; and what is `at_edge`."""
    over = {"probe_kappa": kappas}
    try:
        tuned = tune(
            _problem, optimizer, space, over=over, seeds=SEEDS, steps=STEPS, tol=TOL, progress=False
        ).rename(probe_kappa="kappa")
    except ValueError as error:
        if not str(error).startswith("Every trial failed"):
            raise
        steps = xr.DataArray(np.inf, [("kappa", kappas), ("seed", np.arange(SEEDS))])
        nothing = "kappa", [""] * len(kappas)
        return xr.Dataset({"steps": steps, "setting": nothing, "at_edge": nothing})
    return tuned[["setting", "at_edge"]].assign(steps=stats.ranked(tuned, "steps"))


def _best(optimizer: OptimizerFactory, space: Mapping[str, Any], rate: str) -> xr.Dataset:
    """A rule that hovers can pass by luck from a trial's one start. Lower rates then get a turn."""
    tuned, side = _tune(optimizer, space, KAPPAS), space[rate]
    parts = [tuned.sel(kappa=[kappa]) for kappa in KAPPAS]
    for i, part in enumerate(parts):
        setting = part["setting"].item()
        if setting and np.isinf(part["steps"].median()) and isinstance(side, Range):
            lower = json.loads(setting)[rate] / np.array([2.0, 4.0, 8.0])
            if (lower := lower[lower >= side.low]).size:
                again = _tune(optimizer, {**space, rate: lower}, part["kappa"].values)
                parts[i] = again.assign(at_edge=part["at_edge"])
    return xr.concat(parts, "kappa")


def measure(subject: Subject) -> list[Finding]:
    sides = dict(subject.space.sides)
    if rate := subject.swept_rate:
        optimizer = subject.factory(*sides)
        probe: dict[str, Any] = {"probe_top": _top(subject, rate)}
    else:
        sides.pop(subject.rate or "", None)
        optimizer, probe = subject.at(RATE, *sides), {"probe_shrinking": SHRINKINGS}
    space = {name: x if isinstance(x, Range) else x.values for name, x in sides.items()}
    tuned = _best(optimizer, space | probe, rate or "probe_shrinking")
    steps = tuned["steps"]
    details: dict[str, xr.DataArray] = {"kappa_steps": steps, "kappa_setting": tuned["setting"]}
    medians = steps.median("seed").values
    edges = [name for name in sides if any(name in x.split(", ") for x in tuned.at_edge.values)]
    warning = f" The best {' and '.join(edges)} lay at an edge of `space`." if edges else ""
    if not np.isfinite(medians).all():
        lost = int(np.isfinite(medians).argmin())
        sentence = (
            f"At κ = {KAPPAS[lost]:,.0f}, no setting was found at which most runs get within"
            f" {TOL:.0%} of the minimum in {STEPS:,} steps."
        )
        if lost > 1:
            before = stats.slope(steps[:lost], "kappa").value
            sentence += f" Up to {KAPPAS[lost - 1]:,.0f}, its steps grow as κ^{before:.2f}."
        return [Finding.missing(NAME, float, NOT_CONVERGED, sentence + warning, **details)]
    slope, last = (stats.slope(steps[first:], "kappa").value for first in (0, -2))
    descent, heavy_ball = references(KAPPAS[-1:])
    meaning = _meaning(slope, last, is_fast=medians[-1] < 3 * heavy_ball[0])
    sentence = (
        f"Tuned, its steps grow as κ^{slope:.2f}{meaning}. At κ = {KAPPAS[-1]:,.0f} it takes"
        f" {medians[-1]:,.0f}, and gradient descent {descent[0]:,.0f}.{warning}"
    )
    answer = f"{slope:.2f}" + f" (ends at {last:.2f})" * _bends(slope, last)
    return [Finding(NAME, slope, answer, sentence, details | {"last_kappa_slope": last})]
