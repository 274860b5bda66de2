"""Targets matched to what a model puts out, with their loss and what chance scores on them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optlab_jax import checks
from optlab_jax.problems import data
from optlab_jax.problems.losses import check_rows_meet_their_own

type Targets = dict[str, Any]  # of each split
type Loss = Callable[[Any, Any], Any]  # of outputs and targets

_MOST_OUTPUTS = 2**22  # numbers, on which the best constant output is sought
_MOST_TRIED = 8  # classes, on which a loss is tried for whether it classifies


class Task(NamedTuple):
    targets: Targets
    loss: Loss
    classifies: bool
    chance: dict[str, float]  # on the training split


def _logits(outputs: jax.Array) -> jax.Array:
    """A single output is the logit of class 1 against class 0."""
    if outputs.ndim == 1:
        outputs = outputs[:, None]
    if outputs.shape[-1] == 1:
        outputs = jnp.concatenate([jnp.zeros_like(outputs), outputs], axis=-1)
    return outputs


def _cross_entropy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _logits(outputs)
    if targets.shape == logits.shape:
        return optax.softmax_cross_entropy(logits, targets)
    # A mask in place of an index: the index's gradient is a scatter, which is slow under vmap.
    chosen = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    return -jnp.where(chosen, jax.nn.log_softmax(logits), 0.0).sum(-1)


def accuracy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _logits(outputs)
    labels = targets.argmax(-1) if targets.shape == logits.shape else targets
    return jnp.mean(
        (logits.argmax(-1) == labels) & jnp.isfinite(logits.max(-1)), dtype=logits.dtype
    )


def mean(loss: Loss, outputs: Any, targets: Any) -> tuple[jax.Array, Any]:
    """The mean of what `loss` gives, and its `aux`."""
    found = loss(outputs, targets)
    values, aux = found if isinstance(found, tuple) else (found, {})
    return jnp.mean(values), aux


def _numbered(targets: Targets) -> Targets:
    """Labels that are words, numbered from A to Z."""
    if not any(getattr(y, "dtype", np.dtype(int)).kind == "U" for y in targets.values()):
        return targets
    words = np.unique(targets["train"])
    for name, labels in targets.items():
        if len(unknown := np.setdiff1d(labels, words)):
            raise ValueError(f"The {name} label '{unknown[0]}' is not among the train labels.")
    return {name: np.searchsorted(words, y).astype(np.int32) for name, y in targets.items()}


def _numeric(targets: Targets, remedy: str = "") -> Targets:
    try:
        return {name: data.array(f"the {name} targets", y) for name, y in targets.items()}
    except ValueError as error:
        raise ValueError(f"{error}{remedy}") from None


def _like_outputs(targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Add or drop a last axis of length 1 if that gives each example `shape`."""
    own = targets.shape[1:]
    return targets.reshape(-1, *shape) if own == (*shape, 1) or (*own, 1) == shape else targets


def _mismatch(name: str, targets: np.ndarray, shape: tuple[int, ...], remedy: str) -> ValueError:
    return ValueError(
        f"The {name} targets have shape {targets.shape}, and the model puts out"
        f" {(len(targets), *shape)}. {remedy}"
    )


