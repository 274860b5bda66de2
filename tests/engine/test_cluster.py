"""A real cluster of worker processes on this machine."""

import importlib
import os
import signal
import sys
import threading
import time

import distributed
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from helpers import output_of, sweep

import optlab_jax as ol
from optlab_jax.engine import pieces, store


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def long_sweep(**more):
    curvature = jnp.linspace(1, 2, 64) + 1e-12  # lost if a worker falls back to float32
    problem = ol.Problem(
        lambda key: jax.random.normal(key, (64,)),
        lambda w, key: jnp.sum(curvature * w * w),
        jnp.linalg.norm,
    )
    axes = {"rate": np.linspace(2e-4, 4e-4, 64)}
    return sweep(problem, lambda rate: ol.sgd(rate), axes, seeds=128, steps=10**5, tol=1e-2, **more)


def test_the_same_result_although_a_worker_is_killed(client, tmp_path, x64):
    victim, killed = next(iter(client.run(os.getpid).values())), []

    def kill_in_mid_sweep():
        deadline = time.monotonic() + 120
        while not any(tmp_path.glob("*.npz")) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(victim, signal.SIGKILL)
        killed.append(time.monotonic())

    killer = threading.Thread(target=kill_in_mid_sweep)
    killer.start()
    result, ended = long_sweep(client=client, store=tmp_path), time.monotonic()
    killer.join()
    assert killed[0] < ended and result.final_loss.dtype == np.float64
    xr.testing.assert_allclose(result, long_sweep(), rtol=1e-11, atol=0)


def test_workers_run_the_callers_code_with_the_callers_settings(client, tmp_path, monkeypatch):
    source = """
import jax, jax.numpy as jnp, optlab_jax as ol
def loss(w, key): return jnp.sum((w - {} + jax.random.gumbel(key, (2,))) ** 2)
def problem(size): return ol.Problem(lambda key: size * jax.random.normal(key, (2,)), loss)
"""
    (tmp_path / "users_model.py").write_text(source.format(1))
    client.run(
        lambda folder: sys.path.append(folder) or bool(__import__("users_model")), str(tmp_path)
    )
    (tmp_path / "users_model.py").write_text(source.format(700))
    monkeypatch.syspath_prepend(tmp_path)
    problem = importlib.import_module("users_model").problem
    with jax.threefry_partitionable(False), jax.numpy_dtype_promotion("strict"):
        there, here = (
            sweep(problem, ol.sgd(0.001), {"size": [1.0, 2.0]}, seeds=3, steps=5, client=c)
            for c in (client, None)
        )
    xr.testing.assert_allclose(there, here)
    assert here.final_loss.min() > 1e5


def test_programs_of_every_kind_travel(client):
    optimizer = optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.lbfgs())
    data = np.random.default_rng(0).standard_normal((300, 3))

    @jax.jit
    @jax.checkpoint
    def layer(x, w):
        return jax.nn.relu(jnp.sort(x @ w, axis=0)) + data

    def loss(w, key):
        x = jax.lax.scan(lambda x, _: (layer(x, w) / 2, None), jnp.asarray(data), length=2)[0]
        return jnp.mean(x**2) + jnp.linalg.solve(w @ w.T + jnp.eye(3), jnp.ones(3)).sum()

    problem = ol.Problem(lambda key: jax.random.normal(key, (3, 3)) / 3, loss)
    there, here = (sweep(problem, optimizer, seeds=2, steps=2, client=c) for c in (client, None))
    xr.testing.assert_allclose(there, here, rtol=1e-4)


def test_a_callback_runs_on_a_worker_and_its_error_keeps_its_message(client):
    here = os.getpid()

    def look_up(w):
        if os.getpid() != here:
            raise LookupError("no such table on this machine")
        return w

    metrics = {"m": lambda w: jax.pure_callback(look_up, jax.typeof(w), w)}
    problem = ol.Problem(lambda key: 1.0, lambda w, key: w * w, metrics=metrics)
    with pytest.raises(Exception, match="no such table"):
        sweep(problem, ol.sgd(0.1), seeds=2, steps=2, client=client)


def test_checkpoints_and_states_come_back_from_workers(client, tmp_path, monkeypatch):
    monkeypatch.setattr(store.Store, "checkpoint_seconds", 0)
    kinds, write = set(), pieces.write
    monkeypatch.setattr(pieces, "write", lambda *args: kinds.add(args[0].suffix) or write(*args))
    args, rules = (
        (ol.problems.quadratic(9.0, noise=1.0), ol.adam(0.1)),
        {"seeds": 3, "record_every": 4},
    )
    for steps in (10, 21):
        there = sweep(*args, steps=steps, client=client, store=tmp_path, keep_state=True, **rules)
    xr.testing.assert_allclose(there, sweep(*args, steps=21, **rules))
    assert kinds == {".npz", ".checkpoint"}


def test_an_adaptive_cluster_that_starts_with_no_worker():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=0, **options) as cluster,
        cluster.get_client() as own,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="200ms")
        problem = ol.Problem(lambda key: 1.0, lambda w, key: w * w)
        assert sweep(problem, ol.sgd(0.25), seeds=1, steps=1, client=own).final_loss == 0.25


def test_compare_on_a_flax_model(client):
    problem = ol.from_flax(ol.networks.MLP([3]), *ol.problems.wine(standardised=True), batch_size=8)
    options = {"seeds": 3, "steps": 20, "progress": False, "show": False}
    there, here = (
        ol.compare(problem, {"gd": ol.sgd(0.1)}, client=c, **options) for c in (client, None)
    )
    xr.testing.assert_allclose(there.test_loss, here.test_loss, rtol=1e-4)


def test_without_dask_the_error_says_how_to_install_it():
    code = """
        import sys, optlab_jax as ol
        sys.modules["distributed"] = None
        try:
            ol.sweep(ol.problems.quadratic(2.0), ol.sgd(0.1), seeds=1, steps=1, client=object())
        except ImportError as error:
            print(error)
    """
    assert "[dask]" in output_of(code)


def test_a_search_on_workers_finds_the_same(client):
    def search(**more):
        space = {"learning_rate": ol.Log(1e-3, 1.0)}
        return ol.tune(
            ol.problems.quadratic(9.0), ol.sgd, space, seeds=2, steps=20, progress=False, **more
        )

    xr.testing.assert_allclose(search(client=client), search())
