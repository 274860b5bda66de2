"""A traced run, vmapped and compiled for a tile."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine import request as requests
from optlab_jax.engine import xla
from optlab_jax.engine.layout import Layout
from optlab_jax.engine.request import Request
from optlab_jax.engine.tracing import TracedRun


def _seed_by_seed(call: Callable[..., Any], axes: tuple[int | None, ...], points: int) -> Any:
    """What `jax.vmap(call, axes)` computes, given that each stretch of `points` has one seed."""

    def tile(constants: Any, point: Any, seeds: jax.Array, *rest: Any) -> Any:
        def folded(tree: Any, axis: int | None) -> Any:
            if axis is None:
                return tree
            return jax.tree.map(lambda x: x.reshape(len(x) // points, points, *x.shape[1:]), tree)

        one_seed = jax.vmap(call, (None, 0, None, *axes[3:]), axis_size=points)
        args = (
            constants,
            folded(point, 0),
            seeds[::points],
            *map(folded, rest, axes[3:], strict=False),
        )
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(one_seed, axes)(*args))

    return tile


def _one_by_one(call: Callable[..., Any], axes: tuple[int | None, ...], width: int) -> Any:
    """What `jax.vmap(call, axes)` computes, as a loop; or for one run, with neither."""

    def tile(*args: Any) -> Any:
        def lane(i: Any) -> Any:
            pairs = zip(args, axes, strict=True)
            return call(
                *(x if axis is None else jax.tree.map(lambda y: y[i], x) for x, axis in pairs)
            )

        if width == 1:
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), lane(0))
        return jax.lax.map(lane, jnp.arange(width))

    return tile


class Compiler:
    """What groups and jobs share: threads that compile, their work, and the data on each device."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(3, "optlab-compile")
        self.lock = threading.Lock()
        self.gil = threading.Lock()  # for tracing and lowering: in turns, the first is done sooner
        self.futures: dict[Any, Future[Callable[..., Any]]] = {}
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
        self, request: Request, run: TracedRun, layout: Layout, compiler: Compiler
    ) -> None:
        self.request, self.run, self.layout, self._compiler = request, run, layout, compiler
        self.calls = layout.calls(request.rules)
        with compiler.gil:
            advance = run.advance(layout, request.rules)
        self._traced = {
            "advance": advance,
            "start": run.start,
            "prime": run.prime,
            "finish": run.finish,
        }
        self.recorder = "finish" if run.record is run.finish or self.calls == "seldom" else "record"
        self._traced[self.recorder] = getattr(run, self.recorder)
        self._efforts = {name: xla.effort(layout, self._seconds(name)) for name in self._traced}
        self.steps_a_call = 1  # `tiles` keeps this at what takes a fraction of a second

    def prepare(self, device: Any) -> None:
        """Begin to compile them all side by side, the slowest first."""
        for name in self._traced:
            self.get(name, self.layout.width, device)

    def get(self, name: str, width: int, device: Any) -> Future[Callable[..., Any]]:
        """Begin to compile `name` for tiles of `width` runs, unless that has begun."""
        compiler, shared = self._compiler, self.layout.shared
        tile = shared, shared == "seeds" and self.layout.points, width
        key = self._traced[name].call, tile, self._efforts[name], device
        with compiler.lock:
            if key not in compiler.futures:
                compiler.futures[key] = compiler.pool.submit(self._build, name, width, device)
            return compiler.futures[key]

    def _seconds(self, name: str) -> float:
        """For about how long a program will run, in all the jobs that share it."""
        rules = self.run.request.rules
        inside, outside = (rules.records, 0) if self.calls == "seldom" else (0, rules.records)
        if name == "advance":
            tests = rules.steps // rules.test_every if rules.can_converge else 0
            return self.layout.total_seconds(rules.steps + 1, inside + tests)
        if name == "prime":
            return self.layout.total_seconds(1, 0)
        calls = 1 + outside * (name == self.recorder)  # each also takes the loss, on a minibatch
        return self.layout.total_seconds(3 + calls, calls)

    def _lower(self, name: str, constants: list[jax.Array], width: int, device: Any) -> Any:
        traced, shared = self._traced[name], self.layout.shared
        here = jax.sharding.make_single_device_sharding(device)

        def tiled(tree: Any, axis: int | None) -> Any:
            lanes = () if axis is None else (width,)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(
                    lanes + np.shape(x), jnp.result_type(x), sharding=here
                ),
                tree,
            )

        # The constants, the point, the seed, the state and two steps, or the first few of them.
        own = [None if shared == x else 0 for x in ("point", "seed")]
        axes = (None, *own, 0, None, None)[: 1 + len(traced.args)]
        shapes = list(map(tiled, traced.args, axes[1:], strict=False))

        def lower(tile: Callable[..., Any]) -> Any:
            # Unused arguments stay, so that the text says which arguments are used.
            return jax.jit(tile, keep_unused=True, out_shardings=here).lower(constants, *shapes)

        if width > 1:
            if shared == "seeds":
                lowered = lower(_seed_by_seed(traced.call, axes, self.layout.points))
            else:
                lowered = lower(jax.vmap(traced.call, axes, axis_size=width))
            if not xla.can_deadlock(lowered):
                return lowered
        return lower(_one_by_one(traced.call, axes, width))

    def _build(self, name: str, width: int, device: Any) -> Callable[..., Any]:
        traced = self._traced[name]
        with requests.applied(self.request.settings):
            with self._compiler.gil:
                constants = [self._compiler.place(x, device) for x in traced.constants]
                lowered = self._lower(name, constants, width, device)
            executable = xla.compiled(lowered, traced.jaxpr, self._efforts[name], device)
        axes = list(traced.args[0])  # those that it was traced with
        return lambda point, *args: executable(constants, {k: point[k] for k in axes}, *args)
