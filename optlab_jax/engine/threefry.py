"""JAX's random numbers, bit for bit, without the loop that it gives their hash on a CPU.

That loop passes over memory five times, and is half a dozen kernels to compile.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p, threefry_prng_impl

from optlab_jax.engine import jaxprs

# Threefry-2x32 with 20 rounds (Salmon et al., 2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def _hash(key0: jax.Array, key1: jax.Array, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    a, b = jnp.broadcast_arrays(lax.add(a, key0), lax.add(b, key1))
    for i in range(1, 6):
        for left in map(np.uint32, _ROTATIONS[(i - 1) % 2]):
            a = lax.add(a, b)
            turned = lax.shift_left(b, left), lax.shift_right_logical(b, 32 - left)
            b = lax.bitwise_xor(a, lax.bitwise_or(*turned))
        a, b = lax.add(a, keys[i % 3]), lax.add(b, lax.add(keys[(i + 1) % 3], np.uint32(i)))
    return [a, b]


def _unrolled(equation: JaxprEqn) -> Callable[..., list[jax.Array]] | None:
    return _hash if equation.primitive is threefry2x32_p else None


def rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """An operation on keys as the generator itself defines it, but with that hash."""
    name, how, generator = equation.primitive.name, equation.params, threefry_prng_impl
    of_one: Callable[..., jax.Array]
    if name == "random_fold_in":
        of_one = generator.fold_in
    elif name == "random_split":
        of_one = functools.partial(generator.split, shape=how["shape"])
    elif name == "random_bits" and how["num_streams"] == 1:
        of_one = functools.partial(
            generator.random_bits, bit_width=how["bit_width"], shape=how["shape"]
        )
    else:
        return None
    dtype = jaxprs.types(equation.invars)[0].dtype
    if dtype != jax.random.key_dtype("threefry2x32") or how.get("out_sharding"):
        return None

    def computed(*args: jax.Array) -> jax.Array:
        keys, *data = args
        each, shape = of_one, jnp.broadcast_shapes(*(x.shape for x in args))
        for _ in shape:
            each = jax.vmap(each)
        words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
        given = [words, *(jnp.broadcast_to(x, shape) for x in data)]
        given = lax.optimization_barrier(given)  # or each word of a run's key gets a kernel
        (found,) = jaxprs.call(jaxprs.rewritten(jax.make_jaxpr(each)(*given), _unrolled), *given)
        found = lax.optimization_barrier(found)  # or it is computed anew wherever it is used
        return found if name == "random_bits" else jax.random.wrap_key_data(found, dtype=dtype)

    return computed
