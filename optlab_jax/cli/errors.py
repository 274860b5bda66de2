"""Errors as the command line shows them: the cause and the remedy, and no traceback."""

import sys

USER_ERRORS = (ValueError, TypeError, OSError, ImportError)


def complain(error: BaseException, where: str = "optlab") -> None:
    notes = (note for note in getattr(error, "__notes__", ()) if "JAX has removed" not in note)
    print(f"{where}: error: {error}", *notes, sep="\n", file=sys.stderr)
