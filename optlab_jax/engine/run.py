"""What is computed: the start, the steps and the end of one run.

Nothing here knows about tiles, threads or devices. Runs that are vmapped together share the step
counter t, so their loop goes on until the last has stopped, and a stopped run stands still.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optlab_jax.engine.request import Rules
from optlab_jax.problems.base import Params, Problem, is_key, trained, with_trained

RUNNING = -1
CONVERGED, DIVERGED, MAX_STEPS = range(3)
BLOW_UP = 1000  # a run whose error ends this many times above its start has diverged
RECORDS_A_CALL = 256


class State(NamedTuple):
    params: Params
    opt_state: Any
    first_error: jax.Array
    streak: jax.Array  # how many tests in a row the error has passed
    stopped_at: jax.Array  # the step, or RUNNING


@jax.custom_batching.custom_vmap
def _in_any_run(flag: jax.Array) -> jax.Array:
    return flag


@_in_any_run.def_vmap
def _in_any_lane(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    # One answer for all runs: a loop whose condition differs by run copies its state at each step.
    return _in_any_run(flags.any(axis=0)), False


def _is_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _real(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), if_true, if_false)


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: x if is_key(y) else jnp.asarray(x, y.dtype), tree, like)


@dataclasses.dataclass(frozen=True)
class Run:
    problem: Problem
    optimizer: optax.GradientTransformationExtraArgs
    rules: Rules
    key: jax.Array

    def _key(self, t: Any) -> jax.Array:
        return jax.random.fold_in(self.key, t)

    def loss(self, params: Params, t: Any) -> jax.Array:
        return self.problem.evaluate(params, self._key(t), step=jnp.int32(t), run_key=self.key)[0]

    def start(self) -> State:
        params = jax.tree.map(jnp.asarray, self.problem.init(self._key(0)))
        opt_state = self.prime(params)
        error = self._error(params, lambda: self.loss(params, 1))
        return State(params, opt_state, error, jnp.int32(0), jnp.int32(RUNNING))

    def prime(self, params: Params) -> Any:
        """The optimizer's first state."""
        return jax.tree.map(jnp.asarray, self.optimizer.init(trained(params)))

    def _error(self, params: Params, loss: Callable[[], Any]) -> jax.Array:
        return _real(loss() if self.problem.error is None else self.problem.error(params))

    def update(self, params: Params, opt_state: Any, t: Any) -> tuple[jax.Array, Any, Any]:
        """One optimizer step: the loss before it, and the parameters and state after."""
        loss, grads, moved = self.problem.gradient(params, self._key(t), step=t, run_key=self.key)
        updates, opt_state = self.optimizer.update(
            grads,
            opt_state,
            trained(params),
            value=loss,
            grad=grads,
            value_fn=lambda weights: self.loss(with_trained(params, weights), t),
        )
        return loss, with_trained(moved, optax.apply_updates(trained(params), updates)), opt_state

    def _judge(self, t: jax.Array, state: State, loss: jax.Array) -> State:
        """Decide whether the run stops at step t, where its loss is `loss`."""
        rules, streak, running = self.rules, state.streak, state.stopped_at == RUNNING
        if rules.can_converge:
            skipped = jnp.zeros_like(state.first_error)
            error = _when(
                rules.test_every, t, lambda: self._error(state.params, lambda: loss), skipped
            )
            goal = jnp.maximum((rules.tol or 0.0) * state.first_error, rules.atol or 0.0)
            finite, tested = jnp.isfinite(error), running & (t % rules.test_every == 0)
            streak = jnp.where(tested, jnp.where(finite & (error <= goal), streak + 1, 0), streak)
        else:  # the gradient does not need the loss's value, which can cost as much again
            finite = _is_finite(trained(state.params))
        stops = running & ((streak >= rules.hold) | ~finite | (t >= rules.steps))
        return state._replace(streak=streak, stopped_at=jnp.where(stops, t, state.stopped_at))

    def step(self, state: State, t: jax.Array) -> State:
        """Judge the parameters after t steps and, unless the run stops there, take the next."""
        loss, params, opt_state = self.update(state.params, state.opt_state, t + 1)
        params, opt_state = _cast_like((params, opt_state), (state.params, state.opt_state))
        state = self._judge(t, state, loss)
        running = state.stopped_at == RUNNING
        if self.problem.measures_optimizer:  # otherwise nobody sees a stopped run's optimizer
            opt_state = _select(running, opt_state, state.opt_state)
        return state._replace(params=_select(running, params, state.params), opt_state=opt_state)

    def _measure(self, state: State, t: jax.Array, rows: int | None = None) -> tuple[Any, Any]:
        """The error; and the loss and the metrics."""
        assessed = self.problem.assess(state.params, state.opt_state, rows)
        error, metrics = jax.tree.map(_real, assessed)
        loss = _real(self.loss(state.params, t + 1))
        return loss if error is None else error, {"final_loss": loss, **metrics}

    def record(self, state: State, t: jax.Array) -> dict[str, jax.Array]:
        """The loss and the metrics, as their curves have them."""
        return self._measure(state, t, self.rules.curve_rows)[1]

    def advance(
        self, state: State, t: jax.Array, until: jax.Array
    ) -> tuple[jax.Array, State, dict[str, jax.Array]]:
        """Go from step t towards step `until`.

        Return the step reached, the state there, and the histories recorded on the way.
        """

        def repeat(body: Callable[..., Any], end: jax.Array, *loop: Any) -> Any:
            def going(loop: Any) -> jax.Array:
                return (loop[0] < end) & _in_any_run(loop[1].stopped_at == RUNNING)

            return lax.while_loop(going, lambda x: body(*x), loop)

        def step(t: jax.Array, state: State) -> tuple[jax.Array, State]:
            return t + 1, self.step(state, t)

        every = self.rules.record_every
        if every is None:
            t, state = repeat(step, until, t, state)
            return t, state, {}

        def record(t: jax.Array, state: State) -> dict[str, jax.Array]:
            return as_record(self.record(state, t))

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(record, t, state))
        first_slot = -(-t // every)

        def stretch(t: jax.Array, state: State, records: Any) -> Any:
            # A call that begins between two records writes a blank, which the next overwrites.
            new, slot = (
                _when(every, t, lambda: record(t, state), blank),
                -(-t // every) - first_slot,
            )
            records = jax.tree.map(lambda column, x: column.at[slot].set(x), records, new)
            return *repeat(step, t + jnp.minimum(until - t, every - t % every), t, state), records

        size = min(self.rules.records, RECORDS_A_CALL)
        return repeat(
            stretch, until, t, state, jax.tree.map(lambda x: jnp.zeros(size, x.dtype), blank)
        )

    def finish(self, state: State, t: jax.Array) -> dict[str, jax.Array]:
        """The results of a run that has stopped, with the loss on the minibatch of step t."""
        rules, (error, measured) = self.rules, self._measure(state, t)
        blown = ~(error <= BLOW_UP * jnp.abs(state.first_error))
        sound = _is_finite((measured["final_loss"], trained(state.params))) & ~blown
        converged = state.streak >= rules.hold
        survived = sound & (state.stopped_at == rules.steps)
        held = jnp.where(converged, (rules.hold - 1) * rules.test_every, 0).astype(jnp.int32)
        status = jnp.where(converged, CONVERGED, jnp.where(survived, MAX_STEPS, DIVERGED))
        return {"status": status.astype(jnp.int8), "steps": state.stopped_at - held, **measured}


def as_record(results: Mapping[str, Any]) -> dict[str, Any]:
    """The loss and the metrics among `results`, under the names of their histories."""
    return {
        "loss" if name == "final_loss" else f"{name}_history": x
        for name, x in results.items()
        if name not in ("status", "steps")
    }


def _when(every: int, t: jax.Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if t is a multiple of `every`, at no cost if it is not."""
    return compute() if every == 1 else lax.cond(t % every == 0, compute, lambda: otherwise)
