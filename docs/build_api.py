"""Write docs/api.md from the docstrings: python docs/build_api.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optlab_jax as ol

SECTIONS = {
    "Optimizers": "sgd rmsprop adam adamw",
    "Transforms": "trace ema scale_by_rms scale_by_adam round_unbiased TraceWithCountState",
    "Problems and sweeps": "Problem Problem.with_state Variables sweep train Trained open_store"
    " open_run",
    "Your own model": "from_loss from_flax compare failure diagnose Diagnosis",
    "Watching an optimizer": "monitor readings effective_steps sharpness",
    "Claims": "Claim Claim.near Claim.above Claim.below",
    "ol.problems": "quadratic spectrum sinusoid lessard wilson digits wine",
    "ol.networks": "MLP Transformer",
    "ol.theory": "gradient_descent polyak nesterov fixed_momentum rate steps gain stability_edge"
    " uncorrected_ratio offsetting_warmup",
    "ol.stats": "Estimate failed ranked quantile bootstrap centre paired share slope",
    "ol.results": "save load combine part mark_failures",
    "ol.plots": "comparison panels style spread estimates prediction label",
    "ol.report": "write",
}


def arguments(function: Any) -> Iterator[str]:
    """Without annotations, whose text differs from one release of JAX to the next."""
    positional = True
    for p in inspect.signature(function).parameters.values():
        if p.name == "parent":  # what follows is Flax's own
            return
        if p.kind is p.KEYWORD_ONLY and positional:
            positional = False
            yield "*"
        name = "**" * (p.kind is p.VAR_KEYWORD) + p.name
        shown = getattr(p.default, "__name__", repr(p.default))
        yield name if p.default is p.empty else f"{name}={shown}"


def markdown(paragraph: str) -> str:
    heading, _, rest = paragraph.partition("\n")
    if heading in ("Args:", "Attributes:"):
        return re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", rest, flags=re.M).replace(" " * 8, "  ")
    if heading == "Returns:":
        return "Returns: " + inspect.cleandoc("\n" + rest)
    if heading.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    return f"```text\n{paragraph}\n```" if heading.startswith(" ") else paragraph


def reference() -> str:
    blocks = [
        "# API reference",
        "Built from the docstrings by `python docs/build_api.py`. The examples assume"
        " `import jax, jax.numpy as jnp, optax, optlab_jax as ol`.",
    ]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            path = f"{title if title.startswith('ol.') else 'ol'}.{name}"
            found: Any = ol
            for part in path.split(".")[1:]:
                found = getattr(found, part)
            blocks += [f"### {path}", f"```text\n{name}({', '.join(arguments(found))})\n```"]
            blocks += map(markdown, (inspect.getdoc(found) or "").split("\n\n"))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
