"""The status of runs that have ended, from their last state and measurements."""

from collections.abc import Callable, Mapping

import numpy as np

from optlab_jax.engine import run, table
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.run import RunState

BLOW_UP = 1000  # a run whose error ends this many times above its start has diverged
NUDGE = 1e-3


def nudged(x: np.ndarray) -> np.ndarray:
    """Weights, with one for each run along the first axis, moved a little in a fixed direction."""
    if x.dtype.kind in "iub":
        return x
    least = max(NUDGE, 2 * float(np.spacing(x.dtype.type(1)).real))
    direction = np.cos(np.arange(x[0].size)).reshape(x.shape[1:])
    return (x + least * direction * np.maximum(abs(x), 1)).astype(x.dtype)


def _refuse_negative(state: RunState, measured: Mapping[str, np.ndarray], rules: Rules) -> None:
    first = np.asarray(state.first_error)
    rounding = (min(rules.tol or 0, 1e-4) + 100 * np.finfo(first.dtype).eps) * first
    stopped = np.asarray(state.status) == run.REACHED_GOAL
    if np.any((first < 0) | stopped & (measured["lowest"] < -rounding)):
        raise ValueError(
            "`tol` is a share of the starting error, but this one can be negative, so reaching that"
            " share says nothing. Give the Problem an `error` that is 0 at the solution and"
            " positive elsewhere."
        )


def verdicts(
    state: RunState,
    measured: Mapping[str, np.ndarray],
    final_loss: np.ndarray,
    rules: Rules,
    near_start: Callable[[], Mapping[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """`status`, `steps` and `way`. `near_start` measures the runs at their start, `nudged`."""
    if rules.tol is not None:
        _refuse_negative(state, measured, rules)
    first, status = np.asarray(state.first_error, float), np.asarray(state.status)
    finite = (
        np.isfinite(measured["error"]) & np.isfinite(measured["size"]) & np.isfinite(final_loss)
    )
    sound = finite & (status == run.RUNNING)
    blown = sound & ~(measured["error"] <= BLOW_UP * abs(first))
    if blown.any():
        # At a solution the error is no measure: noise or one step of Adam makes it any multiple of
        # itself. A nudge shows such a start, and then the weights must have blown up too.
        start = near_start()
        at_solution = abs(start["error"] - first) > abs(first)
        blown &= ~at_solution | (measured["size"] > BLOW_UP * np.maximum(start["size"], 1))
    converged = status == run.REACHED_GOAL
    codes = np.select(
        [converged, sound & ~blown], [table.CONVERGED, table.MAX_STEPS], table.DIVERGED
    )
    steps = np.where(converged, state.passing_since, state.step)
    goal = np.maximum((rules.tol or 0) * first, rules.atol or 0)
    with np.errstate(all="ignore"):
        way = np.log(first / measured["error"]) / np.log(first / goal)
    return {"status": codes.astype(np.int8), "steps": steps, table.WAY: way}
