"""A request on its way to a Dataset: checked, laid out, compiled, run and collected."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from optlab_jax import results
from optlab_jax.engine import layout
from optlab_jax.engine.grid import label
from optlab_jax.engine.local import Local
from optlab_jax.engine.request import Request
from optlab_jax.engine.survey import Cost, survey
from optlab_jax.engine.table import Table, columns_of
from optlab_jax.engine.tracing import TracedProblem, TracedRun

if TYPE_CHECKING:
    import xarray as xr

Studied = list[tuple[Cost, TracedRun]]


def study(*requests: Request) -> list[Studied]:
    """Price and trace each group, or refuse one that cannot run.

    The requests have one problem and the same rules. Optimizers share what is traced of it.
    """
    prices: dict[Any, Cost] = {}
    problems: dict[Any, TracedProblem] = {}
    return [
        [(survey(r, group, prices), TracedRun(r, group, problems)) for group in r.grid.groups()]
        for r in requests
    ]


@contextlib.contextmanager
def executor_for(client: Any) -> Iterator[Any]:
    """This machine, or a Dask client's workers."""
    if client is None:
        with contextlib.closing(Local()) as local:
            yield local
    else:
        from optlab_jax.engine.cluster import Cluster

        yield Cluster(client)


class Job:
    """Making one opens its store and begins to compile, in the background. `run` does the rest.

    Several jobs can share one study and its programs. Each may have its own points, seeds and
    groups, no records, and only some of the `metrics`. `stages` has the numbers of points and seeds
    of them all.
    """

    def __init__(
        self,
        request: Request,
        studied: Studied,
        executor: Any,
        store: str | os.PathLike[str] | None,
        stages: Sequence[tuple[int, int]] = (),
        metrics: Collection[str] | None = None,
    ) -> None:
        self._request, self._executor, self._attrs = request, executor, _attrs(request)
        self._runs, rules = [run for _, run in studied], request.rules
        self._table = table = Table(request.grid, rules, columns_of(self._runs, request, metrics))
        self._store = None
        if store is not None:
            from optlab_jax.engine.store import attach

            self._store = attach(store, request, table, self._attrs)
        self._layouts: dict[int, layout.Layout] = {}
        self._batches: list[layout.Batch] = []
        todo = {i: mask for i in range(len(studied)) if (mask := table.todo(i)).any()}
        if not todo:
            return
        machine = executor.hardware()
        for i, mask in todo.items():
            cost, run = studied[i]
            common = layout.common(stages, cost, machine, rules) if stages else None
            self._layouts[i] = chosen = layout.choose(
                mask, cost, machine, rules.can_converge, common
            )
            self._batches += layout.batches(i, mask, chosen, rules.can_converge)
            if len(self._layouts) == 1:
                executor.prepare(request, run, chosen)
            run.advance(chosen, rules)  # a step that cannot be traced is refused before any run

    def run(self, progress: bool | str) -> "xr.Dataset":
        table, store = self._table, self._store
        if not self._batches:
            return table.fill(table.empty_dataset(self._attrs))
        with contextlib.ExitStack() as stack:
            if store is not None:
                stack.callback(store.flush)
            reports = self._executor.run(self._request, self._runs, self._layouts, self._batches)
            next(stack.enter_context(contextlib.closing(reports)))
            dataset = table.empty_dataset(self._attrs)  # xarray is imported while workers compile
            total = math.prod(table.grid.shape)
            done = total - sum(len(batch.seeds) for batch in self._batches)
            bar = stack.enter_context(_bar(progress, total, done)) if progress else None
            for report in reports:
                if report.runs is not None:
                    table.add(report.runs, report.columns)
                if store is not None:
                    store.note(report.runs)
                if bar is not None:
                    done += report.progress
                    bar.update(round(done) - bar.n)
        return table.fill(dataset)


def _bar(title: bool | str, total: int, done: int) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=title if isinstance(title, str) else None,
        total=total,
        initial=done,
        unit="run",
        mininterval=0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10,
    )


def _attrs(request: Request) -> dict[str, Any]:
    rules = {name: v for name, v in dataclasses.asdict(request.rules).items() if v is not None}
    return {
        **results.stamp(),
        **rules,
        "precision": "float64" if request.settings["enable_x64"] else "float32",
        "fixed": json.dumps(request.fixed, default=label),
    }
