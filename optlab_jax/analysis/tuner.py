"""Searches on the engine: one for each point of `over`, whose rounds run in the same tiles."""

import collections
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import xarray as xr

from optlab_jax import results
from optlab_jax.analysis import luck, search
from optlab_jax.analysis.failures import failure
from optlab_jax.analysis.objectives import Objective
from optlab_jax.analysis.search import Ask, Search, Told
from optlab_jax.analysis.spaces import Space
from optlab_jax.engine import trials as trial_tables
from optlab_jax.engine.axes import Axis, parse_grid
from optlab_jax.engine.engine import Engine
from optlab_jax.engine.groups import Member
from optlab_jax.engine.outcome import Outcome
from optlab_jax.engine.table import WAY
from optlab_jax.engine.trials import Steps, Trials
from optlab_jax.progress import Show

TUNING, TUNED = "tuning", "tuned"  # how the names of the stores of rounds begin


class Terms(NamedTuple):
    """What is the same for every optimizer."""

    objective: Objective
    budget: int
    search_seed: int
    tuning_seeds: np.ndarray  # those of the trials, then `search.SAFETY_SEEDS` more
    seeds: np.ndarray  # those that are reported
    folder: Path | None


class _Trial(NamedTuple):
    point: np.ndarray
    score: float
    failed: float
    steps: int


