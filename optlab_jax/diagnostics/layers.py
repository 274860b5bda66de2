"""Leaves of a parameter tree, grouped by layer."""

from typing import Any

import jax

from optlab_jax.problems.trees import path_names


def by_layer(tree: Any) -> dict[str, list[Any]]:
    """The leaves under each name, such as "Dense_0" for its kernel and bias."""
    layers: dict[str, list[Any]] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        names = path_names(path)
        names = names[1:] if names[:1] == ("params",) else names  # where Linen puts them all
        layers.setdefault("/".join(names[:-1] or names), []).append(leaf)
    return layers
