"""`check`: every measurement, of one optimizer."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import xarray as xr

from optlab_jax.checking import conditioning, findings, gradients, invariance, precision, stability
from optlab_jax.checking.showing import text
from optlab_jax.checking.subject import Subject
from optlab_jax.engine.axes import label
from optlab_jax.progress import progress_bar


def _state(subject: Subject) -> list[findings.Finding]:
    size = subject.state_size
    if size < 1e-4:  # counters and keys
        sentence = "It keeps nothing for each weight."
    else:
        sentence = (
            f"It keeps {round(4 * size, 3):.3g} bytes for each weight of a large float32 matrix."
        )
    return [findings.Finding("state_size", size, f"{round(size, 3):.2g}", sentence)]


_MEASUREMENTS = (
    conditioning.measure,
    invariance.measure,
    gradients.measure,
    stability.measure,
    precision.measure,
    _state,
)


def check(
    factory: Any,
    space: Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
    show: bool = True,
) -> xr.Dataset:
    """Measure what kind of optimizer this is, from its update function alone.

    Args:
        factory: any function from settings to an Optax optimizer, or an optimizer.
        space: what may be tuned, as in `tune`. By default that is `learning_rate`, from 1e-6 to
            100, if the factory has it.
        progress: whether to show a progress bar.
        show: whether to print the table.

    Returns:
        A Dataset with the numbers `kappa_slope`, `peak_step`, `stable_rate` and `state_size`, and
        the truth values `scale_invariant`, `rotation_invariant`, `matrix_rotation_invariant`,
        `survives_reddi` and `moves_bfloat16`. Where a measurement does not apply or did not
        converge, it is NaN or False, and `outcome` and `sentence`, over `measurement`, say why.
    """
    with jax.enable_x64(True):
        subject = Subject(factory, space)
        found: list[findings.Finding] = []
        title = progress and f"checking {subject.name}"
        with progress_bar(title, len(_MEASUREMENTS), "probe") as advance:
            for done, measure in enumerate(_MEASUREMENTS):
                advance(done / len(_MEASUREMENTS))
                found += measure(subject)
    result = findings.dataset(
        found,
        optimizer=subject.name,
        space=json.dumps(subject.space.described()),
        stand_in=int(subject.swept_rate is None),
        rate=subject.rate or "",
        setting=json.dumps(subject.setting, default=label),
    )
    if show:
        print(text(result))
    return result
