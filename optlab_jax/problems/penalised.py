"""Real data whose condition number is set by a penalty."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax import checks
from optlab_jax.problems.base import Problem

_KAPPA = checks.Range(1.01, 1e8, "from 1.01 to 1e8")

# JAX's own derivative takes a logarithm and two exponentials, which are most of a step's time.
_softplus = jax.custom_jvp(lambda x: jax.nn.softplus(x))
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


@functools.cache
def _margins() -> np.ndarray:
    """Each tumour's features times its label of ±1, scaled so that no curvature passes 1."""
    from sklearn.datasets import load_breast_cancer

    inputs, labels = load_breast_cancer(return_X_y=True)
    rows = (inputs - inputs.mean(0)) / inputs.std(0) * (2 * labels - 1)[:, None]
    return rows / np.sqrt(np.linalg.eigvalsh(rows.T @ rows / len(rows))[-1] / 4)


@functools.cache
def _minimum(kappa: float) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    rows = _margins()
    signs = np.resize([1.0, -1.0], len(rows))  # the solver wants both labels; the loss is the same
    model = LogisticRegression(
        alpha=len(rows) / (kappa - 1), fit_intercept=False, solver="newton-cholesky", tol=1e-14
    )
    return model.fit(rows * signs[:, None], signs).coef_[0]


def logistic(kappa: float, spread: float = 0.0) -> Problem:
    """Logistic regression with an L2 penalty, on 569 breast tumours (Wolberg and others).

    The 30 features are standardised. The error is the distance to the minimum, and the metric
    `condition_number` is that of the Hessian there, which is far below `kappa`.

    Args:
        kappa: the bound on the condition number that the penalty gives: every curvature, anywhere,
            is from 1 to `kappa`, as in `quadratic`. Each value is solved for, so it is not traced.
        spread: the standard deviation of the start around 0.
    """
    kappa = float(checks.number("kappa", kappa, _KAPPA))
    spread = checks.number("spread", spread, checks.NON_NEGATIVE)
    rows, minimum = _margins(), _minimum(kappa)
    weight = np.full(len(rows), (kappa - 1) / len(rows))  # as data, so that κ shares one program
    bend = weight / (2 + 2 * np.cosh(np.clip(rows @ minimum, -500, 500)))
    curvatures = 1 + np.linalg.eigvalsh(rows.T @ (bend[:, None] * rows))

    def loss(w: jax.Array, key: jax.Array) -> jax.Array:
        margins = jnp.matmul(rows, w, precision="highest")
        return jnp.sum(weight * _softplus(-margins)) + 0.5 * jnp.sum(w * w)

    return Problem(
        lambda key: spread * jax.random.normal(key, minimum.shape),
        loss,
        lambda w: jnp.linalg.norm(w - minimum),
        {"condition_number": lambda w: jnp.max(curvatures) / jnp.min(curvatures)},
    )
