"""A progress bar that appears once there is work to show."""

import contextlib
import sys
from collections.abc import Callable, Iterator

type Show = Callable[[float], None]  # is told the share of the work that is done


@contextlib.contextmanager
def progress_bar(wanted: bool | str, total: int, unit: str) -> Iterator[Show]:
    """`wanted` may be its title."""
    bar = None

    def show(share: float) -> None:
        nonlocal bar
        if not wanted:
            return
        if bar is None:
            from tqdm.auto import tqdm

            lively = sys.stderr.isatty() or "ipykernel" in sys.modules
            bar = tqdm(
                desc=wanted if isinstance(wanted, str) else None,
                total=total,
                initial=round(share * total),
                unit=unit,
                mininterval=0.1 if lively else 10,
            )
        bar.update(max(0, round(share * total) - bar.n))

    try:
        yield show
        if bar is not None:
            show(1)
    finally:
        if bar is not None:
            bar.close()
