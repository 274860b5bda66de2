"""Figures of sweeps, searches and comparisons, and the pieces to draw your own.

Each whole figure is a Matplotlib `Figure` apart from pyplot's state: save it with `savefig`. No
figure drops a run that failed: it ranks last, and is marked.
"""

from optlab_jax.plots.lines import curves, estimates, prediction, spread
from optlab_jax.plots.looks import label, panels, style, text, words
from optlab_jax.plots.maps import heatmap, paths
from optlab_jax.plots.overview import sweep
from optlab_jax.plots.searches import comparison, search

__all__ = [
    "comparison",
    "curves",
    "estimates",
    "heatmap",
    "label",
    "panels",
    "paths",
    "prediction",
    "search",
    "spread",
    "style",
    "sweep",
    "text",
    "words",
]
