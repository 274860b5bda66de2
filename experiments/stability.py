"""How large can the step be? Up to an edge, which a network's sharpness rises to meet."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from sklearn.datasets import load_digits

import optlab_jax as ol

ANSWER = """
On a quadratic, heavy ball is stable while the rate times the largest curvature, the sharpness,
stays below 2(1 + β). A network does not keep a safe distance from that edge. In full-batch training
its sharpness rises until it meets the edge, and stays there while the loss goes on falling. The
same holds for Adam, with the sharpness of the Hessian after Adam's own scaling.

Heavy ball is the least sure to arrive: about a quarter of its seeds are still over 10% below the
edge after 2,000 steps.
"""
RULES = """
gd          stable while  η·λ < 2
heavy ball  stable while  η·λ < 2(1 + β)
Adam        stable while  λ(η/(√v̂ + ε) · H) < 2(1 + β₁)/(1 − β₁)
"""
KAPPA = 10.0
MOMENTUM = {"gd": 0.0, "heavy_ball": 0.9, "adam": 0.9}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    grid: int = 200
    """How many rates, and how many momenta, make the map."""
    seeds: int = 24
    """How many networks each optimizer trains."""
    steps: int = 2000
    """The length of each network's run."""
    readings: int = 80
    """How often in that its sharpness is measured."""


QUICK = Sizes(grid=100, seeds=12, readings=10)


def _network() -> ol.Problem:
    pixels, labels = (column[:500] for column in load_digits(return_X_y=True))
    pixels = (pixels - pixels.mean(axis=0)) / (pixels - pixels.mean(axis=0)).std()
    problem = ol.from_flax(
        ol.networks.MLP([32, 32, 10], jnp.tanh, uniform=True),
        (pixels, np.eye(10)[labels]),
        loss=lambda outputs, targets: 0.5 * jnp.sum((outputs - targets) ** 2, axis=-1),
    )
    metrics = dict(problem.metrics or {})

    def sharpness(params: Any, opt_state: Any) -> jax.Array:
        return ol.sharpness(metrics["train_loss"], params, ol.effective_steps(opt_state))

    return dataclasses.replace(problem, metrics={**metrics, "sharpness": sharpness})


def run(sizes: Sizes) -> xr.DataTree:
    axes = {
        "momentum": np.linspace(0, 0.98, sizes.grid),
        "learning_rate": np.linspace(0, 4.4 / KAPPA, sizes.grid + 1)[1:],
    }
    edge = ol.sweep(ol.problems.quadratic(KAPPA), ol.sgd, axes, seeds=1, steps=20_000, tol=1e-4)
    optimizers = {"gd": ol.sgd(0.5), "heavy_ball": ol.sgd(0.5, 0.9), "adam": ol.adam(0.003)}
    network = ol.sweep(
        _network(),
        {name: ol.monitor(optimizer) for name, optimizer in optimizers.items()},
        seeds=sizes.seeds,
        steps=sizes.steps,
        record_every=max(1, sizes.steps // max(1, sizes.readings)),
    )
    return ol.results.combine(map=edge, network=network)


def _over_edge(result: xr.DataTree, name: str) -> xr.DataArray:
    """Sharpness over the edge. A failed run or reading counts as infinitely sharp."""
    runs, beta = ol.results.part(result, "network").sel(optimizer=name), MOMENTUM[name]
    sharpness = ol.stats.ranked(runs, "sharpness_history").isel(step=slice(1, None))
    return sharpness * (1 - beta) / ol.theory.stability_edge(beta)


def claims(result: xr.DataTree) -> list[ol.Claim]:
    runs = ol.results.part(result, "map").isel(seed=0)
    beyond = runs["learning_rate"] * KAPPA > xr.apply_ufunc(
        ol.theory.stability_edge, runs["momentum"]
    )
    agree = (beyond == (runs["status"] == "diverged")).mean()
    found = [
        ol.Claim.above("share of the map that diverges exactly where η·λ > 2(1 + β)", 0.995, agree)
    ]
    for name in MOMENTUM:
        ratio = _over_edge(result, name)
        late = ratio.isel(step=slice(ratio.sizes["step"] // 2, None)).median("step")
        text = f"{name}: median sharpness ÷ edge in the second half"
        found.append(ol.Claim.near(text, 1, ol.stats.bootstrap(late, np.median), within=0.06))
    return found


def figure(result: xr.DataTree) -> Any:
    fig, (left, middle, right) = ol.plots.panels(3)
    runs = ol.results.part(result, "map").isel(seed=0)
    steps = runs["steps"].where(runs["status"] != "diverged")
    beta = runs["momentum"].values
    mesh = left.pcolormesh(runs["learning_rate"] * KAPPA, beta, steps, norm="log", cmap="cividis_r")
    fig.colorbar(mesh, ax=left, label="steps to 1e-4")
    left.plot(ol.theory.stability_edge(beta), beta, "k--", label="2(1 + β)")
    left.text(3.5, 0.3, "diverged", ha="center")
    left.grid(False)
    ol.plots.label(
        left, "Heavy ball on a quadratic", "rate × sharpness, η·λ", "momentum β", loc="lower right"
    )
    losses = ol.stats.ranked(ol.results.part(result, "network"), "train_loss_history")
    for name in MOMENTUM:
        ol.plots.spread(middle, _over_edge(result, name), "step", **ol.plots.style(name))
        ol.plots.spread(right, losses.sel(optimizer=name), "step", **ol.plots.style(name))
    ol.plots.prediction(middle, losses["step"][[0, -1]], [1, 1], "the edge")
    middle.set_ylim(0, 1.5)
    ol.plots.label(
        middle, "A network rises to the edge", "step", "sharpness ÷ edge", loc="lower right"
    )
    ol.plots.label(right, "and goes on learning there", "step", "training loss", "y")
    return fig
