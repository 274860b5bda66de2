"""All that is particular to XLA on a CPU: its options, three rewrites, and a deadlock.

Options and rewrites serve speed alone, and none is less exact than plain `jit`. With
OPTLAB_CPU_TUNING=0 in the environment, none is used.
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

from optlab_jax.engine import jaxprs

_MOST_SLICES = 32  # each is compiled
_MOST_PATCH_BYTES = 2**21
_SHORT_SUM, _LONG_PRODUCT = 256, 512  # in terms
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')
_one_at_a_time = threading.Lock()


def _is_on() -> bool:
    return os.environ.get("OPTLAB_CPU_TUNING") != "0"


def options(jaxpr: Jaxpr, *, alone: bool) -> dict[str, Any]:
    """For a program that has the cores to itself or not."""
    if not _is_on():
        return {}
    # Higher levels unroll a run's short loops, which is slower to compile and slower to run.
    chosen: dict[str, Any] = {"xla_backend_optimization_level": 1}
    chosen["xla_cpu_prefer_vector_width"] = 512
    skipped = []
    if not alone:
        chosen["xla_cpu_multi_thread_eigen"] = False
        skipped.append("cpu-parallel-task-assigner")
    if _has_only_short_sums(jaxpr):  # the library is slow for each row, however short
        chosen["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return chosen | {"xla_disable_hlo_passes": ",".join(skipped)}


def _has_only_short_sums(jaxpr: Jaxpr) -> bool:
    """And none in 16 bits, which the library adds in 32."""
    for equation, _ in jaxprs.equations(jaxpr):
        if equation.primitive is lax.reduce_sum_p:
            x = jaxprs.types(equation.invars)[0]
            terms = math.prod(x.shape[i] for i in equation.params["axes"])
            if terms > _SHORT_SUM or x.dtype.itemsize < 4:
                return False
    return True


def can_deadlock(text: str) -> bool:
    """Whether a program calls LAPACK on a batch of matrices.

    Such a call holds a thread of XLA's pool while it waits for others of the same pool. As many of
    them at once as there are cores wait for ever.
    """
    return bool(_BATCHED_LAPACK.search(text))


def guarded[**P, T](
    executable: Callable[P, T], text: str, chosen: dict[str, Any]
) -> Callable[P, T]:
    """An executable that cannot deadlock with another. An FFT on several threads waits likewise."""
    threaded_fft = "stablehlo.fft" in text and chosen.get("xla_cpu_multi_thread_eigen", True)

    def alone(*args: P.args, **kwargs: P.kwargs) -> T:
        with _one_at_a_time:
            return jax.block_until_ready(executable(*args, **kwargs))

    return alone if threaded_fft or can_deadlock(text) else executable


def rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A faster form of an equation in a step, if there is one."""
    if not _is_on():
        return None
    return _convolutions(equation) or _transposed_products(equation) or _folded_sums(equation)


