"""Sweeps for which nothing in the engine was tuned. Once one has steered a change, move it out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from more_workloads import own_loss
from workloads import call, cross_entropy, normal, normals, rates, rng, workload


@workload
def charges():
    """12 charges on a sphere, until their energy is near the icosahedron's."""
    apart = 1 - np.eye(12, dtype=np.float32)

    def loss(w, key=None):
        x = w / jnp.linalg.norm(w, axis=1, keepdims=True)
        squares = jnp.sum((x[:, None] - x) ** 2, -1)
        return jnp.sum(apart * jax.lax.rsqrt(squares + 1 - apart)) / 2

    return call(
        lambda key: jax.random.normal(key, (12, 3)),
        loss,
        optax.sgd,
        rates(1e-4, 1e-2, 24) | {"momentum": np.linspace(0, 0.9, 6)},
        error=lambda w: jnp.abs(loss(w) - 49.165253),
        seeds=24, steps=5000, tol=1e-3,
    )  # fmt: skip


@workload
def eigenvector():
    """The lowest Rayleigh quotient of a tridiagonal matrix, to a tolerance on the direction."""
    lowest = np.sin(np.pi * np.arange(1, 49, dtype=np.float32) / 49)
    lowest /= np.linalg.norm(lowest)

    def loss(w, key):
        return 2 - 2 * (w[1:] @ w[:-1]) / (w @ w)

    return call(
        lambda key: jax.random.normal(key, (48,)),
        loss,
        lambda learning_rate: optax.sgd(learning_rate, 0.8),
        rates(0.03, 10, 60),
        error=lambda w: jnp.linalg.norm(w - (w @ lowest) * lowest) / jnp.linalg.norm(w),
        seeds=200, steps=30_000, tol=1e-3,
    )  # fmt: skip


@workload
def tournament():
    """The strengths of 200 players, from minibatches of their games."""
    pairs, strengths = rng.integers(0, 200, (20_000, 2), np.int32), normal(200)
    won = (strengths[pairs] @ [1, -1] + rng.logistic(size=20_000) > 0).astype(np.float32)

    def loss(w, batch):
        lead = w[batch[0][:, 0]] - w[batch[0][:, 1]]
        return optax.sigmoid_binary_cross_entropy(lead, batch[1]).mean() + 1e-4 * w @ w

    def init(key):
        return 0.1 * jax.random.normal(key, (200,))

    axes = rates(1e-2, 1, 20)
    return own_loss(loss, init, (pairs, won), 64, optax.adagrad, axes, seeds=64, steps=3000)


@workload
def counts():
    """A Poisson regression with clipped gradients and a schedule; histories."""
    x = normal(10_000, 30)
    y = rng.poisson(np.exp(x @ normal(30) / 8)).astype(np.float32)

    def loss(p, batch):
        log_rate = batch[0] @ p[0] + p[1]
        return jnp.mean(jnp.exp(log_rate) - batch[1] * log_rate)

    def init(key):
        return 0.05 * jax.random.normal(key, (30,)), jnp.zeros(())

    def optimizer(learning_rate, limit):
        schedule = optax.cosine_decay_schedule(learning_rate, 5000)
        return optax.chain(optax.clip_by_global_norm(limit), optax.adam(schedule))

    axes = rates(1e-4, 0.03, 16) | {"limit": np.array([0.3, 1.0, 3.0, 10.0])}
    return own_loss(loss, init, (x, y), 48, optimizer, axes, seeds=40, steps=5000, record_every=500)


@workload
def normalised():
    """Two residual blocks with layer normalisation."""
    x = normal(3000, 20)
    labels = (np.sin(x[:, :6]) * x[:, 6:12]).argmax(1).astype(np.int32)

    def loss(p, batch):
        hidden = batch[0] @ p[0]
        for up, down in (p[1:3], p[3:5]):
            hidden += jax.nn.silu(jax.nn.standardize(hidden) @ up) @ down
        return cross_entropy(hidden @ p[5], batch[1]).mean()

    def init(key):
        return normals(key, (20, 24), *[(24, 72), (72, 24)] * 2, (24, 6))

    axes = rates(1e-4, 3e-3, 8)
    return own_loss(loss, init, (x, labels), 40, optax.adamw, axes, seeds=24, steps=800)


@workload
def oscillator():
    """A network that solves a differential equation: the loss has second derivatives in it."""

    def position(p, t):
        return jnp.tanh(jnp.tanh(t * p[0] + p[1]) @ p[2]) @ p[3]

    def loss(p, key):
        times, speed = jax.random.uniform(key, (32,), maxval=3), jax.grad(position, 1)
        residuals = jax.vmap(lambda t: jax.grad(speed, 1)(p, t) + position(p, t))(times)
        return jnp.mean(residuals**2) + (position(p, 0.0) - 1) ** 2 + speed(p, 0.0) ** 2

    def init(key):
        *first, matrix, last = normals(key, (20,), (20,), (20, 20), (20,))
        return *first, matrix, last / 5

    return call(init, loss, optax.adam, rates(1e-5, 1e-3, 10), seeds=30, steps=1000)
