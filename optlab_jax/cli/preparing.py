"""What the commands on a user's own problem or optimizer do before they run anything."""

import contextlib
import functools
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from optlab_jax import files, results
from optlab_jax.analysis.spaces import Log
from optlab_jax.cli import caching, parsing
from optlab_jax.engine.factories import Factory, match_names

if TYPE_CHECKING:
    from distributed import Client

_DEFAULT_SPACES: dict[str, parsing.Values] = {
    "sgd": {"learning_rate": Log(1e-4, 1.0), "momentum": 0.9},
    **{name: {"learning_rate": Log(1e-5, 1e-1)} for name in ("adam", "adamw", "rmsprop")},
}
_ANY_RATE = {"learning_rate": Log(1e-5, 1.0)}


def precision(float64: bool) -> None:
    if float64:
        jax.config.update("jax_enable_x64", True)


def client(scheduler: str | None) -> contextlib.AbstractContextManager["Client | None"]:
    if scheduler is None:
        return contextlib.nullcontext()
    from optlab_jax.engine.cluster import distributed

    return distributed.Client(scheduler)


def problem(
    target: str,
    settings: list[str] | None,
    over: Collection[str] = (),
    searched: Iterable[str] = (),
) -> Any:
    """The problem, made with `settings`; or its factory, if other names may have to fill it."""
    source, values = Factory("problem", parsing.problem(target)), parsing.axes(settings or ())
    caching.turn_on()
    varied = {*over, *searched} & {*source.names}
    match_names([source], list(values), "--settings", supplied=varied)
    if both := sorted(varied & {*values}):
        raise ValueError(f"`{both[0]}` is varied, so --settings cannot fix it. Give it once.")
    if varied or (over and source.names):
        return functools.partial(source.given, **values)
    return source.build(values)


def search(name: str, words: Iterable[str], over: Collection[str]) -> tuple[Any, parsing.Values]:
    """An optimizer and its space: what the `words` say, and for the rest, its default."""
    optimizer = parsing.optimizer(name)
    needs_rate = "learning_rate" in Factory("optimizer", optimizer).required
    default = _DEFAULT_SPACES.get(name, _ANY_RATE if needs_rate else {})
    return optimizer, {k: x for k, x in default.items() if k not in over} | parsing.space(words)


def searches(
    entries: Iterable[str], over: Collection[str]
) -> dict[str, tuple[Any, parsing.Values]]:
    """`search` for each name, with the space that follows it, in the same quotes or not."""
    split: list[list[str]] = []
    for word in (word for entry in entries for word in entry.split() or [""]):
        if split and "=" in word and ".py:" not in word:
            split[-1].append(word)
        else:
            split.append([word])
    chosen = {}
    # Of several entries for one optimizer, the one without a space has its name, else the first.
    for name, *words in split:
        is_taken = name in chosen or [name] in split
        chosen[" ".join([name, *words]) if is_taken else name] = search(name, words, over)
    return chosen


def destination(out: str, name: str | None, target: str, command: str) -> tuple[Path, str]:
    name = results.plain_name(name or f"{target.rpartition(':')[2]}_{command}")
    return files.writable_folder(out), name.removesuffix(".nc")
