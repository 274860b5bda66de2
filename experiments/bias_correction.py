"""What is bias correction for? Without it, Adam's early steps are several times too large."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from flax import linen as nn
from matplotlib.figure import Figure

import optlab_jax as ol

ANSWER = """
Both of Adam's moments start at zero, so at first both are too small: m by 1 − β₁ᵗ and v by
1 − β₂ᵗ. The two errors do not cancel. With the usual β₂ = 0.999 the uncorrected step is 3.2 times
too large at step 1, peaks at 6.6 times at step 12, and stays over 10% off until step 1,750. With
β₂ = 0.95 it starts too small.

In a deep network those steps kill a layer. No NaN appears: the accuracy just stays at chance. A
warmup hides the fault, and a shallow network survives it.
"""
RULES = """
m ← β₁·m + (1 − β₁)·g      m̂ = m/(1 − β₁ᵗ)
v ← β₂·v + (1 − β₂)·g²     v̂ = v/(1 − β₂ᵗ)      w ← w − η·m̂/(√v̂ + ε)

uncorrected step / corrected step = (1 − β₁ᵗ)/√(1 − β₂ᵗ)
"""
TOGGLES: dict[str, bool | str] = {
    "True": True,
    "False": False,
    "first": "first",
    "second": "second",
}
CORRECTED = {"True": "both", "False": "neither", "first": "only m", "second": "only v"}
REMEDIES = ("corrected", "uncorrected", "warmup")
# For each network, the rate at which it is judged.
JUDGED_AT = {"deep": 0.015, "shallow": 0.015, "transformer": 0.005}
TITLES = {
    "deep": "8 hidden layers",
    "shallow": "Control: 2 hidden layers",
    "transformer": "Transformer",
}
LABELS = {"warmup": "uncorrected, with a warmup"}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How large to make the experiment."""

    seeds: int = 32
    """How many seeds for the two MLPs."""
    transformer_seeds: int = 16
    """How many for the transformer; 0 leaves it out."""
    steps: int = 500
    """The length of each run. The transformer's is four fifths of it."""
    rates: tuple[float, ...] = (0.0025, 0.005, 0.01, 0.02, 0.03, 0.06)
    """The MLPs' rates, besides 0.015. The transformer's are a third of them."""
    first_seed: int = 0
    """Where the seeds start."""


QUICK = Sizes(transformer_seeds=0, steps=400, rates=(0.005,))


def _constant_gradient() -> xr.Dataset:
    metrics: dict[str, Callable[..., jax.Array]] = {
        "m": lambda params, opt_state: optax.tree.get(opt_state, "mu")[0],
        "v": lambda params, opt_state: optax.tree.get(opt_state, "nu")[0],
        "w": lambda variables: variables.params[0],
    }
    with jax.enable_x64(True):
        runs = ol.sweep(
            dataclasses.replace(ol.problems.sinusoid(0.0), metrics=metrics),
            lambda b2, bias_correction: ol.adam(1.0, b2=b2, bias_correction=bias_correction),
            {"bias_correction": list(TOGGLES.values()), "b2": [0.95, 0.999, 0.9999]},
            seeds=1,
            steps=5000,
            record_every=1,
        )
    return runs.assign(size_history=runs["w_history"].shift(step=1) - runs["w_history"])


def _collapses(
    model: nn.Module, batch: int, rates: np.ndarray, seeds: np.ndarray, steps: int, warmup: int
) -> xr.Dataset:
    def adam(learning_rate: float, remedy: float) -> optax.GradientTransformation:
        """`remedy` is a place in `REMEDIES`. As a traced number, it compiles once for all three."""
        rising = optax.linear_schedule(0.0, learning_rate, warmup)
        return ol.adam(
            lambda count: jnp.where(remedy == 2, rising(count), learning_rate),
            bias_correction=remedy == 0,
        )

    problem = ol.from_flax(model, ol.problems.digits().train, batch_size=batch)
    axes = {"remedy": [0.0, 1.0, 2.0], "learning_rate": rates}
    runs = ol.sweep(problem, adam, axes, seeds=seeds, steps=steps)
    runs = runs.rename(remedy="optimizer").assign_coords(optimizer=list(REMEDIES))
    how = ol.failure(runs, problem.chance)
    return runs.assign(failed=how != "", collapsed=how == "chance")


