"""What a measurement finds, and the Dataset that holds all of them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Self

import xarray as xr

from optlab_jax import results

MEASURED, NOT_APPLICABLE, NOT_CONVERGED = "measured", "does not apply", "did not converge"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One row of the table."""

    name: str  # of its variable
    value: float | bool
    answer: str
    sentence: str
    details: Mapping[str, float | xr.DataArray] = dataclasses.field(default_factory=dict)
    outcome: str = MEASURED

    @classmethod
    def yes_or_no(cls, name: str, value: bool, sentence: str, **details: xr.DataArray) -> Self:
        return cls(name, value, "yes" if value else "no", sentence, details)

    @classmethod
    def missing(
        cls, name: str, kind: type, outcome: str, sentence: str, **details: xr.DataArray
    ) -> Self:
        """NaN is true to Python, so a question that has no answer holds False."""
        return cls(name, False if kind is bool else math.nan, outcome, sentence, details, outcome)


def dataset(findings: Sequence[Finding], **attrs: str | int) -> xr.Dataset:
    words = {
        part: ("measurement", [getattr(finding, part) for finding in findings])
        for part in ("outcome", "answer", "sentence")
    }
    return xr.Dataset(
        {finding.name: finding.value for finding in findings}
        | words
        | {name: value for finding in findings for name, value in finding.details.items()},
        coords={"measurement": [finding.name for finding in findings]},
        attrs={"kind": "check", **attrs, **results.stamp()},
    )
