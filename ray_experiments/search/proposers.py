"""Proposes new points for a search with a budget: evenly at first, and then from its results."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from scipy.stats import qmc

from ray_experiments.core.axes import compute_fraction, get_choices
from ray_experiments.core.space import Point
from ray_experiments.search.space import SearchSpace
from ray_experiments.search.surrogate import GaussianProcess, normalize_losses, select_training_rows

DRAWS_PER_POINT = 16  # before a space counts as exhausted
SOBOL_BLOCK_SIZE = 256
MAX_BATCH_SIZE = 128  # the points that are chosen together
POOL_RATIO = 4  # random points for each one chosen. A larger pool overfits the model's errors.
ELITE_SHARE, MIN_ELITE_COUNT = 0.2, 4  # of the observed points, around which the pool is drawn
MIN_SPREAD = 0.05  # the pool's smallest standard deviation on an axis
EXPLORATION = 1.0  # in standard deviations


class LossModel:
    """Estimates full-length losses from paused and full-length runs together.

    One Gaussian process is fitted to the paused runs. Its estimate is the prior mean of a second,
    for the full-length runs, which thus learns where early scores mislead.

    Args:
        vectors: All points of the search, in the unit cube.
        early, full: The indices of the points with paused runs and with full-length runs.
        early_losses, full_losses: Their losses, as (tasks, len(indices)).
        run_counts: The number of runs in each of `full_losses`.

    Attributes:
        observed: The indices of the points that have either loss.
        estimates: Each point's estimated loss, or infinity if it is not observed.
    """

    def __init__(
        self,
        space: SearchSpace,
        vectors: np.ndarray,
        early: np.ndarray,
        early_losses: np.ndarray,
        full: np.ndarray,
        full_losses: np.ndarray,
        run_counts: np.ndarray,
    ) -> None:
        self.vectors, self.observed = vectors, np.union1d(early, full)
        self.estimates = np.full(len(vectors), np.inf)
        self.estimates[self.observed] = 0
        self._processes: list[GaussianProcess] = []
        self.is_categorical = np.array(
            [bool(get_choices(axis)) for axis in space.free_axes.values()]
        )
        levels = (early, early_losses, np.ones(len(early))), (full, full_losses, run_counts)
        for indices, losses, counts in levels:
            if not len(indices):
                continue
            process = GaussianProcess(
                vectors[indices],
                normalize_losses(losses),
                counts,
                self.is_categorical,
                self.estimates[indices],
            )
            others = np.setdiff1d(self.observed, indices)
            self.estimates[others] += process.predict(vectors[others])[0]
            self.estimates[indices] = process.estimates
            self._processes.append(process)

    def select_batch(self, vectors: np.ndarray, count: int) -> list[int]:
        """Return the indices of `count` promising and diverse points among the new `vectors`."""
        first, *others = self._processes
        corrections = sum((other.predict(vectors)[0] for other in others), np.zeros(len(vectors)))
        return first.select_batch(vectors, corrections, count, EXPLORATION)


class Proposer:
    """Proposes the points of a scrambled Sobol sequence, whatever the results.

    A proposal depends only on the arguments of `propose_points` and on the space's seed.
    """

    def __init__(self, space: SearchSpace) -> None:
        self.space = space

    def propose_points(
        self, count: int, known_keys: Iterable[int], model: LossModel | None
    ) -> list[Point]:
        """Return `count` distinct new points, or fewer if the space is exhausted.

        Args:
            known_keys: The first task's keys of the points that the search already has.
        """
        seen_keys, points = set(known_keys), list[Point]()
        candidates = self._iterate_even_points(DRAWS_PER_POINT * (len(seen_keys) + count))
        if model is not None and self.space.free_axes:
            rng = np.random.default_rng([*self.space.entropy, len(seen_keys)])
            guided = self._iterate_guided_points(count, seen_keys, model, rng)
            candidates = itertools.chain(guided, candidates)
        while len(points) < count and (point := next(candidates, None)) is not None:
            if (key := self._compute_key(point)) not in seen_keys:
                seen_keys.add(key)
                points.append(point)
        return points

    def _iterate_guided_points(
        self, count: int, seen_keys: set[int], model: LossModel, rng: np.random.Generator
    ) -> Iterator[Point]:
        """Yield about `count` points that the results suggest. `seen_keys` grows meanwhile."""
        yield from ()

    def _iterate_even_points(self, max_draws: int) -> Iterator[Point]:
        if self.space.free_axes:
            engine = qmc.Sobol(len(self.space.free_axes), rng=self.space.entropy)
            for _ in range(math.ceil(max_draws / SOBOL_BLOCK_SIZE)):
                points = map(self.space.decode_point, engine.random(SOBOL_BLOCK_SIZE))
                yield from (point for point in points if point is not None)
        # Constraints may leave so little of the cube that only rejection sampling finds it.
        yield from self.space.draw_points(2 * max_draws // DRAWS_PER_POINT)

    def _compute_key(self, point: Point) -> int:
        return int(self.space.compute_keys([point])[0, 0])


class GaussianProcessProposer(Proposer):
    """Chooses, from a random pool near the best points, those with the best confidence bounds."""

    def _iterate_guided_points(
        self, count: int, seen_keys: set[int], model: LossModel, rng: np.random.Generator
    ) -> Iterator[Point]:
        for start in range(0, count, MAX_BATCH_SIZE):
            batch_size = min(count - start, MAX_BATCH_SIZE)
            pool: dict[int, tuple[Point, np.ndarray]] = {}
            for drawn in _draw_near_elites(model, POOL_RATIO * batch_size, rng):
                point = self.space.decode_point(drawn)
                if point is None or (key := self._compute_key(point)) in seen_keys:
                    continue
                if (vector := self.space.encode_point(point)) is not None:
                    pool[key] = point, vector
            if pool:
                points, vectors = zip(*pool.values(), strict=True)
                yield from (points[i] for i in model.select_batch(np.array(vectors), batch_size))


def _draw_near_elites(model: LossModel, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw unit vectors around random weighted means of the points with the best estimates.

    As in the cross-entropy method, averaging cancels the luck of single points. A category is
    copied from one of those points, or at times drawn anew.
    """
    elite_count = max(MIN_ELITE_COUNT, int(ELITE_SHARE * len(model.observed)))
    order = np.argsort(model.estimates[model.observed], kind="stable")
    elites = model.vectors[model.observed[order[: min(elite_count, MAX_BATCH_SIZE)]]]
    elites = np.where(np.isnan(elites), rng.random(elites.shape), elites)
    centers = rng.dirichlet(np.full(len(elites), 0.5), count) @ elites
    spreads = np.maximum(elites.std(axis=0), MIN_SPREAD) * rng.uniform(0.3, 1.2, (count, 1))
    numbers = 1 - np.abs(1 - np.abs(rng.normal(centers, spreads)))  # reflected at 0 and 1
    is_redrawn = rng.random(centers.shape) < 1 / (1 + max(centers.shape[1], MIN_ELITE_COUNT))
    categories = np.where(is_redrawn, rng.random(centers.shape), rng.choice(elites, count))
    return np.where(model.is_categorical, categories, numbers).clip(0, 1 - 1e-9)


