"""What several test files need."""

import functools
import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp

import optlab_jax as ol

sweep = functools.partial(ol.sweep, progress=False)


def run_updates(optimizer, params, gradients):
    """The updates for a stack of gradients, with the parameters held still, and the last state."""

    def step(state, gradient):
        update, state = optimizer.update(gradient, state, params)
        return state, update

    state, updates = jax.lax.scan(step, optimizer.init(params), gradients)
    return updates, state


def last_update(optimizer, gradient, steps=1, dtype=jnp.float32, size=2):
    gradients = jnp.broadcast_to(jnp.asarray(gradient, dtype).reshape(-1, 1), (steps, size))
    update = run_updates(optimizer, jnp.ones(size, dtype), gradients)[0][-1]
    mean = update.astype(jnp.float32).mean()
    return mean if isinstance(mean, jax.core.Tracer) else float(mean)


def python(code, *args, devices=1, **popen):
    """Start `code` in a fresh interpreter with that many virtual CPU devices."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen,
    )


def output_of(code, *args, **options):
    process = python(code, *args, **options)
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out
