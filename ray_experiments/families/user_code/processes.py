"""A run's resources: its child process, its captured output and its own directory."""

import io
import os
import re
import select
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ray_experiments.core.host import create_temp_directory
from ray_experiments.core.setting import Resources
from ray_experiments.core.supervisor import Supervisor, kill_group, kill_tree
from ray_experiments.errors import InputError
from ray_experiments.provenance.observer import Observer
from ray_experiments.provenance.startup.sitecustomize import DEBUG_VARIABLE
from ray_experiments.provenance.working_copy import remove_path

THREAD_LIMITS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
)
PIPE_BYTES = 2**16
# JAX's part of a run's GPU memory. The remainder is for the CUDA context, outside JAX's pool.
JAX_POOL_FRACTION = 0.9
MAX_BYTES_PER_END = 8 * 2**20
TAIL_LINES = 12
TAIL_BYTES = 2**14
TAIL_WIDTH = 300

# Blank lines, and the parts of Python's crash report that are not about the user's code.
_NOISE = re.compile(
    r'\s*|Extension modules: .*|  File "(<string>|.*/ray_experiments/.*)", line \d+ in .*'
)
MAX_STORED_BYTES = 200 * 2**20
MAX_STORED_FILES = 10_000


class Workspace:
    """A temporary directory, and one child process at a time. Neither outlives this process."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.directory = self._stack.enter_context(create_temp_directory()).resolve()
        self.run_directory = self.directory / "folder"
        self.child: subprocess.Popen[bytes] | None = None
        self._supervisor = Supervisor([self.directory])

    def start(
        self, observer: Observer, argv: Sequence[str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start the observed child, in a process group of its own. `options` are Popen's."""
        stdin = None if DEBUG_VARIABLE in os.environ else subprocess.DEVNULL
        self.child = observer.start_process(
            argv, stdin=stdin, start_new_session=True, bufsize=0, **options
        )
        self._supervisor.watch(self.child.pid)
        return self.child

    def stop(self) -> None:
        """End the child and all that it has started. Its pipes can still be read."""
        if self.child is None:
            return
        if self.child.poll() is None:
            kill_tree(self.child.pid)
            self.child.wait()
        else:
            kill_group(self.child.pid)
        self.child = None
        self._supervisor.watch(None)

    def close(self) -> None:
        self.stop()
        self._stack.close()
        self._supervisor.close()


def build_child_variables(resources: Resources) -> dict[str, str]:
    """Return the environment variables of a process that runs users' code."""
    threads = str(max(1, int(resources.cpus)))
    variables = os.environ | dict.fromkeys(THREAD_LIMITS, threads)
    variables["PYTHONHASHSEED"] = "0"  # Or a set of strings has another order in each process.
    variables.pop("RAY_AUTH_TOKEN", None)
    if not resources.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif resources.gpus < 1:
        # JAX rejects two names for its limit at once, and scripts mostly set the older one.
        variables.pop("XLA_CLIENT_MEM_FRACTION", None)
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{resources.gpus * JAX_POOL_FRACTION:g}"
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return variables


def wait_readable(descriptors: Sequence[int], seconds: float) -> list[int]:
    """Wait until some of the descriptors can be read without blocking, and return those."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(max(0, seconds) * 1000)]


def drain_output(descriptor: int) -> Iterator[bytes]:
    """Return what is still in a pipe. It is bounded, in case some stray process goes on writing."""
    for _ in range(32):
        printed = os.read(descriptor, PIPE_BYTES) if wait_readable([descriptor], 0) else b""
        if not printed:
            return
        yield printed


def describe_exit(status: int) -> str:
    """How a process ended, given Popen's return code."""
    if status >= 0:
        return f"exited with status {status}"
    description = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if -status == signal.SIGKILL:
        description += ", perhaps for lack of memory"
    return description


class RunOutput:
    """A run's standard output and error. Of a very long one, the start and the end are kept.

    Attributes:
        total: How many bytes have been printed.
    """

    def __init__(self) -> None:
        self.total = 0
        self._start = bytearray()  # What has not been taken yet of the first bytes.
        self._end = bytearray()
        self._last = b""

    @property
    def tail(self) -> str:
        """The last `TAIL_BYTES` of the output."""
        return self._last.decode(errors="replace")

    def add(self, printed: bytes) -> None:
        if DEBUG_VARIABLE in os.environ:
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()
        capacity = max(0, MAX_BYTES_PER_END - self.total)
        self.total += len(printed)
        self._start += printed[:capacity]
        self._end += printed[capacity:]
        del self._end[:-MAX_BYTES_PER_END]
        self._last = (self._last + printed[-TAIL_BYTES:])[-TAIL_BYTES:]

    def take(self, finished: bool) -> bytes:
        """Return the text to keep that has not been taken yet.

        The end comes once the run has finished.
        """
        taken = bytes(self._start)
        self._start.clear()
        if not finished:
            return taken
        omitted_count = self.total - MAX_BYTES_PER_END - len(self._end)
        if omitted_count > 0:
            taken += f"\n[{omitted_count:,} bytes are left out here]\n".encode()
        return taken + self._end

    def describe_failure(self, failure: str) -> str:
        """Return why a run failed, with the last lines that it printed."""
        lines = self.tail.splitlines()
        lines = [line for line in lines if not _NOISE.fullmatch(line)][-TAIL_LINES:]
        if lines:
            failure += "\nIts last lines:\n" + "\n".join(
                f"  {line[-TAIL_WIDTH:]}" for line in lines
            )
        return failure


def reset_directory(directory: Path, archive: bytes | None = None) -> None:
    """Make `directory` hold exactly what a zip archive holds, or nothing."""
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():
        remove_path(path)
    if archive:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            opened.extractall(directory)


def archive_directory(directory: Path) -> bytes | None:
    """Return a zip archive of what a run has left in its directory, or None if that is empty."""
    if not directory.is_dir() or not any(directory.iterdir()):
        return None
    paths = sorted(path for path in directory.rglob("*") if path.is_file() or path.is_dir())
    size = sum(path.stat().st_size for path in paths if path.is_file())
    if size > MAX_STORED_BYTES or len(paths) > MAX_STORED_FILES:
        raise InputError(
            f"the run's directory holds {len(paths):,} files and {size / 2**20:,.0f} MB, past the "
            f"limit of {MAX_STORED_FILES:,} files or {MAX_STORED_BYTES // 2**20} MB"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for path in paths:
            archive.write(path, path.relative_to(directory))
    return buffer.getvalue()
