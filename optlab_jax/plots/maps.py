"""Figures over a plane: a sweep's heat map over two axes, and paths over a loss's contours."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from matplotlib import colors
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from optlab_jax import checks
from optlab_jax.analysis import stats
from optlab_jax.plots import lines, looks, runs, scales
from optlab_jax.plots.runs import SETTING
from optlab_jax.problems.base import Problem

type Surface = Callable[[jax.Array], jax.Array]  # from two numbers to the loss

_GREYS = {"most diverged": "0.62", "most unfinished": "0.88", "most failed": "0.88"}
_DENSE = 0.25  # the share of its cells that a table must fill to be drawn as a grid
_SAMPLES = 150  # of the loss, along each side


def _plane(flat: xr.Dataset, x: str | None, y: str | None) -> tuple[str, str]:
    """The axes that were named, or else those with the most values."""
    table, axes = runs.settings(flat), runs.axes_of(flat)
    for given in (x, y):
        if given is not None and given not in table:
            raise ValueError(f"The runs do not vary in {given!r}. {checks.choices(given, table)}")
    longest = sorted(axes, key=lambda axis: -table[axis].nunique())
    wanted = [axis for axis in longest if axis not in (x, y)][: [x, y].count(None)]
    spare = (axis for axis in axes if axis in wanted)
    x, y = x or next(spare, None), y or next(spare, None)
    if x is None or y is None or x == y:
        raise ValueError(
            f"A heat map needs two axes that vary, and these runs have {', '.join(axes) or 'none'}."
            " For one axis, use `plots.curves`."
        )
    return x, y


def _fates(flat: xr.Dataset, lost: np.ndarray) -> np.ndarray:
    """For each setting that is `lost`, the name of its grey."""
    diverged, unfinished = (
        (flat["status"] == status).sum("seed").values for status in ("diverged", "max_steps")
    )
    has_goal = "tol" in flat.attrs or "atol" in flat.attrs
    other = np.where(has_goal & (unfinished > 0), "most unfinished", "most failed")
    most = 2 * diverged >= np.maximum(1, stats.failed(flat).sum("seed").values)
    return np.where(lost, np.where(most, "most diverged", other), "")


def _cells(
    ax: Axes, flat: xr.Dataset, plane: tuple[str, str], middle: np.ndarray, shades: ScalarMappable
) -> dict[str, Artist]:
    """Draw one map, and return what its legend must explain."""
    x, y = (flat[axis].values for axis in plane)
    x, y = scales.place(ax, "x", x), scales.place(ax, "y", y)
    (xs, column), (ys, row) = (np.unique(at, return_inverse=True) for at in (x, y))
    fates = _fates(flat, lost := ~np.isfinite(middle))
    paint = shades.to_rgba(np.maximum(np.where(lost, 0, middle), shades.norm.vmin or 0))
    legend: dict[str, Artist] = {}
    for fate, grey in _GREYS.items():
        if (fates == fate).any():
            paint[fates == fate], legend[fate] = colors.to_rgba(grey), Patch(color=grey)
    if len(x) >= _DENSE * len(xs) * len(ys):
        image = np.zeros((len(ys), len(xs), 4))
        image[row, column] = paint
        ax.pcolormesh(scales.edges(ax, "x", xs), scales.edges(ax, "y", ys), image, rasterized=True)
        ax.grid(False)
        scales.name_cells(ax, "x", xs)
        scales.name_cells(ax, "y", ys)
        size = min(6.0, 120 / max(len(xs), len(ys)))
    else:
        size = min(5.0, 80 / len(x) ** 0.5)
        ax.scatter(x, y, (2 * size) ** 2, paint, linewidths=0)
    if (some := stats.failed(flat).any("seed").values & ~lost).any():
        for color, width in (("white", 0.4), ("black", 0.17)):  # to show on any colour
            ax.plot(x[some], y[some], "x", color=color, ms=size, markeredgewidth=width * size)
        legend["some failed"] = Line2D([], [], linestyle="", marker="x", color="black")
    return legend


def draw_maps(
    panels: Sequence[Axes], flat: xr.Dataset, name: str, higher: bool, x: str | None, y: str | None
) -> None:
    """A map in each panel, one for each optimizer, on one scale of colours."""
    plane = _plane(flat, x, y)
    others = [looks.words(axis) for axis in runs.axes_of(flat) if axis not in plane]
    flat = runs.best_of_each(flat, ["optimizer", *plane], name, higher)
    parts = list(runs.split(flat, [] if "optimizer" in plane else ["optimizer"]))
    if len(parts) != len(panels):
        raise ValueError("One `ax` holds one optimizer's map. Choose it with `.sel(optimizer=…)`.")
    middle = runs.medians(flat, name, higher)
    is_log = not higher and scales.is_wide(middle)
    known = middle[np.isfinite(middle) & ((middle > 0) | (not is_log))]
    norm = colors.LogNorm if is_log else colors.Normalize
    ends = (known.min(), known.max()) if known.size else (0, 1)
    shades = ScalarMappable(norm(*ends), "viridis" if higher else "viridis_r")  # bright is good
    if known.size:
        seeds = flat.sizes["seed"]
        title = looks.words(name) + (f", median of {seeds:,} seeds" if seeds > 1 else "")
        looks.figure_of(panels[-1]).colorbar(shades, ax=panels[-1], label=title)
    best = "highest" if higher else "lowest"
    for ax, (setting, own) in zip(panels, parts, strict=True):
        legend = _cells(ax, own, plane, runs.medians(own, name, higher), shades)
        said = [looks.setting_words(setting), others and f"{best} over {', '.join(others)}"]
        looks.label(ax, ", ".join(map(str, filter(None, said))), *map(looks.words, plane))
        if legend:
            below: looks.Look = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": 3}
            ax.legend(legend.values(), legend, frameon=False, fontsize=8, handlelength=1, **below)


def heatmap(
    result: xr.Dataset,
    name: str | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    higher_is_better: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The median over seeds across two axes, with a panel for each optimizer.

    A cell is grey where most runs failed, and has a cross where some did. If there are further
    axes, it shows the best of their settings. Scattered points of a table are drawn as dots.

    Args:
        result: a sweep, or a part of one from `.sel`.
        name: a metric, "final_loss" or "steps". By default `steps` if there was a tolerance, else
            the final loss.
        x: the axis along the bottom. By default `x` and `y` are the two with the most values.
        y: the axis up the side.
        higher_is_better: by default, true for an accuracy.
        ax: a panel to draw one optimizer's map in. Numbers keep their own coordinates there, so
            that a prediction can be drawn over them.
    """
    flat = runs.flattened(result)
    name = runs.chosen(flat, name)
    count = 1 if "optimizer" in (x, y) else len(list(runs.split(flat, ["optimizer"])))
    panels = [ax] if ax else looks.some_panels(count)[1]
    draw_maps(panels, flat, name, runs.is_higher_better(flat, name, higher_is_better), x, y)
    return looks.figure_of(panels[0])


