"""How does momentum work? Steady gradients add up, and oscillating ones cancel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import optlab_jax as ol

ANSWER = """
Momentum is a low-pass filter. It amplifies a gradient that keeps its sign by 1/(1 − β), and damps
one that alternates to 1/(1 + β). In a valley, the gradient along the floor is steady and the one
across it alternates. So at gradient descent's own rate, momentum goes faster along the floor and
its swings die sooner. Its best setting spends that calm on a higher rate: it swings wider than
gradient descent, and arrives sooner still.

Polyak's setting is the best on a quadratic, and safe only there. On a strongly convex function
whose curvature changes, some starts lead it into a cycle for ever, though most do not. Nesterov's
setting converges on all such functions, from every start.
"""
RULES = """
m ← β·m + g;  w ← w − η·m        gain at frequency ω:  1/|1 − β·e^(−iω)|
"""
KAPPA, START, TOL, STEPS = 50.0, (-10.0, 1.0), 1e-3, 500  # of the valley
VALLEY = {
    "gd": ol.theory.gradient_descent(KAPPA) | {"momentum": 0.0},
    "same_rate": ol.theory.polyak(KAPPA) | ol.theory.gradient_descent(KAPPA),
    "heavy_ball": ol.theory.polyak(KAPPA),
}
TITLES = {
    "gd": "gradient descent",
    "same_rate": "heavy ball at the same rate",
    "heavy_ball": "heavy ball at its best rate",
}
CYCLE = np.array([-2208, 792, 2592]) / 1225  # from x = 3.3 (Lessard, Recht and Packard, 2016)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    frequencies: int = 60
    """How many frequencies, up to π."""
    steps: int = 3000
    """How long each probe runs before its gain is read."""
    starts: int = 1001
    """How many starts from −5 to 5 are tried for whether they cycle."""


QUICK = Sizes(frequencies=20, steps=1500, starts=201)


def _probe(frequency: float) -> ol.Problem:
    metrics = {"gain": lambda params, opt_state: ol.readings(opt_state)["update_norm"]}
    return dataclasses.replace(ol.problems.sinusoid(frequency), metrics=metrics)


def _valley() -> ol.Problem:
    return dataclasses.replace(
        ol.problems.quadratic(KAPPA, dim=2),
        init=lambda key: jnp.array(START),
        metrics={"x": lambda w: w[0], "y": lambda w: w[1]},
    )


def run(sizes: Sizes) -> xr.DataTree:
    frequencies = np.append(0.0, np.geomspace(0.003, np.pi, sizes.frequencies))
    starts = np.unique([3.3, *np.linspace(-5, 5, sizes.starts).round(9)])
    momenta = {"heavy_ball": ol.theory.polyak(25), "nesterov": ol.theory.nesterov(25)}
    with jax.enable_x64(True):
        gain = ol.sweep(
            _probe,
            lambda momentum: ol.monitor(ol.sgd(1.0, momentum)),
            {"momentum": [0.5, 0.9, 0.99], "frequency": frequencies},
            seeds=1,
            steps=sizes.steps,
        )
        valley = ol.sweep(
            _valley(), ol.sgd, list(VALLEY.values()), seeds=1, steps=STEPS, tol=TOL, record_every=1
        )
        lessard = ol.sweep(
            ol.problems.lessard,
            {name: ol.sgd(**setting) for name, setting in momenta.items()},
            {"start": starts},
            seeds=1,
            steps=300,
            record_every=1,
        )
    return ol.results.combine(
        gain=gain,
        valley=valley.rename(point="optimizer").assign_coords(optimizer=list(VALLEY)),
        cycle=lessard.sel(start=3.3),
        starts=lessard.drop_dims("step"),
    )


def _part(result: xr.DataTree, name: str) -> xr.Dataset:
    return ol.results.part(result, name).isel(seed=0)


def _theory(gain: xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(ol.theory.gain, gain["momentum"], gain["frequency"])


def _cycles(result: xr.DataTree) -> xr.DataArray:
    """For each start, whether Polyak's setting ends on the cycle."""
    end = _part(result, "starts")["x"].sel(optimizer="heavy_ball")
    return (abs(end - xr.DataArray(CYCLE)) < 1e-6).any("dim_0")


def _in_the_valley(result: xr.DataTree, name: str) -> list[ol.Claim]:
    run = _part(result, "valley").sel(optimizer=name)
    x, y = (
        w * ol.theory.path(h, STEPS, **VALLEY[name]) for h, w in zip((1, KAPPA), START, strict=True)
    )
    steps = np.argmax(np.hypot(x, y) <= TOL * np.hypot(*START))
    return [
        ol.Claim.near(f"valley, {TITLES[name]}: steps", steps, ol.stats.ranked(run, "steps"), 0),
        ol.Claim.near(
            f"valley, {TITLES[name]}: distance swung across",
            abs(np.diff(y[: steps + 1])).sum(),
            abs(run["y_history"].diff("step")).sum(),
            within=1e-6,
        ),
    ]


