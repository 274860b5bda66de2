"""Tiles, batches, and the limits of the machine."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import output_of, pretend_hardware, sweep, use_layout
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax.engine import execute, limits, plan
from optlab_jax.engine.cost import Cost
from optlab_jax.engine.hardware import Hardware

pytestmark = pytest.mark.usefixtures("compiled_hastily")

CPU = Hardware("cpu", 2, 2**28)


def cost(state_bytes=1000, seed_work=0.0, point_work=0.0):
    return Cost(
        9,
        False,
        False,
        True,
        state_bytes,
        seed_work,
        point_work,
        0,
        state_bytes,
        5 * state_bytes,
        True,
    )


@given(
    shape=st.tuples(st.integers(1, 60), st.integers(1, 300)),
    share=st.sampled_from([0.05, 0.7, 1.0]),
    price=st.builds(
        cost, st.integers(8, 10**9), st.sampled_from([0, 1e9]), st.sampled_from([0, 1e9])
    ),
    uneven=st.booleans(),
)
def test_batches_hold_each_run_once_in_tiles_of_points_by_seeds(shape, share, price, uneven):
    todo = np.random.default_rng(0).random(shape) < share
    todo[0, 0] = True
    rows, seen = np.flatnonzero(todo), np.zeros(todo.size, int)
    layout = plan.choose([shape], price, CPU, uneven, 0, plan.extent(rows, shape[1]))
    for lanes in plan.batches(rows, shape[1], layout):
        seen[np.unique(lanes)] += 1
        points, seeds = np.divmod(
            lanes.reshape(layout.tiles, layout.points, layout.seeds), shape[1]
        )
        assert not np.ptp(points, axis=2).any() and not np.ptp(seeds, axis=1).any()
    np.testing.assert_array_equal(seen, todo.ravel())
    assert layout.width == 1 or layout.width * price.peak_bytes <= CPU.memory


@given(shape=st.tuples(st.integers(20, 60), st.integers(20, 300)), uneven=st.booleans())
def test_many_small_runs_are_packed_and_each_is_in_one_batch(shape, uneven):
    rows = np.flatnonzero(np.random.default_rng(0).random(shape) < 0.9)
    layout = plan.choose([shape], cost(50)._replace(packed_work=50), CPU, uneven, 0)
    batches = list(plan.batches(rows, shape[1], layout))
    assert layout.packed and {len(x) for x in batches} == {layout.tiles * layout.width}
    np.testing.assert_array_equal(np.sort(np.concatenate([np.unique(x) for x in batches])), rows)


def test_what_is_costly_is_shared():
    by_seed = plan.choose([(64, 64)], cost(seed_work=1e6), CPU, True, 0)
    by_point = plan.choose([(64, 64)], cost(point_work=1e6), CPU, True, 0)
    assert by_seed.points == by_point.seeds == 64 and max(by_seed.seeds, by_point.points) < 8


@pytest.fixture
def tile_for(monkeypatch):
    """The points and seeds of the tile that two cores get, for a loss of 50 weights."""

    def tile(loss):
        problem = ol.Problem(lambda key: jnp.ones(50), loss)
        sweep(problem, ol.sgd, {"learning_rate": [0.1, 0.2, 0.3]}, seeds=40, steps=1)
        return chosen[-1].points, chosen[-1].seeds

    chosen, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    pretend_hardware(monkeypatch, workers=2)
    return tile


def test_runs_that_look_up_their_weights_share_a_tile_only_with_their_seed(tile_for):
    assert tile_for(lambda w, key: w[jax.random.randint(key, (300,), 0, 50)].var()) == (3, 1)
    assert tile_for(lambda w, key: w[np.arange(300) ** 2 % 50].var())[1] > 1


def test_a_convolution_is_vmapped_only_where_its_input_is_shared(tile_for):
    def loss(layers, w, key):
        x = jax.random.normal(key, (200,))
        for _ in range(layers):
            x = jnp.convolve(x, w[:3])
        return x.var()

    assert tile_for(functools.partial(loss, 1)) == (3, 1)
    assert tile_for(functools.partial(loss, 2)) == (1, 1)


def test_an_accelerator_gets_tiles_as_large_as_its_memory_allows():
    gpus = Hardware("gpu", 2, 10**10)
    assert plan.choose([(100, 100)], cost(1000), gpus, True, 0).width == 5000
    assert plan.choose([(100, 100)], cost(10**8), gpus, True, 0).width == 20


def run(**more):
    problem, axes = ol.problems.quadratic(9.0, noise=0.1), {"learning_rate": [0.01, 0.02, 0.05]}
    return sweep(problem, ol.adam, axes, seeds=4, steps=30, record_every=10, **more)


def test_a_batch_that_runs_out_of_memory_goes_on_in_smaller_tiles(monkeypatch):
    right, widths, advance = run(), [], execute._Runs.advance
    use_layout(monkeypatch, 3, 4)

    def failing(self, pace):
        widths.append(self._job.layout.width)
        if widths[-1] > fits and self.t > 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        advance(self, pace)

    monkeypatch.setattr(execute._Runs, "advance", failing)
    fits = 6
    xr.testing.assert_allclose(run(), right, rtol=1e-4)
    assert set(widths) == {12, 6}
    use_layout(monkeypatch, 1, 1)
    fits = 0
    with pytest.raises(MemoryError, match="One run does not fit"):
        run()


def test_what_a_loop_keeps_for_the_gradient_counts_as_memory(monkeypatch):
    def loss(w, key):
        return jax.lax.scan(lambda h, _: (jnp.sin(h * w), None), w, length=2000)[0].sum()

    widths, advance = set(), execute._Runs.advance
    monkeypatch.setattr(
        execute._Runs,
        "advance",
        lambda r, pace: advance(r, pace) or widths.add(r._job.layout.width),
    )
    use_layout(monkeypatch, 1, 4)
    pretend_hardware(monkeypatch, memory=2 * 10**6)  # a run keeps 2,000 × 100 floats, twice or so
    sweep(
        ol.Problem(lambda key: jax.random.normal(key, (100,)), loss), ol.sgd(0.1), seeds=4, steps=1
    )
    assert max(widths) < 4


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 1", "a/b/memory.max": "1"}),
        ("0::/elsewhere", {"cpu.max": "100000 100000", "memory.max": "1"}),
        (
            "4:memory:/a\n1:cpu,cpuacct:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "9",
                "cpu,cpuacct/cpu.cfs_period_us": "10",
                "memory/a/memory.limit_in_bytes": "1",
            },
        ),
    ],
)
def test_a_containers_limits_hold(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits.os, "process_cpu_count", lambda: 64)
    assert limits.cores() == 1
    with pytest.raises(ValueError, match=r"0\.0 GB of memory is free"):
        run()


def test_inside_a_mesh_and_on_sharded_data():
    output_of(
        """
        import jax, jax.numpy as jnp, numpy as np, optlab_jax as ol, xarray as xr
        x = np.random.default_rng(0).standard_normal((400, 4), np.float32)
        def run(x, place=lambda w: w):
            init = lambda key: place(jax.random.normal(key, (4,)))
            problem = ol.Problem(init, lambda w, key: jnp.mean(jnp.sum(x * w, 1) ** 2))
            rules = {"steps": 9, "record_every": 3, "progress": False}
            result = ol.sweep(problem, ol.adam, {"learning_rate": [0.1, 30.0]}, seeds=3, **rules)
            return result, ol.train(problem, ol.adam(0.1), **rules).params
        def check(found):
            xr.testing.assert_allclose(found[0], right[0], rtol=1e-3)
            np.testing.assert_allclose(found[1], right[1], rtol=1e-3)
            return found[1]
        right, mesh = run(x), jax.make_mesh((2,), ("rows",))
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
        check(run(sharded))
        with jax.set_mesh(mesh):
            check(run(x))
            weights = check(run(x, lambda w: jax.sharding.reshard(w, jax.P("rows"))))
        assert weights.addressable_shards[0].data.shape == (2,)
        """,
        devices=2,
    )
