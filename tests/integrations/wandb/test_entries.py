"""Which W&B runs a study gets, and what they hold, whatever its family."""

import json
import math

import pandas as pd
import pytest

from ray_experiments import Results
from ray_experiments.integrations.wandb import entries

from .offline_reader import read_offline_runs

FUNCTION = """
def train(run, *, net, optimiser, decay=None, study=1, data="", api_key="", **others):
    for step in range(4):
        row = {"step": 10 * step, "charts/épisode.return": len(net) * step + run.rng.random()}
        yield row | ({"_step": 7, "_loss": 0.5} if step == 1 else {})
"""


def list_entries(results):
    """Return the entries that an empty destination would receive."""
    study = entries.StudyRecord(results, "identity")

    def is_current(key, version):
        return False

    makers = entries.iterate_finished_runs, entries.iterate_algorithms, entries.iterate_across_tasks
    return [entry for make in makers for entry in make(study, is_current)]


@pytest.fixture
def own_study(tmp_path):
    (tmp_path / "agent.py").write_text(FUNCTION)
    parameters = {"net": [[8], [8, 8]], "optimiser": ["adam", "<b>"], "optim.lr": 0.5}
    study = {
        "functions": {"Mine": f"{tmp_path}/agent.py:train"},
        "algorithms": {"Mine": parameters},
    }
    return study | {"runs": 2, "score": "charts/épisode.return"}


def test_a_new_family_gets_its_runs_and_reruns_recorded(stored, toy_study, assert_recorded):
    results = stored(toy_study | {"hill": [2, 5]}, wandb="offline")
    runs = read_offline_runs(results.folder)
    assert sorted(run.job_type for run in runs) == ["across"] + ["rerun"] * 6 + ["run"] * 12
    assert_recorded(runs, results)
    [table] = [run.read_table("across") for run in runs if run.job_type == "across"]
    columns = ["algorithm", "rate", "tuned_once", "sensitivity"]
    assert table[columns].to_numpy().tolist() == results.across[columns].to_numpy().tolist()


@pytest.mark.slow
def test_a_large_study_gets_a_run_for_each_algorithm_and_task(stored, toy_study, assert_recorded):
    grid = {"Climber": {"rate": [n / 100 for n in range(1, 52)]}}
    results = stored(toy_study | {"hill": [2, 5], "algorithms": grid}, wandb="offline")
    assert len(results.runs) == 306
    runs = read_offline_runs(results.folder)
    names = sorted(run.fields["display_name"] for run in runs)
    assert names == ["Climber on hill at 2", "Climber on hill at 5", "across"]
    assert_recorded(runs, results)


@pytest.mark.parametrize(("runs", "job_types"), [(150, {"run", "rerun"}), (151, {"algorithm"})])
def test_the_limit_is_300_runs_without_reruns(stored, toy_study, runs, job_types):
    results = stored(toy_study | {"runs": runs, "moves": 2})
    assert {entry.job_type for entry in list_entries(results)} == job_types


def test_a_search_is_judged_by_its_samples_from_the_start(stored, toy_study, monkeypatch):
    algorithms = {"Climber": {"rate": {"uniform": [0.1, 0.9]}}}
    search = {"method": "random", "samples": 4}
    results = stored(toy_study | {"algorithms": algorithms, "search": search})
    [sweep] = results.plan.sweeps
    results = Results(results.store, results.plan.replace(sweeps=[sweep.replace(points=[])]))
    monkeypatch.setattr(entries, "MAX_SEPARATE_RUNS", 11)
    assert not entries.StudyRecord(results, "identity").by_run


def test_an_algorithms_run_says_which_parameters_matter(stored, td_study):
    results = stored(td_study)
    tables = [entry.tables["importance"] for entry in list_entries(results)]
    assert [table["parameter"].tolist() for table in tables] == [["alpha", "lmbda"]] * 2
    assert pd.concat(tables).equals(results.importance)


