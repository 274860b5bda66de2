"""Results as files: the Dataset, or a tree of several, its figure and its claims."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

from optlab_jax import checks, files

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

type Result = xr.Dataset | xr.DataTree
type Measured = SupportsFloat | tuple[float, float, float]  # a number, or a `stats.Estimate`

FORMAT_VERSION = 2  # of a tree. One Dataset is still laid out as format 1, and says so.
STOPPED_AT = "stopped_at"  # the attribute of `steps` that `mark_failures` writes
_PART = "__"  # format 1 kept several sweeps in one Dataset, with `PART__` before every name


@functools.cache
def versions() -> dict[str, str]:
    """The versions of the libraries that decide a result."""
    import jax
    import numpy
    import optax

    own = importlib.metadata.version("optlab-jax")
    found = {library.__name__: library.__version__ for library in (jax, optax, numpy)}
    return {f"{name}_version": v for name, v in {"optlab_jax": own, **found}.items()}


def stamp() -> dict[str, Any]:
    """The attributes that every result carries."""
    return {"format_version": 1, **versions()}


@dataclasses.dataclass(frozen=True)
class Claim:
    """A prediction, what the runs measured, and whether the two agree.

    Make one with `near`, `above` or `below`, which compute `holds`. What they are given as
    `measured` is a number, or a `stats.Estimate`, whose interval is then kept.
    """

    claim: str
    predicted: float | str
    measured: float | None  # None where the runs gave no finite number
    interval: tuple[float | None, float | None] | None
    holds: bool

    @classmethod
    def _judged(
        cls, claim: str, predicted: float | str, measured: Measured, test: Callable[..., bool]
    ) -> "Claim":
        value, low, high = map(float, measured if isinstance(measured, tuple) else [measured] * 3)
        shown = [x if math.isfinite(x) else None for x in (value, low, high)]
        interval = (shown[1], shown[2]) if isinstance(measured, tuple) else None
        holds = math.isfinite(value) and all(test(x) for x in (value, low, high))
        return cls(claim, predicted, shown[0], interval, holds)

    @classmethod
    def near(
        cls, claim: str, predicted: SupportsFloat, measured: Measured, within: float
    ) -> "Claim":
        """Holds if the measurement, with its whole interval, is within `within` of the prediction.

        So too few seeds make it fail, however close their centre comes.
        """
        goal, text = float(predicted), f"{claim} (±{within:.2g})" if within else claim
        shown = goal if math.isfinite(goal) else "not finite"
        return cls._judged(text, shown, measured, lambda x: abs(x - goal) <= within)

    @classmethod
    def above(cls, claim: str, bound: float, measured: Measured) -> "Claim":
        """Holds if the measurement, with its whole interval, lies above `bound`."""
        return cls._judged(claim, f"> {bound:.3g}", measured, lambda x: x > bound)

    @classmethod
    def below(cls, claim: str, bound: float, measured: Measured) -> "Claim":
        """Holds if the measurement, with its whole interval, lies below `bound`."""
        return cls._judged(claim, f"< {bound:.3g}", measured, lambda x: x < bound)

    def cells(self) -> list[str]:
        """The claim as a row of a table with `CLAIM_HEADINGS`."""
        interval = "" if self.interval is None else " to ".join(map(_text, self.interval))
        verdict = "holds" if self.holds else "FAILS"
        return [self.claim, _text(self.predicted), _text(self.measured), interval, verdict]


CLAIM_HEADINGS = ["claim", "predicted", "measured", "95% interval", "verdict"]


def _text(value: float | str | None) -> str:
    return "not finite" if value is None else value if isinstance(value, str) else f"{value:.4g}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _quoted(name: str) -> str:
    """NetCDF and DataTree take a slash for a folder, and loggers put one in a metric's name."""
    return urllib.parse.quote(name, safe="") if "/" in name else name


def _escaped(result: "xr.Dataset") -> "xr.Dataset":
    names = (str(name) for name in {*result.variables, *result.dims})
    new = {name: _quoted(name) for name in names if "/" in name}
    return (
        result.rename(new).assign_attrs(escaped=json.dumps(sorted(new.values()))) if new else result
    )


def _unescaped(node: "xr.DataTree") -> "xr.Dataset":
    result = node.to_dataset().copy()
    escaped = json.loads(result.attrs.pop("escaped", "[]"))
    return result.rename({name: urllib.parse.unquote(name) for name in escaped})


def combine(**parts: "xr.Dataset | xr.DataTree") -> "xr.DataTree":
    """Several sweeps as one DataTree, with a child for each. `part` gives one back."""
    import xarray as xr

    nodes = {
        _quoted(name): _escaped(mark_failures(data)) if isinstance(data, xr.Dataset) else data
        for name, data in parts.items()
    }
    root = xr.Dataset(attrs=stamp() | {"format_version": FORMAT_VERSION})
    return xr.DataTree.from_dict({"/": root, **nodes})


def _prefixed_parts(result: "xr.Dataset") -> list[str]:
    return list({str(v).partition(_PART)[0]: None for v in result.data_vars if _PART in str(v)})


