"""The result of `check` for people: a table, its text, and one figure."""

import json
import shutil
import textwrap
from collections.abc import Callable

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optlab_jax import plots, results
from optlab_jax.analysis.summary import setting_text
from optlab_jax.checking.conditioning import references
from optlab_jax.checking.gradients import AT_REST
from optlab_jax.checking.invariance import SAME
from optlab_jax.plots.looks import Look

QUESTIONS = {
    "kappa_slope": "slope of steps on κ",
    "scale_invariant": "scale invariant",
    "rotation_invariant": "rotation invariant",
    "matrix_rotation_invariant": "… by rows and columns",
    "peak_step": "peak step",
    "survives_reddi": "survives Reddi's example",
    "stable_rate": "stable rate × curvature",
    "moves_bfloat16": "moves bfloat16 weights",
    "state_size": "state ÷ weights",
}
_LINE: Look = {"color": "#0072B2", "linewidth": 1.5, "markersize": 4}


def rows(found: xr.Dataset) -> list[list[str]]:
    """The table of a check, headings first."""
    columns = (map(str, found[name].values) for name in ("measurement", "answer", "sentence"))
    body = ([QUESTIONS.get(name, name), *rest] for name, *rest in zip(*columns, strict=True))
    return [["question", "answer", "what was seen"], *body]


def notes(found: xr.Dataset) -> list[str]:
    """What was tuned, and at which setting the rest was measured."""
    space = json.loads(found.attrs["space"])
    if found.attrs["stand_in"]:
        space.pop(found.attrs["rate"], None)
    tuned = ["the problem's size, which stands in for a rate"] * int(found.attrs["stand_in"]) + [
        f"{name} among {', '.join(map(str, values))}"
        if kind == "choice"
        else f"{name} from {values[0]:g} to {values[1]:g}"
        for name, (kind, *values) in space.items()
    ]
    said = [f"Tuned at each κ: {'; '.join(tuned)}."]
    if setting := json.loads(found.attrs["setting"]):
        said.append(f"The other rows are for {setting_text(setting)}.")
    return said


def text(found: xr.Dataset) -> str:
    """The table and its notes, wrapped to the terminal."""
    table = rows(found)
    used = sum(max(len(row[i]) for row in table) + 2 for i in range(2))
    width = max(40, shutil.get_terminal_size((120, 24)).columns - used)
    lines = [
        [*(row[:2] if i == 0 else ["", ""]), part]
        for row in table
        for i, part in enumerate(textwrap.wrap(row[2], width))
    ]
    return "\n".join([f"Check of {found.attrs['optimizer']}", results.table(lines), *notes(found)])


def _conditioning(ax: Axes, steps: xr.DataArray) -> tuple[str, str, str]:
    kappa, medians = steps["kappa"].values, steps.median("seed").values
    ax.plot(kappa, medians, marker="o", label="this one, tuned", **_LINE)
    descent, heavy_ball = references(kappa)
    plots.prediction(ax, kappa, descent, "gradient descent: κ")
    ax.plot(kappa, heavy_ball, "--", color="0.25", linewidth=1, label="heavy ball: √κ")
    _at_top(ax, kappa[~np.isfinite(medians)], "did not converge")
    return "condition number κ", "median steps to the minimum", "xy"


def _at_top(ax: Axes, x: np.ndarray, label: str) -> None:
    """Crosses for values that have no place on the axis."""
    if len(x):
        where: Look = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        ax.plot(x, np.ones(len(x)), "x", color="#D55E00", markersize=5, label=label, **where)


def _invariance(ax: Axes, gap: xr.DataArray) -> tuple[str, str, str]:
    names = ["each coordinate\nrescaled", "rotated", "rows and columns\nrotated"]
    ax.bar(names, gap.clip(1e-16, 1e3) - 1e-17, 0.5, bottom=1e-17, color=_LINE["color"])
    ax.axhline(SAME, color="0.25", linestyle=":", linewidth=1, label="below this, the same path")
    ax.set_ylim(1e-17, 1e7)
    ax.tick_params(axis="x", labelsize=8)
    return "change to the problem", "relative change of the path", "y"


def _peak(ax: Axes, size: xr.DataArray) -> tuple[str, str, str]:
    ax.plot(size["step"], size, **_LINE)
    ax.set_ylim(min(0, float(size.min())), 1.15 * max(1, float(size.max())))
    return "step, on a constant gradient", "length ÷ a late step's", "x"


def _reddi(ax: Axes, drift: xr.DataArray) -> tuple[str, str, str]:
    colours = np.where(drift.values > -AT_REST, _LINE["color"], "#D55E00")
    ax.bar([f"{period:,}" for period in drift["period"].values], drift, 0.5, color=colours)
    ax.axhline(0, color="0.25", linewidth=1)
    ax.set_ylim(-1.05, 1.05)
    return "steps from one large gradient to the next", "net share of travel downhill", ""


def _stability(ax: Axes, distance: xr.DataArray) -> tuple[str, str, str]:
    x = distance["curvature"].values * (distance.attrs["rate"] or 1)
    ax.plot(x, distance.where(np.isfinite(distance)).clip(1e-16), marker=".", **_LINE)
    _at_top(ax, x[~np.isfinite(distance.values)], "blew up")
    ax.set(xlim=(x[0] / 2, x[-1] * 2), ylim=(1e-17, 1e3))
    name = "rate × curvature" if distance.attrs["rate"] else "curvature"
    return name, "share of the distance left", "xy"


def _precision(ax: Axes, path: xr.DataArray) -> tuple[str, str, str]:
    ax.plot(path["small_step"], path.sel(precision="bfloat16"), label="bfloat16 weights", **_LINE)
    plots.prediction(ax, path["small_step"], path.sel(precision="float32"), "float32 weights")
    return "step", "distance, in bfloat16 spacings", ""


# For each panel: the rows that it shows, its variable, and what draws that and names its axes.
_PANELS: list[tuple[list[str], str, Callable[[Axes, xr.DataArray], tuple[str, str, str]]]] = [
    (["kappa_slope"], "kappa_steps", _conditioning),
    (["scale_invariant", "rotation_invariant"], "path_gap", _invariance),
    (["peak_step"], "step_size", _peak),
    (["survives_reddi"], "reddi_drift", _reddi),
    (["stable_rate"], "final_distance", _stability),
    (["moves_bfloat16"], "small_step_path", _precision),
]


def figure(found: xr.Dataset) -> Figure:
    """The runs behind each answer of a check."""
    whole, axes = plots.panels(3, 2)
    for ax, (names, variable, draw) in zip(axes, _PANELS, strict=True):
        own = found.sel(measurement=names)
        answers = zip(names, own["answer"].values, strict=True)
        title = "\n".join(f"{QUESTIONS[name]}: {answer}" for name, answer in answers)
        if variable in found:
            plots.label(ax, title, *draw(ax, found[variable]))
        else:
            plots.label(ax, title, "", "")
            ax.set_axis_off()
            why = textwrap.fill(str(own["sentence"].values[0]), 44)
            ax.text(0, 0.9, plots.text(why), va="top", color="0.35", transform=ax.transAxes)
    whole.suptitle(plots.text(f"Check of {found.attrs['optimizer']}"), fontweight="bold")
    return whole
