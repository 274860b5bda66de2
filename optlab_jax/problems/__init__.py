"""Ready-made problems, and the data that the experiments use."""

from optlab_jax.problems.datasets import Splits, digits, wine
from optlab_jax.problems.noisy import noisy_quadratic
from optlab_jax.problems.penalised import logistic
from optlab_jax.problems.synthetic import lessard, quadratic, sinusoid, spectrum, wilson

__all__ = [
    "Splits",
    "digits",
    "lessard",
    "logistic",
    "noisy_quadratic",
    "quadratic",
    "sinusoid",
    "spectrum",
    "wilson",
    "wine",
]
