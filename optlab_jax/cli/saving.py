"""Saving a command's result so that neither it nor an earlier one is lost."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock

from optlab_jax import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optlab_jax.results import Claim, Result

EARLIER = "earlier"  # the folder, beside a result, for those that had its name before
_SUFFIXES = (".nc", ".png", ".json")


class Saved(NamedTuple):
    paths: list[Path]
    earlier: list[Path]
    claims: Sequence["Claim"]

    def __str__(self) -> str:
        moved = f"Moved the earlier result to {self.earlier[0]}\n" if self.earlier else ""
        return f"{moved}Wrote {', '.join(map(str, self.paths))}"


def _set_aside(folder: Path, name: str) -> list[Path]:
    """Move the files of the result `name` to the first free `earlier/NAME-N`."""
    old = [path for suffix in _SUFFIXES if (path := folder / f"{name}{suffix}").exists()]
    if not old:
        return []
    kept = files.writable_folder(folder / EARLIER)
    stems = (f"{name}-{n}" for n in itertools.count(1))
    stem = next(s for s in stems if not any((kept / f"{s}{end}").exists() for end in _SUFFIXES))
    return [path.rename(kept / f"{stem}{path.suffix}") for path in old]


def save[R: "Result"](
    folder: Path,
    name: str,
    result: R,
    draw: Callable[[R], "Figure"] | None = None,
    judge: Callable[[R], Sequence["Claim"]] | None = None,
) -> Saved:
    """`results.save`, keeping what had that name. The runs are saved even if the figure fails."""
    from optlab_jax import results

    def write(figure: "Figure | None" = None, claims: Sequence["Claim"] | None = None) -> Saved:
        with tempfile.TemporaryDirectory(dir=folder, prefix=files.PARTIAL) as partial:
            new = results.save(partial, name, result, figure, claims)
            with filelock.SoftFileLock(folder / ".optlab.lock"):  # commands may end together
                earlier = _set_aside(folder, name)
                return Saved(
                    [path.rename(folder / path.name) for path in new], earlier, claims or ()
                )

    try:
        claims = judge(result) if judge else None
        return write(draw(result) if draw else None, claims)
    except BaseException as error:
        error.add_note(f"The runs are saved in {write().paths[0]}.")
        raise
