"""Right values where 16 bits, huge gradients or slow decays make Optax go wrong."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.signal
from helpers import last_update, run_updates
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol

BF16, F16 = jnp.bfloat16, jnp.float16
DROP = np.where(np.arange(10_000) < 2000, 1.0, 0.1)
SCALE_FREE = {
    "adam": lambda **k: ol.scale_by_adam(b2=k.pop("decay", 0.999), **k),
    "rms": lambda **k: ol.scale_by_rms(bias_correction=True, **k),
    "rms-outside": lambda **k: ol.scale_by_rms(bias_correction=True, eps_in_sqrt=False, **k),
    "nadam": lambda **k: ol.scale_by_adam(0.0, k.pop("decay", 0.999), nesterov=True, **k),
}


@pytest.mark.parametrize(
    ("optimizer", "gradient", "right"),
    [
        (ol.scale_by_adam(), 1.0, 1.0),
        (ol.scale_by_adam(), DROP, 0.986),
        (ol.trace(0.99), 1.0, 100.0),
        (ol.ema(0.999), 1.0, 1.0),
        (ol.rmsprop(-1.0, 0.998, momentum=0.995), 3.0, 200.0),
    ],
)
def test_bfloat16_parameters_do_not_stall(optimizer, gradient, right):
    assert last_update(optimizer, gradient, 10_000, BF16) == pytest.approx(right, rel=5e-3)


@pytest.mark.parametrize(("gradient", "right"), [(1e-4, 0.5), (3e-3, 0.968), (300.0, 1.0)])
def test_float16_squares_neither_underflow_nor_overflow(gradient, right):
    assert last_update(ol.scale_by_adam(eps=1e-4), gradient, dtype=F16) == pytest.approx(
        right, abs=1e-3
    )


def test_float16_momentum_is_scaled_before_it_is_rounded():
    assert last_update(ol.sgd(1e-3, 0.99), 2000.0, 2000, F16) == pytest.approx(-200, rel=2e-3)


def test_float16_gradient_for_float32_parameters():
    updates, _ = run_updates(ol.scale_by_adam(), jnp.ones(1), jnp.full((1, 1), 1e-4, F16))
    assert updates.dtype == jnp.float32 and updates.item() == pytest.approx(1, abs=2e-4)


@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize("decay", [0.0, 0.4, 0.9999, 0.999999, 1 - 1e-8])
def test_the_first_update_is_exact_for_any_decay(name, decay):
    assert last_update(SCALE_FREE[name](decay=decay), 1.0) == pytest.approx(1, abs=1e-6)


def test_a_vmapped_decay_is_as_exact():
    updates = jax.vmap(lambda b2: last_update(ol.scale_by_adam(b2=b2), 1.0))(jnp.array([0.999999]))
    assert updates.item() == pytest.approx(1, abs=1e-6)


def test_bfloat16_parameters_with_vmapped_settings_scan():
    def update(x):
        return last_update(ol.adam(x, b1=x), 1.0, 3, BF16)

    np.testing.assert_allclose(jax.vmap(update)(jnp.array([0.5, 0.25])), [-0.5, -0.25])


@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize("gradient", [1e20, 1e30, 3e38])
def test_a_huge_gradient_gives_the_usual_step(name, gradient):
    assert last_update(SCALE_FREE[name](), gradient, 5) == pytest.approx(1, abs=1e-5)


def test_adam_recovers_from_a_spike():
    assert last_update(ol.scale_by_adam(b2=0.9), [1e20] + [1.0] * 1999, 2000) == pytest.approx(1)


@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize("gradient", [1e-30, 1e-25, 1e-19, 2e-18, 1e-17])
def test_without_eps_a_tiny_gradient_gives_at_most_the_usual_step(name, gradient):
    assert 0 < last_update(SCALE_FREE[name](eps=0.0), gradient, 3000) <= 1 + 1e-4
    assert last_update(SCALE_FREE[name](eps=0.0), 0.0) == 0


def test_a_variance_that_rounds_below_zero_is_no_nan():
    optimizer = ol.rmsprop(1.0, 0.5, centered=True, bias_correction=True)
    chex.assert_tree_all_finite(
        run_updates(optimizer, jnp.ones(50), jnp.tile(jnp.linspace(1, 99, 50), (40, 1)))
    )


@given(
    decay=st.sampled_from([0.5, 0.9, 0.99, 0.999]),
    mean=st.floats(-3, 8),
    noise=st.floats(-8, 0),
    corrected=st.booleans(),
)
def test_a_centred_step_is_never_far_above_float64s(decay, mean, noise, corrected):
    draws = np.random.default_rng(0).standard_normal((8000, 16))
    g = np.float32(10**mean * np.linspace(1, 2, 16) * (1 + 10**noise * draws))
    exact = np.float64(g) - g[0]  # shifted, so that float64 does not cancel either
    first, second = (
        scipy.signal.lfilter([1 - decay], [1, -decay], x, 0) for x in (exact, exact**2)
    )
    unseen = decay ** np.arange(1, 8001)[:, None]
    if corrected:
        first, second = first / (1 - unseen), second / (1 - unseen)
    else:  # the averages start from zeros, which are −g[0] here
        first, second = first - unseen * g[0], second + unseen * np.float64(g[0]) ** 2
    variance = np.maximum(second - first**2, 0)
    ratio = centred_steps(decay, g, corrected) * np.sqrt(variance + 1e-8) / g
    assert ratio.min() > 0 and ratio.max() < 2
    np.testing.assert_allclose(ratio[variance > 0.01 * g**2], 1, rtol=0.01)


@functools.partial(jax.jit, static_argnums=2)
def centred_steps(decay, gradients, corrected):
    optimizer = ol.rmsprop(-1.0, decay, centered=True, bias_correction=corrected)
    return run_updates(optimizer, gradients[0], gradients)[0]


@pytest.mark.parametrize("name", ["adam", "rms-outside", "nadam"])
def test_derivatives_at_a_zero_gradient(name):
    by = jax.grad(lambda g, decay: last_update(SCALE_FREE[name](decay=decay), g), (0, 1))
    assert by(0.0, 0.99) == (pytest.approx(1e8, rel=1e-5), 0)
    chex.assert_tree_all_finite(by(1.0, 0.0))


@pytest.mark.parametrize(
    ("make", "gradient", "right"),
    [
        (lambda d: ol.scale_by_adam(0.99, mu_dtype=d), 1.0, 1.0),
        (lambda d: ol.scale_by_adam(0.999, mu_dtype=d, nesterov=True), 3e-6, 0.9967),
        (lambda d: ol.trace(0.995, accumulator_dtype=d), 0.7, 140.0),
        (lambda d: ol.sgd(-1.0, 0.99, True, d), -1.0, -100.0),
        (lambda d: ol.ema(0.999, accumulator_dtype=d), 0.3, 0.3),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_16_bit_accumulator_is_unbiased(make, gradient, right, dtype):
    assert last_update(make(dtype), gradient, 10_000) == pytest.approx(right, rel=0.02)
    state = run_updates(make(dtype), jnp.ones(3), jnp.ones((1, 3)))[1]
    assert any(x.dtype == dtype for x in jax.tree.leaves(state))


def test_the_half_size_state_follows_float32():
    half = ol.scale_by_adam(mu_dtype=BF16, nu_dtype=BF16)
    assert last_update(half, DROP, 10_000) == pytest.approx(0.986, rel=0.02)
    noisy = 0.5 + jax.random.normal(jax.random.key(0), (3000, 4096))
    got, right = (run_updates(tx, jnp.ones(4096), noisy)[1] for tx in (half, ol.scale_by_adam()))
    for name in ("mu", "nu"):
        assert getattr(got, name).nbytes == 2 * 4096
        assert getattr(got, name).astype(float).mean() == pytest.approx(
            float(getattr(right, name).mean()), rel=0.02
        )
    assert np.isnan(last_update(half, np.inf))
    jax.export.export(jax.jit(lambda g: last_update(half, g)), platforms=["cuda", "tpu"])(1.0)


def adam_in_numpy(gradients, b1, b2, eps, correction):
    m, v, t = 0.0, 0.0, len(gradients)
    for g in np.asarray(gradients, np.float64):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    m = m / (1 - b1**t) if correction in (True, "first") else m
    v = v / (1 - b2**t) if correction in (True, "second") else v
    return m / (np.sqrt(v) + eps)


@given(
    b1=st.floats(0, 0.99),
    b2=st.floats(0, 0.99999),
    exponent=st.integers(-30, 17),
    correction=st.sampled_from([True, False, "first", "second"]),
    shapes=st.dictionaries(st.sampled_from("abc"), st.sampled_from([(), (3,), (2, 2)]), min_size=1),
    dtype=st.sampled_from([jnp.float32, BF16]),
)
def test_adam_against_float64(b1, b2, exponent, correction, shapes, dtype):
    rng = np.random.default_rng(0)
    gradients = {
        k: jnp.asarray(rng.uniform(0.5, 2, (6, *s)) * 10.0**exponent, dtype)
        for k, s in shapes.items()
    }
    params = {k: jnp.ones(s) for k, s in shapes.items()}
    updates, _ = run_updates(
        ol.scale_by_adam(b1, b2, bias_correction=correction), params, gradients
    )
    for name, g in gradients.items():
        np.testing.assert_allclose(
            updates[name][-1], adam_in_numpy(g, b1, b2, 1e-8, correction), rtol=2e-5
        )


@given(exponent=st.integers(-14, 30), name=st.sampled_from(list(SCALE_FREE)))
def test_scale_invariance(exponent, name):
    # Past 9e18 a gradient is limited, so only its sign can be followed.
    pattern = np.array([1, -1, -1, 1] if exponent > 17 else [1, -2, 0.5, 3])
    got, right = (
        last_update(SCALE_FREE[name](eps=0.0), pattern * s, 4) for s in (10.0**exponent, 1)
    )
    assert got == pytest.approx(right, rel=1e-4)


@given(
    decay=st.floats(0, 1),
    dampening=st.floats(0, 1),
    nesterov=st.booleans(),
    exponent=st.integers(-25, 30),
)
def test_momentum_against_float64(decay, dampening, nesterov, exponent):
    gradients, m = np.array([1.0, 2.0, 0.5, 3.0]) * 10.0**exponent, 0.0
    for g in gradients:
        m = decay * m + (1 - dampening) * g
    right = decay * m + (1 - dampening) * g if nesterov else m
    got = last_update(ol.sgd(-1.0, decay, nesterov, dampening=dampening), gradients, 4)
    assert got == pytest.approx(right, rel=2e-5, abs=1e-37)


def test_the_toggle_can_be_vmapped():
    steps = jax.vmap(lambda on: last_update(ol.scale_by_adam(bias_correction=on), 1.0))
    np.testing.assert_allclose(steps(jnp.array([True, False])), [1, 10**0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ol.adam(0.1, b1=1), "`b1`"),
        (lambda: ol.adamw(0.1, b2=1.0), "`b2`"),
        (lambda: ol.ema(float("nan")), "`decay`"),
        (lambda: ol.trace(-0.1), "`decay`"),
        (lambda: ol.sgd(0.1, 1.5), "`momentum`"),
        (lambda: ol.sgd(np.nan), "`learning_rate`"),
        (lambda: ol.sgd("fast"), "`learning_rate`"),
        (lambda: ol.rmsprop(0.1, eps=-1e-8), "`eps`"),
        (lambda: ol.scale_by_rms(initial_scale=-1), "`initial_scale`"),
        (lambda: ol.adam(0.1, bias_correction="yes"), 'True, False, "first" or "second"'),
        (lambda: ol.adam(0.1, nesterov="no"), "`nesterov`"),
        (lambda: ol.sgd(0.1, nesterov=True), "needs `momentum`"),
        (lambda: ol.rmsprop(0.1, nesterov=True), "needs `momentum`"),
        (lambda: ol.sgd(0.1, dampening=0.5), "`dampening`"),
        (lambda: ol.adam(0.1, nu_dtype=F16), "bfloat16"),
        (lambda: ol.adam(0.1, mu_dtype=jnp.int8), "`mu_dtype`"),
        (lambda: ol.adam(0.1, mu_dtype=BF16).init({"z": jnp.ones(1, "complex64")}), r"\['z'\]"),
        (
            lambda: jax.jit(optax.inject_hyperparams(ol.adam)(0.1).init)(jnp.ones(1, BF16)),
            "hyperparam_dtype",
        ),
        (lambda: jax.jit(lambda on: ol.rmsprop(0.1, centered=on).init(1.0))(True), "`centered`"),
    ],
)
def test_bad_input_is_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("rate", ["1e-3", np.float64(1e-3), np.array(1e-3), jnp.asarray(1e-3)])
def test_any_spelling_of_a_number(rate):
    assert last_update(ol.adam(rate), 1.0) == pytest.approx(-1e-3)
