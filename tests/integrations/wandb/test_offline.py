import os
import shutil
import signal
import subprocess
import sys

import pytest

import ray_experiments
from ray_experiments.integrations.wandb import process
from ray_experiments.integrations.wandb.process import record_study

from .offline_reader import read_offline_runs


def test_td_study_is_recorded_and_widened_without_duplicates(
    stored, td_study, assert_recorded, monkeypatch
):
    results = stored(td_study, wandb="offline")
    assert results.instances["diverged"].any()
    assert_recorded(read_offline_runs(results.folder), results)
    before = set(results.folder.glob("wandb/offline-run-*"))

    with monkeypatch.context() as patch:
        patch.setattr(process, "JobProcess", None)  # With nothing new, none may start.
        stored(td_study, wandb="offline")

    td_study["algorithms"]["TD"] = {"alpha": [0.01, 0.05, 0.1], "lmbda": [0, 0.5, 0.9]}
    results = stored(td_study, wandb="offline")
    assert_recorded(read_offline_runs(results.folder), results)
    assert len(before & set(results.folder.glob("wandb/offline-run-*"))) == 1  # GTD's is untouched.


@pytest.mark.slow
def test_pg_runs_on_one_reused_trainable_are_each_whole(stored, pg_study, assert_recorded):
    results = stored(pg_study, wandb="offline")
    assert_recorded(read_offline_runs(results.folder), results)

    pg_study["algorithms"]["PG"]["batch_size"].append(80)
    results = stored(pg_study | {"runs": 4}, wandb="offline")
    assert (len(results.runs), len(results.reruns)) == (8, 4)
    assert_recorded(read_offline_runs(results.folder), results)


def test_record_holds_nothing_of_the_user_and_stays_in_the_directory(
    stored, td_study, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("A_SECRET", "not-for-wandb")
    monkeypatch.setenv("WANDB_TAGS", "not-for-wandb")
    monkeypatch.setenv("WANDB_MODE", "online")
    name = "../<script>$x_1 #?%:é"
    results = stored(
        td_study | {"name": name}, tmp_path / "my résults" / ("x" * 120), wandb="offline"
    )

    for run in (runs := read_offline_runs(results.folder)):
        assert run.config["study"] == run.fields["run_group"] == name
        assert run.fields["project"].startswith("script-x_1-")
        assert not {"git", "host"} & run.fields.keys()
        assert not {"environment", "stats", "output_raw"} & set(run.lines["records"])
        assert all(file.startswith("media/table/") for file in run.files)
    assert len(runs) == 2
    for contents in (path.read_bytes() for path in results.folder.rglob("*") if path.is_file()):
        assert os.environ["WANDB_API_KEY"].encode() not in contents
        assert b"not-for-wandb" not in contents
    assert not server.operations
    assert not list((tmp_path / "home").rglob("*wandb*"))
    assert not list(results.folder.glob("wandb/.*"))
    shutil.copytree(results.folder, tmp_path / "copy")  # It fails on a link that leads nowhere.


def test_a_link_that_an_earlier_release_left_is_removed(stored, toy_study, tmp_path):
    logs = stored(toy_study).folder / "wandb/offline-run-20260101_120000-0123456789abcdef/logs"
    logs.mkdir(parents=True)
    (logs / "debug-core.log").symlink_to(tmp_path / "gone")
    shutil.copytree(stored(toy_study).folder, tmp_path / "copy")


def test_wandb_that_cannot_write_costs_no_result(stored, td_study, tmp_path, caplog):
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "wandb").write_text("in the way")
    assert len(stored(td_study, wandb="offline").instances) == 12
    assert "offline W&B record is not complete" in caplog.text


def test_killed_worker_costs_no_result(stored, td_study, find_processes, wait_until, caplog):
    directory = stored(td_study).folder
    with record_study(directory, "offline") as request_finish:
        wait_until(lambda: find_processes(directory))[0].kill()
        request_finish()
    assert "status -9" in caplog.text


def test_interrupt_leaves_no_process(stored, td_study, find_processes, wait_until):
    directory = stored(td_study).folder
    with pytest.raises(KeyboardInterrupt), record_study(directory, "online"):
        wait_until(
            lambda: len(find_processes(directory)) >= 3
        )  # one for each record, and W&B's service
        raise KeyboardInterrupt
    assert not find_processes(directory)
    assert not list(directory.glob("wandb/.*"))


