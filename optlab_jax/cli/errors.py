"""Errors as the command line shows them: the cause and the remedy, and no traceback."""

import sys
import traceback

USER_ERRORS = (ValueError, TypeError, OSError, ImportError)
USERS_MODULE = "<optlab>"  # the `__name__` under which a FILE.py runs


def _users_line(error: BaseException | None) -> str:
    """The last line of the user's own file that the error, or its cause, came through."""
    if error is None:
        return ""
    lines = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == USERS_MODULE
    ]
    return lines[-1] if lines else _users_line(error.__cause__)


def complain(error: BaseException, where: str = "optlab") -> None:
    notes = (note for note in getattr(error, "__notes__", ()) if "JAX has removed" not in note)
    print(f"{where}: error: {_users_line(error)}{error}", *notes, sep="\n", file=sys.stderr)
