"""A convolutional network with BatchNorm and dropout (Linen), on handwritten digits."""

import jax
import numpy as np
from flax import linen as nn

import optlab_jax as ol


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(-1, 8, 8, 1)
        for features in (8, 16):
            x = nn.Conv(features, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


problem = ol.from_flax(ConvNet(), *ol.problems.digits(), batch_size=32)
optimizers = {
    "sgd": (ol.sgd, {"learning_rate": np.geomspace(0.003, 1, 6), "momentum": 0.9}),
    "adam": (ol.adam, {"learning_rate": np.geomspace(0.001, 0.3, 6)}),
}

if __name__ == "__main__":
    print(ol.diagnose(problem))
    ol.compare(problem, optimizers, seeds=16, steps=500)
