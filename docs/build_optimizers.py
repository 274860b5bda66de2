"""Write docs/optimizers.md and docs/figures/check.png: python docs/build_optimizers.py [FOLDER]

FOLDER keeps each finished check, so that a build that was stopped goes on from there.
"""

import importlib.metadata
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import optax
import xarray as xr

import optlab_jax as ol
from optlab_jax import checking

BOTH = {"learning_rate": ol.Log(1e-6, 1e2), "momentum": ol.Decay(0.1, 0.999)}
AS_THEY_COME = """sign_sgd adagrad adadelta rmsprop adam adamw nadam amsgrad adamax radam adabelief
    yogi lion lars lamb novograd adafactor sm3 polyak_sgd"""
# For each row, the arguments of `check`.
ROWS = {
    "`optax.sgd`": [optax.sgd],
    "`optax.sgd`, momentum 0.9": [partial(optax.sgd, momentum=0.9)],
    "`optax.sgd`, Nesterov 0.9": [partial(optax.sgd, momentum=0.9, nesterov=True)],
    "`optax.sgd`, momentum tuned": [optax.sgd, BOTH],
    **{f"`optax.{name}`": [getattr(optax, name)] for name in AS_THEY_COME.split()},
    "`optax.lbfgs()`": [optax.lbfgs()],
    "`optax.contrib.muon`": [optax.contrib.muon],
    "`optax.contrib.schedule_free_adamw`": [optax.contrib.schedule_free_adamw],
    "`ol.sgd`, momentum tuned": [ol.sgd, BOTH],
    "`ol.rmsprop`": [ol.rmsprop],
    "`ol.adam`": [ol.adam],
    "`ol.adam`, no bias correction": [partial(ol.adam, bias_correction=False)],
    "`ol.adamw`": [ol.adamw],
}
DRAWN = "`ol.adam`, no bias correction"
MARKS = {"did not converge": "?", "does not apply": "–"}

PAGE = """\
# Optimizers, checked

What [`ol.check`](check.md) measures for Optax's optimizers and ours. Each has its default settings,
and only its rate is tuned, unless its row says more. Where momentum is tuned, the columns after the
steps are for a momentum of 0.97. `python docs/build_optimizers.py` builds this page in about four
minutes on two cores; this is from Optax {optax} and JAX {jax} on a CPU.

? did not converge; – does not apply. [Checking an optimizer](check.md#what-is-measured) defines the
columns. In brackets is the slope from κ = 1,000 to 10,000 alone.

{table}

## Reading the table

- **Read the slope with the steps beside it.** Tuned momentum keeps a slope near ½. A fixed
  momentum has a low slope at first, and then descent's. This is one quadratic in 16 dimensions with
  exact gradients, so it does not rank optimizers for a network: [`ol.compare`](own-model.md) does.
- **No rule here is invariant to both scale and rotation.** Muon is invariant to rotating a matrix's
  rows and columns, though not to mixing its entries.
- **A large ε or starting accumulator spoils scale invariance,** as in Adagrad and Yogi. So do
  Adafactor's factoring and RAdam's first steps, which are plain momentum and can blow up.
- **Adam fails Reddi's example at its defaults,** once the large gradient is rarer than its memory
  of 1,000 steps. AMSGrad does not.
- **Small steps move bfloat16 weights only with our optimizers,** which end in
  `ol.round_unbiased`. It can be chained after any other.
"""


def checked(name: str, folder: Path) -> xr.Dataset:
    stem = re.sub(r"\W+", "_", name).strip("_")
    if not (path := folder / f"{stem}.nc").exists():
        ol.results.save(folder, stem, ol.check(*ROWS[name]))
    return xr.load_dataset(path)


def cells(found: xr.Dataset) -> list[str]:
    slope, *others = (MARKS.get(answer, answer) for _, answer, _ in checking.rows(found)[1:])
    if "last_kappa_slope" not in found:
        return [slope, slope, *others]
    steps = found["kappa_steps"].median("seed")[-1].item()
    slopes = f"{found['kappa_slope'].item():.2f} ({found['last_kappa_slope'].item():.2f})"
    return [slopes, f"{steps:,.0f}", *others]


def build(folder: Path) -> None:
    found, docs = {name: checked(name, folder) for name in ROWS}, Path(__file__).parent
    slope, *questions = (question for question, *_ in checking.rows(found[DRAWN])[1:])
    heading = ["optimizer", slope, "steps at κ = 10,000", *questions]
    rows = [heading, ["---"] * len(heading), *([name, *cells(x)] for name, x in found.items())]
    versions = {name: importlib.metadata.version(name) for name in ("optax", "jax")}
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    (docs / "optimizers.md").write_text(PAGE.format(table=table, **versions), "utf-8")
    checking.figure(found[DRAWN]).savefig(docs / "figures/check.png", dpi=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        build(Path(sys.argv[1] if sys.argv[1:] else temporary))
