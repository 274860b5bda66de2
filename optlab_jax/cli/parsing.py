"""From the words of a command line to problems, optimizers and axes."""

import difflib
import functools
import runpy
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optax

from optlab_jax import checks, optimizers
from optlab_jax.problems.base import Problem

_OPTIMIZERS = ("sgd", "rmsprop", "adam", "adamw")
_MODULES = {"optax": optax, "optax.contrib": optax.contrib}
_WORDS = {"true": True, "false": False, "none": None}
_RANGES: dict[str, Any] = {"log": np.geomspace, "lin": np.linspace}


@functools.cache
def _names_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        nearby = sorted(path.parent.glob("*.py"))
        raise FileNotFoundError(f"There is no file {path}. {checks.choices(path, nearby)}")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` would
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error


def _from_file(target: str, kind: type) -> Any:
    """The object that FILE.py:NAME names: one of `kind`, or a function that makes one."""
    file, colon, name = target.rpartition(":")
    file, name = (file, name) if colon else (target, "")
    names = _names_in(Path(file).expanduser())
    if isinstance(names.get(name), kind) or callable(names.get(name)):
        return names[name]
    own = (
        k
        for k, v in names.items()
        if isinstance(v, kind)
        or (callable(v) and getattr(v, "__module__", "") == names["__name__"])
    )
    raise ValueError(
        f"Write FILE.py:NAME, where NAME is a {kind.__name__} or makes one; {name!r} in {file} is"
        f" neither. {checks.choices(name, own)}"
    )


def problem(target: str) -> Any:
    return _from_file(target, Problem)


def optimizer(name: str) -> Any:
    """One of ours, `optax.NAME`, `optax.contrib.NAME`, or FILE.py:NAME."""
    if name in _OPTIMIZERS:
        return getattr(optimizers, name)
    if ":" in name:
        return _from_file(name, optax.GradientTransformation)
    module, _, last = name.rpartition(".")
    if module in _MODULES and callable(found := getattr(_MODULES[module], last, None)):
        return found
    known = checks.choices(name, [*_OPTIMIZERS, *(f"{m}.NAME" for m in _MODULES), "FILE.py:NAME"])
    theirs = (f"{m}.{k}" for m, v in _MODULES.items() for k in dir(v) if callable(getattr(v, k)))
    if module and (close := difflib.get_close_matches(name, list(theirs), n=1)):
        known = f"Did you mean {close[0]!r}?"
    raise ValueError(f"There is no optimizer {name!r}. {known}")


def _value(word: str) -> Any:
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            pass
    return _WORDS.get(word.lower(), word)


def _values(text: str) -> Any:
    kind, *ends = text.split(":")
    if not ends:
        words = [word.strip() for word in text.strip("[]").split(",")]
        values = [_value(word) for word in words if word]
        return values[0] if len(words) == len(values) == 1 else values
    if kind not in _RANGES or len(ends) != 3:
        raise ValueError(f"A range is log:FIRST:LAST:COUNT or lin:FIRST:LAST:COUNT, not {text!r}.")
    allowed = checks.POSITIVE if kind == "log" else checks.FINITE
    first, last = (checks.number(f"each end of {text}", end, allowed) for end in ends[:2])
    return _RANGES[kind](first, last, checks.count(f"the count of {text}", ends[2], most=10**7))


def axes(words: Iterable[str]) -> dict[str, Any]:
    """NAME=VALUE, NAME=A,B,C or NAME=log:FIRST:LAST:COUNT, for each word."""
    found = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name in found:
            raise ValueError(
                "Give each axis once, as NAME=VALUE, NAME=A,B,C or NAME=log:FIRST:LAST:COUNT,"
                f" not as {word!r}."
            )
        found[name] = _values(text)
    return found
