"""Small steps add up on 16-bit weights as they do in float32."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import output_of, run_updates
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol

BF16, F16 = jnp.bfloat16, jnp.float16
NAMES = ["sgd", "rmsprop", "adam", "adamw"]


def trained(optimizer, params, steps=1000, gradient=1.0, dtype=None):
    gradients = jax.tree.map(lambda p: jnp.full_like(p, gradient, dtype), params)

    def step(carry, _):
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


def moved(optimizer, dtype=BF16, **options):
    """How far 512 weights that start at 1 fall on average."""
    return 1 - np.asarray(trained(optimizer, jnp.ones(512, dtype), **options), float).mean()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_small_steps_add_up(name, dtype):
    right = moved(getattr(optax, name)(1e-4), jnp.float32)
    assert moved(getattr(ol, name)(1e-4), dtype) == pytest.approx(right, rel=0.01)


def test_weight_decay_alone_moves_the_weights_and_can_be_left_to_stall():
    found, stalled = (
        moved(ol.adamw(1e-3, weight_decay=0.1, round_unbiased=on), gradient=0.0, steps=5000)
        for on in (True, False)
    )
    assert found == pytest.approx(1 - np.exp(-0.5), rel=0.01) and stalled == 0


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(1e-4), ol.round_unbiased()),
        optax.chain(ol.sgd(1e-3), optax.scale(0.1), ol.round_unbiased()),
        optax.chain(ol.adam(2e-3), optax.scale(0.05), ol.round_unbiased()),
        optax.chain(ol.sgd(1e-3, round_unbiased=False), optax.clip(1e-4), ol.round_unbiased()),
        optax.MultiSteps(ol.sgd(4e-4), 4),
        optax.apply_if_finite(ol.sgd(5e-5, 0.5), 3),
        optax.masked(ol.sgd(1e-4), True),
        optax.inject_hyperparams(ol.sgd, hyperparam_dtype=jnp.float32)(1e-4),
        ol.sgd(optax.linear_schedule(2e-4, 0, 1000)),
        ol.adam(1e-4, mu_dtype=BF16, nu_dtype=BF16),
    ],
)
def test_in_chains_and_wrappers(optimizer):
    assert moved(optimizer) == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_second_rounding_changes_nothing_and_runs_repeat(dtype):
    params = jnp.linspace(-3, 3, 100).astype(dtype) + 4
    once, twice = (
        trained(optax.chain(ol.adam(1e-4), *more), params) for more in ([], [ol.round_unbiased()])
    )
    np.testing.assert_array_equal(once, twice)


@given(
    dtype=st.sampled_from([BF16, F16]),
    size=st.floats(-7, 4),
    relative_step=st.floats(-4, 1),
    signs=st.tuples(*[st.sampled_from([-1, 1])] * 2),
)
def test_a_weight_lands_on_a_neighbour_and_on_average_at_its_goal(
    dtype, size, relative_step, signs
):
    weights = jnp.full(4096, signs[0] * 10**size / 2, dtype)
    steps = jnp.full(4096, signs[1] * 10 ** (size + relative_step) / 2, jnp.float32)
    rounding = ol.round_unbiased()
    updates, _ = rounding.update(steps, rounding.init(weights), weights)
    ends = np.asarray(optax.apply_updates(weights, updates), float)
    goal, info = float(weights[0]) + float(steps[0]), jnp.finfo(dtype)
    unit = 2 ** np.floor(np.log2(max(abs(goal), float(info.tiny)))) * float(info.eps)
    assert set(ends / unit) <= {np.floor(goal / unit), np.ceil(goal / unit)}
    assert ends.mean() == pytest.approx(goal, abs=2e-3 * unit)


def test_a_mixed_tree_with_float32_gradients():
    params = {"b": jnp.ones((64, 3), BF16), "h": jnp.ones((), F16), "f": jnp.ones(2), "none": None}
    found = trained(ol.sgd(1e-4), params, dtype=jnp.float32)
    chex.assert_trees_all_equal_dtypes(found, params)
    np.testing.assert_allclose([np.mean(np.float32(found[k])) for k in "bhf"], 0.9, atol=2e-3)
    np.testing.assert_array_equal(found["f"], trained(optax.sgd(1e-4), params["f"]))


@pytest.mark.parametrize("name", NAMES)
def test_wider_weights_keep_their_state_and_program(name):
    def program(optimizer):
        w = jnp.ones(3)
        return str(jax.make_jaxpr(optimizer.update)(w, optimizer.init(w), w)), optimizer.init(1.0)

    plain = getattr(ol, name)(0.1, round_unbiased=False)
    assert program(getattr(ol, name)(0.1)) == program(plain)
    assert program(optax.chain(plain, ol.round_unbiased()))[0] == program(plain)[0]


def test_train_state_and_nnx_optimizer():
    ones = {"w": jnp.ones((512, 1), BF16)}
    state = TrainState.create(apply_fn=None, params=ones, tx=ol.sgd(1e-3))
    model = nnx.Linear(512, 1, use_bias=False, param_dtype=BF16, rngs=nnx.Rngs(0))
    model.kernel[...] = ones["w"]
    optimizer = nnx.Optimizer(model, ol.sgd(1e-3), wrt=nnx.Param)
    for _ in range(5):
        state = state.apply_gradients(grads=ones)
        optimizer.update(model, nnx.grad(lambda m: m.kernel[...].sum())(model))
    for weights in (state.params["w"], model.kernel[...]):
        assert 1 - np.float32(weights).mean() == pytest.approx(5e-3, rel=0.02)


def test_derivatives_pass_through():
    def end(rate):
        return trained(ol.sgd(rate), jnp.ones((), BF16), steps=8).astype(jnp.float32)

    assert jax.grad(end)(1e-4) == -8


@pytest.mark.parametrize("bad", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_what_is_not_finite_stays_so(bad, dtype):
    rounding, weights = ol.round_unbiased(), jnp.ones(8, dtype)
    steps = np.full(8, bad, np.uint32).view(np.float32)
    assert not np.isfinite(rounding.update(steps, rounding.init(weights), weights)[0]).any()


def test_without_the_weights():
    w = jnp.ones(2, BF16)
    for optimizer in (ol.sgd(2.0**-12), ol.adam(2.0**-12)):
        with pytest.warns(UserWarning, match=r"update\(gradients, state, params\)"):
            assert optimizer.update(w, optimizer.init(w))[0][0] == -(2.0**-12)
        with warnings.catch_warnings(action="error"):
            optimizer.update(w, optimizer.init(jnp.ones(2)))
    with pytest.raises(ValueError, match="needs the weights"):
        ol.round_unbiased().update(w, ol.round_unbiased().init(w))
    with pytest.raises(TypeError, match="`init` after casting"):
        ol.round_unbiased().update(w, ol.round_unbiased().init(jnp.ones(2)), w)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_from_before_the_rounding_continues(name):
    w, optimizer = jnp.ones(2, BF16), getattr(ol, name)(0.1)
    old = getattr(ol, name)(0.1, round_unbiased=False).init(w)
    with warnings.catch_warnings(record=True, action="always") as warned:
        found = optimizer.update(w, old, w)
    chex.assert_trees_all_equal(found, optimizer.update(w, optimizer.init(w), w))
    assert ["round_unbiased().init" in str(x.message) for x in warned] == [True] * (
        "adam" not in name
    )
    upgraded = (*old, ol.round_unbiased().init(w))
    assert jax.tree.structure(optimizer.update(w, upgraded, w)[1]) == jax.tree.structure(upgraded)


def test_the_count_is_no_parameter():
    optimizer, w = ol.sgd(0.1, 0.9), jnp.ones(2, BF16)
    state = run_updates(optimizer, w, jnp.ones((3, 2), BF16))[1]
    cleared = optax.tree_map_params(optimizer, jnp.zeros_like, state)
    assert [x.tolist() for x in jax.tree.leaves(cleared)] == [[0, 0], 3]


def test_sharded_weights_get_the_same_bits():
    output_of(
        """
        import jax, jax.numpy as jnp, numpy as np, optax, optlab_jax as ol
        from jax.sharding import AxisType

        tx, whole = ol.sgd(1e-3, 0.9), [jnp.ones(s, jnp.bfloat16) for s in [(64, 4), (64,)]]
        def step(params):
            return optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])
        right = step(whole)
        for kind in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((4,), ["x"], (kind,))):
                params = jax.device_put(whole, jax.P("x"))
                assert "all-" not in jax.jit(step).lower(params).compile().as_text()
                found = jax.jit(step)(params)
            for new, expected in zip(found, right):
                assert len(new.addressable_shards[0].data) == 16
                np.testing.assert_array_equal(np.asarray(new), np.asarray(expected))
        """,
        devices=4,
    )
