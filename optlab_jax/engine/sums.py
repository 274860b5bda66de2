"""What a program's sums ask of XLA's compiler for the CPU."""

import math
from typing import Any, NamedTuple

from optlab_jax.engine.survey import primitives

_SAFE = 2**15  # up to here a float32 sum needs no pairwise summation
_LONG = 128

# XLA either fuses a sum with what it sums, or hands it to a library. In nanoseconds:
_A_ROW = 8.0  # what the library takes for each row of the array, however short
_SAVED_ON_COLUMNS = 2.0  # for each term: fused, all that leads up to it loses its vectorisation
_SAVED_ON_LONG_ROWS = 0.3


class Sums(NamedTuple):
    pairwise: bool  # whether one is so long that adding in order loses digits
    by_library: bool  # whether that is faster than fusing, which XLA does for all or none


def _saving(shape: tuple[int, ...], axes: tuple[int, ...]) -> float:
    """The time that the library saves on one sum."""
    last = max((i for i, n in enumerate(shape) if n > 1), default=None)
    if last is None or all(shape[i] == 1 for i in axes):
        return 0.0
    if last not in axes:
        return math.prod(shape) * (_SAVED_ON_COLUMNS - _A_ROW / shape[last])
    row = math.prod(shape[i] for i in axes)
    return math.prod(shape) * (_SAVED_ON_LONG_ROWS if row > _LONG else -_A_ROW / row)


def sums_of(jaxpr: Any) -> Sums:
    longest, saving = 0, 0.0
    for equation, repeats in primitives(jaxpr.eqns):
        if equation.primitive.name == "reduce_sum":
            axes = equation.params["axes"]
            saving += repeats * _saving(equation.invars[0].aval.shape, axes)
        elif equation.primitive.name == "dot_general":  # of vectors, it may become a sum
            axes = equation.params["dimension_numbers"][0][0]
        else:
            continue
        longest = max(longest, math.prod(equation.invars[0].aval.shape[i] for i in axes))
    return Sums(longest > _SAFE, saving > 0)
