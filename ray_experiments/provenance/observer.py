"""Runs users' code in a working copy, and observes what it reads.

Python's hooks (`sitecustomize`) and the system calls of child processes (`syscalls`) both report
to one `InputRecorder`.
"""

import functools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from ray_experiments.core.host import create_temp_directory
from ray_experiments.errors import InputError
from ray_experiments.provenance import bundle, syscalls
from ray_experiments.provenance.importing import isolate_imports
from ray_experiments.provenance.inputs import Inputs
from ray_experiments.provenance.recorder import InputRecorder
from ray_experiments.provenance.startup import sitecustomize as hooks
from ray_experiments.provenance.working_copy import WorkingCopy

MAX_SOCKET_PATH_BYTES = 100


class Observer:
    """A working copy of a study's files, and the record of what runs read. Call `close` at the end.

    Args:
        files: The bundle with which the copy starts. None runs the code in `study_directory`.
        study_directory: Where the copy fetches other files from, if this machine has it.
        parent: An empty directory for the copy.

    Attributes:
        copy: The working copy, if there is one.
        import_directories: Where the user's modules are found.
    """

    def __init__(
        self, files: bundle.Bundle | None, study_directory: str | None, parent: Path
    ) -> None:
        self.copy = None
        self.working_directory = Path(study_directory or ".").absolute()
        if files is not None:
            bundle.check_outside_files(files)
            self.copy = WorkingCopy(files, study_directory, parent.resolve())
            self.working_directory = self.copy.working_directory
        self.import_directories = bundle.import_directories(files or {}, self.working_directory)
        self._recorder = InputRecorder(self.copy, self.working_directory, os.environ)
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._has_baseline = self._has_started_process = False
        self._search_path = {*map(str, self.import_directories), *sys.path}
        self._stack = ExitStack()
        if len(os.fsencode(parent / "socket")) > MAX_SOCKET_PATH_BYTES:
            parent = self._stack.enter_context(create_temp_directory(short=True))
        self._socket_path = str(parent / "socket")
        server = socket.create_server(self._socket_path, family=socket.AF_UNIX, backlog=1024)
        self._is_closed = False
        threading.Thread(target=self._serve_socket, args=[server], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def modules(self) -> set[str]:
        """The top-level modules that the user's code has imported."""
        with self._lock:
            return set(self._recorder.modules)

    def add_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """`variables`, with those that make a Python child process report its accesses."""
        search_path = filter(None, [hooks.STARTUP_DIRECTORY, variables.get("PYTHONPATH")])
        added = {hooks.SOCKET_VARIABLE: self._socket_path, "PYTHONPATH": ":".join(search_path)}
        return {**variables, **added}

    def start_process(self, argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """`subprocess.Popen`, in the working directory and observed. `options` must have `env`."""
        options |= {"cwd": self.working_directory, "env": self.add_variables(options["env"])}
        self._has_started_process = True
        if not syscalls.is_available():
            return subprocess.Popen(argv, **options)
        parent_end, child_end = socket.socketpair()
        threading.Thread(target=self._serve_syscalls, args=[parent_end], daemon=True).start()
        with child_end:
            return subprocess.Popen(argv, preexec_fn=syscalls.prepare_filter(child_end), **options)

    def record_command(self, argv: Sequence[str]) -> None:
        """Record what a command's own text names, such as variables in `bash -c`."""
        if not self._has_started_process:
            self._recorder.is_traced = syscalls.is_available()
        self._record(hooks.COMMAND, hooks.USER, "\0".join([str(self.working_directory), *argv]))

    @contextmanager
    def observe_current_process(self) -> Iterator[None]:
        """Inside, Python code is observed in this process and in its children."""
        hooks.install_hooks()
        pid = os.getpid()

        def receive(*report: str) -> None:
            if os.getpid() == pid:
                self._record(*report)
            else:  # A fork has a copy of the recorder, which nothing reads.
                hooks.send_to_socket(self._socket_path, *report)

        with restore_environment():
            os.environ.update(self.add_variables({"PYTHONPATH": os.getenv("PYTHONPATH", "")}))
            hooks.receivers.append(receive)
            try:
                yield
            finally:
                hooks.receivers.remove(receive)

    @contextmanager
    def enter_working_copy(self) -> Iterator[None]:
        """Inside, this process is observed, works in the copy, and imports its modules anew."""
        with (
            chdir(self.working_directory),
            isolate_imports(self.import_directories, keep_other_modules=True),
            self.observe_current_process(),
        ):
            yield

    def begin_run(self) -> None:
        """Undo the previous run's changes. What came before the first run counts for them all."""
        assert self.copy is not None
        with self._lock:
            if self._has_baseline:
                self.copy.restore()
            else:
                self.copy.save_baseline()
                self._recorder.share_inputs()
            self._has_baseline = True
            self._recorder.begin_run()

    def take_inputs(self) -> Inputs:
        """Return the run's inputs that are new since the last call.

        Raises:
            InputError: If an input has changed during the run, or could not be copied.
        """
        with self._lock, hooks.PausedReports():
            if error := self._error:
                self._error = None
                raise InputError(f"the run's inputs could not be recorded: {error}") from error
            return self._recorder.take_inputs()

    def close(self) -> None:
        """Stop observing."""
        self._is_closed = True
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
            connection.connect(self._socket_path)  # This wakes the server's thread.
        self._stack.close()

    def _record(self, operation: str, caller: str, target: str) -> None:
        with self._lock, hooks.PausedReports():
            if (operation, caller) == (hooks.LIST, hooks.IMPORTER):
                self._search_path.add(target)
            try:
                self._recorder.record(operation, caller, target)
            except Exception as error:  # The access must go on, or its process would hang.
                self._error = error

    def _serve_socket(self, server: socket.socket) -> None:
        with server:
            while not self._is_closed:
                connection, _ = server.accept()
                with connection, suppress(OSError):
                    report = b"".join(iter(functools.partial(connection.recv, 2**16), b""))
                    if report.count(b" ") >= 2:
                        self._record(*os.fsdecode(report).split(" ", 2))

    def _serve_syscalls(self, channel: socket.socket) -> None:
        with channel:
            _, listeners, _, _ = socket.recv_fds(channel, 1, 1, socket.MSG_CMSG_CLOEXEC)
        self._recorder.is_traced = bool(listeners)
        for listener in listeners:
            try:
                with hooks.PausedReports():
                    syscalls.serve_listener(listener, self._record_syscall)
            finally:
                os.close(listener)

    def _record_syscall(self, operation: str, path: str, pid: int) -> None:
        is_import = operation == hooks.LIST and self._is_python_import(path, pid)
        self._record(operation, hooks.IMPORTER if is_import else hooks.UNKNOWN, path)

    def _is_python_import(self, directory: str, pid: int) -> bool:
        """Return whether a listing is Python's search for modules.

        Its hooks report any other listing.
        """
        with suppress(OSError):
            program = Path(f"/proc/{pid}/exe").readlink()
            if program.name.startswith("python") or program == Path(sys.executable).resolve():
                is_copy = self.copy is not None and self.copy.contains(directory)
                original = self.copy.get_original(directory) if self.copy and is_copy else None
                has_modules = any(Path(original or directory).glob("*.py"))
                return has_modules or directory in self._search_path
        return False


@contextmanager
def open_working_copy(files: bundle.Bundle, study_directory: str | None) -> Iterator[Observer]:
    """Inside, this process runs observed in a temporary copy of `files`."""
    with (
        create_temp_directory() as parent,
        Observer(files, study_directory, parent) as observer,
        observer.enter_working_copy(),
    ):
        yield observer


@contextmanager
def observe_in_place(directory: Path) -> Iterator[Inputs]:
    """Observes code that runs on the original files. Its inputs are filled in on exit."""
    observed: Inputs = {}
    with create_temp_directory() as parent, Observer(None, str(directory), parent) as observer:
        with observer.observe_current_process():
            yield observed
        observed |= observer.take_inputs()


@contextmanager
def restore_environment() -> Iterator[None]:
    """Undoes what the code inside does to environment variables, as `load_dotenv` changes them."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
