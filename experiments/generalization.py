"""Why can Adam generalise worse? It gives its largest steps to the weakest features."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure

import optlab_jax as ol

ANSWER = """
When many solutions fit the training data, the optimizer chooses among them. Gradient descent and
momentum take one effective step for all coordinates, so a weight moves in proportion to its
gradient. Adam's effective step is largest where the gradient is smallest, so a faint feature is
learnt as fast as a strong one. If the faint features are noise, Adam fits more noise, and does
worse on test data at the same training loss. Raising ε evens out its steps and closes the gap.

A wide spread of effective steps does no harm by itself: on clean digits it is wider still, and
Adam is not behind.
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
# By how many points Adam may trail on each control. Wrong labels make the seeds differ more.
MARGINS = {"clean": 0.5, "mislabelled": 1.5}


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
    first_seed: int = 0
    """Where the seeds start."""


QUICK = Sizes(8, 2, 4, train_loss=0.04, steps=3200, epsilons=(1e-1,), controls=("clean",))


def _exact() -> dict[str, xr.Dataset]:
    sweep = functools.partial(ol.sweep, ol.problems.wilson(), seeds=1, steps=10**6, tol=1e-6)
    descents = [{"learning_rate": 0.3, "momentum": 0.0}, {"learning_rate": 0.1, "momentum": 0.9}]
    with jax.enable_x64(True):
        return {
            "exact": sweep(lambda eps: ol.adam(1e-3, eps=eps), {"eps": np.logspace(-8, 0, 17)}),
            "descents": sweep(ol.sgd, descents),
        }


def _log_steps(params: optax.Params, opt_state: optax.OptState) -> Any:
    """log₁₀ of each weight's effective step, up to a constant; NaN if it never had a gradient.

    `ol.monitor` would find it for any optimizer, but takes as long as these steps themselves.
    """
    if (nu := optax.tree.get(opt_state, "nu")) is None:
        return optax.tree.zeros_like(params)
    eps, b2 = (optax.tree.get(opt_state, name) for name in ("eps", "b2"))
    corrected = optax.tree.bias_correction(nu, b2, opt_state.count)
    return jax.tree.map(lambda v: jnp.where(v > 0, -jnp.log10(v**0.5 + eps), jnp.nan), corrected)


def _spread(params: optax.Params, opt_state: optax.OptState) -> jax.Array:
    return jnp.nanstd(ravel_pytree(_log_steps(params, opt_state))[0])


def _noise_step(params: optax.Params, opt_state: optax.OptState) -> jax.Array:
    """The typical effective step of a noise feature's weights, over a pixel's."""
    logs = _log_steps(params, opt_state)["Dense_0"]["kernel"]
    return 10 ** (jnp.nanmean(logs[PIXELS:]) - jnp.nanmean(logs[:PIXELS]))


def _noise_weight(params: optax.Params) -> jax.Array:
    squares = params["Dense_0"]["kernel"] ** 2
    return squares[PIXELS:].sum() / squares.sum()


def _splits(data: str) -> ol.problems.Splits:
    if data not in DATA:
        raise ValueError(f"There is no control {data!r}. The choices are: clean, mislabelled.")
    return ol.problems.digits(200, 400, **DATA[data])