def _surface(loss: Problem | Surface) -> Surface:
    if not isinstance(loss, Problem):
        return loss
    key = jax.random.key(0)
    start, unravel = ravel_pytree(loss.init(key))
    if start.size != 2:
        raise ValueError(
            f"Contours need a problem with 2 weights, and this has {start.size:,}. Give a function"
            " from the two recorded numbers to the loss."
        )
    return lambda w: loss.evaluate(unravel(w.astype(start.dtype)), key, step=1, run_key=key)[0]


def _places(flat: xr.Dataset, name: str | Sequence[str] | None) -> tuple[xr.DataArray, list[str]]:
    """Each run's path over (SETTING, step, the two coordinates), and their names."""
    pairs = [str(k) for k, x in flat.items() if x.ndim == 3 and x.sizes.get(f"{k}_dim_0") == 2]
    if name is None and len(pairs) == 1:
        name = pairs[0]
    if isinstance(name, str) and name in pairs:
        both = [runs.history(flat, name).isel({f"{name}_dim_0": i}, drop=True) for i in (0, 1)]
        ends = [flat[name].isel({f"{name}_dim_0": i}, drop=True) for i in (0, 1)]
        names = [looks.words(name) + index for index in "₁₂"]
    elif name is not None and not isinstance(name, str) and len(name) == 2:
        both = [runs.history(flat, runs.chosen(flat, each)) for each in name]
        ends, names = [flat[each] for each in name], [looks.words(each) for each in name]
    else:
        raise ValueError(
            "A path needs the `name` of a metric that is an array of two numbers, such as"
            " metrics={'w': lambda w: w}, or a pair of names of metrics. "
            + checks.choices(name, pairs)
        )
    # A run that stops between two records ends at its final value.
    whole = [path.fillna(end) for path, end in zip(both, ends, strict=True)]
    return xr.concat(whole, "coordinate").transpose(SETTING, "seed", "step", "coordinate"), names


