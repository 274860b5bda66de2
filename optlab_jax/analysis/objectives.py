"""Which metric steers a search, which is reported, and which way is better."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from optlab_jax import checks
from optlab_jax.engine.table import Column

_PREFERRED = ("validation_accuracy", "validation_loss", "train_loss", "final_loss")
# By the last word of a name, unless another word negates it.
_LOWER = {"loss", "steps", "error", "mse", "rmse", "mae", "nll", "perplexity", "distance"}
_HIGHER = {"accuracy", "auc", "f1"}
_NEGATING = {"neg", "negative", "minus", "inverse"}


class Objective(NamedTuple):
    metric: str
    reported: str  # its counterpart on the test data, if there is one
    higher_is_better: bool

    @property
    def timed(self) -> bool:
        """Whether a run's score is its length."""
        return self.metric == "steps"


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower()) or [""]


def _is_test(name: str) -> bool:
    return "test" in _words(name)


def _direction(metric: str) -> bool:
    words = _words(metric)
    if words[-1] not in _LOWER | _HIGHER or _NEGATING & set(words):
        raise ValueError(
            f"The name {metric!r} does not say which way is better."
            " Set `higher_is_better` to True or False."
        )
    return words[-1] in _HIGHER


def objective(
    measured: Mapping[str, Column], has_goal: bool, metric: str | None, higher: bool | None
) -> Objective:
    """From what the problem measures, whether runs stop at a tolerance, and what the user said."""
    known = [*measured, *["steps"] * has_goal]
    if metric is None:
        metric = "steps" if has_goal else next(name for name in _PREFERRED if name in known)
    if metric == "steps" and not has_goal:
        raise ValueError("Every run takes all of its `steps` unless it can stop. Set a tolerance.")
    allowed = [name for name in known if not _is_test(name)]
    if metric not in allowed:
        why = "Test data must not steer." if metric in known else f"Unknown `metric` {metric!r}."
        raise ValueError(f"{why} {checks.choices(metric, allowed)}")
    if metric in measured and measured[metric].shape:
        raise ValueError(f"The metric {metric!r} is an array. Give `metric` one that is a number.")
    split, _, what = metric.partition("_")
    has_test = split in ("validation", "train") and f"test_{what}" in known
    higher = _direction(metric) if higher is None else bool(checks.flag("higher_is_better", higher))
    if metric == "steps" and higher:
        raise ValueError("Fewer `steps` are better. Leave out `higher_is_better`.")
    return Objective(metric, f"test_{what}" if has_test else metric, bool(higher))
