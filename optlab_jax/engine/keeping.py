"""Where the states of runs are kept: in a store, or in memory."""

import math
from typing import Protocol

import numpy as np

from optlab_jax.engine.table import Piece, concatenated


class Keeper(Protocol):
    reached: np.ndarray  # for each row, the step of its furthest state, or -1
    checkpoint_seconds: float

    def checkpoint(self, rows: np.ndarray) -> Piece | None:
        """The furthest states of rows of one group that have reached one step, if it has them."""

    def join(self) -> None:
        """Get ready to take pieces."""

    def note(self, piece: Piece | None) -> None:
        """Take a piece that has reached the table. It is called often, with or without one."""

    def flush(self) -> None:
        """Finish taking them."""


class Memory:
    checkpoint_seconds = math.inf

    def __init__(self, rows: int) -> None:
        self.reached = np.full(rows, -1, np.int32)
        self._states: dict[int, tuple[Piece, int]] = {}

    def checkpoint(self, rows: np.ndarray) -> Piece | None:
        if self.reached[rows[0]] < 0:
            return None
        found = (self._states[row] for row in rows)
        return concatenated([piece.take(np.array([i])) for piece, i in found])

    def join(self) -> None:
        pass

    def note(self, piece: Piece | None) -> None:
        if piece is not None and piece.states is not None:
            self.reached[piece.rows] = piece.reached
            self._states |= {int(row): (piece, i) for i, row in enumerate(piece.rows)}

    def flush(self) -> None:
        pass
