import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optlab_jax as ol
from optlab_jax.analysis.summary import summary
from optlab_jax.engine import local

compare = functools.partial(ol.compare, progress=False, show=False, seeds=8, steps=1)


def toy(test_optimum=0.9):
    """One step of gradient descent lands near w = rate. Validation likes 0.3."""
    return ol.Problem(
        lambda key: 0.01 * jax.random.normal(key),
        lambda w, key: 0.5 * (w - 1) ** 2,
        metrics={
            "validation_loss": lambda w: (w - 0.3) ** 2,
            "test_loss": lambda w: (w - test_optimum) ** 2,
        },
    )


OPTIMIZERS = {
    "wide": (ol.sgd, {"learning_rate": [0.1, 0.3, 0.9]}),
    "narrow": (ol.sgd, {"learning_rate": [0.01, 0.1], "momentum": 0.0}),
    "twin": ol.sgd(0.3),
}


def test_tunes_on_validation_and_reports_on_test(capsys):
    result = compare(toy(), OPTIMIZERS, show=True)
    assert result.test_loss.dims == ("optimizer", "seed")
    np.testing.assert_array_equal(result.learning_rate, [0.3, 0.1, np.nan])
    assert not set(json.loads(result.attrs["tuning_seeds"])) & set(result.seed.values)
    pair = result.sel(optimizer="narrow", versus="wide")
    assert pair.difference_low < pair.difference < pair.difference_high
    assert pair.difference.item() == pytest.approx(0.8**2 - 0.6**2, abs=0.01)
    printed = capsys.readouterr().out
    assert "learning_rate of narrow lies at the edge" in printed and "of wide lies" not in printed
    assert "cannot tell wide and twin apart" in printed and "wide is better than narrow" in printed
    assert compare(toy(0.0), OPTIMIZERS).setting.equals(result.setting)


@pytest.mark.parametrize("train_loss", [None, 0.05])
def test_the_reported_runs_are_those_of_a_sweep_at_the_best_setting(train_loss, built):
    def optimizer(learning_rate, steps_back):
        return ol.sgd(learning_rate * (1 - steps_back), 0.5)

    metrics = {"speed": lambda w, opt_state: sum(jax.tree.leaves(opt_state)), **toy().metrics}
    problem = dataclasses.replace(toy(), metrics=metrics)
    axes = {"steps_back": [1, 0, 2], "learning_rate": [0.002, 0.02, 0.2]}
    rules = {"steps": 9, "record_every": 2, "seeds": 8}
    result = compare(problem, {"a": (optimizer, axes)}, train_loss=train_loss, **rules)
    assert (built.count("advance"), built.count("measure")) == (3, 1)  # the second stage added none
    best = {"steps_back": 0, "learning_rate": 0.02 if train_loss is None else 0.2}
    assert json.loads(result.setting.item()) == best
    right = ol.sweep(problem, optimizer, best, atol=train_loss, progress=False, **rules)
    for name in right.data_vars.keys() - {"status"}:
        np.testing.assert_allclose(result[name][0], right[name], rtol=1e-4)


def test_a_number_can_win_on_an_axis_of_mixed_kinds():
    axes = {"learning_rate": [0.05, 0.1], "momentum": [None, 0.9]}
    result = compare(toy(), {"a": (ol.sgd, axes)}, steps=2)
    assert json.loads(result.setting.item()) == {"learning_rate": 0.1, "momentum": "0.9"}
    assert result.test_loss.mean().item() == pytest.approx((0.9 - 0.28) ** 2, abs=0.01)


def test_tuning_keeps_no_test_metric(tmp_path):
    compare(toy(), {"wide": OPTIMIZERS["wide"]}, store=tmp_path)
    (tuning,) = tmp_path.glob("tuning-*")
    assert set(ol.open_store(tuning)) == {"status", "steps", "final_loss", "validation_loss"}


def test_too_few_seeds_decide_nothing():
    assert "better" not in summary(compare(toy(), OPTIMIZERS, seeds=3))


