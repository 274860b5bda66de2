"""Statistics over seeds. None drops a run that failed: it ranks last."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes most of a second to import

_RESAMPLES = 200, 2000  # between these, as many as make `_DRAWS` draws
_DRAWS = 10**8


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def failed(result: xr.Dataset) -> xr.DataArray:
    """Which runs diverged, or did not reach a tolerance that was set; or `compare`'s verdict."""
    if "failed" in result:
        return result["failed"]
    has_goal = "tol" in result.attrs or "atol" in result.attrs
    return result["status"] != ("converged" if has_goal else "max_steps")


def ranked(result: xr.Dataset, name: str, *, higher_is_better: bool = False) -> xr.DataArray:
    """The variable `name`, with the worst possible value, an infinity, for each failed run."""
    values = result[name].astype(float)
    return values.where(~failed(result) & values.notnull(), -np.inf if higher_is_better else np.inf)


def quantile(values: xr.DataArray, q: float) -> xr.DataArray:
    """A quantile over `seed` that is one of the values, so that infinities stay in order."""
    return values.reduce(np.quantile, "seed", q=q, method="inverted_cdf")


def bootstrap(values: ArrayLike, statistic: Callable[..., Any] = np.mean) -> Estimate:
    """`statistic(values, axis=-1)`, with an interval from resampling that last axis, the seeds.

    The percentiles are widened for few seeds, as Student's t widens a normal interval.
    """
    values = np.asarray(values, float)
    n = values.shape[-1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # infinities and ties are expected
        value = float(statistic(values, axis=-1))
        if n < 2:
            return Estimate(value, -np.inf, np.inf)
        rng, batch = np.random.default_rng(0), max(1, 10**6 // values.size)
        count = int(np.clip(_DRAWS // values.size, *_RESAMPLES))
        draws = (rng.integers(n, size=(min(batch, count - i), n)) for i in range(0, count, batch))
        resampled = np.concatenate(
            [statistic(np.moveaxis(values[..., seeds], -2, 0), axis=-1) for seeds in draws]
        )
    tail = special.ndtr(np.sqrt(n / (n - 1)) * special.stdtrit(n - 1, 0.025))
    low, high = (
        float(
            np.quantile(np.where(np.isnan(resampled), worst, resampled), q, method="inverted_cdf")
        )
        for q, worst in ((tail, -np.inf), (1 - tail, np.inf))
    )
    return Estimate(value, low, high)


def centre(values: ArrayLike) -> Estimate:
    """The mean over seeds; or, if a failed run has made it infinite, the median."""
    if np.isfinite(np.asarray(values, float)).all():
        return bootstrap(values)
    return bootstrap(values, np.median)


def paired(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The `centre` of first − second, seed by seed. Two failed runs are a tie.

    If half of the seeds failed on both sides, nothing is known, and the value is NaN.

    >>> ol.stats.paired([1.0, 5.0, 9.0], [0.5, 4.5, 8.5])
    Estimate(value=0.5, low=0.5, high=0.5)
    """
    if isinstance(first, xr.DataArray) and isinstance(second, xr.DataArray):
        first, second = xr.align(first, second, join="exact")
    a, b = np.asarray(first, float), np.asarray(second, float)
    if a.shape != b.shape or a.ndim != 1:
        raise ValueError(
            f"Give one value a seed on both sides, not shapes {a.shape} and {b.shape}."
        )
    if np.mean(np.isinf(a) & np.isinf(b)) >= 0.5:
        return Estimate(np.nan, -np.inf, np.inf)
    return centre(np.subtract(a, b, out=np.zeros_like(a), where=a != b))


def share(flags: ArrayLike) -> Estimate:
    """The share of runs that are true, with Wilson's interval."""
    flags = np.asarray(flags, bool)
    if not flags.size:
        raise ValueError("A share needs at least one run.")
    value, weight = float(flags.mean()), float(special.ndtri(0.975)) ** 2 / flags.size
    middle, half = value + weight / 2, (weight * (value * (1 - value) + weight / 4)) ** 0.5
    low, high = (middle - half) / (1 + weight), (middle + half) / (1 + weight)
    return Estimate(value, low if flags.any() else 0.0, 1.0 if flags.all() else high)


def slope(values: xr.DataArray, dim: str) -> Estimate:
    """The log-log slope of the median over seeds against the coordinate `dim`."""
    x = np.log(values[dim].values.astype(float))
    if len(x) < 2:
        raise ValueError(f"A slope needs at least two values of `{dim}`.")
    weights = (x - x.mean()) / np.sum((x - x.mean()) ** 2)

    def fit(resampled: np.ndarray, axis: int) -> np.ndarray:
        medians = np.median(resampled, axis=axis)
        return np.log(medians / medians[..., :1]) @ weights

    return bootstrap(values.transpose(dim, "seed"), fit)
