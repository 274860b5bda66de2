"""Why can Adam generalise worse? It gives its largest steps to the weakest features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import optlab_jax as ol

ANSWER = """
When many solutions fit the training data, the optimizer chooses among them. Gradient descent and
momentum take one effective step for all coordinates, so a weight moves in proportion to its
gradient. Adam's effective step is largest where the gradient is smallest, so a faint feature is
learnt as fast as a strong one. If the faint features are noise, Adam fits more noise, and does
worse on test data at the same training loss. Raising ε evens out its steps and closes the gap.

A wide spread of effective steps does no harm by itself: on clean digits it is wider still, and
there is no gap.
"""
RULES = """
effective step     momentum: η/(1 − β)      Adam: η/(√v̂ + ε)
spread             the standard deviation of its log₁₀ over the coordinates
"""
PIXELS = 64
DATA: dict[str, dict[str, Any]] = {
    "noisy": {"noise_features": 256},
    "clean": {},
    "mislabelled": {"label_noise": 0.2},
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    seeds: int = 20
    """How many seeds are reported."""
    tuning_seeds: int = 4
    """How many others choose each rate."""
    rates: int = 7
    """How many rates each optimizer is tuned over."""
    train_loss: float = 0.01
    """The training loss at which runs are compared."""
    steps: int = 20_000
    """The most steps that a run may take to get there."""
    epsilons: tuple[float, ...] = (1e-3, 1e-2, 1e-1)
    """Adam's ε, besides 1e-8."""
    controls: tuple[str, ...] = ("clean", "mislabelled")
    """The data on which no gap is expected."""


QUICK = Sizes(8, 2, 4, train_loss=0.03, steps=3000, epsilons=(1e-1,), controls=("clean",))


def _exact() -> xr.Dataset:
    optimizers = {
        "gd": ol.sgd(0.3),
        "heavy_ball": ol.sgd(0.1, 0.9),
        "adam": lambda eps: ol.adam(1e-3, eps=eps),
    }
    axes = {"eps": np.logspace(-8, 0, 17)}
    with jax.enable_x64(True):
        return ol.sweep(ol.problems.wilson(), optimizers, axes, seeds=1, steps=10**6, tol=1e-6)


def _spread(params: Any, opt_state: Any) -> jax.Array:
    steps = jax.tree.leaves(ol.effective_steps(opt_state))
    return jnp.nanstd(jnp.log10(jnp.concatenate([x.ravel() for x in steps])))


def _noise_step(params: Any, opt_state: Any) -> jax.Array:
    """The typical effective step of a noise feature's weights, over a pixel's."""
    logs = jnp.log(ol.effective_steps(opt_state)["Dense_0"]["kernel"])
    return jnp.exp(jnp.nanmean(logs[PIXELS:]) - jnp.nanmean(logs[:PIXELS]))


def _noise_weight(params: Any) -> jax.Array:
    squares = params["Dense_0"]["kernel"] ** 2
    return squares[PIXELS:].sum() / squares.sum()


def _digits(sizes: Sizes, data: str, epsilons: Any) -> xr.Dataset:
    if data not in DATA:
        raise ValueError(f"There is no control {data!r}. The choices are: clean, mislabelled.")
    splits = ol.problems.digits(200, 400, **DATA[data])
    problem = ol.from_flax(ol.networks.MLP([64, 10]), *splits, batch_size=32)
    metrics: dict[str, Any] = {**(problem.metrics or {}), "spread": _spread}
    if data == "noisy":
        metrics |= {"noise_step": _noise_step, "noise_weight": _noise_weight}
    problem = dataclasses.replace(problem, metrics=metrics)

    def sgd(learning_rate: float) -> Any:
        return ol.monitor(ol.sgd(learning_rate, 0.9))

    def adam(learning_rate: float, eps: float) -> Any:
        return ol.monitor(ol.adam(learning_rate, eps=eps))

    grid = np.logspace(0, 3, sizes.rates)
    optimizers: dict[str, Any] = {"sgd": (sgd, {"learning_rate": 3e-4 * grid})}
    for eps in epsilons:  # once ε dominates √v̂, the rate must grow with it
        optimizers[f"adam {eps:g}"] = (
            adam,
            {"learning_rate": (3e-5 + 3e-3 * eps) * grid, "eps": [eps]},
        )
    return ol.compare(
        problem,
        optimizers,
        seeds=sizes.seeds,
        tuning_seeds=sizes.tuning_seeds,
        steps=sizes.steps,
        train_loss=sizes.train_loss,
        metric="validation_accuracy",
        test_every=20,
        show=False,
    )


def run(sizes: Sizes) -> xr.DataTree:
    controls = {name: _digits(sizes, name, [1e-8]) for name in sizes.controls}
    noisy = _digits(sizes, "noisy", sorted({1e-8, *sizes.epsilons}))
    return ol.results.combine(exact=_exact(), noisy=noisy, **controls)


def _parts(result: xr.DataTree) -> dict[str, xr.Dataset]:
    return {name: ol.results.part(result, name) for name in DATA if name in result.children}


