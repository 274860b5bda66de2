"""What the figures draw is read back from them, and held against the runs."""

import dataclasses
import io
import json

import numpy as np
import pytest
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh

import optlab_jax as ol
from optlab_jax.plots import scales

HOSTILE = "_$\\oops$"
RATES = [0.001, 0.01, 0.1, 1.0]


def made(loss, status=None, **axes):
    """A sweep's result with these final losses, of which NaN has diverged."""
    dims, loss = (*axes, "seed"), np.asarray(loss, float)
    status = np.where(np.isnan(loss), "diverged", "max_steps") if status is None else status
    values = {"final_loss": loss, "status": status, "steps": np.full(loss.shape, 10)}
    coords = axes | {"seed": np.arange(loss.shape[-1])}
    return xr.Dataset({name: (dims, x) for name, x in values.items()}, coords)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def crosses(ax):
    return {(x, y) for line in ax.lines if line.get_marker() == "x" for x, y in line.get_xydata()}


def render(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return figure


@pytest.fixture(scope="module")
def valley():
    problem = dataclasses.replace(ol.problems.quadratic(9.0, 2), metrics={"w": lambda w: w})
    result = ol.sweep(
        problem, ol.sgd, {"learning_rate": [0.1, 0.2, 9.0]}, seeds=5, steps=60, tol=0.01,
        record_every=4, progress=False,
    )  # fmt: skip
    return problem, result


def test_a_spread_goes_on_while_any_run_does():
    n = np.nan
    values = [[9, 5, n, n, n], [8, 6, 4, n, n], [7, 7, 6, 1, n]]
    ax = ol.plots.panels()[1][0]
    ol.plots.spread(ax, xr.DataArray(values, {"seed": [0, 1, 2], "step": range(5)}), "step")
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [8, 6, 5, 4, n])


def test_a_band_with_a_failed_run_leaves_the_panel_and_does_not_stretch_it():
    values = xr.DataArray([[1, 1], [2, 2], [3, np.nan]], {"seed": [0, 1, 2], "kappa": [1, 2]})
    ax = ol.plots.panels()[1][0]
    ol.plots.spread(ax, values, "kappa")
    assert ax.lines[0].get_ydata().tolist() == [2, 2]
    assert ax.get_ylim()[1] < 4 < ax.collections[0].get_paths()[0].vertices[:, 1].max()


def test_curves_hold_a_stopped_run_at_its_final_value(valley):
    result = valley[1]
    ax = render(ol.plots.curves(result)).axes[0]
    assert legend(ax)[::2] == ["learning rate = 0.1", "learning rate = 9 (5 of 5 diverged)"]
    own, drawn = result.sel(learning_rate=0.1), ax.lines[0].get_ydata()
    assert len(set(own.steps.values)) > 1 and np.isfinite(drawn).all()
    assert drawn[[0, -1]].tolist() == [np.median(own.loss[:, 0]), np.median(own.final_loss)]
    assert ax.get_ylim()[1] == pytest.approx(100 * own.loss.max().item())


def test_curves_against_an_axis_rank_failed_runs_last_and_mark_them():
    n = np.nan
    result = made([[3, 4, 5], [1, 2, n], [0, n, n], [n, n, n]], learning_rate=RATES)
    ax = ol.plots.curves(result.isel(learning_rate=[2, 0, 3, 1])).axes[0]
    assert ax.lines[0].get_xydata().T.tolist() == [RATES, [4, 2, np.inf, np.inf]]
    assert {x for x, _ in crosses(ax)} == set(RATES[1:]) and ax.get_xscale() == "log"
    accuracy = ol.plots.curves(result.assign(val_acc=result.final_loss), "val_acc").axes[0]
    assert accuracy.lines[0].get_ydata().tolist() == [4, 1, -np.inf, -np.inf]


def test_a_heat_map_has_each_median_in_its_cell():
    loss = np.arange(1.0, 13).reshape(4, 3, 1) + np.array([-0.5, 0, 0.5])
    loss[3, 0], loss[1, 2, 2] = np.nan, np.nan
    result = made(loss, learning_rate=RATES, momentum=[0.0, 0.9, 0.99])
    ax = ol.plots.heatmap(result).axes[0]
    (mesh,) = (each for each in ax.collections if isinstance(each, QuadMesh))
    right = ScalarMappable(cmap="viridis_r").to_rgba(np.arange(1.0, 13).reshape(4, 3))
    right[3, 0] = (0.62, 0.62, 0.62, 1)
    np.testing.assert_allclose(mesh.get_array(), right.swapaxes(0, 1))
    np.testing.assert_allclose(mesh.get_coordinates()[0, :, 0], 10 ** np.arange(-3.5, 1))
    assert crosses(ax) == {(0.01, 0.99)} and legend(ax) == ["most diverged", "some failed"]


