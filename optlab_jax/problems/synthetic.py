"""Problems whose right answers are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax import checks
from optlab_jax.checks import Scalar
from optlab_jax.problems.base import Problem, Variables

MAX_ROTATED_DIM = 8192


def spectrum(kappa: Scalar, dim: int = 16) -> Scalar:
    """The curvatures of `quadratic`: log-spaced from 1 to `kappa`, along a last axis."""
    kappa = checks.number("kappa", kappa, checks.AT_LEAST_ONE)
    xp = jnp if isinstance(kappa, jax.Array) else np
    return xp.asarray(kappa)[..., None] ** xp.linspace(0, 1, dim).reshape(
        [1] * xp.ndim(kappa) + [-1]
    )


def quadratic(kappa: Scalar, dim: int = 16, rotated: bool = False, noise: Scalar = 0.0) -> Problem:
    """½·wᵀHw from a standard normal start, with the error ‖w‖.

    Args:
        kappa: the condition number of H, whose eigenvalues are log-spaced from 1 to `kappa`.
        dim: the number of parameters.
        rotated: whether H is turned by one fixed random rotation, so that it is not diagonal.
        noise: the standard deviation of normal noise on each coordinate of the gradient.
    """
    rotated = bool(checks.flag("rotated", rotated))
    dim = checks.count("dim", dim, most=MAX_ROTATED_DIM if rotated else 2**31 - 2)
    noise = checks.number("noise", noise, checks.NON_NEGATIVE)
    curvature = spectrum(kappa, dim)
    if rotated:
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((dim, dim)))[0]

    def loss(w: jax.Array, key: jax.Array) -> jax.Array:
        x = jnp.matmul(w, jnp.asarray(rotation, w.dtype), precision="highest") if rotated else w
        value = 0.5 * jnp.sum(jnp.asarray(curvature, w.dtype) * x * x)
        if isinstance(noise, float) and noise == 0:
            return value
        return value + noise * jnp.sum(jax.random.normal(key, w.shape, w.dtype) * w)

    return Problem(lambda key: jax.random.normal(key, (dim,)), loss, jnp.linalg.norm)


def sinusoid(frequency: Scalar) -> Problem:
    """A probe of an optimizer as a filter: the gradient at step t is the unit vector at angle ωt.

    Each coordinate's gradient is a sinusoid of `frequency` ω, in radians a step.
    """

    def loss_and_state(variables: Variables, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        angle = frequency * variables.state
        direction = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        return jnp.sum(direction * variables.params), variables.state + 1

    return Problem.with_state(
        lambda key: Variables(jnp.zeros(2), jnp.zeros(())),
        loss_and_state,
        error=lambda variables: jnp.ones(()),  # there is no minimum to approach or to leave
    )


def lessard(start: Scalar = 3.3) -> Problem:
    """A strongly convex function with κ = 25 on which Polyak's setting cycles for ever.

    Its slope is 25x below 1, x + 24 from 1 to 2, and 25x − 24 above (Lessard, Recht and Packard,
    2016). The error is |x|, and the metric `x` is the position.
    """

    def loss(x: jax.Array, key: jax.Array) -> jax.Array:
        return 12.5 * x**2 - 12 * jax.nn.relu(x - 1) ** 2 + 12 * jax.nn.relu(x - 2) ** 2

    return Problem(lambda key: jnp.asarray(start, float), loss, jnp.abs, {"x": lambda x: x})


def wilson(examples: int = 100, positive: float = 0.6) -> Problem:
    """Least squares that every method fits, but on which Adam's solution does not generalise.

    Labels are ±1, and a share `positive` of them is +1. Feature 1 is the label, features 2 and 3
    are 1, and each example has features of its own: one if positive, five if negative (Wilson et
    al., 2017, section 3.3). Training starts at zero. The metric `test_error` is exact, since a new
    example meets only the first three weights, which are the metrics `w1`, `w2` and `w3`.
    """
    examples = checks.count("examples", examples, least=2, most=4096)
    positive = checks.number("positive", positive, checks.FRACTION)
    labels = np.where(np.arange(examples) < round(positive * examples), 1.0, -1.0)
    own = np.repeat(np.eye(examples), np.where(labels > 0, 1, 5), axis=1)
    features = np.column_stack([labels, np.ones((examples, 2)), own])

    def error(w: jax.Array) -> jax.Array:
        residual = jnp.matmul(jnp.asarray(features, w.dtype), w, precision="highest") - labels
        return 0.5 * jnp.mean(residual**2)

    def test_error(w: jax.Array) -> jax.Array:
        missed = jnp.where(w[0] + w[1] + w[2] > 0, 0.0, positive)
        return missed + jnp.where(-w[0] + w[1] + w[2] < 0, 0.0, 1 - positive)

    weights = {f"w{i + 1}": lambda w, i=i: w[i] for i in range(3)}
    return Problem(
        lambda key: jnp.zeros(features.shape[1]),
        lambda w, key: error(w),
        error,
        {"test_error": test_error, **weights},
    )
