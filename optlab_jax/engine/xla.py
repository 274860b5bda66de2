"""Compiling a tile: XLA's options, the cache of executables, and a deadlock to keep out of."""

import collections
import hashlib
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optlab_jax.engine.layout import Layout
from optlab_jax.engine.sums import Sums, sums_of

_CACHE_SIZE = 96
_BRIEF = 0.04  # of its time to compile: a program that runs for less is not worth optimising
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')

_executables: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_cache_lock, _lapack_lock = threading.Lock(), threading.Lock()


def can_deadlock(lowered: Any) -> bool:
    """Whether a program calls LAPACK on a batch of matrices.

    Such a call holds a thread of XLA's pool while it waits for others of the same pool. As many of
    them at once as there are cores wait for ever.
    """
    return bool(_BATCHED_LAPACK.search(lowered.as_text()))


class Effort(NamedTuple):
    optimised: bool
    threaded: bool  # whether there are cores without a tile


def effort(layout: Layout, seconds: float) -> Effort:
    """How to compile a program that will run for `seconds`."""
    cores = layout.hardware.workers
    return Effort(seconds >= _BRIEF * layout.compile_seconds, layout.tiles < cores)


def _cpu_options(effort: Effort, text: str, sums: Sums) -> dict[str, Any]:
    # Higher levels unroll a run's short loops, which is slower to compile and slower to run.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    options["xla_cpu_prefer_vector_width"] = 512
    if not effort.optimised:  # slower code, compiled several times as fast
        options |= {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    skipped = []
    if not effort.threaded or "stablehlo.fft" in text:  # an FFT could deadlock as LAPACK does
        options["xla_cpu_multi_thread_eigen"] = False
        skipped.append("cpu-parallel-task-assigner")
    if not sums.by_library:
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if not sums.pairwise:
        skipped.append("tree_reduction_rewriter")
    return options | {"xla_disable_hlo_passes": ",".join(skipped)}


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    """Compile, leaving out options that this XLA does not know. Only speed rests on them."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if known == options:
            raise
        return _compile(lowered, known)


def _alone(executable: Any) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _lapack_lock:
            return jax.block_until_ready(executable(*args))

    return call


def compiled(lowered: Any, jaxpr: Any, effort: Effort, device: Any) -> Callable[..., Any]:
    """The executable for a tile. The same text is compiled once."""
    text = lowered.as_text()
    options = _cpu_options(effort, text, sums_of(jaxpr)) if device.platform == "cpu" else {}
    digest = hashlib.sha256((text + str(options)).encode()).digest()
    key = digest, lowered.in_tree, lowered.out_tree, device
    with _cache_lock:
        executable = _executables.pop(key, None)
    executable = executable or _compile(lowered, options)
    if "callback" not in text:  # the text does not say which Python function is called
        with _cache_lock:
            _executables[key] = executable
            if len(_executables) > _CACHE_SIZE:
                _executables.popitem(last=False)
    return _alone(executable) if _BATCHED_LAPACK.search(text) else executable
