"""When a run stops before its last step, and when it is recorded."""

import dataclasses

import numpy as np

from optlab_jax import checks


@dataclasses.dataclass(frozen=True)
class Rules:
    """`sweep` describes each."""

    tol: float | None = None
    atol: float | None = None
    hold: int = 1
    test_every: int = 1
    record_every: int | None = None
    curve_rows: int | None = None

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name in ("hold", "test_every") or value is not None:
                check = _tolerance if name in ("tol", "atol") else checks.count
                object.__setattr__(self, name, check(name, value))
        if not self.can_converge and (self.hold, self.test_every) != (1, 1):
            raise ValueError(
                "`hold` and `test_every` say how a tolerance is tested. Set `tol` too."
            )
        if self.record_every is None and self.curve_rows is not None:
            raise ValueError("`curve_rows` says how curves are recorded. Set `record_every` too.")

    @property
    def can_converge(self) -> bool:
        return self.tol is not None or self.atol is not None

    @property
    def unrecorded(self) -> Rules:
        return dataclasses.replace(self, record_every=None, curve_rows=None)

    def records(self, steps: int) -> int:
        return 0 if self.record_every is None else steps // self.record_every + 1

    def recorded_steps(self, steps: int) -> np.ndarray:
        return np.arange(self.records(steps)) * (self.record_every or 0)


def _tolerance(name: str, value: object) -> float:
    number = checks.number(name, value, checks.NON_NEGATIVE)
    if not isinstance(number, float):
        raise TypeError(f"`{name}` must be one number. Run one sweep for each.")
    return number
