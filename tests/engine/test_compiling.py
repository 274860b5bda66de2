"""What is rewritten or chosen for speed must leave the results as they were."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from helpers import pretend_hardware, sweep, train, use_layout
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax
from jax.flatten_util import ravel_pytree

import optlab_jax as ol
from optlab_jax.engine import cpu, jaxprs

normal = np.random.default_rng(0).standard_normal


def assert_same_when_rewritten(function, args, rule, atol):
    before = jax.make_jaxpr(function)(*args)
    after = jaxprs.rewritten(before, rule)
    assert after is not before
    (found,) = jax.jit(functools.partial(jaxprs.call, after))(*args)
    np.testing.assert_allclose(found, function(*args), atol=atol, strict=True)


@given(counts=st.tuples(st.integers(0, 2), *[st.integers(1, 2)] * 3), data=st.data())
def test_a_product_by_rows_is_the_same_product(counts, data):
    letters = iter("abcdefgh")
    batch, summed, *frees = ([next(letters) for _ in range(n)] for n in counts)
    sizes = {letter: data.draw(st.integers(1, 6)) for letter in "abcdefgh"}
    orders = [[*data.draw(st.permutations(batch + summed + x[1:])), x[0]] for x in frees]
    numbers = [[[order.index(x) for x in kind] for order in orders] for kind in (summed, batch)]
    dtype, atol = data.draw(st.sampled_from([(np.float32, 1e-5), (np.float64, 1e-13)]))
    args = [normal([sizes[x] for x in order], dtype) for order in orders]
    product = functools.partial(lax.dot_general, dimension_numbers=numbers)
    with jax.enable_x64(dtype is np.float64):
        assert_same_when_rewritten(product, args, cpu._transposed_products, atol)


@given(dimensions=st.integers(1, 3), data=st.data())
def test_a_convolution_with_its_axes_arranged_is_the_same(dimensions, data):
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
    assume(orders[0] != (0, dimensions + 1, *range(1, dimensions + 1)))
    shapes = (2, 3, *each(st.integers(7, 9))), (4, 3, *each(st.integers(1, 3)))
    args = [normal(s).transpose(np.argsort(o)) for s, o in zip(shapes, orders, strict=False)]
    with jax.enable_x64(True):
        assert_same_when_rewritten(convolve, args, cpu.convolution_rule, 1e-12)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_network_with_nested_convolutions_trains_as_in_a_plain_loop(groups, x64):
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

    problem, optimizer = ol.Problem(init, loss), optax.adam(0.01)
    result = ol.sweep(problem, optimizer, seeds=5, steps=6, record_every=2, progress=False)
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


@given(shape=st.lists(st.integers(1, 4), max_size=2), terms=st.integers(33, 256))
def test_a_folded_sum_is_the_same_sum(shape, terms):
    x = normal((*shape, terms), np.float32)
    assert_same_when_rewritten(lambda x: jnp.sum(x, -1), [x], cpu._folded_sums, 2e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize(
    ("rows", "convolves", "width"),
    [(200, False, 4), (20_000, False, 4), (20_000, True, 1), (20_000, True, 4)],
)
def test_no_gradient_is_less_exact_than_under_plain_jit(dtype, rows, convolves, width, monkeypatch):
    use_layout(monkeypatch, 1, width)
    x = np.random.default_rng(rows).uniform(0.5, 1.5, (rows, 6)).astype(dtype)

    def loss(w, key, x=x):
        shift, scale, weights, kernel = (leaf.astype(x.dtype) for leaf in w)
        images = x.reshape(-1, 1, 10, 6)
        images = lax.conv(images, kernel, (1, 1), "SAME") if convolves else kernel
        parts = x + shift, scale + x[:, 0], x @ weights, images
        return sum((part.astype(w[0].dtype) ** 2).sum() for part in parts) / 256

    start = [jnp.full(shape, 0.125) for shape in (6, (), (6, 4), (2, 1, 3, 3))]
    problem = ol.Problem(lambda key: start, loss, metrics={"w": lambda w: ravel_pytree(w)[0]})
    plain = ravel_pytree(jax.jit(jax.grad(loss))(start, None, x))[0]
    becomes_gradient = optax.stateless(lambda g, w: optax.tree.sub(g, w))
    swept = sweep(problem, becomes_gradient, seeds=8, steps=1).w.values
    with jax.enable_x64(True):
        wide = optax.tree.cast(start, jnp.float64)
        exact = np.asarray(ravel_pytree(jax.jit(jax.grad(loss))(wide, None, x.astype(float)))[0])
    ours, theirs = (np.abs(np.asarray(found, float) / exact - 1).max() for found in (swept, plain))
    assert ours <= theirs + 2 * float(jnp.finfo(dtype).eps)


def test_xla_has_every_option_and_results_are_the_same_without_them(monkeypatch, compiled):
    problem = ol.from_flax(ol.networks.MLP([8, 3]), ol.problems.wine(standardised=True).train)
    found = {}
    for switch in "01":
        monkeypatch.setenv("OPTLAB_CPU_TUNING", switch)
        compiled.clear()
        found[switch] = sweep(problem, ol.sgd(0.03125), seeds=4, steps=9)
        assert {bool(options) for _, options in compiled} == {switch == "1"}
    xr.testing.assert_allclose(*found.values(), rtol=1e-4)


def test_other_steps_tolerances_and_data_compile_nothing(compiled):
    target, scale = np.zeros(2000, np.float32), [1.0]

    def final(**rules):
        @jax.jit
        def distance(w):
            return scale[0] * jnp.mean((w - target) ** 2)

        def loss(w, key):  # its data lies under a loop, a branch and a jit
            def add(total, _):
                return total + lax.cond(total < 1e9, distance, lambda w: 0.0, w), None

            return lax.scan(add, 0.0, length=1)[0]

        problem = ol.Problem(lambda key: jnp.zeros(2000), loss)
        return sweep(problem, ol.sgd(0.0), seeds=3, **rules).final_loss[0].item()

    assert final(steps=1, tol=0.1) == 0
    target[:] = 3
    compiled.clear()
    assert final(steps=50, tol=1e-3, hold=4) == pytest.approx(9) and not compiled
    scale[0] = 2.0
    assert final(steps=1, tol=0.1) == pytest.approx(18)


@pytest.mark.parametrize("reads_state", [False, True])
def test_optimizers_share_a_problems_programs_and_problems_do_not(reads_state, built):
    def problem(size, first):
        metrics = {"kept": lambda w, opt_state: sum(map(jnp.sum, jax.tree.leaves(opt_state)))}
        return ol.Problem(
            lambda key: jnp.full(size, first),
            lambda w, key: w @ w / 2,
            metrics=metrics if reads_state else None,
        )

    optimizers = {"plain": ol.sgd, "heavy": functools.partial(ol.sgd, momentum=0.5)}
    axes = {"size": [1, 3], "first": [1.0, 2.0], "learning_rate": [0.1, 0.5], "nesterov": [False]}
    result = sweep(problem, optimizers, axes, seeds=1, steps=1).squeeze()
    right = result["size"] * (result["first"] * (1 - result.learning_rate)) ** 2 / 2
    assert abs(result.final_loss - right).max() < 1e-6
    assert (built.count("start"), built.count("measure")) == (2, 4 if reads_state else 2)
    if reads_state:
        kept = (result.optimizer == "heavy") * result["size"] * result["first"]
        assert (result.kept == kept).all()


@pytest.mark.parametrize(("tol", "precise"), [(1e-4, True), (None, False)])
def test_an_accelerator_gets_whole_products_for_a_tight_tolerance_and_donated_states(
    tol, precise, monkeypatch, compiled
):
    pretend_hardware(monkeypatch, platform="gpu")
    matrix = np.diag(np.float32([1, 2, 3, 4, 5, 6, 7]))
    problem = ol.Problem(lambda key: jnp.ones(7), lambda w, key: w @ matrix @ w)
    train(problem, ol.sgd(0.1), steps=3, tol=tol)
    texts = [lowered.as_text() for lowered, _ in compiled]
    (advance,) = (text for text in texts if "tf.aliasing_output" in text)
    assert ("HIGHEST" in advance) == precise


def test_float64_on_a_tpu_is_refused(monkeypatch, x64):
    pretend_hardware(monkeypatch, platform="tpu")
    with pytest.raises(ValueError, match="TPU has no true float64"):
        train(ol.problems.quadratic(2.0), ol.sgd(0.1), steps=1)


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
