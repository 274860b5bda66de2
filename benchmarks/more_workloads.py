"""Sweeps of further kinds, some of them through `from_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import call, cross_entropy, normal, normals, rates, rng, workload

import optlab_jax as ol


def own_loss(loss, init, data, batch_size, optimizer, axes, **rest):
    problem = ol.from_loss(loss, init, data, batch_size=batch_size, sampling="replacement")
    return {"problem": problem, "optimizer": optimizer, "axes": axes, **rest}


@workload
def dense_quadratic():
    """A matrix that all runs share, to a tolerance."""
    basis = np.linalg.qr(normal(40, 40))[0]
    matrix = basis * np.geomspace(1e-3, 1, 40, dtype=np.float32) @ basis.T
    return call(
        lambda key: jax.random.normal(key, (40,)),
        lambda w, key: 0.5 * w @ matrix @ w,
        optax.sgd,
        rates(0.05, 3, 24) | {"momentum": 1 - np.geomspace(0.01, 1, 12)},
        error=jnp.linalg.norm,
        seeds=24, steps=10_000, tol=1e-3,
    )  # fmt: skip


@workload
def softmax_regression():
    """A linear classifier on small minibatches; two axes."""
    x = normal(5000, 24)
    y = (x @ normal(24, 5)).argmax(1).astype(np.int32)
    return own_loss(
        lambda p, batch: cross_entropy(batch[0] @ p[0] + p[1], batch[1]).mean(),
        lambda key: [*normals(key, (24, 5)), jnp.zeros(5)],
        (x, y), 16,
        lambda learning_rate, decay: optax.adamw(learning_rate, weight_decay=decay),
        rates(1e-4, 0.1, 12) | {"decay": np.geomspace(1e-3, 1, 6)},
        seeds=16, steps=2000,
    )  # fmt: skip


@workload
def two_rings():
    """A network of 16 units a layer, on the full batch."""
    x = normal(96, 2)
    y = (np.hypot(*x.T) > 1.1).astype(np.float32)

    def loss(p, key):
        hidden = jnp.tanh(jnp.tanh(x @ p[0] + p[3]) @ p[1] + p[4])
        return optax.sigmoid_binary_cross_entropy((hidden @ p[2])[:, 0], y).mean()

    def init(key):
        return [*normals(key, (2, 16), (16, 16), (16, 1)), jnp.zeros(16), jnp.zeros(16)]

    return call(init, loss, optax.adam, rates(1e-4, 1e-2, 10), seeds=50, steps=1000)


@workload
def autoencoder():
    """Four layers, of widths 8 to 100."""
    x = np.tanh(normal(4000, 6) @ normal(6, 100))

    def loss(weights, batch):
        hidden = batch
        for weight in weights[:-1]:
            hidden = jax.nn.silu(hidden @ weight)
        return jnp.mean((hidden @ weights[-1] - batch) ** 2)

    def init(key):
        return normals(key, (100, 48), (48, 8), (8, 48), (48, 100))

    return own_loss(loss, init, x, 64, optax.nadam, rates(1e-4, 3e-3, 7), seeds=14, steps=1200)


@workload
def noisy_wells():
    """100 double wells under gradient noise; no matrix."""

    def loss(w, key):
        return jnp.sum((w**2 - 1) ** 2 + 0.2 * w + w * jax.random.normal(key, w.shape))

    return call(
        lambda key: jax.random.normal(key, (100,)),
        loss,
        lambda learning_rate, b1: optax.adam(learning_rate, b1),
        rates(1e-4, 1e-2, 15) | {"b1": np.array([0.0, 0.5, 0.9])},
        seeds=40, steps=4000,
    )  # fmt: skip


@workload
def pendulum():
    """Controls of a simulation, through which the gradient goes."""

    def loss(torques, key):
        def tick(state, torque):
            angle, speed = state
            speed += 0.05 * (torque - jnp.sin(angle))
            return (angle + 0.05 * speed, speed), None

        (angle, speed), _ = jax.lax.scan(tick, (0.0, 0.0), torques)
        return (angle - 2) ** 2 + speed**2 + 0.01 * jnp.sum(torques**2)

    return call(
        lambda key: jax.random.normal(key, (60,)),
        loss,
        optax.rmsprop,
        rates(1e-4, 1e-2, 20),
        seeds=100, steps=1500,
    )  # fmt: skip


@workload
def phase_retrieval():
    """A signal of 20 numbers from 120 squares, in float64, to a tolerance on the loss."""
    jax.config.update("jax_enable_x64", True)
    probes = normal(120, 20).astype(float) / 20**0.5
    squares = (probes @ normal(20)) ** 2
    return call(
        lambda key: jax.random.normal(key, (20,)),
        lambda w, key: jnp.mean(((probes @ w) ** 2 - squares) ** 2),
        lambda learning_rate: optax.sgd(learning_rate, 0.6),
        rates(1e-3, 0.5, 60),
        seeds=80, steps=15_000, tol=1e-10,
    )  # fmt: skip


@workload
def mixture():
    """The likelihood of three Gaussians, on minibatches."""
    x = normal(3000, 2) + 4 * normal(3, 2)[rng.integers(0, 3, 3000)]

    def loss(p, batch):
        means, scales, shares = p
        each = jax.scipy.stats.norm.logpdf(batch[:, None], means, jnp.exp(scales)).sum(-1)
        return -jax.nn.logsumexp(each + jax.nn.log_softmax(shares), 1).mean()

    def init(key):
        return jax.random.normal(key, (3, 2)), jnp.zeros((3, 2)), jnp.zeros(3)

    return own_loss(loss, init, x, 32, optax.adam, rates(1e-3, 0.1, 16), seeds=64, steps=2000)


@workload
def springs():
    """A chain of 24 stiffening springs, to a tolerance on its shape."""
    rest = np.linspace(0, 1, 24, dtype=np.float32)

    def loss(w, key):
        stretch = jnp.diff(jnp.pad(w - rest, 1))
        return jnp.sum(stretch**2 + 0.1 * stretch**4)

    return call(
        lambda key: 0.3 * jax.random.normal(key, (24,)),
        loss,
        lambda learning_rate, momentum: optax.sgd(learning_rate, momentum, nesterov=True),
        rates(1e-3, 0.2, 40) | {"momentum": np.linspace(0, 0.97, 20)},
        error=lambda w: jnp.abs(w - rest).max(),
        seeds=32, steps=20_000, tol=1e-3,
    )  # fmt: skip


@workload
def bag_of_words():
    """Mean embeddings of 20 tokens, then a hidden layer."""
    tokens = rng.integers(0, 300, (4000, 20), np.int32)
    labels = (tokens[:, :4].sum(1) // 300).astype(np.int32)

    def loss(p, batch):
        hidden = jax.nn.relu(p[0][batch[0]].mean(1) @ p[1])
        return cross_entropy(hidden @ p[2], batch[1]).mean()

    def init(key):
        return normals(key, (300, 24), (24, 48), (48, 4))

    data, axes = (tokens, labels), rates(1e-4, 3e-3, 9)
    return own_loss(loss, init, data, 32, optax.lamb, axes, seeds=20, steps=1000)


@workload
def wide_layer():
    """One hidden layer of 512 units; few runs."""
    x = normal(2000, 200)
    y = np.sin(x[:, :3])

    def loss(p, batch):
        return optax.huber_loss(jax.nn.gelu(batch[0] @ p[0]) @ p[1], batch[1]).mean()

    def init(key):
        return normals(key, (200, 512), (512, 3))

    return own_loss(loss, init, (x, y), 128, optax.lion, rates(1e-5, 3e-4, 4), seeds=5, steps=600)


@workload
def bandit():
    """A policy gradient over 10 arms, with noisy rewards; histories."""
    means = normal(10)

    def loss(logits, key):
        pull, noise = jax.random.split(key)
        chosen = jax.nn.one_hot(jax.random.categorical(pull, logits), 10)
        reward = chosen @ means + jax.random.normal(noise)
        return -reward * (chosen @ jax.nn.log_softmax(logits)) + 0.01 * logits @ logits

    return call(
        lambda key: jnp.zeros(10),
        loss,
        optax.rmsprop,
        rates(1e-4, 1e-2, 12),
        seeds=1000, steps=3000, record_every=300,
    )  # fmt: skip


@workload
def survival():
    """A Weibull regression on censored times, in minibatches; two axes."""
    x = normal(6000, 12)
    times = np.exp(x @ normal(12) / 4) * rng.weibull(1.5, 6000).astype(np.float32)
    data = x, np.log(np.minimum(times, 2)), (times < 2).astype(np.float32)

    def loss(p, batch):
        z = jnp.exp(p[1]) * (batch[1] - batch[0] @ p[0])
        return jnp.mean(jnp.exp(z) - batch[2] * (z + p[1]))

    def init(key):
        return 0.1 * jax.random.normal(key, (12,)), jnp.zeros(())

    axes = rates(1e-4, 0.03, 14) | {"b2": np.array([0.9, 0.99, 0.999])}
    return own_loss(loss, init, data, 64, optax.adabelief, axes, seeds=60, steps=4000)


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


@workload
def clusters():
    """Ten centres, each pulled by the points of a minibatch that are nearest to it."""
    x = normal(10, 8)[rng.integers(0, 10, 5000)] + 0.3 * normal(5000, 8)

    def loss(centres, batch):
        return jnp.sum((batch[0][:, None] - centres) ** 2, -1).min(1).mean()

    def init(key):
        return jax.random.normal(key, (10, 8))

    return own_loss(loss, init, (x,), 32, optax.sgd, rates(1e-3, 0.3, 16), seeds=60, steps=2000)
