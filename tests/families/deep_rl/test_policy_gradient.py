import json
import math
import shutil
from pathlib import Path

import gymnasium
import pandas as pd
import pytest
from PIL import Image

from ray_experiments import InputError, load
from ray_experiments.algos.common.columns import COLUMNS
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch
from ray_experiments.runner import load_plans

EXAMPLES = Path(__file__).parents[3] / "examples"
QUIET_FLAGS = ("--no-figures", "--wandb", "off")
GRID = {"batch_size": 300, "reward_to_go": True, "nn_baseline": True, "learning_rate": 0.02}
STUDY = {"env": "CartPole-v0", "iterations": 25, "algorithms": {"PG": GRID}}


def test_scores_follow_from_the_log_and_the_stored_policy_is_the_trained_one(stored):
    results = stored(STUDY)
    curve, instance = results.curves(), results.instances.iloc[0]
    assert list(curve)[-11:] == ["run", *COLUMNS]
    assert curve["Iteration"].tolist() == list(range(25))
    assert curve["TimestepsSoFar"].tolist() == curve["TimestepsThisBatch"].cumsum().tolist()
    returns = curve["AverageReturn"]
    assert (instance["auc"], instance["final"]) == pytest.approx(
        (returns.mean(), returns.iloc[-3:].mean())
    )
    policy, env, steps = load(results.folder).policy(), gymnasium.make("CartPole-v1"), 0
    observation, is_done = env.reset(seed=0)[0], False
    while not is_done and steps < 200:
        observation, _, is_done, *_ = env.step(policy(observation))
        steps += 1
    assert steps > 3 * returns.iloc[0]


def test_a_run_resumes_near_where_it_stopped_with_the_same_curve(
    stored, interrupt_at, tmp_path, rlsweep
):
    study = STUDY | {"override": {"anneal": True, "normalize_observations": True}}
    expected = stored(study, tmp_path / "uninterrupted").curves().drop(columns="Time")
    iterations = interrupt_at(15)
    with pytest.raises(KeyboardInterrupt):
        stored(study)
    assert "run 0: 60%" in rlsweep("show", tmp_path / "results").out
    resumed = stored(study)
    assert iterations == list(range(25))
    pd.testing.assert_frame_equal(resumed.curves().drop(columns="Time"), expected, check_exact=True)


def test_winners_are_rerun_on_seeds_of_their_own(stored):
    study = STUDY | {"iterations": 2, "runs": 3, "override": {"learning_rate": [0.01, 0.02]}}
    results = stored(study)
    first_returns = [
        set(results.curves(results.best, fresh=fresh).query("Iteration == 0")["StdReturn"])
        for fresh in (False, True)
    ]
    assert len(first_returns[0] | first_returns[1]) == 6


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Hopper-v4"])
@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_evaluate_plays_the_stored_policy_as_a_plain_loop_does(stored, env_id):
    grid = {"batch_size": 100, "activation": "relu", "normalize_observations": True}
    results = load(stored({"env": env_id, "iterations": 3, "algorithms": {"PG": grid}}).folder)
    policy, env, expected = results.policy(), gymnasium.make(env_id), []
    for episode in range(70):
        observation, is_done, total = env.reset(seed=2**31 + episode)[0], False, 0
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, is_done = total + reward, terminated or truncated
        expected.append(total)
    assert results.evaluate(episodes=70)["return"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"gae_lambda": [None, 0.9]}, "gae_lambda needs nn_baseline and reward_to_go"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"ep_len": 1.5}, "ep_len"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"discount": 1.5}, "discount"),
        ({"activation": "elu"}, "'tanh' or 'relu'"),
    ],
)
def test_bad_parameters_are_rejected(stored, parameters, message):
    with pytest.raises(InputError, match=message):
        stored(STUDY | {"algorithms": {"PG": parameters}})


def test_run_i_uses_the_seed_plus_ten_i(stored):
    second = stored(STUDY | {"iterations": 3, "runs": 2, "seed": 5}).runs["auc"].iloc[1]
    assert stored(STUDY | {"iterations": 3, "seed": 15}).runs["auc"].item() == second


def test_total_steps_stops_each_batch_size_at_the_same_budget(stored):
    study = {
        "env": "CartPole-v1",
        "total_steps": 2000,
        "algorithms": {"PG": {"batch_size": [100, 900]}},
    }
    for _, steps in stored(study).curves().groupby("batch_size")["TimestepsSoFar"]:
        assert steps.iloc[-2] < 2000 <= steps.iloc[-1]


def test_a_diverged_run_is_marked_and_ranks_last(stored):
    grid = {"batch_size": 50, "learning_rate": [1e30, 0.01]}
    results = stored({"env": "InvertedPendulum-v4", "iterations": 4, "algorithms": {"PG": grid}})
    assert results.instances["diverged"].tolist() == [1, 0]
    assert results.instances["auc"].iloc[0] == -math.inf
    assert results.best["learning_rate"].item() == 0.01


