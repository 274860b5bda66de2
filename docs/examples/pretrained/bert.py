"""BERT's encoder (Devlin et al., 2019) in Linen, and its weights from a hub or a folder.

The layers have the names that Hugging Face's checkpoints give them.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Config(NamedTuple):
    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float
    layer_norm_eps: float


class Bert(nn.Module):
    """From tokens, and the mask of those that are not padding, to a vector for each token."""

    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array, mask: jax.Array, training: bool = False) -> jax.Array:
        c = self.config

        def embed(name: str, size: int, indices: Any) -> jax.Array:
            return nn.Embed(size, c.hidden_size, name=f"embeddings.{name}_embeddings")(indices)

        def dense(name: str, x: jax.Array, width: int = c.hidden_size) -> jax.Array:
            return nn.Dense(width, name=name)(x)

        def drop(x: jax.Array, rate: float = c.hidden_dropout_prob) -> jax.Array:
            return nn.Dropout(rate, deterministic=not training)(x)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(c.layer_norm_eps, name=f"{name}.LayerNorm")(x)

        x = embed("word", c.vocab_size, tokens)
        x += embed("position", c.max_position_embeddings, np.arange(tokens.shape[1])[None])
        x += embed("token_type", c.type_vocab_size, np.zeros((1, 1), int))
        x = drop(norm("embeddings", x))
        for at in (f"encoder.layer.{i}" for i in range(c.num_hidden_layers)):
            query, key, value = (
                dense(f"{at}.attention.self.{name}", x)
                .reshape(*tokens.shape, c.num_attention_heads, -1)
                .swapaxes(1, 2)
                for name in ("query", "key", "value")
            )
            logits = query @ key.mT / query.shape[-1] ** 0.5
            weights = nn.softmax(logits, where=mask[:, None, None, :])
            mixed = drop(weights, c.attention_probs_dropout_prob) @ value
            mixed = dense(f"{at}.attention.output.dense", mixed.swapaxes(1, 2).reshape(x.shape))
            x = norm(f"{at}.attention.output", x + drop(mixed))
            hidden = dense(f"{at}.intermediate.dense", x, c.intermediate_size)
            hidden = dense(f"{at}.output.dense", nn.gelu(hidden, approximate=False))
            x = norm(f"{at}.output", x + drop(hidden))
        return x


def load(source: str) -> tuple[Bert, dict[str, Any], Tokenizer]:
    """The model, its weights and its tokenizer, from a folder or by its name on the hub."""
    is_local = Path(source).is_dir()
    folder = Path(source if is_local else snapshot_download(source, allow_patterns=FILES))
    if missing := [name for name in FILES if not (folder / name).exists()]:
        raise FileNotFoundError(f"{source} has no {missing[0]}. It needs {', '.join(FILES)}.")
    settings = json.loads((folder / "config.json").read_text("utf-8"))
    if (kind := (settings["model_type"], settings.get("hidden_act"))) != ("bert", "gelu"):
        raise ValueError(f"{source} is a model of the kind {kind}. Give a BERT with GELU.")
    model = Bert(Config(**{name: settings[name] for name in Config._fields}))
    stored = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): x
        for name, x in load_file(folder / "model.safetensors").items()
    }

    def read(path: tuple[str, str], like: jax.ShapeDtypeStruct) -> np.ndarray:
        layer, kind = path
        name = f"{layer}.{'bias' if kind == 'bias' else 'weight'}"
        found = stored[name].T if kind == "kernel" else stored[name]  # PyTorch's is (out, in)
        if found.shape != like.shape:
            raise ValueError(f"{name} has shape {found.shape}, but config.json means {like.shape}.")
        return found.astype(np.float32)

    one = np.ones((1, 1), int)
    shapes = jax.eval_shape(model.init, jax.random.key(0), one, one > 0)["params"]
    weights = traverse_util.path_aware_map(read, shapes)
    return model, weights, Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode(tokenizer: Tokenizer, texts: list[str], length: int) -> dict[str, np.ndarray]:
    """The tokens of each text, cut or padded to `length`, and their mask."""
    limits = {"padding": Padding(length=length), "truncation": Truncation(length)}
    encoded = tokenizer.compile().encode_batch(texts, **limits)
    return {
        "tokens": np.array([text.ids for text in encoded]),
        "mask": np.array([text.attention_mask for text in encoded], bool),
    }
