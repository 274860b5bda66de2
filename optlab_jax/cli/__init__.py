"""The `optlab` command. Nothing here imports JAX before a command needs it."""

import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import tyro

from optlab_jax.cli import experiments, flags, own, terminal
from optlab_jax.cli.errors import USER_ERRORS, complain


def _report(folder: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FOLDER")]) -> None:
    """Write FOLDER/report.html from the results saved there.

    Example: optlab report results

    Args:
        folder: where the results are.
    """
    from optlab_jax import report

    print(f"Wrote {report.write(folder)}")


def main(args: Sequence[str] | None = None) -> int:
    terminal.tolerate_encoding()
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    if args == ["--version"]:
        print(f"optlab_jax {importlib.metadata.version('optlab-jax')}")
        return 0
    args, sizes = experiments.split_sizes(args)
    commands: dict[str, Callable[..., int | None]] = {
        "list": experiments.list_all,
        "run": experiments.runner(sizes),
        "sweep": own.sweep,
        "tune": own.tune,
        "compare": own.compare,
        "check": own.check,
        "diagnose": own.diagnose,
        "report": _report,
    }
    if args[0] in commands:
        args = flags.gathered(args, commands[args[0]])
    try:
        status: int | None = tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="optlab",
            description="Measure what an optimizer does. Try: optlab run condition_number --quick",
            args=args,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except USER_ERRORS as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        print("optlab: interrupted", file=sys.stderr)
        return 130
    return status or 0
