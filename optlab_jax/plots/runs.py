"""A result as figures read it: a list of settings, each with its seeds."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from optlab_jax import checks
from optlab_jax.analysis import stats

SETTING = "setting of a figure"  # the dimension of `flattened`, which no axis can be named


def flattened(result: xr.Dataset) -> xr.Dataset:
    """The runs over `SETTING` and `seed`, whether they come from a grid, a table or `train`."""
    if not isinstance(result, xr.Dataset) or "status" not in result:
        raise TypeError(
            "A figure needs the whole Dataset of a sweep, with its `status`, not a"
            f" {type(result).__name__} without it. To draw a part of one, use `.sel`."
        )
    if not result["status"].size:
        raise ValueError("There are no runs to draw: the selection is empty.")
    if "seed" not in result.dims:
        result = result.expand_dims("seed")
    if "optimizer" in result.coords and "optimizer" not in result.dims:
        result = result.expand_dims("optimizer")  # so that its line keeps its look and name
    dims = [dim for dim in result["status"].dims if dim != "seed"]
    if not dims:
        return result.expand_dims(SETTING)
    return result.stack({SETTING: dims}, create_index=False)


def settings(runs: xr.Dataset) -> pd.DataFrame:
    """A row for each setting, and a column for `optimizer` and each axis that varies."""
    own = {str(k): x.values for k, x in runs.coords.items() if x.dims == (SETTING,)}
    own.pop("point", None)
    varied = {k: x for k, x in own.items() if k == "optimizer" or (x != x[0]).any()}
    return pd.DataFrame(varied, index=range(runs.sizes[SETTING]))


def axes_of(runs: xr.Dataset) -> list[str]:
    return [name for name in settings(runs) if name != "optimizer"]


def split(runs: xr.Dataset, by: Sequence[str]) -> Iterator[tuple[dict[Hashable, Any], xr.Dataset]]:
    """Each distinct value of those of the names `by` that vary, with its runs."""
    table = settings(runs)
    if not (by := [name for name in by if name in table]):
        yield {}, runs
        return
    for _, rows in table.groupby(by, sort=False):
        yield rows[by].head(1).to_dict("records")[0], runs.isel({SETTING: rows.index.values})


def chosen(runs: xr.Dataset, name: str | None) -> str:
    """`name`, if each run has one number for it. By default, what the runs are judged by."""
    if name is None:
        has_goal = "tol" in runs.attrs or "atol" in runs.attrs
        return runs.attrs.get("metric") or ("steps" if has_goal else "final_loss")
    known = [
        k for k, x in runs.items() if set(x.dims) == {SETTING, "seed"} and x.dtype.kind in "fiub"
    ]
    if name not in known:
        raise ValueError(f"The runs have no single number {name!r}. {checks.choices(name, known)}")
    return name


def is_higher_better(runs: xr.Dataset, name: str, given: bool | None) -> bool:
    if given is not None:
        return given
    if name in (runs.attrs.get("metric"), runs.attrs.get("tuning_metric")):
        return bool(runs.attrs["higher_is_better"])
    return re.search(r"(^|[^a-z])(acc|accuracy|auc|f1)($|[^a-z])", name.lower()) is not None


def medians(runs: xr.Dataset, name: str, higher: bool) -> np.ndarray:
    """For each setting. It is infinite where most runs failed."""
    return stats.quantile(stats.ranked(runs, name, higher_is_better=higher), 0.5).values


def best_of_each(runs: xr.Dataset, by: Sequence[str], name: str, higher: bool) -> xr.Dataset:
    """For each distinct value of the names `by`, the setting with the best median of `name`."""
    table, middle = settings(runs), medians(runs, name, higher)
    order = np.argsort(-middle if higher else middle, kind="stable")
    by = [name for name in by if name in table]
    best = table.iloc[order].drop_duplicates(by).index.values if by else order[:1]
    return runs.isel({SETTING: np.sort(best)})


def history(runs: xr.Dataset, name: str) -> xr.DataArray:
    """The records of a metric, or of the loss for `final_loss`."""
    variable = "loss" if name == "final_loss" else f"{name}_history"
    if "step" not in runs.dims:
        raise ValueError("These runs have no records over steps. Give `sweep` a `record_every`.")
    if variable not in runs:
        known = [str(k).removesuffix("_history") for k, x in runs.items() if "step" in x.dims]
        raise ValueError(f"The runs have no records of {name!r}. {checks.choices(name, known)}")
    return runs[variable]
