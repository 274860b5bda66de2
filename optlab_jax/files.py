"""Writing files so that an interruption never damages what was there."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"  # how the name of a file that is still being written begins


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Make the folder if need be, and prove that files can be written in it."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder, prefix=PARTIAL).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another folder."
        ) from error
    return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once the block has succeeded."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
