"""One search: it asks for runs, is told their scores, and knows nothing of what they compute.

Short runs of many Sobol points find where to look. Only whole runs are then believed, since the
settings that lead early are often not those that win. A model of their scores chooses each next
round. All trials share their seeds, so that settings differ by more than luck.
"""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from optlab_jax.analysis.spaces import Space
from optlab_jax.analysis.surrogate import Surrogate

_SHORT = 1 / 12  # of a whole run
_SHORT_RUNS = 2, 256  # for each run of the budget, and at most
_ROUND = 4  # the fewest trials in one
_TRIALS = 8  # where runs are cheap, at most so many whole trials for each run of the budget
_PATIENCE = 2  # where steps are the score, a run is cut off at so many times the best one's
_CANDIDATES = 256
SAFETY_SEEDS = 8  # on which a setting beside divergence must survive a short run


class Ask(NamedTuple):
    points: np.ndarray
    share: float  # of a whole run
    seeds: range  # positions among the tuning seeds


class Told(NamedTuple):
    """Each is over the points and the seeds."""

    scores: np.ndarray  # lower is better; inf where it is no guide
    failed: np.ndarray
    used: np.ndarray  # the share of a whole run that it took
    tie_break: np.ndarray


type Asking[T] = Generator[Ask, Told, T]


def default_budget(space: Space, seeds: int, timed: bool) -> int:
    """A grid is tried whole, on all the seeds."""
    if space.is_grid:
        return space.combinations * seeds * bool(space.sides)
    return (8 + 4 * len(space.sides)) * (1 + timed)


