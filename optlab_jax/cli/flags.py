"""A flag that takes a list may be repeated. Left to tyro, the last would drop the others."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any


def _is_list(annotation: Any) -> bool:
    if typing.get_origin(annotation) is types.UnionType:
        return any(map(_is_list, typing.get_args(annotation)))
    return typing.get_origin(annotation) in (list, tuple)


def gathered(args: Sequence[str], command: Callable[..., Any]) -> list[str]:
    """`args`, with the values of each of `command`'s list flags after one use of that flag."""
    parameters = inspect.signature(command).parameters.values()
    lists = {f"--{p.name.replace('_', '-')}" for p in parameters if _is_list(p.annotation)}
    others: list[str] = []
    values: dict[str, list[str]] = {}
    taking = others
    for arg in args:
        flag, equals, value = arg.partition("=")
        if (flag := flag.replace("_", "-")) in lists:
            values.setdefault(flag, []).extend([value] if equals else [])
            taking = others if equals else values[flag]
            continue
        if arg.startswith("--") or arg == "-h":
            taking = others
        taking.append(arg)
    return others + [word for flag, words in values.items() for word in (flag, *words)]
