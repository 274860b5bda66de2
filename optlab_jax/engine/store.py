"""Finished runs on disk. docs/formats.md describes the folder.

Each piece is written whole under a new name and never changed, so writers need no lock for them
and readers never meet half of one. Only the manifest is rewritten, under a lock.
"""

import dataclasses
import hashlib
import json
import os
import time
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from optlab_jax import files, results
from optlab_jax.engine import grid as grids
from optlab_jax.engine.grid import Axis, Grid, Group
from optlab_jax.engine.identity import fingerprints
from optlab_jax.engine.layout import Batch
from optlab_jax.engine.request import Request, Rules
from optlab_jax.engine.table import Column, Table

FORMAT_VERSION = 1
_MANIFEST, _LOCK = "optlab-store.json", "optlab-store.lock"
_FIELDS = {"format_version", "attrs", "sweep", "columns", "coords", "groups"}
_FLUSH_SECONDS = 0.25, 30.0  # between these, a 200th of the time that the sweep has run


def _group_name(grid: Grid, group: Group) -> str:
    return json.dumps(grid.group_labels(group), sort_keys=True)


def _prefix(grid: Grid, group: Group) -> str:
    """How the names of a group's pieces begin. Users' labels never enter a file name."""
    return hashlib.sha256(_group_name(grid, group).encode()).hexdigest()[:16]


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a store: it has no {_MANIFEST}.")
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
    return manifest


def _describe(request: Request, table: Table, attrs: Mapping[str, Any]) -> dict[str, Any]:
    grid = request.grid
    manifest = {
        "format_version": FORMAT_VERSION,
        "attrs": attrs,
        "sweep": {
            **dataclasses.asdict(request.rules),
            "precision": attrs["precision"],
            **{f"jax_{name}": value for name, value in request.settings.items()},
            "fixed settings": {name: grids.label(value) for name, value in request.fixed.items()},
            "axes": {name: labels.dtype.kind for name, labels in grid.coords().items()},
        },
        "columns": table.columns,
        "coords": {name: labels.tolist() for name, labels in grid.coords().items()},
        "groups": {_group_name(grid, g): fingerprints(request, g) for g in grid.groups()},
    }
    return json.loads(json.dumps(manifest))


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for name, value in new["sweep"].items():
        if old["sweep"].get(name) != value:
            return f"it has {name} = {old['sweep'].get(name)}, and this call has {value}"
    common = [name for name in new["groups"] if name in old["groups"]]
    if not common:
        return (
            f"it can only be checked against a call that includes one of {', '.join(old['groups'])}"
        )
    for name in common:
        for part, digest in new["groups"][name].items():
            if old["groups"][name][part] != digest:
                changed = [k for k in results.versions() if old["attrs"].get(k) != new["attrs"][k]]
                hint = "".join(f"; it was made with {k} {old['attrs'].get(k)}" for k in changed)
                return f"its {part} differs{'' if name == '{}' else f' for {name}'}{hint}"
    return None


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    coords = {k: list(dict.fromkeys(v + new["coords"][k])) for k, v in old["coords"].items()}
    return {**old, "coords": coords, **{k: new[k] | old[k] for k in ("groups", "columns")}}


