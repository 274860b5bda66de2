"""What does it do with gradients that ignore the weights: constant ones, and Reddi's?"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr

from optlab_jax.checking.findings import NOT_APPLICABLE, NOT_CONVERGED, Finding
from optlab_jax.checking.subject import Subject
from optlab_jax.engine.api import sweep
from optlab_jax.problems.base import Problem

PERIODS = (3, 30, 300, 3000)
STEPS = 6 * PERIODS[-1]
LONGER = 8 * STEPS  # for a step that has not settled by then, as with β₂ = 0.9999
SETTLED = 0.01
AT_REST = 0.01  # net travel over all travel
RATE = 1e-6  # so small that the weights stay where weight decay does not act on the step

# All entries of one size and all singular values too, so that any rule steps along it.
_DIRECTION = scipy.linalg.hadamard(4).astype(float)
_START = np.roll(_DIRECTION, 1, axis=0) / 16  # at right angles to that
_READS_LOSS = "It reads the loss as well, and a made-up gradient belongs to no loss with a minimum."


def _problem(probe_period: jax.Array) -> Problem:
    """The gradient is −1, but once in a period 1.5 times the sum of those. Period 1 is constant."""
    large = jnp.maximum(1.5 * (probe_period - 1), 1)

    def loss(w: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.where((step - 1) % probe_period == 0, large, -1) * jnp.sum(_DIRECTION * w)

    return Problem(
        lambda key: jnp.asarray(_START),
        loss,
        error=lambda w: jnp.ones(()),
        metrics={"descended": lambda w: -jnp.mean(_DIRECTION * w)},
    )


def _moves(subject: Subject, steps: int) -> np.ndarray:
    """Each step downhill: a row for the constant gradient, and one for each of `PERIODS`."""
    axes = {"probe_period": np.array([1.0, *PERIODS])}
    runs = sweep(
        _problem, subject.at(RATE), axes, seeds=1, steps=steps, record_every=1, progress=False
    )
    with np.errstate(invalid="ignore"):
        return np.diff(runs["descended_history"].values[:, 0])


def _late(moves: np.ndarray) -> tuple[float, float]:
    """The mean step in the last quarter, and in the second."""
    quarters = moves.reshape(4, -1).mean(axis=1)
    return float(quarters[3]), float(quarters[1])


def _has_settled(moves: np.ndarray) -> bool:
    late, before = _late(moves)
    return abs(late - before) <= SETTLED * abs(late)


def _peak(moves: np.ndarray) -> Finding:
    late, before = _late(moves)
    if not np.isfinite(late):
        sentence = "On a constant gradient its step grows until it overflows."
        return Finding.missing("peak_step", float, NOT_CONVERGED, sentence)
    if late <= 0:
        sentence = (
            "Its updates go uphill. Does it lack `optax.scale_by_learning_rate`, or a minus sign?"
            if moves.max() <= 0 and late < 0
            else "On a constant gradient it comes to a stop, so there is no late step."
        )
        return Finding.missing("peak_step", float, NOT_APPLICABLE, sentence)
    # The longest, since a rule that gathers gradients moves only at some steps.
    at, usual = int(moves.argmax()) + 1, moves[-len(moves) // 4 :].max()
    shown = np.union1d(np.geomspace(1, len(moves), 200).round().astype(int), [at])
    curve = xr.DataArray(moves[shown - 1] / usual, {"step": shown})
    if not _has_settled(moves):
        trend = "growing" if late > before else "shrinking"
        sentence = (
            f"On a constant gradient its step is still {trend} after {len(moves):,} steps, so there"
            " is no late step."
        )
        return Finding.missing("peak_step", float, NOT_CONVERGED, sentence, step_size=curve)
    peak = float(curve.max())
    sentence = (
        f"On a constant gradient, step {at:,} is {peak:.3g} times as long as its late steps."
        if peak > 1 + SETTLED
        else "On a constant gradient, no early step is longer than its late ones."
    )
    return Finding("peak_step", peak, f"{peak:.3g}", sentence, {"step_size": curve})


def _reddi(moves: np.ndarray) -> Finding:
    late = moves[:, moves.shape[1] // 2 :]  # whole periods, once the averages have filled
    travel = abs(late).sum(axis=1)
    if not np.isfinite(travel).all():
        sentence = "Its steps overflowed on Reddi's gradients."
        return Finding.missing("survives_reddi", bool, NOT_CONVERGED, sentence)
    if not travel.all():
        sentence = "It stood still on Reddi's gradients."
        return Finding.missing("survives_reddi", bool, NOT_APPLICABLE, sentence)
    drift = xr.DataArray(late.sum(axis=1) / travel, {"period": list(PERIODS)})
    # Weight decay can bring a run to rest, and then the side on which it rests decides.
    rests_downhill = moves.cumsum(axis=1)[:, -late.shape[1] :].mean(axis=1) > 0
    downhill = np.where(abs(drift.values) < AT_REST, rests_downhill, drift.values > 0)
    fooled = drift["period"].values[~downhill]
    sentence = (
        f"It fails to go downhill when one gradient in {fooled[0]:,} outweighs all the others."
        if fooled.size
        else f"It goes downhill when a rare gradient, up to one in {PERIODS[-1]:,}, outweighs all"
        " the others."
    )
    return Finding.yes_or_no("survives_reddi", not fooled.size, sentence, reddi_drift=drift)


def measure(subject: Subject) -> list[Finding]:
    if subject.reads_loss:
        return [
            Finding.missing("peak_step", float, NOT_APPLICABLE, _READS_LOSS),
            Finding.missing("survives_reddi", bool, NOT_APPLICABLE, _READS_LOSS),
        ]
    moves = _moves(subject, STEPS)
    constant = moves[0]
    if _late(constant)[0] > 0 and not _has_settled(constant):
        constant = _moves(subject, LONGER)[0]
    return [_peak(constant), _reddi(moves[1:])]
