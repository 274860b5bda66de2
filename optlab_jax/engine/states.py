"""Run states as rows of bytes, in which they travel and are stored."""

import math

import jax
import numpy as np

from optlab_jax.engine import jaxprs
from optlab_jax.engine.traced import Tree
from optlab_jax.problems.base import is_key


def to_bytes(states: Tree, lanes: np.ndarray) -> np.ndarray:
    """Some of the states that are stacked along the first axis, each leaf after the one before."""
    leaves = (x for x in jax.tree.leaves(states) if x.size)
    rows = np.concatenate([jaxprs.as_bytes(x).reshape(len(x), -1) for x in leaves], axis=1)
    return rows if np.array_equal(lanes, np.arange(len(rows))) else rows[lanes]


def from_bytes(rows: np.ndarray, shapes: Tree) -> Tree:
    """The states that `to_bytes` was given, on the device, as `shapes` describes them."""
    start = 0

    def leaf(like: jax.ShapeDtypeStruct) -> jax.Array:
        nonlocal start
        plain = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        size = math.prod(plain.shape) * plain.dtype.itemsize // len(rows)
        own, start = rows[:, start : start + size].copy(), start + size
        array = own.reshape(-1).view(plain.dtype).reshape(plain.shape)
        if is_key(like):
            array = jax.random.wrap_key_data(array, dtype=like.dtype)
        return jax.device_put(array, like.sharding)

    return jax.tree.map(leaf, shapes)
