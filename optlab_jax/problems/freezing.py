"""The part of a model that no run changes, which all runs share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
from flax import nnx, traverse_util

from optlab_jax import checks
from optlab_jax.problems.base import Params, Variables

type Path = tuple[Any, ...]  # of names and positions
type Trainable = str | Sequence[str] | type | Callable[[Path, Any], bool]


def flat(tree: Params) -> dict[Path, Any]:
    if isinstance(tree, nnx.State):
        return dict(nnx.to_flat_state(tree))
    return traverse_util.flatten_dict(dict(tree))


def _nested(leaves: Mapping[Path, Any], like: Params) -> Params:
    if isinstance(like, nnx.State):
        return nnx.from_flat_state(leaves)
    return traverse_util.unflatten_dict(leaves)


def select(tree: Params, paths: set[Path], keep: bool = True) -> Params:
    return _nested({path: x for path, x in flat(tree).items() if (path in paths) == keep}, tree)


def part(variables: Variables, paths: tuple[set[Path], set[Path]], keep: bool = True) -> Variables:
    """The weights and the state at `paths`, or all others."""
    return Variables(*(select(x, some, keep) for x, some in zip(variables, paths, strict=True)))


def join(frozen: Variables, own: Variables) -> Variables:
    return Variables(*(_nested(flat(a) | flat(b), a) for a, b in zip(frozen, own, strict=True)))


def trained_paths(params: Params, trainable: Trainable | None) -> set[Path]:
    """The weights that `trainable` picks. Each name in it must pick some."""
    leaves = flat(params)
    if trainable is None:
        return set(leaves)
    picked: set[Path] = set()
    for choice in trainable if isinstance(trainable, list | tuple | set) else [trainable]:
        if isinstance(choice, str):
            found = {p for p in leaves if f"/{choice}/" in f"/{'/'.join(map(str, p))}/"}
        else:
            test = nnx.filterlib.to_predicate(cast("nnx.filterlib.Filter", choice))
            found = {path for path, x in leaves.items() if test(path, x)}
        if not found:
            names = dict.fromkeys(name for path in leaves for name in path)
            raise ValueError(
                f"`trainable` picks no weight by {choice!r}. {checks.choices(choice, names)}"
            )
        picked |= found
    if not picked:
        raise ValueError("`trainable` is empty. Name the layers to train, or give None for all.")
    return picked


def changing_paths(next_state: Callable[[Params], Params], state: Params) -> set[Path]:
    """The parts of `state` that a step replaces."""
    changed: set[Path] = set()

    def watch(state: Params) -> None:
        before = {path: jax.tree.leaves(x) for path, x in flat(state).items()}
        for path, x in flat(next_state(state)).items():
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before[path])):
                changed.add(path)

    jax.eval_shape(watch, state)
    return changed
