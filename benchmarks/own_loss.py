"""`from_loss` against a user's own loop under `lax.scan`: time, and memory."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from timing import headings, python, race, row

import optlab_jax as ol

RNG = np.random.default_rng(0)


def mlp(widths):
    def init(key):
        keys = jax.random.split(key, len(widths) - 1)
        shapes = zip(keys, widths, widths[1:], strict=False)
        return [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, m, n in shapes]

    def loss(params, batch):
        x = batch["x"]
        for i, (w, b) in enumerate(params):
            x = (jax.nn.relu(x) if i else x) @ w + b
        return optax.softmax_cross_entropy_with_integer_labels(x, batch["y"]).mean()

    return loss, init


def own_loop(loss, init, optimizer, data, batch, sampling, steps):
    """One shuffle an epoch, or a draw at each step; then the loss on all rows."""
    rows = len(data["y"])

    @jax.jit
    def run(data, key):
        def step(carry, chosen):
            if sampling == "replacement":
                chosen = jax.random.randint(chosen, (batch,), 0, rows)
            params, state = carry
            grads = jax.grad(loss)(params, jax.tree.map(lambda x: x[chosen], data))
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        def epoch(carry, key):
            return jax.lax.scan(step, carry, jax.random.permutation(key, rows).reshape(-1, batch))

        params = init(key)
        body, count = (epoch, steps * batch // rows) if sampling == "epochs" else (step, steps)
        carry = params, optimizer.init(params)
        (params, _), _ = jax.lax.scan(body, carry, jax.random.split(key, count))
        return loss(params, data)

    return lambda: run(data, jax.random.key(0)).block_until_ready()


def speed(widths, rows, batch, steps, sampling):
    """Seconds for the user's loop once compiled, for `train`, and for `train` of one step."""
    loss, init = mlp(widths)
    x = RNG.standard_normal((rows, widths[0]), np.float32)
    data = jax.device_put({"x": x, "y": x[:, : widths[-1]].argmax(1)})
    problem = ol.from_loss(loss, init, data, batch_size=batch, sampling=sampling)
    theirs = own_loop(loss, init, optax.adam(1e-3), data, batch, sampling, steps)
    ours = functools.partial(ol.train, problem, optax.adam(1e-3), progress=False)
    return race(theirs, lambda: ours(steps=steps), lambda: ours(steps=1), rounds=3)


def language_model(vocabulary=8000, length=128, width=64, rows=1024, batch=16):
    """The compiled programs' working memory in bytes: a gradient, and the loss over the split."""

    def loss(w, batch):
        logits = jnp.tanh(w["in"][batch["tokens"][:, :-1]]) @ w["out"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
        return losses.mean(where=batch["mask"])

    weights = {"in": jnp.zeros((vocabulary, width)), "out": jnp.zeros((width, vocabulary))}
    tokens = RNG.integers(0, vocabulary, (rows, length + 1))
    mask = np.arange(length) < RNG.integers(1, length, (rows, 1))
    problem = ol.from_loss(loss, weights, {"tokens": tokens, "mask": mask}, batch_size=batch)
    programs = lambda w: jax.grad(problem.loss)(w, jax.random.key(0)), problem.error
    compiled = (jax.jit(program).lower(weights).compile() for program in programs)
    return [program.memory_analysis().temp_size_in_bytes for program in compiled]


def growth(what, seeds):
    """By how many bytes a sweep raises the process's peak, beside 400 MB that its runs share."""
    import resource

    large = jnp.ones((100_000, 1000)).block_until_ready()
    if what == "data":
        loss, split = (lambda w, batch: jnp.mean((batch @ w - 1) ** 2)), large
    else:
        loss, split = (lambda w, batch: jnp.mean((large[batch] @ w - 1) ** 2)), np.arange(1024)
    before = psutil.Process().memory_info().rss
    problem = ol.from_loss(loss, jnp.zeros(1000), split, batch_size=32)
    ol.sweep(problem, ol.adam(1e-4), seeds=seeds, steps=20, progress=False)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before


def refusal():
    began = time.perf_counter()
    try:
        ol.from_loss(lambda w, batch: w, 0.0, np.broadcast_to(np.float32(0), (10**8, 10**4)))
    except ValueError:
        return time.perf_counter() - began


def times():
    headings("one run", "sampling", "own loop", "`train`", "ratio", "its start", "ratio without")
    for name, *sizes in (
        ("MLP 784-256-10, 12,800 rows, batch 128", [784, 256, 10], 12_800, 128, 10_000),
        ("MLP 32-64-10, a million rows, batch 64", [32, 64, 10], 10**6, 64, 62_500),
    ):
        for sampling in ("epochs", "replacement"):
            theirs, ours, start = speed(*sizes, sampling)
            whole = f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"
            row(name, sampling, *whole, f"{start:.2f} s", f"{(ours - start) / theirs:.2f}")


def memory():
    headings("memory", "MB")
    for name, size in zip(("a step", "evaluation"), language_model(), strict=True):
        row(f"language model, {name}", f"{size / 1e6:.0f}")
    for what in ("data", "frozen weights"):
        sizes = (f"{float(python(__file__, what, seeds)) / 1e6:.0f}" for seeds in (1, 32))
        row(f"peak beyond 400 MB of {what}: 1 run, 32 runs", ", ".join(sizes))
    print(f"\n4 TB of data is refused in {refusal():.3f} s.")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(growth(sys.argv[1], int(sys.argv[2])))
    else:
        times()
        print()
        memory()
