"""Optimizers that ask for more than a gradient, or whose weights are not those to deploy."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import optax

from optlab_jax.engine.traced import Tree

# Optax cannot say which arguments an update takes, and some refuse any other. So these are offered
# in turn: to line searches and plateaus, to Sophia, and to SAM.
_OFFERS = (
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
    ("value", "grad", "value_fn"),
    ("value", "grad_fn"),
    ("value",),
    ("obj_fn",),
    ("grad_fn",),
    (),
)


def update(
    optimizer: optax.GradientTransformation,
    gradient: Callable[[Tree], tuple[jax.Array, Tree]],
    loss: Callable[[Tree], jax.Array],
    at: tuple[jax.Array, Tree],
    opt_state: optax.OptState,
    weights: Tree,
) -> tuple[Tree, optax.OptState]:
    """The next weights and state. `at` holds the loss and its gradient at these weights."""
    value, grads = at
    known: dict[str, Any] = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
    known["grad_fn"] = lambda weights, _: gradient(weights)[1]
    refusals = []
    for names in _OFFERS:
        try:
            updates, after = optimizer.update(
                grads, opt_state, weights, **{name: known[name] for name in names}
            )
        except (TypeError, ValueError) as error:
            refusals.append(error)
        else:
            return optax.apply_updates(weights, updates), after
    # An error that is not about what was offered says more.
    raise next((e for e in refusals if "unexpected keyword" not in str(e)), refusals[0])


def _parts[T](opt_state: optax.OptState, kind: type[T]) -> list[T]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _not_about_fast_weights(record: logging.LogRecord) -> bool:
    return "has no attribute `fast`" not in str(record.msg)


def init(optimizer: optax.GradientTransformation, weights: Tree) -> tuple[Tree, optax.OptState]:
    """The weights as the optimizer wants them, and its first state."""
    logger = logging.getLogger("absl")
    logger.addFilter(_not_about_fast_weights)  # only the state shows that there is a lookahead
    try:
        opt_state = optimizer.init(weights)
    finally:
        logger.removeFilter(_not_about_fast_weights)
    if _parts(opt_state, optax.LookaheadState):
        weights = optax.LookaheadParams.init_synced(weights)
    return weights, opt_state


def descending(weights: Tree) -> Tree:
    """The weights at which the gradient is taken."""
    return weights.fast if isinstance(weights, optax.LookaheadParams) else weights


def deployed(weights: Tree, opt_state: optax.OptState) -> Tree:
    """The weights that one would use: lookahead's slow ones, or a schedule-free average."""
    if isinstance(weights, optax.LookaheadParams):
        return weights.slow
    for part in _parts(opt_state, optax.contrib.ScheduleFreeState):

        def averaged(z: Any, y: Any, part: Any = part) -> Any:
            if isinstance(z, optax.MaskedNode):  # another optimizer has these
                return y
            return optax.contrib.schedule_free_eval_params(part._replace(z=z), y).astype(y.dtype)

        weights = jax.tree.map(
            averaged, part.z, weights, is_leaf=lambda x: isinstance(x, optax.MaskedNode)
        )
    return weights
