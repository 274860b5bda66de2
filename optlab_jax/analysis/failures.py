"""The ways in which a training run fails. Most of them never show a NaN."""

import functools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

_NEAR_CHANCE = 0.05  # of the way from chance to a perfect score
_BEYOND_NOISE = 5  # times the typical change from one record of a noisy curve to the next


def _at_chance(result: xr.Dataset, chance: Mapping[str, float]) -> list[xr.DataArray]:
    """For each metric, whether it shows no gain. With rare classes, accuracy alone shows none."""
    found = []
    for name, level in chance.items():
        perfect = 1.0 if name.endswith("accuracy") else 0.0
        if name in result and level != perfect:
            found.append((result[name] - level) / (perfect - level) < _NEAR_CHANCE)
    return found


def _rose(
    start: xr.DataArray, best: xr.DataArray, end: xr.DataArray, margin: xr.DataArray | float = 0.0
) -> xr.DataArray:
    relapsed = (best < start - abs(start) / 4) & (end > (start + best) / 2) & (end > best + margin)
    return relapsed | (end > start + np.maximum(abs(start), margin))


def _spiked(result: xr.Dataset) -> xr.DataArray:
    whole = "train_loss_history" in result
    curve = result["train_loss_history" if whole else "loss"]
    start, best = curve.isel(step=0, drop=True), curve.fillna(np.inf).min("step")
    end = result["train_loss" if whole else "final_loss"]
    if whole and "curve_rows" in result.attrs:  # a sample can lack the rows of largest loss
        end = curve.isel(step=-1, drop=True)
    records = curve.sizes["step"]
    if whole or records < 4:
        return _rose(start, best, end)
    # The loss of a minibatch turns at most records. There a rise must last, and exceed the noise.
    changes = curve.diff("step").fillna(0)
    turns = (changes * changes.shift(step=1) < 0).sum("step")
    lasting = curve.isel(step=slice(-max(3, records // 20), None)).fillna(np.inf).min("step")
    level = curve.rolling(step=3).max().fillna(np.inf).min("step")
    noisy = _rose(start, level, lasting, _BEYOND_NOISE * abs(changes).median("step"))
    return noisy.where(turns > max(1, (records - 2) // 5), _rose(start, best, end))


def failure(result: "xr.Dataset", chance: Mapping[str, float]) -> "xr.DataArray":
    """For each run of a sweep, how it failed, or "" if it did not.

    - "diverged": the sweep's own verdict
    - "chance": on every metric of `Problem.chance`, it ended no better than a model that ignores
      its input
    - "spike": its loss fell, then lost half of that gain for good; or it ended at twice its start.
      Seeing this takes `record_every`. The noise of minibatches does not count.
    - "unfinished": it did not reach the tolerance that was set
    """
    verdicts = {"diverged": result["status"] == "diverged"}
    if no_gain := _at_chance(result, chance):
        verdicts["chance"] = functools.reduce(operator.and_, no_gain)
    if "step" in result.dims:
        verdicts["spike"] = _spiked(result)
    converged = result["status"] == "converged"
    if "tol" in result.attrs or "atol" in result.attrs:
        verdicts["unfinished"] = ~converged
    named = converged.copy(data=np.zeros(converged.shape, "U10"))
    for name, applies in reversed(verdicts.items()):
        named = named.where(~applies | converged, name)
    return named.rename("failure")
