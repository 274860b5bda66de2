"""Does √κ need to know κ? No: a search finds it, and beats the textbook's setting."""

import dataclasses
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import optlab_jax as ol

ANSWER = """
Polyak's formula needs the condition number κ, which nobody knows. A search over the rate and β
that sees only how many steps a run took finds the same law: the steps grow as √κ, and β follows
the formula's. It also needs fewer steps than the formula, which is best only in the limit of an
ever smaller tolerance.

The law holds on real data. In logistic regression the penalty bounds κ, and with settings from
that bound gradient descent needs κ steps and Nesterov's method √κ. The curvature near the minimum
is far below its bound, and a search finds that too.
"""
RULES = """
heavy ball  m ← β·m + g;  w ← w − η·m
Polyak      η = 4/(√κ + 1)²,  β = ((√κ − 1)/(√κ + 1))²
searched    η from 1e-5 to 1 and β from 0 to 0.999, for the fewest steps on seeds of their own
real data   gradient descent: η = 1/κ;  Nesterov: η = 1/κ,  β = (√κ − 1)/(√κ + 1)
"""
SPACE = {"learning_rate": ol.Log(1e-5, 1.0), "momentum": ol.Decay(0.0, 0.999)}
TOL = 1e-4


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    kappas: int = 13
    """How many condition numbers of the quadratic, from 10 to 1e4."""
    seeds: int = 256
    """How many starting points are reported at each."""
    penalties: tuple[float, ...] = (1e2, 2e2, 5e2, 1e3, 2e3, 5e3, 1e4)
    """The values of κ that the penalty gives logistic regression."""
    real_seeds: int = 32
    """How many starting points are reported at each of those."""
    first_seed: int = 0
    """Where the seeds start. It seeds the searches too."""


QUICK = Sizes(kappas=7, seeds=64, penalties=(1e2, 5e2, 2.5e3), real_seeds=6)


def _quadratic(sizes: Sizes) -> dict[str, xr.Dataset]:
    problem, kappas = ol.problems.quadratic, {"kappa": np.logspace(1, 4, sizes.kappas)}
    rules: dict[str, Any] = {
        "seeds": sizes.first_seed + np.arange(sizes.seeds),
        "steps": 5000,
        "tol": TOL,
    }
    return {
        "searched": ol.tune(
            problem, ol.sgd, SPACE, over=kappas, search_seed=sizes.first_seed, **rules
        ),
        "polyak": ol.sweep(
            problem, lambda kappa: ol.sgd(**ol.theory.polyak(kappa)), kappas, **rules
        ),
    }


def _logistic(sizes: Sizes) -> dict[str, xr.Dataset]:
    problem, kappas = (
        ol.problems.logistic,
        {"kappa": np.array(sizes.penalties, float), "spread": 0.1},
    )
    rules: dict[str, Any] = {"seeds": sizes.first_seed + np.arange(sizes.real_seeds), "tol": TOL}
    formulas = {
        "gd": lambda kappa: ol.sgd(1 / kappa),
        "nesterov": lambda kappa: ol.sgd(**ol.theory.nesterov(kappa)),
    }
    slowest = max(sizes.penalties) * np.log(1 / TOL)
    return {
        "real_searched": ol.tune(
            problem, ol.sgd, SPACE, over=kappas, steps=2000, search_seed=sizes.first_seed, **rules
        ),
        "real_formulas": ol.sweep(problem, formulas, kappas, steps=int(2 * slowest), **rules),
    }


def run(sizes: Sizes) -> xr.DataTree:
    with jax.enable_x64(True):
        return ol.results.combine(**_quadratic(sizes), **_logistic(sizes))


def _steps(result: xr.DataTree, part: str) -> xr.DataArray:
    return ol.stats.ranked(ol.results.part(result, part), "steps")


