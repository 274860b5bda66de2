"""What theory predicts, for runs to be held against.

Curvatures run from 1 to κ. A setting is a dict of arguments for `sgd`; its κ may be traced.
Everything else is NumPy, and broadcasts over its arguments.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from optlab_jax import checks
from optlab_jax.checks import Scalar

_LONGEST = 50  # runs are followed for 2⁵⁰ steps,
_MOST_LOOKS = 2**24  # and at this many places along the way
_BLOCK = 2**17  # numbers that are computed at a time


def _kappa(kappa: Scalar) -> Scalar:
    return checks.number("kappa", kappa, checks.AT_LEAST_ONE)


def gradient_descent(kappa: Scalar) -> dict[str, Scalar]:
    """The best rate without momentum, η = 2/(κ + 1). It contracts by (κ − 1)/(κ + 1) a step."""
    return {"learning_rate": 2 / (_kappa(kappa) + 1)}


def polyak(kappa: Scalar) -> dict[str, Scalar]:
    """The best heavy ball on a quadratic. It contracts by (√κ − 1)/(√κ + 1) a step.

    >>> ol.theory.polyak(9)
    {'learning_rate': 0.25, 'momentum': 0.25}
    """
    root = _kappa(kappa) ** 0.5
    return {"learning_rate": 4 / (root + 1) ** 2, "momentum": ((root - 1) / (root + 1)) ** 2}


def nesterov(kappa: Scalar) -> dict[str, Scalar]:
    """Nesterov's setting, safe on any strongly convex function. It contracts by 1 − 1/√κ a step."""
    kappa = _kappa(kappa)
    root = kappa**0.5
    return {"learning_rate": 1 / kappa, "momentum": (root - 1) / (root + 1), "nesterov": True}


def fixed_momentum(kappa: Scalar, momentum: Scalar = 0.9) -> dict[str, Scalar]:
    """The best heavy ball whose β is not tuned to κ: η = 2(1 + β)/(κ + 1)."""
    return {"learning_rate": 2 * (1 + momentum) / (_kappa(kappa) + 1), "momentum": momentum}


def _step_matrix(
    curvature: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike, nesterov: bool
) -> np.ndarray:
    """The 2 × 2 matrix by which one step maps (w, m) along one eigenvector."""
    h, eta, beta = np.broadcast_arrays(curvature, learning_rate, momentum)
    by_w, by_m = ((1 + beta) * h, beta**2) if nesterov else (h, beta)
    return np.moveaxis(
        np.array([[1 - eta * by_w, -eta * by_m], [h, beta]], float), (0, 1), (-2, -1)
    )


def rate(
    kappa: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike = 0.0, nesterov: bool = False
) -> np.ndarray:
    """The factor by which the error shrinks each step in the long run; above 1 it grows.

    >>> round(float(ol.theory.rate(9, **ol.theory.gradient_descent(9))), 6)
    0.8
    """
    ends = (_step_matrix(h, learning_rate, momentum, nesterov) for h in (1.0, _kappa(kappa)))
    return np.maximum(*(np.abs(np.linalg.eigvals(step)).max(-1) for step in ends))


