"""The problems on which `diagnose`'s advice is scored. Each is a function that makes one."""

import dataclasses
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn import datasets

import optlab_jax as ol


def standardised(x):
    return (x - x.mean(0)) / np.maximum(x.std(0), 1e-6)


def least_squares(x, y):
    def loss(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    return ol.from_loss(loss, np.zeros(x.shape[1]), (x, x @ np.linalg.lstsq(x, y)[0]))


def logistic(x, y):
    def loss(w, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean() + 1e-3 * w @ w

    return ol.from_loss(loss, np.zeros(x.shape[1]), (x, y))


def diabetes(raw):
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return x if raw else standardised(x), standardised(y)


def cancer(raw):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return x if raw else standardised(x), y


def zipf(classes, features, batch_size=None, penalty=0.0):
    """Random inputs, whose k-th class has 1/k of the first one's rows (Kunstner et al., 2024)."""
    labels = np.repeat(np.arange(classes), classes // np.arange(1, classes + 1))
    inputs = np.random.default_rng(0).uniform(size=(len(labels), features))

    def loss(w, batch):
        losses = optax.softmax_cross_entropy(batch[0] @ w, jax.nn.one_hot(batch[1], classes))
        return losses.mean() + penalty * jnp.sum(w**2)

    start = np.zeros((features, classes))
    return ol.from_loss(loss, start, (inputs, labels), batch_size=batch_size)


def words(vocabulary=128):
    """The next word of Python's reference from the last. Their frequencies have a heavy tail."""
    text = " ".join(pydoc_data.topics.topics.values()).lower().split()[:2000]
    _, tokens, counts = np.unique(text, return_inverse=True, return_counts=True)
    tokens = np.minimum(np.argsort(np.argsort(-counts, stable=True))[tokens], vocabulary - 1)
    model = nn.Sequential([nn.Embed(vocabulary, 16), nn.Dense(vocabulary)])
    return ol.from_flax(model, (tokens[:-1], tokens[1:]), batch_size=64)


def digits(model, batch_size=32, shift=0.0):
    x, y = ol.problems.digits(500).train
    return ol.from_flax(model, (x + shift, y), batch_size=batch_size)


def autoencoder():
    x = ol.problems.digits(500).train[0]
    model = ol.networks.MLP([24, 8, 24, 64], jnp.tanh)
    return ol.from_flax(model, (x, x), loss="squared_error", batch_size=64)


def sine():
    x = np.linspace(-1, 1, 128)
    model = ol.networks.MLP([24, 24, 1], jnp.tanh, uniform=True)
    return ol.from_flax(model, (x, np.sin(6 * x)), loss="squared_error")


def factorisation():
    rng = np.random.default_rng(0)
    target = rng.standard_normal((30, 4)) @ rng.standard_normal((4, 30))
    return ol.Problem(
        lambda key: 0.3 * jax.random.normal(key, (2, 30, 4)),
        lambda w, key: jnp.mean((w[0] @ w[1].T - target) ** 2),
    )


def after_adamw(problem, learning_rate=3e-3, steps=150):
    """The problem from a checkpoint."""
    optimizer = ol.adamw(learning_rate)

    def step(carry, key):
        params, state = carry
        updates, state = optimizer.update(jax.grad(problem.loss)(params, key), state, params)
        return (optax.apply_updates(params, updates), state), None

    start, keys = problem.init(jax.random.key(0)), jax.random.split(jax.random.key(1), steps)
    (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), keys)
    return dataclasses.replace(problem, init=lambda key: weights)


MLP = ol.networks.MLP

PROBLEMS = {
    "quadratic, κ = 3": lambda: ol.problems.quadratic(3.0),
    "quadratic, κ = 10⁴": lambda: ol.problems.quadratic(1e4),
    "quadratic, κ = 10⁴, rotated": lambda: ol.problems.quadratic(1e4, rotated=True),
    "least squares, raw diabetes": lambda: least_squares(*diabetes(raw=True)),
    "least squares, standardised diabetes": lambda: least_squares(*diabetes(raw=False)),
    "least squares, standardised cancer": lambda: least_squares(*cancer(raw=False)),
    "logistic, raw cancer": lambda: logistic(*cancer(raw=True)),
    "logistic, standardised cancer": lambda: logistic(*cancer(raw=False)),
    "softmax, Zipf classes": lambda: zipf(128, 128, batch_size=128),
    "softmax, Zipf classes, L2": lambda: zipf(32, 40, penalty=1e-4),
    "matrix factorisation": factorisation,
    "MLP, raw wine": lambda: ol.from_flax(MLP([16, 3]), ol.problems.wine().train, batch_size=32),
    "MLP, digits": lambda: digits(MLP([32, 10])),
    "MLP, uncentred digits": lambda: digits(MLP([32, 10]), shift=3.0),
    "MLP, sine": sine,
    "autoencoder": autoencoder,
    "transformer, digits": lambda: digits(ol.networks.Transformer(10, layers=1), 8),
    "next word": words,
    "MLP, digits, from AdamW": lambda: after_adamw(digits(MLP([32, 10]))),
    "next word, from AdamW": lambda: after_adamw(words()),
}
