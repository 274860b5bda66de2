"""A character-level transformer (Linen) that learns to write out sums. Does it need warmup?"""

import jax
import numpy as np
import optax
from flax import linen as nn

import optlab_jax as ol

ALPHABET = "0123456789+=;"
LENGTH, WIDTH = 16, 32


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(len(ALPHABET), WIDTH)(tokens)
        x += self.param("position", nn.initializers.normal(0.02), (LENGTH, WIDTH))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(WIDTH)(nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(len(ALPHABET))(nn.LayerNorm()(x))


def split(seed: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Stretches of text such as "3+9=12;4+1=5;". Each position's label is the next character."""
    pairs = np.random.default_rng(seed).integers(0, 10, (3 * rows, 2))
    text = "".join(f"{a}+{b}={a + b};" for a, b in pairs)[: rows * (LENGTH + 1)]
    tokens = np.array([ALPHABET.index(c) for c in text]).reshape(rows, -1)
    return tokens[:, :-1], tokens[:, 1:]


def with_warmup(learning_rate: float) -> optax.GradientTransformation:
    return ol.adam(optax.linear_schedule(0.0, learning_rate, 50))


problem = ol.from_flax(Transformer(), split(0, 512), split(1, 128), split(2, 128), batch_size=16)
rates = {"learning_rate": np.geomspace(0.001, 0.1, 5)}
optimizers = {"adam": (ol.adam, rates), "warmup": (with_warmup, rates)}

if __name__ == "__main__":
    ol.compare(problem, optimizers, seeds=8, steps=400, metric="validation_loss")
