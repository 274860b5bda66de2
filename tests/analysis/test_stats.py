import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import optlab_jax as ol

RNG = np.random.default_rng(0)


def test_the_interval_of_a_mean_is_close_to_students():
    values = RNG.standard_normal(40)
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert ol.stats.centre(values) == pytest.approx((values.mean(), low, high), abs=0.04)


def test_intervals_cover_the_truth_with_few_seeds():
    covered = [(x := ol.stats.centre(RNG.standard_normal(8))).low < 0 < x.high for _ in range(300)]
    assert 0.9 < np.mean(covered) < 0.99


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
    assert ol.stats.share([False] * 16) == pytest.approx((0, 0, 0.1936), abs=1e-4)


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_the_interval_of_a_share_is_wilsons(flags):
    right = scipy.stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
    found = ol.stats.share(flags)
    assert found == pytest.approx((np.mean(flags), *right), abs=1e-12)
    assert 0 <= found.low <= found.value <= found.high <= 1