def test_a_heat_map_takes_the_best_of_further_axes_and_has_one_scale():
    loss = np.arange(1.0, 37).reshape(2, 3, 2, 3, 1)
    result = made(loss, optimizer=["gd", HOSTILE], a=[1, 2, 3], b=[0, 1], c=["x", "y", HOSTILE])
    first, _, bar = render(ol.plots.heatmap(result)).axes
    assert first.get_title("left") == "gradient descent, lowest over b"
    assert bar.get_ylim() == pytest.approx((loss[:, :, 0].min(), loss[:, :, 0].max()))


def test_ticks_name_values_that_a_reader_can_use():
    result = made(np.ones((2, 3, 1)), kind=["a", "b"], momentum=[0.0, 0.4, 0.8])
    ax = ol.plots.heatmap(result).axes[0]
    ticks = [[tick.get_text() for tick in x] for x in (ax.get_xticklabels(), ax.get_yticklabels())]
    assert ticks == [["a", "b"], ["0", "0.4", "0.8"]]
    ax = ol.plots.panels()[1][0]
    ax.plot([0.015, 0.12], [1, 2])
    ol.plots.label(ax, "", "", "", log="x")
    assert {"0.02", "0.05", "0.1"} <= {tick.get_text() for tick in ax.get_xticklabels()}


def test_paths_follow_the_recurrence_to_where_each_run_stopped(valley):
    problem, result = valley
    ax = render(ol.plots.paths(result, problem, seed=3)).axes[0]
    run = result.sel(learning_rate=0.2, seed=3)
    steps = np.minimum(result.step.values, run.steps.item())[:, None]
    right = run.w_history[0].values * (1 - 0.2 * np.array([1, 9])) ** steps
    np.testing.assert_allclose(ax.lines[1].get_xydata(), right, rtol=1e-4)
    assert legend(ax)[1:3] == [
        f"learning rate = 0.2: {run.steps.item()} steps",
        "learning rate = 9: diverged",
    ]
    contours = ax.collections[0]
    x, y = contours.get_paths()[5].vertices.T
    np.testing.assert_allclose((x**2 + 9 * y**2) / 2, contours.levels[5], rtol=0.01)


def table(points):
    a, b = np.random.default_rng(0).random((2, points))
    return made(a[:, None], point=range(points)).assign_coords(a=("point", a), b=("point", b))


@pytest.mark.parametrize(
    ("result", "labels"),
    [
        (made([np.nan]), ("", "final loss")),
        (made([[1.0], [2.0]], optimizer=["adam", HOSTILE]), ("", "final loss")),
        (made([[1.0, 0.0], [2.0, np.nan]], kind=["a", HOSTILE]), ("kind", "final loss")),
        (made(np.full((2, 4, 2), np.nan), flag=[True, False], b1=RATES), ("flag", "β₁")),
        (made(np.ones((1, 4, 1)), dim=[3], eps=[0, 1e-8, 1e-4, 1]), ("ε", "final loss")),
        (table(30), ("a", "b")),
    ],
)
def test_any_sweep_has_a_figure(result, labels):
    ax = render(ol.plots.sweep(result)).axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == labels


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (RATES, "Log"),
        ([4, 16, 64], "Log"),
        ([0, 0.9, 0.99, 0.999], "Decay"),
        ([0.1, 0.3, 0.5, 0.7, 0.9], "Linear"),
        ([0, 1e-4, 1e-3, 1e-2], "choice"),
        (["a", "b", "c"], "choice"),
    ],
)
def test_an_axis_gets_the_scale_on_which_it_is_even(values, kind):
    assert scales.kind_of(np.array(values)) == kind


