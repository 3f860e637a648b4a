import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from ray_experiments.analysis.report.across_tasks import describe_across_tasks
from ray_experiments.analysis.report.findings import StudyFindings
from ray_experiments.reporting import outputs
from ray_experiments.results.summary import build_summary


def list_texts(node):
    """Return a report's plain text."""
    if isinstance(node, dict):
        return [node["text"]] if "text" in node else list_texts(list(node.values()))
    return [text for child in node for text in list_texts(child)] if isinstance(node, list) else []


@pytest.mark.slow
def test_publishing_again_adds_what_is_new_and_keeps_the_report(
    stored, td_study, server, rlsweep, assert_recorded
):
    name = "<script>/#? [a](b)"
    results = stored(td_study := td_study | {"name": name})
    first = rlsweep("publish", results.folder)
    assert first.status == 0, first.err
    assert_recorded(server.list_runs("algorithm"), results)
    [(_, project)], [report], [figures] = (
        server.projects,
        server.reports.values(),
        server.list_runs("figures"),
    )
    assert first.out == f"{server.url}/me/{project}/reports/script-a-b--{report['id']}\n"
    assert report["displayName"] == name
    findings, drawn = (
        StudyFindings(build_summary(results)).get_sentences(),
        outputs.get_figures(results),
    )
    assert findings
    assert {name, *findings} <= set(list_texts(json.loads(report["spec"])))
    assert "markdown-block" not in report["spec"]
    assert drawn
    for item in drawn:
        assert f'"figures/{item.name}"' in report["spec"]
        assert (
            figures.files[figures.summary[f"figures/{item.name}"]["path"]] == item.path.read_bytes()
        )
    assert not server.tokens

    report |= {"spec": '{"edited": 1}', "displayName": "Mine", "description": ""}
    server.operations.clear()
    assert rlsweep("publish", results.folder).out == first.out
    assert not {"UpsertBucket", "upload", "files", "upsertView"} & set(server.operations)

    td_study["algorithms"]["TD"] = {"alpha": [0.02, 0.05], "lmbda": 0.5}
    results = stored(td_study)
    assert rlsweep("publish", results.folder).status == 0
    assert_recorded(server.list_runs("algorithm"), results)
    assert (len(server.list_runs()), server.reports[report["id"]]["displayName"]) == (3, "Mine")

    assert rlsweep("publish", results.folder, "--replace").out == first.out
    assert [item["displayName"] for item in server.reports.values()] == [name]
    key = os.environ["WANDB_API_KEY"].encode()
    assert not any(key in path.read_bytes() for path in results.folder.rglob("*") if path.is_file())
    assert key not in repr([server.list_runs(), server.reports, server.artifacts]).encode()


@pytest.mark.slow
def test_missing_key(stored, td_study, server, rlsweep, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    ended = rlsweep("publish", stored(td_study).folder)
    assert (ended.status, ended.out, server.operations) == (1, "", [])
    assert "wandb login" in ended.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--share"], "whole W&B project"),
        (["--project", "a/b"], "project 'a/b'"),
        (["--project", " "], "project ' '"),
        (["--entity", "a:b"], "entity 'a:b'"),
        (["elsewhere"], "holds no results"),
    ],
)
def test_bad_input_uploads_nothing(stored, td_study, server, rlsweep, words, cause):
    ended = rlsweep("publish", stored(td_study).folder, *words)
    assert (ended.status, server.operations) == (2, [])
    assert cause in ended.err


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["y\n", "\n"])
def test_share_asks_first(stored, pg_study, server, rlsweep, monkeypatch, assert_recorded, answer):
    results = stored(pg_study)
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(answer))
    terminal.isatty = lambda: True
    ended = rlsweep("publish", results.folder, "--share")
    assert_recorded(server.list_runs("run"), results)
    [(entity, project)] = server.projects
    assert "whole W&B project" in ended.err
    assert project in ended.err
    opened = [token["projects"] for tokens in server.tokens.values() for token in tokens]
    assert opened == [[{"entityName": entity, "name": project}]] * (answer == "y\n")
    assert ("accessToken=public-token" in ended.out) == (answer == "y\n")


@pytest.mark.slow
def test_projects(stored, td_study, server, rlsweep, tmp_path):
    directories = [stored(td_study, tmp_path / name).folder for name in "ab"]
    assert len(rlsweep("publish", *directories).out.split()) == 2
    assert (len(server.projects), len(server.reports)) == (2, 2)  # though they share a name

    ended = rlsweep(
        "publish", *directories, "--project", "both", "--entity", "team", "--share", "--yes"
    )
    assert (len(server.projects["team", "both"]), len(server.reports)) == (6, 3)
    assert ended.out.endswith("?accessToken=public-token\n")


@pytest.mark.slow
def test_all_takes_every_setting(stored, td_study, pg_study, server, rlsweep):
    for study in (td_study, td_study | {"seed": 5}, pg_study):
        directory = stored(study).folder
    assert rlsweep("publish", directory, "--all").status == 0
    assert [len(server.list_runs(kind)) for kind in ("algorithm", "run", "figures")] == [4, 3, 3]
    assert len(server.reports) == 1


@pytest.mark.slow
def test_lost_ledger_or_deleted_run(stored, pg_study, server, rlsweep, assert_recorded):
    results = stored(pg_study, wandb="online")
    assert rlsweep("publish", results.folder).status == 0
    [(location, runs)] = server.projects.items()
    server.DeleteRun(json.dumps([*location, next(iter(runs))]))
    assert rlsweep("publish", results.folder).status == 0
    assert_recorded(server.list_runs("run"), results)

    shutil.rmtree(results.folder / "wandb")
    assert rlsweep("publish", results.folder).status == 0
    assert_recorded(server.list_runs("run"), results)
    assert (len(server.list_runs()), len(server.reports)) == (4, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [429, "drop", "drop after"])
