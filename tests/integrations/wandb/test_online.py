import socket

import pytest

from ray_experiments.integrations.wandb.process import record_study
from ray_experiments.storage.checkpoints import Checkpoint, encode_checkpoint

from .offline_reader import read_offline_runs

SLOW_FAULTS = ["HTTP 429", "no network", "wrong key", "drops"]


@pytest.fixture
def running_study(stored, pg_study, tmp_path):
    """A one-run study whose result is held back, so that a test can play its progress."""
    results = stored(pg_study | {"runs": 1})
    [(run, log)] = results.read_run_logs().items()
    (results.folder / "scores").rename(tmp_path / "held")

    class RunningStudy:
        directory, finished = results.folder, results

        def save_progress(self, iterations, shift=0):
            state = {name: column[:iterations] for name, column in log.items()}
            state["AverageReturn"] = state["AverageReturn"] + shift
            results.store.checkpoints.write_chunks(encode_checkpoint(run, Checkpoint(0.5, state)))

        def finish(self):
            (tmp_path / "held").rename(results.folder / "scores")

    return RunningStudy()


@pytest.mark.slow
def test_td_study_goes_online_and_offline(stored, td_study, server, assert_recorded):
    results = stored(td_study, wandb="online")
    assert_recorded(server.list_runs(), results)
    assert_recorded(read_offline_runs(results.folder), results)

    server.operations.clear()
    stored(td_study, wandb="online")
    assert not server.operations


def test_pg_run_is_live_before_it_finishes(running_study, server, wait_until, assert_recorded):
    with record_study(running_study.directory, "online") as request_finish:
        running_study.save_progress(2)
        [run] = wait_until(
            server.list_runs
        )  # W&B sends rows every 15 s, so a slow test waits for those.
        assert run.exit_code is None
        running_study.finish()
        request_finish()
    assert_recorded(server.list_runs(), running_study.finished)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 1], ids=["resumed", "started over and differs"])
def test_interrupted_live_run_is_completed_once(
    running_study, server, wait_until, assert_recorded, shift
):
    running_study.save_progress(2, shift)
    with pytest.raises(KeyboardInterrupt), record_study(running_study.directory, "online"):
        wait_until(lambda: [run for run in server.list_runs() if len(run.history) == 2])
        raise KeyboardInterrupt
    running_study.finish()
    with record_study(running_study.directory, "online") as request_finish:
        request_finish()
    assert_recorded(server.list_runs(), running_study.finished)
    assert len(server.deleted) == shift


@pytest.mark.slow
def test_failed_trial_is_a_failed_run(running_study, server, wait_until):
    running_study.save_progress(2)
    with record_study(running_study.directory, "online") as request_finish:
        [run] = wait_until(server.list_runs)
        request_finish()
    assert (run.exit_code, len(run.history)) == (1, 2)


@pytest.mark.parametrize(
    "fault_name",
    ["no key"] + [pytest.param(fault, marks=pytest.mark.slow) for fault in SLOW_FAULTS],
)
def test_a_server_fault_loses_no_result(
    stored, td_study, server, assert_recorded, monkeypatch, caplog, fault_name
):
    with monkeypatch.context() as patch, socket.socket() as unconnected_socket:
        if fault_name == "no key":
            patch.delenv("WANDB_API_KEY")
        elif fault_name == "wrong key":
            patch.setenv("WANDB_API_KEY", "bad0" * 10)
        elif fault_name == "no network":
            unconnected_socket.bind(("127.0.0.1", 0))
            patch.setenv(
                "WANDB_BASE_URL", f"http://127.0.0.1:{unconnected_socket.getsockname()[1]}"
            )
        else:
            patch.setattr(server, "fault", lambda _: 429 if fault_name == "HTTP 429" else "drop")
        patch.setenv("RLSWEEP_WANDB_TIMEOUT", "3")
        results = stored(td_study, wandb="online")
    assert "online W&B record is not complete" in caplog.text
    assert "rlsweep publish" in caplog.text
    assert ("wandb login" in caplog.text) == (fault_name == "no key")
    assert ("cannot be reached" in caplog.text) == ("key" not in fault_name)
    assert "bad0" not in caplog.text
    assert len(results.instances) == 12
    assert_recorded(read_offline_runs(results.folder), results)
    assert not server.list_runs()
