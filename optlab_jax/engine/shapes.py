"""The shapes and dtypes that a run's state keeps from its first step to its last.

A Python loop lets them change at the first step, as when a total starts at `0`. A compiled loop
cannot, so the start is given those that it would soon have.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optlab_jax.engine import jaxprs
from optlab_jax.engine.traced import Draft, Tree
from optlab_jax.problems.base import is_key

_MOST_CHANGES = 4


def like(tree: Tree, shapes: Tree) -> Tree:
    def convert(x: jax.Array, shape: jax.ShapeDtypeStruct) -> jax.Array:
        x = x if is_key(shape) else jnp.asarray(x, shape.dtype)
        return x if x.shape == shape.shape else jnp.broadcast_to(x, shape.shape)

    return jax.tree.map(convert, tree, shapes)


def _wider(before: jax.ShapeDtypeStruct, after: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if is_key(before):
        return before
    with jax.numpy_dtype_promotion("standard"):
        return after.update(dtype=jnp.result_type(before, after))


def _kinds(shapes: Tree) -> list[tuple[object, ...]]:
    return [(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(shapes)]


def settled(what: str, step: Callable[[Tree], Draft], state: Tree) -> tuple[Draft, Tree]:
    """The draft of `step`, whose last result is the next state, and the shapes that this keeps."""
    for _ in range(_MOST_CHANGES):
        draft = step(state)
        before, after = state, draft.result[-1]
        if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
            break
        state = jax.tree.map(_wider, before, after)
        if _kinds(state) == _kinds(before):
            return draft, state
    raise ValueError(
        f"{what} changes its form in a step, from {before} to {after}. Start it in the form that"
        " it keeps, for example with zeros in place of None."
    )


def _has_gradient(loss: Callable[[Tree], jax.Array], weights: Tree, leaf: int) -> bool:
    """Whether the loss takes this leaf as floats, and then has a gradient by it."""
    leaves, tree = jax.tree.flatten(weights)
    leaves[leaf] = leaves[leaf].update(dtype=jnp.result_type(float))

    def gradient(scale: jax.Array, leaves: list[jax.Array]) -> jax.Array:
        def scaled(x: jax.Array) -> jax.Array:
            return scale * loss(jax.tree.unflatten(tree, [*leaves[:leaf], x, *leaves[leaf + 1 :]]))

        return jax.grad(scaled)(leaves[leaf])

    try:
        jaxpr = jax.make_jaxpr(gradient)(1.0, leaves)
    except TypeError, ValueError, IndexError:  # it is an index, or the like
        return False
    return jaxprs.arguments_used(jaxpr)[0]


def trainable(loss: Callable[[Tree], jax.Array], weights: Tree) -> Tree:
    """The weights' shapes, with floats for whole numbers that are plainly meant as a start."""
    pairs, tree = jax.tree.flatten_with_path(weights)
    leaves = [x for _, x in pairs]
    has_floats = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves)
    for i, (path, x) in enumerate(pairs):
        quantised = has_floats and x.dtype.itemsize < 4
        if quantised or not jnp.issubdtype(x.dtype, jnp.integer):
            continue
        if _has_gradient(loss, weights, i):
            if has_floats and not x.weak_type:
                raise TypeError(
                    f"The parameter {jax.tree_util.keystr(path)} holds whole numbers, which cannot"
                    " be trained. Start it as floats or, if it is meant to stay, close over it."
                )
            leaves[i] = x.update(dtype=jnp.result_type(float))
    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves):
        raise TypeError("`init` returns nothing that can be trained. Start the weights as floats.")
    return jax.tree.unflatten(tree, [x.update(weak_type=False) for x in leaves])
