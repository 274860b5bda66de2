"""The small networks of the experiments, as Linen modules."""

from collections.abc import Callable, Sequence

import jax
from flax import linen as nn


class MLP(nn.Module):
    """Dense layers of the given `widths`, the last of which is the output.

    Weights start He normal and biases at zero; with `uniform`, both start within ±1/√fan-in.
    """

    widths: Sequence[int]
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    uniform: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.widths):
            bound = x.shape[-1] ** -0.5

            def within(
                key: jax.Array, shape: Sequence[int], dtype: type, bound: float = bound
            ) -> jax.Array:
                return jax.random.uniform(key, shape, dtype, -bound, bound)

            inits = (within, within) if self.uniform else (nn.initializers.he_normal(), nn.zeros)
            x = self.activation(x) if i else x
            x = nn.Dense(width, kernel_init=inits[0], bias_init=inits[1])(x)  # type: ignore[arg-type]
        return x


class Transformer(nn.Module):
    """A post-LayerNorm transformer with one head, which classifies by the mean of its tokens.

    Each example is cut into `tokens` equal pieces: for an image, its rows.
    """

    classes: int
    tokens: int = 8
    layers: int = 4
    width: int = 16
    feed_forward: int = 32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(x.reshape(len(x), self.tokens, -1))
        x += self.param("position", nn.initializers.normal(0.02), (1, self.tokens, self.width))
        for _ in range(self.layers):
            query, key, value = jax.numpy.split(nn.Dense(3 * self.width)(x), 3, axis=-1)
            attention = nn.softmax(query @ key.mT / self.width**0.5)
            x = nn.LayerNorm()(x + nn.Dense(self.width)(attention @ value))
            hidden = nn.relu(nn.Dense(self.feed_forward)(x))
            x = nn.LayerNorm()(x + nn.Dense(self.width)(hidden))
        return nn.Dense(self.classes)(x.mean(axis=1))
