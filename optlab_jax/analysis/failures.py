"""The ways in which a training run fails. Most of them never show a NaN."""

from collections.abc import Mapping

import xarray as xr

_NEAR_CHANCE = 0.05  # of the way from chance to a perfect score


def failure(result: xr.Dataset, chance: Mapping[str, float]) -> xr.DataArray:
    """For each run of a sweep, how it failed, or "" if it did not.

    - "diverged": the sweep's own verdict
    - "chance": it ended no better than a model that ignores its input (`Problem.chance`)
    - "spike": its loss fell, then lost half of that gain for good; or it ended at twice its start.
      Seeing this takes `record_every`.
    - "unfinished": it did not reach the tolerance that was set
    """
    verdicts = {"diverged": result["status"] == "diverged"}
    never = xr.zeros_like(verdicts["diverged"])
    for name, level in chance.items():
        perfect = 1.0 if name.endswith("accuracy") else 0.0
        if name in result and level != perfect:
            gained = (result[name] - level) / (perfect - level)
            verdicts["chance"] = verdicts.get("chance", never) | (gained < _NEAR_CHANCE)
    if "step" in result.dims:
        whole = "train_loss" in result
        curve = result["train_loss_history" if whole else "loss"]
        start, best = curve.isel(step=0, drop=True), curve.fillna(float("inf")).min("step")
        end = result["train_loss" if whole else "final_loss"]
        if whole and "curve_rows" in result.attrs:  # a sample can lack the rows of largest loss
            end = curve.isel(step=-1, drop=True)
        relapsed = (best < start - abs(start) / 4) & (end > (start + best) / 2)
        verdicts["spike"] = relapsed | (end > start + abs(start))
    converged = result["status"] == "converged"
    if "tol" in result.attrs or "atol" in result.attrs:
        verdicts["unfinished"] = ~converged
    named = xr.full_like(never, "", "U10")
    for name, applies in reversed(verdicts.items()):
        named = named.where(~applies | converged, name)
    return named.rename("failure")
