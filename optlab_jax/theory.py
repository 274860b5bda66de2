"""What theory predicts, for runs to be held against.

Curvatures run from 1 to κ. A setting is a dict of arguments for `sgd`; its κ may be traced.
Everything else is NumPy, and broadcasts over its arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optlab_jax import checks
from optlab_jax.checks import Scalar


def _kappa(kappa: Scalar) -> Scalar:
    return checks.number("kappa", kappa, checks.AT_LEAST_ONE)


def gradient_descent(kappa: Scalar) -> dict[str, Any]:
    """The best rate without momentum, η = 2/(κ + 1). It contracts by (κ − 1)/(κ + 1) a step."""
    return {"learning_rate": 2 / (_kappa(kappa) + 1)}


def polyak(kappa: Scalar) -> dict[str, Any]:
    """The best heavy ball on a quadratic. It contracts by (√κ − 1)/(√κ + 1) a step.

    >>> ol.theory.polyak(9)
    {'learning_rate': 0.25, 'momentum': 0.25}
    """
    root = _kappa(kappa) ** 0.5
    return {"learning_rate": 4 / (root + 1) ** 2, "momentum": ((root - 1) / (root + 1)) ** 2}


def nesterov(kappa: Scalar) -> dict[str, Any]:
    """Nesterov's setting, safe on any strongly convex function. It contracts by 1 − 1/√κ a step."""
    kappa = _kappa(kappa)
    root = kappa**0.5
    return {"learning_rate": 1 / kappa, "momentum": (root - 1) / (root + 1), "nesterov": True}


def fixed_momentum(kappa: Scalar, momentum: Scalar = 0.9) -> dict[str, Any]:
    """The best heavy ball whose β is not tuned to κ: η = 2(1 + β)/(κ + 1)."""
    return {"learning_rate": 2 * (1 + momentum) / (_kappa(kappa) + 1), "momentum": momentum}


def _step_matrix(curvature: Any, learning_rate: Any, momentum: Any, nesterov: bool) -> np.ndarray:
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
    does not. It is exact up to 1,024 steps, within 0.2% beyond, and inf where the run diverges.

    >>> int(ol.theory.steps([1.0, 9.0], 1e-3, **ol.theory.gradient_descent(9)))
    31
    """
    tol = checks.number("tol", tol, checks.POSITIVE)
    eta, beta = (np.asarray(x, float)[..., None] for x in (learning_rate, momentum))
    leap = _step_matrix(curvatures, eta, beta, nesterov)
    w, m = np.ones(leap.shape[:-2]), np.zeros(leap.shape[:-2])
    found = np.full(w.shape[:-1], np.inf)
    t, stride = 0, 1
    with np.errstate(over="ignore", invalid="ignore"):
        while t < 2**50:
            error = np.sqrt(np.mean(w * w, axis=-1))
            found = np.where(np.isinf(found) & (error <= tol), t, found)
            if np.all(np.isfinite(found) | ~np.isfinite(error)):
                break
            if t == 1024 * stride:
                leap, stride = leap @ leap, 2 * stride
            w, m = (leap[..., i, 0] * w + leap[..., i, 1] * m for i in (0, 1))
            t += stride
    return found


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


def offsetting_warmup(b1: float = 0.9, b2: float = 0.999) -> Callable[[Any], Any]:
    """The factor on the rate that turns uncorrected Adam into corrected: √(1 − β₂ᵗ)/(1 − β₁ᵗ).

    It is an Optax schedule, so its count starts at 0 for step 1.

    >>> round(float(ol.theory.offsetting_warmup()(0)), 3)
    0.316
    """
    return lambda count: (1 - b2 ** (count + 1.0)) ** 0.5 / (1 - b1 ** (count + 1.0))
