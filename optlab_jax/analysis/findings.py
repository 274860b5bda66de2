"""What searches found, as the variables of a Dataset. A `place` is a point of `over`."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optlab_jax.analysis import luck
from optlab_jax.analysis.search import Search
from optlab_jax.analysis.spaces import Space

if TYPE_CHECKING:
    import xarray as xr

_OWN = {"setting", "at_edge", "luck", "spent", "failure", "failed", "trial", "versus"}


class Trial(NamedTuple):
    point: np.ndarray
    score: float
    failed: float  # the share of its runs
    steps: int


def refuse_clashes(axes: Collection[str], metrics: Collection[str]) -> None:
    """A searched name becomes a variable, and another with `trial_` before it."""
    for name in {*axes} & {*_OWN, *metrics, *Trial._fields[1:], "status"} | {*metrics} & _OWN:
        raise ValueError(f"The result would have two things named {name!r}. Rename one.")


def _settings(space: Space, points: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    labels = space.labels(np.reshape(points, (len(points), len(space.sides))))
    each = ({name: x[i].item() for name, x in labels.items()} for i in range(len(points)))
    return labels | {"setting": np.array([json.dumps(setting) for setting in each], str)}


def _spread(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """`values` where that is true, with NaN or "" elsewhere."""
    if where.all():
        return values.reshape(where.shape)
    is_text = values.dtype.kind == "U"
    spread = np.zeros(where.shape, values.dtype) if is_text else np.full(where.shape, np.nan)
    spread[where] = values
    return spread


def trials(searches: Sequence[Search], tried: Sequence[Collection[Trial]]) -> xr.Dataset:
    """Over the places, as `point`, and `trial`."""
    import xarray as xr

    counts, flat = np.array([*map(len, tried)]), [trial for own in tried for trial in own]
    filled = np.arange(counts.max()) < counts[:, None]
    columns = _settings(searches[0].space, [trial.point for trial in flat])
    columns |= {k: np.array([getattr(t, k) for t in flat], float) for k in Trial._fields[1:]}
    variables = {f"trial_{k}": (["point", "trial"], _spread(x, filled)) for k, x in columns.items()}
    variables["spent"] = ["point"], np.array([search.spent for search in searches])
    return xr.Dataset(variables, {"trial": np.arange(counts.max())})


def best(searches: Sequence[Search]) -> xr.Dataset:
    """Over the places. Where every trial failed, no setting is named."""
    import xarray as xr

    space, named = searches[0].space, [search for search in searches if search.succeeded]
    columns = _settings(space, [search.point for search in named])
    columns["at_edge"] = np.array([", ".join(space.at_edge(x.point)) for x in named], str)
    columns["luck"] = np.array([*map(luck.of, named)])
    where = np.array([search.succeeded for search in searches])
    return xr.Dataset({name: ("point", _spread(x, where)) for name, x in columns.items()})


def folded(data: xr.Dataset, over: Mapping[str, np.ndarray]) -> xr.Dataset:
    """With the dimensions of `over` in the place of `point`."""
    import xarray as xr

    places = np.arange(data.sizes["point"]).reshape([len(labels) for labels in over.values()])
    return data.isel(point=xr.DataArray(places, over, list(over)))


def together(parts: Mapping[str | None, xr.Dataset]) -> xr.Dataset:
    """Each optimizer's, over `optimizer`. What one of them lacks is NaN or ""."""
    import xarray as xr

    if None in parts:
        return parts[None]
    texts = {k for part in parts.values() for k, x in part.items() if x.dtype.kind == "U"}
    alike = [
        part.assign({k: part[k].astype(str) for k in texts & set(part)}) for part in parts.values()
    ]
    names = xr.DataArray(list(parts), dims="optimizer")
    options: dict[str, Any] = {"join": "outer", "fill_value": dict.fromkeys(texts, "")}
    return xr.concat(alike, names, data_vars="all", combine_attrs="override", **options)
