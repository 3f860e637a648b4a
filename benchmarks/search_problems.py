"""The problems of the search benchmark: tabulated, synthetic and live learning curves."""

import functools
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from benchmarks.search_methods import CHECKPOINT_COUNT, MAX_RUNS, Vector
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Instance
from ray_experiments.core.work import RunBatch, WorkerContext
from ray_experiments.runner import load_plans
from ray_experiments.search.space import SearchSpace

FRESH_RUNS = 5
AXIS_COUNT = 6
REFERENCE_POINT_COUNT = 2048


class Bowl:
    """A random quadratic over the unit cube, whose axes differ in importance and interact."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.center = rng.uniform(0.15, 0.85, AXIS_COUNT)
        mixing = np.eye(AXIS_COUNT) + 0.3 * rng.normal(size=(AXIS_COUNT, AXIS_COUNT))
        self._matrix = mixing * 0.7 ** np.arange(AXIS_COUNT)
        self.reference_points = rng.random((REFERENCE_POINT_COUNT, AXIS_COUNT))

    def compute_height(self, vectors: np.ndarray | Vector) -> np.ndarray:
        return (((vectors - self.center) @ self._matrix.T) ** 2).sum(axis=-1)


class TableProblem:
    """A table of (configurations, seeds, checkpoints), which has no parameter values.

    Each new point gets the next configuration of a random order, so no model can predict it.
    A score is 0 for the mean configuration and 1 for the best.
    """

    axis_count = AXIS_COUNT

    def __init__(self, table: np.ndarray, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._table = table[:, self._rng.permutation(table.shape[1])].astype(float)
        self._means = self._table[:, :, -1].mean(axis=1)
        self._order = self._rng.permutation(len(table))
        self._rows: dict[Vector, int] = {}

    def iterate_curve(self, vector: Vector, run: int) -> Iterator[float]:
        if vector not in self._rows:
            self._rows[vector] = self._order[len(self._rows) % len(self._order)]
        return iter(self._table[self._rows[vector], run].tolist())

    def score_winner(self, vector: Vector) -> float:
        fresh, means = self._table[self._rows[vector], MAX_RUNS:, -1].mean(), self._means
        return (fresh - means.mean()) / (means.max() - means.mean())


class SyntheticProblem:
    """Saturating curves whose limit is a smooth bump, with normal noise for each seed and row.

    A score is 0 for the mean point and 1 for the best.

    Args:
        noise: The standard deviation between seeds. The best limit is 1.
        has_slow_starts: Whether the first axis also sets the speed of learning, as a learning rate
            does, so that early returns favor other points than final ones.
    """

    axis_count = AXIS_COUNT

    def __init__(self, noise: float, has_slow_starts: bool, seed: int) -> None:
        self._noise, self._has_slow_starts, self._seed = noise, has_slow_starts, seed
        self._bowl = Bowl(np.random.default_rng(seed))
        points = self._bowl.reference_points
        self._width = np.median(self._bowl.compute_height(points)) / 2
        self._mean = self._compute_curves(points)[:, -1].mean()

    def iterate_curve(self, vector: Vector, run: int) -> Iterator[float]:
        rng = np.random.default_rng([self._seed, run, abs(hash(vector))])
        noise = rng.normal() + rng.normal(size=CHECKPOINT_COUNT) / 2
        steps = np.arange(1, CHECKPOINT_COUNT + 1) / CHECKPOINT_COUNT
        [curve] = self._compute_curves(np.array([vector]))
        return iter((curve + self._noise * noise * np.sqrt(steps)).tolist())

    def score_winner(self, vector: Vector) -> float:
        return (self._compute_curves(np.array([vector]))[0, -1] - self._mean) / (1 - self._mean)

    def _compute_curves(self, vectors: np.ndarray) -> np.ndarray:
        limits = np.exp(-self._bowl.compute_height(vectors) / self._width)
        offsets = (vectors[:, :1] - self._bowl.center[0]) * self._has_slow_starts
        steps = np.arange(1, CHECKPOINT_COUNT + 1) / CHECKPOINT_COUNT
        return limits[:, np.newaxis] * steps ** np.exp(-5 * offsets)


PPO_SPACE = {
    "learning_rate": {"log_uniform": [1e-5, 3e-2]},
    "discount": {"logit_uniform": [0.8, 0.999]},
    "gae_lambda": {"uniform": [0.5, 1.0]},
    "clip": {"log_uniform": [0.02, 0.6]},
    "entropy": {"log_uniform": [1e-5, 0.2]},
    "value_coef": {"log_uniform": [0.05, 2.0]},
    "max_grad_norm": {"log_uniform": [0.1, 10.0]},
    **{"size": 32, "epochs": 4, "minibatch_size": 64, "n_envs": 16, "batch_size": 800},
}
DQN_SPACE = {
    "learning_rate": {"log_uniform": [1e-5, 3e-2]},
    "discount": {"logit_uniform": [0.8, 0.999]},
    "tau": {"log_uniform": [0.003, 1.0]},
    "exploration_fraction": {"uniform": [0.02, 0.6]},
    "final_epsilon": {"log_uniform": [0.002, 0.2]},
    "max_grad_norm": {"log_uniform": [0.1, 10.0]},
    **{"size": 32, "n_envs": 8, "train_frequency": 1, "target_update_interval": 8, "n_step": 3},
}


class LiveTask(NamedTuple):
    """An algorithm on an environment, with the returns that score 0 (no learning) and 1."""

    algorithm: str
    env: str
    total_steps: int
    untrained_return: float
    good_return: float


LIVE_TASKS = [
    LiveTask("PPO", "CartPole-v1", 24_000, 20, 500),
    LiveTask("PPO", "Acrobot-v1", 32_000, -500, -80),
    LiveTask("PPO", "Pendulum-v1", 64_000, -1250, -150),
    LiveTask("DQN", "CartPole-v1", 24_000, 20, 500),
    LiveTask("DQN", "Acrobot-v1", 32_000, -500, -80),
    LiveTask("DQN", "MountainCar-v0", 80_000, -200, -100),
]


class LiveProblem:
    """Trains PPO or DQN in this process. A checkpoint is the mean return in a tenth of the run.

    A score is the mean final return on FRESH_RUNS new seeds, on the scale of its `LiveTask`.
    """

    def __init__(self, task: LiveTask, seed: int) -> None:
        study: dict[str, Any] = {"env": task.env, "total_steps": task.total_steps, "seed": seed}
        study["algorithms"] = {task.algorithm: PPO_SPACE if task.algorithm == "PPO" else DQN_SPACE}
        [plan] = load_plans(study | {"search": {"budget": 1}})
        self._space, self._setting = SearchSpace(plan.sweeps), plan.sweeps[0].setting
        self._task = task
        self.axis_count = len(self._space.free_axes)
        self.score_winner = functools.cache(self._score_winner)

    def iterate_curve(self, vector: Vector, run: int, fresh: bool = False) -> Iterator[float]:
        instance = Instance.from_parameters(self._setting, self._space.decode_point(vector))
        run_batch = RunBatch(self._setting, [instance], range(run, run + 1), fresh)
        with closing(get_family(self._setting.kind).create_worker()) as worker:
            worker.start_batch(run_batch, WorkerContext())
            returns, value, count = [], self._task.untrained_return, 0
            while count < CHECKPOINT_COUNT:
                update = worker.advance_batch()
                returns.append(update.metrics.get("AverageReturn", np.nan))
                while count < int(update.progress * CHECKPOINT_COUNT + 1e-9):
                    if finite := [item for item in returns if np.isfinite(item)]:
                        value = float(np.mean(finite))
                    yield self._task.untrained_return if update.metrics["diverged"] else value
                    returns, count = [], count + 1
            worker.end_batch()

    def _score_winner(self, vector: Vector) -> float:
        curves = [list(self.iterate_curve(vector, run, fresh=True)) for run in range(FRESH_RUNS)]
        low, high = self._task.untrained_return, self._task.good_return
        return float(np.mean(curves, axis=0)[-1] - low) / (high - low)
