"""Statistics over seeds. None drops a run that failed: it ranks last.

`ranked` marks the failed runs in any variable. A result's `steps` may also be given as it is.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from optlab_jax import checks, results
from optlab_jax.analysis import intervals
from optlab_jax.analysis.intervals import Estimate as Estimate
from optlab_jax.results import failed as failed

_USUAL = 0.95
_CONFIDENCE = checks.Range(1e-9, 1 - 1e-12, "above 0 and below 1, such as 0.95")
_USE_RANKED = 'Start from stats.ranked(result, "steps"), in which a failed run is infinitely slow.'
_UNTOLD = "`steps` alone does not tell them from the others"
_CAUSES = {
    "max_steps": "were unfinished at max_steps (raise `steps`, or loosen `tol`)",
    "diverged": "diverged (lower the learning rate)",
    "pending": "are pending (finish the sweep)",
}


def _unmarked(values: xr.DataArray) -> xr.DataArray:
    values = values.copy(deep=False)
    values.attrs.pop(results.STOPPED_AT, None)
    return values


def ranked(result: xr.Dataset, name: str, *, higher_is_better: bool = False) -> xr.DataArray:
    """The variable `name`, with the worst possible value, an infinity, for each failed run."""
    values = _unmarked(result[name]).astype(float)
    return values.where(~failed(result) & values.notnull(), -np.inf if higher_is_better else np.inf)


def _stops(values: ArrayLike) -> dict[str, Any] | None:
    """What `results.mark_failures` noted, if `values` come from `steps` and some run failed."""
    noted = getattr(values, "attrs", {}).get(results.STOPPED_AT)
    return noted and json.loads(noted)


def _refusal(why: str, *values: ArrayLike) -> ValueError:
    seen = {
        _CAUSES.get(status, "failed")
        for each in values
        if (stops := _stops(each))
        for status, at in stops["failed"].items()
        if np.isin(each, at).any()
    }
    cause = " or ".join(sorted(seen)) or "failed"
    return ValueError(f"Some runs {cause}, and {why}. {_USE_RANKED}")


def _bounds(values: ArrayLike) -> list[np.ndarray]:
    """`values` as floats, and inf for the `steps` of a failed run.

    Where a failed and a sound run stopped at the same step, there are two arrays: in the first such
    runs are all sound, and in the second they have all failed.
    """
    numbers = np.asarray(values, float)
    if not numbers.size:
        raise ValueError("A statistic needs at least one run.")
    if not (stops := _stops(values)):
        return [numbers]
    lost = np.isin(numbers, list(itertools.chain(*stops["failed"].values())))
    sound = np.isin(numbers, stops["others"])
    if not (lost | sound | ~np.isfinite(numbers)).all():
        raise _refusal("these values were computed from their `steps`", values)
    masks = [lost & ~sound, lost] if (lost & sound).any() else [lost]
    return [np.where(mask, np.inf, numbers) for mask in masks]


def _estimate(estimator: Callable[..., Estimate], *given: ArrayLike) -> Estimate:
    """`estimator` on the `given` values, unless failed runs among raw `steps` leave it open."""
    found = np.array([estimator(*arrays) for arrays in itertools.product(*map(_bounds, given))])
    value = found[0, 0]
    if len(found) > 1 and (found[:, 0] != value).any():
        raise _refusal(_UNTOLD, *given)
    if not np.isfinite(value) and any(map(_stops, given)):
        raise _refusal("they are too many for this statistic to be finite", *given)
    return Estimate(float(value), float(found[:, 1].min()), float(found[:, 2].max()))


def quantile(values: xr.DataArray, q: float) -> xr.DataArray:
    """A quantile over `seed` that is one of the values, so that infinities stay in order."""
    cases = [values]
    if _stops(values):
        cases = [_unmarked(values).copy(data=numbers) for numbers in _bounds(values)]
    found = [case.reduce(np.quantile, "seed", q=q, method="inverted_cdf") for case in cases]
    if not found[0].equals(found[-1]):
        raise _refusal(_UNTOLD, values)
    return found[0]


def _centre(values: np.ndarray, confidence: float) -> Estimate:
    if values.ndim != 1:
        raise ValueError(f"Give one value a seed, not shape {values.shape}. Select one setting.")
    confidence = checks.number("confidence", confidence, _CONFIDENCE)
    interval = intervals.of_mean if np.isfinite(values).all() else intervals.of_median
    return interval(values, confidence)


def bootstrap(values: ArrayLike, statistic: Callable[..., Any] = np.mean) -> Estimate:
    """`statistic(values, axis=-1)`, with an interval from resampling that last axis, the seeds.

    The interval is widened for few seeds, as Student's t widens a normal one. A mean and a median
    need no resampling, and get the intervals of `centre`.
    """
    if statistic is not np.median and len(_bounds(values)) > 1:  # it may not lie between the cases
        raise _refusal(_UNTOLD, values)

    def estimate(values: np.ndarray) -> Estimate:
        if values.ndim == 1 and statistic is np.median:
            return intervals.of_median(values, _USUAL)
        if values.ndim == 1 and statistic is np.mean and np.isfinite(values).all():
            return intervals.of_mean(values, _USUAL)

        def resampled(drawn: np.ndarray) -> np.ndarray:
            batches = itertools.batched(drawn, max(1, 10**6 // values.size), strict=False)
            samples = (np.moveaxis(values[..., np.array(seeds)], -2, 0) for seeds in batches)
            found = np.concatenate([statistic(sample, axis=-1) for sample in samples])
            if found.size != len(drawn):
                raise ValueError(
                    f"`statistic` must make one number of values of shape {values.shape}."
                    " Select one setting."
                )
            return found.ravel()

        return intervals.by_resampling(resampled, values.shape[-1], values.size, _USUAL)

    return _estimate(estimate, values)


def centre(values: ArrayLike, *, confidence: float = _USUAL) -> Estimate:
    """The mean over seeds, with Student's interval.

    If a failed run has made the mean infinite, it is the median, with the sign test's interval.
    Like the interval of values that are all equal, that is infinite with under 6 seeds at 95%.
    """
    return _estimate(lambda values: _centre(values, confidence), values)


def paired(first: ArrayLike, second: ArrayLike, *, confidence: float = _USUAL) -> Estimate:
    """The `centre` of first − second, seed by seed. Two failed runs are a tie.

    If half of the seeds failed on both sides, nothing is known, and the value is NaN.

    >>> [round(x, 2) for x in ol.stats.paired([1.0, 5.0, 9.0], [0.6, 4.5, 8.4])]
    [0.5, 0.25, 0.75]
    """
    if isinstance(first, xr.DataArray) and isinstance(second, xr.DataArray):
        first, second = xr.align(first, second, join="exact")

    def estimate(a: np.ndarray, b: np.ndarray) -> Estimate:
        if a.shape != b.shape or a.ndim != 1:
            raise ValueError(
                f"Give one value a seed on both sides, not shapes {a.shape} and {b.shape}."
            )
        found = _centre(np.subtract(a, b, out=np.zeros_like(a), where=a != b), confidence)
        is_known = np.mean(np.isinf(a) & np.isinf(b)) < 0.5
        return found if is_known else Estimate(np.nan, -np.inf, np.inf)

    return _estimate(estimate, first, second)


def share(flags: ArrayLike) -> Estimate:
    """The share of runs that are true, with Clopper and Pearson's interval."""
    if _stops(flags):
        raise _refusal("these flags were computed from their `steps`", flags)
    flags = np.asarray(flags, bool)
    if not flags.size:
        raise ValueError("A share needs at least one run.")
    return intervals.of_share(int(flags.sum()), flags.size, _USUAL)


def slope(values: xr.DataArray, dim: str) -> Estimate:
    """The log-log slope of the median over seeds against the coordinate `dim`.

    Given a result's `steps`, it refuses if failed runs decide any of the medians.
    """
    if set(values.dims) != {dim, "seed"}:
        raise ValueError(
            f"A slope needs values over `{dim}` and `seed`, but these are over {values.dims}."
            " Select one value of each other dimension with `.sel`."
        )
    at = values[dim].values.astype(float)
    if len(set(at)) < 2 or not (at > 0).all():
        raise ValueError(f"A slope needs at least two values of `{dim}`, all above 0.")
    x, values = np.log(at) - np.log(at).mean(), values.transpose(dim, "seed")
    if len(cases := _bounds(values)) > 1 and not np.array_equal(*np.median(cases, axis=-1)):
        raise _refusal(_UNTOLD, values)

    def estimate(values: np.ndarray) -> Estimate:
        medians = intervals.resampled_medians(values)

        def fit(drawn: np.ndarray) -> np.ndarray:
            y = medians(drawn)
            return np.log(y / y[:, :1]) @ x / (x @ x)

        return intervals.by_resampling(fit, values.shape[-1], values.size, _USUAL)

    return _estimate(estimate, values)
