"""How often `compare` tells Adam from Adam, and how often it finds a real gap.

    python benchmarks/verdicts.py [KIND ...]

Each Adam is tuned in a space of its own, and both spaces hold the best setting. The real gap is to
gradient descent, on features whose scales differ tenfold. Each draw has other data.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import headings, row

import optlab_jax as ol

DRAWS, SEEDS, SCALES = 50, 16, np.geomspace(0.1, 1, 6, dtype=np.float32)


def regression(draw, batch):
    keys = jax.random.split(jax.random.key(draw.astype(int)), 3)
    x = jax.random.normal(keys[0], (256, 6)) * SCALES
    y = x @ (jax.random.normal(keys[1], (6,)) / SCALES) + 0.1 * jax.random.normal(keys[2], (256,))

    def error(w, rows):
        return jnp.mean((x[rows] @ w - y[rows]) ** 2)

    def loss(w, key):
        return error(w, jax.random.randint(key, (batch,), 0, 128) if batch else slice(128))

    return ol.Problem(
        lambda key: jax.random.normal(key, (6,)),
        loss,
        lambda w: error(w, slice(128)),
        {"validation_loss": lambda w: error(w, slice(128, None))},
    )


def rate(low, high, count=None):
    return {"learning_rate": np.geomspace(low, high, count) if count else ol.Log(low, high)}


B1 = {"b1": ol.Decay(0.3, 0.98)}
KINDS = {  # the batch, the two Adams' spaces, and the rules
    "one range": (8, rate(1e-3, 10), rate(1e-4, 3), {"steps": 150}),
    "two ranges": (0, rate(1e-3, 10) | B1, rate(3e-3, 30) | B1, {"steps": 30}),
    "grids": (8, rate(1e-3, 10, 9), rate(1.8e-3, 18, 9), {"steps": 150}),
    "steps to a loss": (0, rate(1e-3, 10), rate(1e-2, 30), {"steps": 400, "train_loss": 0.05}),
}


def told_apart(batch, first, second, rules, draws):
    """The verdicts that Adam is better than the second, and those that it is worse."""
    found = ol.compare(
        regression, {"a": (optax.adam, first), "b": second},
        over={"draw": draws, "batch": batch}, seeds=SEEDS, progress=False, show=False, **rules,
    ).sel(optimizer="a", versus="b")  # fmt: skip
    return [int((found.told_apart & (sign * found.difference > 0)).sum()) for sign in (-1, 1)]


def main(names):
    headings("tuned over", "comparisons", "Adam told from Adam", "Adam found better than descent")
    for i, name in enumerate(names or KINDS):
        batch, first, second, rules = KINDS[name]
        draws = np.arange(DRAWS) + 1000.0 * (i + 1)
        false = sum(told_apart(batch, first, (optax.adam, second), rules, draws))
        descent = optax.sgd, {"learning_rate": first["learning_rate"]}
        row(name, DRAWS, false, told_apart(batch, first, descent, rules, draws)[0])


if __name__ == "__main__":
    main(sys.argv[1:])
