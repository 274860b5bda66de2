"""A quadratic whose gradients are as noisy as a minibatch's."""

import jax
import jax.numpy as jnp

from optlab_jax import checks
from optlab_jax.checks import Scalar
from optlab_jax.problems.base import Problem


def noisy_quadratic(batch_size: Scalar, dim: int = 100, copies: int = 1) -> Problem:
    """The model of Zhang et al. (2019): curvatures 1/i, and gradient noise of covariance H/B.

    The start is standard normal, and the error is the loss without its noise.

    Args:
        batch_size: B, which may be any positive number, and traced.
        dim: the number of curvatures.
        copies: how many independent copies one run descends. Its error is their mean, which with
            many copies is the expected loss that `ol.noisy_quadratic` predicts.
    """
    batch_size = checks.number("batch_size", batch_size, checks.POSITIVE)
    shape = checks.count("copies", copies), checks.count("dim", dim)

    def curvature() -> jax.Array:
        return 1 / jnp.arange(1.0, shape[1] + 1)[None]

    def loss(w: jax.Array, key: jax.Array) -> jax.Array:
        noise = jnp.sqrt(curvature() / batch_size) * jax.random.normal(key, shape)
        return jnp.sum((0.5 * curvature() * w + noise) * w)

    return Problem(
        lambda key: jax.random.normal(key, shape),
        loss,
        lambda w: 0.5 * jnp.sum(curvature() * w * w) / shape[0],
    )
