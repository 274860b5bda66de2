"""Bad input is refused, by name, before any run starts."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import sweep

import optlab_jax as ol
from optlab_jax.engine import local

GOOD = {"problem": ol.problems.quadratic(3.0), "optimizer": ol.adam, "seeds": 2, "steps": 3}
RATE = {"learning_rate": [0.1]}


def problem(loss=lambda w, key: jnp.sum(w), **more):
    return ol.Problem(lambda key: jnp.ones(2), loss, **more)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": {"learning_rat": [0.1]}}, "Did you mean 'learning_rate'.*b1"),
        ({"optimizer": ol.adam(0.1)}, "Pass a factory"),
        ({"axes": {}}, "needs `learning_rate`"),
        ({"axes": [0.1]}, "must be a dict"),
        ({"axes": {"learning_rate": []}}, "`learning_rate` is empty"),
        ({"axes": {"learning_rate": [0.1, np.nan]}}, "`learning_rate` holds NaN"),
        ({"axes": {"learning_rate": [0.1, 0.1]}}, "twice"),
        ({"axes": {"learning_rate": np.ones((2, 2))}}, "flat list"),
        ({"axes": {"b2": [0.9, 0.99], "b1": [0.5, 1.0], **RATE}}, "`b1`.*but is 1"),
        ({"axes": {"b2": [1 - 1e-9], **RATE}}, "`b2`.*enable_x64"),
        (
            {
                "optimizer": lambda a, b: ol.adam(0.1, b1=a + b),
                "axes": {"a": [0.1, 0.6], "b": [0.1, 0.6]},
            },
            "`b1`.*1.2",
        ),
        ({"problem": ol.problems.quadratic, "axes": {"kappa": [2.0, 0.5], **RATE}}, "`kappa`"),
        ({"optimizer": lambda learning_rate: ol.adam(0.1, math.exp(learning_rate))}, "`b1`.*1.1"),
        (
            {"optimizer": lambda seed: ol.adam(0.1), "axes": {"seed": [1.0]}},
            "named optimizer, seed",
        ),
        ({"optimizer": {}}, "empty"),
        ({"optimizer": lambda learning_rate: 3}, "must return a GradientTransformation"),
        ({"problem": "quadratic"}, "must be an optlab_jax.Problem"),
        ({"seeds": 0}, "`seeds`"),
        ({"seeds": []}, "`seeds`"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": [-1]}, "`seeds`"),
        ({"steps": 2.5}, "`steps`"),
        ({"tol": -1}, "`tol`"),
        ({"hold": 3}, "Set `tol`"),
        ({"record_every": 0}, "`record_every`"),
        ({"problem": problem(lambda w, key: w)}, r"loss must return one real scalar.*\(2,\)"),
        ({"problem": problem(error=lambda w: w)}, "error must return"),
        ({"problem": problem(metrics={"m": lambda w: {"a": w}})}, "metric 'm'"),
        ({"problem": problem(metrics={"m": lambda w: 1j * w})}, "metric 'm'.*complex"),
        ({"problem": problem(metrics={"learning_rate": jnp.sum})}, "two things named"),
        ({"axes": [RATE | {"b1": 0.5}, {"learning_rate": 0.2}]}, "missing `b1` in row 1"),
        (
            {"axes": pd.DataFrame({"learning_rate": [0.1, None]})},
            "missing `learning_rate` in row 1",
        ),
        ({"axes": pd.DataFrame({"learning_rate": [0.1], "b3": [0.5]})}, "axis 'b3'"),
        ({"axes": [{"learning_rate": 0.1}] * 2}, "row 1 twice"),
        ({"axes": [{"learning_rate": lambda t: 1}, {"learning_rate": lambda t: 2}]}, "two values"),
        ({"axes": pd.DataFrame()}, "empty"),
        ({"steps": lambda batch: 3}, "`steps` needs `batch`"),
        ({"steps": lambda learning_rate: learning_rate}, r"steps\(.*whole number"),
        ({"keep_state": True}, "needs a `store`"),
        ({"optimizer": optax.inject_hyperparams(ol.adam), "axes": {"b1": [1.0], **RATE}}, "`b1`"),
        ({"problem": problem(metrics={"steps": jnp.sum})}, "Rename"),
        ({"seeds": 10**5, "steps": 10**8, "record_every": 1}, "GB.*`record_every`"),
        ({"seeds": 10**5, "axes": {"learning_rate": np.linspace(0, 1, 10**5)}}, "the limit"),
        ({"axes": {"learning_rate": range(2000)}}, "as floats"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a dask.distributed.Client"),
    ],
)
def test_refused(changes, message, monkeypatch):
    monkeypatch.setattr(local.Local, "run", lambda *_: pytest.fail("a run started"))
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**GOOD | {"axes": RATE} | changes)