def _folded_sums(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A short sum along a last axis that is first folded in halves, which loses fewer digits.

    Beyond 32 terms XLA would split it in a way that it cannot fuse or vectorise.
    """
    if equation.primitive is not lax.reduce_sum_p:
        return None
    x, axes = jaxprs.types(equation.invars)[0], equation.params["axes"]
    if axes != (x.ndim - 1,) or not 32 < x.shape[-1] <= _SHORT_SUM or x.dtype.itemsize < 4:
        return None

    def folded(x: jax.Array) -> jax.Array:
        while (size := x.shape[-1]) > 32:
            x = lax.pad(x, x.dtype.type(0), [*[(0, 0, 0)] * (x.ndim - 1), (0, size % 2, 0)])
            x = lax.add(*jnp.split(x, 2, -1))
        return lax.reduce_sum(x, axes)

    return folded


def _convolutions(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A convolution as the product of its input's patches with its kernel.

    XLA's own is several times as slow inside a loop. The patches take more memory, so this pays
    only while they fit in the cache.
    """
    if equation.primitive is not lax.conv_general_dilated_p:
        return None
    how = equation.params
    inputs, kernel, outputs = jaxprs.types([*equation.invars, *equation.outvars])
    features, _, *widths = (kernel.shape[i] for i in how["dimension_numbers"].rhs_spec)
    places = (outputs.shape[i] for i in how["dimension_numbers"].out_spec[2:])
    fits = (
        how["feature_group_count"] == how["batch_group_count"] == 1
        and inputs.dtype in (jnp.float32, jnp.float64)
        and sum(map(min, widths, places, strict=True)) <= _MOST_SLICES
        and 0
        < inputs.dtype.itemsize * outputs.size * kernel.size
        <= _MOST_PATCH_BYTES * features**2
    )
    return functools.partial(_by_patches, **how) if fits else None


def _by_patches(inputs: jax.Array, kernel: jax.Array, **how: Any) -> jax.Array:
    """What the primitive `conv_general_dilated` computes, without groups."""
    input_axes, kernel_axes, output_axes = how["dimension_numbers"]
    patches = inputs.transpose(input_axes[0], *input_axes[2:], input_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    gaps = [(*ends, n - 1) for ends, n in zip(how["padding"], how["lhs_dilation"], strict=True)]
    patches = lax.pad(patches, jnp.zeros((), patches.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    for d in reversed(range(len(gaps))):  # one axis at a time takes the fewest slices
        gap, stride, axis = how["rhs_dilation"][d], how["window_strides"][d], 1 + d
        reach = (kernel.shape[d] - 1) * gap
        offsets, places = range(0, reach + 1, gap), range(0, patches.shape[axis] - reach, stride)
        if len(offsets) <= len(places):
            slices = [lax.slice_in_dim(patches, i, i + places.stop, stride, axis) for i in offsets]
            patches = jnp.concatenate(slices, -1)
        else:  # as in a kernel's gradient
            slices = [lax.slice_in_dim(patches, i, i + reach + 1, gap, axis) for i in places]
            patches = lax.collapse(jnp.moveaxis(jnp.stack(slices, axis), axis + 1, -2), -2)
    options = {name: how[name] for name in ("precision", "preferred_element_type")}
    a, b = lax.collapse(patches, 0, -1), lax.collapse(kernel, 0, -1)
    if len(b) <= _LONG_PRODUCT:
        outputs = jnp.matmul(a, b, **options)
    else:  # in parts, or it would lose digits that XLA's own keeps
        spare = -len(b) % _SHORT_SUM
        a = jnp.pad(a, [(0, 0), (0, spare)]).reshape(len(a), -1, _SHORT_SUM)
        b = jnp.pad(b, [(0, spare), (0, 0)]).reshape(-1, _SHORT_SUM, b.shape[1])
        outputs = jnp.matmul(a.swapaxes(0, 1), b, **options).sum(0)
    outputs = outputs.reshape(*patches.shape[:-1], -1)
    return jnp.moveaxis(
        outputs, range(outputs.ndim), (output_axes[0], *output_axes[2:], output_axes[1])
    )


def _transposed_products(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A product such as a weight's gradient, xᵀg, with one factor transposed beforehand.

    XLA's fast library takes a product only if it sums along the rows of its first factor.
    """
    if equation.primitive is not lax.dot_general_p:
        return None
    summed, batch = equation.params["dimension_numbers"]
    factors = zip(jaxprs.types(equation.invars), summed, batch, strict=True)
    slow = all(
        x.dtype == jnp.float32 and x.size and axes and x.ndim - 1 not in (*axes, *kept)
        for x, axes, kept in factors
    )
    return functools.partial(_by_rows, **equation.params) if slow else None


def _by_rows(first: jax.Array, second: jax.Array, **how: Any) -> jax.Array:
    """What the primitive `dot_general` computes."""
    summed, batch = how["dimension_numbers"]

    def stack(x: jax.Array, axes: tuple[int, ...], kept: tuple[int, ...]) -> tuple[Any, Any]:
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
