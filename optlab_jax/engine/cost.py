"""A rough price of one run's step, read from its program. Work is counted in additions."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from optlab_jax.engine import jaxprs, packing
from optlab_jax.engine.run import Functions
from optlab_jax.engine.traced import Traced, Tree

_RANDOM = 40  # one random number costs about so many additions
_MULTIPLY_ADD = 0.5  # and one of these inside a matrix product, so many
_READ = 4  # and a number of its factors, which the library first copies, so many
_LOOKUP = 100  # and reading or writing at a place that differs from lane to lane, so many
_PATCHES = 500  # and cutting a convolution's input into patches, so many for each number
_OPTIMISING = 1e7  # and optimising one equation takes as long as so many that are not
_UNFILLED = 3  # work on short rows takes so much longer
_LIBRARY = ("dot", "conv_", "fft", "sort", "gather", "scatter")
_UNFUSED = (*_LIBRARY, "random", "reduce")
_SEED, _POINT = 1, 2  # what a value varies with, as bits


class Cost(NamedTuple):
    operations: int  # those that do not fuse with their neighbours
    self_contained: bool  # whether none of them calls a library
    convolves: bool
    vmaps_well: bool  # whether each convolution is of data, and so just gains channels under vmap
    own_work: float
    seed_work: float  # what the runs of a seed share: drawing the minibatch
    point_work: float  # what the runs of a point share: reading what the factory computed
    data_work: float  # what all runs share: reading the data
    state_bytes: int
    peak_bytes: int
    vectorises: bool  # whether vmap leaves a run as it is
    apart_work: float = 0  # what each run does for itself if its tile has several seeds
    packed_work: float = math.inf  # if it can be packed: of a step and its test, in float32


def _size(x: Tree) -> int:
    return math.prod(getattr(x, "shape", ()))


def size_in_bytes(tree: Tree) -> int:
    return sum(_size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def _work(equation: JaxprEqn) -> float:
    name, size = equation.primitive.name, sum(_size(v.aval) for v in equation.outvars)
    shapes = [getattr(v.aval, "shape", ()) for v in equation.invars]
    if name == "dot_general":
        summed = math.prod(shapes[0][i] for i in equation.params["dimension_numbers"][0][0])
        return size * (1 + _MULTIPLY_ADD * summed)
    if name == "conv_general_dilated":
        channels = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
        return size * (1 + _MULTIPLY_ADD * math.prod(shapes[1]) / channels)
    return size * (_RANDOM if name.startswith(("random", "sort")) else 1)


def _dearer_in_short_rows(equation: JaxprEqn) -> int:
    shapes: list[tuple[int, ...]] = [getattr(v.aval, "shape", ()) for v in equation.outvars]
    short = any(len(shape) > 1 and 1 < shape[-1] < packing.SHORT_ROW for shape in shapes)
    return _UNFILLED if short and not equation.primitive.name.startswith(_UNFUSED) else 1


def _work_of(jaxpr: Jaxpr) -> float:
    return sum(n * _work(e) * _dearer_in_short_rows(e) for e, n in jaxprs.equations(jaxpr))


def is_brief(functions: Iterable[Traced], calls: int) -> bool:
    """Whether so many calls of these take less time than it would take to optimise them."""
    programs = [jaxpr for f in functions for jaxpr in (f.prepare, f.body)]
    equations = sum(1 for jaxpr in programs for _ in jaxprs.equations(jaxpr))
    return calls * sum(map(_work_of, programs)) < _OPTIMISING * (equations + 1)


@dataclasses.dataclass
class _Tally:
    work: list[float]  # by what it varies with
    apart: float = 0
    convolutions_of_data: int = 0

    def add(self, jaxpr: Jaxpr, inputs: Iterable[int]) -> list[int]:
        """Count a program whose inputs vary with these, and say what its outputs vary with."""
        varies = collections.defaultdict(int, zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            given = [varies[id(v)] for v in equation.invars]
            if equation.primitive.name == "jit":
                made = self.add(equation.params["jaxpr"], given)
            else:
                kind = functools.reduce(operator.or_, given, 0)
                self.work[kind] += _work_of(jaxpr.replace(eqns=[equation]))
                if kind == _SEED | _POINT:
                    self._add_shared(equation, given)
                made = [kind] * len(equation.outvars)
            varies |= zip(map(id, equation.outvars), made, strict=True)
        return [varies[id(v)] for v in jaxpr.outvars]

    def _add_shared(self, equation: JaxprEqn, given: list[int]) -> None:
        """What a run's own operation spends on an input that it has in common with others."""
        name, inputs = equation.primitive.name, jaxprs.types(equation.invars)
        if name == "dot_general":
            for factor, kind in zip(inputs, given, strict=True):
                self.work[kind] += _READ * factor.size * (kind != _SEED | _POINT)
        elif name.startswith(("gather", "scatter")) and given[1] == _SEED:
            self.apart += _LOOKUP * math.prod(inputs[1].shape[:-1])
        elif name == "conv_general_dilated" and not given[0] & _POINT:
            self.work[given[0]] += _PATCHES * inputs[0].size
            self.apart += _PATCHES * inputs[0].size * (given[0] == _SEED)
            self.convolutions_of_data += 1