def _gap(runs: xr.Dataset, adam: int = 1) -> Any:
    """An Adam's test accuracy minus SGD's, in points."""
    points = 100 * ol.stats.ranked(runs, "test_accuracy", higher_is_better=True)
    return ol.stats.paired(points.isel(optimizer=adam), points.sel(optimizer="sgd"))


def claims(result: xr.DataTree) -> list[ol.Claim]:
    exact, parts = ol.results.part(result, "exact"), _parts(result)
    error = ol.stats.ranked(exact, "test_error").isel(seed=0)
    noisy, adam = parts["noisy"], error.sel(optimizer="adam")
    sgd, usual = noisy.isel(optimizer=0), noisy.isel(optimizer=1)
    weights = exact[["w1", "w2", "w3"]].sel(optimizer="adam").isel(eps=0).to_dataarray()
    found = [
        ol.Claim.near(
            "exact: test error of gd and heavy ball", 0, error.drop_sel(optimizer="adam").max(), 0
        ),
        ol.Claim.near("exact: test error of Adam", 0.4, adam[0], within=1e-6),
        ol.Claim.below(
            "exact: Adam's first three weights differ from ¼ by", 0.01, abs(weights - 0.25).max()
        ),
        ol.Claim.near(
            "exact: Adam's test error from ε = 0.01 up",
            0,
            adam.sel(eps=slice(0.009, None)).max(),
            0,
        ),
        ol.Claim.below("noise features: Adam's accuracy minus SGD's, in points", -1, _gap(noisy)),
        ol.Claim.near(
            f"the same with ε = {noisy['eps'][-1].item():g}", 0, _gap(noisy, -1), within=1
        ),
        ol.Claim.above(
            "Adam's effective step on noise over that on pixels",
            1,
            ol.stats.centre(usual["noise_step"]),
        ),
        ol.Claim.above(
            "share of squared weight on noise: Adam's minus SGD's",
            0,
            ol.stats.paired(usual["noise_weight"], sgd["noise_weight"]),
        ),
    ]
    for name, runs in list(parts.items())[1:]:
        found.append(ol.Claim.near(f"control, {name} digits: the gap", 0, _gap(runs), within=1))
    if "clean" in parts:
        wider = ol.stats.paired(parts["clean"]["spread"][1], usual["spread"])
        found.append(ol.Claim.above("yet the spread is wider on clean digits, by", 0, wider))
    failed = np.concatenate([runs["failed"].values.ravel() for runs in parts.values()])
    text = f"share of the {failed.size} runs that failed, and rank last"
    return [*found, ol.Claim.below(text, 0.25, ol.stats.share(failed))]


def figure(result: xr.DataTree) -> Any:
    fig, (first, second, third, fourth) = ol.plots.panels(2, 2, size=(4.8, 3.4))
    exact, parts = ol.results.part(result, "exact").isel(seed=0), _parts(result)
    for name in exact["optimizer"].values:
        first.plot(
            exact["eps"], 100 * exact["test_error"].sel(optimizer=name), **ol.plots.style(name)
        )
    ol.plots.label(first, "Exact: every method fits", "Adam's ε", "test error (%)", "x")

    noisy, adam = parts["noisy"], ol.plots.style("adam")
    adams, eps = range(1, noisy.sizes["optimizer"]), noisy["eps"][1:]

    def against_eps(ax: Any, variable: str, factor: float) -> None:
        sgd, *others = (ol.stats.centre(factor * values) for values in noisy[variable])
        ol.plots.estimates(ax, eps, others, **adam)
        ax.axhline(sgd.value, **ol.plots.style("sgd") | {"marker": ""})

    against_eps(second, "test_accuracy", 100)
    ol.plots.label(
        second, "Digits with noise features, at equal loss", "Adam's ε", "test accuracy (%)", "x"
    )

    steps, weights = (noisy[name].mean("seed") for name in ("noise_step", "noise_weight"))
    third.plot(steps[1:], 100 * weights[1:], **adam)
    third.plot(steps[0], 100 * weights[0], **ol.plots.style("sgd") | {"markersize": 7})
    for i in adams:
        third.annotate(
            f"ε = {noisy['eps'][i].item():g}",
            (steps[i], 100 * weights[i]),
            (6, -9),
            textcoords="offset points",
            fontsize=8,
        )
    third.margins(0.2)
    ol.plots.label(
        third,
        "Larger steps on noise, more weight on noise",
        "effective step on noise ÷ on pixels",
        "squared weight on noise (%)",
        loc="upper left",
    )

    for (name, runs), marker in zip(parts.items(), "Dos", strict=False):
        own = range(1, runs.sizes["optimizer"])
        look = {
            "marker": marker,
            "label": f"{name} digits",
            "markerfacecolor": None if name == "noisy" else "white",
            "markersize": 6,
        }
        ol.plots.estimates(
            fourth, runs["spread"][1:].mean("seed"), [_gap(runs, i) for i in own], **adam | look
        )
    fourth.axhline(0, **ol.plots.style("sgd") | {"marker": ""})
    ol.plots.label(
        fourth,
        "Spread alone does not hurt",
        "spread of Adam's effective steps",
        "Adam − SGD (points of accuracy)",
    )
    return fig
