"""`Run`, traced once for a group and compiled for a tile.

The user's functions are traced anew in every sweep, and the arrays that they close over become
arguments, so changed data can never meet an old constant.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine import request as requests
from optlab_jax.engine import xla
from optlab_jax.engine.grid import Group
from optlab_jax.engine.layout import Layout
from optlab_jax.engine.request import Request
from optlab_jax.engine.run import Run, State
from optlab_jax.problems.base import is_key


class Traced(NamedTuple):
    """A function of arrays alone: `call(constants, *args)`."""

    call: Callable[..., Any]
    constants: list[Any]
    result: Any  # its shapes and dtypes


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(result)

    def call(constants: list[Any], *args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return Traced(call, list(closed.consts), result)


def trace_run(request: Request, group: Group, singly: bool) -> dict[str, Traced]:
    """One run's `start`, `advance` and `finish`, as functions of its point and seed."""
    template: list[Any] = []

    def run(point: dict[str, Any], seed: jax.Array) -> Run:
        return Run(*request.build(group, point), request.rules, jax.random.key(seed))

    def pack(state: State) -> State:
        """Tiles are repacked in NumPy, which cannot hold a key."""
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def unpack(state: State) -> State:
        def leaf(x: jax.Array, was: Any) -> jax.Array:
            return x if was is None else jax.random.wrap_key_data(x, impl=was)

        leaves, tree = jax.tree.flatten(state)
        return jax.tree.unflatten(tree, map(leaf, leaves, template))

    def start(point: dict[str, Any], seed: jax.Array) -> State:
        state = run(point, seed).start()
        template.extend(
            jax.random.key_impl(x) if is_key(x) else None for x in jax.tree.leaves(state)
        )
        return pack(state)

    def advance(point: Any, seed: jax.Array, state: State, t: jax.Array, until: jax.Array) -> Any:
        t, state, records = run(point, seed).advance(unpack(state), t, until, singly)
        return t, pack(state), records

    def finish(point: dict[str, Any], seed: jax.Array, state: State) -> dict[str, jax.Array]:
        return run(point, seed).finish(unpack(state))

    identity, t = (request.example_point, np.uint32(0)), np.int32(0)
    started = trace(start, *identity)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), started.result)
    return {
        "start": started,
        "advance": trace(advance, *identity, state, t, t),
        "finish": trace(finish, *identity, state),
    }


def _seed_by_seed(call: Callable[..., Any], axes: tuple[int | None, ...], points: int) -> Any:
    """What `jax.vmap(call, axes)` computes, given that each stretch of `points` has one seed."""

    def tile(constants: Any, point: Any, seeds: jax.Array, *rest: Any) -> Any:
        def folded(tree: Any, axis: int | None) -> Any:
            if axis is None:
                return tree
            return jax.tree.map(lambda x: x.reshape(len(x) // points, points, *x.shape[1:]), tree)

        one_seed = jax.vmap(call, (None, 0, None, *axes[3:]), axis_size=points)
        args = constants, folded(point, 0), seeds[::points], *map(folded, rest, axes[3:])
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(one_seed, axes)(*args))

    return tile


def _one_by_one(call: Callable[..., Any], axes: tuple[int | None, ...], width: int) -> Any:
    """What `jax.vmap(call, axes)` computes, as a loop."""

    def tile(*args: Any) -> Any:
        def lane(i: jax.Array) -> Any:
            pairs = zip(args, axes, strict=True)
            return call(
                *(x if axis is None else jax.tree.map(lambda y: y[i], x) for x, axis in pairs)
            )

        return jax.lax.map(lane, jnp.arange(width))

    return tile


class Compiler:
    """What the groups of a sweep share: threads that compile, and one copy of the data a device."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(3, "optlab-compile")
        self.lock = threading.Lock()
        self._placed: dict[Any, tuple[Any, jax.Array]] = {}

    def place(self, constant: Any, device: Any) -> jax.Array:
        same: Any = id(constant)
        if not isinstance(constant, jax.Array):  # each trace wraps the same memory anew
            constant = np.asarray(constant)
            same = str(constant.__array_interface__)
        with self.lock:
            if (same, device) not in self._placed:
                self._placed[same, device] = constant, jax.device_put(constant, device)
            return self._placed[same, device][1]

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)


class Programs:
    """A group's compiled tiles."""

    def __init__(
        self, request: Request, traced: dict[str, Traced], layout: Layout, compiler: Compiler
    ) -> None:
        self.request, self.traced, self.layout, self._compiler = request, traced, layout, compiler
        self.steps_a_call = 1  # `tiles` keeps this at what takes a fraction of a second
        self._futures: dict[Any, Future[Callable[..., Any]]] = {}

    def get(self, name: str, width: int, device: Any) -> Future[Callable[..., Any]]:
        """Begin to compile `name` for tiles of `width` runs, unless that has begun."""
        with self._compiler.lock:
            if (key := (name, width, device)) not in self._futures:
                self._futures[key] = self._compiler.pool.submit(self._build, *key)
            return self._futures[key]

    def _arguments(self, name: str) -> list[tuple[int | None, Any]]:
        """What a program takes for one run, and whether the runs of a tile each have their own."""
        shared, scalar = self.layout.shared, functools.partial(jax.ShapeDtypeStruct, ())
        point = dict.fromkeys(self.request.example_point, scalar(jnp.result_type(float)))
        arguments = [
            (None if shared == "point" else 0, point),
            (None if shared == "seed" else 0, scalar(np.uint32)),
            (0, self.traced["start"].result),
            (None, scalar(np.int32)),
            (None, scalar(np.int32)),
        ]
        return arguments[: {"start": 2, "finish": 3, "advance": 5}[name]]

    def _seconds(self, name: str) -> float:
        """For about how long a program will run, in the whole sweep."""
        rules = self.request.rules
        if name != "advance":
            return self.layout.total_seconds(4, 1)
        tests = rules.steps // rules.test_every if rules.can_converge else 0
        return self.layout.total_seconds(rules.steps + 1, rules.records + tests)

    def _build(self, name: str, width: int, device: Any) -> Callable[..., Any]:
        here = jax.sharding.make_single_device_sharding(device)

        def tiled(axis: int | None, tree: Any) -> Any:
            lanes = () if axis is None else (width,)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(lanes + x.shape, x.dtype, sharding=here), tree
            )

        with requests.applied(self.request.settings):
            traced, arguments = self.traced[name], self._arguments(name)
            constants = [self._compiler.place(constant, device) for constant in traced.constants]
            axes = (None, *(axis for axis, _ in arguments))
            shapes = [tiled(*argument) for argument in arguments]

            def lower(tile: Callable[..., Any]) -> Any:
                # Unused arguments stay, so that the text says which arguments are used.
                return jax.jit(tile, keep_unused=True, out_shardings=here).lower(constants, *shapes)

            if self.layout.shared == "seeds":
                lowered = lower(_seed_by_seed(traced.call, axes, self.layout.points))
            else:
                lowered = lower(jax.vmap(traced.call, axes, axis_size=width))
            if xla.can_deadlock(lowered):
                lowered = lower(_one_by_one(traced.call, axes, width))
            executable = xla.compiled(lowered, self.layout, self._seconds(name), device)
            return functools.partial(executable, constants)
