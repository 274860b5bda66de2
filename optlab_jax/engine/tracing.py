"""`Run`, traced for a group as functions of a point and a seed.

The user's functions are traced anew in every sweep, and the arrays that they close over become
arguments, so changed data can never meet an old constant.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.interpreters import partial_eval

from optlab_jax.engine import rewrites
from optlab_jax.engine.grid import Group
from optlab_jax.engine.layout import Calls, Layout
from optlab_jax.engine.request import Request, Rules
from optlab_jax.engine.run import Run, State
from optlab_jax.problems.base import Problem, is_key

_SEED, _STEP = np.uint32(0), np.int32(0)


class Traced(NamedTuple):
    """A function of arrays alone: `call(constants, *args)`."""

    call: Callable[..., Any]
    constants: list[Any]
    jaxpr: Any
    args: tuple[Any, ...]  # what it was traced with
    result: Any  # its shapes and dtypes


def trace(function: Callable[..., Any], *args: Any, rewrite: Any = lambda jaxpr: jaxpr) -> Traced:
    # JAX remembers the trace of a function that it has seen, so it is shown a new one.
    closed, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    jaxpr, structure = rewrite(closed.jaxpr), jax.tree.structure(result)

    def call(constants: list[Any], *args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return Traced(call, list(closed.consts), jaxpr, args, result)


def _pruned(jaxpr: Any) -> Any:
    """JAX lowers dead code too in a program that keeps its unused arguments."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def _unfolded(problem: Problem) -> Problem:
    """The problem with matrix products for convolutions, before its gradient is taken."""

    def call(function: Callable[..., Any], *args: Any) -> Any:
        traced = trace(
            function, *args, rewrite=lambda jaxpr: rewrites.rewritten(jaxpr, rewrites.convolutions)
        )
        return traced.call(traced.constants, *args)

    given = {name: getattr(problem, name) for name in ("loss", "loss_and_state", "error")}
    changed: Any = {name: functools.partial(call, f) for name, f in given.items() if f is not None}
    return dataclasses.replace(problem, **changed)


def _packed(tree: Any) -> Any:
    """Tiles are repacked in NumPy, which cannot hold a key."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def _kinds_of_key(tree: Any) -> Any:
    return jax.tree.map(lambda x: is_key(x) and jax.random.key_impl(x), tree)


def _unpacked(tree: Any, kinds: Any) -> Any:
    return jax.tree.map(lambda x, k: jax.random.wrap_key_data(x, impl=k) if k else x, tree, kinds)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


class TracedProblem:
    """What optimizers share: `start`; and `finish` and `record`, unless those read their state."""

    def __init__(self, request: Request, group: Group) -> None:
        self._request, self._group = request, group
        point = {k: x for k, x in request.example_point.items() if request.problem.takes(k)}
        self._who = point, _SEED
        self._measuring: dict[Any, Traced] = {}

        def start(*who: Any) -> State:
            run = self._run(*who)
            state = run.start()._replace(opt_state=None)
            self.kinds = _kinds_of_key(state)
            self.measures_optimizer = run.problem.measures_optimizer
            return _packed(state)

        self.start = trace(start, *self._who, rewrite=_pruned)

    def measured(self, state: State) -> State:
        """What `finish` is given."""
        return state if self.measures_optimizer else state._replace(opt_state=None)

    def measuring(self, method: Callable[..., Any], state: State, kinds: State) -> Traced:
        """`Run.finish` or `Run.record`, for a state of these shapes and kinds of key."""

        def measure(point: Any, seed: jax.Array, state: State, t: jax.Array) -> Any:
            return method(self._run(point, seed), _unpacked(state, self.measured(kinds)), t)

        if method not in self._measuring or self.measures_optimizer:
            args = *self._who, self.measured(state), _STEP
            self._measuring[method] = trace(measure, *args, rewrite=_pruned)
        return self._measuring[method]

    def _run(self, point: dict[str, Any], seed: jax.Array) -> Run:
        request, idle = self._request, optax.with_extra_args_support(optax.identity())
        problem = request.problem.build(request.values(self._group, point))
        return Run(problem, idle, request.rules, jax.random.key(seed))


class TracedRun:
    """A group's `start`, `prime`, `advance`, `record` and `finish`, for any point and seed."""

    def __init__(self, request: Request, group: Group, problems: dict[Any, TracedProblem]) -> None:
        which = request.problem_of(group)
        problem = problems[which] = problems.get(which) or TracedProblem(request, group)
        self.request, self._group, self.measured = request, group, problem.measured
        self._who = request.example_point, _SEED
        self._advances: dict[Calls, Traced] = {}

        def prime(point: Any, seed: jax.Array, params: Any) -> Any:
            opt_state = self._run(point, seed).prime(_unpacked(params, problem.kinds.params))
            self._kinds = problem.kinds._replace(opt_state=_kinds_of_key(opt_state))
            return _packed(opt_state)

        self.start, state = problem.start, _shapes(problem.start.result)
        self.prime = trace(prime, *self._who, state.params, rewrite=_pruned)
        self._state = state._replace(opt_state=_shapes(self.prime.result))
        self.finish = self.record = problem.measuring(Run.finish, self._state, self._kinds)
        if request.rules.curve_rows is not None:
            self.record = problem.measuring(Run.record, self._state, self._kinds)

    def advance(self, layout: Layout, rules: Rules) -> Traced:
        calls = layout.calls(rules)

        def advance(point: Any, seed: jax.Array, state: State, t: jax.Array, until: Any) -> Any:
            run, state = self._run(point, seed), _unpacked(state, self._kinds)
            if layout.unfolds:
                run = dataclasses.replace(run, problem=_unfolded(run.problem))
            if calls == "each step":
                return t + 1, _packed(run.step(state, t)), {}
            if calls == "each record":
                run = dataclasses.replace(run, rules=run.rules.unrecorded)
            t, state, records = run.advance(state, t, until)
            return t, _packed(state), records

        def rewrite(jaxpr: Any) -> Any:
            if not layout.hardware.is_cpu or layout.unfolds:  # patches are faster as they are
                return _pruned(jaxpr)
            return rewrites.rewritten(_pruned(jaxpr), rewrites.transposed_products)

        if calls not in self._advances:
            args = *self._who, self._state, _STEP, _STEP
            self._advances[calls] = trace(advance, *args, rewrite=rewrite)
        return self._advances[calls]

    def _run(self, point: dict[str, Any], seed: jax.Array) -> Run:
        request = self.request
        return Run(*request.build(self._group, point), request.rules, jax.random.key(seed))
