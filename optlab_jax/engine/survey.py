"""One look at a group's runs before any starts: are they sound, and what do they cost?"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from optlab_jax import checks
from optlab_jax.engine.grid import Group
from optlab_jax.engine.request import Request
from optlab_jax.engine.rewrites import patch_bytes
from optlab_jax.problems.base import Problem, trained

_BACKWARD = 3  # a loss with its gradient costs about three losses
_RANDOM = 40  # one random number costs about as much as this many additions
_MULTIPLY_ADD = 0.15  # and one inside a matrix product this many
_UNFUSED = 50
_NEEDS_A_NUMBER = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


@dataclasses.dataclass(frozen=True)
class Cost:
    """A rough price of one run's step. Work is counted in additions."""

    operations: int  # that a step runs
    code: int  # and that are compiled, where a loop counts once
    own_work: float
    seed_work: float  # what runs of one seed can share: drawing the minibatch
    point_work: float  # what runs of one point can share: reading what the factory computed
    data_work: float  # what all runs share: reading the data that the loss closes over
    measuring_work: float  # the error and the metrics, once
    state_bytes: int
    peak_bytes: int
    patch_bytes: float  # of the largest convolution in a step, or 0


def _size(x: Any) -> int:
    return math.prod(getattr(x, "shape", ()))


