"""Each study in examples/own_code."""

from pathlib import Path
from zipfile import is_zipfile

import numpy as np
import pytest

import ray_experiments as rx

EXAMPLES = Path(__file__).parents[3] / "examples" / "own_code"


def run(name, directory, **options):
    return rx.run(EXAMPLES / name, directory, **{"wandb": "off", "figures": False} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "inline", "runs": 2, "set": ["alpha=0.5"]},
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_sarsa_earns_more_but_q_learning_finds_the_shortest_path(tmp_path, options):
    results = run("cliff.yaml", tmp_path, **options)
    best = results.best.set_index("algorithm")
    assert best.loc["Sarsa", "auc"] > best.loc["QLearning", "auc"]
    assert best.loc["Sarsa", "final"] > best.loc["QLearning", "final"]
    q_learning = results.best[results.best["algorithm"] == "QLearning"]
    assert set(results.curves(q_learning)["greedy_return"].dropna()) == {-13}
    assert np.load(Path(results.files(q_learning, 0)) / "q.npy").shape == (48, 4)


@pytest.mark.slow
def test_stable_baselines_stands_beside_the_built_in_ppo(tmp_path):
    results = run("sb3.yaml", tmp_path, runs=1, set=["learning_rate=1e-3"], figures=True)
    assert set(results.best["algorithm"]) == {"SB3", "PPO"}
    assert (results.best["final"] > 60).all()  # A random policy earns about 22.
    theirs = results.best[results.best["algorithm"] == "SB3"]
    assert is_zipfile(Path(results.files(theirs, 0)) / "model.zip")


@pytest.mark.slow
def test_a_script_is_scored_from_its_events(tmp_path):
    results = run("reinforce.yaml", tmp_path, runs=1, total_steps=1000, set=["learning_rate=0.03"])
    assert results.instances["auc"].nunique() == 2  # The switch has reached the script.
    curves = results.curves(results.best)
    # CartPole pays 1 for each step, so an episode's return is the gap between two rows.
    assert curves["charts/episodic_return"].cumsum().tolist() == curves["step"].tolist()
    assert curves["losses/policy_loss"].notna().all()


def test_a_hydra_script_gets_its_overrides(tmp_path):
    results = run("bandit.yaml", tmp_path, engine="inline", runs=1)
    regret = results.instances.set_index("agent.epsilon")["final"]
    assert regret[1] > 2 * regret[0.1]
