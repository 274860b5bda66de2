"""Fingerprints of what a group computes, by which a store knows its own sweep.

They are taken from the traced programs and the arrays that those close over, not from names or
source text. So moving or reformatting code keeps them, and changing a constant does not.
"""

import dataclasses
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine.grid import Group
from optlab_jax.engine.request import Request
from optlab_jax.engine.run import Run
from optlab_jax.engine.tracing import trace
from optlab_jax.problems.base import is_key


def _digests(function: Any, *args: Any) -> tuple[str, str]:
    """Of the program, and of the data that it closes over."""
    traced = trace(function, *args)
    program = jax.jit(traced.call, keep_unused=True).trace(traced.constants, *args)
    text = program.lower(lowering_platforms=("cpu",)).as_text()
    data = hashlib.sha256()
    for constant in traced.constants:
        plain = jax.random.key_data(constant) if is_key(constant) else constant
        data.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
    return hashlib.sha256(text.encode()).hexdigest(), data.hexdigest()


def fingerprints(request: Request, group: Group) -> dict[str, str]:
    """Digests of the problem, its data and the optimizer, in the order to blame them."""

    def task(point: dict[str, Any], key: jax.Array) -> Any:
        problem = request.problem.build(request.values(group, point))
        if problem.measures_optimizer:  # those metrics count as the optimizer's
            problem = dataclasses.replace(problem, metrics=None)
        params = jax.tree.map(jnp.asarray, problem.init(key))
        error = problem.error and problem.error(params)
        return (
            params,
            problem.evaluate(params, key, step=1, run_key=key)[0],
            error,
            problem.measure(params, None),
        )

    def step(point: dict[str, Any], key: jax.Array) -> Any:
        run = Run(*request.build(group, point), request.rules, key)
        state = run.start()
        _, params, opt_state = run.update(state.params, state.opt_state, jnp.int32(1))
        return params, opt_state, run.problem.measure(params, opt_state)

    args = request.example_point, jax.eval_shape(jax.random.key, 0)
    problem, data = _digests(task, *args)
    return {"problem": problem, "data": data, "optimizer": "".join(_digests(step, *args))}
