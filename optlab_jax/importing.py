"""Large libraries are imported late, so that a core can compile meanwhile."""

import gc
import importlib


def preload(*modules: str) -> None:
    """Import them with the garbage collector paused, which would add half to the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        if was_on:
            gc.enable()
