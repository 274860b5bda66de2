"""The manual builds as a site, names every public name, and its links work on a Git host too."""

import importlib.util
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import optlab_jax as ol

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built strictly, from a copy, since the builder writes beside its configuration."""
    if not importlib.util.find_spec("zensical"):
        pytest.skip("needs the docs extra")
    copy = tmp_path_factory.mktemp("manual")
    for folder in ("docs", "optlab_jax"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "zensical.toml", copy)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    env = os.environ | {"NO_COLOR": "1"}
    built = subprocess.run(command, cwd=copy, env=env, capture_output=True, encoding="utf-8")
    assert built.returncode == 0, re.sub(r"\x1b\[[\d;]*m", "", built.stdout + built.stderr)
    return copy / "site"


def public_names():
    """Those of `ol` and its modules, and whatever else the manual or an experiment uses."""
    for name in ol.__all__:
        yield name
        # `results` also serves the layers above it, so there only use makes a name public.
        if inspect.ismodule(module := getattr(ol, name)) and name != "results":
            own = (
                k for k, x in vars(module).items() if callable(x) and inspect.getmodule(x) is module
            )
            yield from (f"{name}.{k}" for k in getattr(module, "__all__", own) if k[0] != "_")
    for path in [*MANUAL, *ROOT.glob("docs/**/*.py"), *ROOT.glob("experiments/*.py")]:
        yield from re.findall(r"\bol\.(\w+(?:\.\w+)?)", path.read_text("utf-8"))


def test_the_reference_has_every_public_name_and_search_finds_it(site):
    page = (site / "api/index.html").read_text("utf-8")
    listed = re.findall(r'<h\d id="(?:optlab_jax\.|ol)([\w.]+)"', page)
    assert sorted(set(public_names()) - set(listed)) == []
    assert "<blockquote>" not in page  # what Markdown makes of a docstring's `>>>`
    assert "api/#optlab_jax.sweep" in (site / "search.json").read_text("utf-8")


def test_no_page_loads_anything_from_another_host(site):
    for page in [*site.rglob("*.html"), *site.rglob("*.css")]:
        text = re.sub(r"<a [^>]*>", "", page.read_text("utf-8"))
        assert not re.findall(r"""(?:src=|href=|url\(|@import )["']?(?:https?:)?//.{,60}""", text)


def test_every_page_is_in_the_navigation_and_on_the_first_page():
    nav = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"[\w-]+\.md", str(nav))) == pages
    linked = re.findall(r"\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text("utf-8"))
    assert {"index.md", *linked} == pages


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_lead_somewhere_on_a_git_host(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
