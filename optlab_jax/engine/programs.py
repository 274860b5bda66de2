"""A group's programs for one layout and place, compiled side by side and shared where alike."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax.engine import accelerator, compile, cpu, hardware, jaxprs, limits, settings
from optlab_jax.engine.cost import is_brief
from optlab_jax.engine.hardware import Hardware, Place
from optlab_jax.engine.plan import Layout
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.run import Functions, Goal, Run, RunState, Tested
from optlab_jax.engine.settings import Settings
from optlab_jax.engine.traced import Point, Traced, Tree

# For each program: the method of `Run`, and the functions that stand for those that it calls.
_PROGRAMS: dict[str, tuple[Callable[..., Any], dict[str, str]]] = {
    "advance": (Run.advance, {"step": "step", "deploy": "deploy", "error": "error"}),
    "start": (Run.start, {"init": "init", "error": "error"}),
    "begin": (Run.begin, {"init_optimizer": "init_optimizer"}),
    "measure": (Run.measure, {"measure": "measure"}),
    "record": (Run.measure, {"measure": "record"}),
}


class Job(NamedTuple):
    """All that a worker needs to know of a group."""

    functions: Functions[Traced]
    rules: Rules
    layout: Layout
    machine: Hardware
    settings: Settings
    runs: int  # about how many it will have in all
    records: int  # of each

    @property
    def tested(self) -> Tested:
        if not self.rules.can_converge:
            return "never"
        if self.rules.test_every > 1:
            return "sometimes"
        return "with each gradient" if self.functions.error is self.functions.loss else "each step"

    @property
    def goal(self) -> Goal:
        rules, real = self.rules, jnp.result_type(float).type
        held_for = min((rules.hold - 1) * rules.test_every, 2**31 - 1)
        tol, atol = np.asarray([rules.tol or 0, rules.atol or 0], real)
        return Goal(tol, atol, np.int32(rules.test_every), np.int32(held_for))

    @property
    def state(self) -> RunState:
        """The shapes of one run's."""
        whole: list[Any] = [jax.ShapeDtypeStruct((), np.int32)] * 3
        weights, rest = self.functions.step.result
        return RunState(weights, rest, self.functions.error.result, *whole)


class Compiler:
    """What jobs share: threads that compile, their work, and the constants at each place."""

    def __init__(self) -> None:
        threads = min(3, limits.cores())  # much of a program's compiling is on one thread
        self._pool, self._lock = ThreadPoolExecutor(threads, "optlab-compile"), threading.Lock()
        self._programs: dict[Hashable, Future[Callable[..., Tree]]] = {}
        self._placed: dict[Hashable, tuple[object, jax.Array]] = {}

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def prepare(self, job: Job, place: Place) -> None:
        """Begin to compile all of a job's programs, the slowest first."""
        for name in _PROGRAMS:
            self.program(name, job, place)

    def program(self, name: str, job: Job, place: Place) -> Future[Callable[..., Tree]]:
        """`program(point, seed, own, shared)`, whose compiling begins now unless it has."""
        method, roles = _PROGRAMS[name]
        used = {role: getattr(job.functions, which) for role, which in roles.items()}
        used["key"] = job.functions.key
        key = method, *used.values(), job.layout, place
        if key not in self._programs:
            with self._lock:  # lowering holds Python's lock, so in turns the first is done sooner
                if key not in self._programs:
                    self._programs[key] = self._pool.submit(self._build(name, used, job, place))
        return self._programs[key]

    def _place(self, constant: object, place: Place) -> jax.Array:
        if (key := (id(constant), place)) not in self._placed:
            placed = jax.device_put(constant, hardware.sharding(place, constant))
            self._placed[key] = constant, placed
        return self._placed[key][1]

    def _build(
        self, name: str, used: dict[str, Traced], job: Job, place: Place
    ) -> Callable[[], Callable[..., Tree]]:
        """Lower a program, and give what compiles it."""
        method, layout, is_cpu = _PROGRAMS[name][0], job.layout, job.machine.is_cpu
        block = None if is_cpu else accelerator.block(job.rules)
        constants = {id(x): x for traced in used.values() for x in traced.constants}
        axes = {axis for traced in used.values() for axis in traced.axes}

        calls = job.runs * (1 + job.records * ("measure" in used))

        def of_one_run(
            lanes: tuple[str, ...],
            placed: Tree,
            point: Point,
            seed: jax.Array,
            own: Tree,
            shared: Tree,
        ) -> Tree:
            by_id = dict(zip(constants, placed, strict=True))
            bound = {role: _adapted(f, name, job).at(point, by_id) for role, f in used.items()}
            functions: Any = Functions(**dict.fromkeys(Functions._fields) | bound)
            return method(Run(functions, seed, job.tested, lanes, block), *own, *shared)

        with surroundings(job, place):
            placed = [self._place(x, place) for x in constants.values()]
            rows = layout.tiles * layout.width
            own, shared = _arguments(name, job, place)
            point = dict.fromkeys(axes, jax.ShapeDtypeStruct((), jnp.result_type(float)))
            per_row = stacked((point, np.uint32(0), own), place, rows)
            args = placed, *per_row, stacked(shared, place)
            donated = per_row[2][0] if name == "advance" else ()
            lowered = compile.lower(of_one_run, args, layout, place, donated)
        brief = name != "advance" and is_brief(used.values(), calls)
        options = (
            cpu.options(lowered.jaxpr, alone=layout.alone, brief=brief, packed=layout.packed)
            if is_cpu
            else {}
        )

        def finish() -> Callable[..., Tree]:
            with surroundings(job, place):
                program = compile.compiled(lowered, options, place)
            if program.memory > job.machine.memory and layout.halved():
                raise MemoryError(f"A batch would take {program.memory:,} bytes.")
            return lambda point, *args: program(placed, {k: point[k] for k in axes}, *args)

        return finish


@contextlib.contextmanager
def surroundings(job: Job, place: Place) -> Iterator[None]:
    """The caller's settings and mesh, in another thread."""
    mesh = jax.set_mesh(place) if job.machine.in_mesh else contextlib.nullcontext()
    with settings.applied(job.settings), mesh:
        yield


def _adapted(function: Traced, program: str, job: Job) -> Traced:
    """A function in the form that suits the hardware."""
    rule: jaxprs.Rule
    if job.machine.is_cpu and program == "advance":
        rule = cpu.packed_rule if job.layout.packed else cpu.step_rule
    elif job.machine.is_cpu:
        rule = cpu.convolution_rule
    elif accelerator.needs_precision(job.rules):
        rule = accelerator.full_precision
    else:
        return function
    return dataclasses.replace(function, body=jaxprs.rewritten(function.body, rule))


def stacked(tree: Tree, place: Place, *leading: int) -> Tree:
    """The shapes of arrays at `place` that have these dimensions before those of `tree`."""

    def shape(x: Tree) -> jax.ShapeDtypeStruct:
        sharding = hardware.sharding(place, x, len(leading))
        return jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


def _arguments(name: str, job: Job, place: Place) -> tuple[Tree, Tree]:
    """Examples of what a program is given: for each run, and for all."""
    whole, ends = np.int32(0), np.zeros(job.layout.slots, np.int32)
    if name == "start":
        return (), ()
    if name == "begin":
        return (job.functions.init.result, job.functions.error.result), (job.goal,)
    if name == "advance":
        return (job.state, whole), (job.goal, whole, ends)
    path = stacked(job.functions.deploy.result, place, len(ends))
    return (path, whole, whole), (ends, np.zeros(2, np.int32))