def run(sizes: Sizes) -> xr.DataTree:
    rates, steps = np.unique([*sizes.rates, 0.015]), sizes.steps
    parts, seeds = {"moments": _constant_gradient()}, sizes.first_seed + np.arange(sizes.seeds)
    for name, depth in (("deep", 8), ("shallow", 2)):
        model = ol.networks.MLP([32] * depth + [10])
        parts[name] = _collapses(model, 64, rates, seeds, steps, steps * 3 // 5)
    if sizes.transformer_seeds:
        seeds = sizes.first_seed + np.arange(sizes.transformer_seeds)
        parts["transformer"] = _collapses(
            ol.networks.Transformer(10), 32, rates / 3, seeds, steps * 4 // 5, steps * 2 // 5
        )
    return ol.results.combine(**parts)


def _moments(result: xr.DataTree) -> xr.Dataset:
    return ol.results.part(result, "moments").isel(seed=0, step=slice(1, None))


def _ratio(runs: xr.Dataset, toggle: str) -> xr.DataArray:
    ratio = functools.partial(ol.theory.uncorrected_ratio, bias_correction=TOGGLES[toggle])
    return xr.apply_ufunc(ratio, runs["step"], 0.9, runs["b2"])


def _networks(result: xr.DataTree) -> dict[str, xr.Dataset]:
    present = (name for name in JUDGED_AT if name in result.children)
    return {name: ol.results.part(result, name) for name in present}


def _collapse_claims(name: str, runs: xr.Dataset) -> list[ol.Claim]:
    """No theory says how many seeds collapse. A quarter parts a rare accident from the rule."""
    at = runs.sel(learning_rate=JUDGED_AT[name], method="nearest")
    where = f"{TITLES[name]}, η = {JUDGED_AT[name]}: share of seeds that collapse"
    corrected, uncorrected, warmed = map(ol.stats.share, at["failed"].sel(optimizer=list(REMEDIES)))
    quietly = ol.stats.share(at["collapsed"].sel(optimizer="uncorrected"))
    return [
        ol.Claim.below(f"{where} uncorrected", 0.25, uncorrected)
        if name == "shallow"
        else ol.Claim.above(f"{where} uncorrected, with no NaN", 0.25, quietly),
        ol.Claim.below(f"{where} with correction", 0.25, corrected),
        ol.Claim.below(f"{where} with a warmup instead", 0.25, warmed),
    ]


def claims(result: xr.DataTree) -> list[ol.Claim]:
    runs = _moments(result)
    size, t = runs["size_history"], runs["step"]
    gaps = [size.sel(bias_correction=name, drop=True) / _ratio(runs, name) for name in TOGGLES]
    biases = [runs["m_history"] / (1 - 0.9**t), runs["v_history"] / (1 - runs["b2"] ** t)]
    found, theory = size.sel(bias_correction="False"), _ratio(runs, "False")

    def worst(ratios: list[xr.DataArray]) -> float:
        return max(float(abs(ratio - 1).fillna(np.inf).max()) for ratio in ratios)

    def as_in_theory(
        text: str, read: Callable[[xr.DataArray], xr.DataArray], within: float, b2: float = 0.999
    ) -> ol.Claim:
        return ol.Claim.near(text, read(theory.sel(b2=b2)), read(found.sel(b2=b2)), within)

    return [
        ol.Claim.below("m and v against 1 − βᵗ: largest relative gap", 1e-6, worst(biases)),
        ol.Claim.below(
            "the step against its closed form, whichever is corrected", 1e-4, worst(gaps)
        ),
        as_in_theory("uncorrected, the first step is too large by", lambda x: x[0], 1e-4),
        as_in_theory("it peaks at", lambda x: x.max(), 1e-4),
        as_in_theory("at step", lambda x: x.idxmax("step"), 0),
        as_in_theory("it is over 10% too large until step", lambda x: t.where(x > 1.1).max(), 0),
        as_in_theory("with β₂ = 0.95 the first step is too small", lambda x: x[0], 1e-4, b2=0.95),
        *(claim for each in _networks(result).items() for claim in _collapse_claims(*each)),
    ]


def figure(result: xr.DataTree) -> Figure:
    networks, runs = _networks(result), _moments(result)
    fig, axes = ol.plots.panels(3, 2)
    t, usual = runs["step"], runs.sel(b2=0.999)
    marks = {"markevery": np.unique(np.geomspace(1, len(t), 12).astype(int) - 1).tolist()}
    wrong, right = (ol.plots.style(name) | marks for name in ("uncorrected", "corrected"))
    for name, beta, marker in (("m", 0.9, "v"), ("v", 0.999, "o")):
        moment = usual[f"{name}_history"].sel(bias_correction="False")
        axes[0].plot(t, moment, **wrong | {"marker": marker, "label": f"{name}, β = {beta}"})
        axes[0].plot(
            t,
            moment / (1 - beta**t),
            **right | {"label": "either, corrected" if name == "v" else None},
        )
        ol.plots.prediction(axes[0], t, 1 - beta**t)
    ol.plots.label(
        axes[0], "Both moments start too small", "step", "moment of a unit gradient", "xy"
    )
    looks = [right, wrong, ol.plots.style("gd") | marks, ol.plots.style("nesterov") | marks]
    for name, look, shade in zip(TOGGLES, looks, (None, None, "0.3", "0.6"), strict=True):
        size = usual["size_history"].sel(bias_correction=name)
        own = {"label": f"{CORRECTED[name]} corrected", "color": shade or look["color"]}
        axes[1].plot(t, size, **look | own)
        ol.plots.prediction(axes[1], t, _ratio(usual, name), None)
    ol.plots.label(axes[1], "The step, by which moment is corrected", "step", "step ÷ η", "xy")
    for b2, marker in zip(runs["b2"].values, "ovs", strict=True):
        size = runs["size_history"].sel(bias_correction="False", b2=b2)
        axes[2].plot(t, size, **wrong | {"marker": marker, "label": f"β₂ = {b2}"})
    ol.plots.prediction(axes[2], t, _ratio(runs, "False"), None)
    ol.plots.label(axes[2], "The uncorrected step, by β₂", "step", "step ÷ η", "xy")
    for ax, (name, network) in zip(axes[3:], networks.items(), strict=False):
        failed = network["failed"]
        for optimizer in failed["optimizer"].values:
            shares = [ol.stats.share(flags) for flags in failed.sel(optimizer=optimizer)]
            look = ol.plots.style(optimizer) | {"label": LABELS.get(optimizer, optimizer)}
            ol.plots.estimates(ax, failed["learning_rate"], shares, **look)
        ax.set(ylim=(-0.03, 1.35), yticks=np.linspace(0, 1, 6))  # with room for the legend
        ol.plots.label(
            ax, TITLES[name], "learning rate η", "share of seeds that collapse", "x", loc=2
        )
        rates = failed["learning_rate"].values[::2]
        ax.set_xticks(rates, [f"{rate:.2g}" for rate in rates])
    for ax in axes[3 + len(networks) :]:
        ax.remove()
    return fig