def _prefixed_part(result: "xr.Dataset", name: str) -> "xr.Dataset":
    prefix = name + _PART
    data = result.drop_vars([v for v in result.variables if not str(v).startswith(prefix)])
    data.attrs = {
        k.removeprefix(prefix): v for k, v in result.attrs.items() if k.startswith(prefix)
    }
    return data.rename(
        {old: str(old).removeprefix(prefix) for old in {*data.variables, *data.dims}}
    )


def part(result: Result, name: str) -> "xr.Dataset":
    """One of the sweeps that `combine` put together, in this release or an earlier one."""
    import xarray as xr

    if isinstance(result, xr.DataTree):
        known = list(result.children)
        if _quoted(name) in known:
            node = result.children[_quoted(name)]
            return cast("xr.Dataset", node) if node.children else _unescaped(node)
    else:
        known = _prefixed_parts(result)
        if any(str(variable).startswith(name + _PART) for variable in result.data_vars):
            return _prefixed_part(result, name)
    raise ValueError(f"This result has no part {name!r}. {checks.choices(name, known)}")


def failed(result: "xr.Dataset") -> "xr.DataArray":
    """Which runs diverged, or did not reach a tolerance that was set; or `compare`'s verdict."""
    if "failed" in result:
        return result["failed"]
    has_goal = "tol" in result.attrs or "atol" in result.attrs
    return result["status"] != ("converged" if has_goal else "max_steps")


def _marks(result: "xr.Dataset") -> dict[str, str]:
    import numpy as np

    steps = result["steps"].variable
    lost, status = (
        x.variable.set_dims(steps.sizes).values for x in (failed(result), result.status)
    )
    if not (lost := lost.astype(bool)).any():
        return {}
    at, status = steps.values[lost], status[lost]
    ends = {str(how): np.unique(at[status == how]).tolist() for how in np.unique(status)}
    others = np.unique(steps.values[~lost]).tolist()
    return {STOPPED_AT: json.dumps({"failed": ends, "others": others})}


def mark_failures[R: Result](result: R) -> R:
    """Note on `steps` where runs failed, so that a statistic that gets only `steps` can tell.

    If any run failed, the attribute `stopped_at` lists, as JSON, the steps at which the `failed`
    runs of each status stopped, and those at which the `others` did.
    """
    import xarray as xr

    if isinstance(result, xr.DataTree):
        return cast(R, result.map_over_datasets(mark_failures))
    marked = {}
    for name in map(str, result.data_vars):
        own, separator, last = name.rpartition(_PART)
        if last == "steps" and f"{own}{separator}status" in result:
            marked[name] = steps = result[name].variable.copy(deep=False)
            steps.attrs.pop(STOPPED_AT, None)
            steps.attrs |= _marks(part(result, own) if own else result)
    return cast(R, result.assign(marked))


def plain_name(name: str) -> str:
    if not name or Path(name).name != name:
        raise ValueError(f"The name {name!r} must be a plain file name, without a folder.")
    return name


def _write(result: Result, path: Path) -> None:
    import xarray as xr

    if isinstance(result, xr.Dataset):
        result = _escaped(result)
    else:  # a tree of the user's own, too: an earlier release would read it as empty
        result = result.copy()
        result.attrs = {"format_version": FORMAT_VERSION} | result.attrs
    result.to_netcdf(path, engine="h5netcdf")


def save(
    folder: str | os.PathLike[str],
    name: str,
    result: Result,
    figure: "Figure | None" = None,
    claims: Sequence[Claim] | None = None,
) -> list[Path]:
    """Write `NAME.nc` and, if given, `NAME.png` and `NAME.json`. Return their paths.

    No earlier file is replaced until all the new ones are complete.
    """
    name = plain_name(name)
    writers: dict[str, Callable[[Path], object]] = {"nc": functools.partial(_write, result)}
    if figure is not None:
        writers["png"] = lambda path: figure.savefig(path, format="png", dpi=200)
    if claims is not None:
        text = json.dumps([dataclasses.asdict(claim) for claim in claims], indent=2)
        writers["json"] = lambda path: path.write_text(text + "\n")
    paths = [files.writable_folder(folder) / f"{name}.{suffix}" for suffix in writers]
    with contextlib.ExitStack() as stack:
        for path, write in zip(paths, writers.values(), strict=True):
            write(stack.enter_context(files.replacing(path)))
    return paths


def load(path: str | os.PathLike[str]) -> Result:
    """Read a saved result whole: a Dataset, or a DataTree if a tree was saved.

    The error for a damaged or newer one names the file.
    """
    import xarray as xr

    try:
        result = xr.load_datatree(path, engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Make it again.") from error
    if result.attrs.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer release. Upgrade optlab_jax to open it.")
    return mark_failures(result if result.children else _unescaped(result))


def load_claims(path: str | os.PathLike[str]) -> list[Claim]:
    try:
        claims = [Claim(**entry) for entry in json.loads(Path(path).read_bytes())]
        for claim in claims:
            claim.cells()
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Make it again.") from error
    return claims
