"""`diagnose`: what the loss surface asks of an optimizer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax import checks, results, theory
from optlab_jax.diagnostics import spectra
from optlab_jax.diagnostics.hessians import Product, flatten, hessian_product
from optlab_jax.diagnostics.layers import by_layer
from optlab_jax.problems import trees
from optlab_jax.problems.base import Params, Problem, Variables, trained, with_trained
from optlab_jax.trained import Trained

type Hessian = spectra.Dense | spectra.MatrixFree

DENSE_LIMIT = 1500  # parameters
ILL_CONDITIONED = 30  # from here on, momentum saves a factor √30, about 5
SCALE_GAIN = 3  # diagonal scaling matters if it divides such a condition number by this
_BENT = 0.01  # a loss is quadratic if its Hessian changes by less than this share
_MOMENTUM, _EPS = 0.9, 1e-8

_ADVICE = {
    "scale": "coordinates differ in scale, which Adam removes, and little is left after that",
    "coupling": "coordinates are coupled, which momentum helps with and Adam's scaling does not",
    "both": "Adam's scaling helps, and momentum helps with the coupling that is left",
    "neither": "no ill conditioning shows at this point, so gradient descent may well keep up",
    "unknown": "nothing that was measured tells optimizers apart, so let `compare` decide",
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The loss surface at one point. A number that did not converge is None.

    Attributes:
        sharpness: the Hessian's largest eigenvalue.
        definite: whether all its eigenvalues are positive, or None if that is not known.
        condition_number: if definite, the largest over the smallest eigenvalue. If not, as in a
            network, the largest over the median coordinate's curvature: the norm of its row, once
            the ten steepest directions are taken out.
        scaled_condition_number: the same, after scaling each coordinate to equal curvature.
        gradient_scale: the root mean square of the gradient in each layer.
        gradient_spread: the largest of those over the smallest that is not 0.
        stable_rate: for each method, with β = 0.9, the largest rate that is stable at this point.
        advice: "scale" (Adam helps), "coupling" (momentum helps), "both", "neither" or "unknown".
    """

    sharpness: float | None
    definite: bool | None
    condition_number: float | None
    scaled_condition_number: float | None
    gradient_scale: dict[str, float]
    gradient_spread: float | None
    stable_rate: dict[str, float | None]
    advice: str

    def __str__(self) -> str:
        kind = {True: "positive definite", False: "singular or indefinite", None: "not resolved"}
        numbers = {
            "sharpness": self.sharpness,
            "condition number": self.condition_number,
            "  after diagonal scaling": self.scaled_condition_number,
            "gradient scale, largest / smallest layer": self.gradient_spread,
            **{f"  {name}": value for name, value in self.gradient_scale.items() if name},
            **{f"largest stable rate, {name}": rate for name, rate in self.stable_rate.items()},
        }
        rows = [[k, "not known" if v is None else f"{v:.3g}"] for k, v in numbers.items()]
        table = results.table([["Hessian", kind[self.definite]], *rows])
        return f"{table}\nAdvice: {self.advice}: {_ADVICE[self.advice]}."


def _parameters(problem: Problem, given: Any, key: jax.Array) -> Params:
    """What the problem's functions take, from any of the forms in which weights are kept."""
    start = jax.jit(lambda key: problem.init(key))(key)
    if given is None:
        return start
    if isinstance(given, Trained):
        given = given.variables
    is_model = callable(given) or (isinstance(given, Mapping) and "params" in given)
    if is_model and not trees.matches(given, trained(start)):
        from optlab_jax.problems.models import split_variables

        given = split_variables(given)
    weights = trees.like("`params`", trained(given), trained(start), "the problem's weights")
    found = with_trained(start, weights)
    if isinstance(start, Variables) and isinstance(given, Variables):
        state = trees.like("The state", given.state, start.state, "the problem's")
        found = found._replace(state=state)
    return jax.tree.map(lambda x, y: _as_array(y, x), start, found)


