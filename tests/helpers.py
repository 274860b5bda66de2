"""What several test files need."""

import dataclasses
import functools
import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optlab_jax as ol
from optlab_jax.engine import engine, plan

sweep = functools.partial(ol.sweep, progress=False)
train = functools.partial(ol.train, progress=False)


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


def by_hand(problem, optimizer, seed, steps, tol=None, hold=1, test_every=1):
    """The status, the steps, the final loss, and the parameters after each step."""
    optimizer = optax.with_extra_args_support(optimizer)

    def key(t):
        return jax.random.fold_in(jax.random.key(seed), t)

    @jax.jit
    def step(params, state, t):
        value, grads = jax.value_and_grad(problem.loss)(params, key(t + 1))
        extra = {"value": value, "grad": grads, "value_fn": lambda p: problem.loss(p, key(t + 1))}
        updates, state = optimizer.update(grads, state, params, **extra)
        error = problem.error(params) if problem.error else value
        return error, optax.apply_updates(params, updates), state

    params = problem.init(key(0))
    state, path, errors = optimizer.init(params), [], []
    for t in range(steps + 1):
        path.append(params)
        error, params, state = step(params, state, t)
        errors.append(float(error))
        tested = np.array(errors[::test_every][-hold:])
        if not np.isfinite(errors[-1]):
            return "diverged", t, None, path
        if tol is not None and len(tested) == hold and np.all(tested <= tol * errors[0]):
            final = problem.loss(path[-1], key(steps + 1))
            return "converged", t - (hold - 1) * test_every, final, path
    status = "diverged" if errors[-1] > 1000 * errors[0] else "max_steps"
    return status, steps, problem.loss(path[-1], key(steps + 1)), path


def assert_same(run, expected):
    status, steps, final, _ = expected
    assert (run.status.item(), run.steps.item()) == (status, steps)
    if final is not None:
        assert run.final_loss.item() == pytest.approx(float(final), rel=1e-7)


def use_layout(monkeypatch, points, seeds, tiles=1, slots=1, packed=False):
    layout = plan.Layout(points, seeds, tiles, slots, alone=False, packed=packed)
    monkeypatch.setattr(plan, "choose", lambda *_: layout)


def pretend_hardware(monkeypatch, **changes):
    """Plan and compile for other hardware, and run on this."""
    real = engine.Local.hardware
    monkeypatch.setattr(
        engine.Local, "hardware", lambda *args: dataclasses.replace(real(*args), **changes)
    )
