"""From the words of a command line to problems, optimizers, axes and ranges."""

import difflib
import functools
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optax

from optlab_jax import checks, optimizers
from optlab_jax.analysis import spaces
from optlab_jax.cli.errors import USERS_MODULE
from optlab_jax.problems.base import Problem

type Value = int | float | bool | str | None
type Values = dict[str, Value | list[Value] | np.ndarray | spaces.Range]

_OPTIMIZERS = ("sgd", "rmsprop", "adam", "adamw")
_MODULES = {"optax": optax, "optax.contrib": optax.contrib}
_WORDS = {"true": True, "false": False, "none": None}
_RANGES = {"log": spaces.Log, "lin": spaces.Linear, "decay": spaces.Decay}
_GRIDS: dict[str, tuple[checks.Range, Callable[[float, float, int], np.ndarray]]] = {
    "log": (checks.POSITIVE, np.geomspace),
    "lin": (checks.FINITE, np.linspace),
    "decay": (checks.DECAY, lambda a, b, count: (1 - np.geomspace(1 - a, 1 - b, count)).round(15)),
}


@functools.cache
def _names_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        nearby = sorted(path.parent.glob("*.py"))
        raise FileNotFoundError(f"There is no file {path}. {checks.choices(path, nearby)}")
    # As `python FILE.py` would: a script that reads its own options must not find ours.
    sys.path.insert(0, str(path.resolve().parent))
    ours, sys.argv = sys.argv, [str(path)]
    try:
        return runpy.run_path(str(path), run_name=USERS_MODULE)
    except SystemExit as error:
        raise ValueError(
            "The file exits while it is read. Put what it does as a script under"
            ' `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    finally:
        sys.argv = ours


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
        if isinstance(v, kind) or (callable(v) and getattr(v, "__module__", "") == USERS_MODULE)
    )
    raise ValueError(
        f"Write FILE.py:NAME, where NAME is a {kind.__name__} or makes one; {name!r} in {file} is"
        f" neither. {checks.choices(name, own)}"
    )


def problem(target: str) -> Any:
    return _from_file(target, Problem)


def optimizer(name: str) -> Any:
    """One of ours, `optax.NAME`, `optax.contrib.NAME`, or FILE.py:NAME."""
    if (own := name.removeprefix("ol.")) in _OPTIMIZERS:
        return getattr(optimizers, own)
    if ".py:" not in name and re.search("[=,]", name):
        raise ValueError(
            f"{name!r} is no optimizer. Part optimizers by blanks. Their settings go in --axes for"
            " a sweep, and otherwise after their name."
        )
    if ":" in name:
        return _from_file(name, optax.GradientTransformation)
    module, _, last = name.rpartition(".")
    if module in _MODULES and callable(found := getattr(_MODULES[module], last, None)):
        return found
    known = checks.choices(name, [*_OPTIMIZERS, *(f"{m}.NAME" for m in _MODULES), "FILE.py:NAME"])
    theirs = [f"{m}.{k}" for m, v in _MODULES.items() for k in dir(v) if callable(getattr(v, k))]
    close = [each for each in theirs if each.endswith(f".{name.lower()}")]
    if close := close or (difflib.get_close_matches(name, theirs, n=1) if module else []):
        known = f"Did you mean {close[0]!r}?"
    raise ValueError(f"There is no optimizer {name!r}. {known}")


def _value(word: str) -> Value:
    for number in (int, float):
        try:
            return number(word.replace("−", "-"))  # as copied from a paper
        except ValueError:
            pass
    return _WORDS.get(word.lower(), word)


def _values(text: str) -> Value | list[Value] | np.ndarray | spaces.Range:
    kind, *parts = text.split(":")
    if not parts:
        words = [word.strip() for word in text.strip().strip("[]()").split(",")]
        if any(re.fullmatch(r"0\d+", word) for word in words[1:]):  # as in 0,001 and 1,000
            raise ValueError(
                f"In {text}, a comma parts two values. Write numbers as 0.001 or 1000."
            )
        if re.fullmatch(r"[\d.e+;-]+", text) and re.search(r";|\.\.", text):
            raise ValueError(f"For {text}, write a list as A,B,C or a range as log:LOW:HIGH.")
        values = [_value(word) for word in words if word]
        return values[0] if len(words) == len(values) == 1 else values
    kind = kind.strip().lower().replace("linear", "lin")
    if kind not in _RANGES or len(parts) not in (2, 3):
        raise ValueError(
            f"{text!r} is neither a grid, KIND:FIRST:LAST:COUNT, nor a range to search,"
            f" KIND:LOW:HIGH, where KIND is one of {', '.join(_RANGES)}."
        )
    allowed, spaced = _GRIDS[kind]
    first, last = (checks.number(f"each end of {text}", _value(end), allowed) for end in parts[:2])
    if len(parts) == 3:
        return spaced(first, last, checks.count(f"the count of {text}", parts[2], most=10**7))
    if first >= last:
        raise ValueError(f"The range {text} is empty or reversed. Write {kind}:LOW:HIGH.")
    return _RANGES[kind](first, last)


def space(words: Iterable[str]) -> Values:
    """NAME=VALUE, NAME=A,B,C, a grid NAME=log:FIRST:LAST:COUNT or a range NAME=log:LOW:HIGH."""
    found: Values = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or (name := name.strip()) in found:
            raise ValueError(
                "Give each axis once, with no blank in it, as NAME=VALUE, NAME=A,B,C or"
                f" NAME=log:FIRST:LAST:COUNT, or a range as NAME=log:LOW:HIGH; not as {word!r}."
            )
        found[name] = _values(text)
    return found


def axes(words: Iterable[str]) -> Values:
    """`space`, where nothing is searched."""
    found = space(words := list(words))
    for word, values in zip(words, found.values(), strict=True):
        if isinstance(values, spaces.Range):
            raise ValueError(
                f"{word} is a range to search, and this needs its values. Add their count, as in"
                f" {word}:5."
            )
    return found
