"""Does the path change when the coordinates are rescaled, or turned?"""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optlab_jax.checking.findings import NOT_APPLICABLE, NOT_CONVERGED, Finding
from optlab_jax.checking.subject import Subject
from optlab_jax.engine.api import sweep
from optlab_jax.problems.base import Problem

SIDE = 128  # Adafactor and its kind treat a smaller matrix as a vector
SMALL_SIDE, HUGE_STATE = 4, 500  # for a rule that keeps a number for each pair of weights
STEPS = 32
SAME, NEARLY = 1e-3, 0.05  # the distance between two paths, over the length of one

# For each change: the name of its row, and what yes and no mean.
CHANGES = {
    "rescaled": (
        "scale_invariant",
        "A constant factor on each coordinate's gradient leaves its path as it was",
        "A constant factor on each coordinate's gradient changes its path",
    ),
    "rotated": (
        "rotation_invariant",
        "Rotating the problem rotates its path",
        "Its path depends on the choice of coordinates: a rotation changes it",
    ),
    "matrix rotated": (
        "matrix_rotation_invariant",
        "Rotating the rows and the columns of a weight matrix rotates its path",
        "Rotating the rows and the columns of a weight matrix changes its path",
    ),
}


def _problem(probe_change: jax.Array, probe_side: int) -> Problem:
    """A diagonal quadratic whose minimum jitters: as it is, or after one of `CHANGES`."""
    rng, shape = np.random.default_rng(0), (probe_side, probe_side)
    start, slope, phase = rng.standard_normal((3, *shape))
    curvature = rng.uniform(0.25, 1, shape)
    factors = jnp.where(probe_change == 1, 10 ** rng.uniform(-1, 3, shape), 1)
    turns = np.linalg.qr(rng.standard_normal((2, *shape)))[0]
    left, right = (jnp.where(probe_change >= 2, turn, np.eye(probe_side)) for turn in turns)
    # Signs between the two turns make a rotation that mixes all entries, and is no product of two.
    signs = jnp.where(probe_change == 2, rng.choice([-1.0, 1.0], shape), 1)
    first = 3 * np.sign(slope) + slope  # away from 0, where any ε would count

    def plain(w: jax.Array) -> jax.Array:
        return signs * (left @ w) @ right

    def loss(w: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        # The jitter turns gradients round, which shows rules that act on signs.
        away = first * jnp.cos(phase * (step - 1))
        return 0.5 * jnp.sum(factors * curvature * (plain(w) - start + away) ** 2)

    return Problem(
        lambda key: left.T @ (signs * (start @ right.T)),
        loss,
        error=lambda w: jnp.ones(()),
        metrics={"moved": lambda w: plain(w) - start},
    )


def _finding(change: str, gap: xr.DataArray, moved: float) -> Finding:
    name, yes, no = CHANGES[change]
    if not np.isfinite(moved):
        sentence = "It blew up on the plain problem, so there is no path to compare with."
        return Finding.missing(name, bool, NOT_CONVERGED, sentence)
    if moved == 0:
        sentence = f"It did not move the weights in {STEPS} steps."
        return Finding.missing(name, bool, NOT_APPLICABLE, sentence)
    own = float(gap.sel(change=change))
    little = f", though only by {own:.1%} of its length" if own < NEARLY else ""
    sentence = f"{yes}." if own <= SAME else f"{no}{little}."
    return Finding.yes_or_no(name, own <= SAME, sentence, path_gap=gap)


def measure(subject: Subject) -> list[Finding]:
    side = SIDE if subject.state_size < HUGE_STATE else SMALL_SIDE
    runs = sweep(
        _problem,
        subject.at(1e-3),
        {"probe_change": np.arange(1.0 + len(CHANGES)), "probe_side": side},
        seeds=1,
        steps=STEPS,
        record_every=STEPS // 4,
        progress=False,
    )
    plain, *changed = runs["moved_history"].values.reshape(1 + len(CHANGES), -1)
    with np.errstate(all="ignore"):
        moved = float(np.linalg.norm(plain))
        gaps = np.linalg.norm(changed - plain, axis=1) / moved
    gap = xr.DataArray(gaps, {"change": list(CHANGES)}).fillna(np.inf)
    return [_finding(change, gap, moved) for change in CHANGES]
