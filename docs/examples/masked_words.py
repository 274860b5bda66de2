"""A masked language model (Linen) on the sentences of Python's reference, padded to one length."""

import collections
import re
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import optlab_jax as ol

PAD, MASK, RARE = range(3)
VOCABULARY, LENGTH, WIDTH = 256, 16, 32


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, real: jax.Array, training: bool = False) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x += self.param("position", nn.initializers.normal(0.1), (LENGTH, WIDTH))
        attention = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=not training)
        x += attention(nn.LayerNorm()(x), mask=real[:, None, None, :])
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def sentences() -> np.ndarray:
    text = " ".join(topics.values()).lower()
    found = sorted({tuple(re.findall("[a-z]+", s)[:LENGTH]) for s in re.split(r"\.\s", text)})
    common = collections.Counter(w for words in found for w in words).most_common(VOCABULARY - 3)
    number = {word: i for i, (word, _) in enumerate(common, 3)}
    rows = [[number.get(w, RARE) for w in words] + [PAD] * (LENGTH - len(words)) for words in found]
    return np.random.default_rng(0).permutation([row for row in rows if row[2] != PAD])


def init(key: jax.Array) -> Any:
    tokens = jnp.ones((1, LENGTH), int)
    return Encoder().init(key, tokens, tokens > 0)


def loss(params: Any, batch: Any, key: jax.Array, training: bool) -> Any:
    tokens, (mask_key, dropout_key) = batch["tokens"], jax.random.split(key)
    hidden = batch["real"] & jax.random.bernoulli(mask_key, 0.15, tokens.shape)
    inputs = jnp.where(hidden, MASK, tokens)
    logits = Encoder().apply(params, inputs, batch["real"], training, rngs={"dropout": dropout_key})
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
    count = jnp.maximum(hidden.sum(), 1)
    right = jnp.sum(logits.argmax(-1) == tokens, where=hidden)
    return losses.sum(where=hidden) / count, {"accuracy": right / count, "weight": hidden.sum()}


splits = [{"tokens": x, "real": x != PAD} for x in np.split(sentences()[:2048], [1536, 1792])]
problem = ol.from_loss(loss, init, *splits, batch_size=32)
optimizers = {
    "sgd": (ol.sgd, {"learning_rate": np.geomspace(0.01, 1, 5), "momentum": 0.9}),
    "adam": (ol.adam, {"learning_rate": np.geomspace(0.001, 0.1, 5)}),
}

if __name__ == "__main__":
    ol.compare(problem, optimizers, seeds=8, steps=500, metric="validation_loss")
