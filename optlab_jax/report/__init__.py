"""One HTML page from a folder of saved results. It needs no other file and runs nothing."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.image
import xarray as xr

from optlab_jax import files, plots, results
from optlab_jax.analysis import summary

_PROSE = ("kind", "question", "answer", "rules", "position")


def _embedded(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _experiment(path: Path, result: xr.Dataset) -> dict[str, Any]:
    picture = path.with_suffix(".png")
    try:
        matplotlib.image.imread(picture)
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{picture} is missing or damaged ({error}). Make it again.") from error
    claims = results.load_claims(path.with_suffix(".json"))
    failing = sum(not claim.holds for claim in claims)
    return {
        "title": result.attrs["question"],
        "paragraphs": result.attrs["answer"].strip().split("\n\n"),
        "rules": result.attrs["rules"].strip("\n"),
        "figure": _embedded(picture.read_bytes()),
        "rows": [results.CLAIM_HEADINGS, *(claim.cells() for claim in claims)],
        "warning": failing and f"{failing} of the {len(claims)} claims below fail in these runs.",
    }


def _comparison(path: Path, result: xr.Dataset) -> dict[str, Any]:
    png = io.BytesIO()
    plots.comparison(result).savefig(png, format="png", dpi=150)
    return {
        "title": f"Comparison: {path.stem}",
        "paragraphs": [" ".join(summary.notes(result))],
        "figure": _embedded(png.getvalue()),
        "rows": summary.rows(result),
    }


def _sweep(path: Path, result: xr.Dataset) -> dict[str, Any]:
    rows = summary.sweep_rows(result) if "status" in result else []
    return {"title": f"Sweep: {path.stem}", "rows": rows}


def write(folder: str | os.PathLike[str]) -> Path:
    """Write `report.html` in `folder`, from every result there, and return its path."""
    folder = Path(folder).expanduser()
    # Claims beside a figure stand for a result even if its .nc has gone, which is then an error.
    claims = (path for path in folder.glob("*.json") if path.with_suffix(".png").exists())
    orphans = (path.with_suffix(".nc") for path in claims)
    loaded = {path: results.load(path) for path in sorted({*folder.glob("*.nc"), *orphans})}
    ours = [(path, result) for path, result in loaded.items() if "format_version" in result.attrs]
    if not ours:
        raise ValueError(
            f"{folder} holds no results. Make some with: optlab run all --out {folder}"
        )
    sections = []
    for path, result in sorted(ours, key=lambda pair: pair[1].attrs.get("position", 1000)):
        build = {"experiment": _experiment, "comparison": _comparison}.get(
            result.attrs.get("kind", ""), _sweep
        )
        try:
            section = build(path, result)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}. Make it again.") from error
        settings = {name: value for name, value in result.attrs.items() if name not in _PROSE}
        sections.append({"file": path.name, "settings": settings, **section})
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    target = files.writable_folder(folder) / "report.html"
    with files.replacing(target) as partial:
        partial.write_text(pages.get_template("page.html").render(sections=sections), "utf-8")
    return target
