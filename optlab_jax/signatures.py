"""Giving a user's function the optional arguments that it names, and no others."""

import annotationlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Its annotations stay unread: they may name what was imported only for a type checker."""
    try:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:  # a function written in C may have none
        return []
    return list(signature.parameters.values())


def open_names(function: Callable[..., Any], skip: int = 0) -> list[str]:
    """The parameters that can be given by name, after the first `skip` and those bound already."""
    rest = parameters(function)[skip:]
    bound = function.keywords if isinstance(function, functools.partial) else {}
    named = (p.name for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [name for name in named if name not in bound]


def call_with[T](function: Callable[..., T], *args: Any, **offered: Any) -> T:
    """Call `function` with `args`, and with those of `offered` that it names."""
    names = open_names(function, len(args))
    return function(*args, **{name: value for name, value in offered.items() if name in names})


def required_names(function: Callable[..., Any]) -> list[str]:
    """Those of the `open_names` that have no default."""
    names = open_names(function)
    return [p.name for p in parameters(function) if p.name in names and p.default is p.empty]
