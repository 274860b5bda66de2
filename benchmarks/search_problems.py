"""Searches of many kinds. Each optimizer names `steps`, and a lower score is better."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optlab_jax as ol

SEARCHES = {}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Search(NamedTuple):
    init: Callable
    loss: Callable
    score: Callable
    optimizer: Callable
    space: dict
    steps: int


def search(make):
    SEARCHES[make.__name__] = make
    return make


def network(widths, x, y, error, *, train, batch=32, activation=jax.nn.relu, dropout=0.0):
    """`init`, `loss` and `score`. The rows after `train` validate."""
    x, y = jnp.asarray(x), jnp.asarray(y)

    def init(key):
        keys = jax.random.split(key, len(widths) - 1)
        layers = zip(keys, itertools.pairwise(widths), strict=True)
        return [(jax.random.normal(k, s) / s[0] ** 0.5, jnp.zeros(s[1])) for k, s in layers]

    def mean_error(params, rows, key=None):
        h = x[rows]
        for weight, bias in params[:-1]:
            h = activation(h @ weight + bias)
        if dropout and key is not None:
            h *= jax.random.bernoulli(key, 1 - dropout, h.shape) / (1 - dropout)
        return error(h @ params[-1][0] + params[-1][1], y[rows]).mean()

    def loss(params, key):
        draw, drop = jax.random.split(key)
        return mean_error(params, jax.random.randint(draw, (batch,), 0, train), drop)

    return init, loss, lambda params: mean_error(params, slice(train, None))


def teacher(rows, inputs, outputs, noise):
    rng = np.random.default_rng(inputs)
    x = rng.standard_normal((rows, inputs))
    y = np.tanh(x @ rng.standard_normal((inputs, 24)) / inputs**0.5) @ rng.standard_normal(
        (24, outputs)
    )
    return x.astype(np.float32), (y / y.std() + noise * rng.standard_normal(y.shape)).astype("f4")


@search
def one_range():
    """Adam's rate on a regression."""
    task = network((16, 96, 96, 2), *teacher(6000, 16, 2, 0.1), optax.squared_error, train=4000)
    space = {"learning_rate": ol.Log(1e-6, 1.0)}
    return Search(*task, lambda learning_rate, steps: optax.adam(learning_rate), space, 10_000)


@search
def six_ranges():
    """All of AdamW and its warmup, on a classifier with dropout."""
    x, y = teacher(4000, 32, 6, 0.3)
    task = network((32, 96, 6), x, y.argmax(1), cross_entropy, train=2000, dropout=0.1)

    def optimizer(learning_rate, b1, b2, eps, weight_decay, warmup, steps):
        def rate(t):
            return learning_rate * jnp.minimum((t + 1) / (warmup * steps), 1) * (1 - t / steps)

        return optax.adamw(rate, b1, b2, eps, weight_decay=weight_decay)

    space = {"learning_rate": ol.Log(1e-5, 0.3), "b1": ol.Decay(0.3, 0.99)}
    space |= {"b2": ol.Decay(0.9, 0.9999), "eps": ol.Log(1e-10, 1e-2)}
    space |= {"weight_decay": ol.Log(1e-4, 3.0), "warmup": ol.Linear(0.01, 0.5)}
    return Search(*task, optimizer, space, 15_000)


@search
def a_choice():
    """Which rule, with its rate and clipping."""
    data = teacher(5000, 12, 3, 0.05)
    task = network((12, 64, 64, 3), *data, optax.squared_error, train=4000, activation=jnp.tanh)

    def optimizer(rule, learning_rate, clip, steps):
        rate = optax.cosine_decay_schedule(learning_rate, steps)
        return optax.chain(optax.clip_by_global_norm(clip), getattr(optax, rule)(rate))

    space = {"rule": ["sgd", "adagrad", "adam"], "learning_rate": ol.Log(1e-4, 3.0)}
    return Search(*task, optimizer, space | {"clip": ol.Log(0.01, 10.0)}, 20_000)


@search
def noisy_score():
    """Small batches at a constant rate: the last weights are a lottery."""
    x, y = teacher(3000, 40, 5, 0.5)
    task = network((40, 48, 5), x, y.argmax(1), cross_entropy, train=2500, batch=4)

    def optimizer(learning_rate, momentum, steps):
        return optax.sgd(learning_rate, momentum)

    space = {"learning_rate": ol.Log(1e-5, 1.0), "momentum": ol.Decay(0.1, 0.995)}
    return Search(*task, optimizer, space, 60_000)


@search
def beside_divergence():
    """Gradient descent on a stiff least-squares problem gains until it blows up."""
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((400, 300)) * np.geomspace(1, 1e-3, 300), jnp.float32)
    y = x @ jnp.asarray(rng.standard_normal(300), jnp.float32)

    def score(w):
        return jnp.mean((x @ w - y) ** 2)

    return Search(
        lambda key: jax.random.normal(key, (300,)),
        lambda w, key: score(w),
        score,
        lambda learning_rate, steps: optax.sgd(learning_rate),
        {"learning_rate": ol.Log(1e-3, 100.0)},
        15_000,
    )


@search
def late_schedule():
    """A constant rate that falls only in the last tenth, so the best run trails until then."""
    task = network((10, 64, 64, 1), *teacher(9000, 10, 1, 0.05), optax.squared_error, train=8000)

    def optimizer(learning_rate, weight_decay, steps):
        def rate(t):
            return learning_rate * jnp.minimum(1, 10 * (1 - t / steps))

        return optax.adamw(rate, weight_decay=weight_decay)

    space = {"learning_rate": ol.Log(1e-5, 0.3), "weight_decay": ol.Log(1e-4, 1.0)}
    return Search(*task, optimizer, space, 15_000)
