"""Executors of functions: in a child process, called the host, or in the current process."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from types import ModuleType

from ray_experiments.core.host import create_temp_directory
from ray_experiments.core.setting import Resources
from ray_experiments.families.user_code import processes
from ray_experiments.families.user_code.functions.run import UserFunction, describe_error
from ray_experiments.families.user_code.functions.vectorized_run import VectorizedFunction
from ray_experiments.families.user_code.processes import (
    RunOutput,
    archive_directory,
    reset_directory,
)
from ray_experiments.families.user_code.protocol import (
    EXIT_RESTART,
    CodeLoaded,
    FunctionSpec,
    RowCallback,
    RunCheckpoint,
    RunEvent,
    RunFailed,
    RunFinished,
    RunRequest,
    SharedRow,
)
from ray_experiments.provenance.observer import Observer

PACKAGE_PARENT = Path(__file__).parents[4]  # the directory that holds ray_experiments
# That directory leaves the search path again, or it could hide the user's modules.
START_HOST = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import ray_experiments
del sys.path[0]
from ray_experiments.families.user_code.functions import host
host.main(int(sys.argv[2]), pathlib.Path(sys.argv[3]), int(sys.argv[4]))
"""


class HostedExecutor:
    """An `Executor` that keeps a host for one function, and replaces it when it dies."""

    def __init__(
        self, spec: FunctionSpec, resources: Resources, on_row: RowCallback = lambda row: None
    ) -> None:
        self._spec, self._resources, self._on_row = spec, resources, on_row
        self._workspace = processes.Workspace()
        self._row_file = tempfile.TemporaryFile()  # noqa: SIM115 - see `close`
        self._row_file.truncate(SharedRow.SIZE)
        self._shared_row = SharedRow(self._row_file.fileno(), spec.score)
        self._host: subprocess.Popen[bytes] | None = None
        self.observer: Observer

    def start(self, request: RunRequest, output: RunOutput) -> None:
        self._request, self._output = request, output
        self._shared_row.clear()
        if self._host is None:
            self._start_host()
        else:
            self._send_request()

    def is_loading(self) -> bool:
        return not self._is_loaded

    def wait(self, seconds: float) -> list[RunEvent]:
        events = self._collect_events(seconds)
        self._on_row(self._shared_row.read())
        return events

    def _collect_events(self, seconds: float) -> list[RunEvent]:
        deadline = time.monotonic() + seconds
        events: list[RunEvent] = []
        while True:
            item = self._receive(deadline - time.monotonic())
            if isinstance(item, RunFinished):
                item = item._replace(archive=archive_directory(self._workspace.run_directory))
            if item is not None:
                events.append(item)
            if isinstance(item, CodeLoaded):
                self._is_loaded = True
                self._send_request()
                return events
            if isinstance(item, RunFinished | RunFailed):
                self._has_responded = True
                if self._host is not None and self._is_loaded:
                    self._read_remaining_output()
                else:
                    self.abort()
                return events
            if time.monotonic() >= deadline:
                return events

    def abort(self) -> None:
        if self._host is None:
            return
        self._workspace.stop()
        self._read_remaining_output()
        self._connection.close()
        os.close(self._printed)
        self.observer.close()
        self._host = None

    def close(self) -> None:
        self.abort()
        self._workspace.close()
        self._row_file.close()

    def _start_host(self) -> None:
        temp_directory = self._workspace.directory / "host"
        shutil.rmtree(temp_directory, ignore_errors=True)
        temp_directory.mkdir()
        self.observer = Observer(self._spec.bundle, self._spec.directory, temp_directory)
        self._connection, theirs = Pipe()
        self._printed, printing = os.pipe()
        arguments = [
            PACKAGE_PARENT,
            theirs.fileno(),
            self._workspace.directory,
            self._row_file.fileno(),
        ]
        self._host = self._workspace.start(
            self.observer,
            [sys.executable, "-P", "-c", START_HOST, *map(str, arguments)],
            env=processes.build_child_variables(self._resources),
            stdout=printing,
            stderr=printing,
            pass_fds=[theirs.fileno(), self._row_file.fileno()],
        )
        theirs.close()
        os.close(printing)
        self._open = [self._printed, self._connection.fileno()]
        self._is_loaded = self._has_responded = False
        self._send(self._spec)

    def _send_request(self) -> None:
        checkpoint = self._request.checkpoint
        self.observer.begin_run()
        reset_directory(self._workspace.run_directory, checkpoint.archive if checkpoint else None)
        self._send(self._request)

    def _send(self, message: FunctionSpec | RunRequest) -> None:
        with suppress(ConnectionError):  # `_receive` finds out why the host has gone.
            self._connection.send(message)

    def _receive(self, seconds: float) -> RunEvent | None:
        """Wait for one event or chunk of output."""
        assert self._host is not None
        ready = processes.wait_readable(self._open, seconds)
        if self._printed in ready:
            printed = os.read(self._printed, processes.PIPE_BYTES)
            self._output.add(printed)
            if not printed:
                self._open.remove(self._printed)
        if self._connection.fileno() in ready:
            try:
                events: RunEvent = self._connection.recv()
            except EOFError, OSError:
                with suppress(subprocess.TimeoutExpired):
                    self._host.wait(timeout=5)
                return self._handle_exit()
            return events
        return None if self._host.poll() is None else self._handle_exit()

    def _handle_exit(self) -> RunFailed | None:
        host, has_responded = self._host, self._has_responded
        assert host is not None
        self.abort()
        status = host.returncode
        if status == EXIT_RESTART and has_responded:  # It left before taking this request.
            self._start_host()
            return None
        if 128 < status < 128 + 32:  # The host passes on the signal that killed its fork.
            status = 128 - status
        return RunFailed(f"the function's process {processes.describe_exit(status)}")

    def _read_remaining_output(self) -> None:
        for printed in processes.drain_output(self._printed):
            self._output.add(printed)


