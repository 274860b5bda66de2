import re
import shutil

import pytest

import optlab_jax as ol
from optlab_jax.cli import main

HOSTILE = "<script>alert(1)</script> $\\oops$ {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, problem = tmp_path_factory.mktemp("results"), ol.problems.quadratic(5.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # so that the command leaves the user's alone
        assert main(["run", "momentum_gain", "--quick", "--out", str(folder)]) == 0
    optimizers = {HOSTILE: (ol.sgd, {"learning_rate": [0.1, 9.0]}), "_dead": ol.sgd(99.0)}
    ol.compare(problem, optimizers, seeds=3, steps=40).to_netcdf(folder / "a<b>.nc")
    plain = ol.sweep(problem, {HOSTILE: ol.sgd(0.1)}, seeds=2, steps=2)
    ol.results.save(folder, "plain", plain)
    parts = {"one/run": plain.isel(optimizer=0, seed=0), "means": plain[["steps"]].mean("seed")}
    ol.results.save(folder, "tree", ol.results.combine(**parts))
    space = {"learning_rate": ol.Log(1e-3, 10)}
    ol.results.save(folder, "found", ol.tune(problem, ol.sgd, space, seeds=3, steps=40))
    for own in ("config.json", "config.png"):
        (folder / own).write_text('{"not": "ours"}')
    return folder


def test_one_page_that_needs_nothing_else_and_keeps_text_as_text(saved):
    page = ol.report.write(saved).read_text("utf-8")
    assert "How does momentum work?" in page and "gain on a steady gradient" in page
    assert "jax_version" in page and "3 of 3 (3 diverged)" in page
    assert (
        "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page and "7 * 7" in page
    )
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page)
    )


def test_each_result_has_a_section_and_a_figure_if_it_has_runs(saved):
    sections = ol.report.write(saved).read_text("utf-8").split("<section")[2:]
    found = {re.search("<h2>(.*)</h2>", each)[1]: "<img" in each for each in sections}
    assert found == {
        "Comparison: a&lt;b&gt;": True,
        "Search: found": True,
        "Sweep: plain": True,
        "Sweep: tree, one/run": True,
        "Sweep: tree, means": False,
    }


def test_figures_show_any_name(saved):
    legend = ol.plots.comparison(ol.results.load(saved / "a<b>.nc")).axes[0].get_legend()
    assert len(legend.get_texts()) == 2


@pytest.mark.parametrize("suffix", ["nc", "png", "json"])
@pytest.mark.parametrize("missing", [True, False])
def test_a_missing_or_damaged_file_is_named(saved, tmp_path, suffix, missing):
    path = shutil.copytree(saved, tmp_path / "copy") / f"momentum_gain.{suffix}"
    path.unlink() if missing else path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=rf"momentum_gain\.{suffix} is missing or damaged"):
        ol.report.write(path.parent)
