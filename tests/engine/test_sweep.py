"""`sweep` against a plain Python loop."""

import dataclasses
import functools
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from helpers import output_of, python, sweep
from hypothesis import given, settings
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax.engine import layout, programs, xla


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


@settings(max_examples=8)
@given(
    hold=st.sampled_from([1, 2, 9]),
    test_every=st.sampled_from([1, 1, 3]),
    noise=st.sampled_from([0.0, 0.01]),
    use_error=st.booleans(),
)
def test_stops_where_a_loop_does_although_the_error_oscillates(hold, test_every, noise, use_error):
    rates = [1e-5, 0.02, 0.3, 1.3, 1e3]  # too slow, two that ring, unstable, overflowing
    with jax.enable_x64(True):
        problem = ol.problems.quadratic(3.0, dim=2, noise=noise * use_error)
        problem = problem if use_error else dataclasses.replace(problem, error=None)
        rules = {"steps": 150, "tol": 0.05, "hold": hold, "test_every": test_every}
        result = sweep(
            problem, ol.sgd, {"learning_rate": rates, "momentum": 0.9}, seeds=[7, 3], **rules
        )
        assert set(result.status.values.flat) == {"converged", "diverged", "max_steps"}
        for rate in rates[: 5 if test_every == 1 else 4]:
            expected = by_hand(problem, ol.sgd(rate, 0.9), 3, **rules)
            assert_same(result.sel(learning_rate=rate, seed=3), expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.noisy_sgd(0.05, key=0),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    ],
)
def test_any_optax_optimizer(optimizer, x64):
    problem = ol.problems.quadratic(20.0, dim=4, rotated=True)
    result = sweep(problem, optimizer, seeds=3, steps=30, tol=1e-3)
    assert_same(result.sel(seed=2), by_hand(problem, optimizer, 2, 30, 1e-3))


@pytest.mark.parametrize("calls", ["each step", "each record", "seldom"])
@pytest.mark.parametrize("every", [1, 7, 400])
def test_histories_and_metrics_hold_the_values_of_their_steps(every, calls, monkeypatch, x64):
    monkeypatch.setattr(layout.Layout, "calls", lambda *_: calls)
    metrics = {"first": lambda w: w[0], "count": lambda w, opt_state: opt_state[0].count}
    problem = dataclasses.replace(ol.problems.quadratic(10.0, 3, noise=1e-3), metrics=metrics)
    rates = [1e-3, 0.02]
    result = sweep(
        problem, ol.adam, {"learning_rate": rates}, seeds=2, steps=600, tol=0.01, record_every=every
    )
    assert result.step.values.tolist() == list(range(0, 601, every))
    assert result.loss.dims == ("learning_rate", "seed", "step")
    for rate, status in zip(rates, ["max_steps", "converged"], strict=True):
        run, path = (
            result.sel(learning_rate=rate, seed=1),
            by_hand(problem, ol.adam(rate), 1, 600, 0.01)[3],
        )
        assert (run.status, run["count"], run["first"]) == (
            status,
            len(path) - 1,
            pytest.approx(path[-1][0]),
        )
        right = [path[t][0] if t < len(path) else np.nan for t in result.step.values]
        np.testing.assert_allclose(run.first_history, right, rtol=1e-7)
        t = (len(path) - 1) // every * every
        key = jax.random.fold_in(jax.random.key(1), t + 1)
        assert run.loss.sel(step=t).item() == pytest.approx(problem.loss(path[t], key).item())


@pytest.mark.parametrize("calls", ["each record", "seldom"])
@pytest.mark.parametrize("shared", [None, "point", "seed"])
def test_no_layout_changes_a_result(shared, calls, monkeypatch, x64):
    def run():
        axes = {"learning_rate": np.logspace(-2.5, 1, 23), "noise": 1e-4}
        problem = functools.partial(ol.problems.quadratic, 5.0, 3)
        return sweep(problem, ol.sgd, axes, seeds=11, steps=900, tol=1e-2, record_every=50)

    usual = run()
    # Small tiles, several to a batch, short rounds, and narrowing at the first chance.
    hardware = layout.Hardware(1, 1e9, 1e9, 1e-6, 1e-6, 0)
    monkeypatch.setattr(
        layout, "choose", lambda todo, cost, *_: layout.Layout(shared, 5, cost, hardware, 64)
    )
    monkeypatch.setattr(layout.Layout, "compile_seconds", 0)
    monkeypatch.setattr(layout.Layout, "calls", lambda *_: calls)
    monkeypatch.setattr(layout, "_BATCHES_A_WORKER", 1)
    xr.testing.assert_allclose(run(), usual, rtol=1e-9)


