"""Files that a run opens by their absolute paths, which no copy of its code holds."""

import sys
import time
from pathlib import Path

import pytest

import ray_experiments

FUNCTION = """
    def paid(run):
        return float(open({prize!r}).read())
"""
SCRIPT = """
    import json
    print(json.dumps({{"return": float(open({prize!r}).read())}}))
"""
# It reads the file only once it has learned, which random play never shows.
ENVIRONMENT = """
    import gymnasium as gym
    import numpy as np

    class Lock(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            return np.zeros(1, np.float32), {{}}

        def step(self, action):
            self.steps += 1
            is_last = self.steps == 1200
            reward = float(open({prize!r}).read()) if is_last else 0.0
            return np.zeros(1, np.float32), reward, is_last, False, {{}}

    gym.register("Lock-v0", Lock)
"""
STUDIES = {
    "function": {"functions": {"paid": "function.py"}, "algorithms": ["paid"]},
    "script": {"commands": {"paid": "python script.py"}, "algorithms": ["paid"]},
    "environment": {
        "env": "lock:Lock-v0",
        "iterations": 1,
        "algorithms": {"PG": {"batch_size": 2400}},
    },
}


def save(path, text):
    """A file that is newer than a run's start would count as that run's own output."""
    path.write_text(text)
    time.sleep(0.02)


@pytest.fixture
def prize(write, tmp_path_factory):
    path = tmp_path_factory.mktemp("elsewhere") / "prize.txt"
    save(path, "1")
    sources = {"function.py": FUNCTION, "script.py": SCRIPT, "lock.py": ENVIRONMENT}
    write({name: text.format(prize=str(path)) for name, text in sources.items()})
    return path


@pytest.mark.parametrize("name", STUDIES)
def test_an_edit_computes_again_and_undoing_it_does_not(name, prize, stored, without_ray, caplog):
    def score_after(text):
        save(prize, text)
        without_ray.clear()
        return stored(STUDIES[name]).runs["auc"].item(), len(without_ray)

    assert score_after("1") == (1, 1)
    assert score_after("1") == (1, 0)
    assert score_after("7") == (7, 1)
    assert f"because of changes to {prize}" in caplog.text
    assert score_after("8") == (8, 1)
    assert score_after("7") == (7, 0)
    assert score_after("1") == (1, 0)


@pytest.mark.slow_except("function")
@pytest.mark.parametrize("name", ["function", "environment"])
def test_rays_workers_and_rollout_actors_report_them(name, prize, stored, ray_session):
    study = STUDIES[name] | ({"rollout_actors": 2} if name == "environment" else {})
    assert stored(study, engine="ray").runs["auc"].item() == 1
    save(prize, "7")
    assert stored(study, engine="ray").runs["auc"].item() == 7


def test_reuse_keeps_the_runs_and_goes_on_watching(prize, stored):
    stored(STUDIES["function"])
    save(prize, "7")
    assert stored(STUDIES["function"], reuse=True).runs["auc"].item() == 1
    save(prize, "8")
    assert stored(STUDIES["function"]).runs["auc"].item() == 8


def test_a_child_study_does_not_take_its_parents_stale_runs(prize, stored, write, tmp_path):
    write({"parent.yaml": "{functions: {paid: function.py}, algorithms: [paid]}"})
    stored("parent.yaml", tmp_path / "results/parent")
    child = {"extends": "parent.yaml", "name": "child"}
    assert stored(child, tmp_path / "results/first").runs["auc"].item() == 1
    save(prize, "7")
    assert stored(child, tmp_path / "results/second").runs["auc"].item() == 7
    Path("results/parent").rename("gone")
    assert stored(child, tmp_path / "results/first").runs["auc"].item() == 7


def test_runs_on_two_versions_of_a_file_are_never_mixed(prize, stored, tmp_path, monkeypatch):
    from ray_experiments.execution.scheduler import Scheduler

    finish = Scheduler.finish_trial

    def finish_and_edit(schedule, trial_id):
        finish(schedule, trial_id)
        save(prize, "7")

    study = STUDIES["function"] | {"runs": 2}
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "finish_trial", finish_and_edit)
        with pytest.raises(ray_experiments.TrialsFailed, match="has changed since") as failed:
            stored(study, instances_per_trial=1)
    assert failed.value.results.runs["auc"].tolist() == [1]
    assert stored(study).runs["auc"].tolist() == [7, 7]


def test_a_runs_own_output_is_no_input(prize, write, stored, without_ray):
    tally, model = prize.with_name("tally.txt"), prize.with_name("model.txt")
    save(tally, "")
    function = f"""
        import pathlib, subprocess

        def paid(run):
            tally = pathlib.Path({str(tally)!r})
            tally.write_text(tally.read_text() + "+")
            subprocess.run(f"echo {{run.seed}} > {model}", shell=True, check=True)
            return float(open({str(model)!r}).read())
    """
    write({"function.py": function})
    for _ in range(2):
        stored(STUDIES["function"], runs=3)
    assert tally.read_text() == "+++"


def test_a_scripts_own_sitecustomize_still_runs(write, stored):
    script = "import builtins; print('{\"return\": %d}' % builtins.PRIZE)"
    write({"script.py": script, "sitecustomize.py": "import builtins; builtins.PRIZE = 5"})
    study = {"commands": {"paid": [sys.executable, "script.py"]}, "algorithms": ["paid"]}
    assert stored(study, files=["sitecustomize.py"]).runs["auc"].item() == 5
