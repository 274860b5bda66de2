"""Which rows a step trains on. Neither way keeps state, and neither sorts."""

import jax
import jax.numpy as jnp
import numpy as np

MOST_ROWS = 2**29  # positions within a few epochs must fit in 32 bits
_ROUNDS = 4


def with_replacement(key: jax.Array, rows: int, batch: int) -> jax.Array:
    return jax.random.randint(key, (batch,), 0, rows, jnp.int32)


def in_epochs(run_key: jax.Array, step: int | jax.Array, rows: int, batch: int) -> jax.Array:
    """The rows of `step`, from 1, in a stream of shuffled epochs. A batch may span two epochs."""
    done = jnp.asarray(step, jnp.int32) - 1
    # done × batch can overflow. A rough quotient leaves a remainder that is exact despite that.
    laps, rest = jnp.divmod(done, rows)
    rough = (rest.astype(jnp.float32) * (batch / rows)).astype(jnp.int32)
    positions = rest * batch - rough * rows + jnp.arange(batch, dtype=jnp.int32)
    later, places = jnp.divmod(positions, rows)
    secret = (laps * batch + rough + later).astype(jnp.uint32)
    for word in jax.random.key_data(run_key):
        secret = _hash(secret) ^ word
    return _shuffled(places.astype(jnp.uint32), _hash(secret), rows).astype(jnp.int32)


def _hash(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser (Appleby)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _shuffled(x: jax.Array, secret: jax.Array, rows: int) -> jax.Array:
    """Where the permutation of range(rows) that `secret` picks sends x. Each line is one-to-one.

    Bits can be scrambled only below a power of two. That is over half of the range, so scrambling
    from both ends reaches every row.
    """
    bits = rows.bit_length() - 1
    mask, n = np.uint32(2**bits - 1), np.uint32(rows)

    def scrambled(x: jax.Array, secret: jax.Array) -> jax.Array:
        y = ((x ^ secret) * (secret >> 8 | 1)) & mask
        return jnp.where(x <= mask, y ^ (y >> (bits // 2 + 1)), x)

    for i in range(1, _ROUNDS + 1):
        first = _hash(secret + np.uint32(i))
        second = _hash(first)
        x = scrambled(n - 1 - scrambled(x, first), second)
        x += (_hash(second) >> 1) % n
        x = jnp.where(x >= n, x - n, x)
    return x
