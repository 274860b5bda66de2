import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol
from optlab_jax.analysis import intervals

RNG = np.random.default_rng(0)


def test_the_interval_of_a_mean_is_students():
    a, b = RNG.standard_normal((2, 4))
    for confidence in (0.95, 0.99):
        right = (a - b).mean(), *scipy.stats.ttest_rel(a, b).confidence_interval(confidence)
        assert ol.stats.paired(a, b, confidence=confidence) == pytest.approx(right)
        assert ol.stats.centre(a - b, confidence=confidence) == pytest.approx(right)
    with pytest.raises(ValueError, match="`confidence`"):
        ol.stats.centre(a, confidence=95)


def power_law(rng, seeds):
    x = np.array([1.0, 10.0, 30.0])
    noise = rng.lognormal(0, 0.2, (3, seeds))
    return xr.DataArray(x[:, None] ** 0.7 * noise, {"x": x}, ("x", "seed"))


def root_mean_square(values, axis):
    return np.sqrt(np.mean(values**2, axis))


ESTIMATES = {  # the truth, and an estimate of it
    "paired": (0, lambda rng, n: ol.stats.paired(*rng.standard_normal((2, n)))),
    "ties": (0, lambda rng, n: ol.stats.paired(*rng.integers(2, size=(2, n)))),
    "median": (1, lambda rng, n: ol.stats.bootstrap(rng.lognormal(size=n), np.median)),
    "any": (101**0.5, lambda rng, n: ol.stats.bootstrap(rng.normal(10, 1, n), root_mean_square)),
    "slope": (0.7, lambda rng, n: ol.stats.slope(power_law(rng, n), "x")),
}


@pytest.mark.parametrize("seeds", [2, 3, 5, 12])
@pytest.mark.parametrize("name", ESTIMATES)
def test_intervals_cover_the_truth(name, seeds):
    (truth, estimate), rng = ESTIMATES[name], np.random.default_rng(seeds)
    _, low, high = np.transpose([estimate(rng, seeds) for _ in range(150)])
    misses = np.sum((truth < low) | (high < truth))
    assert misses <= scipy.stats.binom.ppf(0.995, 150, 0.05)
    assert np.median(high - low) < (5 if seeds == 12 else np.inf) or name in ("ties", "median")


@pytest.mark.parametrize("seeds", [2, 3, 5, 16])
def test_the_interval_of_a_share_covers_every_chance(seeds):
    counts, chance = np.arange(seeds + 1), np.linspace(0, 1, 201)[:, None]
    _, low, high = np.transpose([ol.stats.share(np.arange(seeds) < k) for k in counts])
    covers = (low <= chance) & (chance <= high)
    assert (scipy.stats.binom.pmf(counts, seeds, chance) * covers).sum(1).min() >= 0.95


def test_with_failed_runs_the_interval_is_the_sign_tests():
    assert ol.stats.centre([1, 2, 3, 4, np.inf]) == (3, -np.inf, np.inf)
    assert ol.stats.centre([1, 2, 3, 4, 5, 6, 7, 8, np.inf]) == (5, 2, 8)
    assert ol.stats.centre([2.0] * 6) == (2, 2, 2)


def test_failed_runs_rank_last():
    status = ["converged", "diverged", "max_steps"]
    result = xr.Dataset(
        {"steps": ("seed", [50, 2, 9]), "status": ("seed", status)}, attrs={"tol": 0.1}
    )
    assert ol.stats.ranked(result, "steps").values.tolist() == [50, np.inf, np.inf]
    assert ol.stats.quantile(ol.stats.ranked(result, "steps"), 0.5) == np.inf
    assert ol.stats.paired([np.inf, np.inf, 1, 1, 1], [np.inf, 0, 0, 0, 0]).value == 1


def test_slope_and_share():
    x = np.logspace(0, 3, 7)
    values = xr.DataArray(
        x[:, None] ** 0.7 * RNG.lognormal(0, 0.2, (7, 99)), {"x": x}, ("x", "seed")
    )
    slope = ol.stats.slope(values, "x")
    assert slope.low < 0.7 < slope.high < slope.low + 0.05
    assert ol.stats.share([False] * 16) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 16)))


