import gymnasium as gym
import numpy as np
import pytest

from ray_experiments import InputError
from ray_experiments.families.deep_rl.rllib_trainer import RLlibTrainer

GRID = {"batch_size": 100, "epochs": 2, "ep_len": 9, "size": 8}


def test_the_inline_engine_is_rejected(stored):
    with pytest.raises(InputError, match="cannot use the inline engine"):
        stored({"env": "CartPole-v1", "algorithms": ["RLlibPPO"]}, engine="inline")


def create_strict_env(actions):
    class Strict(gym.Env):
        observation_space = gym.spaces.Discrete(4, start=1)
        action_space = actions

        def reset(self, *, seed=None, options=None):
            return 1, {}

        def step(self, action):
            assert action in actions
            return 4, np.ones(1, np.int32), False, False, {}

    return Strict


@pytest.mark.usefixtures("ray_session")  # RLlib uses the object store even when it runs alone.
@pytest.mark.parametrize(
    "env",
    [
        "FrozenLake-v1",
        create_strict_env(gym.spaces.MultiDiscrete([2, 3], start=[1, -1])),
        create_strict_env(gym.spaces.Box(0, 0.5, (1, 2))),
        pytest.param("InvertedPendulum-v4", marks=pytest.mark.slow),
        pytest.param(create_strict_env(gym.spaces.MultiBinary(2)), marks=pytest.mark.slow),
        pytest.param(
            create_strict_env(gym.spaces.Box(0, 2, (2,), np.int32)), marks=pytest.mark.slow
        ),
    ],
)
def test_it_shares_the_store_and_the_stored_policy_is_rllibs(env, stored, monkeypatch):
    import torch

    train_iteration, outputs = RLlibTrainer.train_iteration, []

    def sample_observations(size):
        return np.random.default_rng(0).normal(size=(5, size)).astype(np.float32)

    def train_and_act(trainer):
        row = train_iteration(trainer)
        rows = torch.tensor(sample_observations(trainer.get_policy().observations.size))
        inference = trainer.algorithm.get_module().forward_inference({"obs": rows})
        outputs.append(inference["action_dist_inputs"].detach().numpy())
        return row

    monkeypatch.setattr(RLlibTrainer, "train_iteration", train_and_act)
    results = stored({"env": env, "total_steps": 200, "algorithms": {"RLlibPPO": GRID}})
    curve = results.curves()
    assert curve["TimestepsSoFar"].max() >= 200
    assert curve["MaxReturn"].max() <= 9
    policy = results.policy()
    actual = policy.compute_outputs(sample_observations(policy.observations.size))
    np.testing.assert_allclose(actual, outputs[-1][:, : actual.shape[1]], atol=1e-5)