def path(
    curvature: float,
    steps: int,
    learning_rate: float,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> np.ndarray:
    """Where w is along one eigenvector, from 1 at step 0 to the step `steps`.

    >>> ol.theory.path(3.0, 2, learning_rate=0.5)
    array([ 1.  , -0.5 ,  0.25])
    """
    step = _step_matrix(curvature, learning_rate, momentum, nesterov)
    matrices = [step] * checks.count("steps", steps, least=0)
    return np.array(list(itertools.accumulate(matrices, np.matmul, initial=np.eye(2))))[:, 0, 0]


def _states(powers: np.ndarray, start: np.ndarray) -> np.ndarray:
    """(w, m) at 2ᵏ + 1 evenly spaced steps, given the matrices for 1, 2, 4, … 2ᵏ spacings."""
    states = start[..., None]
    for power in powers[:-1]:
        states = np.concatenate([states, power @ states], axis=-1)
    return np.concatenate([states, powers[-1] @ start[..., None]], axis=-1)


def _squarings(step: np.ndarray) -> np.ndarray:
    """The matrices for 1, 2, 4, … steps. `@` takes several times as long on so many small ones."""
    powers = [np.moveaxis(step, (-2, -1), (0, 1)).copy()]
    for _ in range(_LONGEST):
        a = powers[-1]
        powers.append(a[:, :1] * a[:1] + a[:, 1:] * a[1:])
    return np.moveaxis(np.stack(powers), (1, 2), (-2, -1))


def _first_passage(step: np.ndarray, start: np.ndarray, tol: float) -> np.ndarray:
    """For each row of modes, how often `step` is applied until the error is at most `tol`.

    `step` has no negative eigenvalue. So over a stretch in which a mode turns by less than π and
    keeps its sign, it is least at an end. A row leaps over the stretches that this proves to be
    above `tol`, and looks closer at the first that it does not.
    """
    roots = np.linalg.eigvals(step)
    turn, contracts = np.abs(np.angle(roots)).max(-1), np.abs(roots).max((-2, -1)) < 1 - 1e-12
    powers = _squarings(step)
    found = np.where(np.mean(start[..., 0] ** 2, axis=-1) <= tol**2, 0, np.inf)
    rows = np.flatnonzero(found)
    state, t, level, looked = start[rows], np.zeros(len(rows)), np.zeros(len(rows), int), 0
    while len(rows):
        k = int(np.clip(np.log2(_BLOCK / state.size), 2, 12))
        level = np.minimum(level, _LONGEST - k)
        states = _states(powers[level + np.arange(k + 1)[:, None], rows], state)
        before, after = states[..., 0, :-1], states[..., 0, 1:]
        slow = turn[rows] * 2.0 ** level[:, None] < np.pi
        keeps_sign, lower_end = before * after > 0, np.minimum(before**2, after**2)
        least = np.where(slow[..., None] & keeps_sign, lower_end, 0)
        least = np.where(level[:, None, None] == 0, after**2, least)
        in_doubt = least.mean(axis=1) <= tol**2
        stops = in_doubt.any(axis=-1)
        cleared = np.where(stops, in_doubt.argmax(axis=-1), 2**k)
        state, t = states[np.arange(len(rows)), ..., cleared], t + cleared * 2.0**level
        passed = stops & (level == 0)
        found[rows[passed]] = t[passed] + 1
        level, looked = np.where(stops, np.maximum(level - k, 0), level + 2), looked + 2**k
        going = ~passed & np.isfinite(state).all((1, 2)) & (t < 2**_LONGEST)
        going &= contracts[rows] | (looked < _MOST_LOOKS // 64)
        rows, state, t, level = (x[going] for x in (rows, state, t, level))
        if len(rows) and looked > _MOST_LOOKS:
            raise ValueError(
                f"The error swings for over {2 * t.min():.0e} steps, too many to follow. Lower"
                " `momentum`, or estimate the steps as log(tol) / log(rate(...))."
            )
    return found


def steps(
    curvatures: ArrayLike,
    tol: float,
    learning_rate: ArrayLike,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
) -> np.ndarray:
    """The steps until ‖w‖ falls to `tol` times its start, from equal parts of each eigenvector.

    `curvatures` has the eigenvalues along its last axis, as from `problems.spectrum`. The result
    follows the exact recurrence, so it covers the repeated roots of Polyak's setting, which `rate`
    does not. It is the first step at which the run passes, however briefly, and inf if none does.

    >>> int(ol.theory.steps([1.0, 9.0], 1e-3, **ol.theory.gradient_descent(9)))
    31
    """
    tol = checks.number("tol", tol, checks.POSITIVE)
    eta, beta = (np.asarray(x, float)[..., None] for x in (learning_rate, momentum))
    step = _step_matrix(np.atleast_1d(curvatures), eta, beta, nesterov)
    if not step.size or not np.isfinite(step).all():
        raise ValueError("`curvatures`, `learning_rate` and `momentum` must hold finite numbers.")
    shape, step = step.shape[:-3], step.reshape(-1, *step.shape[-3:])
    start = np.broadcast_to([1.0, 0.0], step.shape[:-1])
    with np.errstate(over="ignore", invalid="ignore"):
        # Even and odd steps are followed apart, since a steep mode changes its sign at each.
        even, odd = (_first_passage(step @ step, x, tol) for x in (start, step[..., 0]))
    return np.minimum(2 * even, 2 * odd + 1).reshape(shape)


def gain(momentum: ArrayLike, frequency: ArrayLike) -> np.ndarray:
    """By how much momentum amplifies a gradient of `frequency` ω: 1/|1 − β·e^(−iω)|."""
    return 1 / np.abs(1 - np.asarray(momentum) * np.exp(-1j * np.asarray(frequency)))


def stability_edge(momentum: ArrayLike = 0.0, nesterov: bool = False) -> np.ndarray:
    """The largest stable η·λ: 2(1 + β), and 1 + 2β times less with `nesterov`.

    For the effective step η/(1 − β), or Adam's η/(√v̂ + ε), divide it by 1 − β.
    """
    beta = np.asarray(momentum, float)
    return 2 * (1 + beta) / (1 + 2 * beta if nesterov else 1)


def uncorrected_ratio(
    step: ArrayLike, b1: ArrayLike = 0.9, b2: ArrayLike = 0.999, bias_correction: bool | str = False
) -> np.ndarray:
    """Adam's step under `bias_correction`, over the fully corrected one, while ε is negligible.

    With neither moment corrected it is (1 − β₁ᵗ)/√(1 − β₂ᵗ).

    >>> ol.theory.uncorrected_ratio([1, 12]).round(2)
    array([3.16, 6.57])
    """
    options = (True, False, "first", "second")
    if bias_correction not in options:
        raise ValueError(f"Unknown `bias_correction`. {checks.choices(bias_correction, options)}")
    first, second = (1 - np.asarray(b, float) ** np.asarray(step) for b in (b1, b2))
    return np.divide(
        np.ones_like(first) if bias_correction in (True, "first") else first,
        np.ones_like(second) if bias_correction in (True, "second") else np.sqrt(second),
    )


def offsetting_warmup(b1: float = 0.9, b2: float = 0.999) -> Callable[[Scalar], Scalar]:
    """The factor on the rate that turns uncorrected Adam into corrected: √(1 − β₂ᵗ)/(1 − β₁ᵗ).

    It is an Optax schedule, so its count starts at 0 for step 1.

    >>> round(float(ol.theory.offsetting_warmup()(0)), 3)
    0.316
    """
    return lambda count: (1 - b2 ** (count + 1.0)) ** 0.5 / (1 - b1 ** (count + 1.0))
