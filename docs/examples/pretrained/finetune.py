"""Does Adam without bias correction, as BERT was first fine-tuned, fail on more seeds?

A pretrained transformer learns which package of Python's own library a docstring comes from.
It needs `pip install ".[pretrained]"`, and `--help` lists the options.
"""

import ast
import dataclasses
import functools
import re
import sysconfig
from pathlib import Path
from typing import Any

import bert
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
import xarray as xr
from flax import linen as nn

import optlab_jax as ol

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = [
    "asyncio",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "xml",
]
TRAIN, VALIDATION = 24, 16  # docstrings of each package
LENGTH, BATCH = 16, 8
ADAMS = {
    "corrected": {"corrected": True, "warmup": 0.0},
    "uncorrected": {"corrected": False, "warmup": 0.0},
    "warmup": {"corrected": False, "warmup": 1 / 3},
}


def docstrings(package: str) -> list[str]:
    """The first paragraph of each, once, and without the package's own name."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                paragraph = (ast.get_docstring(node) or "").split("\n\n")[0]
                found.add(" ".join(re.sub(package, "", paragraph, flags=re.I).split()))
    return sorted(text for text in found if len(text.split()) >= 4)


def make_problem(source: str = MODEL) -> ol.Problem:
    encoder, weights, tokenizer = bert.load(source)
    head = nn.Dense(len(PACKAGES), kernel_init=nn.initializers.normal(0.02))
    # The loss closes over the word embeddings, so they are frozen, and held once for all runs.
    frozen = {name: jax.device_put(weights.pop(name)) for name in ["embeddings.word_embeddings"]}

    def init(key: jax.Array) -> dict[str, Any]:
        return {"encoder": weights, "head": head.init(key, jnp.zeros(encoder.config.hidden_size))}

    def loss(params: Any, batch: Any, key: jax.Array, training: bool) -> Any:
        variables = {"params": frozen | params["encoder"]}
        x = encoder.apply(variables, batch["tokens"], batch["mask"], training, rngs=key)
        logits = head.apply(params["head"], x.mean(1, where=batch["mask"][..., None]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return losses.mean(), {"accuracy": jnp.mean(logits.argmax(-1) == batch["label"])}

    rng = np.random.default_rng(0)
    texts = np.array([rng.choice(docstrings(p), TRAIN + VALIDATION, False) for p in PACKAGES])
    splits = [
        bert.encode(tokenizer, part.ravel().tolist(), LENGTH)
        | {"label": np.repeat(np.arange(len(PACKAGES)), part.shape[1])}
        for part in (texts[:, :TRAIN], texts[:, TRAIN:])
    ]
    problem = ol.from_loss(loss, init, *splits, batch_size=BATCH)
    return dataclasses.replace(problem, chance={"train_accuracy": 1 / len(PACKAGES)})


def adamw(
    learning_rate: float, *, steps: int, corrected: bool, warmup: float
) -> optax.GradientTransformation:
    """BERT's recipe: clipping, weight decay on matrices, and a rate that falls linearly to 0."""
    # With or without warmup, it has the same peak and the same mean.
    rise = round(warmup * steps)
    up = optax.linear_schedule(0.0, learning_rate, rise)
    rate = optax.join_schedules(
        [up, optax.linear_schedule(learning_rate, 0.0, steps - rise)], [rise]
    )

    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda x: x.ndim > 1, params)

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        ol.adamw(rate, eps=1e-6, weight_decay=0.01, mask=matrices, bias_correction=corrected),
    )


def study(
    problem: ol.Problem, rates: list[float], seeds: Any, steps: int, store: Path | None = None
) -> xr.Dataset:
    optimizers = {name: functools.partial(adamw, steps=steps, **x) for name, x in ADAMS.items()}
    axes = {"learning_rate": rates}
    runs = ol.sweep(problem, optimizers, axes, seeds=seeds, steps=steps, store=store)
    return runs.assign(failed=ol.failure(runs, problem.chance) != "")


def table(runs: xr.Dataset) -> str:
    def text(estimate: ol.stats.Estimate) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(*estimate)

    rows = [["rate", "Adam", "failed", "share (95%)", "validation accuracy", "minus corrected"]]
    for rate in runs.learning_rate.values:
        corrected = runs.validation_accuracy.sel(learning_rate=rate, optimizer="corrected")
        for name in runs.optimizer.values:
            cell = runs.sel(learning_rate=rate, optimizer=name)
            estimates = (
                ol.stats.share(cell.failed),
                ol.stats.centre(cell.validation_accuracy),
                ol.stats.paired(cell.validation_accuracy, corrected),
            )
            failed = f"{cell.failed.sum().item()} of {cell.sizes['seed']}"
            rows.append([f"{rate:g}", str(name), failed, *map(text, estimates)])
    return ol.results.table(rows)


def main(
    model: str = MODEL,
    rates: tuple[float, ...] = (3e-4,),
    seeds: int = 10,
    steps: int = 36,
    store: Path | None = None,
) -> None:
    """Fine-tune with corrected Adam, uncorrected Adam, and uncorrected Adam after a warmup.

    Args:
        model: a BERT, by its name on the Hugging Face hub or as a folder.
        rates: the peak learning rates.
        seeds: how many; each draws a head, an order of the data, and dropout.
        steps: 24 make an epoch.
        store: a folder in which finished runs are kept, so that the study can be resumed.
    """
    print(table(study(make_problem(model), list(rates), seeds, steps, store)))


if __name__ == "__main__":
    tyro.cli(main)