@pytest.mark.parametrize("way", ["usual", "seed by seed", "single steps"])
def test_without_a_tolerance_a_run_stops_when_its_parameters_overflow(way, monkeypatch, x64):
    if way == "seed by seed":
        monkeypatch.setattr(
            layout,
            "choose",
            lambda _, cost, machine, *__: layout.Layout("seeds", 6, cost, machine, 3, 2),
        )
    monkeypatch.setattr(layout.Layout, "steps_singly", way == "single steps")
    problem = ol.problems.quadratic(3.0, 2, noise=0.1)
    result = sweep(
        problem, ol.sgd, {"learning_rate": [0.1, 1e100]}, seeds=7, steps=20, record_every=3
    )
    assert (result.status[1] == "diverged").all() and (result.steps[1] == 4).all()
    expected = by_hand(problem, ol.sgd(0.1), 6, 20)
    assert_same(result.isel(learning_rate=0, seed=6), expected)
    right = problem.loss(expected[3][18], jax.random.fold_in(jax.random.key(6), 19))
    assert result.loss[0, 6, -1].item() == pytest.approx(right.item())


def test_every_kind_of_axis_survives_netcdf(tmp_path):
    def adam(learning_rate, bias_correction):
        return ol.adam(learning_rate, bias_correction=bias_correction)

    axes = {
        "kappa": [2, 30.0],
        "dim": [2, 3],
        "learning_rate": 0.01,
        "rotated": [False],
        "bias_correction": [True, "first"],
    }
    optimizers = {"adam": adam, "gd": optax.sgd(0.02)}
    result = sweep(ol.problems.quadratic, optimizers, axes, seeds=2, steps=5, record_every=5)
    assert result.steps.dims == ("optimizer", "kappa", "dim", "rotated", "bias_correction", "seed")
    one = {"kappa": 30.0, "dim": 3, "rotated": False, "bias_correction": "first", "seed": 1}
    right = by_hand(ol.problems.quadratic(30.0, 3), adam(0.01, "first"), 1, 5)[2]
    assert result.final_loss.sel(optimizer="adam", **one).item() == pytest.approx(
        float(right), rel=1e-5
    )
    result.to_netcdf(tmp_path / "r.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "r.nc"), result)
    assert result.attrs["format_version"] == 1 and result.attrs["jax_version"] == jax.__version__


@pytest.mark.parametrize(
    "rates",
    [
        (0.5, 0.25),
        np.float32([0.5, 0.25]),
        jnp.array([0.5, 0.25]),
        [0.5, "2.5e-1"],
        iter([0.5, 0.25]),
    ],
)
def test_input_as_people_give_it(rates):
    problem = ol.problems.quadratic(2.0)
    clean = sweep(problem, ol.sgd, {"learning_rate": [0.5, 0.25]}, seeds=2, steps=10)
    xr.testing.assert_identical(
        sweep(problem, ol.sgd, {"learning_rate": rates}, seeds=np.arange(2.0), steps=1e1), clean
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_traced_axes_leave_the_parameters_dtype_alone(dtype, x64):
    problem = ol.Problem(lambda key: jnp.ones(2, dtype), lambda w, key: jnp.sum(w * w))
    result = sweep(
        problem, optax.sgd, {"learning_rate": [0.25], "momentum": [0.0]}, seeds=1, steps=2
    )
    assert result.final_loss.item() == 0.125


def test_a_negative_loss_is_not_a_divergence_and_complex_parameters_descend():
    problem = ol.Problem(
        lambda key: jnp.array([1 + 1j]), lambda z, key: jnp.sum(jnp.abs(z - 2j) ** 2) - 5
    )
    result = sweep(problem, ol.sgd(0.25), seeds=1, steps=40)
    assert result.status == "max_steps" and result.final_loss.item() == pytest.approx(-5)
    with pytest.raises(ValueError, match="negative"):
        sweep(problem, ol.sgd(0.25), seeds=1, steps=40, tol=0.1)


def test_a_repeated_call_compiles_nothing_and_sees_changed_data(monkeypatch):
    target, scale = np.zeros(2000, np.float32), [1.0]
    problem = ol.Problem(
        lambda key: jnp.zeros(2000), lambda w, key: scale[0] * jnp.mean((w - target) ** 2)
    )

    def final():
        return sweep(problem, ol.sgd(0.0), seeds=1, steps=1).final_loss.item()

    assert final() == 0
    target[:] = 3
    with monkeypatch.context() as patch:
        patch.setattr(xla, "_compile", lambda *_: pytest.fail("compiled again"))
        assert final() == pytest.approx(9)
    scale[0] = 2.0
    assert final() == pytest.approx(18)


@pytest.mark.parametrize("reads_state", [False, True])
def test_optimizers_share_a_problems_programs_and_problems_do_not(reads_state, monkeypatch):
    def problem(size, first):
        metrics = {"kept": lambda w, opt_state: sum(map(jnp.sum, jax.tree.leaves(opt_state)))}
        return ol.Problem(
            lambda key: jnp.full(size, first),
            lambda w, key: w @ w / 2,
            metrics=metrics if reads_state else None,
        )

    built, build = [], programs.Programs._build
    monkeypatch.setattr(
        programs.Programs, "_build", lambda *args: built.append(args[1]) or build(*args)
    )
    optimizers = {"plain": ol.sgd, "heavy": functools.partial(ol.sgd, momentum=0.5)}
    axes = {"size": [1, 3], "first": [1.0, 2.0], "learning_rate": [0.1, 0.5], "nesterov": [False]}
    result = sweep(problem, optimizers, axes, seeds=1, steps=1).squeeze()
    right = result["size"] * (result["first"] * (1 - result.learning_rate)) ** 2 / 2
    assert abs(result.final_loss - right).max() < 1e-6
    assert (built.count("start"), built.count("finish")) == (2, 4 if reads_state else 2)
    if reads_state:
        assert (
            result.kept == (result.optimizer == "heavy") * result["size"] * result["first"]
        ).all()


def test_programs_that_differ_only_in_which_axis_they_use_are_kept_apart():
    def final(pick):
        def problem(a, b):
            return ol.Problem(lambda key: pick(a, b) * jnp.ones(()), lambda w, key: w)

        return sweep(
            problem, ol.sgd(0.0), {"a": [1.0], "b": [2.0]}, seeds=1, steps=0
        ).final_loss.item()

    assert (final(lambda a, b: a), final(lambda a, b: b)) == (1, 2)


@pytest.mark.parametrize("stack", ["", "3, "])
def test_linear_algebra_in_every_tile_at_once_does_not_deadlock(stack):
    output_of(
        f"""
        import jax, jax.numpy as jnp, numpy as np, optlab_jax as ol
        from optlab_jax.engine import xla
        assert xla.can_deadlock(jax.jit(jnp.linalg.eigvalsh).lower(np.ones((2, 3, 3))))
        def loss(w, key):
            spectrum = jnp.fft.fft2(w, norm="ortho")
            return jnp.linalg.eigvalsh(w @ w.mT).sum() + jnp.sum(abs(spectrum) ** 2)
        problem = ol.Problem(lambda key: jax.random.normal(key, ({stack}40, 40)), loss)
        result = ol.sweep(problem, ol.sgd(0.01), seeds=16, steps=30, record_every=30)
        np.testing.assert_allclose(result.final_loss / result.loss[:, 0], 0.96**60, rtol=1e-3)
        """
    )


def test_progress_reaches_the_total(capsys):
    ol.sweep(ol.problems.quadratic(3.0), ol.sgd(0.1), seeds=37, steps=100, tol=0.1)
    assert "37/37" in capsys.readouterr().err


def test_ctrl_c_stops_it_promptly():
    process = python(
        """
        import signal, optlab_jax as ol
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ol.sweep(ol.problems.quadratic(10.0), ol.sgd(1e-12), seeds=500, steps=2 * 10**9)
        """
    )
    try:
        process.stderr.read(1)  # the progress bar has appeared
        time.sleep(2)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]  # the runs would take days
    finally:
        process.kill()


def test_several_devices_give_the_same_result():
    code = """
        import jax, optlab_jax as ol
        from optlab_jax.engine import local
        used, run_batch = set(), local.run_batch
        local.run_batch = lambda *args: used.add(args[-1]) or run_batch(*args)
        with jax.enable_x64(True):
            axes = {"kappa": [3.0, 10.0, 50.0], "dim": 300}
            result = ol.sweep(ol.problems.quadratic, ol.sgd(1e-3), axes,
                              seeds=101, steps=9000, tol=1e-2, progress=False)
        assert len(used) == jax.device_count()
        print(result.steps.values.tolist())
    """
    assert output_of(code, devices=4) == output_of(code, devices=1)
