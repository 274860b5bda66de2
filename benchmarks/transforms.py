"""Our optimizers against Optax's, and the cost of rounding 16-bit weights without bias."""

import functools

import jax
import jax.numpy as jnp
import optax
from timing import headings, race, row

import optlab_jax as ol

MODELS = {
    "12M parameters": [(3000, 1000), *[(750, 1500), (1500,)] * 8],
    "300 small leaves": [(24, 24), (24,), (24,)] * 100,
}
HALF = {"mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16}
PAIRS = {
    "sgd": (optax.sgd(0.01, 0.9), ol.sgd(0.01, 0.9)),
    "rmsprop": (optax.rmsprop(0.01), ol.rmsprop(0.01)),
    "adamw": (optax.adamw(0.01), ol.adamw(0.01)),
    "adam, half-size state": (optax.adam(0.01), ol.adam(0.01, **HALF)),
}
ROUNDED = {
    "sgd": functools.partial(ol.sgd, 0.01),
    "sgd, momentum": functools.partial(ol.sgd, 0.01, 0.9),
    "rmsprop": functools.partial(ol.rmsprop, 0.01),
    "adamw": functools.partial(ol.adamw, 0.01),
}


def jitted(optimizer):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def stepper(optimizer, shapes, dtype=jnp.float32):
    step, grads = jitted(optimizer), [jnp.full(shape, 0.1, dtype) for shape in shapes]
    carry = [[jnp.ones(shape, dtype) for shape in shapes], optimizer.init(grads)]

    def ten_steps():
        for _ in range(10):
            carry[:] = step(*carry, grads)
        jax.block_until_ready(carry)

    return ten_steps


def compile_for_many_leaves(optimizer):
    jax.clear_caches()
    params = [jax.ShapeDtypeStruct((8, 8 + i % 10), jnp.float32) for i in range(1000)]
    jitted(optimizer).lower(params, jax.eval_shape(optimizer.init, params), params).compile()


def cost_of_rounding(make, shapes, dtype):
    """The best of three copies of each: where their buffers lie changes the time by 15%."""
    sides = [make(round_unbiased=False), make()] * 3
    times = race(*(stepper(tx, shapes, dtype) for tx in sides), rounds=5)
    return min(times[1::2]) / min(times[::2])


def main():
    headings("optimizer", *(f"speed, {name}" for name in MODELS), "time to compile 1,000 leaves")
    for name, pair in PAIRS.items():
        steps = [
            race(*(stepper(tx, shapes) for tx in pair), rounds=20) for shapes in MODELS.values()
        ]
        theirs, ours = race(
            *(functools.partial(compile_for_many_leaves, tx) for tx in pair), rounds=2
        )
        row(name, *(f"{a / b:.2f}x" for a, b in steps), f"{ours / theirs:.2f} of Optax's")
    print()
    cases = [(model, dtype) for model in MODELS for dtype in ("bfloat16", "float16")]
    headings("time with `round_unbiased` over without", *(f"{d}, {m}" for m, d in cases))
    for name, make in ROUNDED.items():
        row(name, *(f"{cost_of_rounding(make, MODELS[m], d):.2f}" for m, d in cases))


if __name__ == "__main__":
    main()