class Store:
    """A folder of finished runs, matched to a table."""

    def __init__(self, folder: Path, table: Table) -> None:
        self._folder, self._table = folder, table
        self._prefixes = [_prefix(table.grid, group) for group in table.grid.groups()]
        self._unsaved: dict[int, list[Batch]] = {}
        self._opened = self._flushed = time.monotonic()

    def load(self) -> list[Path]:
        """Fill the table from the pieces on disk. Name the damaged ones, and return them."""
        import pandas as pd

        grid, damaged = self._table.grid, []
        sizes, groups = grid.sizes(True), {prefix: i for i, prefix in enumerate(self._prefixes)}
        indexes = {name: pd.Index(grid.coords()[name]) for name in (*sizes, "seed")}
        for path in sorted(self._folder.glob("*-*.npz")):
            if (group := groups.get(path.name.partition("-")[0])) is None:
                continue
            try:
                with np.load(path) as piece:
                    runs = piece["runs"]  # reading it checks the archive's CRC
                found = [index.get_indexer(runs[name]) for name, index in indexes.items()]
                columns = {n: runs[n] for n in runs.dtype.names if n in self._table.columns}
            except PermissionError, MemoryError:
                raise
            except Exception as error:  # damage can surface as nearly any error of zipfile or NumPy
                message = f"{path} is damaged ({error}). Its runs count as not yet done."
                warnings.warn(message, stacklevel=4)
                damaged.append(path)
                continue
            wanted = np.min(found, axis=0) >= 0
            *positions, seeds = (position[wanted] for position in found)
            points = np.ravel_multi_index([0 * seeds, *positions], (1, *sizes.values()))
            self._table.add(Batch(group, points, seeds), {n: c[wanted] for n, c in columns.items()})
        return damaged

    def note(self, runs: Batch | None) -> None:
        """Take note of runs that have reached the table, and write them when it is time."""
        if runs is not None:
            self._unsaved.setdefault(runs.group, []).append(runs)
        now = time.monotonic()
        if now - self._flushed >= np.clip((now - self._opened) / 200, *_FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        grid = self._table.grid
        for group, batches in list(self._unsaved.items()):
            points, seeds = np.concatenate([(b.points, b.seeds) for b in batches], axis=1)
            columns = {name: data[group, points, seeds] for name, data in self._table.data.items()}
            columns |= grid.values_at(points) | {"seed": grid.seeds[seeds]}
            runs = np.empty(len(seeds), [(n, c.dtype, c.shape[1:]) for n, c in columns.items()])
            for name, column in columns.items():
                runs[name] = column
            path = self._folder / f"{self._prefixes[group]}-{uuid.uuid4().hex}.npz"
            try:
                with files.replacing(path) as partial, partial.open("wb") as file:
                    np.savez(file, runs=runs)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"Cannot write to the store {self._folder}: {error.strerror}. What it holds is"
                    " intact: mend that, and repeat the call to resume.",
                ) from error
            del self._unsaved[group]
        self._flushed = time.monotonic()


def attach(
    path: str | os.PathLike[str], request: Request, table: Table, attrs: Mapping[str, Any]
) -> Store:
    """Make or join the store at `path`, and load what it has of this sweep into `table`."""
    folder = files.writable_folder(path)
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(files.PARTIAL)}
    if _MANIFEST not in names and (others := sorted(names - {_LOCK})):
        raise ValueError(
            f"{folder} holds other files, such as {others[0]}, and is not a store."
            " Give `store` a new or empty folder."
        )
    manifest = _describe(request, table, attrs)
    with filelock.FileLock(folder / _LOCK):
        if (folder / _MANIFEST).exists():
            old = _read_manifest(folder)
            if difference := _difference(old, manifest):
                raise ValueError(
                    f"The store {folder} belongs to another sweep: {difference}."
                    " Use a new folder, or repeat the call that made this one."
                )
            manifest = _merged(old, manifest)
        with files.replacing(folder / _MANIFEST) as partial:
            partial.write_text(json.dumps(manifest, indent=1))
    store = Store(folder, table)
    for piece in store.load():
        piece.rename(piece.with_suffix(".damaged"))
    return store


def read(path: str | os.PathLike[str]) -> tuple[Table, dict[str, Any]]:
    """Everything in a store, and the attributes of the sweep that made it."""
    folder = Path(path).expanduser()
    manifest = _read_manifest(folder)
    coords = manifest["coords"]
    optimizers, seeds = coords.pop("optimizer", None), np.array(coords.pop("seed"))
    grid = Grid(optimizers, {name: Axis(v, np.array(v)) for name, v in coords.items()}, seeds)
    rules = Rules(**{f.name: manifest["sweep"].get(f.name) for f in dataclasses.fields(Rules)})
    table = Table(grid, rules, {name: Column(*c) for name, c in manifest["columns"].items()})
    Store(folder, table).load()
    return table, manifest["attrs"]
