"""Words, looks and panels. An optimizer has one colour, line and marker throughout."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

type Look = dict[str, Any]  # keywords of Matplotlib's `plot`
type Panel = Any  # an `Axes`, whose own types refuse a look that was merged with `|`

# Okabe and Ito's colours, which stay apart for the colour-blind.
LOOKS = [
    ("#000000", "-", "o"),
    ("#0072B2", "--", "s"),
    ("#D55E00", "-", "D"),
    ("#009E73", "-.", "^"),
    ("#CC79A7", (0, (5, 1)), "v"),
    ("#E69F00", (0, (3, 1, 1, 1, 1, 1)), "P"),
    ("#56B4E9", (0, (8, 2)), "X"),
]
_KNOWN = {
    "gd": 0,
    "heavy_ball": 1,
    "momentum": 1,
    "sgd": 1,
    "adam": 2,
    "corrected": 2,
    "nesterov": 3,
    "uncorrected": 4,
    "warmup": 5,
    "fixed_momentum": 6,
}
_WORDS = {
    "adam": "Adam",
    "adamw": "AdamW",
    "b1": "β₁",
    "b2": "β₂",
    "eps": "ε",
    "gd": "gradient descent",
    "kappa": "κ",
    "nesterov": "Nesterov",
    "rmsprop": "RMSProp",
    "sgd": "SGD",
    "train_accuracy": "training accuracy",
    "train_loss": "training loss",
}
MARKS = ("runs failed", "stopped early", "chosen")  # in a legend, after the lines
_LONGEST = 7  # lines of a legend inside its panel
_NARROW = 5, 50  # spans of a logarithmic axis on which powers of ten are too few for its ticks
_WIDEST = 40  # characters in a line of a title or a legend


def text(label: object) -> str:
    """A user's label as Matplotlib must be given it to show it as it is."""
    plain = str(label).replace("$", r"\$")
    return " " + plain if plain.startswith("_") else plain  # a legend would hide it


def said(name: str) -> str:
    is_code = name.isidentifier() and not name.startswith("_")
    return _WORDS.get(name) or (name.replace("_", " ") if is_code else name)


def words(name: object) -> str:
    """A name from the code as a reader would say it, and ready for Matplotlib.

    >>> [ol.plots.words(name) for name in ("heavy_ball", "gd", "b1")]
    ['heavy ball', 'gradient descent', 'β₁']
    """
    return text(said(str(name)))


def shortly(value: object) -> str:
    """A value to three digits, which for a decay such as 0.9997 are those of 1 − value."""
    if not isinstance(value, float):
        return str(value)
    if 0.9 < value < 1:
        return f"{1 - float(f'{1 - value:.3g}'):.12g}"
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def setting_words(setting: Mapping[Any, object]) -> str:
    """Such as "Adam, learning rate = 0.1", with no line break inside a part."""
    lines: list[str] = []
    for name, value in setting.items():
        part = words(value) if name == "optimizer" else f"{words(name)} = {text(shortly(value))}"
        if lines and len(lines[-1] + part) < _WIDEST:
            lines[-1] += f", {part}"
        else:
            lines += textwrap.wrap(part, _WIDEST)
    return "\n".join(lines)


def look(index: int) -> Look:
    line = dict(zip(("color", "linestyle", "marker"), LOOKS[index % len(LOOKS)], strict=True))
    return line | {"markersize": 4, "linewidth": 1.5}


def style(name: str, among: Iterable[object] = ()) -> Look:
    """The look and label of an optimizer's line. The names `among` those drawn all differ."""
    names = list(dict.fromkeys([*map(str, among), name]))
    owners = {_KNOWN[other]: other for other in reversed(names) if other in _KNOWN}
    chosen = {other: index for index, other in owners.items()}
    free = [i for i in range(len(LOOKS)) if i not in owners] or [0]
    others = [other for other in names if other not in chosen]
    chosen |= {other: free[i % len(free)] for i, other in enumerate(others)}
    return look(chosen[name]) | {"label": setting_words({"optimizer": name})}


def panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (4.2, 3.4)
) -> tuple[Figure, list[Panel]]:
    """A figure and the flat list of its axes, apart from pyplot's global state."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="0.92", linewidth=0.6)
        ax.set_axisbelow(True)
    return figure, axes


def some_panels(count: int) -> tuple[Figure, list[Axes]]:
    """`count` panels, in rows of at most three."""
    rows = math.ceil(count / 3)
    figure, axes = panels(math.ceil(count / rows), rows, (5.4, 3.9) if count == 1 else (4.4, 3.6))
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def label(ax: Axes, title: str, x: str, y: str, log: str = "", **legend: Any) -> None:
    """Title, axis labels and legend. `log` names the logarithmic axes: "x", "y" or "xy"."""
    ax.set(xlabel=x, ylabel=y, **{f"{axis}scale": "log" for axis in log})
    if "x" in log:
        ax.tick_params(axis="x", which="minor", labelbottom=False)  # they would overlap
    for axis in (getattr(ax, f"{direction}axis") for direction in log):
        low, high = sorted(axis.get_view_interval())
        if ax.has_data() and _NARROW[0] < high / low < _NARROW[1]:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
    ax.set_title(title, loc="left", fontsize=10, fontweight="bold")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**{"frameon": False, "fontsize": 8, "handlelength": 3} | legend)


def titled(ax: Axes, title: str, beside: bool = False, **legend: Any) -> None:
    """`label`, for axes that have their names. A long legend stands beside the panel."""
    handles, names = ax.get_legend_handles_labels()
    order = sorted(range(len(names)), key=lambda i: names[i] in MARKS)
    legend |= {"handles": [handles[i] for i in order], "labels": [names[i] for i in order]}
    if set(names) & set(MARKS):  # or its marks would pass for data
        legend |= {"frameon": True, "edgecolor": "0.8"}
    if beside or "".join(names).count("\n") + len(names) > _LONGEST:
        legend |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        figure = figure_of(ax)
        figure.set_figwidth(
            figure.get_figwidth() + 0.6 + 0.055 * max(map(len, "\n".join(names).split("\n")))
        )
    label(ax, title, ax.get_xlabel(), ax.get_ylabel(), **legend)


def say(ax: Axes, message: str) -> None:
    """A message in a panel that has nothing else to show."""
    ax.text(0.5, 0.5, message, transform=ax.transAxes, ha="center", va="center", color="0.3")
    ax.set_yticks([])