def _window(places: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The limits of x and of y: around every start, and every path that did not diverge."""
    seen = np.concatenate([places[~diverged].reshape(-1, 2), places[:, 0]])
    seen = seen[np.isfinite(seen).all(1)]
    low, high = seen.min(0), seen.max(0)
    room = np.where(high > low, 0.12 * (high - low), np.maximum(1.5 * abs(high), 1))
    return np.column_stack([low - room, high + room])


def paths(
    result: xr.Dataset,
    loss: Problem | Surface,
    name: str | Sequence[str] | None = None,
    *,
    seed: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each setting's path over the contours of a loss of two numbers.

    Args:
        result: a sweep with `record_every`, or a part of one from `.sel`.
        loss: the problem, if it has two weights, or a JAX function of an array of two numbers.
        name: the metric that holds the two numbers, or a pair of metrics. By default, the only one
            that is an array of two.
        seed: whose paths to draw; by default the first seed's.
        ax: a panel to draw in.
    """
    flat = runs.flattened(result)
    if seed is not None and seed not in flat["seed"]:
        raise ValueError(f"No run has the seed {seed!r}. They start at {flat['seed'].values[0]}.")
    flat = flat.isel(seed=[0]) if seed is None else flat.sel(seed=[seed])
    places, names = _places(flat, name)
    drawn = lines.lines_of(flat.assign({"place of a path": places}), list(runs.settings(flat)))
    limits = _window(places.values[:, 0], (flat["status"] == "diverged").values.ravel())
    grid = np.stack(np.meshgrid(*np.linspace(limits[:, 0], limits[:, 1], _SAMPLES).T), -1)
    height = np.asarray(jax.jit(jax.vmap(jax.vmap(_surface(loss))))(jnp.asarray(grid)), float)
    ax = ax or looks.some_panels(1)[1][0]
    # Levels at quantiles suit any loss, however steep its walls.
    levels = np.unique(np.quantile(height[np.isfinite(height)], np.linspace(0.06, 0.98, 10) ** 2))
    ax.contour(*np.moveaxis(grid, -1, 0), height, levels, colors="0.8", linewidths=0.7)
    for own, look in drawn:
        steps = f"{own['steps'].item():,} step{'s' * (own['steps'].item() != 1)}"
        fate = {"converged": steps, "diverged": "diverged"}.get(own["status"].item())
        look |= {"label": ": ".join(filter(None, [look["label"], fate])) or None}
        look |= {"linewidth": 0.9, "markersize": 2.5}
        path = own["place of a path"].values[0, 0]
        inside = ((path >= limits[:, 0]) & (path <= limits[:, 1])).all(1)
        path = path if inside.all() else path[: inside.argmin() + 1]  # until it leaves the panel
        ax.plot(*path.T, **look)
    ax.plot(*places.values[:, 0, 0].T, "o", color="black", markerfacecolor="white", label="start")
    ax.set(xlim=limits[0], ylim=limits[1], xlabel=names[0], ylabel=names[1])
    ax.grid(False)
    looks.titled(ax, "Paths over the loss's contours", frameon=True, edgecolor="none")
    return looks.figure_of(ax)