def usual_round(space: Space, budget: int, seeds: int) -> tuple[int, int]:
    """How many points and seeds most rounds have."""
    if space.is_grid and space.combinations <= budget:
        return space.combinations, min(seeds, budget // space.combinations)
    return _ROUND, 1


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """From each of `a` to the nearest of `b`."""
    return np.linalg.norm(a[:, None] - b, axis=-1).min(axis=1, initial=np.inf)


class Search:
    """`seeds` is the most that a trial gets. If it is `timed`, its score is a run's steps."""

    def __init__(self, space: Space, budget: int, seeds: int, timed: bool, seed: int) -> None:
        self.space, self._budget, self._seeds, self._timed = space, budget, seeds, timed
        self._rng, self.spent = np.random.default_rng(seed), 0.0
        self.points = self._diverged = np.zeros((0, len(space.sides)))
        self.told: Told | None = None  # of the `points`, which are the whole trials
        self.best: int | None = None  # which of them; it may have failed, if all have
        self._early: Surrogate | None = None

    @property
    def is_exhaustive(self) -> bool:
        return self.space.is_grid and self.space.combinations <= self._budget

    @property
    def succeeded(self) -> bool:
        """Whether the best trial has a run that did not fail, or there was nothing to choose."""
        return self.told is None or not self.told.failed[self.best].all()

    def run(self) -> Asking[None]:
        if not self.space.sides:
            self.points, self.best = self.space.corners(), 0
        elif self.is_exhaustive:
            yield from self._try(
                self.space.corners(), usual_round(self.space, self._budget, self._seeds)[1]
            )
            self.best = int(self._ranking()[0])
        else:
            yield from self._explore()

    def _ask(self, points: np.ndarray, share: float, seeds: range) -> Asking[Told]:
        told = yield Ask(points, share, seeds)
        self.spent += float(told.used.sum())
        return told

    def _try(self, points: np.ndarray, seeds: int, share: float = 1.0) -> Asking[None]:
        told = yield from self._ask(points, share, range(seeds))
        self.points = np.concatenate([self.points, points])
        self.told = (
            Told(*map(np.concatenate, zip(self.told, told, strict=True))) if self.told else told
        )

    def _ranking(self, scores: np.ndarray | None = None) -> np.ndarray:
        """The whole trials: those with the fewest failed runs first, and then by their score."""
        assert self.told
        own, failed, _, tie_break = (x.mean(axis=1) for x in self.told)
        return np.lexsort((tie_break, own if scores is None else scores, failed))

    def _fresh(self, points: np.ndarray) -> np.ndarray:
        """Those of these that are inside the space and have had no whole trial, each once."""
        points = np.concatenate([self.points, self.space.snapped(points)])
        first = np.sort(np.unique(points, axis=0, return_index=True)[1])
        return points[first[first >= len(self.points)]]

    def _sobol(self, count: int) -> np.ndarray:
        from scipy.stats import qmc

        sampler = qmc.Sobol(len(self.space.sides), rng=self._rng)
        return self._fresh(sampler.random_base2(math.ceil(math.log2(count))))[:count]

    def _share(self, told: Told | None) -> float:
        """How much of a whole run a trial may take."""
        if not self._timed or told is None or told.failed.any(axis=1).all():
            return 1.0
        return min(1.0, _PATIENCE * told.used.max(axis=1)[~told.failed.any(axis=1)].min() + 1e-9)

    def _screen(self) -> Asking[tuple[np.ndarray, float]]:
        """The points that are worth a whole run, best first, and the share that they may take."""
        count = min(_SHORT_RUNS[0] * self._budget, _SHORT_RUNS[1])
        points = self._sobol(count)
        if self._budget <= _ROUND:
            return points, 1.0
        told = yield from self._ask(points, _SHORT, range(1))
        scores = told.scores[:, 0]
        sound = np.isfinite(scores)
        self._diverged = points[~sound]
        if sound.sum() > 2:
            self._early = Surrogate(self.space.features(points[sound]), scores[sound])
        leaders = points[np.argsort(scores, kind="stable")[: max(1, (sound.sum() + 1) // 2)]]
        # The leader, then each time the good one that is furthest from those before it.
        order, features = [0], self.space.features(leaders)
        while len(order) < len(leaders):
            worth = np.linspace(1, 0.3, len(leaders)) * _distances(features, features[order])
            order.append(int(worth.argmax()))
        return leaders[order], self._share(told)

    def _explore(self) -> Asking[None]:
        points, share = yield from self._screen()
        most = _TRIALS * default_budget(self.space, 1, False)
        seeds = int(np.clip((self._budget - self.spent) / share // most, 1, self._seeds))
        while len(self.points) < max(most, self._budget // seeds):
            reserved = SAFETY_SEEDS * _SHORT * self._is_beside_divergence()
            affordable = int((self._budget - self.spent - reserved) / (share * seeds) + 1e-6)
            usual = max(
                _ROUND,
                _ROUND * round(math.sqrt(min(affordable + len(self.points), 4 * most)) / _ROUND),
            )
            if (count := min(affordable, usual)) < 1:
                break
            if not len(points := self._propose(count) if self.told else points[:count]):
                break
            yield from self._try(points, seeds, share)
            share = self._share(self.told)
        yield from self._choose()

    def _features(self, points: np.ndarray) -> np.ndarray:
        """With the score of a short run, which sums up settings that act together."""
        features = self.space.features(points)
        if self._early is None or not EARLY:
            return features
        return np.column_stack([features, EARLY * self._early.mean(features)])

    def _model(self) -> tuple[Surrogate, np.ndarray] | None:
        """Of the whole trials, and its smoothed score for each."""
        assert self.told
        scores, features = self.told.scores.mean(axis=1), self._features(self.points)
        if not (sound := np.isfinite(scores)).any():
            return None
        model = Surrogate(features[sound], scores[sound])
        return model, np.where(sound, model.mean(features), np.inf)

    def _sound_and_lost(self) -> tuple[np.ndarray, np.ndarray]:
        """The features of the whole trials that have a score, and of all that had none."""
        assert self.told
        sound = np.isfinite(self.told.scores).all(axis=1)
        lost = np.concatenate([self.points[~sound], self._diverged])
        return self.space.features(self.points[sound]), self.space.features(lost)

    def _propose(self, count: int) -> np.ndarray:
        if (fitted := self._model()) is None:
            return self._sobol(count)
        model, smoothed = fitted
        elite = self.points[self._ranking()[: 4 + 2 * len(self.space.sides)]]
        shape, rng = (_CANDIDATES // 2, elite.shape[1]), self._rng
        centres = elite[np.minimum(rng.geometric(0.5, (2, shape[0])), len(elite)) - 1]
        # Steps of every length, and steps between good trials, which follow a valley.
        anywhere = rng.normal(size=shape) * 10 ** rng.uniform(-2.3, -0.5, (shape[0], 1))
        along = np.subtract(*rng.choice(elite, (2, shape[0]))) * rng.uniform(0, 1, (shape[0], 1))
        along += 0.2 * rng.normal(size=shape) * np.linalg.norm(along, axis=1, keepdims=True)
        moved = np.concatenate(centres + np.array([anywhere, along]))
        switched = (self.space.counts > 0) & (rng.random(moved.shape) < 0.2)
        if not len(points := self._fresh(np.where(switched, rng.random(moved.shape), moved))):
            return points
        features = self.space.features(points)
        to_sound, to_lost = (_distances(features, x) for x in self._sound_and_lost())
        safe = 1 / (1 + (to_sound / to_lost.clip(1e-12)) ** 2)
        return points[model.promising(self._features(points), safe, smoothed.min(), count)]

    def _is_beside_divergence(self) -> bool:
        """Whether a trial that diverged is among the best one's neighbours."""
        if self.told is None or np.isinf(self.told.scores[best := self._ranking()[0]]).any():
            return False
        here = self.space.features(self.points[[best]])
        sound, lost = (np.sort(_distances(x, here)) for x in self._sound_and_lost())
        return bool(len(lost) and lost[0] <= sound[: 2 + 2 * here.shape[1]][-1])

    def _choose(self) -> Asking[None]:
        """The best by the model, which sees through noise, unless it diverges on other seeds."""
        fitted = None if self._timed else self._model()
        ranking = self._ranking(fitted and fitted[1])
        self.best = int(ranking[0])
        if not self._is_beside_divergence():
            return
        sound, lost = self.space.features(self.points), self._sound_and_lost()[1]
        clearance, seeds = _distances(sound, lost), range(self._seeds, self._seeds + SAFETY_SEEDS)
        assert self.told
        ranking = ranking[~self.told.failed.any(axis=1)[ranking]]
        while len(ranking):
            self.best = int(ranking[0])
            if self.spent + SAFETY_SEEDS * _SHORT > self._budget + 1e-6:
                return
            told = yield from self._ask(self.points[[self.best]], _SHORT, seeds)
            if np.isfinite(told.scores).all():
                return
            ranking = ranking[clearance[ranking] > 2 * clearance[self.best]]


EARLY = 0.15
