"""What does momentum fix? It turns κ steps into √κ."""

import dataclasses
import functools
import json

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import optlab_jax as ol

ANSWER = """
Gradient descent must keep its rate below 2 over the steepest curvature, so it crawls along the
flattest direction, and its steps grow in proportion to the condition number κ. Momentum cuts that
to √κ, but only if β is tuned to κ. A fixed β buys a constant factor of at most (1 + β)/(1 − β).

Heavy ball's slope lies a little above ½ because its roots are repeated, so that its error decays
as t·ρᵗ. The predictions follow the exact recurrence, which covers that.
"""
RULES = """
gradient descent  w ← w − η·g                        η = 2/(κ + 1)
heavy ball        m ← β·m + g;  w ← w − η·m          η = 4/(√κ + 1)²,  β = ((√κ − 1)/(√κ + 1))²
Nesterov          m ← β·m + g;  w ← w − η·(β·m + g)  η = 1/κ,  β = (√κ − 1)/(√κ + 1)
fixed momentum    heavy ball with β = 0.9            η = 2(1 + β)/(κ + 1)
"""
SETTINGS = {
    "gd": ol.theory.gradient_descent,
    "heavy_ball": ol.theory.polyak,
    "nesterov": ol.theory.nesterov,
    "fixed_momentum": ol.theory.fixed_momentum,
}
TITLES = {
    "gd": "gradient descent",
    "fixed_momentum": "heavy ball, β = 0.9",
    "nesterov": "Nesterov, β tuned to κ",
    "heavy_ball": "heavy ball, β tuned to κ",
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
    first_seed: int = 0
    """Where the seeds start."""


QUICK = Sizes(kappas=9, seeds=128)


def run(sizes: Sizes) -> xr.Dataset:
    kappas = np.logspace(1, 5, sizes.kappas)
    slowest = ol.theory.steps([1.0], sizes.tol, **ol.theory.gradient_descent(1e5))
    optimizers = {name: lambda kappa, f=f: ol.sgd(**f(kappa)) for name, f in SETTINGS.items()}
    with jax.enable_x64(True):
        return ol.sweep(
            ol.problems.quadratic,
            optimizers,
            {"kappa": kappas, "dim": sizes.dim},
            seeds=sizes.first_seed + np.arange(sizes.seeds),
            steps=int(2 * slowest),
            tol=sizes.tol,
        )


@functools.cache  # for the claims and the figure
def _recurrence(name: str, dim: int, tol: float, *kappas: float) -> np.ndarray:
    kappa = np.array(kappas)
    return ol.theory.steps(ol.problems.spectrum(kappa, dim), tol, **SETTINGS[name](kappa))


def _predicted(result: xr.Dataset, name: str) -> xr.DataArray:
    kappa, dim = result["kappa"], json.loads(result.attrs["fixed"])["dim"]
    return kappa.copy(data=_recurrence(name, dim, result.attrs["tol"], *kappa.values))


def _lawful(values: xr.DataArray, name: str) -> xr.DataArray:
    """Below κ = 1,442 a fixed β rings, and when a run first passes depends on its start's phase.
    Its law shows only well above."""
    return values.sel(kappa=slice(9999, None)) if name == "fixed_momentum" else values


def _title(name: str) -> str:
    return TITLES[name] + ", above κ = 10⁴" * (name == "fixed_momentum")


def _slope(curve: xr.DataArray) -> float:
    return ol.stats.slope(curve.expand_dims("seed"), "kappa").value


def claims(result: xr.Dataset) -> list[ol.Claim]:
    ranked = ol.stats.ranked(result, "steps")
    steps = {name: _lawful(ranked.sel(optimizer=name), name) for name in SETTINGS}
    theory = {name: _lawful(_predicted(result, name), name) for name in SETTINGS}
    ratios = {name: steps[name] / theory[name] for name in SETTINGS}

    def saving(steps: dict[str, xr.DataArray]) -> xr.DataArray:
        return (steps["gd"] / steps["fixed_momentum"]).isel(kappa=-1)

    return [
        *(
            ol.Claim.near(
                f"{_title(name)}: slope of log steps on log κ",
                _slope(theory[name]),
                ol.stats.slope(steps[name], "kappa"),
                within=0.01,
            )
            for name in SETTINGS
        ),
        # The recurrence starts from equal parts of each eigenvector, and a seed from random ones.
        *(
            ol.Claim.near(
                f"{_title(name)}: steps ÷ the exact recurrence's",
                1,
                ol.stats.bootstrap(ratio.mean("kappa", skipna=False), np.median),
                within=0.06,
            )
            for name, ratio in ratios.items()
        ),
        ol.Claim.below(
            "median steps at any of those κ: largest relative gap from it",
            0.1,
            max(abs(ol.stats.quantile(ratio, 0.5) - 1).max() for ratio in ratios.values()),
        ),
        ol.Claim.near(
            "the factor that β = 0.9 saves at κ = 10⁵",
            saving(theory),
            ol.stats.bootstrap(saving(steps), np.median),
            within=0.6,
        ),
        ol.Claim.near("runs that did not converge", 0, ol.stats.failed(result).sum(), within=0),
    ]


def figure(result: xr.Dataset) -> Figure:
    fig, (ax,) = ol.plots.panels(size=(6.4, 4.4))
    steps = ol.stats.ranked(result, "steps")
    for name, title in TITLES.items():
        own = steps.sel(optimizer=name)
        slope = _slope(_lawful(ol.stats.quantile(own, 0.5), name))
        label = f"{title}: slope {slope:.2f}" + " above κ = 10⁴" * (name == "fixed_momentum")
        ol.plots.spread(ax, own, "kappa", **ol.plots.style(name) | {"label": label})
    predicted = np.transpose([_predicted(result, name) for name in TITLES])
    ol.plots.prediction(ax, result["kappa"], predicted, None)
    ol.plots.prediction(ax, [], [], "exact recurrence")
    ol.plots.label(
        ax,
        "Tuned momentum turns κ into √κ",
        "condition number κ",
        f"steps until ‖w‖ falls by a factor of {1 / result.attrs['tol']:,.0f}",
        log="xy",
    )
    note = f"medians of {result.sizes['seed']} seeds; bands from the 5th to the 95th percentile"
    ax.text(0.99, 0.02, note, transform=ax.transAxes, ha="right", fontsize=8, color="0.35")
    return fig
