"""The Hessian's extreme eigenvalues, from Hessian-vector products alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from matfree import decomp

from optlab_jax import checks
from optlab_jax.diagnostics.hessians import Product, flatten, hessian_product
from optlab_jax.problems import trees
from optlab_jax.problems.base import Params

SETTLED = 0.02  # an estimate has converged if doubling the iterations moved it by less


def lanczos(product: Product, like: jax.Array, iterations: int) -> tuple[jax.Array, jax.Array]:
    """The diagonal and off-diagonal of a small matrix whose extreme eigenvalues approach ours.

    No basis is kept, so memory is a few vectors. That repeats eigenvalues but does not move them.
    """
    start = jax.random.normal(jax.random.key(0), like.shape, like.dtype)
    decompose = decomp.tridiag_sym(iterations, reortho="none", materialize=False, custom_vjp=False)
    # Without a basis more iterations than dimensions are useful, but matfree refuses them.
    padding = (0, max(0, iterations - like.size))
    diagonal, beside = decompose(
        lambda vector: jnp.pad(product(vector[: like.size]), padding), jnp.pad(start, padding)
    ).J_small
    # Once the whole spectrum is found, what follows is 0/0. Repeat the first entry in its place.
    ended = jnp.cumsum(~(beside > 8 * jnp.finfo(like.dtype).eps * jnp.abs(diagonal[:-1]))) > 0
    rest = jnp.where(ended, diagonal[0], diagonal[1:])
    return jnp.concatenate([diagonal[:1], rest]), jnp.where(ended, 0, beside)


def _largest(diagonal: jax.Array, beside: jax.Array) -> jax.Array:
    return jnp.linalg.eigvalsh(jnp.diag(diagonal) + jnp.diag(beside, 1) + jnp.diag(beside, -1))[-1]


def sharpness(
    loss: Callable[[Params], jax.Array],
    params: Params,
    preconditioner: Params = None,
    *,
    iterations: int = 40,
) -> jax.Array:
    """The largest eigenvalue of the Hessian of `loss(params)`. It works under jit, as a metric.

    Args:
        preconditioner: a tree P like `params`, such as `effective_steps(state)`, in which NaN
            counts as 0. The result is then the largest eigenvalue of P·H.
        iterations: of Lanczos' method. The result is NaN if they were too few to converge.

    >>> round(float(ol.sharpness(lambda w: jnp.sum(jnp.arange(4.0) * w**2), jnp.ones(4))), 3)
    6.0
    """
    iterations = checks.count("iterations", iterations, least=4)
    at, unravel = flatten(loss, params)
    scale: jax.Array | float = 1.0
    if preconditioner is not None:
        steps = ravel_pytree(trees.like("`preconditioner`", preconditioner, params, "`params`"))[0]
        scale = jnp.sqrt(jnp.nan_to_num(steps.astype(at.dtype)))
    with jax.default_matmul_precision("highest"):
        product = hessian_product(lambda w: loss(unravel(w)), at)
        diagonal, beside = lanczos(lambda v: scale * product(scale * v), at, iterations)
    half = iterations // 2
    value, earlier = _largest(diagonal, beside), _largest(diagonal[:half], beside[: half - 1])
    return jnp.where(value - earlier <= SETTLED * jnp.abs(value), value, jnp.nan)
