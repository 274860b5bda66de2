"""What a GPU or a TPU needs that a CPU does not."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from optlab_jax.engine.rules import Rules
from optlab_jax.engine.settings import Settings

_BLOCK = 16
_TIGHT = 1e-2  # below this, the three digits of TF32 or bfloat16 products can keep `tol` unmet


def refuse_float64(platform: str, settings: Settings) -> None:
    if platform == "tpu" and settings["enable_x64"]:
        raise ValueError(
            "A TPU has no true float64. Turn off jax_enable_x64, or run on the CPU inside"
            ' `with jax.default_device("cpu"):`.'
        )


def block(rules: Rules) -> int:
    """How many steps to take for each turn of a loop, since each turn waits for the host."""
    tests = rules.test_every if rules.test_every > 1 else 0
    period = math.gcd(tests, rules.record_every or 0)  # no turn should run past a test or record
    return max(size for size in range(1, _BLOCK + 1) if period % size == 0)


def needs_precision(rules: Rules) -> bool:
    return rules.tol is not None and rules.tol < _TIGHT


def full_precision(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A product of float32 whose precision the user has left open, with all of its digits."""
    products = lax.dot_general_p, lax.conv_general_dilated_p
    if equation.primitive not in products or equation.params["precision"] is not None:
        return None
    if any(getattr(v.aval, "dtype", None) != jnp.float32 for v in equation.invars):
        return None
    how = equation.params | {"precision": (lax.Precision.HIGHEST,) * 2}
    return functools.partial(equation.primitive.bind, **how)
