"""One optimizer's searches on the engine: one for each point of `over`, all in the same tiles."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import threadpoolctl

from optlab_jax.analysis import findings
from optlab_jax.analysis.evidence import Told
from optlab_jax.analysis.failures import failure
from optlab_jax.analysis.objectives import Objective
from optlab_jax.analysis.search import SAFETY_SEEDS, Ask, Search
from optlab_jax.analysis.spaces import Space
from optlab_jax.engine.axes import parse_grid
from optlab_jax.engine.engine import Engine
from optlab_jax.engine.groups import Member
from optlab_jax.engine.table import WAY
from optlab_jax.engine.trials import Steps, Trials, with_steps
from optlab_jax.importing import preload
from optlab_jax.progress import Show

if TYPE_CHECKING:
    import xarray as xr

TUNING, TUNED = "tuning", "tuned"  # how the names of the stores of rounds begin


class Terms(NamedTuple):
    """What is the same for every optimizer."""

    objective: Objective
    budget: int
    thrifty: bool  # whether a search may leave some of it unspent
    search_seed: int
    tuning_seeds: np.ndarray  # those of the trials, then `SAFETY_SEEDS` more
    seeds: np.ndarray  # those that are reported
    folder: Path | None

    @property
    def trial_seeds(self) -> int:
        """How many of the `tuning_seeds` are those of the trials."""
        return len(self.tuning_seeds) - SAFETY_SEEDS


class Tuner:
    """`name` is None if the engine has no dict of optimizers. A `place` is a point of `over`."""

    def __init__(
        self, engine: Engine, name: str | None, space: Any, over: Any, steps: Steps
    ) -> None:
        self._engine, self._name, self._steps, self.space = engine, name, steps, Space(space)
        if not isinstance(over := {} if over is None else over, Mapping):
            raise TypeError("`over` must be a dict such as {'kappa': [10.0, 100.0]}.")
        for both in {*self.space.sides, *self.space.fixed} & set(over):
            raise ValueError(f"`{both}` is in both the space and `over`. Take it out of one.")
        axes, fixed = parse_grid(over)
        first = self.space.columns(self.space.corners()[:1])
        given = {k: axis.values for k, axis in axes.items()} | fixed | self.space.fixed
        given |= {k: [axis.values[at[0]]] for k, (axis, at) in first.items()}
        self._grid = engine.trials(given, 1, steps, name)  # with a point for each place
        self.over = {name: axis.labels for name, axis in axes.items()}
        self.places = len(self._grid.steps)
        self._tried: list[dict[bytes, findings.Trial]] = [{} for _ in range(self.places)]
        self._ways: collections.Counter[str] = collections.Counter()

    def _trials(self, points: Mapping[int, np.ndarray], seeds: np.ndarray) -> Trials:
        """A table of some points of the space for each of some places."""
        grid, places = self._grid, np.repeat(list(points), [len(own) for own in points.values()])
        columns = {name: (axis, grid.positions[name][places]) for name, axis in grid.axes.items()}
        columns |= self.space.columns(np.concatenate(list(points.values())))
        axes, positions = ({name: pair[i] for name, pair in columns.items()} for i in (0, 1))
        is_grid = not columns.keys() - {"optimizer"}  # a table needs a column
        trials = Trials(axes, positions, grid.fixed, seeds, grid.steps[places], is_grid)  # type: ignore[arg-type]
        return with_steps(trials, self._steps)

    def corners(self) -> Trials:
        """The settings that are likeliest to be refused."""
        return self._trials(dict.fromkeys(range(self.places), self.space.corners()), np.arange(1))

    def begin(self, members: list[Member], terms: Terms) -> None:
        """Start to compile the groups of the `corners`, each once for all rounds and the report."""
        self._terms = terms
        timed, noisy = terms.objective.timed, any(member.group.is_noisy for member in members)
        given = terms.budget, terms.trial_seeds, timed, terms.search_seed, noisy, terms.thrifty
        self._searches = [Search(self.space, *given) for _ in range(self.places)]
        self._chances = {name for member in members for name in member.group.chance}
        (points, seeds), corners = self._searches[0].usual_round, len(self.space.corners())
        rounds = min(16, terms.budget // (points * seeds)) if self.space.sides else 0
        for member in members:
            each = -(-points * len(member.points) // corners), seeds
            last = len(np.unique(member.points // corners)), len(terms.seeds)
            self._engine.expect(member, [*[each] * rounds, last], int(self._grid.steps.max()))

    def _run(self, stage: str, trials: Trials, key: object = None, **options: Any) -> xr.Dataset:
        """Over `point` and `seed`. Without a `key`, its store is named for what it holds."""
        store = None
        if self._terms.folder is not None:
            key = key or [
                {k: trials.column(k).tolist() for k in trials.axes},
                trials.steps.tolist(),
            ]
            named = json.dumps([self._name, self._terms.objective.metric, key])
            store = (
                self._terms.folder / f"{stage}-{hashlib.sha256(named.encode()).hexdigest()[:16]}"
            )
        outcome = self._engine.advance(trials, store=store, **options)
        runs = outcome.dataset()
        runs = runs if self._name is None else runs.squeeze("optimizer", drop=True)
        runs = runs.expand_dims("point") if trials.is_grid else runs
        runs = runs.drop_vars([name for name, x in runs.coords.items() if "point" in x.dims])
        by_chance: dict[tuple[tuple[str, float], ...], list[int]] = collections.defaultdict(list)
        for member in outcome.members:
            by_chance[*member.group.chance.items()].extend(member.points)
        how = np.zeros(runs["status"].shape, "U10")
        for chance, points in by_chance.items():
            how[points] = failure(runs.isel(point=points), dict(chance))
        dims = runs["status"].dims
        return runs.assign(failure=(dims, how), failed=(dims, how != ""))

    def _round(self, asks: Mapping[int, Ask], show: Show) -> Iterator[tuple[int, Told]]:
        """Run what the searches at these places ask for, all on the same seeds."""
        terms, seeds = self._terms, next(iter(asks.values())).seeds
        counts = [len(ask.points) for ask in asks.values()]
        shares = np.repeat([ask.share for ask in asks.values()], counts)
        whole = self._trials({i: ask.points for i, ask in asks.items()}, terms.tuning_seeds[seeds])
        trials = whole.cut(shares) if (shares < 1).any() else whole
        before, work = sum(search.spent for search in self._searches), shares.sum() * len(seeds)
        metrics = {terms.objective.metric, "validation_loss", *self._chances}
        runs = self._run(
            TUNING,
            trials,
            self._searches[0].is_exhaustive and "a grid, which a later call may extend",
            recorded=False,
            metrics=metrics | {WAY} if terms.objective.timed else metrics,
            progress=lambda done: show((before + done * work) / (terms.budget * self.places)),
        )
        values = runs[terms.objective.metric].values.astype(float)
        told, failed = _judged(runs, terms.objective, shares, whole.steps)
        self._ways.update(
            way or "a score that is not finite" for way in runs.failure.values[failed]
        )
        tests_safety = seeds.start >= terms.trial_seeds
        each = np.split(np.arange(len(shares)), np.cumsum(counts)[:-1])
        for (place, ask), rows in zip(asks.items(), each, strict=True):
            for point, row in zip(ask.points, rows, strict=True):
                share = failed[row].mean()
                if share or not tests_safety:
                    score = np.nan if share else values[row].mean()
                    trial = findings.Trial(point, score, share, trials.steps[row])
                    self._tried[place][point.tobytes()] = trial
            yield place, Told(*(x[rows] for x in told))

    def search(self, show: Show) -> Iterator[None]:
        """Take all searches to their end, with a pause after each round."""
        if not self._searches[0].is_exhaustive:
            preload("scipy.stats", "sklearn.gaussian_process")
        going = [search.run() for search in self._searches]
        answers: dict[int, Any] = dict.fromkeys(range(self.places))
        while answers:
            by_seeds: dict[range, dict[int, Ask]] = {}
            with threadpoolctl.threadpool_limits(1):  # for small matrices, more threads only spin
                for place, told in sorted(answers.items()):
                    with contextlib.suppress(StopIteration):
                        ask = going[place].send(told)
                        by_seeds.setdefault(ask.seeds, {})[place] = ask
            answers = dict(told for asks in by_seeds.values() for told in self._round(asks, show))
            yield

    @property
    def succeeded(self) -> bool:
        return any(search.succeeded for search in self._searches)

    def ways_of_failing(self) -> str:
        return ", ".join(f"{way} in {count} runs" for way, count in self._ways.most_common())

    def tried(self) -> xr.Dataset:
        """The trials so far, each at its longest run."""
        data = findings.trials(self._searches, [own.values() for own in self._tried])
        return findings.folded(data, self.over)

    def report(self, show: Show) -> xr.Dataset:
        """The runs at each best setting, or at the least bad where every trial failed."""
        points = {place: search.point[None] for place, search in enumerate(self._searches)}
        runs = self._run(TUNED, self._trials(points, self._terms.seeds), progress=show)
        runs = findings.folded(runs.assign(findings.best(self._searches)), self.over)
        return runs.assign(self.tried())


def _judged(
    runs: xr.Dataset, objective: Objective, shares: np.ndarray, steps: np.ndarray
) -> tuple[Told, np.ndarray]:
    """What to tell of runs that had these shares of these steps, and which of them truly failed."""
    values, status = runs[objective.metric].values.astype(float), runs["status"].values
    lost = (status == "diverged") | ~np.isfinite(values)
    allowed = shares[:, None]
    failed = lost | runs["failed"].values & (allowed >= 1)  # a short run may yet learn
    taken = runs["steps"].values / np.maximum(steps, 1)[:, None]
    used = np.where(status == "converged", np.minimum(taken, allowed), allowed)
    tie_break = runs.get("validation_loss", runs["final_loss"]).values
    if not objective.timed:
        scores = np.where(failed, np.inf, -values if objective.higher_is_better else values)
        return Told(scores, failed, used, tie_break), failed
    # An unfinished run is scored by how long it would take at its pace.
    unfinished, way = status != "converged", np.nan_to_num(runs[WAY].values).clip(1e-3, 0.99)
    scores = np.where(lost, np.inf, np.where(unfinished, np.maximum(values, 1) / way, values))
    return Told(scores, unfinished, used, tie_break), failed
