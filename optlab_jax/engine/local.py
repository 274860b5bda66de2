"""Batches on this machine: one thread for each core, or for each accelerator."""

import collections
import queue
import threading
from collections.abc import Generator, Mapping
from typing import Any

import jax

from optlab_jax.engine import request as requests
from optlab_jax.engine.layout import Batch, Hardware, Layout, hardware
from optlab_jax.engine.programs import Compiler, Programs, Traced
from optlab_jax.engine.request import Request
from optlab_jax.engine.tiles import Report, run_batch

HEARTBEAT_SECONDS = 0.25


def devices() -> list[Any]:
    """Every local device, unless the user has named a default."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


class Local:
    def hardware(self) -> Hardware:
        return hardware(devices())

    def run(
        self,
        request: Request,
        traced: list[dict[str, Traced]],
        layouts: Mapping[int, Layout],
        batches: list[Batch],
    ) -> Generator[Report, None, None]:
        """Yield the workers' reports: the first at once, then at least one each heartbeat."""
        compiler, places = Compiler(), devices()
        programs = {i: Programs(request, traced[i], x, compiler) for i, x in layouts.items()}
        waiting, stop = collections.deque(batches), threading.Event()
        reports: queue.SimpleQueue[Report | BaseException | None] = queue.SimpleQueue()

        def work(device: Any) -> None:
            try:
                with requests.applied(request.settings):
                    for batch in iter(waiting.popleft, None):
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
            compiler.close()
