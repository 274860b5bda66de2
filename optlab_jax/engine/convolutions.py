"""Small convolutions as matrix products, for a CPU.

There XLA's own are five times as slow inside a loop, and up to twice as slow under `vmap`. A matrix
of the input's patches takes more memory, so it pays only while that fits in the cache.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_MOST_SLICES = 32  # each is compiled


def patch_bytes(equation: Any) -> float:
    """The size of a convolution's patches, or infinity if it is not to be written so."""
    inputs, kernel, outputs = (v.aval for v in (*equation.invars, *equation.outvars))
    features, _, *widths = (kernel.shape[i] for i in equation.params["dimension_numbers"].rhs_spec)
    groups = equation.params["feature_group_count"] * equation.params["batch_group_count"]
    if groups > 1 or sum(widths) > _MOST_SLICES or not kernel.size * outputs.size:
        return math.inf
    return inputs.dtype.itemsize * outputs.size * kernel.size / features**2


def _product(inputs: jax.Array, kernel: jax.Array, **how: Any) -> jax.Array:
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


def _equation(equation: Any) -> Any:
    if equation.primitive is lax.conv_general_dilated_p and patch_bytes(equation) < math.inf:
        product = jax.jit(functools.partial(_product, **equation.params))
        (call,) = jax.make_jaxpr(product)(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    return equation.replace(params={k: as_products(v) for k, v in equation.params.items()})


def as_products(x: Any) -> Any:
    """A jaxpr, or an equation's parameter that may hold some, with its convolutions replaced."""
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[_equation(equation) for equation in x.eqns])
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=as_products(x.jaxpr))
    return tuple(map(as_products, x)) if type(x) is tuple else x