def _values(name: str, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Targets for regression, shaped as the outputs, so that nothing broadcasts."""
    targets = _like_outputs(targets, shape)
    if targets.shape[1:] != shape:
        raise _mismatch(name, targets, shape, "The squared error needs them to be the same.")
    return targets if targets.dtype.kind == "f" else targets.astype(np.float32)


def _classes(name: str, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Targets for logits of `shape`: whole labels where possible, else probabilities."""
    if targets.shape[1:] == shape:
        if targets.min() < 0 or not np.allclose(targets.sum(-1), 1, atol=1e-2):
            raise ValueError(
                f"The {name} targets are shaped like one-hot labels, but their rows are not"
                " probabilities that add up to 1. Give integer labels, or another `loss`."
            )
        one_hot = np.all(targets.max(-1) == 1)
        return targets.argmax(-1).astype(np.int32) if one_hot else targets
    targets = _like_outputs(targets, shape[:-1])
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


def _shares(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.dtype.kind == "i":
        return np.bincount(labels.ravel(), minlength=classes) / labels.size
    return labels.reshape(-1, classes).mean(0, dtype=float)


def _commonest(labels: np.ndarray) -> float:
    whole = labels if labels.dtype.kind == "i" else labels.argmax(-1)
    return float(np.bincount(whole.ravel()).max() / whole.size)


def _least_constant_loss(loss: Loss, labels: np.ndarray, classes: int) -> float:
    """Under class weights the best constant output is not the labels' shares, so it is sought."""
    from scipy.optimize import minimize

    rows = min(len(labels), max(1, _MOST_OUTPUTS // (labels[0].size * classes)))
    some = labels[np.random.default_rng(0).choice(len(labels), rows, replace=False)]

    @jax.jit
    @jax.value_and_grad
    def constant(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return mean(loss, jnp.broadcast_to(logits, (*labels.shape, classes)), labels)[0]

    def objective(logits: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = constant(logits, some)
        return float(value), np.asarray(slope, float)

    start = np.log(_shares(labels, classes) + 1e-9)
    return minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxfun": 50}).fun


def _rewards_the_label(loss: Loss, labels: np.ndarray, classes: int) -> bool:
    """Whether the loss of each label is least when that label's output is the largest."""
    tried = np.arange(min(classes, _MOST_TRIED), dtype=np.int32)

    def score(label: jax.Array, largest: jax.Array) -> jax.Array:
        shape = (2, *labels.shape[1:])
        outputs = 0.1 / classes + 0.9 * jax.nn.one_hot(jnp.full(shape, largest), classes)
        return mean(loss, outputs, jnp.full(shape, label))[0]

    def table(tried: jax.Array) -> jax.Array:
        return jax.lax.map(lambda y: jax.lax.map(functools.partial(score, y), tried), tried)

    losses = np.asarray(jax.jit(table)(tried))
    counted = np.ptp(losses, axis=1) > 0  # a class may have the weight 0
    return bool(counted.any() and np.all((losses.argmin(1) == tried)[counted]))


def _own_classifier(loss: Loss, targets: Targets, shape: tuple[int, ...]) -> Task | None:
    """Whole targets may as well be counts. They are classes if the loss treats them so."""
    labels = _numbered(targets)
    if not shape or shape[-1] < 2 or labels["train"].shape[1:] != shape[:-1]:
        return None
    # A negative label is the user's own mark, as for padding.
    if any(y.dtype.kind not in "iu" or y.min() < 0 for y in labels.values()):
        return None
    train = labels["train"].astype(np.int32)
    chance = {}
    try:
        with jax.core.eval_context():
            if not _rewards_the_label(loss, train, shape[-1]):
                return None
            labels = {name: _classes(name, y, shape) for name, y in labels.items()}
            least = _least_constant_loss(loss, train, shape[-1])
            chance = {"accuracy": _commonest(train), "loss": least}
    except jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError:  # it closes over an axis
        if train.max() >= shape[-1]:
            return None
    return Task(labels, loss, True, chance)


def _own(loss: Loss, targets: Targets, outputs: Any) -> Task:
    """The targets as they were given, unless the loss needs them shaped as the outputs are."""
    if not hasattr(outputs, "shape") or not isinstance(targets["train"], np.ndarray):
        return Task(targets, loss, False, {})
    shape = outputs.shape[1:]
    if task := _own_classifier(loss, targets, shape):
        return task
    words = {name: np.unique(y) for name, y in targets.items() if y.dtype.kind == "U"}
    if words and len(words.get("train", words)) <= max(2, *shape[-1:], 0):
        targets = _numbered(targets)
    targets = _numeric(targets)
    matched = {name: _like_outputs(y, shape) for name, y in targets.items()}
    if matched["train"].shape == targets["train"].shape:
        return Task(matched, loss, False, {})

    def score(scale: jax.Array, batch: Any, *_: Any) -> dict[str, jax.Array]:
        return {"loss": mean(loss, scale * batch[0], batch[1])[0]}

    rows = jax.ShapeDtypeStruct((len(matched["train"]), *shape), outputs.dtype)
    try:
        check_rows_meet_their_own(
            score, jax.ShapeDtypeStruct((), rows.dtype), (rows, matched["train"])
        )
    except ValueError, TypeError, AssertionError:  # it broadcasts, or refuses that shape
        return Task(targets, loss, False, {})
    return Task(matched, loss, False, {})


def task(loss: str | Loss, targets: Mapping[str, Any], outputs: Any) -> Task:
    """`targets` are those of each split, and `outputs` the shapes of the model's for a batch."""
    targets = dict(targets)
    if callable(loss):
        return _own(loss, targets, outputs)
    if loss not in ("cross_entropy", "squared_error"):
        known = checks.choices(loss, ["cross_entropy", "squared_error"])
        raise ValueError(f"Unknown loss {loss!r}. {known} Or give a function (outputs, targets).")
    if not hasattr(outputs, "shape") or not isinstance(targets["train"], np.ndarray):
        raise ValueError(
            f"For {loss!r}, the model must return one array, and the targets must be one that no"
            " axis changes. For others, give `loss` as a function (outputs, targets)."
        )
    if loss == "squared_error":
        shape = outputs.shape[1:]
        values = {name: _values(name, y, shape) for name, y in _numeric(targets).items()}
        variance = float(values["train"].var(axis=0, dtype=float).mean())
        return Task(values, optax.squared_error, False, {"loss": variance})
    shape = jax.eval_shape(_logits, outputs).shape[1:]
    labels = {name: _classes(name, y, shape) for name, y in _numbered(targets).items()}
    shares = _shares(labels["train"], shape[-1])
    entropy = -float(shares @ np.log(np.where(shares > 0, shares, 1)))
    chance = {"accuracy": _commonest(labels["train"]), "loss": entropy}
    return Task(labels, _cross_entropy, True, chance)
