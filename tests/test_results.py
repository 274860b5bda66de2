import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import sweep

import optlab_jax as ol
from optlab_jax.analysis.stats import Estimate


@pytest.fixture(scope="module")
def result():
    return sweep(
        ol.problems.quadratic, ol.sgd(0.1), {"kappa": [2.0, 3.0]}, seeds=2, steps=3, tol=0.1
    )


def test_claims_are_judged_by_their_whole_interval_and_nan_never_holds():
    assert ol.Claim.above("", 0, Estimate(1, 0.5, 2)).holds
    assert not ol.Claim.above("", 0, Estimate(1, -0.5, 2)).holds
    assert not ol.Claim.below("", 1.5, Estimate(1, 0.5, 2)).holds
    assert ol.Claim.near("", 1, 1.05, 0.1).holds and not ol.Claim.near("", 1, 1.2, 0.1).holds
    assert ol.Claim.near("", 1, Estimate(1.05, 0.92, 1.08), 0.1).holds
    for low, high in ((0.85, 1.05), (0.95, 1.15), (-np.inf, np.inf), (np.nan, 1.05)):
        assert not ol.Claim.near("", 1, Estimate(1, low, high), 0.1).holds
    assert not ol.Claim.near("", np.inf, 1, 0.1).holds
    for claim in (ol.Claim.near("", 1, np.nan, 9), ol.Claim.below("", 1, np.nan)):
        assert not claim.holds and claim.measured is None


def test_parts_come_back_from_a_file(result, tmp_path):
    logged = result.isel(kappa=[0]).rename(final_loss="train/loss")
    both = ol.results.combine(b=result, a=logged, inner=ol.results.combine(**{"x/y": result}))
    (path,) = ol.results.save(tmp_path, "both", both)
    for tree in (both, ol.results.load(path)):
        assert list(tree.children) == ["b", "a", "inner"] and tree.attrs["format_version"] == 2
        xr.testing.assert_identical(ol.results.part(tree, "b"), result)
        xr.testing.assert_identical(ol.results.part(tree, "a"), logged)
        xr.testing.assert_identical(ol.results.part(ol.results.part(tree, "inner"), "x/y"), result)
    xr.testing.assert_equal(xr.load_datatree(path)["b/steps"], result.steps)
    with pytest.raises(ValueError, match="b, a"):
        ol.results.part(both, "c")


def test_the_parts_of_a_file_of_format_1_load_whole_and_can_be_saved_again(tmp_path):
    """The file is the first release's `combine` of SGD(0.1) on two quadratics, and a part of it."""
    fixture = Path(__file__).parent / "fixtures" / "parts-1.nc"
    old = ol.results.load(fixture)
    xr.testing.assert_equal(old, xr.load_dataset(fixture))
    for loaded in (old, ol.results.load(*ol.results.save(tmp_path, "again", old))):
        wide, narrow = (ol.results.part(loaded, name) for name in ("wide", "narrow"))
        assert dict(wide.sizes) == {"kappa": 2, "seed": 2, "step": 4} and wide.attrs["tol"] == 0.1
        assert narrow.kappa.values.tolist() == [2.0]
        np.testing.assert_array_equal(wide.final_loss, old.wide__final_loss)
        with pytest.raises(ValueError, match="max_steps"):
            ol.stats.slope(wide.steps, "kappa")
        with pytest.raises(ValueError, match="wide, narrow"):
            ol.results.part(loaded, "other")


def test_an_interrupted_write_keeps_the_earlier_results(result, tmp_path):
    class Interrupting:
        def savefig(self, path, **_):
            path.write_bytes(b"half")
            raise KeyboardInterrupt

    ol.results.save(tmp_path, "r", result, ol.plots.panels()[0], [ol.Claim.below("x", 1, 0)])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        ol.results.save(tmp_path, "r", result.isel(seed=[0]), Interrupting(), [])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert list(json.loads(before[tmp_path / "r.json"])[0]) == [
        "claim",
        "predicted",
        "measured",
        "interval",
        "holds",
    ]


def test_a_newer_result_and_a_name_with_a_folder_are_refused(result, tmp_path):
    (path,) = ol.results.save(tmp_path, "r", result.assign_attrs(format_version=3))
    with pytest.raises(ValueError, match="newer release"):
        ol.results.load(path)
    with pytest.raises(ValueError, match="plain file name"):
        ol.results.save(tmp_path, "../r", result)


def test_failures_are_marked_in_a_sweep_and_in_a_file_that_lacks_the_marks(result, tmp_path):
    bare = result.copy(deep=True)
    bare.steps.attrs.clear()
    (path,) = ol.results.save(tmp_path, "bare", bare)
    combined = ol.results.part(ol.results.combine(a=bare), "a")
    for each in (result, ol.results.load(path), combined):
        with pytest.raises(ValueError, match="max_steps"):
            ol.stats.slope(each.steps, "kappa")
    bare.attrs.pop("tol")  # without a goal, to reach the last step is no failure
    assert ol.results.mark_failures(bare.assign(steps=result.steps)).steps.attrs == {}
    assert result.steps.attrs
