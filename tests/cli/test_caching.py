"""The compilation cache of the command line: a second run, other problems, and the user's say."""

import json
import os
import shutil
import stat
import types

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import output_of

from optlab_jax.cli import caching

MODEL = """
import jax, numpy as np, optlab_jax as ol
data, called, constant = 1, 2, 3
def problem(dim=3):
    target = np.full(dim, data, np.float32)
    def told(w):
        return jax.pure_callback(lambda w: np.float32(called), jax.ShapeDtypeStruct((), "f"), w,
                                 vmap_method="sequential")
    return ol.Problem(lambda key: jax.random.normal(key, (dim,)),
                      lambda w, key: ((w - target) ** 2).sum() / 2 + constant,
                      metrics={"told": told, "mean": lambda w: w.mean()})
"""
COUNTING = """
    import collections, json, pathlib, sys, jax, platformdirs
    from optlab_jax.cli import main, saving
    saving.save = lambda *args, save=saving.save: save(*args[:3])  # figures would only take time
    platformdirs.user_cache_path = lambda *_, **options: pathlib.Path("cache").resolve()
    seen = collections.Counter()
    jax.monitoring.register_event_listener(lambda event, **_: seen.update([event.split("/")[-1]]))
    for line in sys.argv[1:]:
        seen.clear()
        assert main(line.split()) == 0
        print("counts", json.dumps([seen["compile_requests_use_cache"], seen["cache_hits"]]))
"""
SWEEP = "sweep model.py:problem --optimizers sgd --axes learning_rate=1.0 --steps 2 --seeds 1"
COMPARE = "compare model.py:problem --optimizers sgd --steps 20 --seeds 2 --budget 4"
EXPERIMENT = "run momentum_gain --quick"


@pytest.fixture(autouse=True)
def no_cache():
    """These tests say for themselves where the cache is."""


def misses(folder, *lines):
    """Run the commands in one new process. For each, how many programs it had to compile."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("JAX_") and "CACHE" in name]:
            patch.delenv(name)
        out = output_of(COUNTING, *lines, cwd=folder)
    counts = [json.loads(x.removeprefix("counts")) for x in out.splitlines() if x[:6] == "counts"]
    assert all(asked for asked, _ in counts)
    return [asked - hits for asked, hits in counts]


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "model.py").write_text(MODEL)
    assert min(misses(folder, SWEEP, COMPARE, EXPERIMENT)) > 0
    return folder


@pytest.fixture(scope="module")
def second(warm):
    """The misses of a second process. Other problems come first, so that the disk serves them."""
    lines = {}
    for name, numbers in (("data", "4, 5, 3"), ("constant", "4, 5, 13")):
        (warm / f"{name}.py").write_text(MODEL.replace("1, 2, 3", numbers))
        lines[name] = SWEEP.replace("model.py", f"{name}.py") + f" --name {name}"
    with (warm / "data.py").open("a") as file:  # compiled before the cache is on, and never kept
        file.write("jax.jit(abs)(1.0)")
    lines |= {line: line for line in (SWEEP, COMPARE, EXPERIMENT)}
    return dict(zip(lines, misses(warm, *lines.values()), strict=True))


def test_a_second_run_compiles_nothing_and_gives_the_same_bits(warm, second):
    assert second[SWEEP] == second[COMPARE] == second[EXPERIMENT] == 0
    for name in ("problem_compare", "momentum_gain"):
        then, now = (warm / f"results/{path}.nc" for path in (f"earlier/{name}-1", name))
        xr.testing.assert_equal(xr.load_datatree(then), xr.load_datatree(now))


def test_another_problem_gets_its_own_data_callback_and_constant(warm, second):
    assert second["data"] == 1 and second["constant"] > 0
    for name, loss in (("data", 3), ("constant", 13)):
        run = xr.load_dataset(warm / f"results/{name}.nc").squeeze()
        np.testing.assert_allclose([run["mean"], run.told, run.final_loss], [4, 5, loss], 1e-6)


def test_another_kind_of_cpu_has_other_keys(monkeypatch):
    """JAX has no public way to its keys. If these names go, look at how it makes them now."""
    from jax._src import cache_key, compiler

    device, lowered = jax.devices("cpu")[0], jax.jit(abs).lower(1.0)
    here = cache_key.xla_client.get_topology_for_devices([device])
    described = here.serialize()
    feature = described.find(b",+")
    if feature < 0:
        pytest.skip("XLA names no features of this CPU")
    elsewhere = type(here).deserialize(described[:feature] + b",-" + described[feature + 2 :])

    def key(topology):
        monkeypatch.setattr(cache_key.xla_client, "get_topology_for_devices", lambda _: topology)
        options = compiler.get_compile_options(1, 1)
        return cache_key.get(lowered.compiler_ir(), np.array([device]), options, device.client)

    assert key(here) == key(type(here).deserialize(described)) != key(elsewhere)


@pytest.fixture
def config(monkeypatch, tmp_path):
    """A stand-in for JAX's settings at their defaults, and a cache folder that is not there yet."""
    found = types.SimpleNamespace(
        jax_compilation_cache_dir=None,
        jax_enable_compilation_cache=True,
        jax_compilation_cache_max_size=-1,
        jax_persistent_cache_min_compile_time_secs=1.0,
    )
    for name in vars(found):
        monkeypatch.delenv(name.upper(), raising=False)
    found.update = lambda name, value: setattr(found, name, value)
    monkeypatch.setattr(caching, "jax", types.SimpleNamespace(config=found))
    monkeypatch.setattr(caching.platformdirs, "user_cache_path", lambda *_, **k: tmp_path / "c")
    return found


def test_the_cache_is_private_and_bounded_and_drops_what_was_cut_short(config, warm, tmp_path):
    folder = shutil.copytree(warm / "cache", tmp_path / "c")
    whole = set(folder.iterdir())
    (folder / "cut-cache").touch()
    folder.chmod(0o777)
    caching.turn_on()
    assert set(folder.iterdir()) == whole and stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert config.jax_compilation_cache_dir == str(folder)
    assert config.jax_compilation_cache_max_size == 64 * 2**20


@pytest.mark.parametrize(
    "own", [{"jax_compilation_cache_dir": "mine"}, {"jax_enable_compilation_cache": False}]
)
def test_a_cache_of_the_users_own_or_none_is_left_as_it_is(config, tmp_path, own):
    vars(config).update(own)
    before = dict(vars(config))
    caching.turn_on()
    assert vars(config) == before and not any(tmp_path.iterdir())


def test_the_users_limits_win(config, monkeypatch):
    config.jax_compilation_cache_max_size = 5
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "1")
    caching.turn_on()
    assert config.jax_compilation_cache_dir and config.jax_compilation_cache_max_size == 5
    assert config.jax_persistent_cache_min_compile_time_secs == 1


@pytest.mark.parametrize("why", ["a file", "another user's"])
def test_without_a_folder_of_its_own_there_is_no_cache(config, tmp_path, monkeypatch, why):
    if why == "a file":
        (tmp_path / "c").touch()
    else:
        monkeypatch.setattr(os, "getuid", lambda: -1)
    caching.turn_on()
    assert config.jax_compilation_cache_dir is None


def test_python_keeps_its_own_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE", raising=False)
    code = """
        import jax, optlab_jax as ol
        ol.sweep(ol.problems.quadratic(2.0), ol.sgd(0.1), seeds=1, steps=1)
        print(jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size)
    """
    assert output_of(code) == f"{tmp_path} -1\n" and any(tmp_path.glob("*-cache"))
