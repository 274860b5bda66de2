"""Arrays as people have them, checked and matched to what a model puts out."""

from typing import Any

import jax
import numpy as np

Splits = dict[str, tuple[np.ndarray, np.ndarray]]


def _array(what: str, given: Any, labels: bool) -> np.ndarray:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"The {what} have rows of different lengths. Pad them to one.") from None
    if array.dtype.kind in "OUS":
        try:
            array = array.astype(float)
        except (TypeError, ValueError) as error:
            if labels and all(isinstance(x, str) for x in array.flat):
                return array.astype(str)
            raise ValueError(
                f"The {what} must be numbers ({error}). Encode or fill those values first."
            ) from None
    if array.ndim == 0 or not len(array):
        raise ValueError(f"The {what} hold no examples. Give one row for each.")
    dtype = jax.dtypes.canonicalize_dtype(float if array.dtype == bool else array.dtype)
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    bad = cast != array if array.dtype.kind in "iu" else ~np.isfinite(cast)
    if bad.any():
        at = tuple(np.argwhere(bad)[0])
        raise ValueError(
            f"The {what} hold {array[at]} in row {at[0]}, but must be finite in {dtype}: no NaN,"
            " no infinity. Drop, fill or rescale such values."
        )
    return cast


def read_splits(**given: Any) -> Splits:
    """The splits that are not None, as NumPy arrays. Labels that are words are numbered A to Z."""
    splits = {}
    for name, split in given.items():
        if split is None and name != "train":
            continue
        if not isinstance(split, tuple | list) or len(split) != 2:
            raise TypeError(f"`{name}` must be a pair (inputs, targets).")
        inputs = _array(f"{name} inputs", split[0], labels=False)
        targets = _array(f"{name} targets", split[1], labels=True)
        if len(inputs) != len(targets):
            raise ValueError(
                f"`{name}` has {len(inputs)} inputs but {len(targets)} targets. Make them as long."
            )
        if inputs.ndim == 1 and inputs.dtype.kind not in "iu":  # one feature, not one example
            inputs = inputs[:, None]
        splits[name] = inputs, targets
        if inputs.shape[1:] != splits["train"][0].shape[1:]:
            raise ValueError(
                f"The {name} inputs have shape {inputs.shape}, unlike the train inputs'"
                f" {splits['train'][0].shape}. Prepare every split in the same way."
            )
    if any(targets.dtype.kind == "U" for _, targets in splits.values()):
        words = np.unique(splits["train"][1])
        for name, (inputs, targets) in splits.items():
            if len(unknown := np.setdiff1d(targets, words)):
                raise ValueError(f"The {name} label '{unknown[0]}' is not among the train labels.")
            splits[name] = inputs, np.searchsorted(words, targets).astype(np.int32)
    return splits


def like_outputs(targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Add or drop a last axis of length 1 if that gives each example `shape`."""
    own = targets.shape[1:]
    return targets.reshape(-1, *shape) if own == (*shape, 1) or (*own, 1) == shape else targets


def _mismatch(name: str, targets: np.ndarray, shape: tuple[int, ...], remedy: str) -> ValueError:
    return ValueError(
        f"The {name} targets have shape {targets.shape}, and the model puts out"
        f" {(len(targets), *shape)}. {remedy}"
    )


def values(name: str, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Targets for regression, shaped as the outputs, so that nothing broadcasts."""
    targets = like_outputs(targets, shape)
    if targets.shape[1:] != shape:
        raise _mismatch(name, targets, shape, "The squared error needs them to be the same.")
    return targets if targets.dtype.kind == "f" else targets.astype(np.float32)


def classes(name: str, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Targets for logits of `shape`: whole labels where possible, else probabilities."""
    if targets.shape[1:] == shape:
        if targets.min() < 0 or not np.allclose(targets.sum(-1), 1, atol=1e-2):
            raise ValueError(
                f"The {name} targets are shaped like one-hot labels, but their rows are not"
                " probabilities that add up to 1. Give integer labels, or another `loss`."
            )
        one_hot = np.all(targets.max(-1) == 1)
        return targets.argmax(-1).astype(np.int32) if one_hot else targets
    targets = like_outputs(targets, shape[:-1])
    if targets.shape[1:] != shape[:-1]:
        raise _mismatch(name, targets, shape, "Give one label for each row of logits.")
    bad = (targets < 0) | (targets >= shape[-1]) | (targets % 1 != 0)
    if bad.any():
        raise ValueError(
            f"The {name} labels hold {targets[bad][0]}, but the model's outputs allow the labels 0"
            f" to {shape[-1] - 1}. Renumber them, widen the last layer, or, for regression, pass"
            ' loss="squared_error".'
        )
    return targets.astype(np.int32)
