"""Leaves of a parameter tree, grouped by layer."""

from typing import Any

import jax


def by_layer(tree: Any) -> dict[str, list[Any]]:
    """The leaves under each name, such as "Dense_0" for its kernel and bias."""
    layers: dict[str, list[Any]] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # NNX wraps each array in a Variable, and Linen puts all of them under "params".
        keys = [key for key in path if key != jax.tree_util.GetAttrKey("value")]
        names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
        names = names[1:] if names[:1] == ["params"] else names
        layers.setdefault("/".join(names[:-1] or names), []).append(leaf)
    return layers
