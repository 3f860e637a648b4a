"""`rlsweep status`, the first line of a log, and the advice that depends on a study's state."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ray_experiments as rx

RELEASE_DIRECTORY = Path(__file__).parents[1] / "release"
# The run with level 3 blocks at step 40 while `gate` exists, and never yields.
TRAIN = """
import os, time

def train(run, *, level=0, api_key="", gate=""):
    print("started")
    if level == 2:
        raise ValueError(f"level is 2, and the login was {api_key}")
    for step in (20, 40, 60, 80, 100):
        run.log({"step": step, "return": 1000 * level + step})
        while (level, step) == (3, 40) and gate and os.access(gate, os.F_OK):
            time.sleep(0.05)

def train_batch(run, *, level=0):
    if (level == 2).any():
        raise ValueError("the batch broke")
    return 1.0 * level
"""
SECRET = "hunter2-hunter2"


@pytest.fixture
def write_study(tmp_path):
    def write_files(levels, parameters=(), **config):
        (tmp_path / "train.py").write_text(TRAIN)
        study = {"name": "demo", "runs": 1, "total_steps": 100, "rerun": False}
        study["functions"] = {"F": "train.py:train"}
        study["algorithms"] = {"F": {"level": levels, **dict(parameters)}}
        (tmp_path / "study.yaml").write_text(json.dumps(study | config))
        return tmp_path / "study.yaml"

    return write_files


def parse_counts(output):
    line = next((line for line in output.splitlines() if line.startswith("Runs:")), "")
    return {state: int(count) for count, state in re.findall(r"(\d+) (\w+)", line) if count != "0"}


def delete_scores(directory):
    for path in directory.glob("scores/*"):
        path.unlink()


@pytest.mark.parametrize("engine", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_status_follows_a_live_driver_and_then_its_kill(
    engine, write_study, command, rlsweep, tmp_path
):
    gate, out = tmp_path / "gate", tmp_path / "out"
    gate.touch()
    path = write_study([1, 2, 3, 4], {"api_key": SECRET, "gate": str(gate)})
    flags = ["--engine", engine, "--cpus", 1, "--instances-per-trial", 1, "--wandb", "off"]
    driver = command("run", path, "--out", out, *flags)
    driver.wait_for(lambda: (out / ".status.lock").exists())
    driver.wait_for(lambda: "return 3040" in rlsweep("status", out).out)

    program = "import sys; from ray_experiments.cli import main"
    argv = [sys.executable, "-X", "importtime", "-c", f"{program}; main()", "status", out]
    live = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(numpy|pandas|pydantic|rich|ray)$", live.stderr, re.M)
    assert live.stdout.startswith("demo: running")
    assert parse_counts(live.stdout) == {"finished": 1, "running": 1, "failed": 1, "remaining": 1}
    assert "Running:\n  F level=3, run 0  step 40 of 100, return 3040\n" in live.stdout
    assert "ValueError: level is 2, and the login was ***" in live.stdout
    assert SECRET not in (out / ".status.json").read_text()
    log = Path(re.search(r"Failed:.*?log: (\S+)", live.stdout, re.S)[1]).read_text()
    assert re.match(r"# F on .*, run 0: .*level=2.* api_key=\*\*\*", log)
    assert "ValueError: level is 2" in log

    for argv in (["clean", out], ["merge", out, "--out", "joined"]):
        refused = rlsweep(*argv)
        assert (refused.status, "another command is writing" in refused.err) == (2, True)
    assert not (tmp_path / "joined").exists()

    driver.kill()
    driver.wait()
    stopped = rlsweep("status", out, "--watch").out
    assert stopped.startswith("demo: not running")
    counts = parse_counts(stopped)
    assert "running" not in counts and sum(counts.values()) == 4
    assert counts.get("finished", 0) == len(rx.load(out).runs)


@pytest.mark.slow
def test_watch_ends_with_the_study(write_study, command, python, tmp_path):
    # Deleting a file would change the run's inputs, which do not include /proc.
    gate, out = python("import signal; signal.pause()"), tmp_path / "out"
    path = write_study([1, 3], {"gate": f"/proc/{gate.pid}"})
    driver = command("run", path, "--out", out, "--engine", "inline", "--no-figures")
    driver.wait_for(lambda: (out / ".status.lock").exists())
    watcher = command("status", out, "--watch")
    watcher.wait_for(lambda: "return 3040" in watcher.out)
    gate.kill()
    gate.wait()
    assert (watcher.wait(120), driver.wait(120)) == (0, 0)
    assert parse_counts(watcher.out.split("demo: complete")[1]) == {"finished": 2}
    assert not list(out.glob(".status*"))


def test_failures_are_listed_until_they_are_retried(write_study, stored, rlsweep, tmp_path):
    with pytest.raises(rx.TrialsFailed):
        stored(write_study([1, 2], runs=2))
    output = rlsweep("status", "results").out
    assert "demo: ended with failures" in output
    assert parse_counts(output) == {"finished": 2, "failed": 2}
    assert "rlsweep debug results --where level=2 --run 0" in output

    stored(write_study([1], runs=2))
    assert parse_counts(rlsweep("status", "results").out) == {"finished": 2}


def test_a_failed_vectorized_batch_counts_all_its_runs(write_study, stored, rlsweep):
    functions = {"F": {"run": "train.py:train_batch", "vectorize": ["level"]}}
    with pytest.raises(rx.TrialsFailed):
        stored(write_study([1, 2], runs=3, functions=functions, total_steps=None))
    output = rlsweep("status", "results").out
    assert parse_counts(output) == {"failed": 6}
    assert "F, runs 0 to 2 of 2 instances\n    ValueError: the batch broke" in output


def test_pruned_runs_are_paused_until_the_race_has_passed_them(
    write_study, stored, rlsweep, tmp_path
):
    results = stored(write_study([1, 3, 4, 5, 6, 7], race={"steps": [40, 100]}))
    expected = results.runs["status"].value_counts()
    output = rlsweep("status", "results").out
    assert parse_counts(output) == {"finished": expected["complete"], "pruned": expected["pruned"]}
    assert re.search(r"Pruned:\n  F level=1, run 0  step 40 of 100, auc", output)

    delete_scores(results.folder)
    counts = parse_counts(rlsweep("status", "results").out)
    assert counts == {"remaining": expected["complete"], "pruned": expected["pruned"]}

    for path in results.folder.glob("paused/40/scores/*"):
        table = pd.read_parquet(path)
        table[[json.loads(text)["level"] < 5 for text in table["parameters"]]].to_parquet(path)
    assert parse_counts(rlsweep("status", "results").out) == {"paused": 3, "remaining": 3}


def test_a_search_with_a_budget_is_counted_as_its_results_are(write_study, stored, rlsweep):
    path = write_study({"uniform": [4, 9]}, search={"budget": 12}, runs=2)
    results = stored(path)
    states = results.runs.get("status", pd.Series("complete", results.runs.index))
    expected = states.replace("complete", "finished").value_counts().to_dict()
    output = rlsweep("status", "results").out
    assert "demo: complete" in output and parse_counts(output) == expected
    assert results.is_complete


@pytest.mark.parametrize(
    "study",
    [
        "data/stored/own_rule",
        "data_format_2/own_code/stored/tasks",
        "data_format_3_user_code/stored/short",
    ],
)
def test_status_reads_earlier_releases(study, rlsweep, tmp_path):
    results = rx.load(shutil.copytree(RELEASE_DIRECTORY / study, tmp_path / "old"))
    output = rlsweep("status", "old").out
    assert ": complete" in output
    assert parse_counts(output) == {"finished": len(results.runs) + len(results.reruns)}


def test_status_needs_a_results_directory(rlsweep):
    status, _, error = rlsweep("status", "absent")
    assert status == 2 and "holds no results" in error


def test_edge_advice_waits_for_the_last_run(write_study, stored, rlsweep, no_figures):
    results = stored(write_study([4, 5, 6]))
    first_parts = set(results.folder.glob("scores/*"))
    stored(write_study([3, 4, 5, 6]))
    assert "top of the values tried" in rlsweep("show", "results").out
    for path in set(results.folder.glob("scores/*")) - first_parts:
        path.unlink()
    assert "values tried" not in rlsweep("show", "results").out
    assert (
        "top of the values tried" not in Path(rlsweep("report", "results").out.strip()).read_text()
    )


@pytest.mark.parametrize(("instance_count", "runs"), [(5, 1), (4, 1), (5, 2)])
def test_ranking_many_instances_on_one_run_gets_a_caution(
    instance_count, runs, store_lookup_study, rlsweep
):
    store_lookup_study({"F": {"level": list(range(instance_count))}}, runs=runs)
    has_caution = "instances are ranked on one run each" in rlsweep("show", "results").out
    assert has_caution == ((instance_count, runs) == (5, 1))


def test_best_is_printed_with_its_scores(store_lookup_study):
    best = store_lookup_study({"F": {"level": [0, 7], "noise": 0.0}}, runs=3).best
    with pd.option_context("display.width", 40, "display.max_columns", 4):
        headings, values = (line.split() for line in str(best).splitlines()[:2])
    printed = dict(zip(headings, values, strict=True))
    assert (printed["level"], printed["auc"], printed["fresh_auc"]) == ("7", "9.5", "9.5")
    assert "noise" in best and type(best[["level"]]) is pd.DataFrame
