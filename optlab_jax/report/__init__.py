"""One HTML page from a folder of saved results. It needs no other file and runs nothing."""

import base64
import io
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import jinja2
import matplotlib.image
import xarray as xr
from matplotlib.figure import Figure

from optlab_jax import checking, files, plots, results
from optlab_jax.analysis import summary

type Section = dict[str, object]  # what page.html shows of one result

_PROSE = ("kind", "question", "answer", "rules", "position")


def _embedded(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _experiment(path: Path, result: xr.Dataset) -> Section:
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


def _drawn(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return _embedded(png.getvalue())


def _tuned(title: str, result: xr.Dataset, figure: Figure) -> Section:
    return {
        "title": title,
        "paragraphs": [" ".join(summary.notes(result))],
        "figure": _drawn(figure),
        "rows": summary.rows(result),
    }


def _check(result: xr.Dataset) -> Section:
    return {
        "title": f"Check: {result.attrs['optimizer']}",
        "paragraphs": [" ".join(checking.notes(result))],
        "figure": _drawn(checking.figure(result)),
        "rows": checking.rows(result),
        "sentences": True,
    }


def _sweep(name: str, result: xr.Dataset) -> Section:
    """Its user may have dropped what a figure or the table needs, or have kept only statistics."""
    section: Section = {"title": f"Sweep: {name}"}
    if "status" in result and {"steps", "final_loss"} <= set(result):
        runs = result if "seed" in result.dims else result.expand_dims("seed")
        section |= {"rows": summary.sweep_rows(runs), "figure": _drawn(plots.sweep(runs))}
    return section


def _section(path: Path, name: str, result: xr.Dataset) -> Section:
    match result.attrs.get("kind"):
        case "experiment":
            return _experiment(path, result)
        case "comparison":
            return _tuned(f"Comparison: {name}", result, plots.comparison(result))
        case "search":
            return _tuned(f"Search: {name}", result, plots.search(result))
        case "check":
            return _check(result)
    return _sweep(name, result)


def _sections(path: Path, name: str, result: results.Result) -> Iterator[Section]:
    """One for an experiment or a Dataset, and one for each part of any other tree."""
    if isinstance(result, xr.DataTree) and result.attrs.get("kind") != "experiment":
        for child in map(urllib.parse.unquote, result.children):
            yield from _sections(path, f"{name}, {child}", results.part(result, child))
        return
    data = result.to_dataset() if isinstance(result, xr.DataTree) else result
    settings = {key: value for key, value in data.attrs.items() if key not in _PROSE}
    yield {"file": path.name, "settings": settings, **_section(path, name, data)}


def _holds_claims(path: Path) -> bool:
    try:
        return bool(results.load_claims(path))
    except ValueError:  # a file of the user's own
        return False


def write(folder: str | os.PathLike[str]) -> Path:
    """Write `report.html` in `folder`, from every result there, and return its path."""
    folder = Path(folder).expanduser()
    # Claims stand for a result even if its .nc has gone, which is then an error.
    orphans = (path.with_suffix(".nc") for path in folder.glob("*.json") if _holds_claims(path))
    loaded = {path: results.load(path) for path in sorted({*folder.glob("*.nc"), *orphans})}
    ours = [(path, result) for path, result in loaded.items() if "format_version" in result.attrs]
    if not ours:
        raise ValueError(
            f"{folder} holds no results. Make some with: optlab run all --out {folder}"
        )
    sections: list[Section] = []
    for path, result in sorted(ours, key=lambda pair: pair[1].attrs.get("position", 1000)):
        try:
            sections += _sections(path, path.stem, result)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}. Make it again.") from error
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    target = files.writable_folder(folder) / "report.html"
    with files.replacing(target) as partial:
        partial.write_text(pages.get_template("page.html").render(sections=sections), "utf-8")
    return target
