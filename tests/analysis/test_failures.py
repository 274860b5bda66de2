import numpy as np
import optax
import pytest
import scipy.stats
import xarray as xr
from flax import linen as nn

import optlab_jax as ol

RNG = np.random.default_rng(0)
X = RNG.standard_normal((500, 2))
RARE = (X[:, 0] + RNG.standard_normal(500) > 2.2).astype(int)


@pytest.mark.parametrize("weight", [None, 3.0])
def test_with_rare_classes_only_a_model_that_ignores_its_input_is_at_chance(weight):
    def weighted(logits, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses * np.float32(weight - 1) * labels + losses

    loss = "cross_entropy" if weight is None else weighted
    masses = np.bincount(RARE) / 500 * [1, weight or 1]
    for inputs, verdict in ((X, ""), (0 * X, "chance")):
        problem = ol.from_flax(
            nn.Dense(2, kernel_init=nn.initializers.zeros), (inputs, RARE), loss=loss
        )
        result = ol.sweep(problem, ol.adam(0.05), seeds=1, steps=300, progress=False)
        assert ol.failure(result, problem.chance).item() == verdict
    best = masses.sum() * scipy.stats.entropy(masses)
    assert problem.chance["train_loss"] == pytest.approx(best, rel=1e-3)


def spikes(curves):
    runs = {"status": ("seed", ["max_steps"] * len(curves)), "final_loss": ("seed", curves[:, -1])}
    return (
        ol.failure(xr.Dataset(runs | {"loss": (("seed", "step"), curves)}), {}) == "spike"
    ).values


@pytest.mark.parametrize("records", [21, 200])
@pytest.mark.parametrize("batch", [1, 8, 64])
def test_noise_is_no_spike(batch, records):
    level = 1 + 0.5 * np.exp(-np.linspace(0, 8, records))
    assert spikes(level * RNG.chisquare(batch, (2000, records)) / batch).mean() < 0.005


@pytest.mark.parametrize(("noise", "lasts"), [(0.1, 5), (0.0, 1)])
def test_a_rise_that_lasts_is_a_spike(noise, lasts):
    level = 0.2 + 2 * np.exp(-np.linspace(0, 8, 21))
    level[-lasts:] = 2.2
    assert spikes(level * (1 + noise * RNG.standard_normal((200, 21)))).mean() > 0.97
