"""How much better a luckier search might have scored. A verdict must survive that."""

import numpy as np

from optlab_jax.analysis.search import Search


def of(search: Search) -> float:
    """In the metric's own units, from the whole trials around the best one."""
    if search.best is None or not search.succeeded:
        return 0.0
    scores = np.where(search.whole.told.failed, np.inf, search.whole.told.scores)
    best = float(scores[search.best].mean())
    if not np.isfinite(best):
        return 0.0
    # Losses and steps differ by factors, and can fall by no more than they are.
    by_factors = bool((scores > 0).all())
    scores = np.log(scores) if by_factors else scores
    gain = (_of_grid if search.is_exhaustive else _of_ranges)(search, scores)
    return -best * float(np.expm1(-gain)) if by_factors else gain


def _of_ranges(search: Search, scores: np.ndarray) -> float:
    """The spread of the best third of the trials: what the search has not resolved, and noise."""
    means = scores.mean(axis=1)
    sound = np.sort(means[np.isfinite(means)])
    return float(sound[len(sound) // 3] - sound[0])


def _of_grid(search: Search, scores: np.ndarray) -> float:
    """What may lie between the grid's values, and what the seeds may have hidden."""
    from scipy import stats

    space, best = search.space, search.best
    with np.errstate(invalid="ignore"):
        behind = scores - scores[best]
    gaps, between = behind.mean(axis=1), 0.0
    moves = np.rint((search.whole.points - search.point) * space.counts)
    for side in np.flatnonzero(space.ordered):
        beside = (abs(moves).sum(axis=1) == 1) & (moves[:, side] != 0) & np.isfinite(gaps)
        # Between two worse neighbours, the bottom of a V; beside an end or a cliff, a step more.
        near = gaps[beside].clip(0)
        between += np.ptp(near) / 2 if len(near) == 2 else near.sum()
    if (seeds := scores.shape[1]) < 2:
        return float(between)
    behind = behind[np.isfinite(gaps)]
    doubt = stats.t.isf(0.05, seeds - 1) * behind.std(axis=1, ddof=1) / seeds**0.5
    return float(between + np.max(doubt - behind.mean(axis=1)))
