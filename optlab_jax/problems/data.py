"""Splits as people have them, checked and turned into trees of arrays."""

import math
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from optlab_jax.problems.sampling import MOST_ROWS

type Array = np.ndarray | jax.Array
type Split = Any  # a pytree of arrays with one leading length
type Batch = Any  # some rows of a split


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "shape")


def length(split: Split) -> int:
    return jax.tree.leaves(split)[0].shape[0]


def take(split: Split, rows: Array) -> Batch:
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), split)


def shaped(split: Split, rows: int) -> Batch:
    """The shapes and dtypes of a batch of so many rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), split)


def leaves(what: str, split: Split) -> Iterator[tuple[str, Any]]:
    """Each leaf with its name, such as "train['mask']"."""
    for path, leaf in jax.tree.leaves_with_path(split):
        yield what + jax.tree_util.keystr(path), leaf


def check_room(given: Any) -> None:
    """Refuse data that a device cannot hold, before any of it is read or copied."""
    sized = {
        id(x): x
        for x in jax.tree.leaves(given)
        if hasattr(x, "shape") and not isinstance(x, jax.Array)
    }
    needed = 0
    for x in sized.values():
        dtype = getattr(x, "dtype", None)
        dtype = dtype if isinstance(dtype, np.dtype) and dtype.kind not in "OUST" else float
        needed += math.prod(x.shape) * jax.dtypes.canonicalize_dtype(dtype).itemsize
    device = jax.local_devices()[0].memory_stats() or {}
    free = psutil.virtual_memory().available
    if "bytes_limit" in device:
        free = device["bytes_limit"] - device.get("bytes_in_use", 0)
    if needed > free:
        raise ValueError(
            f"The data takes {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
            " Every split is held whole on the device. Give fewer rows, or a narrower dtype such"
            " as uint8, and convert each batch in the loss."
        )


def in_order_of(first: Any, what: str, given: Any) -> Any:
    """`given` with the columns of the DataFrame `first`, if both have names for them."""
    if not (is_frame(first) and is_frame(given)) or list(given.columns) == list(first.columns):
        return given
    _check_same("column", what, list(given.columns), list(first.columns))
    if len(set(given.columns)) < max(len(given.columns), len(first.columns)):
        raise ValueError(f"Some columns of {what} share a name. Give each its own.")
    return given[list(first.columns)]


def _check_same(kind: str, what: str, found: list[Any], wanted: list[Any]) -> None:
    for verb, these, those in (("lacks the", wanted, found), ("has an extra", found, wanted)):
        if odd := [name for name in these if name not in those]:
            raise ValueError(
                f"{what} {verb} {kind} {odd[0]!r}. Prepare every split in the same way."
            )


def array(what: str, given: Any, words: bool = False) -> Array:
    """Numbers in a dtype that JAX keeps. With `words`, text that is no number stays text."""
    if isinstance(given, jax.Array):
        found: Array = given
    else:
        found = _narrowed(what, _numbers(what, given, words))
    if found.ndim == 0 or not len(found):
        raise ValueError(f"There are no examples in {what}. Give one row for each.")
    return found


def _numbers(what: str, given: Any, words: bool) -> np.ndarray:
    if isinstance(given, Iterator) or callable(given):
        raise TypeError(
            f"{what} must be arrays, not a {type(given).__name__}. Join its batches into one"
            " array, from which the runs draw their own."
        )
    try:
        found = np.asarray(given)
        if found.dtype == object and found.size:  # rows that are lists, or pandas' nullable types
            missing = getattr(sys.modules.get("pandas"), "NA", None)
            items = [np.nan if x is None or x is missing else x for x in found.flat]
            joined = np.asarray(items)
            if joined.dtype.kind in "biuf":
                found = joined.reshape(found.shape + joined.shape[1:])
    except ValueError:
        raise ValueError(f"The rows of {what} have different lengths. Pad them to one.") from None
    if found.dtype.kind not in "OUSTMm":
        return found
    try:
        if found.dtype.kind in "Mm":
            raise TypeError("these are times")
        return found.astype(float)
    except (TypeError, ValueError) as error:
        if words and all(isinstance(x, str) for x in found.flat):
            return np.array(found.tolist(), str)
        if is_frame(given) and len(set(given.columns)) == len(given.columns):
            for name in given.columns:
                _numbers(f"the column {name!r} of {what}", given[name], False)
        raise ValueError(
            f"There must be only numbers in {what} ({error}). Encode, fill or drop the others."
        ) from None


def _narrowed(what: str, wide: np.ndarray) -> np.ndarray:
    if wide.dtype.kind == "U":
        return wide
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    if dtype == wide.dtype:
        return wide
    with np.errstate(over="ignore"):
        cast = wide.astype(dtype)
    lost = cast != wide if wide.dtype.kind in "iu" else np.isfinite(wide) & ~np.isfinite(cast)
    if lost.any():
        at = tuple(np.argwhere(np.atleast_1d(lost))[0])
        raise ValueError(
            f"Row {at[0]} of {what} holds {np.atleast_1d(wide)[at]}, but must be finite in {dtype}."
            " Rescale or renumber such values."
        )
    return cast


def first_gap(what: str, split: Split) -> tuple[int, str] | None:
    """The first row that holds NaN or an infinity, and a sentence that says so."""
    for name, leaf in leaves(what, split):
        if isinstance(leaf, jax.core.Tracer) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            continue
        values = np.asarray(leaf)
        if not (finite := np.isfinite(values)).all():
            at = np.unravel_index(finite.argmin(), finite.shape)
            return int(at[0]), f"The {name} hold {values[at]} in row {at[0]}"
    return None


def _is_rows(x: Any, rows: int | None) -> bool:
    """Whether a list is one array, written row by row, rather than a branch of the tree."""
    if type(x) not in (list, tuple):
        return False
    if not x or isinstance(x[0], numbers.Number | str | np.generic):
        return True
    if type(x[0]) in (list, tuple):
        return _is_rows(x[0], None) and (len(x) == rows if rows else type(x) is list)
    return hasattr(x[0], "shape") and (x[0].shape == () or len(x) == rows)


def tree(what: str, given: Any, first: Any, rows: int | None = None) -> Split:
    """`given` as a tree of arrays with one leading length. A DataFrame in it is a matrix.

    `first` is the same part of the first split, and `rows` the length, if that is known.
    """
    if isinstance(given, Mapping) and jax.tree_util.all_leaves([given]):
        given = dict(given)  # such as a tokenizer's result
    if rows is None and isinstance(given, Mapping | tuple):
        branches = given.values() if isinstance(given, Mapping) else given
        rows = next((x.shape[0] for x in branches if getattr(x, "shape", ())), None)
        rows = None if rows == len(given) else rows
    firsts = jax.tree.leaves_with_path(first, lambda x: _is_rows(x, None))
    frames = {path: x for path, x in firsts if is_frame(x)}

    def read(path: jax.tree_util.KeyPath, leaf: Any) -> Array:
        name = what + jax.tree_util.keystr(path)
        return array(name, in_order_of(frames.get(path), name, leaf))

    split = jax.tree.map_with_path(read, given, is_leaf=lambda x: _is_rows(x, rows))
    named = list(leaves(what, split))
    if not named:
        raise ValueError(f"There are no examples in {what}. Give arrays with one row for each.")
    for name, leaf in named:
        if len(leaf) != len(named[0][1]):
            raise ValueError(
                f"{name} has {len(leaf)} rows, but {named[0][0]} has {len(named[0][1])}. Every"
                " leaf needs one row for each example; let the loss close over what has none."
            )
    return split


def check_alike(what: str, split: Split, first: Split, same_shapes: bool = False) -> None:
    """Refuse a split that has other leaves than the first, or leaves of another rank."""
    found, wanted = dict(leaves("", split)), dict(leaves("", first))
    _check_same("leaf", what, list(found), list(wanted))
    for name, leaf in found.items():
        like = wanted[name]
        if leaf.ndim != like.ndim or (same_shapes and leaf.shape[1:] != like.shape[1:]):
            raise ValueError(
                f"The {what}{name} have shape {leaf.shape}, unlike {like.shape} in train."
                " Prepare every split in the same way."
            )


def _columns(what: str, frame: Any) -> dict[Any, Array]:
    if len(set(frame.columns)) < len(frame.columns):
        raise ValueError(f"Some columns of {what} share a name. Give each its own.")
    return {name: array(f"the column {name!r} of {what}", frame[name]) for name in frame.columns}


def read_splits(**given: Any) -> dict[str, Split]:
    """The splits that are not None, on the device. An array that they share is held once."""
    given = {name: x for name, x in given.items() if x is not None or name == "train"}
    check_room(given)
    splits: dict[str, Split] = {}
    for name, split in given.items():
        if is_frame(split):
            split = _columns(name, in_order_of(given["train"], name, split))
        earlier = (splits[other] for other in splits if given[other] is given[name])
        splits[name] = next(earlier, None)
        if splits[name] is None:
            splits[name] = tree(name, split, given["train"])
        check_alike(name, splits[name], splits["train"])
        if length(splits[name]) > MOST_ROWS:
            raise ValueError(f"{name} has over {MOST_ROWS:,} rows. Give fewer, or longer ones.")
    return dict(zip(splits, on_device(list(splits.values())), strict=True))


def on_device[T](arrays: T) -> T:
    distinct = {id(x): x for x in jax.tree.leaves(arrays)}
    with jax.ensure_compile_time_eval():  # a factory is called while a program is traced
        held = {key: jnp.asarray(x) for key, x in distinct.items()}
    return jax.tree.map(lambda x: held[id(x)], arrays)
