"""Momentum, RMS scaling, Adam and unbiased rounding as Optax gradient transformations."""

from optlab_jax.transforms.adaptive import scale_by_adam, scale_by_rms
from optlab_jax.transforms.momentum import TraceWithCountState, ema, trace
from optlab_jax.transforms.rounding import round_unbiased

__all__ = ["TraceWithCountState", "ema", "round_unbiased", "scale_by_adam", "scale_by_rms", "trace"]