def _vectorises(jaxpr: Jaxpr) -> bool:
    """Under vmap, Python is called otherwise, and other generators than JAX's default draw so."""
    for equation, _ in jaxprs.equations(jaxpr):
        name, keys = equation.primitive.name, (str(v.aval) for v in equation.invars)
        if "callback" in name or name in ("rng_bit_generator", "debug_print"):
            return False
        if name.startswith("random") and any("rbg" in key for key in keys):
            return False
    return True


def _dearer_when_packed(equation: JaxprEqn) -> int:
    if equation.primitive.name in ("gather", "dynamic_slice"):  # one number at a time, not rows
        return _LOOKUP
    if equation.primitive.name.startswith("random"):  # it fills the registers anyway
        return 2
    wide = any(x.dtype == "float64" for x in jaxprs.types(equation.outvars))
    return (1 + wide) * (3 if equation.primitive is lax.dot_general_p else 1)  # with no library


def _packed_work(functions: Iterable[Traced]) -> float:
    bodies = [function.body for function in functions]
    if not all(map(packing.can_pack, bodies)):
        return math.inf
    each = (pair for body in bodies for pair in jaxprs.equations(body))
    return sum(n * _work(e) * _dearer_when_packed(e) for e, n in each)


def cost_of(functions: Functions[Traced], *, tested: bool) -> Cost:
    step, state = functions.step, jax.tree.leaves(functions.step.result)
    made = len(step.prepare.outvars)
    data = len(step.body.invars) - made - len(state) - 3
    tally = _Tally(work := [0.0] * 4)
    inputs = [0] * data + [_POINT] * made + [_SEED | _POINT] * len(state) + [_SEED, 0, _SEED]
    tally.add(step.body, inputs)
    counts = [(e.primitive.name, repeats) for e, repeats in jaxprs.equations(step.body)]
    values = (
        size_in_bytes([v.aval for e, _ in jaxprs.equations(f.body) for v in e.outvars])
        for f in (step, functions.measure)
    )
    convolutions = sum(name == "conv_general_dilated" for name, _ in counts)
    return Cost(
        operations=2 + len(state) + sum(n for name, n in counts if name.startswith(_UNFUSED)),
        self_contained=not any(name.startswith(_LIBRARY) for name, _ in counts),
        convolves=convolutions > 0,
        vmaps_well=convolutions == tally.convolutions_of_data,
        own_work=work[_SEED | _POINT] + 20,
        seed_work=work[_SEED],
        point_work=work[_POINT],
        data_work=work[0],
        state_bytes=size_in_bytes(state) + 32,
        peak_bytes=max(values) + 3 * size_in_bytes(state) + 32,
        vectorises=all(_vectorises(j) for f in functions for j in (f.prepare, f.body)),
        apart_work=tally.apart,
        packed_work=_packed_work([step, *[functions.deploy, functions.error] * tested]),
    )
