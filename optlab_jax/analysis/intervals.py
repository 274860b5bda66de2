"""Intervals over seeds that cover the truth with as few as two. One that cannot be had is infinite.

scipy.stats takes most of a second to import, so the distributions come from scipy.special.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

type Resampled = Callable[[np.ndarray], np.ndarray]  # a statistic for each row of drawn seeds

_RESAMPLES = 200, 2000  # between these, as many as make `_DRAWS` draws
_DRAWS = 3 * 10**7
_TIE = 1e-6  # values this close, relative to their size, differ only by float32's rounding


class Estimate(NamedTuple):
    """A value with its interval, which is at 95% unless another `confidence` was asked for."""

    value: float
    low: float
    high: float


def _unbounded(value: float) -> Estimate:
    return Estimate(float(value), -np.inf, np.inf)


def _ties(values: np.ndarray) -> bool:
    """Whether no spread shows. On a coarse scale, such as an accuracy, a few seeds tie by luck."""
    return bool(np.ptp(values) <= _TIE * np.abs(values).max())


def _too_few(seeds: int, confidence: float) -> bool:
    """Whether all the seeds fall on one side of their median too often for signs to tell."""
    return 2 * 0.5**seeds > 1 - confidence


def _student(value: float, error: float, seeds: int, confidence: float) -> Estimate:
    half = float(-special.stdtrit(seeds - 1, (1 - confidence) / 2) * error)
    return Estimate(value, value - half, value + half)


def of_median(values: np.ndarray, confidence: float) -> Estimate:
    """The sign test's interval, which holds for any distribution, with infinities too."""
    with np.errstate(invalid="ignore"):  # between two opposite infinities
        value = float(np.median(values))
    if np.isnan(value) or _too_few(len(values), confidence):
        return _unbounded(value)
    below = special.bdtr(np.arange(len(values)), len(values), 0.5)  # so few lie below the median
    rank = np.count_nonzero(below[1:] <= (1 - confidence) / 2)
    low, high = np.sort(values)[[rank, -1 - rank]]
    return Estimate(value, float(low), float(high))


def of_mean(values: np.ndarray, confidence: float) -> Estimate:
    """Student's interval. Where the values tie, only their signs can tell."""
    value, n = float(values.mean()), len(values)
    if not _ties(values):
        return _student(value, values.std(ddof=1) / n**0.5, n, confidence)
    if _too_few(n, confidence):
        return _unbounded(value)
    return Estimate(value, min(value, float(values.min())), max(value, float(values.max())))


def of_share(count: int, runs: int, confidence: float) -> Estimate:
    """Clopper and Pearson's interval, which is never too short."""
    from scipy import stats

    low, high = stats.binomtest(count, runs).proportion_ci(confidence, method="exact")
    return Estimate(count / runs, float(low), float(high))


def by_resampling(statistic: Resampled, seeds: int, size: int, confidence: float) -> Estimate:
    """The bootstrap's percentiles, or Student's interval on its standard error where that is wider.

    Percentiles alone are far too short with few seeds. `size` is how many values the seeds hold.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # infinities and ties are expected
        value = float(statistic(np.arange(seeds)[None])[0])
        if seeds < 2 or np.isnan(value):
            return _unbounded(value)
        rng, count = np.random.default_rng(0), int(np.clip(_DRAWS // size, *_RESAMPLES))
        batches = itertools.batched(range(count), max(1, 10**6 // seeds), strict=False)
        resampled = np.concatenate(
            [statistic(rng.integers(seeds, size=(len(batch), seeds))) for batch in batches]
        )
    has_spread = np.isfinite([value, *resampled]).all() and not _ties(resampled)
    if not has_spread and _too_few(seeds, confidence):
        return _unbounded(value)
    widening = (seeds / (seeds - 1)) ** 0.5
    tail = special.ndtr(_student(0, widening, seeds, confidence).low)
    # A NaN counts against each end. SciPy's percentiles would interpolate between infinities.
    low, high = (
        float(
            np.quantile(
                np.nan_to_num(resampled, nan=end, posinf=np.inf, neginf=-np.inf),
                q,
                method="inverted_cdf",
            )
        )
        for q, end in ((tail, -np.inf), (1 - tail, np.inf))
    )
    if has_spread:
        student = _student(value, widening * resampled.std(ddof=1), seeds, confidence)
        low, high = min(low, student.low), max(high, student.high)
    return Estimate(value, low, high)


def resampled_medians(values: np.ndarray) -> Resampled:
    """`np.median(values[:, drawn], axis=-1).T` for rows of `drawn` seeds, with a single sort.

    A resample is how often it drew each seed. Its median is a few ranks from the sample's own, so
    one product of matrices counts the draws below that, and a short walk finds the rest.
    """
    rows, n = values.shape
    order = np.argsort(values, axis=-1)
    in_order = np.take_along_axis(values, order, axis=-1)
    in_order[np.isnan(in_order[:, -1])] = np.nan
    is_low = (np.argsort(order, axis=-1) < n // 2).T.astype(float)

    def medians(drawn: np.ndarray) -> np.ndarray:
        firsts = n * np.arange(len(drawn))
        counts = np.bincount((drawn + firsts[:, None]).ravel(), minlength=drawn.size)
        below = (counts.reshape(drawn.shape) @ is_low).astype(int).ravel()  # draws below `rank`
        first, rank = np.repeat(firsts, rows), np.tile(n * np.arange(rows) + n // 2, len(drawn))
        middles = []
        for place in ((n - 1) // 2, n // 2):
            moving = np.flatnonzero(below > place)
            while moving.size:
                rank[moving] -= 1
                below[moving] -= counts[first[moving] + order.take(rank[moving])]
                moving = moving[below[moving] > place]
            moving = np.arange(len(rank))
            while moving.size:
                through = below[moving] + counts[first[moving] + order.take(rank[moving])]
                moving, through = moving[through <= place], through[through <= place]
                rank[moving] += 1
                below[moving] = through
            middles.append(in_order.take(rank))
        return np.mean(middles, axis=0).reshape(len(drawn), rows)

    return medians