def _as_array(given: Any, like: jax.Array) -> jax.Array:
    return jnp.asarray(given, like.dtype if jnp.issubdtype(like.dtype, jnp.inexact) else None)


def _is_quadratic(gradient: Callable[[np.ndarray], np.ndarray], at: np.ndarray, top: float) -> bool:
    """Whether the gradient is linear over some steps of descent and a tenth of the weights."""
    here, size = gradient(at), np.sqrt(np.mean(at**2)) or 1.0
    move = 0.1 * size * np.random.default_rng(0).standard_normal(at.shape) - 10 * here / top
    near, far = gradient(at + move), gradient(at + 2 * move)
    return bool(np.linalg.norm(far - 2 * near + here) <= _BENT * np.linalg.norm(near - here))


def _steps_taken(done: Trained) -> int:
    """A run that was restored as a pytree has no result."""
    return 0 if done.result is None else int(done.result["steps"].item())


def _equilibrate(hessian: Hessian, norms: np.ndarray) -> np.ndarray:
    """The S that gives all rows of S·H·S about the same norm, and 0 for rows that are zero."""
    scale = np.ones_like(norms)
    for probes in (8, 8, 8, 16, None):
        scale = scale / np.sqrt(np.where(norms > 0, norms, np.inf))
        if probes:
            norms = hessian.row_norms(scale, probes)
    return scale


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom is not None and min(top, bottom) > 0 else None


def _advice(plain: float | None, scaled: float | None, at_least: float | None) -> str:
    if plain is None or scaled is None:
        return "unknown"
    scale = plain >= max(ILL_CONDITIONED, SCALE_GAIN * scaled)
    coupling = max(min(plain, scaled), at_least or 0) >= ILL_CONDITIONED
    return ("both" if coupling else "scale") if scale else ("coupling" if coupling else "neither")


def _conditioning(hessian: Hessian, size: int) -> tuple[float | None, bool | None, list[Any], str]:
    """The sharpness, definiteness, both condition numbers, and the advice that follows."""
    ones = np.ones(size)
    norms = hessian.row_norms(ones, 16)
    if not np.isfinite(norms).all():
        raise ValueError(
            "The Hessian is not finite here. Diagnose the parameters of an earlier step."
        )
    scale = hessian.jacobi()
    scale = _equilibrate(hessian, norms) if scale is None else scale
    plain, scaled = hessian.extremes(ones, True), hessian.extremes(scale, True)
    if plain.definite is False and scaled.definite:  # rounding hides its smallest eigenvalue
        plain = plain._replace(definite=None)
    definite = plain.definite if scaled.definite is None else scaled.definite
    ends = [_ratio(x.largest, x.smallest) for x in (plain, scaled)]
    if plain.definite and scaled.definite:
        return plain.largest, True, ends, _advice(ends[0], ends[1], None)
    typical = [
        _ratio(x.largest, hessian.typical(s, norms > 0) if norms.any() else None)
        for x, s in ((plain, ones), (scaled, scale))
    ]
    if definite is False:
        return plain.largest, False, typical, _advice(typical[0], typical[1], None)
    # An end that has not converged still bounds its condition number from below.
    numbers = [
        value if x.definite else None for value, x in zip(ends, (plain, scaled), strict=True)
    ]
    first, second = (max(ends[0] or 0, typical[0] or 0), ends[1]) if scaled.definite else typical
    return (
        plain.largest,
        definite,
        numbers,
        _advice(first or None, second, min(x or 0 for x in ends)),
    )


