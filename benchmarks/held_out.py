"""Sweeps for which nothing in the engine was tuned. Once one has steered a change, move it out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from more_workloads import own_loss
from workloads import call, cross_entropy, normal, normals, rates, workload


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
def quantiles():
    """A network with dropout that predicts five quantiles."""
    x, levels = normal(4000, 6), np.linspace(0.1, 0.9, 5, dtype=np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2] * normal(4000, 1) / 2

    def loss(p, key):
        batch, drop = jax.random.split(key)
        rows = jax.random.randint(batch, (64,), 0, len(x))
        hidden = jax.nn.softplus(jnp.asarray(x)[rows] @ p[0])
        hidden *= jax.random.bernoulli(drop, 0.8, hidden.shape) / 0.8
        miss = jnp.asarray(y)[rows] - hidden @ p[1]
        return jnp.maximum(levels * miss, (levels - 1) * miss).mean()

    def init(key):
        return normals(key, (6, 40), (40, 5))

    return call(init, loss, optax.nadam, rates(1e-4, 3e-3, 12), seeds=32, steps=1500)


@workload
def denoising():
    """A picture of 40 by 40 points, under a penalty on its variation; histories."""
    picture = np.kron(normal(5, 5), np.ones((8, 8), np.float32)) + 0.3 * normal(40, 40)

    def loss(w, key):
        variation = sum(jnp.sqrt(jnp.diff(w, axis=i) ** 2 + 0.01).sum() for i in (0, 1))
        return jnp.sum((w - picture) ** 2) + 0.3 * variation

    return call(
        lambda key: jax.random.normal(key, picture.shape),
        loss,
        optax.sgd,
        rates(1e-4, 0.03, 30) | {"momentum": np.linspace(0, 0.9, 10)},
        seeds=8, steps=1500, record_every=100,
    )  # fmt: skip


@workload
def experts():
    """Six linear experts behind a softmax gate."""
    x = normal(8000, 16)
    y = np.abs(x @ normal(16, 3)).max(1) / 4

    def loss(p, batch):
        guesses = jnp.sum(jax.nn.softmax(batch[0] @ p[0]) * (batch[0] @ p[1]), 1)
        return optax.log_cosh(guesses, batch[1]).mean()

    def init(key):
        return normals(key, (16, 6), (16, 6))

    axes = rates(1e-4, 1e-2, 18)
    return own_loss(loss, init, (x, y), 50, optax.yogi, axes, seeds=50, steps=2500)
