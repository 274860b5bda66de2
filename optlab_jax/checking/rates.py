"""Which setting is the learning rate? The one that the first step is in proportion to."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

from optlab_jax.engine.api import sweep
from optlab_jax.problems.base import Problem

type OptimizerFactory = Callable[..., optax.GradientTransformation]

STEPS = 32  # a warmup or an accumulation of gradients delays the first move
PULL = 1e-3  # too weak to be clipped, or the threshold would pass for a rate

_START = np.random.default_rng(0).standard_normal((4, 4))


def _problem(probe_pull: jax.Array) -> Problem:
    return Problem(
        lambda key: jnp.asarray(_START),
        lambda w, key: 0.5 * probe_pull * jnp.sum((w - _START - scipy.linalg.hadamard(4)) ** 2),
        error=lambda w: jnp.ones(()),
        metrics={"moved": lambda w: jnp.linalg.norm(w - _START)},
    )


def _first_moves(optimizer: OptimizerFactory, points: list[dict[str, float]]) -> np.ndarray:
    """For each point, the length of the first step that has any; 0 or NaN if none has."""
    runs = sweep(_problem, optimizer, points, seeds=1, steps=STEPS, record_every=1, progress=False)
    moved = runs["moved_history"].values[:, 0]
    return moved[np.arange(len(points)), (moved > 0).argmax(axis=1)]


def find(optimizer: OptimizerFactory, setting: Mapping[str, float]) -> str | None:
    """The first of these settings whose halving halves the first step."""
    usual = {**setting, "probe_pull": PULL}
    halved = [usual | {name: value / 2} for name, value in setting.items()]
    whole, *halves = _first_moves(optimizer, [usual, *halved])
    exact = (abs(2 * half - whole) < 1e-4 * whole for half in halves)
    return next((name for name, is_rate in zip(setting, exact, strict=True) if is_rate), None)


def moves_unpulled(optimizer: OptimizerFactory) -> bool:
    """Whether the weights move where there is no gradient, as under weight decay or added noise."""
    return bool(_first_moves(optimizer, [{"probe_pull": 0.0}])[0] > 0)
