"""Traced programs as bytes for another process with the same JAX.

Workers get these and not the user's functions, which they might have in an older version, call
with other settings, or see draw other data.
"""

import dataclasses
import functools
import importlib
import io
import sys
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.extend import core

from optlab_jax.engine import jaxprs
from optlab_jax.engine.traced import Traced
from optlab_jax.problems.base import is_key


def _named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _jaxpr(parts: dict[str, Any]) -> core.Jaxpr:
    return core.Jaxpr(**parts, debug_info=core.DebugInfo("jit", "run", None, None))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Primitives and JAX's markers are known by their identity, so they travel by name.
        self._names = {
            id(value): (module, name)
            for module in sorted(sys.modules, key=len, reverse=True)
            for name, value in list(getattr(sys.modules[module], "__dict__", {}).items())
            if str(type(value).__module__).startswith("jax._src")
            and (module.startswith("jax.") or isinstance(value, core.Primitive))
            and module != "__main__"
        }

    def reducer_override(self, x: Any) -> Any:
        if id(x) in self._names:
            return _named, self._names[id(x)]
        if isinstance(x, Traced):  # the rules for derivatives are Python, and have done their work
            plain = {
                k: jaxprs.rewritten(getattr(x, k), _without_rules) for k in ("prepare", "body")
            }
            return Traced, tuple(vars(dataclasses.replace(x, **plain)).values())  # type: ignore[arg-type]
        if isinstance(x, core.Jaxpr):
            parts = "constvars", "invars", "outvars", "eqns", "effects", "consts"
            return _jaxpr, ({name: getattr(x, name) for name in parts},)
        if isinstance(x, core.JaxprEqn):
            return core.new_jaxpr_eqn, (x.invars, x.outvars, x.primitive, x.params, x.effects)
        if isinstance(x, np.ndarray) and hasattr(x, "aval"):  # JAX's own pickle of it is broken
            return type(x), (np.asarray(x), x.aval)
        if isinstance(x, jax.Array) and not is_key(x):
            return functools.partial(np.asarray, dtype=x.dtype), (np.asarray(x),)
        return super().reducer_override(x)


def _without_rules(equation: core.JaxprEqn) -> Any:
    return jaxprs.inlined(equation) if equation.primitive.name.startswith("custom_") else None


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
