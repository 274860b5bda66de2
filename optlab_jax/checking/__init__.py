"""What kind of optimizer is this? `check` measures it, and the others show its result."""

from optlab_jax.checking.api import check
from optlab_jax.checking.showing import figure, notes, rows, text

__all__ = ["check", "figure", "notes", "rows", "text"]