def _bytes(tree: Any) -> int:
    return sum(_size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def primitives(equations: Iterable[Any], repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """The innermost equations of these, and how often each runs."""
    for equation in equations:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        if not inner:
            yield equation, repeats
        for jaxpr in inner:
            yield from primitives(jaxpr.eqns, repeats * equation.params.get("length", 1))


def _operations(equation: Any) -> int:
    """Most operations fuse with their neighbours. Those that cannot cost as much as many."""
    return _UNFUSED if equation.primitive.name.startswith(("random", "dot", "conv_")) else 1


def _work(equation: Any) -> float:
    name, size = equation.primitive.name, sum(_size(v.aval) for v in equation.outvars)
    shapes = [v.aval.shape for v in equation.invars]
    if name == "dot_general":
        summed = math.prod(shapes[0][i] for i in equation.params["dimension_numbers"][0][0])
        return size * (1 + _MULTIPLY_ADD * summed)
    if name == "conv_general_dilated":
        channels = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
        return size * (1 + _MULTIPLY_ADD * math.prod(shapes[1]) / channels)
    return size * (_RANDOM if name.startswith("random") or name == "sort" else 1)


def _cost(loss: Any, others: Any, tested: bool) -> Cost:
    """Price a gradient from `loss(key, params)` and `others(params, state)`, as closed jaxprs."""
    from_point = [isinstance(const, jax.core.Tracer) for const in loss.consts]
    per_point = [v for v, traced in zip(loss.jaxpr.constvars, from_point, strict=True) if traced]
    key, *params = loss.jaxpr.invars
    own, seeded = {id(v) for v in (*params, *per_point)}, {id(key)}
    operations, code, own_work, seed_work, data_work = 0, 0, 0.0, 0.0, 0
    for equation in loss.jaxpr.eqns:
        inner, inputs = list(primitives([equation])), set(map(id, equation.invars))
        work = sum(repeats * _work(each) for each, repeats in inner)
        operations += sum(repeats * _operations(each) for each, repeats in inner)
        code += sum(_operations(each) for each, _ in inner)
        if inputs & own:
            own.update(map(id, equation.outvars))
            own_work += work
            data_work += sum(
                _size(v.aval) for v in equation.invars if id(v) not in own and id(v) not in seeded
            )
        elif inputs & seeded:
            seeded.update(map(id, equation.outvars))
            seed_work += work
    in_loss, in_others = list(primitives(loss.eqns)), list(primitives(others.eqns))
    in_step = in_loss + in_others if tested else in_loss
    made = [v.aval for equation, _ in in_loss + in_others for v in equation.outvars]
    return Cost(
        operations=_BACKWARD * operations + 10,
        code=_BACKWARD * code + 10,
        own_work=_BACKWARD * own_work + 20,
        seed_work=seed_work,
        point_work=sum(_size(v.aval) for v in per_point),
        data_work=_BACKWARD * data_work,
        measuring_work=sum(repeats * _work(equation) for equation, repeats in in_others),
        state_bytes=32,
        peak_bytes=_bytes(made) + 32,
        patch_bytes=max((patch_bytes(equation) for equation, _ in in_step), default=0),
    )


def _updating(cost: Cost, state: Any) -> Cost:
    """The price of a gradient, and of updating the parameters and the optimizer's state."""
    leaves = jax.tree.leaves(state)
    return dataclasses.replace(
        cost,
        operations=cost.operations + 2 * len(leaves),
        code=cost.code + 2 * len(leaves),
        own_work=cost.own_work + 3 * sum(map(_size, leaves)),
        state_bytes=cost.state_bytes + _bytes(state),
        peak_bytes=cost.peak_bytes + 4 * _bytes(state),
    )


def _require_scalar(name: str, value: Any, kind: Any = jnp.floating) -> None:
    shape = getattr(value, "shape", None)
    if shape != () or not (kind is None or jnp.issubdtype(value.dtype, kind)):
        found = f"a {type(value).__name__}" if shape is None else f"{value.dtype} of shape {shape}"
        raise ValueError(
            f"{name} must return one real scalar, but returns {found}."
            " Reduce it, for example with jnp.mean."
        )


def _survey_problem(problem: Problem, key: Any, params: Any, opt_state: Any, tested: bool) -> Cost:
    loss, value = jax.make_jaxpr(
        lambda k, p: problem.evaluate(p, k, step=1, run_key=k)[0], return_shape=True
    )(key, params)
    _require_scalar("The loss", value)
    others, (error, metrics) = jax.make_jaxpr(lambda *x: problem.assess(*x), return_shape=True)(
        params, opt_state
    )
    if problem.error is not None:
        _require_scalar("The error", error, None)
    for name, metric in metrics.items():
        if name in ("status", "steps", "final_loss", "loss"):
            raise ValueError(f"The result has a variable {name!r} already. Rename the metric.")
        _require_scalar(f"The metric {name!r}", metric, None)
    return _cost(loss, others, tested)


def survey(request: Request, group: Group, problems: dict[Any, Cost]) -> Cost:
    """Refuse a group that cannot run or has a bad axis value; else say what its step costs.

    `problems` keeps the price of each problem, for the other groups that have it.
    """
    costs: list[Cost] = []
    deferred: list[tuple[checks.Deferred, str | None]] = []
    which, tested = request.problem_of(group), request.rules.can_converge

    def look(point: dict[str, Any], key: jax.Array) -> list[jax.Array]:
        with checks.deferred() as found:
            problem, optimizer = request.build(group, point)
            params = jax.tree.map(jnp.asarray, problem.init(key))
            opt_state = optimizer.init(trained(params))
        if which not in problems or problem.measures_optimizer:
            problems[which] = _survey_problem(problem, key, params, opt_state, tested)
        costs.append(_updating(problems[which], (params, opt_state)))
        axis_of = {id(value): name for name, value in point.items()}
        deferred.extend((check, axis_of.get(id(check.value))) for check in found)
        return [check.value for check in found if id(check.value) not in axis_of]

    try:
        derive = jax.make_jaxpr(look)(request.example_point, jax.eval_shape(jax.random.key, 0))
    except _NEEDS_A_NUMBER as error:
        if request.example_point:
            error.add_note(
                f"The axes of floats ({', '.join(request.example_point)}) are traced. Compute with"
                " them through jax.numpy, not math, NumPy or `if`; write whole numbers as ints."
            )
        raise
    _check_values(request, deferred, derive)
    return costs[0]


def _check_values(request: Request, deferred: list[Any], derive: Any) -> None:
    """Make the checks that tracing put off, on the values that the runs will really get."""
    grid, dtype = request.grid, jnp.result_type(float)
    derived = iter(())
    if derive.out_avals:
        values = grid.values_at(np.arange(grid.shape[1]))
        evaluate = jax.extend.core.jaxpr_as_fun(derive)
        derived = iter(
            jax.jit(
                jax.vmap(
                    lambda *point: evaluate(*point, jax.random.key(0)), axis_size=grid.shape[1]
                )
            )(*(values[name].astype(dtype) for name in sorted(values)))
        )
    for check, axis in deferred:
        if axis is not None:
            checks.number(check.name, grid.axes[axis].labels, check.allowed)
        try:
            known = next(derived) if axis is None else grid.axes[axis].labels.astype(dtype)
            checks.number(check.name, known, check.allowed)
        except ValueError as error:
            raise ValueError(
                f"{error} That comes from the axes, computed in {dtype}: change them, or, if"
                " rounding is the cause, run under jax.enable_x64(True)."
            ) from None