def test_passing_faults_are_ridden_out(stored, pg_study, server, rlsweep, assert_recorded, fault):
    results, hit = stored(pg_study), ("Viewer", "UpsertBucket", "files", "upload")
    server.fault = lambda name: (
        fault if name in hit and server.operations.count(name) == 1 else None
    )
    ended = rlsweep("publish", results.folder)
    assert ended.status == 0, ended.err
    assert_recorded(server.list_runs("run"), results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        *[("files", 429), ("upload", "drop"), ("upsertView", 429)],
        *[(name, 403) for name in ("files", "upload", "CreateRunFiles", "CommitArtifact")],
    ],
)
def test_lasting_fault_fails_and_the_next_publish_is_whole(
    stored,
    td_study,
    server,
    rlsweep,
    assert_recorded,
    find_processes,
    monkeypatch,
    operation,
    fault,
):
    results = stored(td_study)
    with monkeypatch.context() as patch:
        patch.setenv("RLSWEEP_WANDB_TIMEOUT", "5")
        patch.setattr(server, "fault", lambda name: fault if name == operation else None)
        ended = rlsweep("publish", results.folder)
    assert (ended.status, ended.out) == (1, "")
    assert operation in server.operations
    assert not find_processes(results.folder)

    assert rlsweep("publish", results.folder).status == 0
    assert_recorded(server.list_runs("algorithm"), results)
    assert len(server.reports) == 1


def test_one_publish_restores_all_deleted_runs_without_the_ledger(
    stored, toy_study, server, rlsweep, assert_recorded, monkeypatch
):
    results = stored(toy_study)
    assert rlsweep("publish", results.folder).status == 0
    [(location, runs)] = server.projects.items()
    for name in list(runs)[:3]:
        server.DeleteRun(json.dumps([*location, name]))
    shutil.rmtree(results.folder / "wandb")

    monkeypatch.setenv("RLSWEEP_WANDB_TIMEOUT", "15")
    ended = rlsweep("publish", results.folder)

    assert ended.status == 0, ended.err
    assert_recorded(server.list_runs(), results)
    [report] = server.reports.values()
    spec = json.loads(report["spec"])
    grids = [block["metadata"] for block in spec["blocks"] if block["type"] == "panel-grid"]
    assert len(grids) == 3  # the runs, the reruns and the figures
    for grid in grids[:2]:
        line, bars = (panel["config"] for panel in grid["panelBankSectionConfig"]["panels"])
        assert (line["xAxis"], line["metrics"]) == ("step", ["height"])
        assert min(line["limit"], bars["limit"], bars["barLimit"]) >= 300
        assert server.list_runs("run")[0].config["study_id"] in json.dumps(grid["runSets"])


@pytest.mark.parametrize(
    "name",
    ["cartpole", *(pytest.param(name, marks=pytest.mark.slow) for name in ("own_rule", "rllib"))],
)
def test_what_the_first_release_published_is_not_uploaded_again(server, rlsweep, tmp_path, name):
    """first_release.json lists what that release's `publish` uploaded for each stored study."""
    published = json.loads(Path(__file__).with_name("first_release.json").read_text())[name]
    stored = Path(__file__).parents[2] / "release/data/stored" / name
    directory, project = shutil.copytree(stored, tmp_path / name), published["project"]
    notes = [["folder", "identity", published["identity"]]]
    for key, run in published["runs"].items():
        server.UpsertBucket(project=project, name=key, jobType=run["job_type"])
        notes.append([f"{server.url}/me/{project}", key, run["version"]])
    server.upsertView(None, "me", project, description=published["report"], displayName="Old")
    (directory / "wandb").mkdir()
    (directory / "wandb/ledger.jsonl").write_text("\n".join(map(json.dumps, notes)))

    ended = rlsweep("publish", directory)

    assert ended.status == 0, ended.err
    runs = server.projects["me", project]
    assert runs.keys() == published["runs"].keys()
    renamed = [run for run in runs.values() if run.config.get("algorithm") == "RLlibPPO"]
    assert len(renamed) == (1 if name == "rllib" else 0)
    for key, run in runs.items():
        if run.job_type == "figures":  # They are drawn afresh.
            assert run.config["study_id"] == published["runs"][key]["study_id"]
        elif run.config.get("algorithm") == "RLlibPPO":
            # Renaming it from PPO reopens this run, of which the stand-in holds no rows.
            assert [row["Iteration"] for row in run.history] == list(range(len(run.history)))
        else:
            assert not run.history
    assert [report["displayName"] for report in server.reports.values()] == ["Old"]


@pytest.mark.slow
def test_a_report_on_several_tasks_compares_them_first(stored, toy_study, server, rlsweep):
    grid = {"Climber": {"rate": [0.1, 0.5], "noise": [0, 0.9]}}
    results = stored(toy_study | {"hill": [2, 5], "algorithms": grid})
    ended = rlsweep("publish", results.folder)
    assert ended.status == 0, ended.err
    [report], [across], [figures] = (
        server.reports.values(),
        *map(server.list_runs, ("across", "figures")),
    )
    displayed = list_texts(json.loads(report["spec"]))
    assert set(describe_across_tasks(results.comparison)) <= set(displayed)
    headings = ["Across tasks", "Results on hill at 2", "Results on hill at 5", "Figures"]
    assert [text for text in displayed if text in headings] == headings
    assert across.config["study_id"] in report["spec"]
    assert figures.read_table("importance")["parameter"].tolist() == ["rate", "noise"]
