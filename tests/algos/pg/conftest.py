"""A policy-gradient training loop without Ray."""

import pytest

from ray_experiments.algos.pg.config import PGConfig
from ray_experiments.algos.pg.episodes import compute_log_columns
from ray_experiments.algos.pg.learner import PGLearner
from ray_experiments.algos.pg.sampler import EpisodeSampler, collect_batch
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition
from tests.envs.control.conftest import countdown as countdown


class PGRun:
    def __init__(
        self, env_id, env_kwargs=None, n_samplers=1, seed=1, clip_actions=False, **parameters
    ):
        self.config, self.seed = PGConfig(**parameters), seed
        definition = EnvDefinition(env_id, env_kwargs or {})
        self.info = catalog.describe_env(definition)
        self.learner = PGLearner(self.config, self.info, seed)
        self.samplers = [
            EpisodeSampler(definition, self.config.ep_len, clip_actions) for _ in range(n_samplers)
        ]
        self.rounds = 0
        self.mean_length = None

    def sample_requests(self, requests):
        assert len(requests) <= len(self.samplers)
        self.rounds += 1
        return [self.samplers[i].sample(request) for i, request in enumerate(requests)]

    def sample_batch(self, iteration=0):
        arguments = (self.config.batch_size, self.learner.get_policy(), self.seed, iteration)
        return collect_batch(self.sample_requests, len(self.samplers), *arguments, self.mean_length)

    def train(self, iterations):
        log = []
        for iteration in iterations:
            batch = self.sample_batch(iteration)
            self.learner.update(batch)
            log.append(compute_log_columns(batch))
            self.mean_length = log[-1]["EpLenMean"]
        return log


@pytest.fixture
def make_run():
    return PGRun
