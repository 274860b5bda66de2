"""`optlab list` and `optlab run`."""

import ast
import dataclasses
import importlib
import importlib.resources
import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import tyro

from optlab_jax import files
from optlab_jax.cli import flags, saving
from optlab_jax.cli.errors import USER_ERRORS, complain

_PACKAGE = "optlab_jax.experiments"


def _names() -> tuple[str, ...]:
    return importlib.import_module(_PACKAGE).NAMES


def _question(name: str) -> str:
    """An experiment's question is its docstring, read without importing it and JAX."""
    source = importlib.resources.files(_PACKAGE).joinpath(f"{name}.py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def list_all() -> None:
    """List the experiments."""
    for name in _names():
        print(f"{name:18}{_question(name)}")


def split_sizes(args: list[str]) -> tuple[list[str], list[str]]:
    """Set aside the options of `optlab run NAME` that belong to that experiment."""
    if args[0] != "run" or not any(arg in _names() for arg in args):
        return args, []
    ours: list[str] = []
    sizes: list[str] = []
    is_size = False
    for arg in args:
        if arg.startswith("--") or arg == "-h":
            is_size = arg.partition("=")[0] not in ("--quick", "--out")
        (sizes if is_size and arg not in _names() else ours).append(arg)
    return ours, sizes


def _run(name: str, module: ModuleType, sizes: Any, folder: Path) -> bool:
    from optlab_jax import results

    began = time.monotonic()
    print(f"\n{name}: {_question(name)}", flush=True)
    result = module.run(sizes)
    result.attrs |= {
        "kind": "experiment",
        "position": _names().index(name),
        "question": _question(name),
        "answer": module.ANSWER,
        "rules": module.RULES,
        "sizes": json.dumps(dataclasses.asdict(sizes)),
    }
    saved = saving.save(folder, name, result, module.figure, module.claims)
    print(results.table([results.CLAIM_HEADINGS, *(claim.cells() for claim in saved.claims)]))
    print(f"{saved} in {time.monotonic() - began:.0f} s", flush=True)
    return all(claim.holds for claim in saved.claims)


def runner(size_args: list[str]) -> Callable[..., int]:
    def run(
        name: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME")],
        quick: bool = False,
        out: str = "results",
    ) -> int:
        """Run an experiment, print its claims, and save NAME.nc, NAME.png and NAME.json.

        Example: optlab run condition_number --quick --seeds 64

        `optlab run NAME --help` lists an experiment's sizes. The exit status is 1 if an
        experiment could not finish or a claim fails.

        Args:
            name: an experiment from `optlab list`, or all.
            quick: use small sizes.
            out: the folder for the results. One that had the same name moves to OUT/earlier.
        """
        from optlab_jax import checks
        from optlab_jax.cli import caching

        if name not in (*_names(), "all"):
            known = checks.choices(name, [*_names(), "all"])
            raise ValueError(f"There is no experiment {name!r}. {known}")
        chosen = {}
        for each in _names() if name == "all" else [name]:  # a wrong size is refused before any run
            module = importlib.import_module(f"{_PACKAGE}.{each}")
            default = module.QUICK if quick else module.Sizes()
            args = flags.gathered(size_args, module.Sizes)
            sizes = tyro.cli(module.Sizes, default=default, args=args, prog=f"optlab run {each}")
            chosen[each] = module, sizes
        folder, failed = files.writable_folder(out), []
        caching.turn_on()
        for each, (module, sizes) in chosen.items():
            try:
                if not _run(each, module, sizes, folder):
                    failed.append(f"{each} (a claim fails)")
            except Exception as error:  # the other experiments still run
                if not isinstance(error, USER_ERRORS):
                    traceback.print_exc()
                complain(error, f"optlab run {each}")
                failed.append(each)
        if failed:
            print(f"\nFailed: {', '.join(failed)}")
        return int(bool(failed))

    return run
