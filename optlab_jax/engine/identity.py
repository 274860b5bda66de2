"""Fingerprints of what a group computes, by which a store knows its own sweep.

They are taken from the user's functions as traced, and from every array that those reach. So moving
or renaming code keeps them, as does a change to the engine, and changing a constant does not.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine import jaxprs, verdicts
from optlab_jax.engine.groups import Group
from optlab_jax.engine.traced import Point, Traced
from optlab_jax.problems.base import is_key


def _of_arrays(arrays: Iterable[Any]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(jaxprs.as_bytes(array).data)
    return found.hexdigest()


def _of_programs(functions: list[Traced]) -> str:
    # What the programs leave out: which axes they take, and the names of the metrics.
    names = str([(f.axes, jax.tree.structure(f.result)) for f in functions])
    programs = jaxprs.digest(*(j for f in functions for j in (f.prepare, f.body)))
    return hashlib.sha256((names + programs).encode()).hexdigest()


def _of_data(functions: list[Traced]) -> str:
    return _of_arrays({id(x): x for f in functions for x in f.constants}.values())


def _of_results(group: Group, point: Point) -> str:
    """A trace does not show what a callback does, so the functions are evaluated once."""
    functions = group.functions
    placed = {id(x): x for f in (*functions, group.metrics) for x in f.constants}
    point = {name: jnp.asarray(value, float) for name, value in point.items()}
    draw = (key := jax.random.key(0)), jnp.int32(1), key

    def call(function: Traced, *args: Any) -> Any:
        return jax.jit(lambda placed, *args: function.at(point, placed)(*args))(placed, *args)

    first = call(functions.init, key)
    # Away from the start, which is often zero, where many functions agree.
    variables = [x if is_key(x) else verdicts.nudged(np.asarray(x)[None])[0] for x in first]
    begun = call(functions.init_optimizer, variables)
    metrics = call(group.metrics, variables, call(functions.deploy, *begun)[1], draw[1])
    found = (
        first,
        metrics,
        call(functions.loss, variables, *draw),
        call(functions.step, *begun, *draw),
    )
    return _of_arrays(jax.tree.leaves(found))


def fingerprints(group: Group, point: Point) -> dict[str, str]:
    """Digests in the order to blame them. Callbacks are evaluated at `point`."""
    functions = group.functions
    problem, optimizer = (
        [functions.key, functions.init, functions.loss],
        [functions.init_optimizer, functions.step],
    )
    (optimizer if functions.deploy.result[1] else problem).append(group.metrics)
    found = {
        "problem": _of_programs(problem),
        "data": _of_data(problem),
        "optimizer": _of_programs(optimizer) + _of_data(optimizer),
    }
    used = jaxprs.primitives(*(j for f in problem + optimizer for j in (f.prepare, f.body)))
    if used & {"pure_callback", "io_callback"}:
        found["callback"] = _of_results(group, point)
    return found
