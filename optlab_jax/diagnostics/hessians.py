"""A loss as a function of one vector, and the products of its Hessian with others."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from optlab_jax.problems.base import Params
from optlab_jax.problems.tracing import equations
from optlab_jax.problems.trees import widened

type Loss = Callable[[jax.Array], jax.Array]
type Product = Callable[[jax.Array], jax.Array]


class Flat(NamedTuple):
    at: jax.Array  # the weights, in 32 bits at least
    unravel: Callable[[jax.Array], Params]


def flatten(loss: Callable[[Params], jax.Array], params: Params) -> Flat:
    """`loss` gets 16-bit weights in float32 if it accepts them, since rounding blurs a product."""
    params = jax.tree.map(jnp.asarray, params)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        raise TypeError("Curvature needs real parameters. Split complex ones into two parts.")
    at, unravel = ravel_pytree(jax.tree.map(widened, params))
    if any(x.dtype.itemsize < 4 for x in jax.tree.leaves(params)):
        try:
            jax.eval_shape(jax.grad(lambda w: loss(unravel(w))), at)
        except TypeError, ValueError:  # as from a convolution or a loop that mixes two dtypes
            return Flat(
                at, lambda w: jax.tree.map(lambda x, y: x.astype(y.dtype), unravel(w), params)
            )
    return Flat(at, unravel)


def _can_run(way: Callable[[], Product], like: jax.Array) -> bool:
    try:
        jaxpr = jax.make_jaxpr(lambda vector: way()(vector))(like).jaxpr
    except TypeError, ValueError, NotImplementedError:
        return False
    # Forward mode through a `custom_vjp` can be traced, and fails only when it is compiled.
    return all(equation.primitive.name != "custom_lin" for equation in equations(jaxpr))


def hessian_product(loss: Loss, at: jax.Array) -> Product:
    """By the first way that the loss allows. The last needs no more than its gradient."""
    gradient = jax.grad(loss)

    # Each works out the gradient once, for all of its products.
    def forward() -> Product:
        return jax.linearize(gradient, at)[1]

    def backward() -> Product:
        pull_back = jax.vjp(gradient, at)[1]
        return lambda vector: pull_back(vector)[0]

    def difference(vector: jax.Array) -> jax.Array:
        size, largest = jnp.sqrt(jnp.mean(at**2)), jnp.abs(vector).max()
        step = jnp.finfo(at.dtype).eps ** (1 / 3) * jnp.where(size > 0, size, 1)
        step /= jnp.where(largest > 0, largest, 1)
        return (gradient(at + step * vector) - gradient(at - step * vector)) / (2 * step)

    return next((way() for way in (forward, backward) if _can_run(way, at)), difference)