class Tuner:
    """One optimizer's. `name` is None if the engine has no dict of them."""

    def __init__(
        self, engine: Engine, name: str | None, space: Any, over: Any, steps: Steps
    ) -> None:
        self._engine, self._name, self._steps, self.space = engine, name, steps, Space(space)
        if not isinstance(over := {} if over is None else over, Mapping):
            raise TypeError("`over` must be a dict such as {'kappa': [10.0, 100.0]}.")
        axes, fixed = parse_grid(over)
        for both in {*self.space.sides, *self.space.fixed} & set(over):
            raise ValueError(f"`{both}` is in both the space and `over`. Take it out of one.")
        ends = {k: axis.values for k, (axis, _) in self.space.columns(self.space.corners()).items()}
        first = {name: values[:1] for name, values in ends.items()}
        given = {k: axis.values for k, axis in axes.items()} | fixed | self.space.fixed | first
        self._grid = engine.trials(given, 1, steps, name)  # with a point for each of `over`
        self._over = {name: axis.labels for name, axis in axes.items()}
        self._tried: list[dict[bytes, _Trial]] = [{} for _ in self._grid.steps]
        self._searches: list[Search] = []
        self._ways: collections.Counter[str] = collections.Counter()

    def __len__(self) -> int:
        return len(self._tried)

    @property
    def succeeded(self) -> bool:
        return any(each.succeeded for each in self._searches)

    def ways_of_failing(self) -> str:
        return ", ".join(f"{way}: {count} runs" for way, count in self._ways.most_common())

    def _trials(self, points: Mapping[int, np.ndarray], seeds: np.ndarray) -> Trials:
        """A table of these points of the space, at each of those of `over`."""
        owners = np.repeat(list(points), [len(own) for own in points.values()])
        columns = {
            k: (axis, self._grid.positions[k][owners]) for k, axis in self._grid.axes.items()
        }
        columns |= self.space.columns(np.concatenate(list(points.values())))
        axes: dict[str, Axis] = {name: axis for name, (axis, _) in columns.items()}
        positions = {name: at for name, (_, at) in columns.items()}
        # A table needs a column; without one, there is a single point.
        is_grid = not axes.keys() - {"optimizer"}
        trials = Trials(axes, positions, self._grid.fixed, seeds, self._grid.steps[owners], is_grid)
        return trial_tables.with_steps(trials, self._steps)

    def corners(self) -> Trials:
        """The settings that are likeliest to be refused."""
        corners = dict.fromkeys(range(len(self._tried)), self.space.corners())
        return self._trials(corners, np.arange(1))

    def expect(self, members: list[Member], terms: Terms) -> None:
        """Begin to compile the groups of the `corners`, each once for all rounds and the report."""
        most = len(terms.tuning_seeds) - search.SAFETY_SEEDS
        points, seeds = search.usual_round(self.space, terms.budget, most)
        rounds = terms.budget // (points * seeds)
        corners = len(self.space.corners())
        for member in members:
            own = len(np.unique(member.points // corners))  # points of `over`
            each = (-(-points * len(member.points) // corners), seeds)
            shapes = [*[each] * min(rounds, 16), (own, len(terms.seeds))]
            self._engine.expect(member, shapes, int(self._grid.steps.max()))

    def _run(
        self, stage: str, trials: Trials, key: object, terms: Terms, **options: Any
    ) -> tuple[xr.Dataset, Outcome]:
        digest = hashlib.sha256(json.dumps([self._name, key]).encode()).hexdigest()[:16]
        store = terms.folder and terms.folder / f"{stage}-{digest}"
        outcome = self._engine.advance(trials, store=store, **options)
        runs = outcome.dataset()
        runs = runs if self._name is None else runs.squeeze("optimizer", drop=True)
        runs = runs.expand_dims("point") if trials.is_grid else runs
        runs = runs.drop_vars([name for name, x in runs.coords.items() if "point" in x.dims])
        how = xr.full_like(runs["status"], "", "U10")
        for chance, points in _by_chance(outcome.members):
            how[points] = failure(runs.isel(point=points), chance).values
        return runs.assign(failure=how, failed=how != ""), outcome

    def _content(self, trials: Trials) -> list[Any]:
        """What names a round's store. So other rounds go beside it, and nothing is overwritten."""
        return [{k: trials.column(k).tolist() for k in trials.axes}, trials.steps.tolist()]

    def _round(self, asks: dict[int, Ask], terms: Terms, show: Show) -> Iterator[tuple[int, Told]]:
        """Run what these searches ask for, all on the same seeds."""
        (metric, _, higher), seeds = terms.objective, next(iter(asks.values())).seeds
        counts = [len(ask.points) for ask in asks.values()]
        shares = np.repeat([ask.share for ask in asks.values()], counts)
        whole = self._trials({i: ask.points for i, ask in asks.items()}, terms.tuning_seeds[seeds])
        trials = whole.cut(shares) if (shares < 1).any() else whole
        before = sum(each.spent for each in self._searches)
        total = terms.budget * len(self._searches)
        chance = {
            name
            for (member,) in [self._engine.check(whole)]
            for m in member
            for name in m.group.chance
        }
        runs, _ = self._run(
            TUNING,
            trials,
            # A grid's store can be extended by a later call.
            [metric, list(trials.axes) if self.space.is_grid else self._content(trials)],
            terms,
            recorded=False,
            metrics={metric, "validation_loss", *chance, *[WAY] * (metric == "steps")},
            progress=lambda done: show((before + done * shares.sum() * len(seeds)) / total),
        )
        values, is_whole = runs[metric].values.astype(float), (shares >= 1)[:, None]
        lost = (runs["status"].values == "diverged") | ~np.isfinite(values)
        failed = lost | runs["failed"].values & is_whole
        self._ways.update(way or f"{metric} not finite" for way in runs["failure"].values[failed])
        scores, short = -values if higher else values, failed
        if metric == "steps":  # an unfinished run is scored by how far it got
            short = runs["status"].values != "converged"
            way = np.nan_to_num(runs[WAY].values).clip(1e-3, 0.99)
            scores = np.where(short, np.maximum(values, 1) / way, values)
        told = Told(
            np.where(lost if metric == "steps" else failed, np.inf, scores),
            short,
            np.minimum(shares[:, None], runs["steps"].values / np.maximum(whole.steps, 1)[:, None])
            if metric == "steps" or "atol" in runs.attrs or "tol" in runs.attrs
            else np.broadcast_to(shares[:, None], values.shape),
            runs.get("validation_loss", runs["final_loss"]).values,
        )
        for (i, ask), rows in zip(asks.items(), _ranges(counts), strict=True):
            for point, row in zip(ask.points, rows, strict=True):
                share = failed[row].mean()
                if seeds.start == 0 or share:
                    score = np.nan if share else values[row].mean()
                    self._tried[i][point.tobytes()] = _Trial(point, score, share, trials.steps[row])
            yield i, Told(*(x[rows] for x in told))

    def search(self, terms: Terms, show: Show) -> Iterator[None]:
        """Take all searches to their end, with a pause after each round."""
        most, timed = (
            len(terms.tuning_seeds) - search.SAFETY_SEEDS,
            terms.objective.metric == "steps",
        )
        self._searches = [
            Search(self.space, terms.budget, most, timed, terms.search_seed) for _ in self._tried
        ]
        going = dict(enumerate(each.run() for each in self._searches))
        answers: dict[int, Any] = dict.fromkeys(going)
        while answers:
            by_seeds: dict[range, dict[int, Ask]] = {}
            with threadpoolctl.threadpool_limits(1):  # for small matrices, more threads only spin
                for i, told in sorted(answers.items()):
                    try:
                        ask = going[i].send(told)
                    except StopIteration:
                        continue
                    by_seeds.setdefault(ask.seeds, {})[i] = ask
            answers = dict(x for asks in by_seeds.values() for x in self._round(asks, terms, show))
            yield

    def _folded(self, data: xr.Dataset) -> xr.Dataset:
        """With the dimensions of `over` in the place of `point`."""
        shape = [len(labels) for labels in self._over.values()]
        places = np.arange(len(self._tried)).reshape(shape)
        return data.isel(point=xr.DataArray(places, self._over, list(self._over)))

    def tried(self) -> xr.Dataset:
        """The trials so far, each at its longest run."""
        each = [list(own.values()) for own in self._tried]
        filled = np.arange(max(map(len, each))) < np.array([*map(len, each)])[:, None]
        flat = [trial for own in each for trial in own]
        points = np.array([t.point for t in flat]).reshape(len(flat), len(self.space.sides))
        columns = _setting_columns(self.space, points) | {
            name: np.array([getattr(t, name) for t in flat], float)
            for name in ("score", "failed", "steps")
        }
        variables = {
            f"trial_{k}": (("point", "trial"), _spread(x, filled)) for k, x in columns.items()
        }
        data = xr.Dataset(variables, {"trial": np.arange(filled.shape[1])})
        return self._folded(data.assign(spent=("point", [each.spent for each in self._searches])))

    def report(self, terms: Terms, show: Show) -> xr.Dataset:
        """The runs at each best setting. Where every trial failed, at the least bad, unnamed."""
        points = np.array([each.points[each.best] for each in self._searches])
        named = np.array([each.succeeded for each in self._searches])
        trials = self._trials(dict(enumerate(points[:, None])), terms.seeds)
        runs, _ = self._run(TUNED, trials, self._content(trials), terms, progress=show)
        edges = np.array([", ".join(self.space.at_edge(point)) for point in points])
        best = _setting_columns(self.space, points) | {"at_edge": edges}
        best["luck"] = np.array([luck.of(each) for each in self._searches])
        variables = {name: ("point", _spread(x[named], named)) for name, x in best.items()}
        for name in runs.data_vars.keys() & variables.keys():
            raise ValueError(f"The result would have two things named {name!r}. Rename one.")
        return results.mark_failures(self._folded(runs.assign(variables)).merge(self.tried()))


def _ranges(counts: list[int]) -> list[np.ndarray]:
    return np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])


def _by_chance(members: list[Member]) -> list[tuple[dict[str, float], np.ndarray]]:
    """The points of groups that have the same levels of chance."""
    found: dict[tuple[tuple[str, float], ...], list[np.ndarray]] = {}
    for member in members:
        found.setdefault(tuple(member.group.chance.items()), []).append(member.points)
    return [(dict(chance), np.concatenate(points)) for chance, points in found.items()]


def _setting_columns(space: Space, points: np.ndarray) -> dict[str, np.ndarray]:
    labels = space.labels(points)
    each = ({name: x[i].item() for name, x in labels.items()} for i in range(len(points)))
    return labels | {"setting": np.array([json.dumps(setting) for setting in each], str)}


def _spread(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """`values` at the places that are true, with NaN or "" at the others."""
    if where.all():
        return values.reshape(where.shape)
    spread = (
        np.zeros(where.shape, values.dtype)
        if values.dtype.kind == "U"
        else np.full(where.shape, np.nan)
    )
    spread[where] = values
    return spread
