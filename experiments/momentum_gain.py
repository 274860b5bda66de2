"""How does momentum work? Steady gradients add up, and oscillating ones cancel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import optlab_jax as ol

ANSWER = """
Momentum is a low-pass filter. It amplifies a gradient that keeps its sign by 1/(1 − β), and damps
one that alternates to 1/(1 + β). In a valley, the gradient along the floor is steady and the one
across it alternates, so momentum speeds up exactly the direction that is slow.

Polyak's setting is the best on a quadratic, and safe only there. On a strongly convex function
whose curvature changes, it can cycle for ever. Nesterov's setting converges on all of them.
"""
RULES = """
m ← β·m + g;  w ← w − η·m        gain at frequency ω:  1/|1 − β·e^(−iω)|
"""
VALLEY_KAPPA = 50.0
CYCLE = (-1.80245, 0.64653, 2.11592)  # Lessard, Recht and Packard, 2016


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    frequencies: int = 60
    """How many frequencies, up to π."""
    steps: int = 3000
    """How long each probe runs before its gain is read."""


QUICK = Sizes(frequencies=20, steps=1500)


def _probe(frequency: float) -> ol.Problem:
    metrics = {"gain": lambda params, opt_state: ol.readings(opt_state)["update_norm"]}
    return dataclasses.replace(ol.problems.sinusoid(frequency), metrics=metrics)


def run(sizes: Sizes) -> xr.DataTree:
    frequencies = np.append(0.0, np.geomspace(0.003, np.pi, sizes.frequencies))
    with jax.enable_x64(True):
        gain = ol.sweep(
            _probe,
            lambda momentum: ol.monitor(ol.sgd(1.0, momentum)),
            {"momentum": [0.5, 0.9, 0.99], "frequency": frequencies},
            seeds=1,
            steps=sizes.steps,
        )
        valley = dataclasses.replace(
            ol.problems.quadratic(VALLEY_KAPPA, dim=2),
            init=lambda key: jnp.array([-10.0, 1.0]),
            metrics={"x": lambda w: w[0], "y": lambda w: w[1]},
        )
        descents = {"gd": ol.theory.gradient_descent, "heavy_ball": ol.theory.polyak}
        tuned = {name: ol.sgd(**setting(VALLEY_KAPPA)) for name, setting in descents.items()}
        paths = ol.sweep(valley, tuned, seeds=1, steps=1000, tol=1e-3, record_every=1)
        momenta = {"heavy_ball": ol.theory.polyak, "nesterov": ol.theory.nesterov}
        tuned = {name: ol.sgd(**setting(25)) for name, setting in momenta.items()}
        cycle = ol.sweep(ol.problems.lessard(), tuned, seeds=1, steps=300, record_every=1)
    return ol.results.combine(gain=gain, valley=paths, cycle=cycle)


def _part(result: xr.DataTree, name: str) -> xr.Dataset:
    return ol.results.part(result, name).isel(seed=0)


def _theory(gain: xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(ol.theory.gain, gain["momentum"], gain["frequency"])


def claims(result: xr.DataTree) -> list[ol.Claim]:
    gain = _part(result, "gain")["gain"]
    steady, alternating = gain.sel(momentum=0.9).isel(frequency=[0, -1])
    steps = ol.stats.ranked(ol.results.part(result, "valley"), "steps").isel(seed=0)
    x = _part(result, "cycle")["x_history"]
    off_cycle = np.abs(np.sort(x.sel(optimizer="heavy_ball")[-3:]) - CYCLE).max()
    miss = abs(gain / _theory(gain) - 1).max(skipna=False)
    return [
        ol.Claim.near("β = 0.9: gain on a steady gradient", 10, steady, within=0.01),
        ol.Claim.near("β = 0.9: gain on an alternating one", 1 / 1.9, alternating, within=0.001),
        ol.Claim.below("largest relative gap from 1/|1 − β·e^(−iω)|", 1e-4, miss),
        ol.Claim.above(
            "in the valley, gd's steps over heavy ball's: half of √κ or more",
            VALLEY_KAPPA**0.5 / 2,
            steps.sel(optimizer="gd") / steps.sel(optimizer="heavy_ball"),
        ),
        ol.Claim.below("Polyak's setting ends in the known 3-cycle: distance", 1e-4, off_cycle),
        ol.Claim.below(
            "Nesterov's converges there: |x|", 1e-9, abs(x.sel(optimizer="nesterov")[-1])
        ),
    ]


def figure(result: xr.DataTree) -> Any:
    fig, (left, middle, right) = ol.plots.panels(3)
    gain = _part(result, "gain")["gain"].isel(frequency=slice(1, None))
    for beta, marker in zip(gain["momentum"].values[::-1], "s^o", strict=True):
        look = {"marker": marker, "linestyle": "", "label": f"β = {beta}", "alpha": beta}
        left.plot(gain["frequency"], gain.sel(momentum=beta), **ol.plots.style("heavy_ball") | look)
    ol.plots.prediction(left, gain["frequency"], _theory(gain).T, None)
    ol.plots.prediction(left, [], [])
    ol.plots.label(left, "A low-pass filter", "frequency ω (radians a step)", "gain", "xy")

    valley, cycle = _part(result, "valley"), _part(result, "cycle")
    x, y = np.meshgrid(np.linspace(-10.5, 2, 99), np.linspace(-3, 3.6, 99))
    middle.contour(x, y, np.sqrt(x**2 + VALLEY_KAPPA * y**2), 8, colors="0.85", linewidths=0.7)
    for name in valley["optimizer"].values:
        own = valley.sel(optimizer=name)
        look = {
            "linewidth": 0.8,
            "markersize": 2.5,
            "label": f"{name}: {own['steps'].item()} steps",
        }
        middle.plot(own["x_history"], own["y_history"], **ol.plots.style(name) | look)
    middle.grid(False)
    ol.plots.label(
        middle, f"A valley with κ = {VALLEY_KAPPA:g}", "flat direction", "steep direction"
    )

    for name in cycle["optimizer"].values:
        path = cycle["x_history"].sel(optimizer=name, step=slice(0, 30))
        right.plot(path["step"], path, **ol.plots.style(name) | {"linewidth": 1})
    ol.plots.label(right, "Off a quadratic, Polyak's setting cycles", "step", "x", ncols=2)
    return fig
