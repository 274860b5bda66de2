"""All that is particular to XLA on a CPU: its options, its rewrites, and a deadlock.

None is less exact than plain `jit`. With OPTLAB_CPU_TUNING=0 in the environment, all that serves
speed alone is off. What keeps a convolution exact, and what avoids the deadlock, stay.
"""

import functools
import math
import os
import re
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from optlab_jax.engine import jaxprs, normals, packing, threefry

type Options = dict[str, str | bool | int]  # of XLA's compiler

_FEW_TERMS, _SHORT_SUM = 64, 256  # terms
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')
_one_at_a_time = threading.Lock()


def _is_on() -> bool:
    return os.environ.get("OPTLAB_CPU_TUNING") != "0"


def options(jaxpr: Jaxpr, *, alone: bool, brief: bool, packed: bool) -> Options:
    """For a program that may be `alone` on the cores, and may run for less than it compiles."""
    if not _is_on():
        return {}
    # Higher levels unroll a run's short loops, which is slower to compile and slower to run.
    chosen: Options = {"xla_backend_optimization_level": 0 if brief else 1}
    chosen["xla_cpu_prefer_vector_width"] = 512
    if not alone:
        chosen["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        # On one thread, a convolution adds in an order that loses more digits.
        chosen["xla_cpu_multi_thread_eigen"] = "conv_general_dilated" in jaxprs.primitives(jaxpr)
    if packed or _sums_are_short(jaxpr):  # the library is slow for each row, however short
        chosen["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return chosen


def _sums_are_short(jaxpr: Jaxpr) -> bool:
    """Whether XLA's own sums are faster than the library's, and as exact."""
    longest, limit = 0, _FEW_TERMS
    for equation, _ in jaxprs.equations(jaxpr):
        if equation.primitive is lax.reduce_sum_p:
            (x,) = jaxprs.types(equation.invars)
            terms = math.prod(x.shape[i] for i in equation.params["axes"])
            if x.dtype.itemsize < 4:
                return False
            if terms > 1 and x.shape[-1] < packing.SHORT_ROW:
                limit = _SHORT_SUM
            longest = max(longest, terms)
    return 1 < longest <= limit


def tuned(jaxpr: Jaxpr, place: object, *, packed: bool) -> Jaxpr:
    """A batch's whole program, with faster random numbers, and its runs `packed` if asked."""
    if getattr(place, "platform", None) != "cpu" or not _is_on():  # a mesh has rules of its own
        return jaxpr
    jaxpr = jaxprs.rewritten(jaxpr, threefry.rule)
    return jaxprs.rewritten(jaxpr, packing.rule) if packed else jaxpr


def can_deadlock(text: str) -> bool:
    """Whether a program calls LAPACK on a batch of matrices.

    Such a call holds a thread of XLA's pool while it waits for others of the same pool. As many of
    them at once as there are cores wait for ever.
    """
    return bool(_BATCHED_LAPACK.search(text))


def guarded[**P, T](executable: Callable[P, T], text: str, chosen: Options) -> Callable[P, T]:
    """An executable that cannot deadlock with another. An FFT on several threads waits likewise."""
    threaded_fft = "stablehlo.fft" in text and chosen.get("xla_cpu_multi_thread_eigen", True)

    def alone(*args: P.args, **kwargs: P.kwargs) -> T:
        with _one_at_a_time:
            return jax.block_until_ready(executable(*args, **kwargs))

    return alone if threaded_fft or can_deadlock(text) else executable


def step_rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A faster form of an equation, for where it is run often enough to repay its compiling."""
    if arranged := convolution_rule(equation):
        return arranged
    if not _is_on():
        return None
    return _transposed_products(equation) or _folded_sums(equation) or normals.rule(equation)


def packed_rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The same for a run that is to be packed."""
    return packing.step_rule(equation) if _is_on() else None


def _folded_sums(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A short sum along a last axis that is first folded in halves, which loses fewer digits.

    Beyond 32 terms XLA would split it in a way that it cannot fuse or vectorise. The 16 that are
    left fill a register or a few, so that no addition waits long for the one before.
    """
    if equation.primitive is not lax.reduce_sum_p:
        return None
    x, axes = jaxprs.types(equation.invars)[0], equation.params["axes"]
    if axes != (x.ndim - 1,) or not 32 < x.shape[-1] <= _SHORT_SUM or x.dtype.itemsize < 4:
        return None

    def folded(x: jax.Array) -> jax.Array:
        while (size := x.shape[-1]) > 16:
            x = lax.pad(x, x.dtype.type(0), [*[(0, 0, 0)] * (x.ndim - 1), (0, size % 2, 0)])
            x = lax.add(*jnp.split(x, 2, -1))
        return lax.reduce_sum(x, axes)

    return folded


def convolution_rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A convolution with its axes in the order that XLA's fast library takes.

    XLA arranges that itself, but not inside a loop, where it is then eight times as slow, and adds
    in an order that loses digits.
    """
    if equation.primitive is not lax.conv_general_dilated_p:
        return None
    given = equation.params["dimension_numbers"]
    last = len(given.lhs_spec) - 1
    images = 0, last, *range(1, last)
    wanted = lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)

    def arranged(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        # The barriers keep XLA from folding the transpositions back in.
        moved = map(jnp.moveaxis, (inputs, kernel), given[:2], wanted[:2], strict=True)
        how = equation.params | {"dimension_numbers": wanted}
        outputs = equation.primitive.bind(*lax.optimization_barrier(tuple(moved)), **how)
        return jnp.moveaxis(lax.optimization_barrier(outputs), wanted.out_spec, given.out_spec)

    return None if given == wanted else arranged


def _transposed_products(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A product such as a weight's gradient, xᵀg, with one factor transposed beforehand.

    XLA's fast library takes a product only if it sums along the rows of its first factor.
    """
    if equation.primitive is not lax.dot_general_p:
        return None
    summed, batch = equation.params["dimension_numbers"]
    factors = zip(jaxprs.types(equation.invars), summed, batch, strict=True)
    slow = all(
        x.dtype in (jnp.float32, jnp.float64)
        and x.size
        and axes
        and x.ndim - 1 not in (*axes, *kept)
        for x, axes, kept in factors
    )
    return functools.partial(_by_rows, **equation.params) if slow else None


def _by_rows(first: jax.Array, second: jax.Array, **how: Any) -> jax.Array:
    """What the primitive `dot_general` computes."""
    summed, batch = how["dimension_numbers"]

    def stack(
        x: jax.Array, axes: tuple[int, ...], kept: tuple[int, ...]
    ) -> tuple[jax.Array, tuple[int, ...]]:
        x = jnp.moveaxis(x, (*kept, *axes), range(len(kept) + len(axes)))
        lead, free = x.shape[: len(kept)], x.shape[len(kept) + len(axes) :]
        return x.reshape(*lead, -1, math.prod(free)), free

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        # The barriers keep XLA from folding the transpositions back in.
        options = {name: how[name] for name in ("precision", "preferred_element_type")}
        return lax.optimization_barrier(jnp.matmul(lax.optimization_barrier(a.mT), b, **options))

    (a, rows), (b, columns) = map(stack, (first, second), summed, batch, strict=True)
    # JAX transposes a weight's gradient next, which undoes the second form's transposition.
    cheaper = a.shape[-1] * (a.shape[-2] + b.shape[-1]) < b.shape[-2] * b.shape[-1]
    return (product(a, b) if cheaper else product(b, a).mT).reshape(*a.shape[:-2], *rows, *columns)
