"""JAX's persistent compilation cache, so that a second run of a command compiles next to nothing.

An entry's key is a digest of the program, the compiler's options and versions, and the CPU's model
and features. Data are a program's arguments, and callbacks are bound anew when it is loaded.
"""

import contextlib
import os
import warnings
from pathlib import Path

import jax
import platformdirs

from optlab_jax import files

MOST_BYTES = 64 * 2**20  # JAX looks at every entry to add one, so a larger cache would be slow
# For each setting, JAX's default and ours. Most of our programs compile in under JAX's one second.
_SETTINGS = {
    "jax_compilation_cache_max_size": (-1, MOST_BYTES),
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.0),
}


def _is_users(name: str, default: object) -> bool:
    return name.upper() in os.environ or getattr(jax.config, name) != default


def _private_folder() -> Path:
    """Whoever can write to a cache can run code as its reader, and an entry can hold constants."""
    folder = platformdirs.user_cache_path("optlab_jax", appauthor=False)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's.")
    files.writable_folder(folder).chmod(0o700)
    return folder


def _drop_unfinished(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut short. It has no time of use."""
    names = {path.name for path in folder.iterdir()}
    for name in names:
        if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
            (folder / name).unlink(missing_ok=True)


def turn_on() -> None:
    """Unless the user has a cache of their own, or wants none. Their files must have run."""
    if _is_users("jax_compilation_cache_dir", None) or not jax.config.jax_enable_compilation_cache:
        return
    with contextlib.suppress(OSError, RuntimeError):  # no folder, or no home: only slower
        folder = _private_folder()
        for name, (default, ours) in _SETTINGS.items():
            if not _is_users(name, default):
                jax.config.update(name, ours)
        if jax.config.jax_compilation_cache_max_size != -1:
            _drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX then compiles, and the user, who asked for no cache, has nothing to do about it.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        warnings.filterwarnings("ignore", "Cache value for key .* exceeds the maximum")
