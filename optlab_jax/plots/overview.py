"""The figure that fits a sweep, whatever its axes."""

import xarray as xr
from matplotlib.figure import Figure

from optlab_jax.plots import lines, looks, maps, runs
from optlab_jax.plots.runs import SETTING


def sweep(
    result: xr.Dataset, name: str | None = None, *, higher_is_better: bool | None = None
) -> Figure:
    """A figure for any sweep: `curves` against its one axis, or a `heatmap` over two or more.

    If the runs were recorded, a last panel has each optimizer's loss at its best setting.

    Args:
        result: a sweep.
        name: what is shown, as in `heatmap`.
        higher_is_better: by default, true for an accuracy.
    """
    flat = runs.flattened(result)
    if "optimizer" not in runs.settings(flat) and not runs.axes_of(flat):
        flat = flat.assign_coords(optimizer=(SETTING, [""]))
    name, axes = runs.chosen(flat, name), runs.axes_of(flat)
    higher = runs.is_higher_better(flat, name, higher_is_better)
    count = len(list(runs.split(flat, ["optimizer"]))) if len(axes) > 1 else 1
    figure, panels = looks.some_panels(count + ("step" in flat.dims))
    if len(axes) > 1:
        maps.draw_maps(panels[:count], flat, name, higher, None, None)
    else:
        lines.over_axis(panels[0], flat, name, higher, axes[0] if axes else "optimizer")
        looks.titled(panels[0], lines.spread_words(flat))
    if "step" in flat.dims:
        best = runs.best_of_each(flat, ["optimizer"], name, higher)
        lines.over_steps(panels[-1], best, "final_loss", False, axes)
        looks.titled(panels[-1], "At the best setting" if axes else lines.spread_words(flat))
    return figure
