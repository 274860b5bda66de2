"""Optax-compatible momentum and Adam, and a lab that measures what they do.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a training
job pays only for the transforms and the command line starts without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
