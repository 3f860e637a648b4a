"""DQN and SAC end to end: in studies and from flags, with good and bad input."""

import gymnasium as gym
import numpy as np
import pytest

import ray_experiments as rx
from ray_experiments.core import host

QUIET_FLAGS = ["--no-figures", "--wandb", "off", "--engine", "inline"]
SMALL = {"size": 8, "batch_size": 8, "train_frequency": 10}


def create_study(algorithm, env, parameters=None, **config):
    return {"env": env, "algorithms": {algorithm: SMALL | (parameters or {})}} | config


@pytest.mark.parametrize(
    ("length", "n_envs", "expected"),
    [
        ({"total_steps": 1000}, 1, range(10, 1001, 10)),
        ({"total_steps": 500}, 7, range(7, 505, 7)),
        ({"iterations": 3}, 1, [1000, 2000, 3000]),
    ],
)
def test_the_log_has_rows_at_even_steps(stored, length, n_envs, expected):
    curves = stored(create_study("DQN", "CartPole-v1", {"n_envs": n_envs}, **length)).curves()
    assert curves["TimestepsSoFar"].tolist() == list(expected)


@pytest.mark.parametrize(("algorithm", "env_id"), [("DQN", "Acrobot-v1"), ("SAC", "Pendulum-v1")])
def test_a_stored_policy_acts_as_it_is_evaluated(stored, algorithm, env_id):
    parameters = {"layer_norm": True, "ep_len": 30} | (
        {"dueling": True} if algorithm == "DQN" else {}
    )
    results = stored(create_study(algorithm, env_id, parameters, total_steps=300))
    policy, env = results.policy(), gym.make(env_id)
    observation, episode_return = env.reset(seed=2**31)[0], 0.0
    for _ in range(30):
        action = policy(observation)
        assert env.action_space.contains(action)
        observation, reward, *_ = env.step(action)
        episode_return += reward
    assert results.evaluate(episodes=1)["return"].item() == pytest.approx(episode_return, rel=1e-4)


def test_dqns_stored_policy_explores_with_the_final_epsilon(stored):
    study = create_study("DQN", "CartPole-v1", {"final_epsilon": 0.4}, total_steps=200)
    policy, rng, observation = stored(study).policy(), np.random.default_rng(0), np.zeros(4)
    differs = [policy(observation, rng) != policy(observation) for _ in range(1000)]
    assert np.mean(differs) == pytest.approx(0.2, abs=0.05)


def test_the_command_makes_a_grid_of_auto_and_numbers(rlsweep):
    flags = ["--total_steps", 200, "-s", 8, "-b", 8, "--entropy", "auto", "2e-1", "--prioritized"]
    result = rlsweep("sac", "Pendulum-v1", *flags, "--out", "out", *QUIET_FLAGS)
    assert result.status == 0, result.err
    results = rx.load("out")
    assert set(results.instances["entropy"]) == {"auto", 0.2}
    last_values = results.curves(results.instances).groupby(level=0)["EntropyCoef"].last()
    assert sorted(last_values) == pytest.approx([0.2, np.exp(-100 * 0.0003)], rel=0.005)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["dqn", "Pendulum-v1"], "needs a Discrete action space"),
        (["sac", "CartPole-v1"], "needs a Box action space with finite bounds"),
        (["sac", "Pendulum-v1", "--entropy", "automatic"], "should be 'auto' or a number"),
        (["sac", "Pendulum-v1", "--entropy", "-1"], "should be 'auto' or a number"),
        (["dqn", "CartPole-v1", "--gamma", "0.9"], "--discount"),
        (["dqn", "CartPole-v1", "--tau", "0"], "tau"),
        (
            ["dqn", "CartPole-v1", "--buffer_size", "1e12", "--total_steps", "1e11"],
            "Lower buffer_size",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(rlsweep, tmp_path, argv, message):
    result = rlsweep(*argv, *QUIET_FLAGS)
    assert result.status == 2
    assert message in result.err
    assert not list(tmp_path.iterdir())


def test_the_memory_check_counts_concurrent_runs(stored, tmp_path, monkeypatch):
    """A buffer of 40,000 CartPole transitions takes 1.3 MB."""
    (tmp_path / "memory.max").write_text("3000000\n")
    monkeypatch.setattr(host, "CONTAINER_MEMORY_FILE", tmp_path / "memory.max")
    study = create_study(
        "DQN", "CartPole-v1", {"train_frequency": 1000}, total_steps=40_000, runs=3
    )
    with pytest.raises(rx.InputError, match=r"3 runs at once need 3\.\d MB.* use --cpus 2\."):
        stored(study, cpus=4)
    assert len(stored(study, engine="inline").runs) == 3
    assert len(stored(study, cpus=4).runs) == 3  # A complete study needs no memory.


@pytest.mark.parametrize("name", ["DQN", "sac"])
def test_a_studys_own_function_replaces_the_built_in_of_its_name(stored, name):
    def train(run, *, speed):
        yield {"step": 10, "return": speed}

    study = {"env": "CartPole-v1", "total_steps": 10, "functions": {name: train}}
    results = stored(study | {"algorithms": {name: {"speed": 7}}})
    assert results.runs["final"].tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "algorithms", "min_return"),
    [
        (
            "Acrobot-v1",
            100_000,
            {
                "DQN": {
                    "target_update_interval": 250,
                    "learning_rate": 6.3e-4,
                    "batch_size": 128,
                    "gradient_steps": 4,
                    "double": True,
                }
            },
            -120,
        ),
        ("Pendulum-v1", 15_000, {"SAC": {"learning_rate": 0.001, "size": 64}}, -250),
    ],
)
def test_classic_tasks_are_learned(stored, env, steps, algorithms, min_return):
    results = stored({"env": env, "total_steps": steps, "runs": 3, "algorithms": algorithms})
    assert results.runs["final"].median() > min_return
