"""Linen and NNX models behind one interface."""

import functools
import inspect
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, traverse_util

from optlab_jax.problems import trees
from optlab_jax.problems.base import Params, Variables, is_key
from optlab_jax.problems.data import Batch
from optlab_jax.signatures import call_with, open_names, parameters

type Sown = dict[tuple[str, str], list[jax.Array]]  # by collection and name

# The names under which models take their mode, and what each is in training.
_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_FROZEN = "use_running_average"
_LAYER_FLAGS = ("deterministic", _FROZEN)


class Applied(NamedTuple):
    outputs: Any
    state: Params
    sown: Sown


class Network(Protocol):
    given: Variables | None  # the weights that the model came with

    def init(self, key: jax.Array) -> Variables: ...

    def apply(self, variables: Variables, inputs: Batch, key: jax.Array, training: bool) -> Applied:
        """Every random number comes from `key`."""


def _mode(names: Container[str], training: bool, is_frozen: bool | None) -> dict[str, Any]:
    """`is_frozen`: the model was built to use its running averages in training too."""
    values = {name: value == training for name, value in _IN_TRAINING.items()}
    values[_FROZEN] |= bool(is_frozen)
    return {name: value for name, value in values.items() if name in names}


def _spread(call: Callable[..., Any], inputs: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs as the model's arguments: by name or in order if it has one for each, else whole."""
    names = [name for name in open_names(call) if name not in (*_IN_TRAINING, "rngs")]
    if isinstance(inputs, Mapping) and set(inputs) <= set(names):
        return (), dict(inputs)
    if type(inputs) in (tuple, list) and 1 < len(inputs) <= len(names):
        return tuple(inputs), {}
    if isinstance(inputs, Mapping):
        needed = [p.name for p in parameters(call) if p.name in names and p.default is p.empty]
        if len(needed) > 1:
            raise ValueError(
                f"The model takes {', '.join(names)}, but the inputs are {', '.join(inputs)}."
                " Give each input the name of its argument."
            )
    return (inputs,), {}


def _set_layer_modes(training: bool, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Put any layer that has a mode in evaluation mode, even in a model that cannot be told to.

    In training a layer keeps the mode that it was given, so a frozen BatchNorm stays frozen.
    """
    layer = context.module
    flags = [flag for flag in _LAYER_FLAGS if flag in vars(layer)]
    if context.method_name != "__call__" or not flags:
        return call(*args, **kwargs)
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters(call)])
    bound, fields = signature.bind(*args, **kwargs), {flag: vars(layer)[flag] for flag in flags}
    for flag, field in fields.items():
        if flag in signature.parameters:
            mode = next((x for x in (bound.arguments.get(flag), field) if x is not None), False)
            bound.arguments[flag] = mode if training else True
            vars(layer)[flag] = None  # Flax refuses a mode that is given twice
        elif not training and field is not None:
            vars(layer)[flag] = True
    try:
        return call(*bound.args, **bound.kwargs)
    finally:
        vars(layer).update(fields)


def _listen(heard: dict[str, set[str]], call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Note the first argument of each of the methods in `heard`, which Flax does not intercept."""
    layer = context.module

    def noted(method: str, *args: Any, **kwargs: Any) -> Any:
        heard[method].add(args[0] if args else kwargs.get("col") or kwargs.get("name", "params"))
        return method == "has_rng" or getattr(type(layer), method)(layer, *args, **kwargs)

    added = [method for method in heard if method not in vars(layer)]
    vars(layer).update({method: functools.partial(noted, method) for method in added})
    try:
        return call(*args, **kwargs)
    finally:
        for method in added:
            del vars(layer)[method]


class _Linen:
    def __init__(self, module: nn.Module, example: Batch) -> None:
        self._module, variables = module.unbind() if module.scope else (module, None)
        self._example = example
        heard: dict[str, set[str]] = {"make_rng": set(), "has_rng": set(), "sow": set()}

        def rehearse(key: jax.Array) -> Mapping[str, Any]:
            fresh = self._call("init", True, example, key)
            kept = {name: x for name, x in fresh.items() if name not in heard["sow"]}
            self._call("apply", True, example, kept, rngs=key, mutable=True)
            return fresh

        with nn.intercept_methods(functools.partial(_listen, heard)):
            fresh = jax.eval_shape(rehearse, jax.eval_shape(jax.random.key, 0))
        self._sown, self.given = sorted(heard["sow"]), None
        self._streams = sorted((heard["make_rng"] | heard["has_rng"]) - {"params"})
        self._draws_from_params = "params" in heard["make_rng"]
        if variables is not None:
            wanted = self._kept(fresh)
            given = {name: x for name, x in variables.items() if name in wanted}
            source = "the variables that the model makes for these inputs"
            self.given = split_variables(trees.like("What it is bound to", given, wanted, source))

    def _kept(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in variables.items() if name not in self._sown}

    def _call(self, method: str, training: bool, inputs: Batch, *first: Any, **options: Any) -> Any:
        module, call = self._module, self._module.__call__  # type: ignore[operator]
        is_frozen = vars(module).get(_FROZEN) and not getattr(type(module), _FROZEN, False)
        mode = _mode(open_names(call), training, is_frozen)
        fields = {} if mode else _mode(vars(module), training, is_frozen)
        args, named = _spread(call, inputs)
        with nn.intercept_methods(functools.partial(_set_layer_modes, training)):
            return getattr(module.clone(**fields), method)(
                *first, *args, **named, **mode, **options
            )

    def init(self, key: jax.Array) -> Variables:
        return split_variables(self._kept(self._call("init", True, self._example, key)))

    def apply(self, variables: Variables, inputs: Batch, key: jax.Array, training: bool) -> Applied:
        # In evaluation `has_rng` is false, and a stream that is drawn from falls back on "params".
        names = self._streams if training else []
        names = ["params", *names] if self._draws_from_params or not names else [*names, "params"]
        rngs = {name: jax.random.fold_in(key, i) if i else key for i, name in enumerate(names)}
        params, state = variables
        outputs, changed = self._call(
            "apply", training, inputs, {"params": params, **state},
            rngs=rngs, mutable=[*state, *self._sown],
        )  # fmt: skip
        sown: Sown = {}
        for collection in self._sown:
            for path, x in traverse_util.flatten_dict(changed.get(collection, {})).items():
                sown.setdefault((collection, path[-1]), []).extend(jax.tree.leaves(x))
        return Applied(outputs, {name: changed[name] for name in state}, sown)


class _NNX:
    def __init__(self, model: nnx.Module | Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._make, self.given = model, None
        if isinstance(model, nnx.Module):
            module = _without_sown(nnx.clone(model))
            self.given = split_variables(module)
        else:
            module = nnx.eval_shape(lambda: self._new(jax.random.key(0)))
        self._graph, self._random = nnx.graphdef(module), nnx.state(module, nnx.RngState)

    def _new(self, key: jax.Array) -> nnx.Module:
        make: Any = self._make
        # A class shows only **kwargs.
        by_name = any(p.name == "rngs" or p.kind is p.VAR_KEYWORD for p in parameters(make))
        module = make(rngs=nnx.Rngs(key)) if by_name else make(nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise TypeError(f"`model` returned a {type(module).__name__}, not an NNX module.")
        return module

    def init(self, key: jax.Array) -> Variables:
        return split_variables(self._new(key))

    def apply(self, variables: Variables, inputs: Batch, key: jax.Array, training: bool) -> Applied:
        shapes, tree = jax.tree.flatten(self._random)
        streams = [
            jax.random.split(jax.random.fold_in(key, i), x.shape)
            if is_key(x)
            else jnp.zeros(x.shape, x.dtype)
            for i, x in enumerate(shapes)
        ]
        module = nnx.merge(self._graph, *variables, jax.tree.unflatten(tree, streams), copy=True)
        before = {path for path, _ in nnx.to_flat_state(nnx.state(module))}
        if training:  # a layer keeps the mode that it was built with, if it has one
            for flag in _LAYER_FLAGS:
                unset = functools.partial(lambda flag, _, x: getattr(x, flag, 0) is None, flag)
                module.set_attributes(unset, raise_if_not_found=False, **{flag: False})
        else:
            module.eval()
        args, named = _spread(module.__call__, inputs)
        mode = _mode(open_names(module.__call__), training, getattr(module, _FROZEN, False))
        with warnings.catch_warnings():
            # `nnx.capture` would drop whatever is sown under a type that we cannot know.
            warnings.filterwarnings("ignore", "Using 'Module.sow", DeprecationWarning)
            outputs = call_with(
                functools.partial(module.__call__, **named, **mode), *args, rngs=nnx.Rngs(key)
            )
        sown: Sown = {}
        for path, x in nnx.to_flat_state(nnx.state(module)):
            if path not in before:
                sown.setdefault((type(x).__name__, str(path[-1])), []).extend(jax.tree.leaves(x))
        kept = nnx.filter_state(split_variables(module).state, lambda path, _: path in before)
        return Applied(outputs, kept, sown)


def _without_sown(module: nnx.Module) -> nnx.Module:
    """What an earlier call has sown would count again. Sowing appends to a tuple."""

    def is_sown(path: Any, x: Any) -> bool:
        return isinstance(x, nnx.Variable) and isinstance(x.get_raw_value(), tuple)

    nnx.pop(module, nnx.All(nnx.Not(nnx.Param), nnx.Any(nnx.Intermediate, is_sown)))
    return module


def split_variables(given: Any) -> Variables:
    """A module with weights, or Linen's variables, as what is trained and what is carried along."""
    given = given.variables if isinstance(given, nn.Module) else given
    if isinstance(given, Mapping):
        return Variables(given.get("params", {}), {k: v for k, v in given.items() if k != "params"})
    params, _, state = nnx.state(given, nnx.Param, nnx.RngState, ...)
    return Variables(params, state)


def adapt(model: Any, example: Batch) -> Network:
    """`example` is a batch of inputs, from which Linen takes the shapes of its weights."""
    if isinstance(model, nn.Module):
        return _Linen(model, example)
    if not callable(model) or (inspect.isclass(model) and issubclass(model, nn.Module)):
        raise TypeError(
            "`model` must be a Linen module, such as `MLP()`; an NNX module; or a function that"
            " makes a new one for each seed, such as `lambda rngs: MLP(rngs=rngs)`. It is"
            f" {type(model)}."
        )
    return _NNX(model)
