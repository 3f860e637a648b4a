"""The study key `evaluation`, for built-in algorithms and for users' functions."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.algos.common.policy import Policy
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch, WorkerContext
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError
from ray_experiments.families.environments.evaluation import compute_evaluation_seeds
from ray_experiments.runner import load_plans

EVALUATION = {"evaluation": {"every": 500, "episodes": 3}}
ALGORITHMS = {
    "PPO": {"batch_size": 200, "minibatch_size": 50, "size": 16, "normalize_observations": True},
    "PG": {"batch_size": 200, "size": 16},
    "DQN": {"size": 16, "train_frequency": 3},
    "SAC": {"size": 16, "batch_size": 16},
}
# Its rewards depend on the episode's seed and on a global generator, but not on the actions.
LOTTERY = """
import gymnasium as gym
import numpy as np

class Lottery(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        reward = self.np_random.random() + np.random.random()
        return np.random.random(2).astype(np.float32), reward, False, False, {}

gym.register("Lottery-v0", Lottery, max_episode_steps=30)
"""
TRAIN = """
import numpy as np

def train(run, *, evaluates=True):
    for step in range(100, run.total_steps + 1, 100):
        run.log({"step": step, "return": 0, "draw": np.random.random()})
        if evaluates and step % run.evaluation.every == 0:
            value = run.evaluate(lambda observation: 0, step)
            run.log({"step": step, "copy": value, "episodes": run.evaluation.episodes})
"""
RESUMING_TRAIN = """
def train(run):
    if not run.resumed:
        run.evaluate(lambda observation: 0, 1)
        run.evaluate(lambda observation: 0, 2)
        run.checkpoint()
    run.log({"step": 3, "resumed": run.resumed})
    run.evaluate(lambda observation: 0, 3)
"""


def create_study(algorithm, env=None, **config):
    env = env or ("Pendulum-v1" if algorithm == "SAC" else "CartPole-v1")
    algorithms = {algorithm: ALGORITHMS[algorithm]}
    return {"env": env, "total_steps": 1800, "algorithms": algorithms} | config


def play_episodes(policy, env_id, seeds):
    """Return each episode's return in Gymnasium's own environment."""
    returns = []
    with gym.make(env_id) as env:
        for seed in seeds:
            observation, total, ended = env.reset(seed=seed)[0], 0.0, False
            while not ended:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, ended = total + reward, terminated or truncated
            returns.append(total)
    return returns


def get_training_rows(results):
    curves = results.curves().dropna(subset="TimestepsThisBatch").reset_index(drop=True)
    return curves.drop(columns=["Time", "eval_return"], errors="ignore")


@pytest.fixture
def lottery(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lottery.py").write_text(LOTTERY)
    (tmp_path / "train.py").write_text(TRAIN)
    return "lottery:Lottery-v0"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_schedule_is_followed_and_changes_no_training_number(algorithm, stored, tmp_path):
    results = stored(create_study(algorithm, score="eval_return", seed=4, **EVALUATION))
    plain = stored(create_study(algorithm, seed=4), tmp_path / "plain")
    pd.testing.assert_frame_equal(
        get_training_rows(results), get_training_rows(plain), check_exact=True, check_dtype=False
    )
    np.testing.assert_array_equal(results.policy().vector, plain.policy().vector)

    evaluations = results.curves().dropna(subset="eval_return")
    row_steps = plain.curves()["TimestepsSoFar"]
    expected = [500, 1000, 1500, 1800]
    if algorithm in ("PPO", "PG"):
        expected = [row_steps[row_steps >= step].min() for step in expected]
    assert evaluations["TimestepsSoFar"].tolist() == expected
    values = evaluations["eval_return"].tolist()
    returns = play_episodes(
        results.policy(), results.plan.tasks[0], compute_evaluation_seeds(4, 3, 3)
    )
    assert values[-1] == pytest.approx(np.mean(returns), rel=1e-3)
    assert results.best[["auc", "final"]].iloc[0].tolist() == [np.mean(values), values[-1]]


@pytest.mark.parametrize("algorithm", ["PPO", "PG", "DQN"])
def test_global_generators_are_not_advanced(algorithm, lottery, stored, tmp_path):
    results = stored(create_study(algorithm, lottery, **EVALUATION))
    plain = stored(create_study(algorithm, lottery), tmp_path / "plain")
    pd.testing.assert_frame_equal(
        get_training_rows(results), get_training_rows(plain), check_exact=True, check_dtype=False
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_run_has_the_same_evaluations(algorithm, stored, interrupt_at, tmp_path):
    study = create_study(algorithm, score="eval_return", **EVALUATION)
    expected = stored(study, tmp_path / "uninterrupted")
    interrupted_row = len(get_training_rows(expected)) * 2 // 3
    computed = interrupt_at(interrupted_row)
    with pytest.raises(KeyboardInterrupt):
        stored(study)
    computed.clear()
    results = stored(study)
    assert computed[0] == interrupted_row
    pd.testing.assert_frame_equal(
        results.curves().drop(columns="Time"),
        expected.curves().drop(columns="Time"),
        check_exact=True,
    )


def test_a_function_plays_the_same_episodes_as_a_built_in(lottery, stored):
    study = create_study("PPO", lottery, total_steps=1500, runs=2, rerun=1, **EVALUATION)
    study["functions"] = {"F": "train.py:train"}
    study["algorithms"]["F"] = {"evaluates": [True, False]}
    results = stored(study)

    values = []
    for fresh in (False, True):
        curves = results.curves(fresh=fresh).dropna(subset="eval_return")
        built_in, own = (curves[curves["algorithm"] == name] for name in ("PPO", "F"))
        assert own["eval_return"].tolist() == built_in["eval_return"].tolist()
        assert own["copy"].tolist() == own["eval_return"].tolist()
        assert set(own["episodes"]) == {3}
        values += own["eval_return"].tolist()
    assert len(set(values)) == 9  # Each run and index has its own episodes.
    draws = results.curves().query("algorithm == 'F'").groupby("evaluates")["draw"].agg(list)
    assert draws[True] == draws[False]


def test_a_resumed_function_continues_with_the_next_episodes(lottery, tmp_path):
    (tmp_path / "resuming.py").write_text(RESUMING_TRAIN)
    study = {"env": lottery, "functions": {"F": "resuming.py:train"}, "score": "eval_return"}
    [plan] = load_plans(study | {"algorithms": ["F"]} | EVALUATION)
    setting, instances = plan.sweeps[0].setting, plan.sweeps[0].list_instances()
    worker, checkpoint, logs = get_family(setting.kind).create_worker(), None, []
    with closing(worker):
        for _ in range(2):
            context = WorkerContext(plan.data[setting.data], None, checkpoint, is_inline=True)
            worker.start_batch(RunBatch(setting, instances, range(1)), context)
            while not (update := worker.advance_batch()).outcome:
                assert not update.failure
            logs.append(update.outcome.arrays)
            checkpoint = worker.get_checkpoint()
            worker.end_batch()
    assert [log["resumed"][0, -1] for log in logs] == [0, 1]
    np.testing.assert_array_equal(logs[0]["eval_return"], logs[1]["eval_return"])
    assert len(set(logs[1]["eval_return"][0])) == 3


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Acrobot-v1", {"activation": "relu", "layer_norm": True}),
        ("MountainCarContinuous-v0", {}),
        ("Pendulum-v1", {"squashed": True}),
    ],
)
def test_compiled_episodes_equal_those_of_gymnasium(env_id, options):
    env = gym.make(env_id, max_episode_steps=40)
    observations, actions = ObservationSpace(env.observation_space), ActionSpace(env.action_space)
    weight_count = (observations.size + 1) * 8 + 16 * options.get("layer_norm", 0)
    weight_count += {"Acrobot-v1": 27, "Pendulum-v1": 18}.get(env_id, 10)
    vector = np.random.default_rng(0).normal(size=weight_count)
    policy = Policy(vector, observations, actions, 1, 8, **options)
    returns = compute_greedy_returns(policy, EnvDefinition(env_id), range(5), ep_len=40)
    assert returns == pytest.approx(play_episodes(policy, env.spec, range(5)), rel=1e-4)


def test_reruns_have_policies_and_can_be_evaluated(stored):
    results = stored(create_study("PPO", rerun=2))
    table = results.evaluate(episodes=3, fresh=True)
    policy = results.policy(run=1, fresh=True)
    assert not np.array_equal(results.policy(fresh=True).vector, results.policy().vector)
    assert table["run"].tolist() == [0, 0, 0, 1, 1, 1]
    expected = play_episodes(policy, "CartPole-v1", range(2**31, 2**31 + 3))
    assert table["return"].tolist()[3:] == expected
    with pytest.raises(InputError, match="rerun 2 of that instance is not stored"):
        results.policy(run=2, fresh=True)


def test_there_is_a_figure_of_evaluations_unless_they_are_the_score(stored):
    study = create_study("PPO", **EVALUATION)
    results = stored(study)
    line = results.figures()["evaluation"].axes[0].lines[0]
    assert list(line.get_ydata()) == results.curves()["eval_return"].dropna().tolist()
    assert "evaluation" not in stored(study | {"score": "eval_return"}).figures()


@pytest.mark.slow
def test_a_plain_tuner_ranks_by_eval_return(ray_session, stored, tmp_path):
    from ray import tune

    study = create_study("DQN", score="eval_return", **EVALUATION)
    [trial] = tune.Tuner(
        rx.DQNTrainable,
        param_space=rx.param_space(study),
        tune_config=tune.TuneConfig(metric="eval_return", mode="max"),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()
    results = stored(study)
    expected = results.curves().dropna(subset="eval_return").set_index("TimestepsSoFar")
    reported = trial.metrics_dataframe.set_index("TimestepsSoFar").loc[expected.index]
    assert reported["eval_return"].tolist() == expected["eval_return"].tolist()
    assert trial.metrics["auc"] == results.best["auc"].item()


def test_the_commands_have_flags(rlsweep, without_ray):
    flags = ["--total_steps", 600, "-b", 200, "--eval_every", 400, "--eval_episodes", 2]
    options = ["--score", "eval_return", "--out", "out", "--wandb", "off", "--no-figures"]
    result = rlsweep("ppo", "CartPole-v1", *flags, *options)
    assert result.status == 0, result.err
    assert "eval_return" in result.out


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"score": "eval_return"}, "only if the study has `evaluation`"),
        ({"evaluation": {"episodes": 3}}, "every"),
        ({"evaluation": {"every": 0}}, "every"),
        ({"evaluation": {"every": 5, "episode": 3}}, "Did you mean 'episodes'"),
        ({"evaluation": 5000}, "evaluation: expected a mapping"),
        ({"evaluation": {"every": 1}, "total_steps": 10**6}, "limit of 100,000 evaluations"),
        ({"commands": {"S": "true"}, "algorithms": ["S"], **EVALUATION}, "not `commands`"),
    ],
)
def test_bad_configs_are_refused(config, message, stored, without_ray):
    with pytest.raises(InputError, match=message):
        stored(create_study("PPO") | config)
    assert not without_ray
