"""In a study of several tasks, each algorithm runs on those whose action space it supports."""

import pytest

from ray_experiments.errors import InputError

SMALL = {"learning_rate": [1e-4, 1e-3, 1e-2], "size": 16, "batch_size": 32}
STUDY = {
    "env": ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"],
    "total_steps": 320,
    "algorithms": {
        "SAC": SMALL | {"ep_len": 20},
        "DQN": SMALL | {"ep_len": 20},
        "PPO": SMALL | {"ep_len": 20, "minibatch_size": 32},
    },
}


@pytest.mark.slow_except("config0")
@pytest.mark.parametrize(
    "config", [{}, {"race": True, "runs": 3}, {"search": {"method": "optuna", "samples": 3}}]
)
def test_each_algorithm_runs_on_the_tasks_that_it_supports(config, stored, rlsweep):
    results = stored(STUDY | config)
    assert results.best.groupby("algorithm")["task"].agg(set).to_dict() == {
        "SAC": {"Pendulum-v1"},
        "DQN": {"CartPole-v1", "Acrobot-v1"},
        "PPO": set(STUDY["env"]),
    }
    assert set(results.across["algorithm"]) == {"SAC", "DQN", "PPO"}
    tables = " ".join(rlsweep("show", results.folder).out.split())
    assert "On Pendulum-v1: DQN is skipped, since it needs a Discrete" in tables
    assert "On Acrobot-v1: SAC is skipped, since it needs a Box" in tables


def test_a_task_that_no_algorithm_supports_is_left_out(stored, rlsweep):
    results = stored(STUDY | {"algorithms": {"DQN": {"ep_len": 20}}})
    assert results.plan.tasks == ["CartPole-v1", "Acrobot-v1"]
    assert "DQN skips the task Pendulum-v1" in rlsweep("show", results.folder).out


@pytest.mark.parametrize("env", ["CartPole-v1", ["CartPole-v1", "Acrobot-v1"]])
def test_an_algorithm_that_suits_no_task_is_refused(env, stored, without_ray):
    with pytest.raises(InputError, match=r"SAC cannot run on .*CartPole-v1: .*not Discrete\(2\)"):
        stored(STUDY | {"env": env})
    assert not without_ray
