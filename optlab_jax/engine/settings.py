"""The caller's JAX settings, for other threads and processes.

Most settings act while a function is traced, which the caller does. These act later too.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

_NAMES = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")

type Settings = Mapping[str, Any]


def current() -> Settings:
    return {name: getattr(jax.config, f"jax_{name}") for name in _NAMES}


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield
