"""`sweep`: any Optax optimizer over a grid and many seeds."""

import os
from typing import TYPE_CHECKING, Any

from optlab_jax.engine import request as requests
from optlab_jax.engine.job import Job, executor_for, study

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
    curve_rows: int | None = None,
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
        curve_rows: record a `from_flax` problem's metrics on a fixed sample of this many rows of
            each larger split. The final metrics still use every row.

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
    rules = requests.Rules(steps, tol, atol, hold, test_every, record_every, curve_rows)
    request = requests.parse(problem, optimizer, axes, seeds, rules)
    with executor_for(client) as executor:
        return Job(request, study(request)[0], executor, store).run(progress)


def open_store(path: str | os.PathLike[str]) -> "xr.Dataset":
    """Everything in a store as a Dataset, even while its sweep runs.

    A run that has not ended has the status "pending".
    """
    from optlab_jax.engine.store import read

    table, attrs = read(path)
    return table.fill(table.empty_dataset(attrs))
