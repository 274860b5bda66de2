"""The cores and the memory that this process may use, inside a container too."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """What `files` hold in each control group of this process, and in those above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):  # version 2 lists no controllers
            group = Path(name.lstrip("/"))
            for folder in (CGROUPS / controllers / part for part in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    yield [int(x) for file in files for x in (folder / file).read_text().split()]


def cores() -> int:
    quotas = *_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (math.ceil(quota / period) for quota, period in quotas if quota > 0)
    return min([os.process_cpu_count() or 1, *shares])


def free_memory() -> int:
    caps = *_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(cap - used for (cap,) in caps)]))


def require_memory(size: int, remedy: str) -> None:
    if size > 0.8 * (free := free_memory()):
        raise ValueError(
            f"The results would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is"
            f" free. {remedy}"
        )
