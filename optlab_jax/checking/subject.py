"""The optimizer under test: what may be tuned, and the one setting at which it is probed."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optlab_jax import checks
from optlab_jax.analysis.spaces import Log, Range, Space
from optlab_jax.engine import optimizing
from optlab_jax.engine.axes import Axis, label
from optlab_jax.engine.factories import Factory
from optlab_jax.engine.traced import Tree
from optlab_jax.signatures import open_names, parameters

type OptimizerFactory = Callable[..., optax.GradientTransformation]

RATES = Log(1e-6, 1e2)
LARGE = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
RATE_NAMES = ("learning_rate", "lr", "rate", "step_size")


def _name(given: Any) -> str:
    if isinstance(given, functools.partial):
        bound = ", ".join(f"{name}={label(value)}" for name, value in given.keywords.items())
        return f"{_name(given.func)}({bound})"
    name = getattr(given, "__name__", "")
    return name if name.isidentifier() else "optimizer"


class Subject:
    """A factory with its space. Whatever is wrong with either is refused here, before any run."""

    def __init__(self, given: Any, space: Mapping[str, Any] | None) -> None:
        if isinstance(given, Mapping):
            raise TypeError("`check` takes one optimizer. Call it once for each.")
        self.name, self._factory = _name(given), Factory("optimizer", given)
        self.space = Space(space)
        factory, own = self._factory, dict(space or {})
        rate = RATE_NAMES[0]
        is_open = rate in open_names(given) if rate in factory.names else factory.takes(rate)
        if rate in factory.required or (space is None and is_open):
            self.space = Space(own := {rate: RATES} | own)
        self._refuse_names(own)
        self.rate = next(filter(self._is_free, RATE_NAMES), None)  # which the probes may set
        others = (name for name in self.space.sides if name != self.rate)
        self.setting = self.space.fixed | {name: self._typical(name) for name in others}
        self.reads_loss, self.state_size = self._trace()

    def _refuse_names(self, space: Mapping[str, Any]) -> None:
        factory = self._factory
        for name in space:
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
            if name not in (*space, "steps"):
                raise ValueError(
                    f"The optimizer needs `{name}`. Add it to `space`, as a range such as"
                    f" {{{name!r}: ol.Log(1e-6, 1e2)}}, a list of choices or a value."
                )

    def _is_free(self, name: str) -> bool:
        side = self.space.sides.get(name)
        return isinstance(side, Range) or (isinstance(side, Axis) and side.of_floats)

    def _typical(self, name: str) -> Any:
        """The factory's default if the space allows it; or the middle, or the first choice."""
        side = self.space.sides[name]
        default = next((p.default for p in parameters(self._factory.given) if p.name == name), None)
        if isinstance(side, Axis):
            return default if label(default) in map(label, side.values) else side.values[0]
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

    def at(self, rate: float) -> OptimizerFactory:
        """The optimizer at its one setting, and at this rate unless it has its own."""
        return self.factory(**{self.rate: rate} if self.rate else {})

    def _trace(self) -> tuple[bool, float]:
        """Whether an update needs more than a gradient, and its state's bytes over the weights'."""
        optimizer = self.at(1e-3)(**{"steps": 1000} if "steps" in self._factory.required else {})

        def loss(w: jax.Array) -> jax.Array:
            return jnp.sum(w * w)

        def kept(w: jax.Array) -> Tree:
            weights, state = optimizing.init(optimizer, w)
            gradient = jax.value_and_grad(loss)
            return optimizing.update(optimizer, gradient, loss, gradient(w), state, weights)

        with jax.enable_x64(False):
            weights, state = jax.eval_shape(kept, LARGE)
            try:
                jax.eval_shape(optimizer.update, LARGE, state, weights)
                reads_loss = False
            except TypeError, ValueError:
                reads_loss = True
        sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves((weights, state)))
        return reads_loss, sum(sizes) / (math.prod(LARGE.shape) * LARGE.dtype.itemsize) - 1
