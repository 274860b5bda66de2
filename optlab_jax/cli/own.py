"""`optlab sweep`, `compare` and `diagnose`, on a problem in the user's own file."""

import contextlib
from pathlib import Path
from typing import Any

import tyro

import optlab_jax as ol
from optlab_jax import files
from optlab_jax.cli import saving

_DEFAULT_GRIDS = {
    "sgd": ["learning_rate=log:1e-4:1:9", "momentum=0.9"],
    **{name: ["learning_rate=log:1e-5:1e-1:9"] for name in ("adam", "adamw", "rmsprop")},
}


def _client(scheduler: str | None) -> Any:
    if scheduler is None:
        return contextlib.nullcontext()
    from optlab_jax.engine.cluster import distributed

    return distributed.Client(scheduler)


def _precision(float64: bool) -> None:
    import jax

    if float64:
        jax.config.update("jax_enable_x64", True)


def _problem(target: str, settings: list[str] | None) -> Any:
    """The problem itself, made with `settings` if the target is a factory."""
    from optlab_jax.cli import parsing
    from optlab_jax.engine.factories import Factory, match_names

    source, values = Factory("problem", parsing.problem(target)), parsing.axes(settings or ())
    match_names([source], list(values), "--settings")
    return source.build(values)


def _destination(out: str, name: str | None, target: str, command: str) -> tuple[Path, str]:
    name = ol.results.plain_name(name or f"{target.rpartition(':')[2]}_{command}")
    return files.writable_folder(out), name


def sweep(
    target: tyro.conf.Positional[str],
    optimizers: tuple[str, ...] = ("adam",),
    axes: list[str] | None = None,
    seeds: float = 8,
    steps: float = 1000,
    tol: float | None = None,
    hold: int = 1,
    record_every: int | None = None,
    curve_rows: int | None = None,
    float64: bool = False,
    store: str | None = None,
    scheduler: str | None = None,
    out: str = "results",
    name: str | None = None,
) -> None:
    """Run optimizers on your problem over a grid and many seeds.

    Example: optlab sweep model.py:problem --axes learning_rate=log:1e-4:1e-1:7 b1=0.5,0.9

    Args:
        target: FILE.py:NAME, where NAME is a Problem or a function that makes one.
        optimizers: sgd, rmsprop, adam, adamw, optax.NAME, optax.contrib.NAME or FILE.py:NAME.
        axes: each is NAME=VALUE, NAME=A,B,C, NAME=log:FIRST:LAST:COUNT or the same with lin.
        seeds: how many seeds.
        steps: the most steps that a run takes.
        tol: stop a run when its error has fallen to this share of its start.
        hold: for how many steps in a row it must have.
        record_every: how often to record the loss and the metrics.
        curve_rows: on how many rows of each split; by default, all.
        float64: compute in float64.
        store: a folder that keeps finished runs; the same command then resumes.
        scheduler: the address of a Dask scheduler whose workers do the runs.
        out: the folder for the result. One that had the same name moves to OUT/earlier.
        name: the name of the result's file; by default NAME_sweep.
    """
    from optlab_jax.analysis.summary import sweep_rows
    from optlab_jax.cli import parsing

    _precision(float64)
    problem, grid = parsing.problem(target), parsing.axes(axes or ())
    chosen = {each: parsing.optimizer(each) for each in optimizers}
    destination = _destination(out, name, target, "sweep")
    with _client(scheduler) as client:
        result = ol.sweep(
            problem, chosen, grid, seeds=seeds, steps=steps, tol=tol, hold=hold,  # type: ignore[arg-type]
            record_every=record_every, curve_rows=curve_rows, store=store, client=client,
        )  # fmt: skip
    saved = saving.save(*destination, result)
    print(ol.results.table(sweep_rows(result)), saved, sep="\n")


def compare(
    target: tyro.conf.Positional[str],
    optimizers: tuple[str, ...] = ("sgd", "adam"),
    settings: list[str] | None = None,
    seeds: float = 16,
    steps: float = 1000,
    tuning_seeds: int = 4,
    metric: str | None = None,
    train_loss: float | None = None,
    curve_rows: int | None = 1024,
    float64: bool = False,
    store: str | None = None,
    scheduler: str | None = None,
    out: str = "results",
    name: str | None = None,
) -> None:
    """Tune optimizers on your problem, and compare them on fresh seeds.

    Example: optlab compare model.py:problem --optimizers sgd "adam learning_rate=log:1e-4:0.1:7"

    Args:
        target: FILE.py:NAME, where NAME is a Problem or a function that makes one.
        optimizers: each is a name as for sweep and then, in the same quotes, its axes. By default
            sgd has momentum 0.9 and tries rates from 1e-4 to 1, and our others from 1e-5 to 0.1.
        settings: NAME=VALUE for each argument, if NAME is a function.
        seeds: how many seeds are reported.
        steps: the length of each run.
        tuning_seeds: how many other seeds choose the settings.
        metric: what is tuned for; by default the validation accuracy or loss.
        train_loss: compare at this training loss, not at equal steps.
        curve_rows: how many rows of a large split the learning curves use; None for all.
        float64: compute in float64.
        store: a folder that keeps finished runs; the same command then resumes.
        scheduler: the address of a Dask scheduler whose workers do the runs.
        out: the folder for the result and its figure. Any of the same name move to OUT/earlier.
        name: the name of those files; by default NAME_compare.
    """
    from optlab_jax.analysis.summary import summary
    from optlab_jax.cli import parsing

    _precision(float64)
    problem, chosen = _problem(target, settings), {}
    # Of several entries for one optimizer, the one without axes has its plain name, else the first.
    entries = [given.split() or [""] for given in optimizers]
    for which, *words in entries:
        is_taken = which in chosen or [which] in entries
        grid = parsing.axes(_DEFAULT_GRIDS.get(which, ())) | parsing.axes(words)
        chosen[" ".join([which, *words]) if is_taken else which] = parsing.optimizer(which), grid
    destination = _destination(out, name, target, "compare")
    with _client(scheduler) as client:
        result = ol.compare(
            problem, chosen, seeds=seeds, steps=steps, tuning_seeds=tuning_seeds,  # type: ignore[arg-type]
            metric=metric, train_loss=train_loss, curve_rows=curve_rows, store=store, client=client,
            show=False,
        )  # fmt: skip
    saved = saving.save(*destination, result, ol.plots.comparison)
    print(summary(result), saved, sep="\n")


def diagnose(
    target: tyro.conf.Positional[str],
    settings: list[str] | None = None,
    seed: int = 0,
    float64: bool = False,
) -> None:
    """Measure your problem's curvature at its start, and say which optimizer that calls for.

    Example: optlab diagnose model.py:problem

    Args:
        target: FILE.py:NAME, where NAME is a Problem or a function that makes one.
        settings: NAME=VALUE for each argument, if NAME is a function.
        seed: fixes the start and the minibatches.
        float64: compute in float64.
    """
    _precision(float64)
    print(ol.diagnose(_problem(target, settings), seed=seed))
