"""One run: its start, its steps and its measurements.

Nothing here knows about tiles, threads or devices. Runs that are vmapped together, along the axes
named `lanes`, share the loop and its step t. It goes on until the last has stopped, and a run that
has stopped stands still.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

type Scalar = jax.Array | np.number
type Leaves = list[jax.Array]
type Path = tuple[Leaves, Leaves]  # variables and optimizer states, each stacked over some steps
type Tested = Literal["never", "each step", "with each gradient", "sometimes"]

NEVER = 2**31 - 1
RUNNING, REACHED_GOAL, NOT_FINITE = range(3)
_SMALL = 2**16
_STRETCH, _GROWTH = 16, 4  # a stretch has so many steps, and one more for each so many before it


class Functions[F](NamedTuple):
    """A problem and an optimizer. The `variables` are the problem's; `draw` is `Run._draw`."""

    key: F  # (seed) -> the run's key, as the caller's settings make it
    init: F  # (key) -> variables
    loss: F  # (variables, *draw) -> scalar
    error: F  # (variables, *draw) -> scalar
    measure: F  # (variables, opt_state, *draw) -> the loss and metrics, and what a verdict needs
    record: F  # the same, on the data of the curves
    init_optimizer: F  # (variables) -> weights, rest
    step: F  # (weights, rest, *draw) -> weights, rest
    deploy: F  # (weights, rest) -> variables, opt_state


class RunState(NamedTuple):
    """All that a run needs to go on."""

    weights: Leaves
    rest: Leaves  # the untrained state and the optimizer's
    first_error: jax.Array
    step: jax.Array
    passing_since: jax.Array  # the first of the tests in a row that the error has passed, or NEVER
    status: jax.Array


type AtStep = tuple[jax.Array, RunState]  # the tile's step t, and a run's state there


class Goal(NamedTuple):
    """The rules for stopping, as values, so that others need no other program."""

    tol: Scalar
    atol: Scalar
    test_every: Scalar
    held_for: Scalar  # the steps from the first of the tests in a row to the last


