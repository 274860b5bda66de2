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
