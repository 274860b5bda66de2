"""Comparisons, searches and sweeps in words and rows, for the terminal and the report."""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr

from optlab_jax import results
from optlab_jax.analysis import stats

_MOST_PLACES = 6  # that a sentence names


def setting_text(setting: dict[str, object]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in setting.items()
    )


def _places(result: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Each point of `over` in words, with its part of the result, over `optimizer` in any case."""
    result = result if "optimizer" in result.dims else result.expand_dims(optimizer=[""])
    over = [str(dim) for dim in result["failed"].dims if dim not in ("optimizer", "seed")]
    for labels in itertools.product(*(result[dim].values.tolist() for dim in over)):
        at = dict(zip(over, labels, strict=True))
        yield setting_text(at), result.sel(at)


def _with_interval(estimate: Iterable[float], sign: str = "") -> str:
    value, *ends = estimate
    if not np.isfinite(value):
        return "too many failed"
    if not np.isfinite(ends).any():
        return f"{value:{sign}.4g} (no interval)"
    low, high = (f"{end:{sign}.4g}" if np.isfinite(end) else "no bound" for end in ends)
    return f"{value:{sign}.4g} ({low} to {high})"


def _failures(runs: xr.Dataset) -> str:
    ways = collections.Counter(way for way in runs["failure"].values if way)
    how = ", ".join(f"{count} {way}" for way, count in ways.items())
    return f"{ways.total()} of {runs.sizes['seed']}" + (f" ({how})" if how else "")


def rows(result: xr.Dataset) -> list[list[str]]:
    """The table of a comparison or a search, headings first."""
    metric, higher = result.attrs["metric"], bool(result.attrs["higher_is_better"])
    table = []
    for place, here in _places(result):
        first = here["optimizer"].values[0]
        for name in here["optimizer"].values:
            own = here.sel(optimizer=name)
            setting = own["setting"].item()
            values = stats.ranked(own, metric, higher_is_better=higher)
            row = {"at": place} if place else {}
            row |= {"optimizer": str(name)} if "optimizer" in result.dims else {}
            row["best setting"] = setting_text(json.loads(setting)) if setting else "none"
            row[f"{metric} (95%)"] = _with_interval(stats.centre(values))
            if "difference" in own:
                ends = (own[f"difference{end}"].sel(versus=first) for end in ("", "_low", "_high"))
                row[f"minus {first}"] = (
                    "" if name == first else _with_interval(map(float, ends), "+")
                )
            table.append(row | {"failed": _failures(own)})
    return [list(table[0]), *(list(row.values()) for row in table)]


def _about_searches(here: xr.Dataset) -> Iterator[str]:
    for name in here["optimizer"].values:
        own, whose = here.sel(optimizer=name), f" of {name}" if name else ""
        if not own["setting"].item() or set(own["trial_failed"].dropna("trial").values) == {1}:
            yield f"Every setting{whose} failed in tuning: try other values, or more steps."
        elif edges := own["at_edge"].item():
            yield f"The best {edges}{whose} lies at the edge of the values tried: widen them."


def _verdicts(here: xr.Dataset) -> Iterator[str]:
    lost, higher = here["failed"].sum("seed"), bool(here.attrs["higher_is_better"])
    for a, b in itertools.combinations(here["optimizer"].values, 2):
        pair = here.sel(optimizer=a, versus=b)
        if (here["setting"].sel(optimizer=[a, b]) == "").any():
            continue
        ahead, behind = (a, b) if bool(pair["difference"] > 0) == higher else (b, a)
        if pair["told_apart"]:
            yield f"{ahead} is better than {behind}."
        elif lost.sel(optimizer=ahead) > lost.sel(optimizer=behind):
            yield f"There is no winner between {a} and {b}: {ahead} failed more often."
        else:
            yield f"These {here.sizes['seed']} seeds cannot tell {a} and {b} apart."


def notes(result: xr.Dataset) -> list[str]:
    """What a reader must know to trust the table."""
    attrs, compares = result.attrs, "difference" in result
    goal = f"at most {attrs['steps']:,} steps" if "tol" in attrs else f"{attrs['steps']:,} steps"
    goal = f"a training loss of {attrs['atol']:g}" if compares and "atol" in attrs else goal
    each = " each" * compares
    budget = f", with a budget of {attrs['budget']:,} runs{each}" if attrs.get("budget") else ""
    said = [
        f"{'Compared at' if compares else 'Run for'} {goal} on {result.sizes['seed']} seeds, and"
        f" tuned for {attrs['tuning_metric']} on other seeds{budget}."
    ]
    if compares and "luck" in result and result.sizes["optimizer"] > 1:
        said.append(
            "A difference's interval allows for the luck of tuning and the number of pairs."
        )
    if result["failed"].any():
        said.append("Where runs failed, they rank last and the figures are medians, not means.")
    places: dict[str, list[str]] = collections.defaultdict(list)
    for place, here in _places(result):
        for sentence in (*_about_searches(here), *(_verdicts(here) if compares else ())):
            places[sentence].append(place)
    for sentence, where in places.items():
        more = f", and {len(where) - _MOST_PLACES} more" * (len(where) > _MOST_PLACES)
        said.append(
            f"At {'; '.join(where[:_MOST_PLACES])}{more}: {sentence}" if where[0] else sentence
        )
    return said


def summary(result: xr.Dataset) -> str:
    return "\n".join([results.table(rows(result)), *notes(result)])


def sweep_rows(result: xr.Dataset) -> list[list[str]]:
    """A sweep in brief, headings first: each optimizer's statuses, and its best point."""
    name = "steps" if {"tol", "atol"} & set(result.attrs) else "final_loss"
    table = [["optimizer", "runs", "best setting", f"median {name}"]]
    several = "optimizer" in result.dims
    for optimizer in result["optimizer"].values if several else [""]:
        own = result.sel(optimizer=optimizer) if several else result
        counts = zip(*np.unique(own["status"], return_counts=True), strict=True)
        medians = stats.quantile(stats.ranked(own, name), 0.5)
        best = medians[np.unravel_index(np.argmin(medians.values), medians.shape)]
        axes = (k for k, x in medians.coords.items() if x.dims and k != "point")
        setting = setting_text({str(axis): best[axis].item() for axis in axes})
        found = [setting, f"{best.item():.4g}"] if np.isfinite(best) else ["", "failed"]
        table.append([str(optimizer), ", ".join(f"{n:,} {s}" for s, n in counts), *found])
    return table if several else [row[1:] for row in table]