def _recurrence(kappa: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The exact steps at the best of a fine grid of settings around Polyak's, and at Polyak's."""
    k = kappa.values[:, None, None]
    momentum = np.maximum(1 - np.geomspace(2, 5, 24)[:, None] / (k**0.5 + 1), 0)
    rate = np.linspace(0.8, 1, 9) * (1 + momentum**0.5) ** 2 / k
    curvatures = ol.problems.spectrum(k)
    best = ol.theory.steps(curvatures, TOL, rate, momentum).min(axis=(1, 2))
    polyak = ol.theory.steps(curvatures, TOL, **ol.theory.polyak(k)).ravel()
    return kappa.copy(data=best), kappa.copy(data=polyak)


def _slope(values: xr.DataArray) -> float:
    """Of one number at each κ."""
    return ol.stats.slope(values.expand_dims("seed"), "kappa").value


def _over_kappa(ratio: xr.DataArray) -> ol.stats.Estimate:
    return ol.stats.centre(ratio.mean("kappa", skipna=False))


def claims(result: xr.DataTree) -> list[ol.Claim]:
    searched, polyak, real, formulas = (
        _steps(result, part) for part in ("searched", "polyak", "real_searched", "real_formulas")
    )
    best, textbook = _recurrence(searched["kappa"])
    converged = np.isfinite(searched).all("seed")
    forgetting = 1 - ol.results.part(result, "searched")["momentum"].where(converged)
    forgetting /= 1 - ol.theory.polyak(best["kappa"].values)["momentum"]
    local = ol.results.part(result, "real_searched")["condition_number"]
    gd, nesterov = (formulas.sel(optimizer=name) for name in ("gd", "nesterov"))
    # At a rate of 1/κ, Nesterov's roots are repeated along the flattest direction, as Polyak's are.
    flattest = ol.theory.steps([1.0], TOL, **ol.theory.nesterov(real["kappa"].values))
    return [
        ol.Claim.near(
            "searched heavy ball: slope of log steps on log κ",
            0.5,
            ol.stats.slope(searched, "kappa"),
            within=0.04,
        ),
        ol.Claim.near(
            "its steps ÷ the exact recurrence's at the best setting",
            1,
            _over_kappa(searched / best),
            within=0.12,
        ),
        ol.Claim.near(
            "its steps ÷ those at Polyak's setting",
            (best / textbook).mean(),
            _over_kappa(searched / polyak.where(np.isfinite(polyak))),
            within=0.1,
        ),
        ol.Claim.below(
            "the factor, either way, between its 1 − β and Polyak's",
            1.3,
            ol.stats.centre(np.maximum(forgetting, 1 / forgetting)),
        ),
        ol.Claim.near(
            "logistic regression, gradient descent: slope",
            1,
            ol.stats.slope(gd, "kappa"),
            within=0.06,
        ),
        ol.Claim.near(
            "logistic regression, Nesterov: slope",
            _slope(real["kappa"].copy(data=flattest)),
            ol.stats.slope(nesterov, "kappa"),
            within=0.06,
        ),
        ol.Claim.near(
            "logistic regression, searched: slope, against half that of κ at the minimum",
            _slope(local.isel(seed=0, drop=True)) / 2,
            ol.stats.slope(real, "kappa"),
            within=0.1,
        ),
    ]


def figure(result: xr.DataTree) -> Figure:
    fig, (left, middle, right) = ol.plots.panels(3)
    found, formulas = ol.results.part(result, "searched"), _steps(result, "real_formulas")
    lines = [
        (left, "fixed_momentum", "Polyak's formula", _steps(result, "polyak")),
        (left, "heavy_ball", "searched", _steps(result, "searched")),
        (right, "gd", "gradient descent, η = 1/κ", formulas.sel(optimizer="gd")),
        (right, "nesterov", "Nesterov's formula", formulas.sel(optimizer="nesterov")),
        (right, "heavy_ball", "heavy ball, searched", _steps(result, "real_searched")),
    ]
    for ax, look, name, steps in lines:
        label = f"{name}: slope {ol.stats.slope(steps, 'kappa').value:.2f}"
        ol.plots.spread(ax, steps, "kappa", **ol.plots.style(look) | {"label": label})
    kappa = found["kappa"]
    for predicted in _recurrence(kappa):
        ol.plots.prediction(left, kappa, predicted, "exact recurrence")
    points = ol.plots.style("heavy_ball") | {"linestyle": "", "label": "searched"}
    middle.plot(kappa, 1 - found["momentum"], **points)
    textbook = ol.theory.polyak(kappa.values)["momentum"]
    ol.plots.prediction(middle, kappa, 1 - textbook, "Polyak's formula")
    steps_to = "steps to 10⁻⁴ of the first distance"
    ol.plots.label(left, "A search finds √κ", "condition number κ", steps_to, "xy")
    ol.plots.label(middle, "It lands near Polyak's β", "condition number κ", "1 − β", "xy")
    ol.plots.label(right, "Logistic regression", "κ, as the penalty bounds it", steps_to, "xy")
    right.margins(y=0.25)
    for ax in (left, middle):
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.tick_params(axis="y", which="minor", labelleft=False)
    return fig