def searched(kind="search", tuning_metric="final_loss"):
    """Five trials at each of two κ: sound, best, stopped early, failed, and padding."""
    settings = [{"b1": b1, "kind": k} for b1, k in ((0.5, "a"), (0.9, HOSTILE), (0.99, "a"))]
    texts = [*map(json.dumps, [*settings, {"b1": 0.999, "kind": "a"}]), ""]
    space = {"b1": ["Decay", 0.0, 0.999], "kind": ["choice", "a", HOSTILE]}
    attrs = {"kind": kind, "metric": "final_loss", "tuning_metric": tuning_metric, "steps": 9}
    over = "kappa", "trial"
    return (
        made([[1.0, 2.0], [np.nan, np.nan]], kappa=[10.0, 100.0])
        .assign_attrs(attrs, higher_is_better=0, space=json.dumps(space))
        .assign(
            setting=("kappa", [texts[1], ""]),
            trial_setting=(over, [texts] * 2),
            trial_score=(over, [[3, 1, 4, np.nan, np.nan], [np.nan] * 5]),
            trial_failed=(over, [[0, 0, 0, 1, np.nan], [1, 1, 1, 1, np.nan]]),
            trial_steps=(over, [[5, 5, 4, 4, np.nan]] * 2),
        )
    )


@pytest.mark.parametrize("metric", ["final_loss", "steps"])
def test_a_search_shows_each_trial_as_what_it_was(metric):
    decay, choice = render(ol.plots.search(searched("search", metric).sel(kappa=10))).axes
    early, whole, best, failed = (line.get_xydata().tolist() for line in decay.lines[:4])
    assert (early, whole, best) == ([[0.99, 4]], [[0.5, 3], [0.9, 1]], [[0.9, 1]])
    assert decay.lines[0].get_markerfacecolor() == "none" and failed[0][0] == 0.999
    places = decay.xaxis.get_transform().transform([0, 0.9, 0.99])
    np.testing.assert_allclose(np.diff(places), 1)
    assert choice.lines[2].get_xydata().tolist() == [[1, 1]]


def test_over_shows_the_best_values_and_names_none_where_all_failed():
    axes = render(ol.plots.search(searched())).axes
    np.testing.assert_array_equal(axes[1].lines[0].get_ydata(), [0.9, np.nan])
    assert axes[-1].texts[0].get_text() == "Every trial failed."
    both = searched("comparison").expand_dims(optimizer=["adam", HOSTILE])
    score, rate = render(ol.plots.comparison(both)).axes
    assert score.lines[0].get_ydata().tolist() == [1, np.inf] and legend(rate)[0] == "Adam"
    assert rate.lines[1].get_ydata()[0] == 0.9
    for kappa, marked in ((10, 1), (100, 4)):
        trials = render(ol.plots.comparison(both.sel(kappa=kappa))).axes[-1]
        assert len({x for x, _ in crosses(trials)}) == marked


def test_an_interval_without_an_end_is_not_drawn_as_none():
    ax = ol.plots.panels()[1][0]
    ol.plots.estimates(ax, [1, 2], [(5, 4, np.inf), (np.inf, 3, np.inf)])
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 4], [1, 5]]
    assert [arrow.xy for arrow in ax.texts] == [(1, 5)]


def test_optimizers_that_share_a_look_differ_when_drawn_together():
    names = ["sgd", "heavy_ball", "mine", "adam"]
    looks = [ol.plots.style(name, names) for name in names]
    assert len({look["color"] for look in looks}) == 4
    assert [look["label"] for look in looks] == ["SGD", "heavy ball", "mine", "Adam"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda r: ol.plots.heatmap(r), "needs two axes that vary"),
        (lambda r: ol.plots.curves(r, "final_los"), "Did you mean 'final_loss'"),
        (lambda r: ol.plots.curves(r, x="rate"), "do not vary in 'rate'"),
        (lambda r: ol.plots.curves(r.final_loss), "whole Dataset"),
        (lambda r: ol.plots.curves(r.drop_dims("step"), x="step"), "record_every"),
        (lambda r: ol.plots.curves(table(30)), "30 lines"),
        (lambda r: ol.plots.paths(r, ol.problems.quadratic(2.0)), "this has 16"),
        (lambda r: ol.plots.paths(r, sum, "steps"), "array of two numbers"),
        (lambda r: ol.plots.paths(r, sum, seed=9), "seed 9"),
        (lambda r: ol.plots.search(r), "result of `tune`"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_remedy(valley, draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(valley[1])
