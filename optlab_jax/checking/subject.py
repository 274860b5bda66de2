"""The optimizer under test: what may be tuned, and the one setting at which it is probed."""

import contextlib
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optlab_jax import checks
from optlab_jax.analysis.spaces import Log, Space
from optlab_jax.checking import rates
from optlab_jax.checking.rates import OptimizerFactory
from optlab_jax.engine import optimizing
from optlab_jax.engine.axes import Axis, label
from optlab_jax.engine.factories import Factory
from optlab_jax.engine.traced import Tree
from optlab_jax.signatures import open_names, parameters

RATE = "learning_rate"
RATES = Log(1e-6, 1e2)
LARGE = (1024, 1024)


def _name(given: Any) -> str:
    if isinstance(given, functools.partial):
        bound = ", ".join(f"{name}={label(value)}" for name, value in given.keywords.items())
        return f"{_name(given.func)}({bound})"
    name = getattr(given, "__name__", "")
    return name if name.isidentifier() else "optimizer"


def cause(error: Exception) -> str:
    """An error in few enough words for a sentence."""
    return f"{type(error).__name__}: {str(error).partition('\n')[0][:160].rstrip('.')}"


def _loss(w: jax.Array) -> jax.Array:
    return jnp.sum(w * w)


def _after_one_step(optimizer: optax.GradientTransformation, w: jax.Array) -> Tree:
    weights, state = optimizing.init(optimizer, w)
    gradient = jax.value_and_grad(_loss)
    return optimizing.update(optimizer, gradient, _loss, gradient(w), state, weights)


def _bytes(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


class Subject:
    """A factory with its space. Whatever is wrong with either is refused before any run.

    Attributes:
        setting: a value for each name in the space, but for a rate that the probes may set.
        rate: the name of its learning rate, if the space has one.
        state_size: the bytes of its state over those of a large float32 matrix.
        reads_loss: whether an update needs more than gradients.
    """

    def __init__(self, given: Any, space: Mapping[str, Any] | None) -> None:
        if isinstance(given, Mapping):
            raise TypeError("`check` takes one optimizer. Call it once for each.")
        self.name = _name(given)
        role = self.name if self.name == "optimizer" else f"`{self.name}`"
        self._factory = factory = Factory(role, given)
        if space is None and (
            RATE in open_names(given) if RATE in factory.names else factory.takes(RATE)
        ):
            space = {RATE: RATES}
        self.space = Space(space)
        self._refuse_names([*self.space.sides, *self.space.fixed])
        self.setting = self.space.fixed | {name: self._typical(name) for name in self.space.sides}
        self.state_size, self.reads_loss = self._trace()
        self.rate = self._find_rate()
        if self.rate in self.space.sides:
            del self.setting[self.rate]

    def _refuse_names(self, names: list[str]) -> None:
        factory = self._factory
        for name in names:
            if not factory.takes(name):
                remedy = (
                    checks.choices(name, factory.names)
                    if factory.names
                    else f"Pass a factory that has it, such as `lambda {name}: ...`."
                )
                raise ValueError(f"The optimizer has no setting {name!r}. {remedy}")
            if name.startswith("probe_"):
                raise ValueError(f"`check` uses names like {name!r} itself. Rename the setting.")
        for name in factory.required:
            if name not in (*names, "steps"):
                raise ValueError(
                    f"The optimizer needs `{name}`. Add it to `space`, as a range such as"
                    f" {{{name!r}: ol.Log(1e-6, 1e2)}}, a list of choices or a value."
                )

    def _typical(self, name: str) -> Any:
        """The factory's default if the space allows it; or the middle, or the first choice."""
        side = self.space.sides[name]
        default = next((p.default for p in parameters(self._factory.given) if p.name == name), None)
        if isinstance(side, Axis):
            return next((x for x in side.values if label(x) == label(default)), side.values[0])
        is_inside = isinstance(default, float) and side.low <= default <= side.high
        return default if is_inside else float(side.at(np.array(0.5)))

    def factory(self, *names: str, **setting: Any) -> OptimizerFactory:
        """A factory of these names alone, so that it takes no axis that is meant for a problem."""

        def build(**values: Any) -> optax.GradientTransformation:
            return self._factory.build(self.setting | setting | values)

        wants_steps = self._factory.names_steps and "steps" not in (*self.setting, *names)
        taken = [*names, *["steps"] * wants_steps]
        build.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in taken]
        )
        return build

    def at(self, rate: float, *names: str) -> OptimizerFactory:
        """A factory of `names`, at this rate unless the optimizer has its own."""
        return self.factory(*names, **{self.rate: rate} if self.rate in self.space.sides else {})

    def _built(self, **values: Any) -> optax.GradientTransformation:
        steps = {"steps": 1000} if self._factory.names_steps else {}
        return self._factory.build(steps | self.setting | values)

    def _trace(self) -> tuple[float, bool]:
        optimizer = self._built()
        for dtype in ("float64", "float32"):
            matrix = jax.ShapeDtypeStruct(LARGE, dtype)
            with jax.enable_x64(dtype == "float64"):
                try:
                    kept = jax.eval_shape(functools.partial(_after_one_step, optimizer), matrix)
                except Exception as error:
                    raise ValueError(
                        f"`check` gives an optimizer one {dtype} matrix as its weights, under"
                        f" `jax.jit`, and this one fails on that ({cause(error)}). If it treats"
                        " the parts of a model apart, check the rule for each part alone."
                    ) from error
        return _bytes(kept) / _bytes(matrix) - 1, _reads_loss(optimizer, matrix, *kept)

    def _find_rate(self) -> str | None:
        order = {name: i for i, name in enumerate(self._factory.names)}
        numbers = {
            name: float(value)
            for name in sorted(self.setting, key=lambda name: order.get(name, len(order)))
            if isinstance(value := self.setting[name], float | np.floating)
            or (name == RATE and isinstance(value, int))
        }
        if RATE in numbers:
            return RATE
        return rates.find(self.factory(*numbers), numbers) if numbers else None

    @functools.cached_property
    def swept_rate(self) -> str | None:
        """The name of the rate, if it is free and many values of it need only one compilation."""
        if (name := self.rate) is None or name not in self.space.sides:
            return None
        with contextlib.suppress(Exception):  # as from the `if` in a warmup-cosine schedule
            jax.eval_shape(
                lambda rate, w: _after_one_step(self._built(**{name: rate}), w),
                1e-3,
                jax.ShapeDtypeStruct(LARGE, jnp.result_type(float)),
            )
            return name
        return None


def _reads_loss(
    optimizer: optax.GradientTransformation, grads: Tree, weights: Tree, state: optax.OptState
) -> bool:
    def update(name: str | None, grads: Tree, weights: Tree, state: optax.OptState) -> Tree:
        extras = {"grad": grads, "grad_fn": lambda *_: grads}
        return optimizer.update(grads, state, weights, **{name: extras[name]} if name else {})

    for name in (None, "grad", "grad_fn"):
        with contextlib.suppress(TypeError, ValueError, KeyError), jax.enable_x64(False):
            jax.eval_shape(functools.partial(update, name), grads, weights, state)
            return False
    return True
