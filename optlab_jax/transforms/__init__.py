"""Momentum, RMS scaling and Adam as Optax gradient transformations."""

from optlab_jax.transforms.adaptive import scale_by_adam, scale_by_rms
from optlab_jax.transforms.momentum import TraceWithCountState, ema, trace

__all__ = ["TraceWithCountState", "ema", "scale_by_adam", "scale_by_rms", "trace"]
