"""Batches on this machine: one thread for each core, or for each accelerator."""

import collections
import itertools
import queue
import threading
from collections.abc import Generator, Mapping
from typing import Any

import jax

from optlab_jax.engine import request as requests
from optlab_jax.engine.layout import Batch, Hardware, Layout, hardware
from optlab_jax.engine.programs import Compiler, Programs
from optlab_jax.engine.request import Request
from optlab_jax.engine.tiles import Report, run_batch
from optlab_jax.engine.tracing import TracedRun

HEARTBEAT_SECONDS = 0.25


def devices() -> list[Any]:
    """Every local device, unless the user has named a default."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


class Local:
    def __init__(self) -> None:
        self._compiler = Compiler()

    def close(self) -> None:
        self._compiler.close()

    def prepare(self, request: Request, run: TracedRun, layout: Layout) -> None:
        """Begin to compile a job's first group."""
        Programs(request, run, layout, self._compiler).prepare(devices()[0])

    def hardware(self) -> Hardware:
        return hardware(devices())

    def run(
        self,
        request: Request,
        runs: list[TracedRun],
        layouts: Mapping[int, Layout],
        batches: list[Batch],
    ) -> Generator[Report]:
        """Yield the workers' reports: the first at once, then at least one each heartbeat."""
        compiler, places = self._compiler, devices()
        programs = {i: Programs(request, runs[i], x, compiler) for i, x in layouts.items()}
        following = dict(itertools.pairwise(programs))
        waiting, stop = collections.deque(batches), threading.Event()
        reports: queue.SimpleQueue[Report | BaseException | None] = queue.SimpleQueue()

        def work(device: Any) -> None:
            try:
                with requests.applied(request.settings):
                    for batch in iter(waiting.popleft, None):
                        for group in (batch.group, following.get(batch.group, batch.group)):
                            programs[group].prepare(device)  # no core waits for the next group
                        for report in run_batch(programs[batch.group], batch, device):
                            if stop.is_set():
                                return
                            reports.put(report)
            except BaseException as error:
                reports.put(error)
            else:
                reports.put(None)

        working = min(self.hardware().workers, len(batches))
        waiting.extend([None] * working)  # type: ignore[list-item]
        try:
            for i in range(working):
                threading.Thread(target=work, args=[places[i % len(places)]], name="optlab").start()
            yield Report(0.0)
            while working:
                try:
                    report = reports.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    report = Report(0.0)
                if isinstance(report, BaseException):
                    raise report
                if report is None:
                    working -= 1
                else:
                    yield report
        finally:
            stop.set()
