"""What a loss does with the rows of its batch, read from its trace without running it.

Traced on two batches of different lengths, a function gives the same operations, and the axes that
differ in length are those that run over rows.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optlab_jax.problems.base import is_key

type Name = int  # of a value in a `Trace`
type Combine = Callable[..., jax.Array]  # reduces along `axis`

_COMBINE: dict[str, Combine] = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_and": jnp.all,
}
_CUTS = {"slice", "dynamic_slice", "dynamic_update_slice", "split", "pad"}
_ALONG = {"sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"}


class Operation(NamedTuple):
    equation: core.JaxprEqn
    inputs: list[Name]
    outputs: list[Name]


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """All of them, those of loops and inner functions too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


class Trace:
    """`function(params, batch, ...)` as one list of operations, with those under `jit` in line."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        # JAX remembers the trace of a function that it has seen, so it is shown a new one.
        jaxpr, self.result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
        self.jaxpr, self.args = jaxpr, args
        self.operations: list[Operation] = []
        self.constants: dict[Name, Any] = {}
        self._names = itertools.count()
        self.inputs = [next(self._names) for _ in jax.tree.leaves(args)]
        self.outputs = self._add(jaxpr, self.inputs)

    def _constant(self, value: Any) -> Name:
        name = next(self._names)
        self.constants[name] = value
        return name

    def _add(self, jaxpr: Any, inputs: list[Name]) -> list[Name]:
        given = [*map(self._constant, jaxpr.consts), *inputs]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atoms: Sequence[Any]) -> list[Name]:
            return [
                self._constant(x.val) if isinstance(x, core.Literal) else names[x] for x in atoms
            ]

        for equation in jaxpr.eqns:
            inputs = read(equation.invars)
            if equation.primitive is core.primitives.jit_p:
                outputs = self._add(equation.params["jaxpr"], inputs)
            else:
                outputs = [next(self._names) for _ in equation.outvars]
                self.operations.append(Operation(equation, inputs, outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def run(
        self, places: Sequence[int], args: Any, known: Mapping[Name, Any] | None = None
    ) -> dict[Name, Any]:
        """The values that the operations at `places` give. `args` may lack those it never reads."""
        leaves = jax.tree.leaves(args)
        values = {**self.constants, **dict(zip(self.inputs, leaves, strict=True)), **(known or {})}
        for equation, inputs, outputs in (self.operations[i] for i in places):
            primitive, given = equation.primitive, (values[name] for name in inputs)
            with equation.ctx.manager:
                found = primitive.bind(*given, **primitive.get_bind_params(equation.params))
            values.update(
                zip(outputs, found if primitive.multiple_results else [found], strict=True)
            )
        return values


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(x.aval, "shape", ()) for x in atoms]


def _row_axes(these: Sequence[Any], those: Sequence[Any]) -> list[list[int]]:
    return [
        [axis for axis, (i, j) in enumerate(zip(a, b, strict=False)) if i != j]
        for a, b in zip(_shapes(these), _shapes(those), strict=True)
    ]


def _pairs(a: Trace, b: Trace) -> list[tuple[core.JaxprEqn, core.JaxprEqn]]:
    """The equations of both side by side, or none if they differ in more than their shapes."""
    first, second = (
        [(e.primitive, len(e.invars), len(e.outvars)) for e in equations(t.jaxpr)] for t in (a, b)
    )
    if first != second:
        return []
    return [(x.equation, y.equation) for x, y in zip(a.operations, b.operations, strict=True)]


def bytes_a_row(a: Trace, b: Trace, more_rows: int) -> int:
    """How much the widest value grows with each row, where `b` has `more_rows` than `a`."""

    def sizes(trace: Trace) -> list[int]:
        values: list[Any] = [x.aval for e in equations(trace.jaxpr) for x in e.outvars]
        return [math.prod(x.shape) * x.dtype.itemsize for x in values if hasattr(x, "dtype")]

    small, large = sizes(a), sizes(b)
    grown = np.subtract(large, small) if len(small) == len(large) else large
    return max(1, int(np.max(grown, initial=0)) // more_rows)


def crossed_shapes(a: Trace, b: Trace) -> list[tuple[int, ...]] | None:
    """Where a column of outputs broadcasts against a row of data, or the reverse: their shapes."""
    learned = set(a.inputs[: len(jax.tree.leaves(a.args[0]))])
    for (x, y), operation in zip(_pairs(a, b), a.operations, strict=False):
        sides = [name in learned for name in operation.inputs]
        if any(sides):
            learned.update(operation.outputs)
        if sorted(sides) == [False, True] and x.primitive.name not in ("dot_general", "gather"):
            (left, right), out = _row_axes(x.invars, y.invars), _row_axes(x.outvars, y.outvars)
            if len(left) == len(right) == 1 and left != right and out == [sorted(left + right)]:
                return _shapes(x.invars)
    return None


def _drops_rows(x: core.JaxprEqn, y: core.JaxprEqn) -> bool:
    return any(_row_axes(x.invars, y.invars)) and not all(_row_axes(x.outvars, y.outvars))


def _keeps_rows_apart(x: core.JaxprEqn, y: core.JaxprEqn) -> bool:
    before, after = _row_axes(x.invars, y.invars), _row_axes(x.outvars, y.outvars)
    if _drops_rows(x, y) or any(len(axes) > 1 for axes in after):
        return False
    if before and before[0]:
        axis, name = before[0][0], x.primitive.name
        if name in _CUTS and _shapes(x.invars)[0][axis] != _shapes(x.outvars)[0][axis]:
            return False
        along = [x.params.get(key, ()) for key in ("axis", "dimension", "dimensions")]
        if name in _ALONG and axis in np.hstack(along):
            return False
    inner = (
        [e for jaxpr in core.jaxprs_in_params(outer.params) for e in jaxpr.eqns] for outer in (x, y)
    )
    return all(itertools.starmap(_keeps_rows_apart, zip(*inner, strict=True)))


def _equal(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return a is b
    return np.array_equal(a, b, equal_nan=True)


class Totals(NamedTuple):
    """A function as totals over rows, and what it then does with them, such as dividing two."""

    names: list[Name]
    combine: list[Combine]  # how each total of several batches follows from theirs
    after: list[int]  # the places of the operations that lead from the totals to the result


def totals(a: Trace, b: Trace) -> Totals | None:
    """How to get the result on many rows from one batch at a time, or None if that is not seen."""
    pairs = _pairs(a, b)
    found, late, early = Totals([], [], []), set(a.outputs), set[Name]()
    for place, (x, y) in reversed(list(enumerate(pairs))):
        _, inputs, outputs = a.operations[place]
        if not early.isdisjoint(outputs):
            # A number that depends on the batch's length may only count rows, as an index does.
            indexes = all(_row_axes(x.outvars, y.outvars)) and all(
                not jnp.issubdtype(getattr(out.aval, "dtype", float), jnp.inexact)
                for out in x.outvars
            )
            constants = (name for name in inputs if name in a.constants)
            same = indexes or all(_equal(a.constants[n], b.constants[n]) for n in constants)
            if not (same and _keeps_rows_apart(x, y)):
                return None
            early.update(inputs)
        if late.isdisjoint(outputs):
            continue
        if not any(_row_axes(x.invars, y.invars)):
            found.after.insert(0, place)
            late.update(inputs)
        elif x.primitive.name in _COMBINE and not any(_row_axes(x.outvars, y.outvars)):
            found.names.append(outputs[0])
            found.combine.append(_COMBINE[x.primitive.name])
            early.update(inputs)
        else:
            return None
    # Each batch has a key of its own, so no one draw holds for the totals.
    keys = (n for n, x in zip(a.inputs, jax.tree.leaves(a.args), strict=True) if is_key(x))
    return found if pairs and late.isdisjoint(keys) else None
