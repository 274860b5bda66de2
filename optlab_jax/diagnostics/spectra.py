"""A Hessian as `diagnose` sees it: a dense matrix if it is small, else its products."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from optlab_jax.diagnostics.curvature import SETTLED, lanczos

Product = Callable[[Any, jax.Array], jax.Array]  # of what it closes over, and a vector

_FIRST_ITERATIONS = 40
_MOST_ITERATIONS = 20_480


class Extremes(NamedTuple):
    """Of the eigenvalues of S·H·S, for a diagonal S."""

    largest: float | None  # None if it has not converged
    smallest: float  # an upper bound, unless `definite`
    definite: bool | None  # whether all are positive; None if that is not known


class Dense:
    def __init__(self, product: Product, context: Any, like: jax.Array) -> None:
        def columns(context: Any) -> jax.Array:
            units = jnp.eye(like.size, dtype=like.dtype)
            return jax.lax.map(functools.partial(product, context), units, batch_size=8)

        self._raw = np.asarray(jax.jit(columns)(context), float)
        self._matrix, self._eps = (self._raw + self._raw.T) / 2, float(jnp.finfo(like.dtype).eps)

    def row_norms(self, scale: np.ndarray, probes: int) -> np.ndarray:
        return np.linalg.norm(scale[:, None] * self._matrix * scale, axis=1)

    def jacobi(self) -> np.ndarray | None:
        """diag(H)^(−½), if H is positive definite beyond doubt from rounding."""
        diagonal, used = np.diag(self._matrix), self._matrix.any(axis=1)
        if not used.any() or np.any(diagonal[used] <= 0):
            return None
        scale = np.where(used, diagonal, np.inf) ** -0.5
        raw = (scale[:, None] * self._raw * scale)[np.ix_(used, used)]
        values = np.linalg.eigvalsh((raw + raw.T) / 2)
        noise = max(4 * self._eps * values[-1], 5 * np.linalg.norm(raw - raw.T, axis=1).max())
        return scale if values[0] > noise else None

    def extremes(self, scale: np.ndarray, both: bool) -> Extremes:
        used = self._matrix.any(axis=1) & (scale > 0)
        values = np.linalg.eigvalsh((scale[:, None] * self._matrix * scale)[np.ix_(used, used)])
        if not values.size:
            return Extremes(0.0, 0.0, False)
        return Extremes(float(values[-1]), float(values[0]), both and self.jacobi() is not None)


class MatrixFree:
    def __init__(self, product: Product, context: Any, like: jax.Array, seconds: float) -> None:
        self._context, self._like, self._seconds = context, like, seconds

        def scaled(context: Any, scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
            return lambda vector: scale * product(context, scale * vector)

        def mean_square(context: Any, scale: jax.Array, seed: int, probes: int) -> jax.Array:
            def add(i: jax.Array, total: jax.Array) -> jax.Array:
                key = jax.random.fold_in(jax.random.key(seed), i)
                signs = jax.random.rademacher(key, like.shape, like.dtype)
                return total + scaled(context, scale)(signs) ** 2

            return jax.lax.fori_loop(0, probes, add, jnp.zeros_like(scale)) / probes

        self._mean_square, self._seeds = jax.jit(mean_square), iter(range(2**31))
        self._lanczos = jax.jit(
            lambda context, scale, k: lanczos(scaled(context, scale), scale, k), static_argnums=2
        )

    def row_norms(self, scale: np.ndarray, probes: int) -> np.ndarray:
        """Estimated from products with random signs, which is exact for a diagonal matrix."""
        given = scale.astype(self._like.dtype)
        return np.sqrt(
            np.asarray(self._mean_square(self._context, given, next(self._seeds), probes), float)
        )

    def jacobi(self) -> None:
        """Products alone do not give the diagonal."""

    def extremes(self, scale: np.ndarray, both: bool) -> Extremes:
        """Double the iterations until the wanted ends have converged or the time is up."""
        iterations, deadline = _FIRST_ITERATIONS, time.monotonic() + self._seconds
        while True:
            began = time.monotonic()
            found = self._lanczos(self._context, scale.astype(self._like.dtype), iterations)
            diagonal, beside = (np.asarray(x, float) for x in found)
            result = _judge(diagonal, beside, float(jnp.finfo(self._like.dtype).eps))
            settled = result.largest is not None and (not both or result.definite is not None)
            late = time.monotonic() + 2 * (time.monotonic() - began) > deadline
            if settled or late or iterations >= _MOST_ITERATIONS:
                return result
            iterations *= 2


def _ends(diagonal: np.ndarray, beside: np.ndarray) -> list[float]:
    return [
        float(scipy.linalg.eigvalsh_tridiagonal(diagonal, beside, "i", (i, i))[0])
        for i in (0, len(diagonal) - 1)
    ]


def _judge(diagonal: np.ndarray, beside: np.ndarray, eps: float) -> Extremes:
    half = len(diagonal) // 2
    low, high = _ends(diagonal, beside)
    earlier_low, earlier_high = _ends(diagonal[:half], beside[: half - 1])
    largest = high if high - earlier_high <= SETTLED * abs(high) else None
    if low <= 32 * eps * abs(high):
        return Extremes(largest, low, False)
    # The low end can rest on a plateau. A lone eigenvalue below it shows within about 5·√κ steps.
    long_enough = beside[-1] == 0 or len(diagonal) >= 5 * math.sqrt(high / low)
    return Extremes(
        largest, low, True if long_enough and earlier_low - low <= SETTLED * low else None
    )
