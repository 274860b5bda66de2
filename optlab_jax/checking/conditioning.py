"""How do its steps grow with the condition number, when it is tuned at each?"""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optlab_jax.analysis import stats
from optlab_jax.analysis.spaces import Log, Range
from optlab_jax.analysis.tuning import tune
from optlab_jax.checking.findings import NOT_CONVERGED, Finding
from optlab_jax.checking.subject import Subject
from optlab_jax.problems.base import Problem
from optlab_jax.problems.synthetic import spectrum

NAME = "kappa_slope"
KAPPAS = np.geomspace(1e2, 1e4, 3)
TOL, STEPS, SEEDS = 1e-2, 40_000, 8
SCALES = Log(1e-2, 1e6)  # of the loss, which is tuned in place of a rate that cannot be

_RNG = np.random.default_rng(0)
_ROTATION = np.linalg.qr(_RNG.standard_normal((16, 16)))[0]
_MINIMUM = _RNG.standard_normal((4, 4))  # not at 0, to which weight decay would lead for nothing


def _problem(probe_kappa: jax.Array, probe_scale: jax.Array | float) -> Problem:
    """A rotated quadratic in a 4 × 4 matrix, whose top curvature is `probe_scale`."""
    curvature = probe_scale * spectrum(probe_kappa) / probe_kappa

    def init(key: jax.Array) -> jax.Array:
        # Equally far along every eigenvector, so that few seeds are enough.
        return (jax.random.rademacher(key, (16,), float) @ _ROTATION.T).reshape(4, 4) + _MINIMUM

    return Problem(
        init,
        lambda w, key: 0.5 * jnp.sum(curvature * ((w - _MINIMUM).ravel() @ _ROTATION) ** 2),
        lambda w: jnp.linalg.norm(w - _MINIMUM),
    )


def _scale(subject: Subject) -> Range | float:
    """One at which descent's best rate is among those that may be tried, whatever they are."""
    if subject.rate is None:
        return SCALES
    side = subject.space.sides[subject.rate]
    rate = side.at(np.array(0.75)) if isinstance(side, Range) else np.median(side.labels)
    return 1 / float(rate) if rate > 0 else 1.0


def _meaning(slope: float, last: float) -> str:
    """What the slope over all κ says, given the one between the two largest."""
    if slope >= 0.85:
        return ": no better than gradient descent's κ"
    if last > max(0.6, slope + 0.1):
        return f", but as κ^{last:.2f} from {KAPPAS[-2]:,.0f} on: its gain wears off"
    if slope < 0.4:
        return ": more slowly than √κ, in these 16 dimensions"
    return ": it turns κ into √κ" if slope <= 0.6 else ": between √κ and κ"


def measure(subject: Subject) -> list[Finding]:
    sides = subject.space.sides
    space = {k: x if isinstance(x, Range) else x.values for k, x in sides.items()}
    goal = f"get within {TOL:.0%} of the minimum in {STEPS:,} steps"
    try:
        tuned = tune(
            _problem,
            subject.factory(*sides),
            space | {"probe_scale": _scale(subject)},
            over={"probe_kappa": KAPPAS},
            seeds=SEEDS,
            steps=STEPS,
            tol=TOL,
            progress=False,
        ).rename(probe_kappa="kappa")
    except ValueError as error:
        if not str(error).startswith("Every trial failed"):
            raise
        sentence = f"No setting that was tried made it {goal}, even at κ = {KAPPAS[0]:,.0f}."
        return [Finding.missing(NAME, float, NOT_CONVERGED, sentence)]
    steps = stats.ranked(tuned, "steps")
    details: dict[str, xr.DataArray] = {"kappa_steps": steps, "kappa_setting": tuned["setting"]}
    medians = steps.median("seed").values
    if not np.isfinite(medians).all():
        lost = KAPPAS[~np.isfinite(medians)][0]
        sentence = f"At κ = {lost:,.0f}, no setting that was tried made most runs {goal}."
        return [Finding.missing(NAME, float, NOT_CONVERGED, sentence, **details)]
    slope, last = (stats.slope(steps[first:], "kappa").value for first in (0, -2))
    sentence = f"Tuned, its steps grow as κ^{slope:.2f}{_meaning(slope, last)}."
    if edges := [
        name for name in sides if any(name in x.split(", ") for x in tuned.at_edge.values)
    ]:
        sentence += f" The best {' and '.join(edges)} lay at an edge of `space`."
    return [Finding(NAME, slope, f"{slope:.2f}", sentence, details | {"last_kappa_slope": last})]
