"""Linen and NNX models behind one interface.

`init(key, inputs)` gives the trained parameters and the other state, and
`apply(params, state, inputs, key, training)` the outputs and the next state.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from optlab_jax.problems.base import Variables, is_key

# The names under which models take their mode, and what each is in training.
_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _mode(names: Any, training: bool) -> dict[str, Any]:
    return {name: value == training for name, value in _IN_TRAINING.items() if name in names}


def _set_layer_modes(training: bool, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Put Dropout and BatchNorm in evaluation mode even in a model that cannot be told to."""
    layer = context.module
    flags = {nn.Dropout: "deterministic", nn.BatchNorm: "use_running_average"}
    flag = flags.get(type(layer))
    if flag and context.method_name == "__call__":
        unset = getattr(layer, flag) is None and len(args) < 2 and kwargs.get(flag) is None
        if unset or not training:
            object.__setattr__(layer, flag, None)  # Flax refuses a mode that is given twice
            args, kwargs = args[:1], {**kwargs, flag: not training}
    return call(*args, **kwargs)


class _Linen:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._arguments = list(inspect.signature(module.__call__).parameters)  # type: ignore[operator]

    def _call(self, method: str, training: bool, *args: Any, **kwargs: Any) -> Any:
        mode = _mode(self._arguments, training)
        module = self._module if mode else self._module.clone(**_mode(vars(self._module), training))
        with nn.intercept_methods(functools.partial(_set_layer_modes, training)):
            return getattr(module, method)(*args, **mode, **kwargs)

    def init(self, key: jax.Array, inputs: jax.Array) -> Variables:
        return split_variables(self._call("init", True, key, inputs))

    def apply(self, params: Any, state: Any, inputs: Any, key: jax.Array, training: bool) -> Any:
        # Every stream of random numbers, dropout's too, falls back on the one named "params".
        variables = {"params": params, **state}
        return self._call("apply", training, variables, inputs, rngs=key, mutable=list(state))


class _NNX:
    def __init__(self, make: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._make = make
        module = nnx.eval_shape(lambda: self._new(jax.random.key(0)))
        self._graph, self._random = nnx.graphdef(module), nnx.state(module, nnx.RngState)
        self._arguments = list(inspect.signature(module.__call__).parameters)

    def _new(self, key: jax.Array) -> Any:
        taken = inspect.signature(self._make).parameters.values()  # a class shows only **kwargs
        by_name = any(p.name == "rngs" or p.kind is p.VAR_KEYWORD for p in taken)
        module = self._make(rngs=nnx.Rngs(key)) if by_name else self._make(nnx.Rngs(key))  # type: ignore[call-arg]
        if not isinstance(module, nnx.Module):
            raise TypeError(f"`model` returned a {type(module).__name__}, not an NNX module.")
        return module

    def init(self, key: jax.Array, inputs: jax.Array) -> Variables:
        return split_variables(self._new(key))

    def apply(self, params: Any, state: Any, inputs: Any, key: jax.Array, training: bool) -> Any:
        shapes, tree = jax.tree.flatten(self._random)
        streams = [
            jax.random.split(jax.random.fold_in(key, i), x.shape)
            if is_key(x)
            else jnp.zeros(x.shape, x.dtype)
            for i, x in enumerate(shapes)
        ]
        random = jax.tree.unflatten(tree, streams)
        module = nnx.merge(self._graph, params, state or nnx.State({}), random, copy=True)
        (module.train if training else module.eval)()
        extra = {"rngs": nnx.Rngs(key)} if "rngs" in self._arguments else {}
        outputs = module(inputs, **_mode(self._arguments, training), **extra)
        return outputs, split_variables(module).state


def split_variables(given: Any) -> Variables:
    """An NNX module or Linen's variables, as what is trained and what is only carried along."""
    if isinstance(given, Mapping):
        return Variables(given["params"], {k: v for k, v in given.items() if k != "params"})
    params, _, _, state = nnx.state(given, nnx.Param, nnx.RngState, nnx.Intermediate, ...)
    return Variables(params, state)


def adapt(model: Any) -> _Linen | _NNX:
    if isinstance(model, nn.Module):
        return _Linen(model)
    linen_class = inspect.isclass(model) and issubclass(model, nn.Module)
    if isinstance(model, nnx.Module) or linen_class or not callable(model):
        raise TypeError(
            "`model` must be a Linen module, such as `MLP()`, or a function that makes a new NNX"
            f" module for each seed, such as `lambda rngs: MLP(rngs=rngs)`. It is {type(model)}."
        )
    return _NNX(model)
