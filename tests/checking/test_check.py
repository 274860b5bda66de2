"""The whole call, and what it makes of a factory before any measurement."""

import math
from functools import partial

import optax
import pytest
import xarray as xr

import optlab_jax as ol
from optlab_jax import checking
from optlab_jax.checking.subject import Subject


def titles(found):
    figure = checking.figure(found)
    figure.draw_without_rendering()
    return "\n".join(ax.get_title("left") for ax in figure.axes)


def test_lion_under_the_name_of_another_rule(tmp_path, capsys):
    def sgd(learning_rate):
        return optax.lion(learning_rate)

    found = ol.check(sgd, progress=False)
    assert found.scale_invariant and not found.rotation_invariant
    assert not found.survives_reddi and not found.moves_bfloat16
    assert found.peak_step == pytest.approx(1, abs=1e-3) and found.stable_rate == math.inf
    assert found.state_size == pytest.approx(1, abs=1e-3)
    assert set(found.outcome.values) == {"measured"} and found.kappa_slope > 0
    printed = capsys.readouterr().out
    assert printed == checking.text(found) + "\n" and "learning_rate from 1e-06 to 100" in printed
    assert all(question in printed for question, *_ in checking.rows(found))
    ol.results.save(tmp_path, "lion", found)
    loaded = ol.results.load(tmp_path / "lion.nc")
    assert isinstance(loaded, xr.Dataset) and checking.text(loaded) == checking.text(found)
    assert "scale invariant: yes" in titles(loaded)


def test_a_rule_that_stands_still_earns_no_answer(capsys):
    found = ol.check(optax.set_to_zero(), progress=False, show=False)
    assert capsys.readouterr().out == ""
    assert found.measurement[found.outcome == "measured"].values.tolist() == ["state_size"]
    assert all(found[name].isnull() for name in ("kappa_slope", "peak_step", "stable_rate"))
    assert not found.scale_invariant and not found.rotation_invariant
    assert "slope of steps on κ: did not converge" in titles(found)


@pytest.mark.parametrize(
    ("rule", "size"),
    [
        (optax.sgd, 0),
        (optax.adam, 2),
        (optax.amsgrad, 3),
        (partial(optax.adam, mu_dtype="bfloat16"), 1.5),
        (optax.adafactor, 2 / 1024),
        (lambda **settings: optax.lookahead(optax.sgd(**settings), 5, 0.5), 1),
    ],
)
def test_the_size_of_the_state(rule, size):
    assert Subject(rule, None).state_size == pytest.approx(size, abs=1e-5)


def needs(name):
    return optax.GradientTransformationExtraArgs(
        lambda w: (), lambda g, state, w, **extra: (-g * extra[name], state)
    )


@pytest.mark.parametrize(("name", "reads"), [("value", True), ("grad", False)])
def test_only_the_loss_counts_as_reading_the_loss(name, reads):
    assert Subject(needs(name), None).reads_loss == reads


def test_the_rate_is_known_by_what_it_does(x64):
    def rule(lr, clip, k):
        warmup = optax.linear_schedule(0.0, k, 5)
        return optax.chain(optax.clip_by_global_norm(clip), optax.sgd(warmup, momentum=lr))

    subject = Subject(rule, {"lr": ol.Decay(0.5, 0.99), "clip": 1.0, "k": ol.Log(1e-3, 1)})
    assert subject.rate == subject.swept_rate == "k" and set(subject.setting) == {"lr", "clip"}
    assert Subject(lambda lr: optax.sgd(0.1, lr), {"lr": ol.Decay(0.5, 0.99)}).rate is None


def test_other_settings_stay_at_their_defaults_where_the_space_has_them():
    space = {"learning_rate": [0.1, 1.0], "b1": ol.Decay(0, 0.99), "b2": ol.Linear(0.5, 0.7)}
    subject = Subject(optax.adam, space | {"nesterov": [True, False], "eps": 1e-3})
    assert subject.setting == {"b1": 0.9, "b2": pytest.approx(0.6), "nesterov": False, "eps": 1e-3}


def forgetful(learning_rate):
    optax.sgd(learning_rate)


@pytest.mark.parametrize(
    ("factory", "space", "words"),
    [
        (lambda learning_rate, beta: optax.sgd(learning_rate, beta), None, "needs `beta`"),
        (lambda lr: optax.sgd(lr), None, "needs `lr`"),
        (optax.sgd, {"momentum": ol.Decay(0.5, 0.99)}, "needs `learning_rate`"),
        (optax.sgd, {"learning_rate": 0.1, "momentun": 0.9}, "Did you mean 'momentum'"),
        (optax.sgd(0.1), {"learning_rate": 0.1}, "Pass a factory"),
        (optax.sgd, ol.Log(0.1, 1), "must be a dict"),
        (forgetful, None, "`forgetful` factory must return a GradientTransformation.*NoneType"),
        ("adam", None, "must be a GradientTransformation"),
        ({"a": optax.sgd}, None, "one optimizer"),
        (lambda probe_top: optax.sgd(probe_top), {"probe_top": 0.1}, "Rename"),
        (optax.masked(optax.sgd(0.1), {"bias": True}), None, "one float64 matrix.*each part"),
    ],
)
def test_bad_input_is_refused_before_any_run(factory, space, words, computed):
    with pytest.raises((TypeError, ValueError), match=words):
        ol.check(factory, space)
    assert computed.runs == 0
