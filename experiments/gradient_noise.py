"""Where does momentum stop paying? Where the gradient's noise sets the pace."""

import dataclasses
import functools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import optlab_jax as ol

ANSWER = """
√κ is a statement about exact gradients. With small batches the rate is held down by noise, not by
curvature: the steps fall in proportion to the batch size, and momentum is little more than a
larger rate. With large batches gradient descent is held down by the steepest curvature and gains
no more, while momentum goes on gaining until it is √κ-fast.

Adam rescales the directions and does not only smooth the steps, so on the quadratic it saves steps
at small batches too.
"""
RULES = """
SGD       w ← w − η·g
momentum  m ← β·m + g;  w ← w − η·m
Adam      w ← w − η·m̂/(√v̂ + ε)          η, and β or β₁, are searched at each batch size B
"""
TARGET, TRAIN_LOSS, ROWS = 0.01, 0.05, 512
# Each optimizer in theory. Where noise rules the gradient, Adam divides it by √H; β₁ adds little.
THEORY: dict[str, dict[str, Any]] = {
    "sgd": {"with_momentum": False},
    "momentum": {"with_momentum": True},
    "adam": {"with_momentum": False, "power": 0.5},
}
TITLES = {"sgd": "SGD", "momentum": "SGD with momentum", "adam": "Adam"}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    batches: tuple[int, ...] = (16, 64, 256, 1024, 4096, 65536)
    """The batch sizes on the noisy quadratic."""
    network_batches: tuple[int, ...] = (4, 16, 64, 256)
    """The batch sizes on the network."""
    seeds: int = 16
    """How many seeds are reported."""
    network_budget: int = 32
    """The work of each search on the network, in whole runs."""
    copies: int = 64
    """How many copies of the quadratic one run averages, for its expected loss."""
    first_seed: int = 0
    """Where the seeds start. It seeds the searches too."""


QUICK = Sizes(batches=(16, 4096), network_batches=(4, 128), seeds=12, network_budget=12, copies=16)


def _network(batch_size: int) -> ol.Problem:
    return ol.from_flax(
        ol.networks.MLP([32, 10]), ol.problems.digits(ROWS).train, batch_size=batch_size
    )


def run(sizes: Sizes) -> xr.DataTree:
    rate, beta = {"learning_rate": ol.Log(1e-4, 10.0)}, ol.Decay(0.0, 0.995)
    compare = functools.partial(
        ol.compare,
        optimizers={
            "sgd": (ol.sgd, rate),
            "momentum": (ol.sgd, rate | {"momentum": beta}),
            "adam": (ol.adam, rate | {"b1": beta}),
        },
        seeds=sizes.first_seed + np.arange(sizes.seeds),
        search_seed=sizes.first_seed,
        show=False,
    )
    return ol.results.combine(
        quadratic=compare(
            ol.problems.noisy_quadratic,
            over={"batch_size": np.array(sizes.batches, float), "copies": sizes.copies},
            steps=lambda batch_size: int(200 + 50_000 / batch_size),
            train_loss=TARGET,
            test_every=1,
        ),
        network=compare(
            _network,
            over={"batch_size": list(sizes.network_batches)},
            steps=lambda batch_size: 300 + 6000 // batch_size,
            budget=sizes.network_budget,
            train_loss=TRAIN_LOSS,
            test_every=4,
        ),
    )


def _steps(result: xr.DataTree, part: str) -> xr.DataArray:
    return ol.stats.ranked(ol.results.part(result, part), "steps").sortby("batch_size")


def _predicted(batches: xr.DataArray) -> xr.DataArray:
    """The fewest steps in which any setting takes the expected loss to its target."""
    steps = [
        [ol.noisy_quadratic.fastest(size, TARGET, **kind).steps for size in batches.values]
        for kind in THEORY.values()
    ]
    return xr.DataArray(steps, {"optimizer": list(THEORY), "batch_size": batches.values})


