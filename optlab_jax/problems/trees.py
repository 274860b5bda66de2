"""Trees of weights: their names, and holding one against the one that a problem expects."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.problems.base import Params

_MOST_SHOWN = 12


def widened(x: jax.Array) -> jax.Array:
    """A real number as a float of 32 bits at least."""
    return x if x.dtype == jnp.float64 or jnp.iscomplexobj(x) else x.astype(jnp.float32)


def path_names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The same names whatever the containers are. NNX wraps each array in a Variable."""
    keys = (key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _by_name(tree: Params) -> dict[str, Any]:
    return {"/".join(path_names(path)): x for path, x in jax.tree.leaves_with_path(tree)}


def describe(what: str, tree: Params) -> str:
    """The leaves' names and shapes, as in "params: bias (3,), kernel (4, 3)"."""
    shapes = [f"{name} {np.shape(x)}".strip() for name, x in _by_name(tree).items()]
    more = f" and {len(shapes) - _MOST_SHOWN} more" if len(shapes) > _MOST_SHOWN else ""
    return f"{what}: {', '.join(shapes[:_MOST_SHOWN])}{more}"


def matches(given: Params, wanted: Params) -> bool:
    """Whether both have leaves of the same names."""
    return _by_name(given).keys() == _by_name(wanted).keys()


def like(what: str, given: Params, wanted: Params, source: str) -> Params:
    """The leaves of `given` in the containers of `wanted`. Names and shapes must be the same."""
    expected = _by_name(wanted)
    structure: Any = jax.tree.structure(wanted)
    try:
        leaves = structure.flatten_up_to(given)  # a list may stand for an array
        if not all(isinstance(x, list) or jax.tree_util.all_leaves([x]) for x in leaves):
            raise ValueError
        found = dict(zip(expected, leaves, strict=True))
    except ValueError, TypeError:
        found = _by_name(given)
    faults = [f"it lacks {name or 'the array itself'!r}" for name in expected if name not in found]
    faults += [f"it has an extra {name or 'array'!r}" for name in found if name not in expected]
    faults += [
        f"{name or 'it'} has shape {np.shape(found[name])}, not {np.shape(x)}"
        for name, x in expected.items()
        if name in found and np.shape(found[name]) != np.shape(x)
    ]
    if faults:
        raise ValueError(
            f"{what} must be shaped like {source}, but {'; '.join(faults[:3])}. Rename, transpose"
            " or reshape it to match."
        )
    return jax.tree.unflatten(structure, [found[name] for name in expected])
