"""A store's manifest, which says what sweep it holds. docs/formats.md describes it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optlab_jax import results
from optlab_jax.engine import trials as trial_tables
from optlab_jax.engine.axes import Label, label
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.table import Column, Table, joined

FORMAT_VERSION = 2
NAME, LOCK = "optlab-store.json", "optlab-store.lock"
RESULT = "optlab-result"  # in a search's folder, beside the store of each round
_FIELDS = {"format_version", "attrs", "sweep", "columns", "coords", "groups"}

type Manifest = dict[str, Any]


def group_name(labels: Mapping[str, Label]) -> str:
    return json.dumps(labels, sort_keys=True)


def prefix(name: str) -> str:
    """How the names of a group's files begin. Users' labels never enter a file name."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        inner = sorted(found.parent.name for found in folder.glob(f"*/{NAME}"))
        hint = f" Its folders are stores, such as {inner[0]}." if inner else ""
        raise FileNotFoundError(f"{folder} is not a store: it has no {NAME}.{hint}")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        if not newer and (missing := _FIELDS - set(manifest)):
            raise KeyError(*missing)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Restore it, or use a new folder."
        ) from error
    if newer:
        raise ValueError(
            f"{folder} has store format {manifest['format_version']}, newer than this release's"
            f" {FORMAT_VERSION}. Upgrade optlab_jax to open it."
        )
    if manifest["format_version"] == 1:  # its columns are scalars, and say only if of a history
        manifest["columns"] = {
            name: Column(dtype, (), name if is_history else None)
            for name, (dtype, is_history) in manifest["columns"].items()
        }
    return manifest


def describe(table: Table, settings: Mapping[str, Any], keep_state: bool) -> Manifest:
    """All but the groups."""
    trials, steps = table.trials, table.trials.steps
    dims = {name: labels.tolist() for name, labels in trials.dims.items() if name != "point"}
    columns = {name: labels.tolist() for name, labels in trials.point_coords.items()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "attrs": table.attrs,
        "sweep": {
            "steps": "a function of the axes" if trials.steps_vary else int(steps[0]),
            **dataclasses.asdict(table.rules),
            "precision": table.attrs["precision"],
            **{f"jax_{name}": value for name, value in settings.items()},
            "fixed settings": {name: label(value) for name, value in trials.fixed.items()},
            "axes": {name: axis.labels.dtype.kind for name, axis in trials.axes.items()},
            "layout": "grid" if trials.is_grid else "table",
        },
        "keeps_state": keep_state,
        "columns": table.columns,
        "coords": dims,
        "points": [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
    }
    return json.loads(json.dumps(manifest))


def difference(old: Manifest, new: Manifest) -> str | None:
    """Why these are not of one sweep, if they are not."""
    for name, value in new["sweep"].items():
        if old["sweep"].get(name) != value and not (name == "steps" and old["keeps_state"]):
            return f"it has {name} = {old['sweep'].get(name)}, and this call has {value}"
    common = [name for name in new["groups"] if name in old["groups"]]
    if not common:
        known = ", ".join(list(old["groups"])[:8])
        why = "; a factory that names `steps` makes another run of each" * ('"steps"' in known)
        return f"it can only be checked against a call that includes one of {known}{why}"
    for name in common:
        for part, digest in new["groups"][name].items():
            if old["groups"][name].get(part) != digest:
                changed = [k for k in results.versions() if old["attrs"].get(k) != new["attrs"][k]]
                hint = "".join(f"; it was made with {k} {old['attrs'].get(k)}" for k in changed)
                return f"its {part} differs{'' if name == '{}' else f' for {name}'}{hint}"
    return None


def _distinct[T](items: Sequence[T]) -> list[T]:
    return list({json.dumps(item, sort_keys=True): item for item in items}.values())


def merged(old: Manifest, new: Manifest) -> Manifest:
    longest = max(old, new, key=lambda manifest: manifest["attrs"]["steps"])
    return old | {
        "attrs": longest["attrs"],
        "keeps_state": old["keeps_state"] or new["keeps_state"],
        "columns": joined(map(columns, (old, new))),
        "coords": {k: _distinct(v + new["coords"][k]) for k, v in old["coords"].items()},
        "points": _distinct(old["points"] + new["points"]),
        "groups": new["groups"] | old["groups"],
    }


def columns(manifest: Manifest) -> dict[str, Column]:
    return {k: Column(c[0], tuple(c[1]), c[2]) for k, c in manifest["columns"].items()}


def rules(manifest: Manifest) -> Rules:
    return Rules(**{f.name: manifest["sweep"].get(f.name) for f in dataclasses.fields(Rules)})


def empty_table(manifest: Manifest) -> Table:
    """For every run that has been asked of the store."""
    coords = dict(manifest["coords"])
    optimizers, seeds = coords.pop("optimizer", None), coords.pop("seed")
    axes = manifest.get("points") or coords
    trials = trial_tables.parse(optimizers, axes, seeds, manifest["attrs"]["steps"])
    return Table(trials, rules(manifest), columns(manifest), manifest["attrs"])
