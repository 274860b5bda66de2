"""How large can the step be? Up to an edge, which a network's sharpness rises to meet."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import optlab_jax as ol

ANSWER = """
On a quadratic, heavy ball is stable while the rate times the largest curvature, the sharpness,
stays below 2(1 + β). A network does not keep a safe distance from that edge. In full-batch training
its sharpness rises until it meets the edge, and stays there while the loss goes on falling. The
same holds for Adam, with the sharpness of the Hessian after Adam's own scaling.

The edge is a ceiling, and not a goal. At a lower rate it lies higher, and a network that has
learnt its data before it gets there stays below.
"""
RULES = """
descent     stable while  η·λ < 2
heavy ball  stable while  η·λ < 2(1 + β)
Adam        stable while  λ(η/(√v̂ + ε) · H) < 2(1 + β₁)/(1 − β₁)
"""
KAPPA, BETA = 10.0, 0.9
RATES = {"gd": 0.5, "heavy_ball": 0.7, "adam": 0.006}
# Of the rate times the sharpness.
EDGES = {
    "gd": ol.theory.stability_edge(),
    "heavy_ball": ol.theory.stability_edge(BETA),
    "adam": ol.theory.stability_edge(BETA) / (1 - BETA),
}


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
    first_seed: int = 0
    """Where the seeds start."""


QUICK = Sizes(grid=60, seeds=9, steps=1200, readings=6)


def _sharpness(
    loss: Callable[..., jax.Array], params: optax.Params, state: optax.OptState
) -> jax.Array:
    """After Adam's scaling, if there is one. `ol.effective_steps` would measure the rate too, and
    so hide a wrong one."""
    scaling = None
    if (nu := optax.tree.get(state, "nu")) is not None:
        corrected = optax.tree.bias_correction(nu, 0.999, optax.tree.get(state, "count"))
        scaling = jax.tree.map(lambda v: 1 / (jnp.sqrt(v) + 1e-8), corrected)
    return ol.sharpness(loss, params, scaling, iterations=32)


def _map(sizes: Sizes) -> xr.Dataset:
    axes = {
        "momentum": np.linspace(0, 0.98, sizes.grid),
        "learning_rate": np.linspace(0, 4.4 / KAPPA, sizes.grid + 1)[1:],
    }
    problem = ol.problems.quadratic(KAPPA)
    return ol.sweep(problem, ol.sgd, axes, seeds=[sizes.first_seed], steps=20_000, tol=1e-4)


def _network(sizes: Sizes) -> xr.Dataset:
    pixels, labels = (column[:500] for column in load_digits(return_X_y=True))
    pixels = (pixels - pixels.mean(axis=0)) / (pixels - pixels.mean(axis=0)).std()
    problem = ol.from_flax(
        ol.networks.MLP([32, 32, 10], jnp.tanh, uniform=True),
        (pixels, np.eye(10)[labels]),
        loss=lambda outputs, targets: 0.5 * jnp.sum((outputs - targets) ** 2, axis=-1),
    )
    metrics = dict(problem.metrics or {})
    loss = metrics["train_loss"]
    metrics["sharpness"] = lambda params, opt_state: _sharpness(loss, params, opt_state)
    return ol.sweep(
        dataclasses.replace(problem, metrics=metrics),
        {
            "gd": ol.sgd(RATES["gd"]),
            "heavy_ball": ol.sgd(RATES["heavy_ball"], BETA),
            "adam": ol.adam(RATES["adam"], BETA),
        },
        seeds=sizes.first_seed + np.arange(sizes.seeds),
        steps=sizes.steps,
        record_every=max(1, sizes.steps // max(1, sizes.readings)),
    )


def run(sizes: Sizes) -> xr.DataTree:
    return ol.results.combine(map=_map(sizes), network=_network(sizes))


def _over_edge(result: xr.DataTree, name: str) -> xr.DataArray:
    """Sharpness over the edge. It is inf for a failed run, and NaN where Lanczos did not settle."""
    runs = ol.results.part(result, "network").sel(optimizer=name).isel(step=slice(1, None))
    sharpness = runs["sharpness_history"].where(~ol.stats.failed(runs), np.inf)
    return RATES[name] * sharpness / EDGES[name]


def _at_the_edge(result: xr.DataTree, name: str) -> ol.Claim:
    """With momentum, the sharpness drops each time that it meets the edge, and climbs back."""
    ratio = _over_edge(result, name)
    late = ratio.isel(step=slice(ratio.sizes["step"] // 2, None)).median("step").fillna(np.inf)
    return ol.Claim.near(
        f"{ol.plots.words(name)}: sharpness ÷ edge in the second half, for the median seed",
        1,
        ol.stats.bootstrap(late, np.median),
        within=0.05 if name == "gd" else 0.1,
    )


def claims(result: xr.DataTree) -> list[ol.Claim]:
    runs = ol.results.part(result, "map").isel(seed=0)
    edge = xr.apply_ufunc(ol.theory.stability_edge, runs["momentum"])
    past = runs["learning_rate"] * KAPPA / edge - 1
    # On the edge itself, a run takes for ever to go either way.
    wrong = (past > 1e-3) & (runs["status"] != "diverged")
    wrong |= (past < -1e-3) & (runs["status"] != "converged")
    text = "settings that converge beyond η·λ = 2(1 + β), or do not within it"
    return [
        ol.Claim.near(text, 0, wrong.sum(), within=0),
        *(_at_the_edge(result, name) for name in RATES),
    ]


def figure(result: xr.DataTree) -> Figure:
    fig, (left, middle, right) = ol.plots.panels(3)
    runs = ol.results.part(result, "map").isel(seed=0)
    steps = runs["steps"].where(runs["status"] != "diverged")
    beta = runs["momentum"].values
    mesh = left.pcolormesh(runs["learning_rate"] * KAPPA, beta, steps, norm="log", cmap="cividis_r")
    fig.colorbar(mesh, ax=left, label="steps to 10⁻⁴")
    left.plot(ol.theory.stability_edge(beta), beta, "k--", label="2(1 + β)")
    left.text(3.5, 0.3, "diverged", ha="center")
    left.grid(False)
    ol.plots.label(
        left, "Heavy ball on a quadratic", "rate × sharpness, η·λ", "momentum β", loc="lower right"
    )
    losses = ol.stats.ranked(ol.results.part(result, "network"), "train_loss_history")
    for name in RATES:
        ol.plots.spread(middle, _over_edge(result, name), "step", **ol.plots.style(name))
        ol.plots.spread(right, losses.sel(optimizer=name), "step", **ol.plots.style(name))
    ol.plots.prediction(middle, losses["step"][[0, -1]], [1, 1], "the edge")
    middle.set_ylim(0, 1.5)
    ol.plots.label(
        middle, "A network rises to the edge", "step", "sharpness ÷ edge", loc="lower right"
    )
    ol.plots.label(right, "and goes on learning there", "step", "training loss", "y")
    return fig