def claims(result: xr.DataTree) -> list[ol.Claim]:
    gain = _part(result, "gain")["gain"]
    steady, alternating = gain.sel(momentum=0.9).isel(frequency=[0, -1])
    miss = abs(gain / _theory(gain) - 1).max(skipna=False)
    path = _part(result, "cycle")["x_history"]
    last = path.sel(optimizer="heavy_ball")[-3:]
    converges, cycles = abs(_part(result, "starts")["x"]) < 1e-9, _cycles(result)
    return [
        ol.Claim.near("β = 0.9: gain on a steady gradient", 10, steady, within=1e-4),
        ol.Claim.near("β = 0.9: gain on an alternating one", 1 / 1.9, alternating, within=1e-5),
        ol.Claim.below("largest relative gap from 1/|1 − β·e^(−iω)|", 1e-4, miss),
        *(claim for name in VALLEY for claim in _in_the_valley(result, name)),
        ol.Claim.below(
            "from x = 3.3, Polyak's setting ends in the published 3-cycle: distance",
            1e-9,
            abs(np.sort(last) - CYCLE).max(),
        ),
        # Its first step ends where the curvature is 1/η, and there its error vanishes in two more.
        ol.Claim.below(
            "from there, Nesterov's is at the minimum after three steps: distance",
            1e-9,
            abs(path.sel(optimizer="nesterov", step=3)),
        ),
        # There is no closed form: 12% is what a plain loop over the paper's recurrence gives.
        ol.Claim.near(
            "share of the starts from −5 to 5 that end in the cycle", 0.12, cycles.mean(), 0.01
        ),
        ol.Claim.near(
            "share that either cycle or converge",
            1,
            (cycles | converges.sel(optimizer="heavy_ball")).mean(),
            within=0,
        ),
        ol.Claim.near(
            "share from which Nesterov's converges",
            1,
            converges.sel(optimizer="nesterov").mean(),
            within=0,
        ),
    ]


def figure(result: xr.DataTree) -> Figure:
    fig, (filtered, same, best, cycle, starts, spare) = ol.plots.panels(3, 2)
    gain = _part(result, "gain")["gain"].isel(frequency=slice(1, None))
    for beta, marker in zip(gain["momentum"].values[::-1], "s^o", strict=True):
        look = {"marker": marker, "linestyle": "", "label": f"β = {beta}", "alpha": beta}
        look = ol.plots.style("heavy_ball") | look
        filtered.plot(gain["frequency"], gain.sel(momentum=beta), **look)
    ol.plots.prediction(filtered, gain["frequency"], _theory(gain).T, None)
    ol.plots.prediction(filtered, [], [])
    ol.plots.label(filtered, "A low-pass filter", "frequency ω (radians a step)", "gain", "xy")

    valley = ol.results.part(result, "valley").drop_vars(["learning_rate", "momentum"])
    for ax, name, title in (
        (same, "same_rate", "At one rate, momentum's swings die sooner"),
        (best, "heavy_ball", "At its best rate, it swings wider"),
    ):
        pair = valley.sel(optimizer=["gd", name]).assign_coords(optimizer=["gd", "heavy_ball"])
        ol.plots.paths(pair, _valley(), ("x", "y"), ax=ax)
        ol.plots.label(ax, title, "flat direction", "steep direction", loc="upper right")
        ax.set_ylim(top=1.6 * ax.get_ylim()[1])  # room for the legend

    for x in _part(result, "cycle")["x_history"].sel(step=slice(0, 30)):
        cycle.plot(x["step"], x, **ol.plots.style(x["optimizer"].item()) | {"linewidth": 1})
    ol.plots.label(cycle, "Off a quadratic, Polyak's setting can cycle", "step", "x", ncols=2)
    spare.remove()
    starts.set_subplotspec(starts.get_gridspec()[1, 1:])
    ends, cycles = abs(_part(result, "starts")["x"]), _cycles(result)
    for end in ends:
        look = ol.plots.style(end["optimizer"].item()) | {"marker": "", "drawstyle": "steps-mid"}
        starts.plot(end["start"], end, **look)
    shade = {"color": "0.88", "transform": starts.get_xaxis_transform(), "label": "cycles"}
    starts.fill_between(ends["start"], 0, 1, cycles, **shade)
    starts.set_xticks(range(-5, 6))
    title = f"It does so from only {cycles.mean():.0%} of the starts"
    ol.plots.label(starts, title, "start", "|x| after 300 steps", loc="upper right")
    return fig
