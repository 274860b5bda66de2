"""What the engine gives back: the results, and the states that were kept."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optlab_jax.engine import hardware, optimizing, states
from optlab_jax.engine.groups import Member
from optlab_jax.engine.keeping import Keeper
from optlab_jax.engine.programs import stacked
from optlab_jax.engine.table import Table
from optlab_jax.trained import Trained

if TYPE_CHECKING:
    import xarray as xr


class Outcome(NamedTuple):
    table: Table
    members: list[Member]
    kept: Keeper

    def dataset(self) -> "xr.Dataset":
        return self.table.dataset()

    def trained(self) -> Trained:
        """The state of the only trial, in the user's own trees."""
        ((_, _, group),), piece = self.members, self.kept.checkpoint(np.arange(1))
        if piece is None or piece.states is None:
            raise OSError("The store has just lost this run's state. Repeat the call.")
        place = hardware.places(x for f in group.functions for x in f.constants)[0]
        shapes = stacked((group.weights, group.rest), place)
        weights, (state, opt_state) = states.from_bytes(piece.states, shapes)
        deployed = optimizing.deployed(weights, opt_state)
        return Trained(weights, opt_state, state, deployed, self.dataset())
