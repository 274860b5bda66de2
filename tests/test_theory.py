import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import last_update, sweep
from hypothesis import given, settings
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax import theory

KAPPA = np.array([4.0, 100.0, 1e4])


def test_published_rates():
    root = np.sqrt(KAPPA)
    published = {
        theory.gradient_descent: (KAPPA - 1) / (KAPPA + 1),
        theory.polyak: (root - 1) / (root + 1),
        theory.nesterov: 1 - 1 / root,
    }
    for setting, rate in published.items():
        np.testing.assert_allclose(theory.rate(KAPPA, **setting(KAPPA)), rate, rtol=1e-6)


@pytest.mark.parametrize(
    "setting", [theory.gradient_descent, theory.polyak, theory.nesterov, theory.fixed_momentum]
)
def test_predicted_steps_are_those_of_a_run_from_ones(setting, x64):
    def problem(kappa):
        return dataclasses.replace(ol.problems.quadratic(kappa, 5), init=lambda key: jnp.ones(5))

    runs = sweep(
        problem,
        lambda kappa: ol.sgd(**setting(kappa)),
        {"kappa": KAPPA},
        seeds=1,
        steps=10**5,
        tol=1e-5,
    )
    predicted = theory.steps(ol.problems.spectrum(KAPPA, 5), 1e-5, **setting(KAPPA))
    np.testing.assert_array_equal(predicted, runs.steps[:, 0])


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_rate_passes_one_at_the_edge(nesterov):
    edge = theory.stability_edge(0.7, nesterov) / 10
    inside, outside = theory.rate(10, edge * np.array([0.999, 1.001]), 0.7, nesterov)
    assert inside < 1 < outside
    assert theory.steps([1.0, 10.0], 1e-3, 1.1 * edge, 0.7, nesterov) == np.inf


def test_gain_and_the_uncorrected_step():
    np.testing.assert_allclose(theory.gain(0.9, [0, np.pi]), [10, 1 / 1.9])
    ratio = theory.uncorrected_ratio(np.arange(1, 3000))
    assert (ratio.argmax() + 1, np.flatnonzero(ratio > 1.1)[-1] + 1) == (12, 1750)
    assert theory.uncorrected_ratio(1, bias_correction="first") == pytest.approx(31.62, abs=0.01)


def test_the_offsetting_warmup_restores_the_corrected_step():
    warmed = ol.adam(theory.offsetting_warmup(0.8, 0.99), 0.8, 0.99, bias_correction=False)
    assert last_update(warmed, [1.0, 3.0, -2.0], 3) == pytest.approx(
        last_update(ol.adam(1.0, 0.8, 0.99), [1.0, 3.0, -2.0], 3), rel=1e-5
    )


@settings(max_examples=60)
@given(
    curvatures=st.lists(st.floats(1, 30), min_size=1, max_size=4),
    share_of_edge=st.floats(0.02, 1.02),
    momentum=st.sampled_from([0.0, 0.5, 0.9, 0.99, 0.995, 0.998]),
    nesterov=st.booleans(),
    tol=st.sampled_from([1.5, 0.3, 1e-2, 1e-4, 1e-7]),
)
def test_the_first_passage_is_a_plain_loops(curvatures, share_of_edge, momentum, nesterov, tol):
    h = np.array(curvatures)
    rate = share_of_edge * theory.stability_edge(momentum, nesterov) / h.max()
    w, m, t = np.ones_like(h), 0, 0
    while tol**2 < w @ w / len(h) < 1e100 and t < 20_000:
        m = momentum * m + h * w
        w, t = w - rate * (momentum * m + h * w if nesterov else m), t + 1
    found = theory.steps(h, tol, rate, momentum, nesterov)
    assert found == t if w @ w / len(h) <= tol**2 else found > t


def test_steps_of_runs_that_never_arrive_or_take_very_long():
    assert theory.steps([0.0, 1.0], 1e-3, 0.1, 0.9) == theory.steps([1.0], 1e-3, 0.0) == np.inf
    assert theory.steps(np.linspace(1, 2, 9), 1e-6, 0.1, 1.0) == np.inf
    assert theory.steps([1.0], 1e-6, 2.0**-24) == np.ceil(np.log(1e-6) / np.log1p(-(2.0**-24)))
    with pytest.raises(ValueError, match="finite"):
        theory.steps([1.0, np.nan], 1e-3, 0.1)


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_path_is_a_plain_loops(nesterov):
    w, m = [1.0], 0.0
    for _ in range(30):
        m = 0.8 * m + 3 * w[-1]
        w.append(w[-1] - 0.2 * (0.8 * m + 3 * w[-1] if nesterov else m))
    np.testing.assert_allclose(theory.path(3.0, 30, 0.2, 0.8, nesterov), w, atol=1e-12)


def noisy_losses(steps, batch_size, rate, momentum, dim, power=0.0):
    """The expected loss after each step, from the covariance of (w, m). The settings broadcast."""
    h = 1 / np.arange(1.0, dim + 1)
    eta, beta = np.asarray(rate)[..., None] / h**power, np.asarray(momentum)[..., None]
    ww, wm, mm, losses = 1.0, 0.0, 0.0, []
    for _ in range(steps):
        mm = beta**2 * mm + 2 * beta * h * wm + h**2 * ww + h / batch_size
        cross = beta * wm + h * ww  # of the old w and the new m
        ww, wm = ww - 2 * eta * cross + eta**2 * mm, cross - eta * mm
        losses.append(ww @ h / 2)
    return np.array(losses)


@given(
    steps=st.integers(1, 200),
    batch_size=st.floats(1, 1e4),
    share_of_edge=st.floats(0.01, 0.99),
    momentum=st.floats(0, 0.99),
    power=st.sampled_from([0.0, 0.5]),
)
def test_the_noisy_loss_is_the_recurrences(steps, batch_size, share_of_edge, momentum, power):
    setting = batch_size, share_of_edge * 2 * (1 + momentum), momentum
    assert ol.noisy_quadratic.expected_loss(steps, *setting, dim=7, power=power) == pytest.approx(
        noisy_losses(steps, *setting, 7, power)[-1]
    )


def test_the_noisy_loss_is_that_of_many_runs():
    problem = ol.problems.noisy_quadratic(4, dim=5, copies=20_000)
    done = ol.train(problem, ol.sgd(0.3, 0.8), steps=12, progress=False)
    assert problem.error(done.params) == pytest.approx(
        ol.noisy_quadratic.expected_loss(12, 4, 0.3, 0.8, dim=5), rel=0.02
    )


@pytest.mark.parametrize("with_momentum", [False, True])
@pytest.mark.parametrize("batch_size", [32, 1024])
def test_the_fastest_setting_arrives_then_and_none_on_a_grid_is_sooner(batch_size, with_momentum):
    steps, *setting = ol.noisy_quadratic.fastest(
        batch_size, 0.02, with_momentum=with_momentum, dim=10
    )
    assert noisy_losses(steps, batch_size, *setting, 10)[-1] <= 0.02
    momentum = 1 - np.geomspace(0.01, 1, 40)[:, None] if with_momentum else 0.0
    rate = 2 * (1 + momentum) * np.geomspace(1e-3, 0.99, 80)
    assert noisy_losses(steps - 1, batch_size, rate, momentum, 10).min() > 0.02
