"""Two operations that XLA runs slowly on a CPU, in forms that it runs fast.

Each rule takes an equation of a jaxpr, and gives a function that computes the same, or None.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_MOST_SLICES = 32  # each is compiled

Rule = Callable[[Any], Callable[..., jax.Array] | None]


def rewritten(x: Any, rule: Rule) -> Any:
    """A jaxpr, or an equation's parameter that may hold some, with `rule` applied throughout."""

    def replaced(equation: Any) -> Any:
        if (function := rule(equation)) is None:
            params = {name: rewritten(value, rule) for name, value in equation.params.items()}
            return equation.replace(params=params)
        function = jax.jit(functools.partial(function, **equation.params))
        (call,) = jax.make_jaxpr(function)(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=list(map(replaced, x.eqns)))
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=rewritten(x.jaxpr, rule))
    return tuple(rewritten(each, rule) for each in x) if type(x) is tuple else x


def convolutions(equation: Any) -> Callable[..., jax.Array] | None:
    """A convolution as the product of its input's patches with its kernel.

    XLA's own is five times as slow inside a loop, and up to twice as slow under `vmap`. The patches
    take more memory, so this pays only while they fit in the cache.
    """
    return _by_patches if 0 < patch_bytes(equation) < math.inf else None


def patch_bytes(equation: Any) -> float:
    """The size of a convolution's patches: infinity if it is not to be written so, 0 if not one."""
    if equation.primitive is not lax.conv_general_dilated_p:
        return 0
    inputs, kernel, outputs = (v.aval for v in (*equation.invars, *equation.outvars))
    features, _, *widths = (kernel.shape[i] for i in equation.params["dimension_numbers"].rhs_spec)
    groups = equation.params["feature_group_count"] * equation.params["batch_group_count"]
    if groups > 1 or sum(widths) > _MOST_SLICES or not kernel.size * outputs.size:
        return math.inf
    return inputs.dtype.itemsize * outputs.size * kernel.size / features**2


def _by_patches(inputs: jax.Array, kernel: jax.Array, **how: Any) -> jax.Array:
    """What the primitive `conv_general_dilated` computes, without groups."""
    input_axes, kernel_axes, output_axes = how["dimension_numbers"]
    patches = inputs.transpose(input_axes[0], *input_axes[2:], input_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    gaps = [(*ends, n - 1) for ends, n in zip(how["padding"], how["lhs_dilation"], strict=True)]
    patches = lax.pad(patches, jnp.zeros((), patches.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    for d in reversed(range(len(gaps))):  # one axis at a time takes the fewest slices
        starts = [i * how["rhs_dilation"][d] for i in range(kernel.shape[d])]
        span, stride = patches.shape[1 + d] - starts[-1], how["window_strides"][d]
        slices = [lax.slice_in_dim(patches, i, i + span, stride, 1 + d) for i in starts]
        patches = jnp.concatenate(slices, -1)
    outputs = lax.dot(
        lax.collapse(patches, 0, -1),
        lax.collapse(kernel, 0, -1),
        precision=how["precision"],
        preferred_element_type=how["preferred_element_type"],
    ).reshape(*patches.shape[:-1], -1)
    return jnp.moveaxis(
        outputs, range(outputs.ndim), (output_axes[0], *output_axes[2:], output_axes[1])
    )


def transposed_products(equation: Any) -> Callable[..., jax.Array] | None:
    """A product such as a weight's gradient, xᵀg, with one factor transposed beforehand.

    XLA's fast library takes a product only if it sums along the rows of its first factor.
    """
    if equation.primitive is not lax.dot_general_p:
        return None
    summed, batch = equation.params["dimension_numbers"]
    factors = zip((v.aval for v in equation.invars), summed, batch, strict=True)
    slow = all(
        x.dtype == jnp.float32 and x.size and axes and x.ndim - 1 not in (*axes, *kept)
        for x, axes, kept in factors
    )
    return _by_rows if slow else None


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

    (a, rows), (b, columns) = map(stack, (first, second), summed, batch, strict=False)
    # JAX transposes a weight's gradient next, which undoes the second form's transposition.
    cheaper = a.shape[-1] * (a.shape[-2] + b.shape[-1]) < b.shape[-2] * b.shape[-1]
    return (product(a, b) if cheaper else product(b, a).mT).reshape(*a.shape[:-2], *rows, *columns)