def test_a_race_says_how_many_runs_each_instance_had(stored, toy_study, monkeypatch):
    grid = {"Climber": {"rate": [n / 10 for n in range(1, 10)]}}
    results = stored(toy_study | {"algorithms": grid, "runs": 9, "race": True, "rerun": False})
    assert len(list_entries(results)) == 6 * 1 + 2 * 3 + 9

    monkeypatch.setattr(entries, "MAX_SEPARATE_RUNS", 0)
    [entry] = list_entries(results)
    assert sorted(entry.tables["instances"]["runs"]) == [1] * 6 + [3, 3, 9]
    assert entry.summary["best/runs"] == 9


def test_parameters_of_any_type_and_metrics_of_any_name(stored, own_study):
    own_study["algorithms"]["Mine"] |= {"decay": None, "study": math.inf}
    results = stored(own_study, wandb="offline")
    runs = read_offline_runs(results.folder)
    assert len(runs) == 8
    [run] = [
        run for run in runs if run.fields["display_name"].endswith("[8, 8] optimiser=<b> run 1")
    ]
    assert (run.config["net"], run.config["optim.lr"], run.config["decay"]) == ([8, 8], 0.5, None)
    assert (run.config["study"], run.config["parameter/study"]) == (results.plan.name, "Infinity")
    assert [row["_step"] for row in run.history] == [0, 1, 2, 3]
    assert [int(row["charts/épisode.return"]) for row in run.history] == [0, 2, 4, 6]
    assert [row.get("logged/_loss") for row in run.history] == [None, 0.5, None, None]


@pytest.mark.parametrize("limit", [300, 0], ids=["by run", "by algorithm"])
def test_no_credential_or_home_directory_is_recorded(
    stored, own_study, tmp_path, monkeypatch, limit
):
    monkeypatch.setattr(entries, "MAX_SEPARATE_RUNS", limit)
    own_study["algorithms"]["Mine"] |= {
        "api_key": ["hunter2-a", "hunter2-b"],
        "argv": [["--api-key", "hunter2"]],
        "OPENAI_KEY": "hunter2",
        "data": [f"{tmp_path}/easy.csv", "https://me:hunter2@example.org/hard.csv"],
    }
    own_study["env_kwargs"] = {"token": "hunter2", "map": f"{tmp_path}/map.txt", "size": 3}
    own_study["env_kwargs"]["headers"] = [["Authorization", "Basic hunter2"]]
    recorded = list_entries(stored(own_study | {"env": ["Maze", "Pit"], "runs": 1}))

    tables = [table for entry in recorded for table in entry.tables.values()]
    tables += [entry.curves.table for entry in recorded if entry.curves]
    text = json.dumps(
        [[entry.name, entry.group, entry.config, entry.summary] for entry in recorded]
    )
    text += "".join(table.to_csv() for table in tables)
    assert "easy.csv" in text and "example.org/hard.csv" in text
    assert "hunter2" not in text and str(tmp_path) not in text


@pytest.mark.slow
@pytest.mark.parametrize("runs", [2, 80], ids=["by run", "by algorithm"])
def test_own_code_reaches_a_server_whole(stored, own_study, server, rlsweep, tmp_path, runs):
    own_study["algorithms"]["Mine"] |= {"study": math.inf, "data": f"{tmp_path}/easy.csv"}
    results = stored(own_study | {"runs": runs})
    ended = rlsweep("publish", results.folder)
    assert ended.status == 0, ended.err
    if runs == 2:
        nets = sorted(run.config["net"] for run in server.list_runs("run"))
        assert nets == [[8]] * 4 + [[8, 8]] * 4
    else:
        [run] = server.list_runs("algorithm")
        assert set(run.read_table("instances")["net"]) == {"[8]", "[8, 8]"}
        assert run.read_table("curves_table")["step"].tolist() == [0, 10, 20, 30]
    assert str(tmp_path) not in repr([server.list_runs(), server.reports, server.artifacts])
