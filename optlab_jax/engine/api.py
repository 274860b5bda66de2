"""`sweep`: any Optax optimizer over a grid and many seeds."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from optlab_jax import results
from optlab_jax.engine import layout
from optlab_jax.engine import request as requests
from optlab_jax.engine.grid import label
from optlab_jax.engine.local import Local
from optlab_jax.engine.programs import trace_run
from optlab_jax.engine.survey import survey
from optlab_jax.engine.table import Table, columns_of

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    problem: Any,
    optimizer: Any,
    axes: Any = None,
    *,
    seeds: Any,
    steps: int,
    tol: float | None = None,
    hold: int = 1,
    record_every: int | None = None,
    store: str | os.PathLike[str] | None = None,
    client: Any = None,
    progress: bool | str = True,
    atol: float | None = None,
    test_every: int = 1,
) -> "xr.Dataset":
    """Run an optimizer on a problem at every point of a grid, for every seed.

    Args:
        problem: a `Problem`, or a factory whose parameters are filled by name from `axes`.
        optimizer: any Optax optimizer, a factory of one, or a dict of either, which adds the
            dimension `optimizer`.
        axes: `{name: values}`. Floats are traced; other values compile once each; a scalar is a
            fixed setting.
        seeds: a count, or a list of seeds.
        steps: the most steps that a run takes.
        tol: a run has converged when its error is at most `tol` times its start.
        hold: how many tests in a row the error must pass.
        record_every: how often to record the loss and the metrics, from step 0.
        store: a folder that keeps runs as they end. The same call then resumes from it.
        client: a `dask.distributed.Client` whose workers do the runs.
        progress: whether to show a progress bar, or a title for it.
        atol: a run has also converged when its error is at most `atol`.
        test_every: how often to test the error, for one that costs more than a step.

    Returns:
        A Dataset over the axes and `seed`, with `status`, `steps`, `final_loss` and each metric;
        with `record_every`, also `loss` and each `NAME_history` over `step`.

    >>> result = ol.sweep(
    ...     ol.problems.quadratic, lambda kappa: ol.sgd(**ol.theory.polyak(kappa)),
    ...     {"kappa": [10.0, 1000.0]}, seeds=8, steps=1000, tol=1e-3, progress=False,
    ... )
    >>> result.steps.dims, bool((result.status == "converged").all())
    (('kappa', 'seed'), True)
    """
    rules = requests.Rules(steps, tol, atol, hold, test_every, record_every)
    request = requests.parse(problem, optimizer, axes, seeds, rules)
    executor = _executor(client)
    groups = request.grid.groups()
    costs = [survey(request, group) for group in groups]
    hardware = executor.hardware()
    singly = [layout.steps_singly(cost, hardware) for cost in costs]
    traced = [trace_run(request, *each) for each in zip(groups, singly, strict=True)]
    table, attrs = Table(request.grid, rules, columns_of(traced, request.grid)), _attrs(request)

    with contextlib.ExitStack() as stack:
        kept = None
        if store is not None:
            from optlab_jax.engine.store import attach

            kept = attach(store, request, table, attrs)
            stack.callback(kept.flush)
        todo = {i: mask for i in range(len(groups)) if (mask := table.todo(i)).any()}
        if not todo:
            return table.fill(table.empty_dataset(attrs))
        layouts = {
            i: layout.choose(mask, costs[i], hardware, rules.can_converge)
            for i, mask in todo.items()
        }
        batches = [
            batch
            for i, mask in todo.items()
            for batch in layout.batches(i, mask, layouts[i], rules.can_converge)
        ]
        reports = stack.enter_context(
            contextlib.closing(executor.run(request, traced, layouts, batches))
        )
        next(reports)
        dataset = table.empty_dataset(
            attrs
        )  # xarray is slow to import: do it while workers compile
        total = math.prod(request.grid.shape)
        done = total - sum(len(batch.seeds) for batch in batches)
        bar = stack.enter_context(_bar(progress, total, done)) if progress else None
        for report in reports:
            if report.runs is not None:
                table.add(report.runs, report.columns)
            if kept is not None:
                kept.note(report.runs)
            if bar is not None:
                done += report.progress
                bar.update(round(done) - bar.n)
    return table.fill(dataset)


def open_store(path: str | os.PathLike[str]) -> "xr.Dataset":
    """Everything in a store as a Dataset, even while its sweep runs.

    A run that has not ended has the status "pending".
    """
    from optlab_jax.engine.store import read

    table, attrs = read(path)
    return table.fill(table.empty_dataset(attrs))


def _executor(client: Any) -> Any:
    if client is None:
        return Local()
    from optlab_jax.engine.cluster import Cluster

    return Cluster(client)


def _bar(title: bool | str, total: int, done: int) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=title if isinstance(title, str) else None,
        total=total,
        initial=done,
        unit="run",
        mininterval=0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10,
    )


def _attrs(request: requests.Request) -> dict[str, Any]:
    rules = {name: v for name, v in dataclasses.asdict(request.rules).items() if v is not None}
    return {
        **results.stamp(),
        **rules,
        "precision": "float64" if request.settings["enable_x64"] else "float32",
        "fixed": json.dumps(request.fixed, default=label),
    }