class InlineExecutor:
    """An `Executor` that loads the function anew for each run, in a new copy of its files.

    `on_row` is called with each row at once, since `wait` returns only at a `yield`.
    """

    def __init__(self, spec: FunctionSpec, on_row: RowCallback) -> None:
        self._spec, self._on_row = spec, on_row
        self._events: list[RunEvent] = []
        self._steps: Generator[None] | None = None

    def start(self, request: RunRequest, output: RunOutput) -> None:
        self._prepare_working_copy()
        reset_directory(
            self._run_directory, request.checkpoint.archive if request.checkpoint else None
        )
        self._steps = self._run(request, self._run_directory)

    def is_loading(self) -> bool:
        return False

    def wait(self, seconds: float) -> list[RunEvent]:
        """Run the function for about `seconds`. It can be paused only where it yields."""
        assert self._steps is not None
        deadline = time.monotonic() + seconds
        for _ in self._steps:
            if time.monotonic() >= deadline:
                break
        else:
            self.abort()
        events, self._events = self._events, []
        return events

    def abort(self) -> None:
        if self._steps is not None:
            self._steps.close()
            self._scratch.close()
        self._steps = None

    def close(self) -> None:
        self.abort()

    def _prepare_working_copy(self) -> None:
        self._scratch = ExitStack()
        root = self._scratch.enter_context(create_temp_directory())
        self.observer = Observer(self._spec.bundle, self._spec.directory, root)
        self._scratch.enter_context(self.observer)
        self._run_directory = root / "folder"

    def _call_function(self, request: RunRequest, directory: Path) -> Generator[None]:
        with self.observer.enter_working_copy(), ExitStack() as stack:
            yield from UserFunction(self._spec, stack, self._on_row).run(
                request, directory, self._send_event
            )

    def _run(self, request: RunRequest, directory: Path) -> Generator[None]:
        arguments, sys.argv = sys.argv, [self._spec.reference or "function"]
        try:
            yield from self._call_function(request, directory)
        except (Exception, SystemExit) as error:
            self._send_event(describe_error(error))
        finally:
            sys.argv = arguments

    def _send_event(self, events: RunEvent) -> None:
        if isinstance(
            events, RunCheckpoint
        ):  # Only the latest directory matters, and they may be large.
            for index in reversed(range(len(self._events))):
                earlier = self._events[index]
                if isinstance(earlier, RunCheckpoint):
                    self._events[index] = RunCheckpoint(None, earlier.rows)
                    break
        elif isinstance(events, RunFinished):
            events = events._replace(archive=archive_directory(self._run_directory))
        self._events.append(events)


class InlineVectorizedExecutor(InlineExecutor):
    """An `InlineExecutor` that keeps its working copy and the user's modules between batches."""

    def __init__(self, spec: FunctionSpec, on_row: RowCallback) -> None:
        super().__init__(spec, on_row)
        super()._prepare_working_copy()
        self._function: VectorizedFunction | None = None
        self._modules: dict[str, ModuleType] = {}

    def abort(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None

    def close(self) -> None:
        self.abort()
        self._scratch.close()

    def _prepare_working_copy(self) -> None:
        """Do nothing: all batches share one."""

    def _call_function(self, request: RunRequest, directory: Path) -> Generator[None]:
        with self.observer.enter_working_copy():
            sys.modules.update(self._modules)
            self._function = self._function or VectorizedFunction(
                self._spec, self._scratch, self._on_row
            )
            self.observer.begin_run()
            yield from self._function.run(request, directory, self._send_event)
            loaded = dict(sys.modules)
        self._modules = {name: x for name, x in loaded.items() if sys.modules.get(name) is not x}


def create_inline_executor(spec: FunctionSpec, on_row: RowCallback) -> InlineExecutor:
    return (InlineVectorizedExecutor if spec.is_vectorized else InlineExecutor)(spec, on_row)
