import jax
import numpy as np
import pytest

import optlab_jax as ol

KEY = jax.random.key(0)


@pytest.mark.parametrize("rotated", [False, True])
def test_quadratic_has_its_spectrum(rotated, x64):
    hessian = jax.hessian(ol.problems.quadratic(1e3, 4, rotated).loss)(np.zeros(4), KEY)
    np.testing.assert_allclose(np.linalg.eigvalsh(hessian), [1, 10, 100, 1000])
    assert np.allclose(hessian, np.diag(np.diag(hessian))) != rotated


def test_quadratic_noise_has_its_deviation():
    gradient = jax.grad(ol.problems.quadratic(5.0, 10_000, noise=0.3).loss)(np.zeros(10_000), KEY)
    assert gradient.std() == pytest.approx(0.3, rel=0.03)


def test_lessard_has_its_slopes():
    slope = jax.grad(ol.problems.lessard().loss)
    assert [slope(x, KEY) for x in (-1.0, 1.5, 3.0)] == [-25, 25.5, 51]


def test_data_sets_are_split_without_overlap():
    splits = ol.problems.digits(200, 400, noise_features=8)
    assert [x.shape for x, _ in splits] == [(200, 72), (400, 72), (1197, 72)]
    assert len(np.unique(np.concatenate([x for x, _ in splits]), axis=0)) == 1797
    changed = ol.problems.digits(200, 400, label_noise=0.5).train[1] != splits.train[1]
    assert 0.3 < changed.mean() < 0.6
    np.testing.assert_allclose(ol.problems.wine(standardised=True).train[0].std(0), 1, rtol=1e-5)
