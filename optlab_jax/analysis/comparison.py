"""`compare`: optimizers against each other, each at its own best setting."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from optlab_jax import checks, files, results
from optlab_jax.analysis import stats
from optlab_jax.analysis.failures import failure
from optlab_jax.analysis.summary import summary
from optlab_jax.engine.axes import parse_seeds
from optlab_jax.engine.engine import Engine
from optlab_jax.engine.rules import Rules
from optlab_jax.engine.trials import Trials
from optlab_jax.problems.base import Problem

_FIRST_TUNING_SEED = 1_000_000
_RECORDS = 20
_FEWEST_SEEDS = 6  # with fewer, even a win on every seed happens by luck more than 1 time in 20
_TESTS_A_RUN = 200


class _Tuned(NamedTuple):
    point: int
    setting: dict[str, Any]
    at_edge: list[str]
    trials: xr.Dataset


def _metrics(problem: Problem, metric: str | None) -> tuple[str, str]:
    """What steers the tuning, and what is reported."""
    known = [*(problem.metrics or {}), "final_loss", "steps"]
    if metric is None:
        preferred = ("validation_accuracy", "validation_loss", "train_loss", "final_loss")
        metric = next(name for name in preferred if name in known)
    allowed = [name for name in known if not name.startswith("test_")]
    if metric not in allowed:
        why = (
            "Test data must not steer a choice."
            if metric in known
            else f"Unknown `metric` {metric!r}."
        )
        raise ValueError(f"{why} {checks.choices(metric, allowed)}")
    on_test = "test_" + metric.partition("_")[2]
    return metric, on_test if metric.startswith(
        ("validation_", "train_")
    ) and on_test in known else metric


def _tuning_seeds(given: Any, reported: np.ndarray) -> np.ndarray:
    seeds = parse_seeds(given, "tuning_seeds")
    if np.ndim(given) == 0:
        spare = _FIRST_TUNING_SEED + np.arange(len(seeds) + len(reported))
        return np.setdiff1d(spare, reported)[: len(seeds)]
    if len(both := np.intersect1d(seeds, reported)):
        raise ValueError(
            f"Seed {both[0]} would both tune and be reported. Use other `tuning_seeds`."
        )
    return seeds


def _tune(runs: xr.Dataset, trials: Trials, metric: str, higher: bool) -> _Tuned:
    """The best setting has the fewest failed runs, then the best mean of `metric`."""
    axes = {name: axis for name, axis in trials.axes.items() if name != "optimizer"}

    def by_trial(values: xr.DataArray) -> np.ndarray:
        return values.values.reshape(-1, runs.sizes["seed"])

    lost, score = by_trial(runs["failed"]).mean(1), by_trial(runs[metric]).mean(1, dtype=float)
    tie_break = by_trial(runs.get("validation_loss", runs["final_loss"])).mean(1)
    best = np.lexsort((tie_break, -score if higher else score, lost))[0]
    settings = [trials.labels(point, axes) for point in range(len(score))]
    at_edge = [
        name
        for name, (_, labels) in axes.items()
        if labels.dtype.kind in "fi" and len(labels) > 1
        if settings[best][name] in (labels.min(), labels.max())
    ]
    table = xr.Dataset(
        {
            "trial_setting": ("trial", [json.dumps(setting) for setting in settings]),
            "trial_score": ("trial", score),
            "trial_failed": ("trial", lost),
        },
        {"trial": np.arange(len(score))},
    )
    return _Tuned(int(best), settings[best], at_edge, table)


def _folder(store: Any) -> Path | None:
    if store is None:
        return None
    folder = files.writable_folder(store)
    for entry in folder.iterdir():
        if not entry.name.startswith(("tuning-", "tuned-", ".")):
            raise ValueError(
                f"{folder} holds other files, such as {entry.name}, and is not a comparison's"
                " store. Give `store` a new or empty folder."
            )
    return folder


def _differences(result: xr.Dataset, metric: str, higher: bool) -> dict[str, Any]:
    """Every optimizer minus every other, seed by seed."""
    values = stats.ranked(result, metric, higher_is_better=higher).transpose("optimizer", "seed")
    pairs = np.array([[stats.paired(a, b) for b in values.values] for a in values.values])
    value, low, high = np.moveaxis(pairs, -1, 0)
    told = ((low > 0) | (high < 0)) & (result.sizes["seed"] >= _FEWEST_SEEDS)
    named = {
        "difference": value,
        "difference_low": low,
        "difference_high": high,
        "told_apart": told,
    }
    return {name: (("optimizer", "versus"), array) for name, array in named.items()}


def compare(
    problem: Problem,
    optimizers: Mapping[str, Any],
    *,
    seeds: Any,
    steps: int,
    tuning_seeds: Any = 4,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    train_loss: float | None = None,
    test_every: int | None = None,
    record_every: int | None = None,
    curve_rows: int | None = 1024,
    store: str | os.PathLike[str] | None = None,
    client: Any = None,
    progress: bool = True,
    show: bool = True,
) -> xr.Dataset:
    """Tune each optimizer on its own grid, then run each at its best setting on fresh seeds.

    Args:
        problem: the problem, as from `from_flax`.
        optimizers: `{name: (factory, axes)}`, or an optimizer alone if there is nothing to tune.
        seeds: the seeds that are reported: a count or a list.
        steps: the length of each run; with `train_loss`, the most that it may take.
        tuning_seeds: the seeds that choose the settings, which are never those reported.
        metric: what is tuned for. By default the first that exists of `validation_accuracy`,
            `validation_loss`, `train_loss` and `final_loss`. Its test counterpart is reported.
        higher_is_better: by default, true only for a metric whose name ends in "accuracy".
        train_loss: stop each run when the problem's error is this low, so as to compare at equal
            training loss. A run that does not get there has failed.
        test_every: how often `train_loss` is tested; by default, 200 times in `steps`.
        record_every: how often the learning curves are recorded; by default, 20 times in `steps`.
        curve_rows: if a split has over twice this many rows, the curves use a fixed sample of so
            many from each. None uses all, as tuning and the reported figures always do.
        store, client, progress: as in `sweep`.
        show: whether to print the table.

    Returns:
        The tuned runs over `optimizer` and `seed`, as from `sweep`, with the variables that
        docs/own-model.md lists. `plots.comparison` draws it, and `optlab report` reads it.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"`problem` must be a Problem. If {problem!r} makes one, call it.")
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError("`optimizers` must be a dict such as {'adam': (ol.adam, axes)}.")
    steps, reported = checks.count("steps", steps), parse_seeds(seeds)
    tuning = _tuning_seeds(tuning_seeds, reported)
    metric, shown = _metrics(problem, metric)
    higher = metric.endswith("accuracy") if higher_is_better is None else bool(higher_is_better)
    if train_loss is not None:
        train_loss = checks.number("train_loss", train_loss, checks.NON_NEGATIVE)
        test_every = max(1, steps // _TESTS_A_RUN) if test_every is None else test_every
    record_every = max(1, steps // _RECORDS) if record_every is None else record_every
    if curve_rows is not None and not problem.exceeds(2 * checks.count("curve_rows", curve_rows)):
        curve_rows = None  # a sample would not repay compiling its program
    rules = Rules(None, train_loss, 1, test_every or 1, record_every, curve_rows)
    needed = {metric, "validation_loss", *problem.chance}
    entries = {
        str(name): (entry, None) if hasattr(entry, "update") or callable(entry) else tuple(entry)
        for name, entry in optimizers.items()
    }
    finals, trials = [], []
    with Engine(
        problem, {name: entry[0] for name, entry in entries.items()}, rules, client
    ) as engine:
        asked = {
            name: engine.trials(axes, tuning, steps, name) for name, (_, axes) in entries.items()
        }
        engine.check(*asked.values())
        folder = _folder(store)

        def run(stage: str, own: Trials, name: str, *key: Any, **options: Any) -> xr.Dataset:
            digest = hashlib.sha256(json.dumps([name, *key]).encode()).hexdigest()[:16]
            place, title = folder and folder / f"{stage}-{digest}", f"{name}, {stage}"
            runs = engine.advance(
                own, store=place, progress=progress and title, **options
            ).dataset()
            how = failure(runs, problem.chance)
            return runs.assign(failure=how, failed=how != "").squeeze("optimizer", drop=True)

        for own in asked.values():  # both stages run one optimizer's programs
            engine.expect(own, [(1, len(reported))])
        for name, own in asked.items():
            best = _tune(
                run("tuning", own, name, recorded=False, metrics=needed), own, metric, higher
            )
            tuned = dataclasses.replace(own.at([best.point]), seeds=reported)
            final = run("tuned", tuned, name, best.setting).isel(point=0, drop=True)
            numbers = {k: float(v) for k, v in best.setting.items() if isinstance(v, float)}
            described = {"setting": json.dumps(best.setting), "at_edge": ", ".join(best.at_edge)}
            finals.append(final.assign(numbers | described))
            trials.append(best.trials)

    names = xr.DataArray(list(entries), dims="optimizer")
    result = xr.concat(finals, names, data_vars="all", combine_attrs="drop")
    result = result.merge(xr.concat(trials, names, join="outer", fill_value={"trial_setting": ""}))
    result = result.assign_coords(versus=list(entries)).assign(_differences(result, shown, higher))
    result.attrs = {k: v for k, v in finals[0].attrs.items() if k != "fixed"} | results.stamp()
    result.attrs |= {"kind": "comparison", "metric": shown, "tuning_metric": metric}
    result.attrs |= {"higher_is_better": int(higher), "tuning_seeds": json.dumps(tuning.tolist())}
    result = results.mark_failures(result)
    if show:
        print(summary(result))
    return result
