"""Small real data sets. Both come with scikit-learn, from the UCI Machine Learning Repository."""

from typing import NamedTuple

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


class Splits(NamedTuple):
    """Three `(inputs, labels)` pairs, in the order that `from_flax` takes them."""

    train: Split
    validation: Split
    test: Split


def _split(inputs: np.ndarray, labels: np.ndarray, train: int, validation: int) -> Splits:
    if min(train, validation) < 1 or train + validation >= len(labels):
        raise ValueError(
            f"`train` and `validation` must be positive and leave some of the {len(labels)}"
            f" examples for testing, but are {train} and {validation}."
        )
    order = np.random.default_rng(0).permutation(len(labels))
    parts = np.split(order, [train, train + validation])
    return Splits(*((inputs[rows].astype(np.float32), labels[rows]) for rows in parts))


def digits(
    train: int = 1200, validation: int = 200, *, noise_features: int = 0, label_noise: float = 0.0
) -> Splits:
    """1,797 handwritten digits of 8 × 8 pixels from 0 to 1 (Alpaydin and Kaynak).

    Args:
        train, validation: the sizes of those splits; the rest is the test split.
        noise_features: how many N(0, 0.1²) features to append to the 64 pixels.
        label_noise: the share of training labels that are drawn again at random.
    """
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(1)
    noise = 0.1 * rng.standard_normal((len(labels), noise_features))
    splits = _split(np.hstack([pixels / 16, noise]), labels, train, validation)
    inputs, labels = splits.train
    labels = np.where(rng.random(train) < label_noise, rng.integers(0, 10, train), labels)
    return splits._replace(train=(inputs, labels))


def wine(train: int = 90, validation: int = 38, *, standardised: bool = False) -> Splits:
    """178 wines of three kinds (Aeberhard and Forina). Its 13 features range from 0.1 to 1,700.

    Args:
        train, validation: the sizes of those splits; the rest is the test split.
        standardised: whether to give each feature mean 0 and deviation 1 on the training split.
    """
    from sklearn.datasets import load_wine

    inputs, labels = load_wine(return_X_y=True)
    splits = _split(inputs, labels, train, validation)
    if not standardised:
        return splits
    mean, deviation = splits.train[0].mean(0), splits.train[0].std(0)
    return Splits(*(((x - mean) / deviation, y) for x, y in splits))
