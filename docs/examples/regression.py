"""A regression (NNX) on scikit-learn's diabetes data, given as pandas objects in raw units."""

import numpy as np
from flax import nnx
from sklearn.datasets import load_diabetes

import optlab_jax as ol


def model(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(nnx.Linear(10, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 1, rngs=rngs))


inputs, targets = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
splits = [(inputs[a:b], targets[a:b]) for a, b in ((0, 280), (280, 360), (360, 442))]

problem = ol.from_flax(model, *splits, loss="squared_error", batch_size=32)
optimizers = {
    "sgd": (ol.sgd, {"learning_rate": np.geomspace(1e-8, 1e-4, 9), "momentum": 0.9}),
    "adam": (ol.adam, {"learning_rate": np.geomspace(1e-4, 1, 9)}),
}

if __name__ == "__main__":
    print(ol.diagnose(problem))
    ol.compare(problem, optimizers, seeds=16, steps=2000)
