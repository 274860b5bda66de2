"""A sweep reports on the problem that it was given, and its statuses are true."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import sweep, train

import optlab_jax as ol
from optlab_jax.engine import programs


def on_host(table, w):
    return jax.pure_callback(lambda x: np.float32(x + table[0]), jax.typeof(w), w)


def under_custom_rule(table, w):
    add = jax.custom_jvp(jax.jit(lambda w: w + (w * 0 + table).mean()))
    add.defjvp(lambda primals, tangents: (add(*primals), tangents[0]))
    return add(w)


WAYS = {
    "jit": lambda table, w: jax.jit(lambda w: (w + table).mean())(w),
    "checkpoint": lambda table, w: jax.checkpoint(jax.jit(lambda w: (w + table).mean()))(w),
    "loop": lambda table, w: jax.lax.scan(
        jax.jit(lambda w, _: ((w + table).mean(), None)), w, length=1
    )[0],
    "custom_jvp": under_custom_rule,
    "callback": lambda table, w: w + on_host(table, jax.lax.stop_gradient(w) * 0),
}


@pytest.mark.parametrize("way", WAYS)
def test_data_is_seen_however_a_function_reaches_it(way, tmp_path):
    def run(value, where, store=None):
        table = jnp.full(600, value)

        def shifted(w, role):
            return WAYS[way](table, w) if role == where else w

        problem = ol.Problem(
            lambda key: shifted(jnp.zeros(()), "init"),
            lambda w, key: shifted(w * 0, "loss") * w,
            metrics={"w": lambda w: shifted(w, "metric")},
        )
        update = optax.stateless(lambda g, _: shifted(g, "optimizer"))
        return sweep(problem, update, seeds=2, steps=1, store=store).w.values.tolist()

    for where in ("init", "loss", "metric", "optimizer") if way == "jit" else ("loss",):
        assert run(2.0, where, tmp_path / where) == [2, 2] == run(2.0, where, tmp_path / where)
        assert run(5.0, where) == [5, 5]
        with pytest.raises(ValueError, match="belongs to another sweep"):
            run(5.0, where, tmp_path / where)


def test_a_store_knows_a_changed_rule_for_the_gradient(tmp_path):
    def run(factor):
        square = jax.custom_vjp(lambda w: w * w)
        square.defvjp(lambda w: (w * w, w), lambda w, g: (factor * w * g,))
        problem = ol.Problem(lambda key: 1.0, lambda w, key: square(w))
        return sweep(problem, ol.sgd(0.25), seeds=1, steps=1, store=tmp_path).final_loss.item()

    assert run(2.0) == 0.25
    with pytest.raises(ValueError, match="belongs to another sweep"):
        run(1.0)


def test_a_factory_is_called_once_for_each_setting_and_its_data_is_held_once(monkeypatch, tmp_path):
    rng, calls, placed, place = np.random.default_rng(0), [], set(), programs.Compiler._place

    def problem(size, weight):
        calls.append(size)
        target = rng.standard_normal(size)  # float64, which each trace converts anew

        def loss(w, key=None):
            return weight / 2 * jnp.sum((w - target) ** 2)

        metrics = {"w": lambda w, opt_state: w, "loss_again": loss}
        return ol.Problem(lambda key: jnp.zeros(size), loss, loss, metrics)

    def sgd(weight):
        calls.append("sgd")
        return ol.sgd(1 / weight)

    def watched(*args):
        placed.add(id(array := place(*args)))
        return array

    monkeypatch.setattr(programs.Compiler, "_place", watched)
    optimizers = {"plain": sgd, "heavy": lambda weight: ol.sgd(1 / weight, 0.0)}
    axes = {"size": [300, 400], "weight": [1.0, 2.0]}
    result = sweep(problem, optimizers, axes, seeds=2, steps=2, store=tmp_path)
    assert calls == [300, "sgd", 400, "sgd"] and len(placed) == 2
    assert result.final_loss.max() == result.loss_again.max() == 0
    np.testing.assert_array_equal(*result.w)


@pytest.mark.parametrize("where", ["loss", "init", "jitted"])
def test_data_that_python_draws_at_each_call_is_refused(where):
    batches = itertools.cycle([np.zeros(500), np.ones(500)])

    def loss(w, key):
        batch = next(batches) if where != "init" else 0
        return jax.jit(lambda w: jnp.sum(w - batch))(w) if where == "jitted" else jnp.sum(w - batch)

    problem = ol.Problem(lambda key: next(batches) if where == "init" else jnp.zeros(500), loss)
    with pytest.raises(ValueError, match=r"at each call.*`key`"):
        sweep(problem, ol.sgd(0.1), seeds=2, steps=2)


@pytest.mark.parametrize("start", [0.0, 1e-7])
@pytest.mark.parametrize("has_error", [True, False])
def test_a_start_at_the_solution_diverges_only_if_the_steps_are_unstable(start, has_error):
    def problem(noise):
        return ol.Problem(
            lambda key: jnp.full(3, start),
            lambda w, key: w @ w / 2 + noise * jax.random.normal(key, (3,)) @ w,
            jnp.linalg.norm if has_error else None,
        )

    axes = {"learning_rate": [0.1, 2.3], "noise": [1e-3, 30.0]}
    result = sweep(problem, ol.sgd, axes, seeds=6, steps=100)
    assert (result.status[0] == "max_steps").all() and (result.status[1] == "diverged").all()
    assert np.isfinite(result.final_loss).all()


def test_adam_beside_a_solution_has_not_diverged_and_a_small_loss_that_grows_has():
    near = ol.Problem(lambda key: jnp.full(3, 1 + 1e-6), lambda w, key: jnp.sum((w - 1) ** 2))
    assert sweep(near, ol.adam(0.01), seeds=1, steps=5).status == "max_steps"
    small = ol.Problem(lambda key: jnp.full(3, 0.1), lambda w, key: 1e-9 * w @ w)
    assert sweep(small, ol.sgd(2e9), seeds=1, steps=4).status == "diverged"


@pytest.mark.parametrize(("rate", "tol"), [(0.01, 1e-6), (1e-4, 0.05), (0.4, 0.5)])
def test_a_share_of_a_loss_that_can_be_negative_is_refused_and_a_level_is_not(rate, tol):
    problem = ol.Problem(lambda key: jnp.full(3, 2.0), lambda w, key: w @ w - 10)
    with pytest.raises(ValueError, match=r"negative.*`error`"):
        sweep(problem, ol.sgd(rate), seeds=1, steps=2000, tol=tol)
    steps = math.ceil(math.log(10.5 / 12) / math.log((1 - 2 * rate) ** 2))
    assert sweep(problem, ol.sgd(rate), seeds=1, steps=2000, atol=0.5).steps == steps


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, key: (w - jax.random.normal(key)) ** 2,
        lambda w, key, step: (w - jnp.arange(3.0)[step % 3]) ** 2,
    ],
)
def test_a_tolerance_on_the_loss_of_a_minibatch_is_refused(loss):
    with pytest.raises(ValueError, match=r"lucky minibatch.*`error`"):
        sweep(ol.Problem(lambda key: 1.5, loss), ol.sgd(0.1), seeds=1, steps=9, atol=0.01)


def test_whole_numbers_are_trained_where_that_is_plainly_meant():
    def trained(start, loss):
        return train(ol.Problem(lambda key: start, loss), ol.sgd(0.5), steps=1).params

    np.testing.assert_array_equal(
        trained(np.array([3, -2]), lambda w, _: (w - 0.5) @ (w - 0.5)), 0.5
    )
    start = {"w": jnp.ones(2), "b": 0, "index": jnp.int32(1), "count": 7, "q": jnp.int8(2)}
    found = trained(start, lambda p, _: (p["w"][p["index"]] - p["q"]) ** 2 + (p["b"] - 0.25) ** 2)
    assert (found["w"][1], found["b"], found["index"], found["count"], found["q"]) == (
        2,
        0.25,
        1,
        7,
        2,
    )
    assert found["index"].dtype == found["count"].dtype == jnp.int32
    with pytest.raises(TypeError, match=r"\['v'\].*as floats"):
        trained({"w": 1.0, "v": jnp.array([3, 2])}, lambda p, _: p["w"] * p["v"].sum())


def test_state_takes_the_form_that_its_first_step_gives_it():
    problem = ol.Problem.with_state(
        lambda key: (jnp.ones(2), {"total": 0, "count": 0, "mean": jnp.bfloat16(0)}),
        lambda v, key: (
            v.params.sum(),
            {k: v.state[k] + x for k, x in {"total": 0.25, "count": 1, "mean": v.params}.items()},
        ),
    )
    summing = optax.GradientTransformation(lambda w: 0, lambda g, s, w: (0 * g, s + g[0] / 4))
    done = train(problem, summing, steps=300)
    assert (done.state["total"], done.opt_state, done.state["count"]) == (75, 75, 300)
    assert done.state["mean"].tolist() == [300, 300] and done.state["count"].dtype == jnp.int32


def test_a_seed_gives_one_run_under_another_generator():
    problem = ol.problems.quadratic(3.0, noise=1.0)
    with jax.default_prng_impl("rbg"):
        result = sweep(problem, ol.sgd(0.1), seeds=8, steps=1)
        keys = [jax.random.fold_in(jax.random.key(3), t) for t in range(3)]
        w = problem.init(keys[0])
        right = problem.loss(w - 0.1 * jax.grad(problem.loss)(w, keys[1]), keys[2])
    assert result.final_loss[3].item() == pytest.approx(right.item(), rel=1e-5)


def test_a_callback_in_the_loss_is_called_for_each_step_of_each_run_in_order():
    seen = []

    def loss(w, key, step):
        jax.debug.callback(lambda t: seen.append(int(t)), step, ordered=True)
        return w * w

    train(ol.Problem(lambda key: 1.0, loss, jnp.abs), ol.sgd(0.1), steps=20)
    assert seen == list(range(1, 22))  # the last is for `final_loss`


def test_float64_data_that_is_changed_or_read_in_another_precision_is_read_anew(tmp_path):
    data = np.ones(600)
    problem = ol.Problem(lambda key: jnp.zeros(600), lambda w, key: jnp.mean(w + data))
    with pytest.raises(ValueError, match="negative") as kept_as_in_a_notebook:
        sweep(
            dataclasses.replace(problem, error=lambda w: -1.0),
            ol.sgd(0.0),
            seeds=1,
            steps=1,
            tol=0.1,
        )
    data += 1 + 2.0**-40
    assert sweep(
        problem, ol.sgd(0.0), seeds=1, steps=1, store=tmp_path
    ).final_loss == pytest.approx(2)
    with jax.enable_x64(True):
        assert sweep(problem, ol.sgd(0.0), seeds=1, steps=1).final_loss > 2
    assert kept_as_in_a_notebook.traceback
