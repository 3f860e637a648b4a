"""Kills a process's children and removes its temporary directories if it dies, however it dies.

The parent holds a POSIX record lock on an unnamed file, and the supervisor process, which is this
module run as a program, blocks on the same lock. The kernel releases it when the parent dies.
Unlike a pipe, such a lock is not inherited by the parent's forks.

psutil is imported only where it is used, since most supervisors never need it.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from ray_experiments.core.host import remove_abandoned_temp_directories

MARKER_VARIABLE = "RLSWEEP_SESSION"
# A process that is blocked in the kernel, as on an unresponsive network disk, survives SIGKILL.
KILL_TIMEOUT_SECONDS = 5
PID_WIDTH = 20  # The file holds one padded pid, so that a single write replaces it.


class Supervisor:
    """A process that cleans up if this one dies before `close`. It is also a context manager.

    It kills the process tree given to `watch` and every process with `marker_variables`, then
    removes `directories` and this user's abandoned temporary directories.

    Args:
        directories: Directories to remove.
        marker: A value for MARKER_VARIABLE that is unique on this machine. It identifies
            descendants even after they have been reparented.

    Attributes:
        marker_variables: Environment variables to pass to each process that `marker` is to cover.
    """

    def __init__(self, directories: Sequence[str | Path] = (), marker: str = "") -> None:
        self._marker = marker
        # Without SPT_NOENV, setproctitle overwrites the environment that other processes can read.
        self.marker_variables = {MARKER_VARIABLE: marker, "SPT_NOENV": "1"} if marker else {}
        # The file lies beside `directories`, so that W&B's record writes only in the results.
        parent = Path(directories[0]).absolute().parent if directories else None
        self._file = tempfile.TemporaryFile(buffering=0, dir=parent)  # noqa: SIM115 - see `close`
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        self.watch(None)
        descriptor = self._file.fileno()
        argv = [sys.executable, "-P", "-m", __name__, str(descriptor), marker, *directories]
        # The supervisor must import this copy of rlsweep, whether or not it is installed.
        import_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        # The shell exits at once. As an orphan in a new session, the supervisor survives signals
        # to this process's group or tree.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *argv],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
            check=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def watch(self, leader_pid: int | None) -> None:
        """Set the process group leader whose tree is to be killed, or None once it has exited."""
        os.pwrite(self._file.fileno(), b"%*d" % (PID_WIDTH, leader_pid or 0), 0)

    def close(self) -> None:
        """Kill the marked processes, and make the supervisor exit without any other cleanup."""
        if self._file.closed:
            return
        if self._marker:
            _kill_marked_processes(self._marker)
        self._file.truncate(0)
        self._file.close()


def kill_group(leader_pid: int) -> None:
    """Kill a process group, which may already be empty."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


def kill_descendants(parent_pid: int) -> None:
    """Kill all descendants of `parent_pid`, and the process groups that they lead."""
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(parent_pid).children(recursive=True):
            kill_group(process.pid)
            with suppress(psutil.Error):
                process.kill()


def kill_tree(leader_pid: int) -> None:
    """Kill a process group's leader, its group and its descendants."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGSTOP)  # Otherwise it might start more processes.
    kill_descendants(leader_pid)
    kill_group(leader_pid)


def _kill_marked_processes(marker: str) -> None:
    """Kill the processes with `marker` and their descendants, repeating until none is left."""
    import psutil

    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        processes = set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):  # It has exited, or is another user's.
                process = psutil.Process(pid)
                if process not in processes and process.environ().get(MARKER_VARIABLE) == marker:
                    processes.update([process, *process.children(recursive=True)])
        if not processes:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _supervise_parent(descriptor: int, marker: str, directories: Sequence[str]) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    content = os.pread(descriptor, PID_WIDTH, 0)
    if not content:  # The parent has called `close`.
        return
    if leader_pid := int(content):
        kill_tree(leader_pid)
    if marker:
        _kill_marked_processes(marker)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
    remove_abandoned_temp_directories()


if __name__ == "__main__":
    _supervise_parent(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
