"""The commands on a user's own problem or optimizer. They import JAX only once they run."""

from typing import Annotated

import tyro

import optlab_jax as ol
from optlab_jax.cli import saving

Target = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE.py:NAME")]


def sweep(
    target: Target,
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
        target: a Problem in your file, or a function that makes one.
        optimizers: sgd, rmsprop, adam, adamw, optax.NAME, optax.contrib.NAME or FILE.py:NAME.
        axes: NAME=VALUE, NAME=A,B,C, or NAME=log:FIRST:LAST:COUNT (also lin or decay).
        seeds: how many seeds.
        steps: the most steps that a run takes.
        tol: stop a run when its error has fallen to this share of its start.
        hold: for how many steps in a row it must have.
        record_every: how often to record the loss and the metrics.
        curve_rows: on how many rows of each split; by default, all.
        float64: compute in float64.
        store: a folder that keeps finished runs; the same command then resumes.
        scheduler: the address of a Dask scheduler whose workers do the runs.
        out: the folder for the result and its figure. Any of the same name move to OUT/earlier.
        name: the name of those files; by default NAME_sweep.
    """
    from optlab_jax.analysis.summary import sweep_rows
    from optlab_jax.cli import caching, parsing, preparing

    preparing.precision(float64)
    problem, grid = parsing.problem(target), parsing.axes(axes or ())
    chosen = {each: parsing.optimizer(each) for each in optimizers}
    caching.turn_on()
    destination = preparing.destination(out, name, target, "sweep")
    with preparing.client(scheduler) as client:
        result = ol.sweep(
            problem, chosen, grid, seeds=seeds, steps=steps, tol=tol, hold=hold,  # type: ignore[arg-type]
            record_every=record_every, curve_rows=curve_rows, store=store, client=client,
        )  # fmt: skip
    saved = saving.save(*destination, result, ol.plots.sweep)
    print(ol.results.table(sweep_rows(result)), saved, sep="\n")


def tune(
    target: Target,
    optimizer: tuple[str, ...] = ("adam",),
    space: list[str] | None = None,
    over: list[str] | None = None,
    settings: list[str] | None = None,
    seeds: float = 16,
    steps: float = 1000,
    budget: float | None = None,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    tol: float | None = None,
    hold: int = 1,
    search_seed: int = 0,
    float64: bool = False,
    store: str | None = None,
    scheduler: str | None = None,
    out: str = "results",
    name: str | None = None,
) -> None:
    """Search for an optimizer's best setting on your problem, and run it on fresh seeds.

    Example: optlab tune model.py:problem --space learning_rate=log:1e-4:1 b1=decay:0.5:0.99

    By default sgd has momentum 0.9 and searches rates from 1e-4 to 1, our others from 1e-5 to 0.1,
    and any other that needs a rate from 1e-5 to 1.

    Args:
        target: a Problem in your file, or a function that makes one.
        optimizer: sgd, rmsprop, adam, adamw, optax.NAME, optax.contrib.NAME or FILE.py:NAME.
        space: NAME=log:LOW:HIGH (also lin or decay), NAME=A,B,C or NAME=VALUE.
        over: axes, as for sweep, that are not searched: each point gets its own best setting.
        settings: NAME=VALUE for each other argument, if NAME is a function.
        seeds: how many seeds are reported.
        steps: the length of a whole run.
        budget: the work at each point, in whole runs; by default, what suits the space.
        metric: what is tuned for; by default the validation accuracy or loss, or with tol, steps.
        higher_is_better: needed if the metric's name does not tell.
        tol: stop a run when its error has fallen to this share of its start.
        hold: for how many steps in a row it must have.
        search_seed: the same one gives the same search.
        float64: compute in float64.
        store: a folder that keeps finished runs; the same command then resumes.
        scheduler: the address of a Dask scheduler whose workers do the runs.
        out: the folder for the result and its figure. Any of the same name move to OUT/earlier.
        name: the name of those files; by default NAME_tune.
    """
    from optlab_jax.analysis.summary import summary
    from optlab_jax.cli import parsing, preparing

    preparing.precision(float64)
    grid = parsing.axes(over or ())
    which, *words = " ".join(optimizer).split() or [""]  # as `compare` takes it
    if other := next((word for word in words if "=" not in word), None):
        raise ValueError(f"`tune` takes one optimizer. For {which} and {other}, use `compare`.")
    factory, ranges = preparing.search(which, [*words, *(space or ())], grid)
    problem = preparing.problem(target, settings, grid, ranges)
    destination = preparing.destination(out, name, target, "tune")
    with preparing.client(scheduler) as client:
        result = ol.tune(
            problem, factory, ranges, seeds=seeds, steps=steps, budget=budget,  # type: ignore[arg-type]
            over=grid or None, metric=metric, higher_is_better=higher_is_better, tol=tol, hold=hold,
            search_seed=search_seed, store=store, client=client,
        )  # fmt: skip
    saved = saving.save(*destination, result.assign_attrs(optimizer=which), ol.plots.search)
    print(summary(result), saved, sep="\n")


def compare(
    target: Target,
    optimizers: tuple[str, ...] = ("sgd", "adam"),
    over: list[str] | None = None,
    settings: list[str] | None = None,
    seeds: float = 16,
    steps: float = 1000,
    budget: float | None = None,
    tuning_seeds: int = 4,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    train_loss: float | None = None,
    search_seed: int = 0,
    curve_rows: int | None = 1024,
    float64: bool = False,
    store: str | None = None,
    scheduler: str | None = None,
    out: str = "results",
    name: str | None = None,
) -> None:
    """Tune optimizers on your problem, and compare them on fresh seeds.

    Example: optlab compare model.py:problem --optimizers sgd adam learning_rate=log:1e-4:0.1

    Args:
        target: a Problem in your file, or a function that makes one.
        optimizers: each is a name and then its space, both as for tune, with the same defaults.
        over: axes, as for sweep, that are not searched: each point gets its own comparison.
        settings: NAME=VALUE for each other argument, if NAME is a function.
        seeds: how many seeds are reported.
        steps: the length of each run.
        budget: each optimizer's work at each point, in whole runs; by default, what suits them.
        tuning_seeds: how many other seeds, at most, choose the settings.
        metric: what is tuned for; by default the validation accuracy or loss.
        higher_is_better: needed if the metric's name does not tell.
        train_loss: compare the steps taken to reach this training loss.
        search_seed: the same one gives the same searches.
        curve_rows: how many rows of a large split the learning curves use; None for all.
        float64: compute in float64.
        store: a folder that keeps finished runs; the same command then resumes.
        scheduler: the address of a Dask scheduler whose workers do the runs.
        out: the folder for the result and its figure. Any of the same name move to OUT/earlier.
        name: the name of those files; by default NAME_compare.
    """
    from optlab_jax.analysis.summary import summary
    from optlab_jax.cli import parsing, preparing

    preparing.precision(float64)
    grid = parsing.axes(over or ())
    chosen = preparing.searches(optimizers, grid)
    searched = (each for _, space in chosen.values() for each in space)
    problem = preparing.problem(target, settings, grid, searched)
    destination = preparing.destination(out, name, target, "compare")
    with preparing.client(scheduler) as client:
        result = ol.compare(
            problem, chosen, seeds=seeds, steps=steps, budget=budget,  # type: ignore[arg-type]
            over=grid or None, tuning_seeds=tuning_seeds, search_seed=search_seed, metric=metric,
            higher_is_better=higher_is_better, train_loss=train_loss, curve_rows=curve_rows,
            store=store, client=client, show=False,
        )  # fmt: skip
    saved = saving.save(*destination, result, ol.plots.comparison)
    print(summary(result), saved, sep="\n")


def check(
    optimizer: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OPTIMIZER")],
    space: list[str] | None = None,
    out: str = "results",
    name: str | None = None,
) -> None:
    """Measure what kind of optimizer this is: its gain on κ, its invariances, its early steps.

    Example: optlab check optax.lion

    Args:
        optimizer: sgd, rmsprop, adam, adamw, optax.NAME, optax.contrib.NAME or FILE.py:NAME.
        space: what may be tuned, as for tune; by default the learning rate.
        out: the folder for the result and its figure. Any of the same name move to OUT/earlier.
        name: the name of those files; by default OPTIMIZER_check.
    """
    from optlab_jax import checking
    from optlab_jax.cli import caching, parsing, preparing

    which, *words = optimizer.split() or [""]
    factory, ranges = parsing.optimizer(which), parsing.space([*words, *(space or ())])
    caching.turn_on()
    destination = preparing.destination(out, name, which, "check")
    found = checking.check(factory, ranges or None, show=False).assign_attrs(optimizer=which)
    saved = saving.save(*destination, found, checking.figure)
    print(checking.text(found), saved, sep="\n")


def diagnose(
    target: Target,
    settings: list[str] | None = None,
    seed: int = 0,
    float64: bool = False,
) -> None:
    """Measure your problem's curvature at its start, and say which optimizer that calls for.

    Example: optlab diagnose model.py:problem

    Args:
        target: a Problem in your file, or a function that makes one.
        settings: NAME=VALUE for each argument, if NAME is a function.
        seed: fixes the start and the minibatches.
        float64: compute in float64.
    """
    from optlab_jax.cli import preparing

    preparing.precision(float64)
    print(ol.diagnose(preparing.problem(target, settings), seed=seed))
