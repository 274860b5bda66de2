"""What theory predicts, exactly, for `problems.noisy_quadratic` (Zhang et al., 2019).

The curvatures are 1, 1/2, … 1/`dim`, each weight starts with variance 1, and the gradient's noise
has the covariance H/B. The updates are linear, so the second moments follow a recurrence.
"""

import bisect
import functools
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from optlab_jax import checks

_LONGEST = 2**30


class Fastest(NamedTuple):
    """The fewest steps to a target, and the setting of `sgd` that takes them."""

    steps: int
    learning_rate: float
    momentum: float


def _loss(steps: int, batch_size: float, eta: float, beta: float, dim: int, power: float) -> float:
    h = 1 / np.arange(1.0, dim + 1)
    rate = eta / h**power
    step = np.zeros((dim, 2, 2))  # of (wₜ, wₜ₋₁) in each coordinate
    step[:, 0, 0], step[:, 0, 1], step[:, 1, 0] = 1 + beta - rate * h, -beta, 1
    with np.errstate(all="ignore"):
        a, b = np.linalg.matrix_power(step, steps)[:, 0].T
        # The start fades, and so does the gap to the variance at which the noise levels off.
        correlation = 1 - rate * h / (1 + beta)
        level = rate / (batch_size * (1 - beta) * (1 + correlation))
        variance = (a + b) ** 2 + level * (1 - a * a - b * b - 2 * correlation * a * b)
        loss = float(h @ variance / 2)
    return loss if loss >= 0 else np.inf


def expected_loss(
    steps: int,
    batch_size: float,
    learning_rate: float,
    momentum: float = 0.0,
    *,
    dim: int = 100,
    power: float = 0.0,
) -> float:
    """The mean loss after so many steps of `sgd`, its gradient divided by H to the `power`.

    >>> round(ol.noisy_quadratic.expected_loss(1, 4, 1.0, dim=1), 3)  # all that is left is noise
    0.125
    """
    return _loss(
        checks.count("steps", steps, least=0),
        checks.number("batch_size", batch_size, checks.POSITIVE),
        checks.number("learning_rate", learning_rate, checks.NON_NEGATIVE),
        checks.number("momentum", momentum, checks.DECAY),
        checks.count("dim", dim, most=10**6),
        checks.number("power", power, checks.FRACTION),
    )


@functools.cache
def fastest(
    batch_size: float, target: float, *, with_momentum: bool, dim: int = 100, power: float = 0.0
) -> Fastest:
    """The fewest steps in which any constant setting takes the `expected_loss` to `target`.

    Where noise rules the gradient, Adam's scaling is that of `power=0.5`.

    >>> [ol.noisy_quadratic.fastest(65536, 0.01, with_momentum=m).steps for m in (False, True)]
    [69, 15]
    """
    target = checks.number("target", target, checks.POSITIVE)
    expected_loss(0, batch_size, 0.0, dim=dim, power=power)

    def setting(x: np.ndarray) -> tuple[float, float]:
        """From logits of the rate's share of the stable range, and of β."""
        shares = scipy.special.expit(x)
        beta = float(shares[1]) if with_momentum else 0.0
        return 2 * (1 + beta) * float(shares[0]), beta

    @functools.cache
    def best(steps: int) -> tuple[float, float, float]:
        def score(x: np.ndarray) -> float:
            return np.log1p(min(_loss(steps, batch_size, *setting(x), dim, power) / target, 1e300))

        ranges = [(-2 * np.log(steps) - 2, 5), (-3, np.log(steps))][: 1 + with_momentum]
        x = np.atleast_1d(scipy.optimize.brute(score, ranges, Ns=10))
        return _loss(steps, batch_size, *setting(x), dim, power), *setting(x)

    def reaches(steps: int) -> bool:
        return best(steps)[0] <= target

    enough = next((2**k for k in range(_LONGEST.bit_length()) if reaches(2**k)), None)
    if enough is None:
        raise ValueError(f"No setting reaches {target:g} in {_LONGEST:,} steps. Raise `target`.")
    steps = bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=reaches)
    return Fastest(steps, *best(steps)[1:])
