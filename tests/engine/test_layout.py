import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax.engine import layout, request
from optlab_jax.engine.survey import Cost, survey

CPU = layout.hardware([types.SimpleNamespace(platform="cpu")])


def cost(state_bytes=1000, seed_work=0.0, point_work=0.0):
    work = state_bytes, seed_work, point_work, 0, 0
    return Cost(100, 100, *work, state_bytes, 5 * state_bytes, 0)


@given(
    shape=st.tuples(st.integers(1, 60), st.integers(1, 300)),
    share=st.sampled_from([0.05, 0.7, 1.0]),
    price=st.builds(
        cost, st.integers(8, 10**9), st.sampled_from([0, 1e9]), st.sampled_from([0, 1e9])
    ),
    can_converge=st.booleans(),
)
def test_batches_hold_each_run_once_and_share_what_they_claim(shape, share, price, can_converge):
    todo = np.random.default_rng(0).random(shape) < share
    todo[0, 0] = True
    chosen, seen = layout.choose(todo, price, CPU, can_converge), np.zeros(shape, int)
    for batch in layout.batches(0, todo, chosen, can_converge):
        np.add.at(seen, (batch.points, batch.seeds), 1)
        if chosen.shared == "seeds":
            assert not np.ptp(batch.seeds.reshape(-1, shape[0]), axis=1).any()
        elif chosen.shared:
            assert len(set(getattr(batch, chosen.shared + "s"))) == 1
    np.testing.assert_array_equal(seen, todo)
    assert chosen.width == 1 or chosen.width * price.peak_bytes <= CPU.memory_bytes


def test_what_is_costly_is_shared():
    todo = np.ones((64, 64), bool)
    assert layout.choose(todo, cost(seed_work=1e5), CPU, True).shared == "seed"
    assert layout.choose(todo, cost(point_work=1e5), CPU, True).shared == "point"
    assert layout.choose(np.ones((2, 9999), bool), cost(8, 50), CPU, False).shared == "seeds"


def test_a_cheap_minibatch_is_not_shared_among_runs_that_end_far_apart():
    todo, price = np.ones((7, 4), bool), cost(10**4, seed_work=1000)
    machine = dataclasses.replace(CPU, workers=2)
    assert layout.choose(todo, price, machine, False).shared in ("seed", "seeds")
    assert layout.choose(todo, price, machine, True).shared in (None, "point")


def test_two_stages_share_a_layout_unless_that_costs_more_than_compiling():
    def common(price, steps):
        return layout.common([(64, 4), (1, 16)], price, CPU, request.Rules(steps))

    assert common(cost(), 1000).shared in (None, "point")
    assert common(cost(seed_work=1e6), 1) is not None
    assert common(cost(seed_work=1e6, point_work=1e7), 10**6) is None


def test_an_accelerator_gets_tiles_as_large_as_its_memory_allows():
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 4 * 10**10})
    todo, machine = np.ones((100, 100), bool), layout.hardware([gpu, gpu])
    assert layout.choose(todo, cost(1000), machine, True).tiles == 2
    assert layout.choose(todo, cost(10**8), machine, True).width * 5 * 10**8 <= 10**10


def test_a_loop_in_the_loss_costs_time_to_run_but_not_to_compile():
    def priced(length):
        def loss(w, key):
            return jax.lax.scan(lambda h, _: (h @ w, None), w, length=length)[0].sum()

        problem = ol.Problem(lambda key: jnp.eye(3), loss)
        asked = request.parse(problem, ol.sgd(0.1), None, 1, request.Rules(1))
        return survey(asked, asked.grid.groups()[0], {})

    short, long = priced(2), priced(200)
    assert long.code == short.code and long.operations > 50 * short.operations