def _digits(sizes: Sizes, data: str, epsilons: list[float]) -> xr.Dataset:
    problem = ol.from_flax(ol.networks.MLP([64, 10]), *_splits(data), batch_size=32)
    metrics: dict[str, Any] = {**(problem.metrics or {}), "spread": _spread}
    if data == "noisy":
        metrics |= {"noise_step": _noise_step, "noise_weight": _noise_weight}
    problem = dataclasses.replace(problem, metrics=metrics)

    def adam(learning_rate: float, eps: float) -> optax.GradientTransformation:
        def rule(eps: float, b2: float) -> optax.GradientTransformation:
            return ol.adam(learning_rate, b2=b2, eps=eps)

        return optax.inject_hyperparams(rule)(eps, 0.999)  # so that the state has them

    grid = np.logspace(0, 3, sizes.rates)
    optimizers: dict[str, Any] = {"sgd": (ol.sgd, {"learning_rate": 3e-4 * grid, "momentum": 0.9})}
    for eps in epsilons:  # once ε dominates √v̂, the rate must grow with it
        space = {"learning_rate": (3e-5 + 3e-3 * eps) * grid, "eps": [eps]}
        optimizers[f"adam {eps:g}"] = adam, space
    return ol.compare(
        problem,
        optimizers,
        seeds=sizes.first_seed + np.arange(sizes.seeds),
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
    return ol.results.combine(**_exact(), noisy=noisy, **controls)


def _parts(result: xr.DataTree) -> dict[str, xr.Dataset]:
    return {name: ol.results.part(result, name) for name in DATA if name in result.children}


def _gap(runs: xr.Dataset, adam: int = 1) -> ol.stats.Estimate:
    """An Adam's test accuracy minus SGD's, in points."""
    points = 100 * ol.stats.ranked(runs, "test_accuracy", higher_is_better=True)
    return ol.stats.paired(points.isel(optimizer=adam), points.sel(optimizer="sgd"))


def _exact_claims(result: xr.DataTree) -> list[ol.Claim]:
    """Wilson et al., section 3.3, for 60 positive and 40 negative examples."""
    adam, descents = (ol.results.part(result, name).isel(seed=0) for name in ("exact", "descents"))
    error, others = (ol.stats.ranked(runs, "test_error") for runs in (adam, descents))
    # The shortest solution is a sum of the examples, with one coefficient for each label.
    positive, negative = np.linalg.solve([[3 * 60 + 1, 40], [60, 3 * 40 + 5]], [1, -1]) * [60, 40]
    shortest = [positive - negative, positive + negative, positive + negative]

    def distance(runs: xr.Dataset, weights: list[float]) -> xr.DataArray:
        found = runs[["w1", "w2", "w3"]].to_dataarray()
        return abs(found - xr.DataArray(weights, dims="variable")).max(skipna=False)

    return [
        ol.Claim.near("exact: test error of gradient descent and heavy ball", 0, others.max(), 0),
        ol.Claim.below(
            "exact: their first three weights differ from the shortest solution's by",
            0.003,
            distance(descents, shortest),
        ),
        ol.Claim.near("exact: test error of Adam", 0.4, error[0], within=1e-6),
        ol.Claim.below(
            "exact: Adam's first three weights differ from ¼ by",
            0.001,
            distance(adam.isel(eps=0), [0.25] * 3),
        ),
        ol.Claim.near(
            "exact: Adam's test error from ε = 0.01 up", 0, error.sel(eps=slice(9e-3, 1)).max(), 0
        ),
    ]


def _faintness() -> float:
    """A pixel's typical size over a noise feature's. A weight's gradient scales with its input."""
    sizes = np.sqrt(np.mean(_splits("noisy").train[0] ** 2, axis=0))
    pixels, noise = sizes[:PIXELS], sizes[PIXELS:]
    return float(np.exp(np.log(pixels[pixels > 0]).mean() - np.log(noise).mean()))


def claims(result: xr.DataTree) -> list[ol.Claim]:
    parts = _parts(result)
    noisy = parts["noisy"]
    sgd, usual = noisy.isel(optimizer=0), noisy.isel(optimizer=1)
    found = [
        *_exact_claims(result),
        ol.Claim.below("noise features: Adam's accuracy minus SGD's, in points", -3, _gap(noisy)),
        ol.Claim.near(
            f"the same with ε = {noisy['eps'][-1].item():g}", 0, _gap(noisy, -1), within=0.75
        ),
        ol.Claim.near(
            "Adam's effective step on noise over that on pixels: as their sizes, inverted",
            _faintness(),
            ol.stats.centre(usual["noise_step"]),
            within=0.4,
        ),
        ol.Claim.above(
            "share of squared weight on noise: Adam's minus SGD's",
            0.05,
            ol.stats.paired(usual["noise_weight"], sgd["noise_weight"]),
        ),
        *(
            ol.Claim.above(f"control, {name} digits: Adam minus SGD", -margin, _gap(parts[name]))
            for name, margin in MARGINS.items()
            if name in parts
        ),
    ]
    if "clean" in parts:
        wider = ol.stats.paired(parts["clean"]["spread"].isel(optimizer=1), usual["spread"])
        found.append(ol.Claim.above("yet the spread is wider on clean digits, by", 0, wider))
    failed = np.concatenate([runs["failed"].values.ravel() for runs in parts.values()])
    text = f"share of the {failed.size} runs that failed, and rank last"
    return [*found, ol.Claim.below(text, 0.15, ol.stats.share(failed))]


def figure(result: xr.DataTree) -> Figure:
    fig, (first, second, third, fourth) = ol.plots.panels(2, 2, size=(4.8, 3.4))
    exact, parts = ol.results.part(result, "exact").isel(seed=0), _parts(result)
    errors = 100 * ol.results.part(result, "descents")["test_error"].values.ravel()
    for name, error in zip(("gd", "heavy_ball"), errors, strict=True):
        first.axhline(error, **ol.plots.style(name) | {"marker": ""})
    first.plot(exact["eps"], 100 * exact["test_error"], **ol.plots.style("adam"))
    ol.plots.label(first, "Exact: every method fits", "Adam's ε", "test error (%)", "x", loc=6)

    noisy, adam = parts["noisy"], ol.plots.style("adam")
    adams, eps = range(1, noisy.sizes["optimizer"]), noisy["eps"][1:]
    momentum = ol.plots.style("sgd") | {"label": "SGD with momentum"}
    level, *others = (ol.stats.centre(100 * values) for values in noisy["test_accuracy"])
    ol.plots.estimates(second, eps, others, **adam)
    second.axhline(level.value, **momentum | {"marker": ""})
    ol.plots.label(
        second, "Digits with noise features, at equal loss", "Adam's ε", "test accuracy (%)", "x"
    )

    steps, weights = (noisy[name].mean("seed") for name in ("noise_step", "noise_weight"))
    third.plot(steps[1:], 100 * weights[1:], **adam)
    third.plot(steps[0], 100 * weights[0], **momentum | {"markersize": 7, "linestyle": ""})
    for i in adams:
        third.annotate(
            f"ε = {noisy['eps'][i].item():g}".replace("1e-08", "10⁻⁸"),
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
            "linestyle": "-" if len(own) > 1 else "",
        }
        ol.plots.estimates(
            fourth, runs["spread"][1:].mean("seed"), [_gap(runs, i) for i in own], **adam | look
        )
    fourth.axhline(0, **momentum | {"marker": ""})
    ol.plots.label(
        fourth,
        "Spread alone does not hurt",
        "spread of Adam's effective steps",
        "Adam − SGD (points of accuracy)",
        loc="center right",
    )
    return fig
