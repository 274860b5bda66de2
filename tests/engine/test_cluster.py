"""A real cluster of worker processes on this machine."""

import os
import signal
import threading
import time

import distributed
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import output_of, sweep

import optlab_jax as ol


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
    return sweep(problem, lambda rate: ol.sgd(rate), axes, seeds=128, steps=10**5, tol=1e-6, **more)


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


def test_a_worker_opens_a_sweep_once(client, tmp_path):
    def loss(w, key):
        with (tmp_path / str(os.getpid())).open("a") as file:  # runs whenever it is traced
            file.write("x")
        return jnp.sum(w * w)

    problem = ol.Problem(lambda key: jnp.ones(50_000), loss)
    sweep(problem, ol.sgd(0.1), seeds=300, steps=5, client=client)
    traces = {path.name: len(path.read_text()) for path in tmp_path.iterdir()}
    here = traces.pop(str(os.getpid()))
    assert traces and all(count <= here for count in traces.values())


def test_an_error_on_a_worker_keeps_its_message(client):
    here = os.getpid()

    def loss(w, key):
        if os.getpid() != here:
            raise LookupError("no such table on this machine")
        return w * w

    with pytest.raises(LookupError, match="no such table"):
        sweep(ol.Problem(lambda key: 1.0, loss), ol.sgd(0.1), seeds=2, steps=2, client=client)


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
