"""The character transformer of docs/examples, trained with 16-bit weights and with float32."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from timing import headings, row

import optlab_jax as ol

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/characters.py"))
MODEL = EXAMPLE["Transformer"]()
TRAIN, VALIDATION = EXAMPLE["split"](0, 512), EXAMPLE["split"](1, 128)
RATE, STEPS, BATCH, SEEDS = 3e-5, 1500, 16, 4
CONTENDERS = [
    ("float32", "`optax.adamw`", optax.adamw(RATE)),
    ("bfloat16", "`optax.adamw`", optax.adamw(RATE)),
    ("bfloat16", "`ol.adamw`, `round_unbiased=False`", ol.adamw(RATE, round_unbiased=False)),
    ("bfloat16", "`ol.adamw`", ol.adamw(RATE)),
]


def loss(params, tokens, labels):
    logits = MODEL.apply(params, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def validation_losses(dtype, optimizer):
    def step(carry, key):
        params, state = carry
        rows = jax.random.randint(key, (BATCH,), 0, len(TRAIN[0]))
        grads = jax.grad(loss)(params, *(jnp.asarray(x)[rows] for x in TRAIN))
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def run(seed):
        keys = jax.random.split(jax.random.key(seed), 1 + STEPS)
        params = optax.tree.cast(MODEL.init(keys[0], TRAIN[0][:1]), dtype)
        (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), keys[1:])
        return loss(params, *VALIDATION)

    return [float(run(seed)) for seed in range(SEEDS)]


def main():
    headings("weights", "optimizer", *(f"seed {seed}" for seed in range(SEEDS)))
    for dtype, name, optimizer in CONTENDERS:
        row(dtype, name, *(f"{x:.2f}" for x in validation_losses(dtype, optimizer)))


if __name__ == "__main__":
    main()
