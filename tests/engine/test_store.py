import dataclasses
import errno
import json
import shutil
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import output_of, python, sweep

import optlab_jax as ol

pytestmark = pytest.mark.usefixtures("compiled_hastily")

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA = np.arange(3.0)


def problem(width=1, data=DATA, power=2):
    return ol.Problem(
        lambda key: jax.random.normal(key, (width, 3)),
        lambda w, key: jnp.sum((w - data) ** power),
        metrics={"größe": jnp.linalg.norm},
    )


def call(store, **changes):
    axes = {"learning_rate": [0.1, 0.2], "width": [1]}
    usual = {"problem": problem, "optimizer": ol.sgd, "axes": axes, "seeds": 3, "steps": 9}
    return sweep(**usual | {"record_every": 4, "store": store} | changes)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_new_runs_are_computed(tmp_path, computed):
    first = call(tmp_path)
    xr.testing.assert_identical(call(tmp_path), first)
    xr.testing.assert_identical(ol.open_store(tmp_path), first)
    assert computed.runs == 6
    more = {"axes": {"width": [2, 1], "learning_rate": [0.3, 0.2]}, "seeds": 5}
    grown = call(tmp_path, **more)
    assert computed.runs == 6 + 20 - 3
    xr.testing.assert_allclose(grown, call(None, **more))
    assert (ol.open_store(tmp_path).status == "pending").sum() == 30 - 23


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 10}, "steps = 9"),
        ({"tol": 0.1}, "tol = None"),
        ({"problem": lambda width: problem(width, power=4)}, "its problem differs"),
        (
            {
                "problem": lambda width: dataclasses.replace(
                    problem(width), metrics={"m": jnp.linalg.norm}
                )
            },
            "its problem differs",
        ),
        ({"problem": lambda width: problem(width, data=DATA + 1)}, "its data differs"),
        ({"optimizer": ol.adam}, "its optimizer differs"),
        (
            {"optimizer": lambda learning_rate: ol.sgd(1.000001 * learning_rate)},
            "its optimizer differs",
        ),
        ({"axes": {"learning_rate": [0.1], "width": [1], "momentum": 0.5}}, "fixed settings"),
        ({"axes": {"learning_rate": [0.1], "width": [5]}}, "includes one of"),
        ({"x64": True}, "precision = float32"),
    ],
)
def test_another_sweep_is_refused_and_changes_nothing(tmp_path, changes, message):
    call(tmp_path)
    before, changes = contents(tmp_path), dict(changes)
    with jax.enable_x64(changes.pop("x64", False)), pytest.raises(ValueError, match=message):
        call(tmp_path, **changes)
    assert contents(tmp_path) == before


def test_foreign_folders_and_newer_formats_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"other files, such as thesis\.tex"):
        call(tmp_path)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}
    (tmp_path / "optlab-store.json").write_text(json.dumps({"format_version": 3}))
    for use in (call, ol.open_store):
        with pytest.raises(ValueError, match="newer"):
            use(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:],
    ],
)
def test_a_damaged_piece_is_named_and_computed_again(tmp_path, damage):
    right = call(tmp_path)
    piece = max(tmp_path.glob("*.npz"), key=lambda path: path.stat().st_size)
    piece.write_bytes(damage(piece.read_bytes()))
    with pytest.warns(UserWarning, match=piece.name):
        xr.testing.assert_allclose(call(tmp_path), right)
    xr.testing.assert_allclose(ol.open_store(tmp_path), right)


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    first = call(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*resume"):
        patch.setattr(np, "savez", full)
        call(tmp_path, seeds=6)
    xr.testing.assert_equal(ol.open_store(tmp_path).sel(seed=[0, 1, 2]), first)
    xr.testing.assert_allclose(call(tmp_path, seeds=6), call(None, seeds=6))


LONG = """
    import sys, time, jax, numpy as np, optlab_jax as ol
    from optlab_jax.engine import execute, limits, plan
    jax.config.update("jax_enable_x64", True)
    # 96 batches on two workers take some seconds, however fast the machine.
    limits.cores, plan.choose = lambda: 2, lambda *_: plan.Layout(1, 1, 128, 1, alone=False)
    run = execute.Worker._run
    execute.Worker._run = lambda *args: time.sleep(0.04) or run(*args)
    axes = {"kappa": np.linspace(10, 20, 96), "dim": 200}
    ol.sweep(ol.problems.quadratic, lambda kappa: ol.sgd(1 / kappa), axes,
             seeds=128, steps=10**5, tol=1e-6, store=sys.argv[1], progress=False)
"""


def finished(store):
    return int((ol.open_store(store).status != "pending").sum()) if any(store.glob("*.npz")) else 0


def test_killed_at_random_moments_and_resumed_by_two_processes_at_once(tmp_path):
    store, rng = tmp_path / "broken", np.random.default_rng(0)
    for _ in range(3):
        before, process = finished(store), python(LONG, store)
        while finished(store) == before and process.poll() is None:  # reads it while it is written
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        process.communicate()
        assert finished(store) > before or before == 96 * 128
        assert before or finished(store) < 96 * 128
    both = [python(LONG, store) for _ in range(2)]
    assert [process.communicate() and process.returncode for process in both] == [0, 0]
    output_of(LONG, tmp_path / "unbroken")
    xr.testing.assert_allclose(
        ol.open_store(store), ol.open_store(tmp_path / "unbroken"), rtol=1e-12, atol=0
    )


def test_format_1_opens_whole(tmp_path):
    """The fixtures are gradient descent on ½·c·w² from w = 1, whose runs are known exactly."""
    stored = ol.open_store(shutil.copytree(FIXTURES / "store-1", tmp_path / "store"))
    for result in (stored, ol.results.load(FIXTURES / "result-1.nc")):
        assert result.w_history.dims == ("optimizer", "learning_rate", "c", "seed", "step")
        assert result.attrs["tol"] == 0.01 and result.attrs["format_version"] == 1
        run = result.sel(optimizer="gd", c=1, seed=7)
        assert run.status.values.tolist() == ["max_steps", "converged", "diverged"]
        assert run.steps.values.tolist() == [10, 7, 10]
        np.testing.assert_array_equal(run.w_history.sel(learning_rate=0.5), [1, 2.0**-5, np.nan])


def test_format_1_takes_no_more_runs(tmp_path):
    before = contents(folder := shutil.copytree(FIXTURES / "store-1", tmp_path / "store"))
    with pytest.raises(ValueError, match=r"format 1.*`open_store` reads it"):
        call(folder)
    assert contents(folder) == before


def test_format_1_with_many_metrics_opens_although_its_piece_was_set_aside():
    """Metric i of the fixture is i·w, after two steps that halve w."""
    stored = ol.open_store(FIXTURES / "store-1-wide")
    name = "transformer.layers.119.attention.output.norm"
    assert stored[f"{name}_history"].values.tolist() == [[119, 119 / 4]] * 2


def test_format_2_opens_whole():
    """As the others, from w = (1, 2), with its states kept."""
    stored = ol.open_store(FIXTURES / "store-2")
    assert stored.w_history.dims == ("point", "seed", "step", "w_dim_0")
    assert stored.learning_rate.values.tolist() == [0.5, 0.25]
    assert stored.w_history[0, 0].values.tolist() == [[1, 2], [0.25, 0.5]]


def test_many_metrics(tmp_path):
    metrics = {f"transformer/layers.{i}.attention.output.norm": jnp.sum for i in range(120)}
    result = call(tmp_path, problem=lambda width: dataclasses.replace(problem(), metrics=metrics))
    xr.testing.assert_identical(ol.open_store(tmp_path), result)