@pytest.mark.slow
def test_sigkill_leaves_no_process(stored, td_study, find_processes, wait_until):
    directory = stored(td_study).folder
    script = (
        "import pathlib, sys; from ray_experiments.integrations.wandb.process import record_study\n"
        "with record_study(pathlib.Path(sys.argv[1]), 'online'): input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, directory], stdin=subprocess.PIPE
    ) as command:
        wait_until(lambda: len(find_processes(directory)) >= 3)
        command.send_signal(signal.SIGKILL)
    wait_until(lambda: not find_processes(directory))
    wait_until(lambda: not list(directory.glob("wandb/.*")))  # The supervisor kills first.


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"algorithms": {"TD": {"alpha": 1e6, "lmbda": 0.9}}},
        {"runs": 1, "rerun": False},
        {
            "search": {"method": "random", "samples": 5},
            "algorithms": {"TD": {"alpha": [0.001, 0.003, 0.01, 0.03], "lmbda": [0, 0.5, 0.9]}},
        },
        {
            "steps": 10,
            "algorithms": {"TD": {"alpha": [n / 1e5 for n in range(1, 5002)], "lmbda": [0, 1]}},
        },
    ],
    ids=["all diverge", "one run", "search", "over 10,000 instances"],
)
def test_unusual_studies(stored, td_study, assert_recorded, change):
    results = stored(td_study | change, wandb="offline")
    assert_recorded(read_offline_runs(results.folder), results)


@pytest.mark.slow
def test_moved_or_damaged_record_gains_no_duplicates(stored, td_study, assert_recorded, tmp_path):
    moved = stored(td_study, wandb="offline").folder.rename(tmp_path / "moved")
    shutil.rmtree(next(moved.glob("wandb/offline-run-*")))
    with (moved / "wandb/ledger.jsonl").open("a") as state_file:
        state_file.write('\n["offline", "cut sh')
    results = stored(td_study, moved, wandb="offline")
    assert_recorded(read_offline_runs(moved), results)


@pytest.mark.slow
@pytest.mark.parametrize("study", ["td_study", "pg_study"])
def test_wandb_sync_uploads_the_record(stored, server, assert_recorded, request, study):
    results = stored(request.getfixturevalue(study), wandb="offline")
    command = [sys.executable, "-m", "wandb", "sync", *results.folder.glob("wandb/offline-run-*")]
    subprocess.run(command, cwd=results.folder, check=True, stdin=subprocess.DEVNULL)
    assert_recorded(server.list_runs(), results)


@pytest.mark.slow
def test_three_trials_on_one_ray_worker(pg_study, assert_recorded, tmp_path):
    results = ray_experiments.run(
        pg_study, tmp_path / "results", cpus=1, engine="ray", figures=False
    )
    assert len(results.runs) == 3
    assert_recorded(read_offline_runs(results.folder), results)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace") or os.geteuid(), reason="needs strace and root")
def test_offline_uses_no_network_and_writes_only_in_the_directory(stored, td_study, tmp_path):
    directory, trace = stored(td_study).folder, tmp_path / "trace"
    script = (
        "import pathlib, sys; from ray_experiments.integrations.wandb.process import record_study\n"
        "with record_study(pathlib.Path(sys.argv[1]), 'offline') as finish: finish()"
    )
    calls = "trace=bind,connect,sendto,openat,mkdir,mkdirat"
    strace = ["strace", "-f", "-y", "-e", calls, "-o", trace]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = ["unshare", "--net", *strace, sys.executable, "-c", script, directory]
    subprocess.run(command, env=environment, check=True)

    lines = trace.read_text().splitlines()
    assert any("bind(" in line and "AF_UNIX" in line for line in lines)
    # Importing urllib3 binds ::1 for a moment, to see whether there is IPv6.
    assert not [line for line in lines if "AF_INET" in line and '"::1"' not in line]
    writes = [line for line in lines if "O_CREAT" in line or "mkdir" in line]
    paths = {line.split('"')[1] for line in writes if '"' in line}
    assert any(path.endswith(".wandb") for path in paths)
    outside = {
        path for path in paths if path.startswith("/") and not path.startswith(str(directory))
    }
    assert outside <= {"/dev/null"}
