"""What `train` returns."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import optax

from optlab_jax.problems.base import Params, Variables

if TYPE_CHECKING:
    import xarray as xr


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "opt_state", "state", "deployed"],
    meta_fields=[],
    drop_fields=["result"],
)
@dataclasses.dataclass(frozen=True)
class Trained:
    """A run where it stopped. As a pytree, which Orbax can save, it is all but `result`.

    Attributes:
        params: the weights that the optimizer updates. With `opt_state`, a loop can go on.
        opt_state: the optimizer's state.
        state: the problem's untrained state, such as BatchNorm statistics, or None.
        deployed: the weights that were measured. They are `params`, except for the average of a
            schedule-free optimizer and the slow weights of lookahead.
        result: the Dataset of a sweep of this one run.
    """

    params: Params
    opt_state: optax.OptState
    state: Params
    deployed: Params
    result: "xr.Dataset" = dataclasses.field(default=None, repr=False)  # type: ignore[assignment]

    @property
    def variables(self) -> Params:
        """The deployed weights with the untrained state, as the problem's functions take them."""
        return self.deployed if self.state is None else Variables(self.deployed, self.state)
