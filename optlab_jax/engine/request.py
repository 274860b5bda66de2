"""What the user asked for: factories, grid and stopping rules, checked against each other."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optlab_jax import checks
from optlab_jax.engine import grid as grids
from optlab_jax.engine.grid import Grid, Group
from optlab_jax.problems.base import Problem

# The JAX settings that change what a run computes. Set by a context, they are local to a thread.
_JAX_SETTINGS = (
    "enable_x64",
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
)


def current_settings() -> dict[str, Any]:
    return {name: getattr(jax.config, f"jax_{name}") for name in _JAX_SETTINGS}


@contextlib.contextmanager
def applied(settings: Mapping[str, Any]) -> Iterator[None]:
    """Take on the caller's JAX settings, in another thread or process."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield


@dataclasses.dataclass(frozen=True)
class Rules:
    """When a run stops, and when it is recorded. `sweep` describes each."""

    steps: int
    tol: float | None = None
    atol: float | None = None
    hold: int = 1
    test_every: int = 1
    record_every: int | None = None
    curve_rows: int | None = None

    def __post_init__(self) -> None:
        checked = {
            "steps": checks.count("steps", self.steps, least=0),
            "hold": checks.count("hold", self.hold),
            "test_every": checks.count("test_every", self.test_every),
        }
        for name in ("record_every", "curve_rows"):
            if (value := getattr(self, name)) is not None:
                checked[name] = checks.count(name, value)
        for name in ("tol", "atol"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value := checks.number(name, value, checks.NON_NEGATIVE), float):
                    raise TypeError(f"`{name}` must be one number. Run one sweep for each.")
                checked[name] = value  # type: ignore[assignment]
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not self.can_converge and (self.hold, self.test_every) != (1, 1):
            raise ValueError(
                "`hold` and `test_every` say how a tolerance is tested. Set `tol` too."
            )
        if self.record_every is None and self.curve_rows is not None:
            raise ValueError("`curve_rows` says how curves are recorded. Set `record_every` too.")

    @property
    def can_converge(self) -> bool:
        return self.tol is not None or self.atol is not None

    @property
    def records(self) -> int:
        return 0 if self.record_every is None else self.steps // self.record_every + 1

    @property
    def unrecorded(self) -> "Rules":
        return dataclasses.replace(self, record_every=None, curve_rows=None)

    @property
    def recorded_steps(self) -> np.ndarray:
        return np.arange(self.records) * (self.record_every or 0)


def _is_optimizer(x: Any) -> bool:
    return not inspect.isclass(x) and hasattr(x, "init") and hasattr(x, "update")


class Source:
    """A problem or an optimizer: an instance, or a factory that is filled by name."""

    def __init__(self, role: str, given: Any) -> None:
        self.role, self.given = role, given
        self.is_factory = not self._is_instance(given)
        if self.is_factory and not callable(given):
            raise TypeError(f"The {role} must be {self._wanted}, or a factory of one: {given!r}.")
        found = inspect.signature(given).parameters.values() if self.is_factory else ()
        named = [p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in found)

    @property
    def _wanted(self) -> str:
        return "an optlab_jax.Problem" if self.role == "problem" else "a GradientTransformation"

    def _is_instance(self, x: Any) -> bool:
        return isinstance(x, Problem) if self.role == "problem" else _is_optimizer(x)

    def takes(self, name: str) -> bool:
        return self.takes_all or name in self.names

    def build(self, values: Mapping[str, Any]) -> Any:
        if not self.is_factory:
            return self.given
        made = self.given(**{name: value for name, value in values.items() if self.takes(name)})
        if not self._is_instance(made):
            raise TypeError(
                f"The {self.role} factory must return {self._wanted},"
                f" but returned a {type(made).__name__}."
            )
        return made


@dataclasses.dataclass(frozen=True)
class Request:
    problem: Source
    optimizers: dict[str | None, Source]
    grid: Grid
    fixed: dict[str, Any]
    rules: Rules
    settings: dict[str, Any]

    def values(self, group: Group, point: Mapping[str, Any]) -> dict[str, Any]:
        """What the factories of one run are filled from."""
        static = {name: self.grid.axes[name].values[i] for name, i in group.static.items()}
        return {**self.fixed, **static, **point}

    def build(
        self, group: Group, point: Mapping[str, Any]
    ) -> tuple[Problem, optax.GradientTransformationExtraArgs]:
        """The problem and optimizer of one run."""
        values = self.values(group, point)
        optimizer = self.optimizers[group.optimizer].build(values)
        return self.problem.build(values), optax.with_extra_args_support(optimizer)

    def problem_of(self, group: Group) -> tuple[int, ...]:
        """Groups for which this is the same differ in their optimizer alone."""
        return tuple(i for name, i in group.static.items() if self.problem.takes(name))

    @property
    def example_point(self) -> dict[str, float]:
        """A point to trace with. As Python floats, axis values adapt to the parameters' dtype."""
        return dict.fromkeys(self.grid.sizes(True), 0.0)


def parse(problem: Any, optimizer: Any, axes: Any, seeds: Any, rules: Rules) -> Request:
    optimizers: dict[str | None, Source]
    if not isinstance(optimizer, Mapping):
        names, optimizers = None, {None: Source("optimizer", optimizer)}
    elif optimizer:
        names = [str(name) for name in optimizer]
        optimizers = {str(n): Source(f"optimizer {n!r}", given) for n, given in optimizer.items()}
    else:
        raise ValueError("The dict of optimizers is empty. Give at least one.")
    grid, fixed = grids.parse(names, axes, seeds)
    request = Request(
        Source("problem", problem), optimizers, grid, fixed, rules, current_settings()
    )
    match_names([request.problem, *optimizers.values()], [*grid.axes, *fixed], "the axes")
    return request


def match_names(sources: list[Source], given: list[str], where: str) -> None:
    """Refuse a name that no factory takes, and a factory that lacks one."""
    known = dict.fromkeys(name for source in sources for name in source.names)
    for name in given:
        if not any(source.takes(name) for source in sources):
            remedy = (
                checks.choices(name, known)
                if known
                else f"Pass a factory that has it, such as `lambda {name}: ...`, not an instance."
            )
            raise ValueError(f"No factory has a parameter for the axis {name!r}. {remedy}")
    for source in sources:
        for name in source.required:
            if name not in given:
                raise ValueError(f"The {source.role} needs `{name}`. Add it to {where}.")
