"""The files in which a store keeps runs. Each is written whole, under a new name, and only once."""

import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optlab_jax import files
from optlab_jax.engine.table import Piece
from optlab_jax.engine.trials import Trials

if TYPE_CHECKING:
    import pandas as pd

ENDED, CHECKPOINT, DAMAGED = ".npz", ".checkpoint", ".damaged"


class Found(NamedTuple):
    """The runs of a file that are among some trials."""

    piece: Piece
    limits: np.ndarray  # the `steps` of the call that made each


class Keys:
    """Between the rows of one group and what a file knows them by: the seed and the floats."""

    def __init__(self, trials: Trials, points: np.ndarray, shared: set[str]) -> None:
        self._trials, self._points = trials, points
        self._axes = [name for name in trials.axes if name not in shared]

    def of(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        points, seeds = np.divmod(rows, len(self._trials.seeds))
        floats = {name: self._trials.column(name, points) for name in self._axes}
        return floats | {"seed": self._trials.seeds[seeds]}

    def rows(self, keys: dict[str, np.ndarray]) -> np.ndarray:
        """-1 for a run that is not among the trials."""
        points = self._index.get_indexer(_index(keys, self._axes, len(keys["seed"])))
        seeds = self._seeds.get_indexer(keys["seed"])
        return np.where(
            (points < 0) | (seeds < 0), -1, self._points[points] * len(self._seeds) + seeds
        )

    @functools.cached_property
    def _index(self) -> "pd.Index":
        columns = {name: self._trials.column(name, self._points) for name in self._axes}
        return _index(columns, self._axes, len(self._points))

    @functools.cached_property
    def _seeds(self) -> "pd.Index":
        return _index({"seed": self._trials.seeds}, ["seed"], 0)


def _index(columns: dict[str, np.ndarray], names: list[str], length: int) -> "pd.Index":
    import pandas as pd

    if len(names) > 1:
        return pd.MultiIndex.from_arrays([columns[name] for name in names])
    return pd.Index(columns[names[0]] if names else np.zeros(length))


def write(path: Path, piece: Piece, keys: Keys, limits: np.ndarray) -> None:
    named = keys.of(piece.rows) | piece.columns
    arrays = {str(i): column for i, column in enumerate(named.values())}
    arrays |= {"names": np.array(list(named)), "limit": limits, "reached": piece.reached}
    arrays |= {} if piece.states is None else {"states": piece.states}
    try:
        with files.replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write to the store {path.parent}: {error.strerror}. What it holds is intact:"
            " mend that, and repeat the call to resume.",
        ) from error


def _read(path: Path, keys: Keys, with_states: bool) -> Found:
    # Reading an array checks its CRC. Format 1 has one array, whose header names every column.
    with np.load(path, max_header_size=2**31) as file:
        if "runs" in file:
            runs = file["runs"]
            named = {name: runs[name] for name in runs.dtype.names}
            limits = reached = np.zeros(len(runs), np.int32)
        else:
            named = {str(name): file[str(i)] for i, name in enumerate(file["names"])}
            limits, reached = file["limit"], file["reached"]
        rows = keys.rows(named)
        wanted = np.flatnonzero(rows >= 0)
        states = file["states"] if with_states and len(wanted) and "states" in file else None
    return Found(Piece(rows, named, reached, states).take(wanted), limits[wanted])


def read(path: Path, keys: Keys, with_states: bool, *, set_aside: bool) -> Found | None:
    """None for a file that has gone or is damaged, which is named in a warning."""
    try:
        return _read(path, keys, with_states)
    except FileNotFoundError:  # another process has made a later checkpoint
        return None
    except PermissionError, MemoryError:
        raise
    except Exception as error:  # damage can surface as nearly any error of zipfile or NumPy
        if path.suffix != DAMAGED:
            message = f"{path} is damaged ({error}). What it held counts as not yet done."
            warnings.warn(message, stacklevel=2)
        if set_aside:
            path.rename(path.with_suffix(DAMAGED))
        return None