def test_at_equal_training_loss():
    optimizers = {"fast": ol.sgd(0.5), "slow": ol.sgd(0.05), "stuck": ol.sgd(1e-4)}
    result = compare(toy(), optimizers, steps=100, train_loss=1e-3)
    assert result.final_loss[:2].max() <= 1e-3 and result.steps[0].max() < result.steps[1].min()
    assert result.failure.values[:, 0].tolist() == ["", "", "unfinished"]
    assert "8 of 8 (8 unfinished)" in summary(result)


def test_each_way_to_fail():
    curves = [[2, 1, 0.1], [2, 9, np.nan], [2, 9, 2.3], [2, 0.1, 1.5], [2, 0.1, 0.3]]
    result = xr.Dataset(
        {
            "status": ("seed", ["max_steps", "diverged", *["max_steps"] * 3]),
            "train_loss_history": (("seed", "step"), curves),
            "train_loss": ("seed", np.array(curves)[:, -1]),
            "train_accuracy": ("seed", [0.99, 0.0, 0.11, 0.5, 0.9]),
        }
    )
    found = ol.failure(result, {"train_accuracy": 0.1})
    assert found.values.tolist() == ["", "diverged", "chance", "spike", ""]


def test_a_setting_that_sometimes_fails_loses_to_one_that_never_does():
    risky = dataclasses.replace(
        toy(),
        loss=lambda w, key: jnp.where(
            (w > 0.2) & (jax.random.uniform(key) < 0.5), jnp.nan, 0.5 * (w - 1) ** 2
        ),
    )
    assert compare(risky, {"gd": OPTIMIZERS["wide"]}, tuning_seeds=16).learning_rate == 0.1


def test_a_grid_that_only_fails_is_named_and_decides_nothing(capsys):
    grids = {"fine": OPTIMIZERS["wide"], "wild": (ol.sgd, {"learning_rate": [50.0, 500.0, 5e3]})}
    compare(toy(), grids, show=True)
    said = capsys.readouterr().out
    assert "Every setting of wild failed" in said and "is better" not in said


def test_resumes_from_a_store_and_survives_netcdf(tmp_path, monkeypatch):
    first = compare(toy(), OPTIMIZERS, store=tmp_path / "store")
    monkeypatch.setattr(local.Local, "run", lambda *_: pytest.fail("ran again"))
    xr.testing.assert_identical(compare(toy(), OPTIMIZERS, store=tmp_path / "store"), first)
    first.to_netcdf(tmp_path / "c.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "c.nc"), first)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "test_loss"}, "Test data must not steer"),
        ({"metric": "validation_los"}, "Did you mean 'validation_loss'"),
        ({"tuning_seeds": [3, 99]}, "Seed 3"),
        (
            {"optimizers": OPTIMIZERS | {"last": (ol.adam, {"learning_rate": 0.1, "b1": [1.0]})}},
            "`b1`",
        ),
        ({"optimizers": {}}, "must be a dict"),
    ],
)
def test_refused_before_any_run(changes, message, monkeypatch):
    monkeypatch.setattr(local.Local, "run", lambda *_: pytest.fail("a run started"))
    with pytest.raises((ValueError, TypeError), match=message):
        compare(**{"problem": toy(), "optimizers": OPTIMIZERS} | changes)


def test_a_setting_that_only_suited_the_tuning_seed_wins_no_verdict_for_its_rival():
    def loss(w, key, run_key):  # on the tuning seed alone, any rate from 0.3 up is perfect
        lucky = jax.random.key_data(run_key)[1] == 1_000_000
        return jnp.where(lucky, jnp.maximum(0.3 - w, 0), abs(w - 0.3)) + 0.1

    def optimizer(learning_rate):
        return optax.stateless(lambda g, w: learning_rate - w)

    spaces = {"a": ol.Linear(0.0, 0.31), "b": ol.Linear(0.0, 3.0)}
    result = compare(
        ol.Problem(lambda key: 0.0, loss),
        {name: (optimizer, {"learning_rate": side}) for name, side in spaces.items()},
    )
    pair = result.sel(optimizer="b", versus="a")
    assert pair.difference > result.luck.sum() and not pair.told_apart
