"""Cleanup of temporary directories and child processes, without Ray."""

import signal
import tempfile

import pytest

from ray_experiments.core import host

HOLDS_A_DIRECTORY = """
import time
from ray_experiments.core import host
with host.create_temp_directory() as directory:
    (directory / "deep").mkdir()
    (directory / "deep/file").touch()
    print(directory.name)
    time.sleep(60)
"""
# The worker starts a daemon, whose parent exits, and a child with an empty environment.
SUPERVISES_A_WORKER = """
import os, subprocess, sys, time
from ray_experiments.core import host
from ray_experiments.core.supervisor import Supervisor

worker = "(setsid sleep 61 &); env -i TEST_MARK=$TEST_MARK sleep 62 & echo ready; wait"
with host.create_temp_directory() as directory, Supervisor(marker=str(directory)) as supervisor:
    variables = supervisor.marker_variables
    subprocess.Popen(["sh", "-c", worker], env=os.environ | variables, start_new_session=True)
    subprocess.Popen(["tail", "-f", "/dev/null"], start_new_session=True)  # the caller's own
    time.sleep(60)
"""


def test_only_dead_commands_directories_are_cleared(python, monkeypatch, tmp_path):
    live, dead = python(HOLDS_A_DIRECTORY), python(HOLDS_A_DIRECTORY)
    for process in (live, dead):
        process.wait_for(lambda process=process: process.out.endswith("\n"))
    dead.kill()
    dead.wait()
    base = live.temp_directory
    (base / "rlsweep-results").mkdir()  # a user's directory, or that of an older rlsweep
    (tmp_path / host.LOCK_FILE).touch()
    (base / "rlsweep-link").symlink_to(tmp_path)
    assert (base / dead.out.strip()).exists()

    monkeypatch.setattr(tempfile, "tempdir", str(base))
    with host.create_temp_directory() as own:
        host.remove_abandoned_temp_directories()
        kept = {path.name for path in base.iterdir()}
    assert kept == {live.out.strip(), own.name, "rlsweep-results", "rlsweep-link"}
    assert (base / live.out.strip() / "deep/file").exists()
    assert (tmp_path / host.LOCK_FILE).exists()
    assert not own.exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_sessions_processes_end_with_it_and_no_others_do(number, python):
    driver = python(SUPERVISES_A_WORKER)
    driver.wait_for(
        lambda: len(driver.find_processes("sleep")) == 2 and driver.find_processes("tail")
    )
    [unrelated] = driver.find_processes("tail")
    driver.send_group_signal(number)
    driver.wait(30)
    assert driver.find_leaks(timeout=10, ignored=[unrelated]) == []
    assert unrelated in driver.list_processes()


WATCHES_A_CHILD = """
import os, subprocess, time
from ray_experiments.core.supervisor import Supervisor

os.mkdir("work")
supervisor = Supervisor(["work"])
child = subprocess.Popen(["sh", "-c", "setsid sleep 61 & sleep 62"], start_new_session=True)
supervisor.watch(child.pid)
if os.fork() == 0:  # A fork holds copies of all of the parent's descriptors.
    time.sleep(60)
if os.environ["CLOSE"]:
    supervisor.close()
print("ready")
time.sleep(60)
"""


@pytest.mark.parametrize("is_closed", [False, True])
def test_an_open_supervisor_cleans_up_although_a_fork_survives(is_closed, python, tmp_path):
    parent = python(WATCHES_A_CHILD, CLOSE="1" * is_closed)
    parent.wait_for(lambda: "ready" in parent.out and len(parent.find_processes("sleep")) == 2)
    parent.kill()
    parent.wait_for_process_count(4 if is_closed else 1)  # the fork, and the child's tree
    assert (tmp_path / "work").exists() == is_closed
