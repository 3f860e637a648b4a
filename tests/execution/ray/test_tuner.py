"""The Ray engine's handling of faults, with workers that start quickly and fail on demand."""

import importlib
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import ray

import ray_experiments
from ray_experiments import TrialsFailed, load
from ray_experiments.errors import StoreError
from ray_experiments.execution import scheduler
from ray_experiments.execution.ray import tuner
from ray_experiments.execution.ray.session import is_running
from ray_experiments.storage.store import Store

HERE = Path(__file__).parent
STUDY = {"hill": 2, "moves": 8, "runs": 3, "algorithms": ["Climber"]}


@pytest.fixture(scope="module")
def faults_directory(tmp_path_factory, toy_family):
    directory = tmp_path_factory.mktemp("faults")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE)
        patch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
        patch.setenv("FAULTS", str(directory))
        patch.setenv("DRIVER", str(os.getpid()))
        importlib.import_module("fragile_family")  # which registers itself
        yield directory
        del sys.modules["fragile_family"]


@pytest.fixture
def faults(faults_directory):
    for path in faults_directory.iterdir():
        path.unlink()
    return faults_directory


@pytest.fixture
def run(faults, tmp_path):
    def run(out="out", **options):
        options = {"engine": "ray", "wandb": "off", "figures": False} | options
        return ray_experiments.run(STUDY, tmp_path / out, **options)

    return run


@pytest.fixture
def expected(run, faults):
    runs = run("uninterrupted", engine="inline").runs
    (faults / "starts").unlink()
    return runs


def read_starts(faults):
    """Return the run index and the worker's pid for each start of a run."""
    return [line.split() for line in (faults / "starts").read_text().splitlines()]


class TestInTheCallersSession:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def session(cls, faults_directory):
        with ray_experiments.local_ray(cpus=2):
            yield

    def test_five_crashes_fail_a_run_and_only_that_run(self, run, faults, expected):
        (faults / "die").write_text("6")
        with pytest.raises(TrialsFailed, match=r"(?s)1 of .*run 1: its worker died 5") as failed:
            run()
        assert (faults / "die").read_text() == "1"
        assert failed.value.results.curves()["run"].unique().tolist() == [0, 2]
        pd.testing.assert_frame_equal(run().runs, expected, check_exact=True)  # after one more
        assert [run for run, _ in read_starts(faults)].count("1") == 7

    @pytest.mark.slow
    def test_crashes_do_not_count_while_a_run_gets_further(self, run, faults, expected):
        (faults / "die after a checkpoint").write_text("6")
        pd.testing.assert_frame_equal(run().runs, expected, check_exact=True)
        assert (faults / "die after a checkpoint").read_text() == "0"

    def test_a_limit_of_one_cpu_uses_one_worker(self, run, faults):
        run(cpus=1, instances_per_trial=1)
        assert len(read_starts(faults)) == 3
        assert len({process for _, process in read_starts(faults)}) == 1

    @pytest.mark.slow
    def test_a_run_that_hangs_is_named_once(self, run, faults, monkeypatch, caplog):
        monkeypatch.setattr(scheduler, "STALL_SECONDS", 1)
        (faults / "hang").write_text("1")
        run(instances_per_trial=1)
        assert caplog.text.count("run 1 has made no progress") == 1

    @pytest.mark.slow
    def test_ctrl_c_keeps_finished_work_and_frees_the_cpus(self, run, faults, expected, tmp_path):
        (faults / "interrupt").write_text("1")
        with pytest.raises(KeyboardInterrupt):
            run(cpus=1, instances_per_trial=1)
        assert load(tmp_path / "out").curves()["run"].unique().tolist() == [0]
        assert ray.get(ray.remote(num_cpus=2)(lambda: "free").remote(), timeout=30) == "free"
        pd.testing.assert_frame_equal(run().runs, expected, check_exact=True)

    @pytest.mark.slow
    def test_a_full_disk_is_the_drivers_error_and_no_trials(self, run, monkeypatch):
        def add(*_):
            raise StoreError("no space left")

        monkeypatch.setattr(Store, "add", add)
        with pytest.raises(StoreError, match="no space left"):
            run()


@pytest.mark.slow
def test_large_results_that_wait_to_be_stored_survive_the_raylet(faults, python):
    """In a process of its own, which Ray would end if they were still in its shared memory."""
    (faults / "kill raylet").write_text("1")
    (faults / "large").touch()
    process = python(
        "import fragile_family, ray_experiments\n"
        "from ray_experiments.execution import scheduler\n"
        "scheduler.FLUSH_SECONDS = float('inf')\n"
        f"ray_experiments.run({STUDY}, 'out', cpus=1, engine='ray', wandb='off', figures=False)"
    )
    assert process.wait(300) == 0, process.err
    assert sorted(run for run, _ in read_starts(faults)) == ["0", "1", "1", "2"]


@pytest.mark.slow
def test_a_private_session_is_replaced_but_not_forever(run, faults, expected, monkeypatch, caplog):
    monkeypatch.setattr(tuner, "MAX_RESTARTS", 1)
    (faults / "kill raylet").write_text("3")
    with pytest.raises(ConnectionError, match="one of Ray's own processes died"):
        run(cpus=1)
    assert (faults / "kill raylet").read_text() == "1"
    assert not is_running()
    pd.testing.assert_frame_equal(run(cpus=1).runs, expected, check_exact=True)
    assert caplog.text.count("goes on in a new session") == 2
