"""Do steps that are too small for bfloat16 still add up?"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr

from optlab_jax.checking.findings import NOT_APPLICABLE, NOT_CONVERGED, Finding
from optlab_jax.checking.subject import Subject, cause
from optlab_jax.engine.api import sweep
from optlab_jax.problems.base import Problem

NAME = "moves_bfloat16"
SIDE, STEPS = 16, 256
SMALL = 1 / 8  # of the spacing between bfloat16 numbers; rounding to nearest drops all below 1/2
_SPACING = float(jnp.finfo(jnp.bfloat16).eps)


def _problem(probe_dtype: str, probe_size: jax.Array | float = 1.0) -> Problem:
    """A gradient of about ±1 on weights that stay between `probe_size` and twice that."""
    rng, shape = np.random.default_rng(0), (SIDE, SIDE)
    direction = scipy.linalg.hadamard(SIDE, np.float32)
    start = rng.choice([-1, 1], shape) * (1.5 + _SPACING * rng.integers(-24, 25, shape))
    start, far = start.astype(np.float32), 64

    def descended(w: jax.Array) -> jax.Array:
        return direction * (start - w.astype(jnp.float32) / probe_size)

    return Problem(
        lambda key: jnp.asarray(probe_size * start, probe_dtype),
        lambda w, key: 0.5 * probe_size / far * jnp.sum((far - descended(w)) ** 2),
        metrics={"spacings": lambda w: descended(w).ravel() / _SPACING},
    )


def measure(subject: Subject) -> list[Finding]:
    # Where the rate is not ours to lower, larger weights make the same step small.
    if name := subject.swept_rate:
        optimizer, values = subject.factory(name), 2.0 ** np.arange(0, -25, -1)
    else:
        name, optimizer, values = "probe_size", subject.at(1e-3), 2.0 ** np.arange(-12, 13)

    def paths(dtype: str) -> np.ndarray:
        axes = {name: values, "probe_dtype": dtype}
        runs = sweep(
            _problem, optimizer, axes, seeds=1, steps=STEPS, record_every=1, progress=False
        )
        return runs["spacings_history"].values[:, 0]

    with jax.enable_x64(False), np.errstate(invalid="ignore"):
        exact = paths("float32")
        usable = abs(np.diff(exact, axis=1)).max(axis=(1, 2)) <= SMALL  # for every weight
        usable &= exact[:, -1].mean(axis=1) >= 1
        if not usable.any():
            sentence = "No rate or size of weight made it take many small steps in float32."
            return [Finding.missing(NAME, bool, NOT_APPLICABLE, sentence)]
        try:
            rounded = paths("bfloat16")
        except (TypeError, ValueError, NotImplementedError) as error:
            sentence = f"It does not run on bfloat16 weights ({cause(error)})."
            return [Finding.missing(NAME, bool, NOT_APPLICABLE, sentence)]
    both = np.stack([x[usable.argmax()].mean(axis=1) for x in (exact, rounded)])
    coords = {"precision": ["float32", "bfloat16"], "small_step": np.arange(STEPS + 1)}
    path, share = xr.DataArray(both, coords), float(both[1, -1] / both[0, -1])
    if not np.isfinite(share):
        sentence = "It blows up on bfloat16 weights, though not on float32 ones."
        return [Finding.missing(NAME, bool, NOT_CONVERGED, sentence, small_step_path=path)]
    sentence = (
        f"Small steps take bfloat16 weights {share:.0%} as far as float32 ones."
        if share > 0.05
        else "Small steps are lost to rounding, so bfloat16 weights get nowhere."
    )
    return [Finding.yes_or_no(NAME, 0.5 <= share <= 1.5, sentence, small_step_path=path)]
