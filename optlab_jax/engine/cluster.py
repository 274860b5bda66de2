"""Batches on the workers of a Dask cluster."""

import dataclasses
import queue
import threading
import warnings
from collections.abc import Generator, Mapping
from typing import Any

from optlab_jax.engine import local
from optlab_jax.engine import request as requests
from optlab_jax.engine.layout import Batch, Hardware, Layout, hardware
from optlab_jax.engine.programs import Compiler, Programs
from optlab_jax.engine.request import Request
from optlab_jax.engine.tiles import Report, run_batch
from optlab_jax.engine.tracing import TracedProblem, TracedRun

try:
    import cloudpickle
    import distributed
except ImportError as error:
    raise ImportError(
        "Running on a cluster needs Dask. In a clone of optlab_jax, run: pip install '.[dask]'"
    ) from error

TASKS_A_WORKER = 32
_WAIT_FOR_WORKER_SECONDS = 3600  # a batch queue may be slow to grant the first


class _Parcel:
    """A sweep as it travels, once to each worker. There it keeps its compiled programs."""

    def __init__(self, settings: dict[str, Any], contents: bytes) -> None:
        self.settings, self._contents = settings, contents
        self._lock, self._compiler = threading.Lock(), Compiler()
        self._sweep: tuple[Request, Mapping[int, Layout]] | None = None
        self._problems: dict[Any, TracedProblem] = {}
        self._programs: dict[int, Programs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self.settings, self._contents)

    def programs(self, group: int) -> Programs:
        with self._lock:
            # Opened only now, under the caller's settings: float64 arrays would otherwise shrink.
            request, layouts = self._sweep = self._sweep or cloudpickle.loads(self._contents)
            if group not in self._programs:
                run = TracedRun(request, request.grid.groups()[group], self._problems)
                self._programs[group] = Programs(request, run, layouts[group], self._compiler)
            return self._programs[group]


def _run_task(parcel: _Parcel, batches: list[Batch]) -> list[Report]:
    worker, task = distributed.get_worker(), distributed.worker.thread_state.key
    reports = []
    with requests.applied(parcel.settings):
        for batch in batches:
            for report in run_batch(parcel.programs(batch.group), batch, local.devices()[0]):
                if worker.state.tasks[task].state == "cancelled":  # the caller pressed Ctrl-C
                    raise distributed.Reschedule
                if report.runs is not None:
                    reports.append(report._replace(progress=len(report.runs.seeds)))
    return reports


def _hardware() -> Hardware:
    return hardware(local.devices())


class Cluster:
    def __init__(self, client: Any) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(
                f"`client` must be a dask.distributed.Client, such as Client(address): {client!r}."
            )
        self._client = client

    def hardware(self) -> Hardware:
        self._client.wait_for_workers(1, timeout=_WAIT_FOR_WORKER_SECONDS)
        one = self._client.submit(_hardware, pure=False).result()
        return dataclasses.replace(one, workers=max(1, sum(self._client.nthreads().values())))

    def prepare(self, request: Request, run: TracedRun, layout: Layout) -> None:
        """Nothing is compiled here: each worker compiles for itself."""

    def run(
        self,
        request: Request,
        runs: list[TracedRun],
        layouts: Mapping[int, Layout],
        batches: list[Batch],
    ) -> Generator[Report]:
        """Yield the reports of each task as it ends, and at least one each heartbeat."""
        client, workers = self._client, max(x.hardware.workers for x in layouts.values())
        contents = cloudpickle.dumps((request, layouts))
        size = max(1, len(batches) // (TASKS_A_WORKER * workers))
        with warnings.catch_warnings():
            # Scattered data would be lost with its worker. The scheduler can make a task's again.
            warnings.filterwarnings("ignore", "Sending large graph")
            parcel = client.submit(_Parcel, request.settings, contents, pure=False)
            parts = [batches[i : i + size] for i in range(0, len(batches), size)]
            pending = set(client.map(_run_task, [parcel] * len(parts), parts, pure=False))
        try:
            ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
            for task in pending:
                task.add_done_callback(ended.put)
            while pending:
                yield Report(0.0)
                try:
                    task = ended.get(timeout=local.HEARTBEAT_SECONDS)
                except queue.Empty:
                    continue
                yield from task.result()
                pending.remove(task)
                task.release()
        finally:
            client.cancel([*pending, parcel])