class TpeProposer(Proposer):
    """Optuna's tree-structured Parzen estimator, fitted to the model's estimates."""

    def _iterate_guided_points(
        self, count: int, seen_keys: set[int], model: LossModel, rng: np.random.Generator
    ) -> Iterator[Point]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        trials = []
        for index in model.observed[select_training_rows(model.estimates[model.observed])]:
            pairs = zip(self._distributions, model.vectors[index].tolist(), strict=True)
            params = {name: value for name, value in pairs if not math.isnan(value)}
            distributions = {name: self._distributions[name] for name in params}
            trials.append(
                optuna.create_trial(
                    params=params, distributions=distributions, value=model.estimates[index]
                )
            )
        for start in range(0, count, MAX_BATCH_SIZE):
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=int(rng.integers(2**32)))
            study = optuna.create_study(sampler=sampler)
            study.add_trials(trials)
            for _ in range(min(count - start, MAX_BATCH_SIZE)):
                params = study.ask(self._distributions).params
                vector = [min(params[name], 1 - 1e-9) for name in self._distributions]
                if (point := self.space.decode_point(vector)) is not None:
                    yield point

    @cached_property
    def _distributions(self) -> dict:
        from optuna.distributions import CategoricalDistribution, FloatDistribution

        return {
            name: CategoricalDistribution([compute_fraction(axis, choice) for choice in choices])
            if (choices := get_choices(axis))
            else FloatDistribution(0, 1)
            for name, axis in self.space.free_axes.items()
        }


PROPOSERS: dict[str | None, type[Proposer]] = {
    None: GaussianProcessProposer,
    "random": Proposer,
    "optuna": TpeProposer,
}
