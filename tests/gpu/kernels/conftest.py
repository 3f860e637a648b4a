import pytest

from ray_experiments.algos.gpu import learner as gpu_learner
from ray_experiments.algos.gpu.learner import BatchLearner
from ray_experiments.templates import ppo as template

# Minibatches do not divide the batch, episodes cross iterations, and the size needs padding.
SMALL = {"batch_size": 21, "n_envs": 3, "minibatch_size": 17, "epochs": 2, "size": 12}
SMALL |= {"ep_len": 5, "learning_rate": 0.003}


@pytest.fixture
def create_learner():
    """Makes a batch with one run for each dict of overrides. Its `instances` are complete."""

    def create(env_id, *overrides, seeds=None, **options):
        instances = [template.train.__kwdefaults__ | SMALL | override for override in overrides]
        options = {"verify": False} | options
        options |= {} if "total_steps" in options else {"iterations": 3}
        learner = BatchLearner(env_id, instances, seeds or range(len(instances)), **options)
        learner.instances = instances
        return learner

    return create


@pytest.fixture
def force_float32(monkeypatch):
    """Calling it makes every later iteration use the kernels of the float32 fallback."""
    get_spec = gpu_learner.get_network_spec
    return lambda: monkeypatch.setattr(
        gpu_learner, "get_network_spec", lambda shape, *_: get_spec(shape, half_precision=False)
    )
