"""What is rewritten or chosen for speed must leave the results as they were."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import optlab_jax as ol
from optlab_jax.engine import layout, rewrites
from optlab_jax.engine.sums import sums_of
from optlab_jax.engine.tracing import trace

normal = np.random.default_rng(0).standard_normal


def assert_same_when_rewritten(function, args, rule, mark, atol):
    traced = trace(function, *args, rewrite=lambda jaxpr: rewrites.rewritten(jaxpr, rule))
    assert mark in str(traced.jaxpr)
    found = jax.jit(traced.call)(traced.constants, *args)
    np.testing.assert_allclose(found, function(*args), atol=atol, strict=True)


@given(counts=st.tuples(st.integers(0, 2), *[st.integers(1, 2)] * 3), data=st.data())
def test_a_product_by_rows_is_the_same_product(counts, data):
    letters = iter("abcdefgh")
    batch, summed, *frees = ([next(letters) for _ in range(n)] for n in counts)
    sizes = {letter: data.draw(st.integers(1, 6)) for letter in "abcdefgh"}
    orders = [[*data.draw(st.permutations(batch + summed + x[1:])), x[0]] for x in frees]
    numbers = [[[order.index(x) for x in kind] for order in orders] for kind in (summed, batch)]
    args = [normal([sizes[x] for x in order], np.float32) for order in orders]
    product = functools.partial(lax.dot_general, dimension_numbers=numbers)
    assert_same_when_rewritten(product, args, rewrites.transposed_products, "_by_rows", 1e-5)


@given(dimensions=st.integers(1, 3), data=st.data())
def test_a_product_of_patches_is_the_convolution(dimensions, data):
    def each(values):
        return data.draw(st.tuples(*[values] * dimensions))

    orders = [tuple(data.draw(st.permutations(range(dimensions + 2)))) for _ in range(3)]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=each(st.integers(1, 3)),
        padding=each(st.tuples(st.integers(-1, 2), st.integers(-1, 2))),
        lhs_dilation=each(st.integers(1, 2)),
        rhs_dilation=each(st.integers(1, 2)),
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
    )
    shapes = (2, 3, *each(st.integers(7, 9))), (4, 3, *each(st.integers(1, 3)))
    args = [normal(s).transpose(np.argsort(o)) for s, o in zip(shapes, orders, strict=False)]
    with jax.enable_x64(True):
        assert_same_when_rewritten(convolve, args, rewrites.convolutions, "_by_patches", 1e-12)


@pytest.mark.parametrize(("groups", "unfolds"), [(1, True), (2, False)])
def test_a_network_with_nested_convolutions_trains_as_in_a_plain_loop(
    groups, unfolds, monkeypatch, x64
):
    images, targets = normal((3, 2, 6, 6)), normal((3, 2, 6, 6))

    @jax.checkpoint
    def layer(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)
        return lax.cond(y.sum() > 0, jnp.tanh, jax.nn.relu, y), None

    def loss(kernels, key=None):
        return jnp.mean(
            (jax.jit(lax.scan, static_argnums=0)(layer, images, kernels)[0] - targets) ** 2
        )

    def init(key):
        return jax.random.normal(key, (2, 2, 2 // groups, 3, 3)) / 4

    seen, batches = [], layout.batches
    monkeypatch.setattr(layout, "batches", lambda *args: seen.append(args[2]) or batches(*args))
    problem, optimizer = ol.Problem(init, loss), optax.adam(0.01)
    result = ol.sweep(problem, optimizer, seeds=5, steps=6, record_every=2, progress=False)
    assert (seen[0].unfolds, seen[0].steps_singly) == (unfolds, not unfolds)
    params = init(jax.random.fold_in(jax.random.key(4), 0))
    state, losses, gradient = optimizer.init(params), [], jax.jit(jax.value_and_grad(loss))
    for _ in range(7):
        value, grads = gradient(params)
        updates, state = optimizer.update(grads, state)
        params, losses = params + updates, [*losses, value]
    np.testing.assert_allclose(result.loss[4], losses[::2], rtol=1e-9)


def test_a_rewritten_loss_sees_changed_data():
    scale = [1.0]
    problem = ol.Problem(
        lambda key: jnp.ones(2),
        lambda w, key: scale[0] * jnp.convolve(jnp.ones(4), w, "valid").sum(),
        metrics={"first": lambda w: w[0]},
    )
    for scale[0] in (1.0, 2.0):
        result = ol.sweep(problem, ol.sgd(1.0), seeds=1, steps=1, progress=False)
        assert result["first"].item() == 1 - 3 * scale[0]


@pytest.mark.parametrize(
    ("shape", "axis", "by_library"),
    [((256, 32), 0, True), ((256, 3), 0, False), ((256, 16), 1, False), ((4, 999), 1, True)],
)
def test_columns_of_wide_arrays_and_long_rows_go_to_the_library(shape, axis, by_library):
    jaxpr = jax.make_jaxpr(lambda x: x.sum(axis))(np.ones(shape)).jaxpr
    assert sums_of(jaxpr) == (False, by_library)


@pytest.mark.parametrize("norm", [optax.tree.norm, lambda g: jnp.vdot(g, g) ** 0.5])
def test_a_long_sum_in_the_optimizer_keeps_its_digits(norm):
    size = 4_000_000
    problem = ol.Problem(
        lambda key: jnp.zeros(size),
        lambda w, key: jnp.sum(0.1 * w),
        metrics={"first": lambda w: w[0]},
    )
    optimizer = optax.stateless(lambda g, params: g / norm(g))
    result = ol.sweep(problem, optimizer, seeds=2, steps=1, progress=False)
    np.testing.assert_allclose(result["first"], size**-0.5, rtol=1e-3)
