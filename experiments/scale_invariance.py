"""What does Adam fix? The scale of each coordinate, but not their coupling."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

import optlab_jax as ol

ANSWER = """
Adam divides each coordinate's step by the size of that coordinate's own gradient, so multiplying
a gradient by a constant changes nothing, until the gradient nears ε. If the Hessian is diagonal,
that removes the condition number altogether. Rotate the same Hessian, and the ill conditioning is
spread over all coordinates, where no diagonal scaling can reach it.

Momentum does not notice the rotation, and needs √κ steps either way. So the two fix different
problems. On real data, Adam leads on unscaled features, and not once they are standardised.
"""
RULES = """
m ← β₁·m + (1 − β₁)·g      m̂ = m/(1 − β₁ᵗ)
v ← β₂·v + (1 − β₂)·g²     v̂ = v/(1 − β₂ᵗ)      w ← w − η·m̂/(√v̂ + ε)
"""
DIM = 4  # of the quadratic whose path is followed
DATA = ("unscaled", "standardised")


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    kappas: int = 11
    """How many condition numbers, from 10 to 1e6."""
    rates: int = 17
    """How many rates each optimizer is tuned over."""
    seeds: int = 32
    """How many seeds are reported."""
    wine_steps: int = 3000
    """The length of each run on real data."""


QUICK = Sizes(kappas=6, seeds=16)


def _rescaled(scale: float) -> optax.GradientTransformation:
    factors = scale * 10.0 ** jnp.arange(DIM)
    return optax.chain(optax.stateless(lambda grads, _: factors * grads), ol.adam(0.01))


def _paths(sizes: Sizes) -> xr.Dataset:
    coordinates = {f"w{i}": lambda w, i=i: w[i] for i in range(DIM)}
    problem = dataclasses.replace(ol.problems.quadratic(10.0, DIM), metrics=coordinates)
    optimizers = {"plain": ol.adam(0.01), "rescaled": _rescaled}
    axes = {"scale": np.logspace(-14, 4, 19)}
    return ol.sweep(problem, optimizers, axes, seeds=sizes.seeds, steps=100, record_every=10)


def _quadratics(sizes: Sizes) -> dict[str, xr.Dataset]:
    def sweep(optimizer: Any, seeds: Any, **more: Any) -> xr.Dataset:
        axes = {"rotated": [False, True], "kappa": np.logspace(1, 6, sizes.kappas), **more}
        return ol.sweep(ol.problems.quadratic, optimizer, axes, seeds=seeds, steps=20_000, tol=1e-3)

    adam = sweep(
        lambda learning_rate: ol.adam(learning_rate, eps=1e-12),
        seeds=2 * sizes.seeds,
        learning_rate=np.logspace(-3, 1, sizes.rates),
    )
    # The second half of the seeds chooses the rate, and the first is reported.
    tuning = ol.stats.ranked(adam, "steps").isel(seed=slice(sizes.seeds, None))
    best = ol.stats.quantile(tuning, 0.5).argmin("learning_rate")
    return {
        "adam": adam.isel(learning_rate=best, seed=slice(sizes.seeds)).reset_coords(),
        "heavy_ball": sweep(lambda kappa: ol.sgd(**ol.theory.polyak(kappa)), sizes.seeds),
    }


def _wine(sizes: Sizes, standardised: bool) -> xr.Dataset:
    data = ol.problems.wine(standardised=standardised)
    optimizers = {
        "sgd": (ol.sgd, {"learning_rate": np.logspace(-7, 0, sizes.rates), "momentum": 0.9}),
        "adam": (ol.adam, {"learning_rate": np.logspace(-5, 0, sizes.rates)}),
    }
    problem = ol.from_flax(ol.networks.MLP([64, 3]), *data, batch_size=32)
    # Tuned for the loss: among 38 validation wines, accuracy moves in steps of 2.6 points.
    return ol.compare(
        problem,
        optimizers,
        seeds=sizes.seeds,
        steps=sizes.wine_steps,
        metric="validation_loss",
        show=False,
    )


def run(sizes: Sizes) -> xr.DataTree:
    with jax.enable_x64(True):
        exact = {"paths": _paths(sizes), **_quadratics(sizes)}
    return ol.results.combine(**exact, **{n: _wine(sizes, n == "standardised") for n in DATA})


def _departure(result: xr.DataTree) -> xr.DataArray:
    """How far the rescaled path ever gets from the plain one."""
    w = ol.results.part(result, "paths")[[f"w{i}_history" for i in range(DIM)]].to_dataarray()
    gap = abs(w.sel(optimizer="rescaled") - w.sel(optimizer="plain"))
    return gap.fillna(np.inf).max(["variable", "step"])


def _steps(result: xr.DataTree, name: str, rotated: bool) -> xr.DataArray:
    return ol.stats.ranked(ol.results.part(result, name), "steps").sel(rotated=rotated)


def _accuracy(result: xr.DataTree, data: str, name: str) -> xr.DataArray:
    runs = ol.results.part(result, data).sel(optimizer=name)
    return 100 * ol.stats.ranked(runs, "test_accuracy", higher_is_better=True)


def claims(result: xr.DataTree) -> list[ol.Claim]:
    departure = _departure(result)
    adam, ball = ([_steps(result, n, r) for r in (False, True)] for n in ("adam", "heavy_ball"))
    lead = {d: ol.stats.paired(*(_accuracy(result, d, n) for n in ("adam", "sgd"))) for d in DATA}

    def cost_of_rotation(steps: list[xr.DataArray]) -> Any:
        diagonal, rotated = (x.sel(kappa=1e4, method="nearest") for x in steps)
        return ol.stats.bootstrap(rotated / diagonal, np.median)

    return [
        ol.Claim.below(
            "gradients times 1 to 1e7 move Adam's path by",
            1e-4,
            departure.sel(scale=slice(1, None)).max(),
        ),
        ol.Claim.above(
            "gradients far below ε move it by", 0.1, ol.stats.centre(departure.isel(scale=0))
        ),
        ol.Claim.near(
            "Adam, diagonal Hessian: slope on κ", 0, ol.stats.slope(adam[0], "kappa"), 0.02
        ),
        ol.Claim.above("rotation multiplies Adam's steps at κ = 1e4 by", 3, cost_of_rotation(adam)),
        ol.Claim.near("and heavy ball's by", 1, cost_of_rotation(ball), within=0.15),
        ol.Claim.above("unscaled wine: Adam's lead in points of accuracy", 0, lead["unscaled"]),
        ol.Claim.near("standardised wine: Adam's lead", 0, lead["standardised"], within=2),
    ]


def figure(result: xr.DataTree) -> Any:
    fig, (left, middle, right) = ol.plots.panels(3)
    ol.plots.spread(left, _departure(result), "scale", **ol.plots.style("adam"))
    ol.plots.prediction(left, [1e-8] * 2, [1e-9, 2], "ε")
    ol.plots.label(
        left,
        "Adam ignores scale, down to ε",
        "smallest factor on the gradient",
        "distance from the unscaled path",
        "xy",
    )
    for name in ("adam", "heavy_ball"):
        for rotated in (False, True):
            look = {
                "label": f"{name}, {'rotated' if rotated else 'diagonal'}",
                "linewidth": 1.5 - 0.7 * rotated,
            }
            look |= {"markerfacecolor": "white", "markersize": 6} if rotated else {}
            ol.plots.spread(
                middle, _steps(result, name, rotated), "kappa", **ol.plots.style(name) | look
            )
    ol.plots.label(
        middle, "Two different cures", "condition number κ", "steps to 1e-3, up to 20,000", "xy"
    )
    for shift, name in ((-0.07, "sgd"), (0.07, "adam")):
        scores = [ol.stats.centre(_accuracy(result, data, name)) for data in DATA]
        ol.plots.estimates(
            right, np.arange(2) + shift, scores, **ol.plots.style(name) | {"linestyle": ""}
        )
    right.set(xticks=[0, 1], xticklabels=DATA, xlim=(-0.5, 1.5))
    ol.plots.label(right, "Wine, both tuned", "features", "test accuracy (%)", loc="lower right")
    return fig
