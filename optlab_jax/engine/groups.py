"""Trials into groups, each of which is traced once.

A group is the runs that share their optimizer and every value that is not traced.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optlab_jax import checks
from optlab_jax.engine import jaxprs, optimizing
from optlab_jax.engine.axes import Label, Setting, label
from optlab_jax.engine.factories import Factory
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.run import Functions
from optlab_jax.engine.table import Column
from optlab_jax.engine.traced import Arrays, Draft, Point, Traced, Tree, trace_together
from optlab_jax.engine.tracing import Drafts, TracedProblem
from optlab_jax.engine.trials import Trials, partition
from optlab_jax.problems.base import Problem

MAX_GROUPS = 1000

type Check = tuple[str, checks.Range, str | None]  # a name, its range, and the axis that it is


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    functions: Functions[Traced]
    metrics: Traced
    weights: Tree  # the shapes of the user's trees
    rest: Tree
    checks: list[Check]  # on traced values
    derived: Traced  # those of them that are no axis
    chance: Mapping[str, float]  # the problem's

    @property
    def is_noisy(self) -> bool:
        """Whether a step draws from its keys."""
        *_, key, _, run_key = jaxprs.arguments_used(self.functions.step.body)
        return key or run_key

    @property
    def columns(self) -> dict[str, Column]:
        values = self.functions.measure.result["values"]
        names = sorted(values, key=lambda name: name != "final_loss")
        return {name: Column(values[name].dtype.name, values[name].shape) for name in names}


class Member(NamedTuple):
    """The points of some trials that are of one group."""

    labels: dict[str, Label]  # what they have in common
    points: np.ndarray
    group: Group


class _Recipe(NamedTuple):
    """What a group is made from."""

    optimizer: str | None
    values: Setting  # at its first point
    traced: tuple[str, ...]
    steps: Setting  # for a factory that names it

    def plain(self, factory: Factory) -> Setting:
        values = {k: v for k, v in factory.taken(self.values).items() if k not in self.traced}
        return values | (self.steps if factory.names_steps else {})

    def key(self, factory: Factory) -> Hashable:
        """The same for recipes that give the factory the same."""
        plain = {k: (type(v), label(v)) for k, v in self.plain(factory).items()}
        return id(factory), *plain.items(), *filter(factory.takes, self.traced)


class Groups:
    """Traces each group when it is first asked for, and keeps it."""

    def __init__(
        self, problem: Factory, optimizers: Mapping[str | None, Factory], rules: Rules
    ) -> None:
        self._problem, self._optimizers, self._rules = problem, optimizers, rules
        self._arrays = Arrays()
        self._built: dict[Hashable, Any] = {}
        self._groups: dict[Hashable, Group] = {}
        self._untraceable: dict[str | None, set[str]] = {name: set() for name in optimizers}
        self._at_fault: _Recipe | None = None

    def members(self, *each: Trials) -> list[list[Member]]:
        """For each of these trials its groups, after refusing what cannot run."""
        while True:
            wanted = [self._recipes(trials) for trials in each]
            try:
                self._trace(recipe for own in wanted for _, _, recipe in own)
                break
            except Exception:
                if self._at_fault is None or not self._found_untraceable(self._at_fault):
                    raise
        found = [
            [Member(labels, points, self._groups[self._key(r)]) for labels, points, r in own]
            for own in wanted
        ]
        for trials, members in zip(each, found, strict=True):
            for member in members:
                _check_values(trials, member)
        return found

    def _key(self, recipe: _Recipe) -> Hashable:
        return recipe.key(self._problem), recipe.key(self._optimizers[recipe.optimizer])

    def _recipes(self, trials: Trials) -> list[tuple[dict[str, Label], np.ndarray, _Recipe]]:
        everyone, found = np.arange(len(trials.steps)), []
        planned = trials.steps if trials.planned is None else trials.planned
        for own in trials.partition(trials.axes.keys() & {"optimizer"}, everyone):
            name = trials.setting(own[0]).get("optimizer")
            factories = self._problem, self._optimizers[name]
            floats = (k for k, axis in trials.axes.items() if axis.of_floats)
            traced = tuple(sorted(k for k in floats if k not in self._untraceable[name]))
            plain = [k for k in trials.axes if k not in traced]
            gets_steps = "steps" not in {*trials.axes, *trials.fixed} and any(
                factory.names_steps for factory in factories
            )
            keys = [trials.positions[k][own] for k in plain] + [planned[own]] * gets_steps
            for points in partition(own, keys):
                first = int(points[0])
                steps = {"steps": int(planned[first])} if gets_steps else {}
                setting = trials.setting(first)
                values = {k: v for k, v in setting.items() if k != "optimizer"}
                recipe = _Recipe(name, values, traced, steps)
                found.append((trials.labels(first, plain) | steps, points, recipe))
        if len(found) > MAX_GROUPS:
            refused = ", ".join(sorted(set().union(*self._untraceable.values())))
            raise ValueError(
                f"The axes {', '.join(found[0][0])} need {len(found):,} compilations, and the limit"
                f" is {MAX_GROUPS:,}. Write numbers as floats, which are traced, or sweep fewer."
                + (f" A factory cannot trace {refused}: use jax.numpy on it." if refused else "")
            )
        return found

    def _found_untraceable(self, recipe: _Recipe) -> bool:
        """After a failure, find the axes that must be plain floats, or raise what is wrong."""
        factories = self._problem, self._optimizers[recipe.optimizer]
        suspects = [k for k in recipe.traced if any(factory.takes(k) for factory in factories)]

        def attempt(*traced: str) -> None:
            self._trace_setting([recipe._replace(traced=traced)])

        if not suspects:
            return False
        try:
            attempt()
        except Exception as error:
            raise error from None
        innocent: list[str] = []
        for name in suspects:
            if len(innocent) + 1 < len(suspects):  # with all of them it has failed already
                with contextlib.suppress(Exception):
                    attempt(*innocent, name)
                    innocent.append(name)
        for name in set(suspects) - set(innocent):
            for optimizer in self._optimizers if self._problem.takes(name) else [recipe.optimizer]:
                self._untraceable[optimizer].add(name)
        return True

    def _trace(self, recipes: Iterable[_Recipe]) -> None:
        """Trace those that are new. Optimizers share one call of the problem's factory."""
        new: dict[Hashable, dict[Hashable, _Recipe]] = {}
        for recipe in recipes:
            if (key := self._key(recipe)) not in self._groups:
                new.setdefault(recipe.key(self._problem), {})[key] = recipe
        for own in new.values():
            self._groups |= zip(own, self._trace_setting(list(own.values())), strict=True)

    def _build_plain(self, factory: Factory, recipe: _Recipe) -> None:
        """Call a factory that gets no tracer outside any trace, as the user's own code would."""
        self._at_fault = recipe
        if not any(map(factory.takes, recipe.traced)) and recipe.key(factory) not in self._built:
            self._built[recipe.key(factory)] = factory.build(recipe.plain(factory))

    def _build(self, factory: Factory, recipe: _Recipe, point: Point) -> Any:
        self._at_fault = recipe
        if (key := recipe.key(factory)) in self._built:
            return self._built[key]
        return factory.build(recipe.plain(factory) | {name: point[name] for name in recipe.traced})

    def _trace_setting(self, recipes: list[_Recipe]) -> list[Group]:
        """The groups of one setting of the problem."""
        drafted: list[tuple[Drafts, list[Check], Draft]] = []
        for recipe in recipes:
            self._build_plain(self._problem, recipe)
            self._build_plain(self._optimizers[recipe.optimizer], recipe)

        def make(point: Point) -> dict[int, Draft]:
            with checks.deferred() as of_problem:
                problem: Problem = self._build(self._problem, recipes[0], point)
            shared = TracedProblem(problem, self._rules, self._arrays)
            for recipe in recipes:
                with checks.deferred() as own:
                    optimizer = self._build(self._optimizers[recipe.optimizer], recipe, point)
                    if recipe.traced and not own:  # `inject_hyperparams` makes its optimizer now
                        optimizing.init(optimizer, shared.first_weights())
                drafts = shared.with_optimizer(optimizer)
                drafted.append((drafts, *self._checks(of_problem + own, point)))
            return {id(d): d for x, _, more in drafted for d in (*x.functions, x.metrics, more)}

        axes = sorted({name for recipe in recipes for name in recipe.traced})
        traced = trace_together(make, axes, self._arrays)
        return [
            Group(
                Functions(*(traced[id(draft)] for draft in drafts.functions)),
                traced[id(drafts.metrics)],
                drafts.weights,
                drafts.rest,
                own,
                traced[id(derived)],
                drafts.chance,
            )
            for drafts, own, derived in drafted
        ]

    def _checks(self, deferred: list[checks.Deferred], point: Point) -> tuple[list[Check], Draft]:
        axis_of = {id(value): name for name, value in point.items()}
        derived = [check.value for check in deferred if id(check.value) not in axis_of]
        found = [(check.name, check.allowed, axis_of.get(id(check.value))) for check in deferred]
        return found, self._arrays.draft(lambda: derived)


def _check_values(trials: Trials, member: Member) -> None:
    """Make the checks that tracing put off, on the values that the runs will really get."""
    group, dtype = member.group, jnp.result_type(float)

    def values(axis: str) -> np.ndarray:
        return trials.column(axis, member.points)

    def derive(point: Point, placed: Any) -> list[jax.Array]:
        return group.derived.at(point, placed)()

    derived = iter(())
    if group.derived.result:
        point = {axis: values(axis).astype(dtype) for axis in group.derived.axes}
        each = jax.vmap(derive, (0, None), axis_size=len(member.points))
        derived = iter(jax.jit(each)(point, {id(x): x for x in group.derived.constants}))
    for name, allowed, axis in group.checks:
        if axis is not None:
            checks.number(name, values(axis), allowed)
        try:
            checks.number(
                name, next(derived) if axis is None else values(axis).astype(dtype), allowed
            )
        except ValueError as error:
            raise ValueError(
                f"{error} That comes from the axes, computed in {dtype}: change them, or, if"
                " rounding is the cause, run under jax.enable_x64(True)."
            ) from None
