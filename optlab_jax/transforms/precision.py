"""Number formats: what to compute in, what fits, and how to store in 16 bits without bias."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optlab_jax.checks import Scalar

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² divided by the golden ratio


def promote(*dtypes: Any) -> np.dtype:
    """The common dtype, even where the user has asked JAX for strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def wide(dtype: Any) -> np.dtype:
    """The dtype in which a leaf is computed: its own, but at least float32."""
    return np.dtype(jnp.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def is_narrow(dtype: Any) -> bool:
    return dtype is not None and dtype in (jnp.bfloat16, jnp.float16)


def accumulator_dtype(name: str, dtype: Any) -> np.dtype | None:
    """Check a dtype that the user asked an accumulator to have."""
    if dtype is None:
        return None
    try:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        usable = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2
    except TypeError:
        usable = False
    if not usable:
        raise TypeError(f"`{name}` must be None or a dtype such as jnp.bfloat16, but is {dtype!r}.")
    return dtype


def cast(x: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray`, without its cost in tracing where there is nothing to do."""
    same = isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type
    return x if same else jnp.asarray(x, dtype)


def largest(dtype: Any) -> float:
    return float(jnp.finfo(dtype).max)


def clip(x: jax.Array, limit: float) -> jax.Array:
    """Hold `x` within ±`limit`; a complex number keeps its phase."""
    if jnp.iscomplexobj(x):
        size = jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag))
        return x / cast(jnp.maximum(size / limit, 1.0), x.dtype)
    return lax.clamp(x.dtype.type(-limit), x, x.dtype.type(limit))


def alarm(x: jax.Array) -> jax.Array:
    """0 where `x` is finite and NaN elsewhere: added after `clip`, it keeps an infinity visible."""
    return lax.sub(x, x)


def stored(value: jax.Array, before: jax.Array, count: jax.Array | None = None) -> jax.Array:
    """`value` as it is kept in place of `before`.

    Only an accumulator that was asked to be 16-bit passes the step `count` and stays so. Any other
    16-bit state, as from an Optax checkpoint, is widened.
    """
    if count is not None and is_narrow(before.dtype):
        return round_unbiased(value, count, before.dtype)
    return cast(value, wide(before.dtype))


def read_back(value: jax.Array, kept: jax.Array) -> jax.Array:
    """`value` as it was kept, if that was in bfloat16.

    An update made from the unrounded value needs the old state after the new one is written, and
    copying it costs more time than half the bytes save.
    """
    return kept.astype(value.dtype) if kept.dtype == jnp.bfloat16 else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_unbiased(x: jax.Array, count: jax.Array, dtype: Any) -> jax.Array:
    """Round to a 16-bit `dtype`, up or down in proportion to the distance.

    Rounding to nearest drops every change under half a unit in the last place, which stalls a slow
    average. Here one dither value a step is added before truncating. The values follow the
    golden-ratio sequence, which covers the interval evenly and needs no key.
    """
    info = jnp.finfo(dtype)
    dropped = jnp.finfo(jnp.float32).nmant - info.nmant
    dither = (count.astype(jnp.uint32) * _GOLDEN) >> (32 - dropped)
    poison = alarm(x).astype(jnp.float32)
    x = clip(x, largest(dtype)).astype(jnp.float32)
    offset: Scalar = 0.0
    if dtype == jnp.float16:  # its subnormals are spaced like its smallest normal numbers
        offset = jnp.where(jnp.abs(x) < float(info.tiny), jnp.sign(x) * float(info.tiny), 0.0)
    bits = (lax.bitcast_convert_type(x + offset, jnp.uint32) + dither) >> dropped << dropped
    rounded = lax.bitcast_convert_type(bits, jnp.float32) - offset
    return (rounded + poison).astype(dtype)


@round_unbiased.defjvp
def _round_unbiased_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return round_unbiased(*primals, dtype), tangents[0].astype(dtype)