@pytest.mark.slow
def test_reach_prefers_the_smallest_batch_then_the_largest_rate(stored):
    select = {"reach": 100, "prefer": {"batch_size": "min", "learning_rate": "max"}}
    grid = {"batch_size": [200, 400], "learning_rate": [1e-6, 0.01, 0.02]}
    results = stored(STUDY | {"runs": 3, "select": select, "override": grid})
    peaks = results.curves().groupby(["batch_size", "learning_rate", "run"])["AverageReturn"].max()
    fractions = (peaks >= 100).groupby(["batch_size", "learning_rate"]).mean()
    assert results.instances["reached"].tolist() == fractions.tolist()
    expected = min(fractions[fractions > 0.5].index, key=lambda pair: (pair[0], -pair[1]))
    assert tuple(results.best[["batch_size", "learning_rate"]].iloc[0]) == expected


def test_the_courses_commands_add_up_and_never_overwrite(rlsweep, without_ray, tmp_path):
    command = (
        "pg HalfCheetah-v2 -ep 20 --discount 0.95 -n 2 -e 2 -l 2 -s 32 -b 40 -lr 0.02 --exp_name hc"
    )
    for flags in ("", "-rtg", "--nn_baseline", "-rtg -nn_baseline", "-rtg"):
        process = rlsweep(*command.split(), *flags.split(), *QUIET_FLAGS)
        assert (process.status, process.err.splitlines()[0]) == (
            0,
            "HalfCheetah-v2 runs as HalfCheetah-v4.",
        )
    assert (len(load("results/hc").instances), len(without_ray)) == (4, 8)

    rlsweep("export", "results/hc", "--course-logs", "data")
    logs = sorted((tmp_path / "data").glob("*/*/log.txt"))
    assert [path.parent.name for path in logs] == ["1", "11"] * 4
    assert list(pd.read_table(logs[0])) == list(COLUMNS)
    names = {json.loads(path.with_name("params.json").read_text())["exp_name"] for path in logs}
    assert len(names) == 4

    rlsweep(*command.split(), "--seed", 7, *QUIET_FLAGS)
    assert (len(load("results/hc").instances), len(load("results/hc", all=True).instances)) == (
        1,
        5,
    )


@pytest.mark.parametrize("edited", ["layout.txt", "environment.py"])
def test_editing_a_user_environment_recomputes_even_if_files_omits_it(edited, stored, tmp_path):
    shutil.copytree(EXAMPLES / "corridor", tmp_path / "corridor")
    study = tmp_path / "own.yaml"
    study.write_text("{env: 'corridor:Corridor-v0', iterations: 2, algorithms: [PG]}")
    before = stored(study).runs["auc"].item()
    path = tmp_path / "corridor" / edited
    path.write_text(path.read_text().replace("S.....G", "SG").replace("-1.0", "-2.0"))
    assert stored(study).runs["auc"].item() != before


def test_watch_writes_a_video_with_distinct_frames(rlsweep, without_ray):
    rlsweep("pg", "CartPole-v1", "-n", 1, "--out", "out", *QUIET_FLAGS)
    process = rlsweep("watch", "out")
    assert process.status == 0
    with Image.open("out/watch.gif") as video:
        assert video.n_frames > 3  # Identical frames would have been merged.
    assert rlsweep("watch", "out", "--run", 5).status == 2


@pytest.mark.slow
def test_a_plain_tuner_reports_each_iteration_with_the_same_scores(stored, ray_session, tmp_path):
    from ray import tune

    from ray_experiments import PGTrainable

    config = {"env": "CartPole-v0", "iterations": 25, "run": 1, "rollout_actors": 2, **GRID}
    tuner = tune.Tuner(
        PGTrainable,
        param_space=config,
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    )
    [trial] = tuner.fit()
    expected = stored(STUDY | {"runs": 2}).runs.iloc[1]
    assert trial.metrics["training_iteration"] == 25
    assert (trial.metrics["auc"], trial.metrics["final"]) == (expected["auc"], expected["final"])
    assert set(trial.metrics) >= {*COLUMNS, "diverged"}


def test_an_estimate_counts_iterations_and_runs_as_well_as_steps():
    def estimate_seconds(iterations, batch_size, runs=1):
        grid = {"batch_size": batch_size, "ep_len": 1}
        [plan] = load_plans(STUDY | {"iterations": iterations, "algorithms": {"PG": grid}})
        [sweep] = plan.sweeps
        return get_family("pg").estimate_seconds(
            RunBatch(sweep.setting, sweep.list_instances(), range(runs))
        )

    assert (
        estimate_seconds(1, 1, runs=10_000)
        > estimate_seconds(10_000, 1)
        > 50 * estimate_seconds(1, 10_000)
    )
