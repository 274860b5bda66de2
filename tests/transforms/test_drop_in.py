"""Ours in Optax's place, in the programs that people really have."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from helpers import output_of, run_updates

import optlab_jax as ol

X, Y = ol.problems.wine(standardised=True).train


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), Y).mean()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linen_train_state(dtype):
    model = nn.Sequential(
        [nn.Dense(16, param_dtype=dtype), nn.relu, nn.Dense(3, param_dtype=dtype)]
    )
    x = X.astype(dtype)
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=ol.adamw(0.02)
    )

    def step(state, _):
        loss, grads = jax.value_and_grad(lambda p: loss_of(model.apply(p, x)))(state.params)
        return state.apply_gradients(grads=grads), loss

    losses = jax.lax.scan(step, state, length=60)[1]
    assert losses[-1] < 0.02 < 0.5 < losses[0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nnx_optimizer(dtype):
    model = nnx.Linear(13, 3, param_dtype=dtype, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ol.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: loss_of(m(X.astype(dtype))))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < 0.1 < 0.5 < losses[0] and model.kernel.dtype == dtype


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adamw"])
@pytest.mark.parametrize(("dtype", "tol"), [(jnp.float32, 2e-5), (jnp.bfloat16, 0.03)])
def test_a_run_saved_with_optax_continues(name, dtype, tol, tmp_path):
    # The rounding's own step count has its test in test_rounding.py.
    theirs, ours = getattr(optax, name)(0.1, 0.8), getattr(ol, name)(0.1, 0.8, round_unbiased=False)
    params, gradients = (
        {"w": jnp.ones(4, dtype)},
        {"w": jnp.arange(1, 25, dtype=dtype).reshape(6, 4)},
    )
    saved = run_updates(theirs, params, {"w": gradients["w"][:5]})[1]
    with ocp.StandardCheckpointer() as checkpoints:
        checkpoints.save(tmp_path / "run", saved)
        checkpoints.wait_until_finished()
        restored = checkpoints.restore(tmp_path / "run", ours.init(params))
    chex.assert_trees_all_equal_dtypes(restored, ours.init(params))
    right = run_updates(theirs, params, gradients)[0]["w"][-1].astype(float)
    for state in (restored, saved):  # a 16-bit state that was not converted is widened
        update, state = ours.update({"w": gradients["w"][5]}, state, params)
        np.testing.assert_allclose(update["w"].astype(float), right, rtol=tol)
        chex.assert_trees_all_equal_dtypes(state, ours.init(params))


def test_optaxs_16_bit_trace_state_is_answered_with_the_remedy():
    state = optax.trace(0.9, accumulator_dtype=jnp.bfloat16).init(jnp.ones(2))
    ours = ol.trace(0.9, accumulator_dtype=jnp.bfloat16)
    with pytest.raises(TypeError, match="TraceWithCountState"):
        ours.update(jnp.ones(2), state)
    assert ours.update(jnp.ones(2), ol.TraceWithCountState(state.trace, jnp.int32(0)))[1].count == 1


def test_derivatives_through_training_match_finite_differences(x64):
    def final_loss(settings):
        optimizer, w = ol.adam(*settings), jnp.array([1.0, -2.0, 0.0])
        state = optimizer.init(w)
        for _ in range(4):
            update, state = optimizer.update(w**3, state)
            w = w + update
        return jnp.sum(w**4)

    at = np.array([0.2, 0.8, 0.9])
    differences = [(final_loss(at + h) - final_loss(at - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.grad(final_loss)(at), differences, rtol=1e-6)


def test_sharded_parameters_with_donated_buffers():
    output_of(
        """
        import jax, jax.numpy as jnp, numpy as np, optax, optlab_jax as ol
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        mesh = Mesh(np.array(jax.devices()), ["x"])
        for tx in (ol.adamw(0.1, mu_dtype=jnp.bfloat16), ol.sgd(0.1, 0.9), ol.rmsprop(0.1)):
            whole = {"w": jnp.arange(1.0, 33.0).reshape(8, 4)}
            params = jax.device_put(whole, NamedSharding(mesh, P("x")))
            placed = optax.tree_map_params(
                tx, lambda _, p: p.sharding, jax.eval_shape(tx.init, params), params,
                transform_non_params=lambda _: NamedSharding(mesh, P()),
            )
            def step(params, state):
                updates, state = tx.update(params, state, params)
                return optax.apply_updates(params, updates), state
            right = step(whole, tx.init(whole))[0]
            for state in (tx.init(params), jax.jit(tx.init, out_shardings=placed)(params)):
                moments = [x for x in jax.tree.leaves(state) if x.ndim]
                assert all(x.addressable_shards[0].data.shape == (2, 4) for x in moments)
                new = jax.jit(step, donate_argnums=(0, 1))(jax.tree.map(jnp.copy, params), state)
                assert all(x.is_deleted() for x in moments)
                shards = [x.addressable_shards[0].data for x in jax.tree.leaves(new) if x.ndim]
                assert all(shard.shape == (2, 4) for shard in shards)
                np.testing.assert_allclose(new[0]["w"], right["w"], rtol=1e-6)
        """,
        devices=4,
    )


def test_a_training_job_pays_only_for_the_transforms():
    output_of(
        """
        import sys, optlab_jax as ol
        assert "jax" not in sys.modules
        import jax, optax
        before = dict(jax.config.values)
        ol.adam(1e-3), ol.sgd(0.1, 0.9), ol.rmsprop(0.1), ol.ema(0.9), ol.monitor(ol.adamw(0.1))
        assert not {"xarray", "scipy.stats", "flax", "matplotlib", "pandas"} & set(sys.modules)
        assert before == dict(jax.config.values)
        jax.config.update("jax_num_cpu_devices", 3)  # refused once a device has been touched
        """
    )