@jax.default_matmul_precision("highest")
def diagnose(
    problem: Problem, params: Any = None, *, seed: int = 0, batches: int = 4, seconds: float = 12.0
) -> Diagnosis:
    """Measure the curvature and the gradient's scale, and say which optimizer they call for.

    Up to 1,500 parameters the Hessian is formed; beyond, only its products with vectors.

    Args:
        problem: the problem.
        params: where to look: what `train` or `problem.init` returns, the trained weights alone,
            Linen's variables or an NNX module. By default, where the run of `seed` starts.
        seed: fixes the start and the minibatches.
        batches: over how many minibatches a loss that draws them is averaged.
        seconds: how long to go on with each of three eigenvalue estimates that has not converged.

    >>> found = ol.diagnose(ol.problems.quadratic(1000.0))
    >>> round(found.condition_number), round(found.scaled_condition_number), found.advice
    (1000, 1, 'scale')
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"`problem` must be a Problem. If {problem!r} makes one, call it.")
    root = jax.random.key(checks.count("seed", seed, least=0, most=2**32 - 1))
    first = 1 + (_steps_taken(params) if isinstance(params, Trained) else 0)
    steps = first + jnp.arange(checks.count("batches", batches), dtype=jnp.int32)
    seconds = checks.number("seconds", seconds)
    params = _parameters(problem, params, jax.random.fold_in(root, 0))

    def at_step(weights: Params, step: jax.Array) -> jax.Array:
        key = jax.random.fold_in(root, step)
        return problem.evaluate(with_trained(params, weights), key, step=step, run_key=root)[0]

    at, unravel = flatten(lambda weights: at_step(weights, steps[0]), trained(params))
    traced = jax.make_jaxpr(lambda w, step: at_step(unravel(w), step))(at, steps[0])
    data = list(map(jnp.asarray, traced.consts))  # as arguments, not copied into each program

    def loss(data: list[jax.Array], step: jax.Array, w: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(traced.jaxpr, data, w, step)[0]

    gradient = jax.jit(jax.grad(loss, 2))
    gradients = np.array([gradient(data, step, at) for step in steps], float)
    if not np.isfinite(gradients).all():
        raise ValueError(
            "The gradient is not finite here. Diagnose the parameters of an earlier step."
        )
    context = data, steps if np.ptp(gradients, axis=0).any() else steps[:1], at

    def product(context: spectra.Context) -> Product:
        data, steps, at = context
        return hessian_product(lambda w: jax.vmap(lambda t: loss(data, t, w))(steps).mean(), at)

    hessian: Hessian = (
        spectra.Dense(product, context, at)
        if at.size <= DENSE_LIMIT
        else spectra.MatrixFree(product, context, at, seconds)
    )
    sharpness, definite, (plain, scaled), advice = _conditioning(hessian, at.size)

    def slope(w: np.ndarray) -> np.ndarray:
        return np.asarray(gradient(data, steps[0], w.astype(at.dtype)), float)

    # Where the Hessian changes, Adam often wins by differences of scale that do not show yet.
    is_quadratic = (sharpness or 0) > 0 and _is_quadratic(slope, np.asarray(at), sharpness or 0)
    if advice in ("coupling", "neither") and not is_quadratic:
        advice = "unknown"
    size = np.sqrt(np.mean(gradients**2, axis=0))
    adam = hessian.extremes(np.where(size > 0, size + _EPS, np.inf) ** -0.5, False).largest

    leaves, tree = jax.tree.flatten(trained(params))
    sizes = jax.tree.unflatten(tree, np.split(size, np.cumsum([leaf.size for leaf in leaves])[:-1]))
    scales = {
        k: float(np.sqrt(np.mean(np.concatenate(v) ** 2))) for k, v in by_layer(sizes).items()
    }
    edge = float(theory.stability_edge(_MOMENTUM))
    rates = {
        "gd": _ratio(float(theory.stability_edge()), sharpness),
        "heavy_ball": _ratio(edge, sharpness),
        "nesterov": _ratio(float(theory.stability_edge(_MOMENTUM, nesterov=True)), sharpness),
        "adam": _ratio(edge / (1 - _MOMENTUM), adam),
    }
    spread = _ratio(max(scales.values()), min(filter(None, scales.values()), default=None))
    return Diagnosis(sharpness, definite, plain, scaled, scales, spread, rates, advice)
