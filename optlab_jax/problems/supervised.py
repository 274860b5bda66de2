"""`from_flax`: a model and arrays as a `Problem`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optlab_jax import checks
from optlab_jax.problems import data, models
from optlab_jax.problems.base import Part, Problem

EVALUATION_BATCH = 512

Score = Callable[[jax.Array, jax.Array], jax.Array]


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


def _accuracy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _logits(outputs)
    labels = targets.argmax(-1) if targets.shape == logits.shape else targets
    return (logits.argmax(-1) == labels) & jnp.isfinite(logits.max(-1))


class _Task(NamedTuple):
    targets: dict[str, np.ndarray]
    scores: dict[str, Score]  # "loss", and "accuracy" for a classifier
    chance: dict[str, float]


def _classification(splits: data.Splits, outputs: Any, loss: Score) -> _Task:
    shape = jax.eval_shape(_logits, outputs).shape[1:]
    labels = {name: data.classes(name, targets, shape) for name, (_, targets) in splits.items()}
    train = labels["train"] if labels["train"].dtype.kind == "i" else labels["train"].argmax(-1)
    commonest = float(np.bincount(train.ravel()).max() / train.size)
    return _Task(labels, {"loss": loss, "accuracy": _accuracy}, {"train_accuracy": commonest})


def _task(loss: str | Score, splits: data.Splits, outputs: Any) -> _Task:
    shape = outputs.shape[1:]
    if loss == "cross_entropy":
        return _classification(splits, outputs, _cross_entropy)
    if loss == "squared_error":
        values = {name: data.values(name, targets, shape) for name, (_, targets) in splits.items()}
        variance = float(values["train"].var(axis=0, dtype=float).mean())
        return _Task(values, {"loss": optax.squared_error}, {"train_loss": variance})
    if not callable(loss):
        known = checks.choices(loss, ["cross_entropy", "squared_error"])
        raise ValueError(f"Unknown loss {loss!r}. {known} Or give a function (outputs, targets).")
    train = splits["train"][1]
    fits_logits = train.shape[1:] == shape[:-1] and shape and shape[-1] > 1
    # A negative label is the user's own mark, as for padding.
    if fits_logits and train.dtype.kind in "iu" and train.min() >= 0:
        return _classification(splits, outputs, loss)
    targets = {name: data.like_outputs(y, shape) for name, (_, y) in splits.items()}
    return _Task(targets, {"loss": loss}, {})


def _mean(score: Score, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    outputs = outputs if outputs.dtype == jnp.float64 else outputs.astype(jnp.float32)
    return jnp.mean(score(outputs, targets), dtype=outputs.dtype)


def _sample(split: tuple[jax.Array, ...], rows: int | None) -> tuple[jax.Array, ...]:
    """At most `rows` of a split: always the same, and at random, since it may be sorted."""
    if rows is None or rows >= len(split[0]):
        return split
    chosen = np.sort(np.random.default_rng(0).choice(len(split[0]), rows, replace=False))
    return tuple(x[chosen] for x in split)


def _in_batches(means_of: Any, inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    """Means over a whole split, with the memory of one batch."""
    n, size = len(inputs), EVALUATION_BATCH
    if n <= 2 * size:
        return means_of(inputs, targets)

    def batch(start: Any, length: int) -> dict[str, jax.Array]:
        rows = (jax.lax.dynamic_slice_in_dim(x, start, length) for x in (inputs, targets))
        return {name: mean * length for name, mean in means_of(*rows).items()}

    sums = jax.lax.map(lambda i: batch(i * size, size), jnp.arange(n // size))
    totals = {name: each.sum() for name, each in sums.items()}
    rest = batch(n - n % size, n % size) if n % size else {}
    return {name: (total + rest.get(name, 0)) / n for name, total in totals.items()}


def from_flax(
    model: Any,
    train: Any,
    validation: Any = None,
    test: Any = None,
    *,
    loss: str | Score = "cross_entropy",
    batch_size: int | None = None,
) -> Problem:
    """A Flax model and its data as a `Problem`.

    The model is trained in training mode and measured in evaluation mode. BatchNorm statistics are
    carried along and never reach the optimizer.

    Args:
        model: a Linen module, or a function from `nnx.Rngs` to an NNX module.
        train, validation, test: `(inputs, targets)`, as arrays, lists or pandas objects. Each
            gives the metrics `SPLIT_loss` and, for a classifier, `SPLIT_accuracy`.
        loss: "cross_entropy", for labels that are integers, words or one-hot; "squared_error"; or
            a function `(outputs, targets)`, whose result is averaged.
        batch_size: how many examples each step draws, with replacement. None uses them all.

    Returns:
        A problem whose `error` is `train_loss`.

    >>> problem = ol.from_flax(ol.networks.MLP([16, 3]), *ol.problems.wine(), batch_size=32)
    >>> [name for name in problem.metrics if name.endswith("accuracy")]
    ['train_accuracy', 'validation_accuracy', 'test_accuracy']
    """
    network = models.adapt(model)
    splits = data.read_splits(train=train, validation=validation, test=test)
    size = len(splits["train"][0])
    batch = size if batch_size is None else min(size, checks.count("batch_size", batch_size))
    example = splits["train"][0][:1].copy()

    def probe(key: jax.Array) -> Any:
        params, state = network.init(key, jnp.asarray(example))
        return state, network.apply(params, state, jnp.repeat(example, 3, 0), key, False)[0]

    state, outputs = jax.eval_shape(probe, jax.eval_shape(jax.random.key, 0))
    if getattr(outputs, "shape", ())[:1] != (3,):
        raise ValueError(
            f"The model must return one array with a row for each example. For 3 it gave {outputs}."
        )
    task = _task(loss, splits, outputs)
    held = {
        name: (jnp.asarray(x), jnp.asarray(task.targets[name])) for name, (x, _) in splits.items()
    }
    scores, has_state = task.scores, bool(jax.tree.leaves(state))

    def init(key: jax.Array) -> Any:
        variables = network.init(key, jnp.asarray(example))
        return variables if has_state else variables.params

    def apply(params: Any, inputs: jax.Array, key: jax.Array, training: bool) -> Any:
        weights, carried = params if has_state else (params, state)
        return network.apply(weights, carried, inputs, key, training)

    def loss_and_state(params: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        inputs, targets = held["train"]
        if batch < size:
            rows = jax.random.randint(key, (batch,), 0, size, jnp.int32)
            inputs, targets = inputs[rows], targets[rows]
        outputs, next_state = apply(params, inputs, jax.random.fold_in(key, 2**31), True)
        return _mean(scores["loss"], outputs, targets), next_state

    def evaluate(split: str, params: Any, *names: str, rows: int | None = None) -> Any:
        def means_of(inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
            outputs = apply(params, inputs, jax.random.key(0), False)[0]
            return {name: _mean(scores[name], outputs, targets) for name in names or scores}

        return _in_batches(means_of, *_sample(held[split], rows))

    passes = {split: functools.partial(evaluate, split) for split in held}
    metrics = {
        f"{split}_{name}": Part(passes[split], name, len(inputs))
        for split, (inputs, _) in held.items()
        for name in scores
    }
    return Problem(
        init,
        lambda params, key: loss_and_state(params, key)[0],
        metrics["train_loss"],
        metrics,
        chance=task.chance,
        loss_and_state=loss_and_state if has_state else None,
    )