@dataclasses.dataclass(frozen=True)
class Run:
    functions: Functions[Callable[..., Any]]
    seed: jax.Array
    tested: Tested
    lanes: tuple[str, ...]
    block: int | None  # if the host decides each turn of a loop, how many steps make a turn

    def _draw(
        self, step: ArrayLike, key_step: ArrayLike | None = None
    ) -> tuple[jax.Array, ArrayLike, jax.Array]:
        """The key of a step, the step, and the run's own key."""
        key = self.functions.key(self.seed)
        return jax.random.fold_in(key, step if key_step is None else key_step), step, key

    def start(self) -> tuple[Leaves, jax.Array]:
        """The problem's first variables, and their error."""
        variables = self.functions.init(self._draw(0)[0])
        return variables, self.functions.error(variables, *self._draw(jnp.int32(1)))

    def begin(self, variables: Leaves, first_error: jax.Array, goal: Goal) -> RunState:
        """The state at step 0."""
        weights, rest = self.functions.init_optimizer(variables)
        state = RunState(weights, rest, first_error, *map(jnp.int32, (0, NEVER, RUNNING)))
        return _if_finite(state) if self.tested == "never" else _judged(state, first_error, goal)

    def advance(
        self, state: RunState, steps: jax.Array, goal: Goal, t: jax.Array, ends: jax.Array
    ) -> tuple[RunState, Path]:
        """Go from step t to each of `ends` in turn, but not beyond `steps`.

        Return the state there, and the path: what is to be measured at each of the ends.
        """

        def moving(state: RunState) -> jax.Array:
            return (state.status == RUNNING) & (state.step < steps)

        def loop(body: Callable[..., Any], end: jax.Array, *carry: Any, block: int = 1) -> Any:
            def going(t: jax.Array, state: RunState, *_: Any) -> jax.Array:
                return (t < end) & self._in_any(moving(state))

            return _while(going, body, carry, block)

        def one_step(t: jax.Array, state: RunState) -> AtStep:
            moved = self._step(t, state)
            each = self.tested == "each step"
            moved = self._test(t + 1, moved, goal) if each else _if_finite(moved)
            return t + 1, self._where(moving(state), moved, state)

        def first_end(end: jax.Array, state: RunState) -> jax.Array:
            return jnp.minimum(end, self._of_all(jnp.where(moving(state), steps, NEVER)).min())

        def until_one_stops(end: jax.Array, t: jax.Array, state: RunState) -> AtStep:
            # Holding the stopped runs still at each step would copy every state. So all move, and
            # those are put back afterwards.
            wanted, until = moving(state), first_end(end, state)
            t, moved = lax.while_loop(
                lambda x: (x[0] < until) & ~self._in_any(wanted & (x[1].status != RUNNING)),
                lambda x: (x[0] + 1, self._test(x[0] + 1, self._step(*x), goal)),
                (t, state),
            )
            return t, _select(wanted, moved, state)

        def test_then_step(end: jax.Array, t: jax.Array, state: RunState) -> AtStep:
            # Where the error is the loss, the gradient at the same weights has it for nothing.
            state = _select(state.status == RUNNING, self._test(t, state, goal), state)
            return t + 1, _select(moving(state) & (t < end), self._step(t, state), state)

        def stretch(end: jax.Array, t: jax.Array, state: RunState, careful_until: jax.Array) -> Any:
            # Weights that overflow stay so, and looking for that at each step would cost a fifth.
            # So look after a stretch of steps, and if one has, take them again one at a time.
            length = jnp.where(t < careful_until, 1, _STRETCH + t // _GROWTH)
            until = t + jnp.minimum(length, first_end(end, state) - t)
            moved = _if_finite(lax.fori_loop(t, until, self._step, state))
            again = (until > t + 1) & self._in_any(moving(state) & (moved.status == NOT_FINITE))
            kept = moving(state) & ~again
            # For a run alone, a branch spares compiling a choice for each leaf.
            state = (_select if self.lanes else _branch)(kept, moved, state)
            return jnp.where(again, t, until), state, jnp.where(again, until, careful_until)

        def steps_until(end: jax.Array, t: jax.Array, state: RunState) -> RunState:
            if self.tested == "with each gradient":

                def untested(t: jax.Array, state: RunState) -> jax.Array:
                    return (t <= end) & self._in_any((state.status == RUNNING) & (state.step == t))

                body = functools.partial(test_then_step, end)
                return _while(untested, body, (t, state), self.block or 1)[1]
            if self.tested == "each step" and self.lanes and not self.block:
                return loop(functools.partial(until_one_stops, end), end, t, state)[1]
            if self.tested == "each step" or self.block:
                return loop(one_step, end, t, state, block=self.block or 1)[1]
            return loop(functools.partial(stretch, end), end, t, state, t)[1]

        def to_next_test(end: jax.Array, t: jax.Array, state: RunState) -> AtStep:
            until = t + jnp.minimum(end - t, goal.test_every - t % goal.test_every)
            state = steps_until(until, t, state)
            due = until % goal.test_every == 0
            tested = lax.cond(due, lambda: self._test(until, state, goal), lambda: state)
            return until, _select((state.status == RUNNING) & (state.step == until), tested, state)

        def leg(carry: AtStep, end: jax.Array) -> tuple[AtStep, Path]:
            if self.tested == "sometimes":
                state = loop(functools.partial(to_next_test, end), end, *carry)[1]
            else:
                state = steps_until(end, *carry)
            return (end, state), self.functions.deploy(state.weights, state.rest)

        (_, state), path = lax.scan(leg, (t, state), ends)
        return state, path

    def _step(self, t: jax.Array, state: RunState) -> RunState:
        weights, rest = self.functions.step(state.weights, state.rest, *self._draw(t + 1))
        return state._replace(weights=weights, rest=rest, step=state.step + 1)

    def _test(self, t: jax.Array, state: RunState, goal: Goal) -> RunState:
        variables, _ = self.functions.deploy(state.weights, state.rest)
        return _judged(state, self.functions.error(variables, *self._draw(t + 1)), goal)

    def _in_any(self, flag: jax.Array) -> jax.Array:
        # One answer for all lanes: a loop whose condition differs by lane copies its state.
        return self._of_all(flag).any()

    def _of_all(self, x: jax.Array) -> jax.Array:
        return functools.reduce(lax.all_gather, self.lanes, x)

    def _where(self, moving: jax.Array, moved: RunState, state: RunState) -> RunState:
        return _select(moving, moved, state) if self.lanes else moved  # alone, its loop has ended

    def measure(
        self, path: Path, step: jax.Array, steps: jax.Array, ends: jax.Array, wanted: jax.Array
    ) -> Any:
        """The measurements along a path, at its ends from `wanted[0]` to before `wanted[1]`.

        The run has reached `step`, of at most `steps`.
        """

        def at(i: int | jax.Array) -> Any:
            draw = self._draw(jnp.minimum(ends[i], step) + 1, jnp.minimum(ends[i], steps) + 1)
            return self.functions.measure(*jax.tree.map(lambda x: x[i], path), *draw)

        def write(i: jax.Array, found: Any) -> Any:
            return jax.tree.map(lambda column, x: column.at[i].set(x), found, at(i))

        if len(ends) == 1:
            return jax.tree.map(lambda x: x[None], at(0))
        blank = jax.tree.map(
            lambda x: jnp.zeros((len(ends), *x.shape), x.dtype), jax.eval_shape(at, 0)
        )
        return lax.fori_loop(wanted[0], wanted[1], write, blank)


def _judged(state: RunState, error: jax.Array, goal: Goal) -> RunState:
    tol, atol = goal.tol.astype(error.dtype), goal.atol.astype(error.dtype)
    passes = error <= jnp.maximum(tol * state.first_error, atol)
    since = jnp.where(passes, jnp.minimum(state.passing_since, state.step), NEVER)
    status = jnp.where(state.step - since >= goal.held_for, REACHED_GOAL, RUNNING)
    status = jnp.where(jnp.isfinite(error), status, NOT_FINITE).astype(jnp.int32)
    return state._replace(passing_since=since, status=status)


def pooled(leaves: Leaves) -> Leaves:
    """The same floats in fewer arrays, since an operation on each takes long to compile."""
    floats = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
    small = [x.ravel() for x in floats if x.size < _SMALL and x.dtype == floats[0].dtype]
    others = [x for x in floats if x.size >= _SMALL or x.dtype != floats[0].dtype]
    return [jnp.concatenate(small), *others] if small else others


def _if_finite(state: RunState) -> RunState:
    finite = jnp.stack([jnp.isfinite(x).all() for x in pooled(state.weights)]).all()
    return state._replace(status=jnp.where(finite, state.status, NOT_FINITE))


def _select[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(
        lambda a, b: a if a is b else lax.select(condition, a, b), if_true, if_false
    )


def _branch[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    return lax.cond(condition, lambda: if_true, lambda: if_false)


def _while(going: Callable[..., Any], body: Callable[..., Any], carry: Any, block: int) -> Any:
    """A while loop each of whose turns is `block` of `body`, masked once the loop is over."""

    def turn(carry: Any) -> Any:
        if block == 1:
            return body(*carry)
        return lax.fori_loop(0, block, lambda _, x: _select(going(*x), body(*x), x), carry)

    return lax.while_loop(lambda x: going(*x), turn, carry)