@given(st.lists(st.sampled_from([1, 2, 2.5, 3, 7, np.inf]), min_size=1, max_size=30), st.booleans())
def test_resampled_medians_are_numpys(row, with_ties):
    rng, n = np.random.default_rng(0), len(row)
    values = np.stack([row, rng.permutation(row) if with_ties else rng.random(n)], dtype=float)
    drawn = rng.integers(n, size=(50, n))
    right = np.median(values[:, drawn], axis=-1).T
    np.testing.assert_array_equal(intervals.resampled_medians(values)(drawn), right)


def runs(*failures):
    """Steps of κ·(10 … 18) over nine seeds. Each failure is (row, seeds, status, step)."""
    kappa = np.array([1, 10, 100])
    steps, status = kappa[:, None] * np.arange(10, 19), np.full((3, 9), "converged")
    for row, seeds, how, step in failures:
        status[row, seeds], steps[row, seeds] = how, step
    variables = {"steps": (("kappa", "seed"), steps), "status": (("kappa", "seed"), status)}
    return ol.results.mark_failures(xr.Dataset(variables, {"kappa": kappa}, {"tol": 0.1}))


@pytest.mark.parametrize(
    "failures",
    [
        [(2, [7, 8], "max_steps", 1650)],
        [(2, [7], "max_steps", 1600), (2, [8], "max_steps", 1790)],  # where another run converged
        [(1, [8], "max_steps", 175), (2, [8], "max_steps", 1750)],
        [(0, [6, 7, 8], "diverged", 2), (2, [8], "pending", 0)],
    ],
)
def test_raw_steps_give_what_ranked_steps_give(failures):
    result = runs(*failures)
    raw, ranked = result.steps, ol.stats.ranked(result, "steps")
    assert ol.stats.slope(raw, "kappa").value == pytest.approx(1)
    xr.testing.assert_identical(ol.stats.quantile(raw, 0.5), ol.stats.quantile(ranked, 0.5))
    assert ol.stats.centre(raw[2]).value == ol.stats.centre(ranked[2]).value == 1400
    assert ol.stats.paired(raw[2], raw[0]).value == ol.stats.paired(ranked[2], ranked[0]).value


@pytest.mark.parametrize(
    ("failure", "statistic", "message"),
    [
        ((2, slice(3, 9), "max_steps", 1250), lambda x: ol.stats.slope(x, "kappa"), "max_steps"),
        ((2, slice(5), "diverged", 3), lambda x: ol.stats.slope(x, "kappa"), "diverged"),
        ((2, [0], "diverged", 12), lambda x: ol.stats.slope(x, "kappa"), "does not tell"),
        ((2, [0], "diverged", 12), lambda x: ol.stats.quantile(x, 0.5), "does not tell"),
        ((2, [8], "max_steps", 1750), lambda x: ol.stats.bootstrap(x[2]), "finite"),
        ((2, [0], "diverged", 3), lambda x: ol.stats.centre(np.log(x[2])), "computed from"),
        ((2, [0], "diverged", 3), lambda x: ol.stats.centre(x[2] / x[0]), "computed from"),
        ((2, [0], "diverged", 3), lambda x: ol.stats.share(x < 100), "computed from"),
    ],
)
def test_raw_steps_are_refused_where_failed_runs_matter(failure, statistic, message):
    with pytest.raises(ValueError, match=rf"{message}.*stats\.ranked"):
        statistic(runs(failure).steps)


@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.95, 0.999])
def test_the_intervals_of_a_median_and_a_mean_are_scipys(confidence):
    for n in (11, 12, 25, 64, 257):
        values = np.random.default_rng(n).normal(size=n)
        signs = scipy.stats.quantile_test(values).confidence_interval(confidence)
        assert intervals.of_median(values, confidence)[1:] == tuple(signs)
        student = scipy.stats.ttest_1samp(values, 0).confidence_interval(confidence)
        assert intervals.of_mean(values, confidence)[1:] == pytest.approx(tuple(student))
