"""A tile's loop with the axes of every array reversed, so that its runs lie side by side.

vmap puts the runs first, and a CPU then vectorises along one run's numbers, which may be too few to
fill a register. With the runs last, each instruction serves 8 or 16 of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from optlab_jax.engine import jaxprs
from optlab_jax.engine.jaxprs import Atom, Value

SHORT_ROW = 8  # a last axis of fewer numbers fills no register
_TERMS = 4  # LLVM vectorises around a reduction only if it is short enough to unroll
_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not
    optimization_barrier or pow rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MIRRORED = frozenset("concatenate pad rev slice split squeeze stack transpose unstack".split())  # noqa: SIM905
_OTHERS = frozenset(
    """bitcast_convert_type broadcast_in_dim dynamic_slice gather iota iota_2x32_shape random_bits
    random_fold_in random_seed random_split random_unwrap random_wrap reshape""".split()  # noqa: SIM905
)
_IN_ONE_KERNEL = _ELEMENTWISE | _MIRRORED | _OTHERS | set(_REDUCTIONS)


def _is_wide(equation: JaxprEqn) -> bool:
    """Whether its floats are those in which XLA itself would add."""
    types = jaxprs.types([*equation.invars, *equation.outvars])
    return all(x.dtype in (jnp.float32, jnp.float64) for x in types)


def _turned(x: Value) -> Value:
    return lax.transpose(x, range(jnp.ndim(x))[::-1]) if jnp.ndim(x) > 1 else x


def _kept(x: jax.Array) -> jax.Array:
    """A value of each run, in memory. XLA would compute it anew for each number that it meets."""
    return lax.optimization_barrier(x)


def _folded(name: str, x: jax.Array, axis: int) -> jax.Array:
    """A reduction of a few slices at a time, by which a sum also loses fewer digits."""
    if (size := x.shape[axis]) <= _TERMS:
        return getattr(lax, name)(x, (axis,))
    length, join = size // _TERMS, _REDUCTIONS[name]
    parts = [lax.slice_in_dim(x, i - length, i, 1, axis) for i in range(length, size + 1, length)]
    total = _folded(name, functools.reduce(join, parts), axis)
    if left := size % length:
        rest = lax.slice_in_dim(x, size - left, size, 1, axis)
        return join(total, _folded(name, rest, axis))
    return total


def _product(first: jax.Array, second: jax.Array, **how: Any) -> jax.Array:
    """What the primitive `dot_general` computes, as short sums of elementwise products."""
    summed, batch = how["dimension_numbers"]
    out = jax.eval_shape(functools.partial(lax.dot_general_p.bind, **how), first, second)
    place, spread = len(batch[0]), []
    for x, own, kept in zip((first, second), summed, batch, strict=True):
        free = [i for i in range(x.ndim) if i not in (*own, *kept)]
        x = lax.collapse(lax.transpose(x, (*kept, *free, *own)), len(kept) + len(free))
        places = *range(len(kept)), *range(place, place + len(free)), out.ndim
        spread.append(lax.broadcast_in_dim(x.astype(out.dtype), (*out.shape, x.shape[-1]), places))
        place += len(free)

    size = x.shape[-1]
    # Products are summed as they are made, unless each sum would be too small for its own loop.
    terms = size if size > _TERMS * max(1, out.size) else _TERMS

    def some(start: int) -> jax.Array:
        a, b = (x[..., start : start + terms] for x in spread)
        return lax.reduce_sum(lax.mul(a, b), (out.ndim,))

    return functools.reduce(lax.add, map(some, range(0, max(1, size), terms)))


def step_rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """For one run's program: under vmap, a matrix product would not leave the runs first."""
    if equation.primitive is lax.dot_general_p and _is_wide(equation):
        return functools.partial(_product, **equation.params)
    return None


def _mirrored(how: dict[str, Any], last: int) -> dict[str, Any]:
    """An operation's parameters, for arrays whose axes up to `last` are reversed."""
    mirrored = {}
    for name, value in how.items():
        if name in ("axis", "dimension"):
            value = last - value
        elif name in ("axes", "dimensions"):
            value = tuple(sorted(last - i for i in value))
        elif name == "permutation":
            value = tuple(last - i for i in value[::-1])
        elif name != "sizes" and isinstance(value, tuple):
            value = value[::-1]
        mirrored[name] = value
    return mirrored


def _apply(equation: JaxprEqn, *args: Value) -> Any:
    """The equation's results, reversed, from its reversed inputs."""
    primitive, how, name = equation.primitive, equation.params, equation.primitive.name
    ranks = [x.ndim for x in jaxprs.types([*equation.invars, *equation.outvars])]
    last = max(ranks, default=0) - 1
    if name in jaxprs.CALLS:
        return _call(*jaxprs.inner(equation), *args)
    if name == "scan":
        return jaxprs.scan(how, _call, *args, axis=-1)
    if name == "broadcast_in_dim":
        places = [last - i for i in how["broadcast_dimensions"][::-1]]
        x = _kept(*args) if last in places else args[0]
        return lax.broadcast_in_dim(x, how["shape"][::-1], places)
    if name in _REDUCTIONS and (name != "reduce_sum" or _is_wide(equation)):
        axes = [last - i for i in sorted(how["axes"])]
        found = functools.reduce(functools.partial(_folded, name), axes, *args)
        return _kept(found) if any(args[0].shape[i] > _TERMS for i in axes) else found
    if name in _REDUCTIONS or name in _MIRRORED:
        return primitive.bind(*args, **_mirrored(how, last))
    if name in _ELEMENTWISE or (name == "bitcast_convert_type" and len(set(ranks)) == 1):
        return primitive.bind(*args, **how)
    # XLA fuses these transpositions, if it fuses the operation.
    found = primitive.bind(*map(_turned, args), **primitive.get_bind_params(how))
    return jax.tree.map(_turned, found)


def _call(jaxpr: Jaxpr, *args: Value) -> list[Value]:
    given = *map(_turned, jaxpr.consts), *args
    values = dict(zip(map(id, (*jaxpr.constvars, *jaxpr.invars)), given, strict=True))

    def read(atom: Atom) -> Value:
        return atom.val if isinstance(atom, Literal) else values[id(atom)]

    for equation in jaxpr.eqns:
        found = jax.tree.leaves(_apply(equation, *map(read, equation.invars)))
        values |= zip(map(id, equation.outvars), found, strict=True)
    return list(map(read, jaxpr.outvars))


def can_pack(jaxpr: Jaxpr) -> bool:
    """Whether one run's program can be packed, once `step_rule` has rewritten it."""
    return all(
        e.primitive.name in _IN_ONE_KERNEL or step_rule(e) for e, _ in jaxprs.equations(jaxpr)
    )


def rule(equation: JaxprEqn) -> Callable[..., list[jax.Array]] | None:
    """An innermost `while` loop, reversed and as one kernel."""
    parts = jaxprs.inner(equation) if equation.primitive is lax.while_p else []
    if not parts or any(map(jaxprs.has_while, parts)):
        return None
    if jaxprs.primitives(*parts) - _IN_ONE_KERNEL:  # XLA would abort the process
        return None
    if jaxprs.types(equation.params["cond_jaxpr"].outvars)[0].ndim:  # each run has its own turns
        return None
    loop = functools.partial(jaxprs.loop, equation.params, _call)
    whole = xla_metadata_call(loop, xla_cpu_small_call="true", inlineable="false")
    return lambda *args: list(map(_turned, whole(*map(_turned, args))))