def _saving(steps: xr.DataArray, name: str = "momentum") -> xr.DataArray:
    """The factor by which it cuts SGD's steps. A seed on which SGD failed says nothing."""
    sgd = steps.sel(optimizer="sgd", drop=True)
    return sgd.where(np.isfinite(sgd)) / steps.sel(optimizer=name, drop=True)


def _at(values: xr.DataArray, index: int) -> ol.stats.Estimate:
    return ol.stats.centre(values.isel(batch_size=index))


def claims(result: xr.DataTree) -> list[ol.Claim]:
    quadratic, network = _steps(result, "quadratic"), _steps(result, "network")
    theory = _predicted(quadratic["batch_size"])
    ratio = quadratic / theory
    (small, large), (few, many) = (x["batch_size"].values[[0, -1]] for x in (quadratic, network))
    least, most = _saving(theory).values[[0, -1]]
    return [
        *(
            ol.Claim.near(
                f"noisy quadratic, {TITLES[name]}: steps ÷ the exact recurrence's fewest",
                1,
                ol.stats.centre(ratio.sel(optimizer=name).mean("batch_size", skipna=False)),
                within=0.15,
            )
            for name in ("sgd", "momentum")
        ),
        # Any β does about as well as none there, but for a narrow ridge that a search may miss.
        ol.Claim.near(
            f"noisy quadratic, B = {small:,.0f}: momentum divides the steps by 1 to {least:.2f}",
            (1 + least) / 2,
            _at(_saving(quadratic), 0),
            within=(least - 1) / 2 + 0.1,
        ),
        ol.Claim.near(
            f"noisy quadratic, B = {large:,.0f}: momentum divides the steps by",
            most,
            _at(_saving(quadratic), -1),
            within=0.2 * most,
        ),
        ol.Claim.near(
            f"noisy quadratic, B = {small:,.0f}: Adam's steps ÷ those of a gradient divided by √H",
            1,
            _at(ratio.sel(optimizer="adam"), 0),
            within=0.25,
        ),
        ol.Claim.near(
            f"network, B = {few}: momentum divides the steps by",
            1,
            _at(_saving(network), 0),
            within=0.35,
        ),
        # No theory gives a network's factor. It must be clear of what small batches allow.
        ol.Claim.above(
            f"network, B = {many}: momentum divides the steps by", 1.5, _at(_saving(network), -1)
        ),
    ]


def figure(result: xr.DataTree) -> Figure:
    fig, (left, middle, right) = ol.plots.panels(3)
    quadratic, network = _steps(result, "quadratic"), _steps(result, "network")
    theory = _predicted(quadratic["batch_size"])
    for name, title in TITLES.items():
        look = ol.plots.style("gd" if name == "sgd" else name) | {"label": title}
        for ax, steps in ((left, quadratic), (middle, network)):
            ol.plots.spread(ax, steps.sel(optimizer=name), "batch_size", **look)
    for name in ("sgd", "momentum"):
        ol.plots.prediction(
            left, theory["batch_size"], theory.sel(optimizer=name), "exact recurrence"
        )
    for look_of, title, steps in (
        ("momentum", "noisy quadratic", quadratic),
        ("nesterov", "network", network),
    ):
        savings = [ol.stats.centre(own) for own in _saving(steps).transpose("batch_size", ...)]
        look = ol.plots.style(look_of) | {"label": title}
        ol.plots.estimates(right, steps["batch_size"], savings, **look)
    ol.plots.prediction(right, theory["batch_size"], _saving(theory), "exact recurrence")
    right.axhline(1, color="0.6", linewidth=0.8)
    ol.plots.label(
        left, "Noisy quadratic, each tuned", "batch size", f"steps to a loss of {TARGET}", "xy"
    )
    ol.plots.label(
        middle,
        "A network on digits, each tuned",
        "batch size",
        f"steps to a training loss of {TRAIN_LOSS}",
        "xy",
    )
    ol.plots.label(
        right, "Momentum pays at large batches", "batch size", "SGD's steps ÷ momentum's", "x"
    )
    return fig
