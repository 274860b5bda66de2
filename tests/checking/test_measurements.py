"""Each measurement, on rules whose answers follow from their equations."""

import math
from functools import partial

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax.checking import conditioning, gradients, invariance, precision, stability
from optlab_jax.checking.subject import Subject

heavy_ball = partial(optax.sgd, momentum=0.9)
nesterov = partial(optax.sgd, momentum=0.9, nesterov=True)


def normalised(learning_rate):
    return optax.stateless(lambda g, _: -learning_rate * g / jnp.linalg.norm(g))


def averaged(learning_rate):
    """As a user would write it, with a state that is float32 whatever the weights are."""

    def update(grads, mean, params=None):
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        return jax.tree.map(lambda m: -learning_rate * m, mean), mean

    return optax.GradientTransformation(partial(optax.tree.zeros_like, dtype="float32"), update)


def full_matrix(learning_rate):
    def update(g, moment, params=None):
        moment += jnp.outer(g.ravel(), g.ravel())
        return -learning_rate * jnp.linalg.solve(moment, g.ravel()).reshape(g.shape), moment

    return optax.GradientTransformation(lambda w: jnp.eye(w.size, dtype=w.dtype), update)


def scheduled(rule, learning_rate, steps):
    """The `if` in this schedule keeps its rate from being traced."""
    return rule(optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 10, steps))


def decayed(learning_rate, decay=1e-2):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(learning_rate))


def gathered(learning_rate):
    return optax.MultiSteps(optax.sgd(learning_rate), 4)


def each(**rules):
    return [pytest.param(*case, id=name) for name, case in rules.items()]


@pytest.mark.parametrize(
    ("rule", "scale", "rotation", "rows_and_columns"),
    each(
        nesterov=(nesterov, False, True, True),
        sign=(optax.sign_sgd, True, False, False),
        normalised=(normalised, False, True, True),
        scheduled_adamw=(partial(scheduled, optax.adamw), True, False, False),
        adagrad=(optax.adagrad, False, False, False),  # its sum starts at 0.1
        muon=(optax.contrib.muon, False, False, True),
        adafactor=(optax.adafactor, False, False, False),
        full_matrix=(full_matrix, False, True, True),
        polyak_step=(optax.polyak_sgd, False, True, True),
    ),
)
def test_invariances(measured, rule, scale, rotation, rows_and_columns):
    found = measured(invariance, rule).values()
    assert [f.value for f in found] == [scale, rotation, rows_and_columns]
    assert {f.outcome for f in found} == {"measured"}


def test_a_path_that_blew_up_is_compared_with_nothing(measured):
    found = measured(invariance, optax.sgd(1e30)).values()
    assert {(f.value, f.outcome) for f in found} == {(False, "did not converge")}


@pytest.mark.parametrize(
    ("rule", "first_period_failed"),
    each(
        heavy_ball=(heavy_ball, None),
        sign=(optax.sign_sgd, 3),
        reddis_adam=(partial(optax.adam, b1=0.0, b2=0.1), 3),
        reddis_amsgrad=(partial(optax.amsgrad, b1=0.0, b2=0.1), None),
        adam=(optax.adam, 3000),  # its memory is 1,000 steps
        gathered=(gathered, None),
    ),
)
def test_steady_rules_on_made_up_gradients(measured, rule, first_period_failed):
    found = measured(gradients, rule)
    assert found["peak_step"].value == pytest.approx(1, abs=1e-3)
    reddi = found["survives_reddi"]
    assert reddi.outcome == "measured" and reddi.value == (first_period_failed is None)
    assert reddi.value or f"in {first_period_failed:,} outweighs" in reddi.sentence


@hypothesis.settings(max_examples=1)
@hypothesis.example(0.9, 0.999)
@hypothesis.example(0.9, 0.9999)
@hypothesis.given(st.floats(0.5, 0.95), st.floats(0.99, 0.999))
def test_the_peak_of_adam_without_bias_correction(b1, b2):
    t = np.arange(1, 1000)
    ratio = (1 - b1**t) / np.sqrt(1 - b2**t)
    with jax.enable_x64(True):
        rule = partial(ol.adam, b1=b1, b2=b2, bias_correction=False)
        peak, _ = gradients.measure(Subject(rule, None))
    assert peak.value == pytest.approx(ratio.max(), rel=1e-3)
    assert f"step {t[ratio.argmax()]} is" in peak.sentence


