"""Comparisons and sweeps in words and rows, for the terminal and the report."""

import collections
import itertools
import json
from collections.abc import Iterable

import numpy as np
import xarray as xr

from optlab_jax import results
from optlab_jax.analysis import stats


def setting_text(setting: dict[str, object]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in setting.items()
    )


def _with_interval(estimate: Iterable[float], sign: str = "") -> str:
    value, low, high = estimate
    return f"{value:{sign}.4g} ({low:{sign}.4g} to {high:{sign}.4g})"


def rows(result: xr.Dataset) -> list[list[str]]:
    """The table of a comparison, headings first."""
    metric, first = result.attrs["metric"], result["optimizer"].values[0]
    values = stats.ranked(result, metric, higher_is_better=bool(result.attrs["higher_is_better"]))
    table = [["optimizer", "best setting", f"{metric} (95%)", f"minus {first}", "failed"]]
    for name in result["optimizer"].values:
        own = result.sel(optimizer=name, versus=first)
        ways = collections.Counter(way for way in own["failure"].values if way)
        how = ", ".join(f"{count} {way}" for way, count in ways.items())
        difference = (float(own[f"difference{end}"]) for end in ("", "_low", "_high"))
        table.append(
            [
                str(name),
                setting_text(json.loads(own["setting"].item())),
                _with_interval(stats.centre(values.sel(optimizer=name))),
                "" if name == first else _with_interval(difference, sign="+"),
                f"{ways.total()} of {result.sizes['seed']}" + (f" ({how})" if how else ""),
            ]
        )
    return table


def notes(result: xr.Dataset) -> list[str]:
    """What a reader must know to trust the table."""
    attrs, seeds = result.attrs, result.sizes["seed"]
    budget = (
        f"a training loss of {attrs['atol']:g}" if "atol" in attrs else f"{attrs['steps']:,} steps"
    )
    said = [
        f"Compared at {budget} on {seeds} seeds, and tuned for {attrs['tuning_metric']} on"
        f" {len(json.loads(attrs['tuning_seeds']))} other seeds."
    ]
    if result["failed"].any():
        said.append("Where runs failed, they rank last and the figures are medians, not means.")
    lost = result["optimizer"][result["trial_failed"].min("trial") == 1].values
    for name, axes in zip(result["optimizer"].values, result["at_edge"].values, strict=True):
        if name in lost:
            said.append(
                f"Every setting of {name} failed in tuning: try other rates, or more steps."
            )
        elif axes:
            said.append(f"The best {axes} of {name} lies at the edge of its grid: widen the grid.")
    for a, b in itertools.combinations(result["optimizer"].values, 2):
        pair = result.sel(optimizer=a, versus=b)
        if a in lost or b in lost:  # that says more about its grid than about the optimizer
            continue
        if not pair["told_apart"]:
            said.append(f"These {seeds} seeds cannot tell {a} and {b} apart.")
        else:
            ahead = bool(np.sign(pair["difference"]) > 0) == bool(attrs["higher_is_better"])
            said.append(f"{a if ahead else b} is better than {b if ahead else a}.")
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
