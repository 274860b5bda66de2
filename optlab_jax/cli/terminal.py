"""Output that survives any encoding: κ is printed as "kappa" where there is no κ."""

import codecs
import io
import sys
import unicodedata

_HANDLER = "optlab_jax.spell"
_SPELLINGS = {"−": "-", "√": "sqrt ", "±": "+-", "·": "*", "÷": "/", "‖": "||", "←": "<-", "⁄": "/"}


def _spelt(character: str) -> str:
    plain = unicodedata.normalize("NFKC", character)
    if plain != character:
        raised = unicodedata.decomposition(character).startswith("<super>")
        return "^" * raised + "".join(map(_spelt, plain))
    if (name := unicodedata.name(character, "")).startswith("GREEK"):
        return name.split()[-1].lower()
    return _SPELLINGS.get(character) or character.encode("ascii", "backslashreplace").decode()


def _spell(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "".join(map(_spelt, error.object[error.start : error.end])), error.end


def tolerate_encoding() -> None:
    codecs.register_error(_HANDLER, _spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)
