"""A folder of finished runs, and of checkpoints of the others. docs/formats.md describes it."""

import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from optlab_jax import files
from optlab_jax.engine import manifest as manifests
from optlab_jax.engine import pieces
from optlab_jax.engine.axes import Label
from optlab_jax.engine.manifest import Manifest
from optlab_jax.engine.pieces import Found, Keys
from optlab_jax.engine.table import Piece, Table, concatenated
from optlab_jax.engine.trials import partition

_FLUSH_SECONDS = 0.25, 8.0  # between these, a 200th of the time that the sweep has run
_CHECKPOINTS_KEPT = 2  # so that one may be damaged


class Part(NamedTuple):
    """The points of a table that are of one group."""

    labels: dict[str, Label]
    points: np.ndarray
    fingerprint: Callable[[Mapping[str, float]], dict[str, str]]  # taken at some point


def _paths(folder: Path, name: str, *suffixes: str) -> Iterator[Path]:
    for suffix in suffixes:
        yield from sorted(folder.glob(f"{manifests.prefix(name)}-*{suffix}"))


class Store:
    """A folder matched to a table, which it fills with the runs that it has."""

    checkpoint_seconds = 20.0

    def __init__(
        self, path: str | os.PathLike[str], table: Table, parts: list[Part], manifest: Manifest
    ) -> None:
        self._folder, self._table, self._manifest = Path(path).expanduser(), table, manifest
        trials = table.trials
        self._parts = {manifests.group_name(part.labels): part for part in parts}
        self._keys = {k: Keys(trials, p.points, set(p.labels)) for k, p in self._parts.items()}
        self._name_of = np.empty(len(trials.steps), object)  # of each point's group
        for name, part in self._parts.items():
            self._name_of[part.points] = name
        self._limits = np.repeat(trials.steps, len(trials.seeds))
        self.reached = np.full(len(trials), -1, np.int32)  # by the furthest state of each row
        self._sources: list[tuple[Path, str]] = []
        self._source_of = np.zeros(len(trials), np.int32)
        self._checkpoints: dict[Path, tuple[np.ndarray, np.ndarray]] = {}  # rows, and later ones
        self._unsaved: dict[str, list[Piece]] = {}
        self._opened = self._flushed = time.monotonic()
        self._read = functools.lru_cache(2)(self._read_source)
        self._manifest["groups"] = {}
        if old := self._checked():
            table.attrs.setdefault("backend", old["attrs"]["backend"])
            self._load(old["keeps_state"])

    def _refuse(self, difference: str) -> ValueError:
        return ValueError(
            f"The store {self._folder} belongs to another sweep: {difference}."
            " Use a new folder, or repeat the call that made this one."
        )

    def _checked(self) -> Manifest | None:
        """The folder's manifest, if it has one, after refusing another sweep's."""
        folder, trials, groups = self._folder, self._table.trials, self._manifest["groups"]
        entries = folder.iterdir() if folder.is_dir() else ()
        names = {entry.name for entry in entries if not entry.name.startswith(files.PARTIAL)}
        if manifests.NAME not in names and (others := sorted(names - {manifests.LOCK})):
            raise ValueError(
                f"{folder} holds other files, such as {others[0]}, and is not a store."
                " Give `store` a new or empty folder."
            )
        old = manifests.read(folder) if manifests.NAME in names else None
        if old and old["format_version"] == 1:
            raise ValueError(
                f"{folder} has store format 1, to which no runs can be added. `open_store` reads"
                " it; for more runs, use a new folder."
            )
        for name, part in self._parts.items():
            first = trials.labels(part.points[0], trials.axes.keys() - part.labels.keys())
            at = (old["groups"] if old else {}).get(name, {}).get("at", first)
            if groups.get(name, {}).get("at") != at and at.keys() == first.keys():
                groups[name] = part.fingerprint(at) | {"at": at}
        if old and (difference := manifests.difference(old, self._manifest)):
            raise self._refuse(difference)
        return old

    def join(self) -> None:
        """Enter this call in the manifest, before it writes a run."""
        files.writable_folder(self._folder)
        self._manifest["attrs"] = self._table.attrs
        with filelock.FileLock(self._folder / manifests.LOCK):
            old = self._checked()
            manifest = manifests.merged(old, self._manifest) if old else self._manifest
            with files.replacing(self._folder / manifests.NAME) as partial:
                partial.write_text(json.dumps(manifest, indent=1))
        self._drop_checkpoints()

    def _load(self, any_length: bool) -> None:
        for name, keys in self._keys.items():
            ended, going = (
                _paths(self._folder, name, suffix) for suffix in (pieces.ENDED, pieces.CHECKPOINT)
            )
            for path in ended:
                if found := pieces.read(path, keys, any_length, set_aside=True):
                    self._take_ended(path, name, found, any_length)
            for path in going:
                if (found := pieces.read(path, keys, True, set_aside=True)) and len(found.limits):
                    self._note_states(path, name, found.piece)

    def _take_ended(self, path: Path, name: str, found: Found, any_length: bool) -> None:
        piece, limits = found
        wanted = self._limits[piece.rows]
        if not any_length and len(other := np.flatnonzero(limits != wanted)):
            i = other[0]
            raise self._refuse(f"a run has steps = {limits[i]}, and in this call {wanted[i]}")
        if piece.states is not None or not self._manifest["keeps_state"]:
            done = piece.take(limits == wanted)
            self._table.add(done.rows, done.columns)
        self._note_states(path, name, piece)

    def _note_states(self, path: Path, name: str, piece: Piece) -> None:
        if piece.states is None:
            return
        rows, reached = piece.rows, piece.reached
        better = (self.reached[rows] <= reached) & (reached <= self._limits[rows])
        self.reached[rows[better]] = reached[better]
        self._source_of[rows[better]] = len(self._sources)
        self._sources.append((path, name))
        if not piece.ended and (reached <= self._limits[rows]).all():
            self._checkpoints[path] = rows, reached

    def _read_source(self, source: int) -> Found | None:
        path, name = self._sources[source]
        return pieces.read(path, self._keys[name], True, set_aside=True)

    def checkpoint(self, rows: np.ndarray) -> Piece | None:
        """The furthest states of rows of one group that have reached one step, if it has them."""
        parts, reached = [], int(self.reached[rows[0]])
        records = self._table.rules.records(reached)
        histories = {name for name, column in self._table.columns.items() if column.history_of}
        for own in partition(rows, [self._source_of[rows]]):
            if reached < 0 or (found := self._read(int(self._source_of[own[0]]))) is None:
                return None
            piece = found.piece.take(np.flatnonzero(np.isin(found.piece.rows, own)))
            columns = {k: x[:, :records] for k, x in piece.columns.items() if k in histories}
            parts.append(piece._replace(columns=columns))
        whole = concatenated(parts)
        return whole.take(np.argsort(whole.rows))

    def note(self, piece: Piece | None) -> None:
        """Take a piece that has reached the table, and write when it is time."""
        if piece is not None:
            name = self._name_of[piece.rows[0] // len(self._table.trials.seeds)]
            if piece.states is None:
                self._unsaved.setdefault(name, []).append(piece)
            else:
                self._write(name, piece)
        now = time.monotonic()
        if now - self._flushed >= np.clip((now - self._opened) / 200, *_FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        for name in list(self._unsaved):
            self._write(name, concatenated(self._unsaved[name]))
            del self._unsaved[name]
        self._flushed = time.monotonic()
        self._drop_checkpoints()

    def _write(self, name: str, piece: Piece) -> None:
        suffix = pieces.ENDED if piece.ended else pieces.CHECKPOINT
        path = self._folder / f"{manifests.prefix(name)}-{uuid.uuid4().hex}{suffix}"
        kept = {k: x for k, x in piece.columns.items() if k in self._table.columns}
        pieces.write(path, piece._replace(columns=kept), self._keys[name], self._limits[piece.rows])
        self._note_states(path, name, piece)

    def _drop_checkpoints(self) -> None:
        """Delete those whose runs have all ended, or have enough later ones."""
        for path, (rows, reached) in list(self._checkpoints.items()):
            later = np.zeros(len(rows), int)
            for others, further in self._checkpoints.values():
                _, own, theirs = np.intersect1d(rows, others, return_indices=True)
                later[own] += further[theirs] > reached[own]
            if np.all(~self._table.pending_at(rows) | (later >= _CHECKPOINTS_KEPT)):
                path.unlink(missing_ok=True)
                del self._checkpoints[path]


def read(path: str | os.PathLike[str]) -> tuple[Table, np.ndarray]:
    """Each run of a store at the greatest `steps` with which it has ended, and those `steps`."""
    folder = Path(path).expanduser()
    manifest = manifests.read(folder)
    table = manifests.empty_table(manifest)
    trials, limits = table.trials, np.full(len(table.trials), -1)
    # The release that wrote format 1 took a piece with very many columns for a damaged one.
    suffixes = [pieces.ENDED, *[pieces.DAMAGED] * (manifest["format_version"] == 1)]
    for name in manifest["groups"]:
        labels = {k: v for k, v in json.loads(name).items() if k in trials.axes}
        points = np.arange(len(trials.steps))
        for axis, value in labels.items():
            points = points[trials.column(axis, points) == value]
        keys = Keys(trials, points, set(labels))
        for file in _paths(folder, name, *suffixes):
            if found := pieces.read(file, keys, False, set_aside=False):
                further = found.limits > limits[found.piece.rows]
                piece = found.piece.take(further)
                table.add(piece.rows, piece.columns)
                limits[piece.rows] = found.limits[further]
    return table, limits
