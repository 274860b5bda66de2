"""Runs side by side on the last axis, and random numbers without JAX's loop, give the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from helpers import assert_same, by_hand, sweep, use_layout
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optlab_jax as ol
from optlab_jax.engine import execute, jaxprs, normals, packing, threefry

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="rewrites for a CPU")
normal = np.random.default_rng(0).standard_normal


def rewritten(function, args, *rules):
    jaxpr = jax.make_jaxpr(function)(*args)
    for rule in rules:
        before, jaxpr = jaxpr, jaxprs.rewritten(jaxpr, rule)
        assert jaxpr is not before
    return jax.jit(functools.partial(jaxprs.call, jaxpr))(*args)


def assert_same_in_a_loop(function, args, *rules):
    def looped(turns, *args):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        return lax.fori_loop(0, turns, lambda *_: function(*args), blank)

    found = rewritten(looped, (1, *args), packing.step_rule, *rules, packing.rule)
    for ours, right in zip(found, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-11, atol=1e-12, strict=True)


@settings(max_examples=12)
@given(counts=st.tuples(*[st.integers(0, 2)] * 4), data=st.data())
def test_any_product_and_sum(counts, data):
    letters = iter("abcdefgh")
    batch, summed, *frees = ([next(letters) for _ in range(n)] for n in counts)
    sizes = {
        x: data.draw(st.sampled_from([1, 2, 3, 11] if x in summed else [1, 2, 3]))
        for x in "abcdefgh"
    }
    orders = [data.draw(st.permutations(batch + summed + free)) for free in frees]
    numbers = [[[order.index(x) for x in kind] for order in orders] for kind in (summed, batch)]
    with jax.enable_x64(True):
        assert_same_in_a_loop(
            lambda a, b: (
                lax.dot_general(a, b, numbers),
                a.sum(numbers[0][0]),
                b.max(numbers[0][1]),
                (a > 2).any(numbers[0][0]),
            ),
            [normal([sizes[x] for x in order]) for order in orders],
        )


@pytest.mark.parametrize("size", [0, 1, 4, 5, 7, 16, 23, 70])
def test_reductions_of_any_length_keep_nan_and_infinity(size, x64):
    def reductions(x):
        extremes = x.max(1, initial=-9), x.min(1, initial=9)
        return x.sum(1), x @ x[0], *extremes, (x > 1).any(1), (x > -2).all(1)

    x = normal((4, size))
    x[1, -1:], x[2, :1], x[3, size // 2 :][:1] = np.nan, np.inf, -np.inf
    assert_same_in_a_loop(reductions, [x])


def test_every_operation_that_can_be_packed(x64):
    """XLA ends the process on one that it cannot put in a kernel, so the list is all tried."""
    binary = "add atan2 div eq ge gt le lt max min mul ne nextafter pow rem sub".split()  # noqa: SIM905
    of_bits = {f"bitwise_{name}" for name in ("and", "or", "xor")}
    of_bits |= {name for name in packing._ELEMENTWISE if name.startswith("shift")}
    apart = {"add_any", "clamp", "convert_element_type", "copy", "integer_pow", "select_n", "not"}
    unary = packing._ELEMENTWISE - {*binary, *of_bits, *apart, "and", "or", "xor"}

    def everything(x, y, seed):
        n, key = (9 * x).astype(jnp.uint32), jax.random.fold_in(jax.random.key(seed), 3)
        key = jax.random.wrap_key_data(jax.random.key_data(jax.random.split(key)[1]))
        return (
            [getattr(lax, name)(x) for name in sorted(unary)],
            [getattr(lax, name)(x, y) for name in binary],
            [getattr(lax, name)(n, n % 3) for name in sorted(of_bits)],
            [~n, x**3, lax.clamp(0.2, x, y), jnp.where(x > y, x, 1), jnp.copy(x), x.min(0)],
            [(x > 0.5).any(1), (x > 0.1).all(0), x.max(), x[:0].sum(0), x.T.ravel(), x[::-1, 1::2]],
            [jnp.pad(x, ((1, 2), (0, 3))), jnp.concatenate([x, y], 1), jnp.stack([x, y], 1)],
            [jnp.split(x, [2], 1), jnp.unstack(x), x[n[0] % 3], x[0], jnp.stack([x, y], -1)],
            [x[None, :, None].transpose(1, 3, 0, 2).squeeze(2), jnp.unstack(x, axis=1)],
            [x.view(jnp.uint64), x.view(jnp.uint32), x + jnp.arange(5), x @ y.T],
            jax.grad(lambda x: jnp.sum(x * jnp.sin(x)))(x),
            lax.scan(lambda c, row: (c * row + 1, c), y[0], x, reverse=True),
            jax.random.normal(key, (2, 3)),
        )

    def in_lanes(x, y, seeds, at):
        return jax.vmap(everything)(x, y, seeds), lax.dynamic_slice_in_dim(x, at, 2, 2)

    args = *np.random.default_rng(0).uniform(0.1, 0.9, (2, 32, 3, 5)), np.arange(32), 1
    used = jaxprs.primitives(jax.make_jaxpr(in_lanes)(*args))
    assert used ^ packing._IN_ONE_KERNEL == {
        "dot_general",
        "iota_2x32_shape",
    }  # the last: of a hash
    assert_same_in_a_loop(in_lanes, args, threefry.rule)


def test_a_loop_with_any_other_operation_is_left_alone():
    for other in (jnp.sort, lambda x: x.at[x.argmax()].add(1), lambda x: x * (x @ x)):
        loop = jax.make_jaxpr(lambda n, x, f=other: lax.fori_loop(0, n, lambda _, x: f(x), x))
        jaxpr = loop(1, jnp.ones(3, jnp.bfloat16))
        assert jaxprs.rewritten(jaxpr, packing.rule) is jaxpr


@pytest.mark.parametrize("partitionable", [True, False])
def test_random_numbers_are_jaxs_bit_for_bit(partitionable, x64):
    def draws(seed, steps):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), steps)
        return (
            jax.random.key_data(jax.random.split(keys[0], (2, 3))),
            jax.vmap(lambda key: jax.random.bits(key, (3, 5), jnp.uint32))(keys),
            [jax.random.bits(keys[1], (7,), dtype) for dtype in (jnp.uint8, jnp.uint64)],
            jax.random.bits(jax.random.PRNGKey(seed), ()),
            jax.random.bits(jax.random.key(seed, impl="rbg"), (2,)),
        )

    args = np.uint32(2**32 - 5), np.array([0, 7, 2**31 - 1])
    with jax.threefry_partitionable(partitionable):
        found, right = rewritten(draws, args, threefry.rule), jax.jit(draws)(*args)
    for ours, theirs in zip(found, jax.tree.leaves(right), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 4e-7), (np.float64, 1e-15)])
def test_the_inverse_error_function_is_jaxs_to_its_last_bits(dtype, rtol, x64):
    near = np.geomspace(1e-30, 1, 5000)
    x = np.concatenate([near, near - 1, np.linspace(-1, 1, 5001), [1.5, np.nan]], dtype=dtype)
    (found,) = rewritten(lax.erf_inv, [x], normals.rule)
    np.testing.assert_allclose(found, lax.erf_inv(x), rtol=rtol, strict=True)


@pytest.mark.parametrize("rules", [{"tol": 1e-2, "hold": 2}, {"tol": 1e-2, "test_every": 3}])
def test_runs_that_are_gathered_as_others_stop_end_as_in_a_plain_loop(rules, x64, monkeypatch):
    matrix, moved, load = np.eye(3) + 0.2 * normal((3, 3)), [], execute._Runs._load
    problem = ol.Problem(
        lambda key: jax.random.normal(key, (3,)),
        lambda w, key: jnp.sum((matrix @ w) ** 2) + 1e-4 * w @ jax.random.normal(key, (3,)),
        jnp.linalg.norm,
    )
    rates = np.array([0.002, 0.03, 0.1, 1e30, 0.05, 0.2])
    run = functools.partial(
        sweep, problem, optax.sgd, {"learning_rate": rates}, seeds=21, record_every=20, **rules
    )
    monkeypatch.setattr(execute._Runs, "_load", lambda *args: moved.append(load(*args)))
    monkeypatch.setattr(execute, "_SHORTEST_CALL", 0)
    use_layout(monkeypatch, 32, 1, tiles=4, slots=2, packed=True)
    found = run(steps=lambda learning_rate: 150 if learning_rate < 0.01 else 200)
    assert len(moved) > 1 and set(found.status.values.flat) == {
        "converged",
        "max_steps",
        "diverged",
    }
    for i, steps in ((0, 150), (1, 200), (5, 200)):
        assert_same(
            found[{"learning_rate": i, "seed": 17}],
            by_hand(problem, optax.sgd(rates[i]), 17, steps, **rules),
        )
    use_layout(monkeypatch, 1, 1, tiles=63, slots=2)
    right = run(steps=lambda learning_rate: 150 if learning_rate < 0.01 else 200)
    xr.testing.assert_allclose(found, right, rtol=1e-9)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_unusual_weights_branches_and_keys_in_the_state(dtype, monkeypatch):
    @jax.checkpoint
    def loss(w, key, step):
        squares = abs(w - 0.5).astype(jnp.float32) ** 2
        return lax.cond(step % 2, jnp.sum, lambda x: 2 * x[::-1, 1:].sum(), squares)

    problem = ol.Problem(
        lambda key: jax.random.uniform(key, (3, 5)).astype(dtype),
        lambda w, key, step: loss(w, key, step),
        metrics={"w": abs},
    )
    noise, found, packed = optax.add_noise(1e-4, 0.5, 0), [], []
    rule = packing.rule
    monkeypatch.setattr(packing, "rule", lambda e: packed.append(new := rule(e)) or new)
    for layout in ((32, 1, 1, 1, True), (1, 1)):
        use_layout(monkeypatch, *layout)
        found.append(sweep(problem, optax.chain(noise, ol.sgd(0.05, 0.5)), seeds=9, steps=6).w)
    assert any(packed)
    np.testing.assert_allclose(*found, atol=4 * float(jnp.finfo(dtype).eps))


def test_a_line_search_whose_turns_differ_from_run_to_run(x64, monkeypatch):
    problem = ol.Problem(lambda key: jax.random.normal(key, (2,)), lambda w, key: jnp.sum(w**4))
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9))
    use_layout(monkeypatch, 32, 1, packed=True)
    found = sweep(problem, optimizer, seeds=20, steps=4)
    assert_same(found.isel(seed=17), by_hand(problem, optimizer, 17, 4))
