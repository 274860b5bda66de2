"""Each experiment runs, its claims hold, and each claim can fail."""

import dataclasses
import importlib

import jax.numpy as jnp
import pytest
from optlab_jax.experiments import NAMES

import optlab_jax as ol

SGD, ADAM = ol.sgd, ol.adam


def forgetful_sgd(learning_rate, momentum=None, nesterov=False):
    return SGD(learning_rate)


def overshooting_sgd(learning_rate, momentum=None, nesterov=False):
    return SGD(3 * learning_rate, momentum, nesterov)


def timid_sgd(learning_rate, momentum=None, nesterov=False):
    return SGD(learning_rate / 300, momentum, nesterov)


def adam_without_scaling(learning_rate, **_):
    return SGD(learning_rate, 0.9)


def adam_as_its_rival(learning_rate, **_):
    """Momentum on momentum's own rates for wine. On two coarse grids, either may lead by luck."""
    return SGD(learning_rate ** (7 / 5), 0.9)


def timid_adam(learning_rate, **settings):
    return ADAM(learning_rate / 300, **settings)


def always_corrected_adam(learning_rate, b2=0.999, bias_correction=True):
    rate = learning_rate if callable(learning_rate) else 1.1 * learning_rate
    return ADAM(rate, b1=0.8, b2=b2)


def run(name, folder, **sizes):
    """The claims, from a result that has been through its file."""
    module = importlib.import_module(f"optlab_jax.experiments.{name}")
    (path,) = ol.results.save(folder, name, module.run(dataclasses.replace(module.QUICK, **sizes)))
    result = ol.results.load(path)
    for ax in module.figure(result).axes:
        assert ax.get_ylabel() and (ax.get_xlabel() or ax.get_label() == "<colorbar>")
    return module, result, module.claims(result)


def spoiled(result):
    """The same result, had every run blown up."""
    variables = result.data_vars.items()
    blown = {k: v.where(False, "diverged") for k, v in variables if k.endswith("status")}
    blown |= {k: v * jnp.nan for k, v in variables if v.dtype.kind == "f"}
    blown |= {k: v | True for k, v in variables if k.endswith("__failed")}
    return result.assign(blown)


@pytest.mark.parametrize("name", NAMES)
def test_every_claim_holds_and_fails_once_the_runs_have_failed(name, tmp_path):
    module, result, claims = run(name, tmp_path)
    assert len(claims) >= 2 and [c.claim for c in claims if not c.holds] == []
    assert [c.claim for c in module.claims(spoiled(result)) if c.holds] == []


@pytest.mark.parametrize(
    ("name", "broken", "sizes", "failing"),
    [
        (
            "condition_number",
            {"sgd": overshooting_sgd},
            {},
            ["gd:", "heavy_ball:", "nesterov:", "fixed_", "converge"],
        ),
        (
            "momentum_gain",
            {"sgd": forgetful_sgd},
            {},
            ["steady", "alternating", "valley", "3-cycle"],
        ),
        (
            "scale_invariance",
            {"adam": adam_as_its_rival},
            {"rates": 5, "seeds": 6},
            ["times 1 to", "diagonal", "unscaled"],
        ),
        (
            "bias_correction",
            {"adam": always_corrected_adam},
            {"seeds": 8, "rates": ()},
            ["m and v", "closed form", "peaks", "too small", "correction saves", "warmup saves"],
        ),
        (
            "generalization",
            {"adam": adam_without_scaling},
            {"seeds": 4, "rates": 3, "controls": ()},
            ["test error of Adam", "differ from", "noise features", "effective step"],
        ),
        (
            "stability",
            {"sgd": timid_sgd, "adam": timid_adam},
            {"grid": 10, "steps": 200, "seeds": 2},
            ["map", "gd:", "heavy_ball:", "adam:"],
        ),
    ],
)
def test_a_broken_optimizer_fails_the_claims_about_it(
    name, broken, sizes, failing, monkeypatch, tmp_path
):
    for attribute, replacement in broken.items():
        monkeypatch.setattr(ol, attribute, replacement)
    failed = [claim.claim for claim in run(name, tmp_path, **sizes)[2] if not claim.holds]
    assert [words for words in failing if not any(words in claim for claim in failed)] == []


def test_the_transformer_learns_when_corrected():
    problem = ol.from_flax(
        ol.networks.Transformer(10, layers=1), ol.problems.digits(300).train, batch_size=32
    )
    assert (
        ol.sweep(problem, ol.adam(0.005), seeds=1, steps=300, progress=False).train_accuracy > 0.8
    )
