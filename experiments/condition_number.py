"""What does momentum fix? It turns κ steps into √κ."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np
import xarray as xr

import optlab_jax as ol

ANSWER = """
Gradient descent must keep its rate below 2 over the steepest curvature, so it crawls along the
flattest direction, and its steps grow in proportion to the condition number κ. Momentum cuts that
to √κ, but only if β is tuned to κ. A fixed β buys a constant factor of at most (1 + β)/(1 − β).

Heavy ball's slope lies a little above ½ because its roots are repeated, so that its error decays
as t·ρᵗ. The predictions follow the exact recurrence, which covers that.
"""
RULES = """
gd              w ← w − η·g                       η = 2/(κ + 1)
heavy_ball      m ← β·m + g;  w ← w − η·m         η = 4/(√κ + 1)²,  β = ((√κ − 1)/(√κ + 1))²
nesterov        m ← β·m + g;  w ← w − η·(β·m + g) η = 1/κ,  β = (√κ − 1)/(√κ + 1)
fixed_momentum  heavy ball with β = 0.9           η = 2(1 + β)/(κ + 1)
"""
SETTINGS = {
    "gd": ol.theory.gradient_descent,
    "heavy_ball": ol.theory.polyak,
    "nesterov": ol.theory.nesterov,
    "fixed_momentum": ol.theory.fixed_momentum,
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    kappas: int = 200
    """How many condition numbers, from 10 to 1e5."""
    seeds: int = 256
    """How many starting points at each."""
    dim: int = 16
    """The dimension of the quadratic."""
    tol: float = 1e-6
    """The share of its start to which ‖w‖ must fall."""


QUICK = Sizes(kappas=17, seeds=32)


def run(sizes: Sizes) -> xr.Dataset:
    kappas = np.logspace(1, 5, sizes.kappas)
    slowest = ol.theory.steps([1.0], sizes.tol, **ol.theory.gradient_descent(1e5))
    optimizers = {name: lambda kappa, f=f: ol.sgd(**f(kappa)) for name, f in SETTINGS.items()}
    with jax.enable_x64(True):
        return ol.sweep(
            ol.problems.quadratic,
            optimizers,
            {"kappa": kappas, "dim": sizes.dim},
            seeds=sizes.seeds,
            steps=int(2 * slowest),
            tol=sizes.tol,
        )


def _predicted(result: xr.Dataset, name: str) -> xr.DataArray:
    kappa = result["kappa"]
    curvatures = ol.problems.spectrum(kappa.values, json.loads(result.attrs["fixed"])["dim"])
    steps = ol.theory.steps(curvatures, result.attrs["tol"], **SETTINGS[name](kappa.values))
    return kappa.copy(data=steps)


def _lawful(values: xr.DataArray, name: str) -> xr.DataArray:
    """Below κ = 1,442 a fixed β rings, and when a run first passes depends on its start's phase.
    Its law shows only well above."""
    return values.sel(kappa=slice(9999, None)) if name == "fixed_momentum" else values


def _slope(values: xr.DataArray, name: str) -> Any:
    return ol.stats.slope(_lawful(values, name), "kappa")


def claims(result: xr.Dataset) -> list[ol.Claim]:
    steps, found = ol.stats.ranked(result, "steps"), []
    predicted = {name: _predicted(result, name) for name in SETTINGS}
    for name, theory in predicted.items():
        where = " above 1e4" if name == "fixed_momentum" else ""
        slopes = (_slope(x, name) for x in (theory.expand_dims("seed"), steps.sel(optimizer=name)))
        text = f"{name}: slope of log steps on log κ{where}"
        found.append(ol.Claim.near(text, next(slopes).value, next(slopes), within=0.03))
    last = steps.isel(kappa=-1)
    factor = last.sel(optimizer="gd") / last.sel(optimizer="fixed_momentum")
    medians = ol.stats.quantile(steps, 0.5)
    gaps = (_lawful(medians.sel(optimizer=n) / t - 1, n) for n, t in predicted.items())
    miss = max(float(abs(gap).max()) for gap in gaps)
    return [
        *found,
        ol.Claim.below(
            "β = 0.9 saves at most a factor (1 + β)/(1 − β) at κ = 1e5",
            19,
            ol.stats.bootstrap(factor, np.median),
        ),
        ol.Claim.below("median steps over those κ: largest relative gap from theory", 0.15, miss),
        ol.Claim.below("runs that did not converge", 1, ol.stats.failed(result).sum()),
    ]


def figure(result: xr.Dataset) -> Any:
    fig, (ax,) = ol.plots.panels(size=(6.4, 4.4))
    steps = ol.stats.ranked(result, "steps")
    names = {
        "gd": "gradient descent",
        "fixed_momentum": "heavy ball, β = 0.9",
        "nesterov": "Nesterov, β tuned to κ",
        "heavy_ball": "heavy ball, β tuned to κ",
    }
    for name, shown in names.items():
        own = steps.sel(optimizer=name)
        where = " above κ = 10⁴" if name == "fixed_momentum" else ""
        label = f"{shown}: slope {_slope(own, name).value:.2f}{where}"
        ol.plots.spread(ax, own, "kappa", **ol.plots.style(name) | {"label": label})
    for name in names:
        ol.plots.prediction(ax, result["kappa"], _predicted(result, name), "exact recurrence")
    ol.plots.label(
        ax,
        "Tuned momentum turns κ into √κ",
        "condition number κ",
        f"steps until ‖w‖ falls to {result.attrs['tol']:g} of its start",
        log="xy",
    )
    note = f"medians of {result.sizes['seed']} seeds; bands from the 5th to the 95th percentile"
    ax.text(0.99, 0.02, note, transform=ax.transAxes, ha="right", fontsize=8, color="0.35")
    return fig
