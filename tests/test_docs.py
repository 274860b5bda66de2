"""The examples in docstrings, the README and docs/ run, and the API reference is current."""

import doctest
import importlib
import json
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optlab_jax as ol

ROOT = Path(__file__).parents[1]
MODULES = [
    importlib.import_module(m.name) for m in pkgutil.walk_packages(ol.__path__, "optlab_jax.")
]
DOCTESTS = [test for m in MODULES for test in doctest.DocTestFinder().find(m) if test.examples]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```python\n" in page.read_text("utf-8")]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs = {"ol": ol, "jax": jax, "jnp": jnp, "optax": optax}
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order. One fenced as `py` needs a cluster, and is left out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "page.py"
    script.write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)), "utf-8"
    )
    runpy.run_path(str(script))


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_example_learns(path):
    example = runpy.run_path(str(path))
    problem, (factory, axes) = example["problem"], example["optimizers"].popitem()[1]
    rate = np.median(axes["learning_rate"])
    result = ol.sweep(problem, factory(rate), seeds=1, steps=100, record_every=100, progress=False)
    assert ol.failure(result, problem.chance) == ""
    assert result.test_loss < 0.8 * result.test_loss_history.isel(step=0)


@pytest.fixture
def pretrained(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.syspath_prepend(ROOT / "docs/examples/pretrained")
    finetune = pytest.importorskip("finetune", exc_type=ImportError)
    try:
        return finetune, hub.snapshot_download(finetune.MODEL, allow_patterns=finetune.bert.FILES)
    except OSError as error:
        pytest.skip(f"{finetune.MODEL} cannot be had: {error}")


def test_the_pretrained_encoder_gives_what_its_makers_code_gives(pretrained):
    """The values are from transformers 5.27.1 on PyTorch 2.16."""
    finetune, folder = pretrained
    model, weights, tokenizer = finetune.bert.load(folder)
    inputs = finetune.bert.encode(tokenizer, ["Return the running event loop.", "Flush."], 16)
    found = jax.jit(model.apply)({"params": weights}, **inputs)[:, 0, :3]
    right = [[0.183248, 0.036005, -0.001424], [-0.040273, 0.217134, 0.297403]]
    np.testing.assert_allclose(found, right, atol=1e-4)


def test_the_pretrained_study_runs(pretrained, tmp_path, monkeypatch, capsys):
    """From a folder that holds only the model's first layer, on a few docstrings."""
    finetune, folder = pretrained
    for name in finetune.bert.FILES:
        shutil.copy(Path(folder, name), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name, value in {"PACKAGES": ["http", "logging"], "TRAIN": 8, "VALIDATION": 4}.items():
        monkeypatch.setattr(finetune, name, value)
    monkeypatch.setattr(finetune, "ADAMS", {"corrected": {"corrected": True, "warmup": 0.3}})
    finetune.main(str(tmp_path), seeds=1, steps=6)
    assert "0 of 1" in capsys.readouterr().out


def test_the_api_reference_is_current_and_names_everything():
    built = runpy.run_path(str(ROOT / "docs/build_api.py"))["reference"]()
    assert built == (ROOT / "docs/api.md").read_text("utf-8"), "run: python docs/build_api.py"
    assert [name for name in ol.__all__ if f"# ol.{name}\n" not in built] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
