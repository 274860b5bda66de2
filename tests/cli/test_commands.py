import io
import json
import sys

import numpy as np
import pytest
import xarray as xr
from helpers import output_of
from optlab_jax.experiments import NAMES, generalization, momentum_gain

from optlab_jax.cli import experiments, flags, main

MODEL = """
import optax, optlab_jax as ol
def bowl(kappa=10.0):
    return ol.problems.quadratic(kappa, 4)
ready = bowl()
mine = optax.sgd(0.1)
"""


@pytest.fixture
def optlab(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("x = 1\nnot_defined\n")

    def run(line, *more):
        return main([*line.split(), *more]), *capsys.readouterr()

    return run


def test_list_and_help_start_without_jax():
    code = """
        import sys
        from optlab_jax.cli import main
        main(["list"])
        for command in ("run", "sweep", "compare", "diagnose", "report"):
            try:
                main([command, "--help"])
            except SystemExit:
                pass
        assert not {"jax", "numpy"} & set(sys.modules)
    """
    out = output_of(code)
    assert all(name in out for name in NAMES) and out.count("Example:") == 5


def test_the_main_job(optlab, tmp_path):
    status, out, _ = optlab("run condition_number --seeds 40 --quick --out here")
    assert status == 0 and "heavy_ball: slope" in out
    result = xr.load_dataset(tmp_path / "here/condition_number.nc")
    assert dict(result.steps.sizes) == {"optimizer": 4, "kappa": 17, "seed": 40}
    assert result.final_loss.dtype == np.float64
    assert all(
        claim["holds"]
        for claim in json.loads((tmp_path / "here/condition_number.json").read_text())
    )
    assert (tmp_path / "here/condition_number.png").read_bytes().startswith(b"\x89PNG")


def test_one_failing_experiment_does_not_stop_the_others(optlab, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "_names", lambda: ("momentum_gain", "condition_number"))
    monkeypatch.setattr(momentum_gain, "run", lambda sizes: 1 / 0)
    status, out, _ = optlab("run all --quick")
    assert status == 1 and "Failed: momentum_gain" in out
    assert (tmp_path / "results/condition_number.nc").exists()


def test_sweep(optlab, tmp_path):
    status, out, _ = optlab(
        "sweep model.py:bowl --optimizers sgd optax.adam model.py:mine --steps 1e2 --tol 1e-2"
        " --axes learning_rate=log:1e-3:1e-1:3 kappa=2,5.5 nesterov=false --store kept"
    )
    result = xr.load_dataset(tmp_path / "results/bowl_sweep.nc")
    assert (
        status == 0
        and "learning_rate=0.1, kappa=2" in out
        and any((tmp_path / "kept").glob("*.npz"))
    )
    assert result.steps.shape == (3, 3, 2, 8)
    np.testing.assert_allclose(result.learning_rate, [1e-3, 1e-2, 1e-1])


def test_compare_diagnose_and_report(optlab, tmp_path):
    status, out, _ = optlab(
        "compare model.py:ready --steps 50 --optimizers sgd", "adam learning_rate=0.1,0.2"
    )
    assert status == 0 and "learning_rate of adam lies at the edge" in out
    assert optlab("report results")[0] == 0
    assert "Comparison: ready_compare" in (tmp_path / "results/report.html").read_text()
    assert "Advice: scale" in optlab("diagnose model.py:bowl --settings kappa=1e3")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run condition_numbr", "Did you mean 'condition_number'"),
        ("run condition_number --out model.py/x", "Cannot write to the folder"),
        ("run condition_number --seeds 0", "`seeds`"),
        ("sweep modl.py:bowl", "Did you mean 'model.py'"),
        ("sweep model.py:bowel", "The choices are: bowl, ready."),
        ("sweep model.py", "FILE.py:NAME"),
        ("sweep broken.py:x", "line 2: NameError"),
        ("sweep model.py:ready --optimizers adm", "Did you mean 'adam'"),
        ("sweep model.py:ready --optimizers optax.muon", "Did you mean 'optax."),
        ("sweep model.py:ready --axes b1=0.5 --axes b1=0.9", "each axis once"),
        ("sweep model.py:ready --axes learning_rate", "NAME=VALUE"),
        ("sweep model.py:ready --axes learning_rate=log:0:1:3", "above 0"),
        ("sweep model.py:ready --axes lr=0.1", "learning_rate"),
        ("sweep model.py:ready --axes learning_rate=0.1 --name ../x", "plain file name"),
        ("diagnose model.py:bowl --settings kapa=3", "Did you mean 'kappa'"),
        ("report nowhere", "holds no results"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(optlab, line, message):
    status, _, err = optlab(line)
    assert status == 1 and message in err and "Traceback" not in err


def test_earlier_results_are_kept(optlab, tmp_path):
    for rate in (0.01, 0.02, 0.03):
        out = optlab(f"sweep model.py:ready --steps 2 --axes learning_rate={rate},0.1")[1]
    assert "ready_sweep-2.nc" in out
    kept = {p.name: xr.load_dataset(p).learning_rate[0] for p in tmp_path.glob("results/**/*.*")}
    assert kept == {"ready_sweep-1.nc": 0.01, "ready_sweep-2.nc": 0.02, "ready_sweep.nc": 0.03}


def test_runs_outlive_a_broken_figure_and_an_earlier_figure_stays_whole(
    optlab, tmp_path, monkeypatch
):
    (folder := tmp_path / "results").mkdir()
    for suffix in ("nc", "png", "json"):
        (folder / f"momentum_gain.{suffix}").write_text(suffix)
    monkeypatch.setattr(momentum_gain, "figure", lambda result: int("broken"))
    status, _, err = optlab("run momentum_gain --quick")
    assert status == 1 and "The runs are saved" in err
    assert "gain__gain" in xr.load_dataset(folder / "momentum_gain.nc")
    assert [p.read_text() for p in sorted(folder.glob("earlier/*"))] == ["json", "nc", "png"]


def test_repeated_list_flags_add_up(optlab, tmp_path):
    optlab(
        "sweep --axes=learning_rate=0.1,0.2 model.py:bowl --optimizers sgd --steps 2"
        " --axes kappa=2,3 --optimizers optax.contrib.dadapt_adamw"
    )
    assert xr.load_dataset(tmp_path / "results/bowl_sweep.nc").steps.shape == (2, 2, 2, 8)
    words = ["--controls", "a", "--seeds", "3", "--controls", "b", "c"]
    assert " ".join(flags.gathered(words, generalization.Sizes)) == "--seeds 3 --controls a b c"


def test_two_entries_for_one_optimizer_are_both_compared(optlab, tmp_path):
    optlab("compare model.py:ready --steps 2 --seeds 2 --optimizers", "sgd momentum=0.5", "sgd")
    found = xr.load_dataset(tmp_path / "results/ready_compare.nc")
    assert found.optimizer.values.tolist() == ["sgd momentum=0.5", "sgd"]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp932"])
def test_any_output_encoding(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["list"]) == 0
    print("10⁴ − η 🙂", flush=True)
    text = out.buffer.getvalue().decode(encoding)
    assert "10^4" in text and ("κ" if encoding == "cp932" else "sqrt kappa") in text


def test_a_result_is_saved_before_it_is_printed(optlab, tmp_path, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    for command in ("sweep --axes learning_rate=0.1", "compare"):
        optlab(f"{command} --seeds 2 --steps 2 model.py:ready --optimizers sgd")
    assert len(list(tmp_path.glob("results/*.nc"))) == 2