@pytest.mark.parametrize(
    ("rule", "outcome", "words", "survives"),
    each(
        adagrad=(optax.adagrad, "did not converge", "still shrinking", True),
        at_rest=(decayed(0.1), "does not apply", "comes to a stop", True),
        uphill=(optax.identity(), "does not apply", "uphill", False),
        polyak_step=(optax.polyak_sgd, "does not apply", "reads the loss", False),
    ),
)
def test_rules_without_a_late_step(measured, rule, outcome, words, survives):
    peak, reddi = measured(gradients, rule).values()
    assert math.isnan(peak.value) and peak.outcome == outcome and words in peak.sentence
    assert reddi.value == survives


@pytest.mark.parametrize(
    ("rule", "space", "limit"),
    each(
        descent=(optax.sgd, None, 2),
        nesterov=(nesterov, None, 2 * 1.9 / 2.8),
        averaged=(averaged, None, 2 * 1.9 / 0.1),
        fixed_rate=(heavy_ball, {"learning_rate": 0.3}, 2 * 1.9),
        other_names=(lambda b, a: optax.sgd(a, b), {"b": 0.5, "a": ol.Log(0.01, 1)}, 2 * 1.5),
        adam=(optax.adam, None, math.inf),
    ),
)
def test_the_stable_rate(measured, rule, space, limit):
    assert measured(stability, rule, space)["stable_rate"].value == pytest.approx(limit, rel=0.01)


def test_a_finished_optimizer_has_a_stable_curvature_but_no_rate(measured):
    found = measured(stability, optax.sgd(0.1))["stable_rate"]
    assert found.outcome == "does not apply" and "curvature above 20" in found.sentence


@pytest.mark.parametrize(
    ("rule", "answer"),
    each(
        rounds_to_nearest=(optax.adam, "no"),
        rounds_without_bias=(ol.adam, "yes"),
        untraceable_rate=(partial(scheduled, ol.sgd), "yes"),
        never_takes_a_small_step=(decayed(1.0), "does not apply"),
    ),
)
def test_bfloat16(measured, rule, answer):
    found = measured(precision, rule)["moves_bfloat16"]
    assert found.answer == answer and found.value == (answer == "yes")


def medians(finding):
    return finding.details["kappa_steps"].median("seed").values


@pytest.mark.parametrize("rule", each(finished=[optax.sgd(0.1)], decayed=[decayed]))
def test_descent_takes_the_steps_that_theory_gives(measured, rule):
    found = measured(conditioning, rule)["kappa_slope"]
    assert found.value == pytest.approx(1, abs=0.05) and "as gradient descent's" in found.sentence
    # At the best rate, the steepest and the flattest of 16 directions shrink by 1 − 2/κ a step.
    right = conditioning.KAPPAS / 2 * np.log(math.sqrt(2 / 16) / 0.01)
    np.testing.assert_allclose(medians(found), right, rtol=0.2)


def test_tuned_momentum_turns_kappa_into_its_root(measured):
    space = {"beta": ol.Decay(0.1, 0.999), "eta": ol.Log(1e-5, 1)}
    found = measured(conditioning, lambda eta, beta: optax.sgd(eta, beta), space)["kappa_slope"]
    assert found.value == pytest.approx(0.5, abs=0.08) and "turns κ into √κ" in found.sentence


def test_a_fixed_momentum_buys_only_a_factor(measured):
    found = measured(conditioning, heavy_ball)["kappa_slope"]
    assert found.details["last_kappa_slope"] == pytest.approx(1, abs=0.1)
    assert "ends at" in found.answer and "√κ" not in found.sentence
    assert 17_800 / medians(found)[-1] == pytest.approx(1.9 / 0.1, rel=0.25)


def test_a_lucky_trial_does_not_hide_that_sign_descent_converges(measured):
    """At κ = 100, a sweep finds that every run does at each rate from 6e-5 to 3e-4."""
    assert np.isfinite(medians(measured(conditioning, optax.sign_sgd)["kappa_slope"])[0])


def test_a_rule_that_is_too_slow_has_no_slope(measured):
    found = measured(conditioning, gathered)["kappa_slope"]  # four times descent's 17,800 steps
    assert math.isnan(found.value) and found.outcome == "did not converge"
    assert "At κ = 10,000" in found.sentence and "Up to 1,000" in found.sentence
