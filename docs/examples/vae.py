"""A variational autoencoder (NNX) with BatchNorm, whose KL term is phased in, on digits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optlab_jax as ol

LATENT, HIDDEN = 4, 32


class VAE(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.Sequential(
            nnx.Linear(64, HIDDEN, use_bias=False, rngs=rngs),
            nnx.BatchNorm(HIDDEN, momentum=0.9, rngs=rngs),
            nnx.relu,
            nnx.Linear(HIDDEN, 2 * LATENT, rngs=rngs),
        )
        self.decoder = nnx.Sequential(
            nnx.Linear(LATENT, HIDDEN, rngs=rngs), nnx.relu, nnx.Linear(HIDDEN, 64, rngs=rngs)
        )


graph = nnx.graphdef(VAE(nnx.Rngs(0)))


def init(key: jax.Array) -> ol.Variables:
    return ol.Variables(*nnx.state(VAE(nnx.Rngs(key)), nnx.Param, nnx.BatchStat))


def loss(
    params: Any, pixels: jax.Array, key: jax.Array, training: bool, step: jax.Array, state: Any
) -> Any:
    model = nnx.merge(graph, params, state, copy=True)
    if not training:
        model.eval()
    mean, log_variance = jnp.split(model.encoder(pixels), 2, axis=-1)
    latent = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    misfit = optax.sigmoid_binary_cross_entropy(model.decoder(latent), pixels).sum(-1).mean()
    kl = 0.5 * jnp.sum(mean**2 + jnp.expm1(log_variance) - log_variance, axis=-1).mean()
    beta = jnp.minimum(step / 50, 1.0) if training else 1.0
    return misfit + beta * kl, {"kl": kl, "state": nnx.state(model, nnx.BatchStat)}


splits = [pixels for pixels, _ in ol.problems.digits()]
problem = ol.from_loss(loss, init, *splits, batch_size=64)
optimizers = {
    "sgd": (ol.sgd, {"learning_rate": np.geomspace(0.001, 0.1, 5), "momentum": 0.9}),
    "adam": (ol.adam, {"learning_rate": np.geomspace(0.001, 0.1, 5)}),
}

if __name__ == "__main__":
    ol.compare(problem, optimizers, seeds=8, steps=1000)
