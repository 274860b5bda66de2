"""Sweeps of many kinds. Each function gives the arguments of one call of `sweep`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optlab_jax as ol

WORKLOADS = {}
rng = np.random.default_rng(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def workload(make):
    WORKLOADS[make.__name__] = make
    return make


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def normals(key, *shapes):
    keys = jax.random.split(key, len(shapes))
    return [
        jax.random.normal(k, s) / np.prod(s[:-1]) ** 0.5 for k, s in zip(keys, shapes, strict=True)
    ]


def call(init, loss, optimizer, axes, error=None, **rest):
    return {"problem": ol.Problem(init, loss, error), "optimizer": optimizer, "axes": axes, **rest}


def rates(low, high, count):
    return {"learning_rate": np.geomspace(low, high, count)}


@workload
def rosenbrock():
    """2 numbers in float64; very unequal lengths."""
    jax.config.update("jax_enable_x64", True)
    return call(
        lambda key: jax.random.normal(key, (2,)),
        lambda w, key: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2,
        optax.sgd,
        rates(1e-5, 1e-3, 40) | {"momentum": np.linspace(0, 0.99, 40)},
        error=lambda w: jnp.linalg.norm(w - 1),
        seeds=16, steps=40_000, tol=1e-4,
    )  # fmt: skip


@workload
def logistic():
    """Full batch; many settings and few seeds; histories."""
    x = normal(4000, 100)
    y = (x @ normal(100) + normal(4000) > 0).astype(np.float32)
    return call(
        lambda key: 0.1 * jax.random.normal(key, (100,)),
        lambda w, key: optax.sigmoid_binary_cross_entropy(jnp.asarray(x) @ w, y).mean(),
        lambda learning_rate: optax.sgd(learning_rate, 0.9),
        rates(1e-3, 1, 128),
        seeds=3, steps=600, record_every=20,
    )  # fmt: skip


@workload
def million():
    """A million parameters in one leaf; cheap steps."""
    target = normal(1_000_000)
    return call(
        lambda key: jax.random.uniform(key, target.shape),
        lambda w, key: optax.huber_loss(w, jnp.asarray(target)).mean(),
        optax.adam,
        rates(1e-4, 1e-2, 4),
        seeds=6, steps=300,
    )  # fmt: skip


@workload
def many_leaves():
    """A residual network with 32 small leaves."""
    x, y = normal(512, 12), normal(512, 12)

    def loss(params, key):
        rows = jax.random.randint(key, (16,), 0, len(x))
        h = jnp.asarray(x)[rows]
        for weight, bias in zip(params[::2], params[1::2], strict=True):
            h += 0.2 * jnp.tanh(h @ weight + bias)
        return jnp.mean((h - jnp.asarray(y)[rows]) ** 2)

    def init(key):
        return [x for w in jax.random.normal(key, (16, 12, 12)) / 3 for x in (w, jnp.zeros(12))]

    return call(init, loss, optax.rmsprop, rates(1e-4, 3e-3, 6), seeds=48, steps=800)


@workload
def costly_batches():
    """Drawing the minibatch, without replacement, costs more than the model."""
    x = normal(3000, 20)
    y = x @ normal(20)

    def loss(w, key):
        rows = jax.random.choice(key, len(x), (32,), replace=False)
        return jnp.mean((jnp.asarray(x)[rows] @ w - jnp.asarray(y)[rows]) ** 2)

    return call(
        lambda key: jnp.zeros(20), loss, optax.adam, rates(1e-4, 1e-2, 64), seeds=12, steps=300
    )


@workload
def many_seeds():
    """Two settings and 20,000 seeds of a noisy problem; histories."""
    return call(
        lambda key: jnp.ones(8),
        lambda w, key: jnp.sum(jnp.log(jnp.cosh(w - jax.random.normal(key, (8,))))),
        optax.sgd,
        rates(0.01, 0.1, 2),
        seeds=20_000, steps=1500, record_every=100,
    )  # fmt: skip


@workload
def factorisation():
    """Low-rank matrices in float64, to a tolerance on the loss; unequal lengths."""
    jax.config.update("jax_enable_x64", True)
    target = (normal(24, 4) @ normal(4, 24)).astype(float)
    return call(
        lambda key: normals(key, (24, 4), (4, 24)),
        lambda p, key: jnp.mean((p[0] @ p[1] - target) ** 2),
        lambda learning_rate: optax.sgd(learning_rate, 0.5),
        rates(3e-3, 3, 32),
        seeds=48, steps=20_000, tol=1e-8,
    )  # fmt: skip


@workload
def convolution():
    """A small convolutional network; costly steps, few runs."""
    x, y = normal(1024, 12, 12, 3), rng.integers(0, 10, 1024, np.int32)

    def loss(params, key):
        rows = jax.random.randint(key, (16,), 0, len(x))
        h = jnp.asarray(x)[rows]
        for kernel in params[:2]:
            layout = "NHWC", "HWIO", "NHWC"
            h = jax.nn.gelu(
                jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=layout)
            )
        return cross_entropy(h.mean((1, 2)) @ params[2], jnp.asarray(y)[rows]).mean()

    def init(key):
        return normals(key, (3, 3, 3, 16), (3, 3, 16, 16), (16, 10))

    return call(init, loss, optax.adamw, rates(1e-4, 3e-3, 3), seeds=6, steps=200)


@workload
def attention():
    """One attention layer over token sequences."""
    tokens = rng.integers(0, 50, (512, 17), np.int32)

    def loss(params, key):
        embed, query, value, out = params
        batch = jnp.asarray(tokens)[jax.random.randint(key, (8,), 0, len(tokens))]
        h = embed[batch[:, :-1]]
        weights = jax.nn.softmax(jnp.where(np.tri(16, dtype=bool), h @ query @ h.mT, -1e9))
        return cross_entropy((h + weights @ h @ value) @ out, batch[:, 1:]).mean()

    def init(key):
        return normals(key, (50, 32), (32, 32), (32, 32), (32, 50))

    return call(init, loss, optax.adam, rates(1e-4, 1e-2, 8), seeds=12, steps=500)


@workload
def recurrent():
    """A recurrent network: the loss has a loop of its own."""
    x = normal(256, 24, 4)

    def loss(params, key):
        inward, around, outward = params
        batch = jnp.asarray(x)[jax.random.randint(key, (16,), 0, len(x))]

        def cell(h, inputs):
            return jnp.tanh(inputs @ inward + h @ around), None

        h = jax.lax.scan(cell, jnp.zeros((16, 24)), batch.swapaxes(0, 1))[0]
        return jnp.mean((h @ outward - batch[:, -3]) ** 2)

    def init(key):
        return normals(key, (4, 24), (24, 24), (24, 4))

    return call(init, loss, optax.adam, rates(1e-4, 3e-3, 10), seeds=16, steps=400)


@workload
def embeddings():
    """Two tables, of which a step reads a few rows."""
    pairs, ratings = rng.integers(0, 1000, (20_000, 2), np.int32), normal(20_000)

    def loss(tables, key):
        rows = jax.random.randint(key, (128,), 0, len(ratings))
        users, items = jnp.asarray(pairs)[rows].T
        guesses = jnp.sum(tables[0][users] * tables[1][items], axis=1)
        return jnp.mean((guesses - jnp.asarray(ratings)[rows]) ** 2)

    def init(key):
        return normals(key, (1000, 16), (1000, 16))

    return call(init, loss, optax.adagrad, rates(0.01, 1, 12), seeds=10, steps=1000)


@workload
def distances():
    """Points from their distances, to a tolerance; some runs stick and some diverge."""
    points = normal(12, 3)
    target = np.sum((points[:, None] - points) ** 2, axis=-1)

    def loss(w, key):
        return jnp.mean((jnp.sum((w[:, None] - w) ** 2, axis=-1) - target) ** 2)

    return call(
        lambda key: jax.random.normal(key, (12, 3)),
        loss,
        lambda learning_rate, momentum: optax.sgd(learning_rate, momentum, nesterov=True),
        rates(1e-4, 0.1, 16) | {"momentum": np.linspace(0, 0.95, 8)},
        seeds=12, steps=10_000, tol=1e-6,
    )  # fmt: skip


@workload
def first_try():
    """Almost nothing to compute: the time is that of compiling and importing."""
    x = normal(50, 3)
    return call(
        lambda key: jax.random.normal(key, (3,)),
        lambda w, key: jnp.mean((x @ w - 1) ** 2),
        optax.adam,
        rates(0.01, 0.1, 3),
        seeds=4, steps=100,
    )  # fmt: skip
