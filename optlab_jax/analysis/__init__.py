"""From runs to conclusions: statistics, and fair comparisons."""

from optlab_jax.analysis import stats

__all__ = ["stats"]
