"""The program in which a worker has a user's function run, so that a crash costs only one run.

The host imports the user's code once, and then forks. The fork does a run and exits, so every run
starts from the same state, and none pays for the imports. A fork costs a few milliseconds, so after
a very quick run that has left nothing behind, the same fork takes the next request.

Where forking is unsafe, the host does the runs itself, and exits when a fork would have.
A vectorized function gets no fork and no restart, so that it keeps its compiled code.

The worker first sends a `FunctionSpec`: the function, its files and its environment. Then it sends
an `RunRequest` for each run: the seed, the parameters and any checkpoint.
"""

import faulthandler
import gc
import importlib
import io
import operator
import os
import pickle
import re
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from ray_experiments.core.supervisor import kill_descendants, kill_group
from ray_experiments.families.user_code.functions.run import UserFunction, describe_error
from ray_experiments.families.user_code.functions.vectorized_run import VectorizedFunction
from ray_experiments.families.user_code.protocol import (
    EXIT_RESTART,
    CodeLoaded,
    FunctionSpec,
    RunEvent,
    RunFailed,
    RunFinished,
    RunRequest,
    SharedRow,
)
from ray_experiments.provenance import bundle
from ray_experiments.provenance.importing import is_user_module
from ray_experiments.provenance.objects import (
    CachedFunction,
    get_global_generator_name,
    is_defined_by_user,
)

QUICK_SECONDS = 0.05
# Past this, taking a snapshot costs more than a new process does.
MAX_SNAPSHOT_BYTES = 2**19
# These keep global settings and generators in compiled code, where no snapshot can see them.
OPAQUE_LIBRARIES = ("torch", "jax", "tensorflow", "numba")


class Host:
    """Loads a `FunctionSpec`, and answers the worker's requests.

    Args:
        connection: To the worker, which sends a `FunctionSpec` and then `RunRequest`s.
        temp_directory: A temporary directory, which holds the run's own `folder`.
        row_descriptor: The file of the `SharedRow`.
    """

    def __init__(self, connection: Connection, temp_directory: Path, row_descriptor: int) -> None:
        self.connection, self.temp_directory = connection, temp_directory
        spec: FunctionSpec = connection.recv()
        shared_row = SharedRow(row_descriptor, spec.score)
        os.close(row_descriptor)  # `can_fork` allows no open file.
        self.working_directory = Path.cwd()
        sys.path[:0] = map(str, bundle.import_directories(spec.bundle, self.working_directory))
        sys.argv = [spec.reference or "function"]
        self.known_modules = set(sys.modules)
        self.stack = ExitStack()  # It stays open for as long as this process lives.
        self.function = (VectorizedFunction if spec.is_vectorized else UserFunction)(
            spec, self.stack, shared_row.write
        )
        # What a library does on import may depend on a variable that the function sets first.
        code = [spec.pickled_function or b"", *bundle.read_files(spec.bundle).values()]
        self.may_preload = not any(re.search(rb"\b(environ|putenv)\b", text) for text in code)

    def take_snapshot(self) -> ProcessSnapshot:
        libraries = [sys.modules.get(name) for name in ["builtins", *self.function.spec.modules]]
        return ProcessSnapshot([self.function.function, self.function.env, libraries])

    def fork_for_runs(self) -> int:
        """Keep one fork answering requests. Returns the return code of the first that dies."""
        while can_fork():
            with tempfile.TemporaryFile("w+", dir=self.temp_directory) as imported:
                snapshot = self.take_snapshot()
                _flush()
                gc.freeze()  # Otherwise the fork's collector would copy every page.
                fork = os.fork()
                if fork == 0:
                    os.setpgid(0, 0)
                    self.serve(snapshot, imported.fileno())
                status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
                kill_group(fork)
                imported.seek(0)
                libraries = imported.read()
            if status != EXIT_RESTART or not libraries:
                return status
            self.preload(libraries.split())
        return self.serve(self.take_snapshot())

    def serve(self, snapshot: ProcessSnapshot | None, imported: int | None = None) -> NoReturn:
        """Answer requests until one may have changed this process from `snapshot`, and then exit.

        `imported` is a file in which to tell the host which libraries the runs have imported.
        """
        status = 1
        try:
            while True:
                was_quick = self.handle_request(self.connection.recv())
                if snapshot is not None and not (was_quick and snapshot.is_unchanged()):
                    break
            if imported is not None:
                new = [name for name in list(sys.modules) if name not in self.known_modules]
                libraries = [name for name in new if not is_user_module(name, sys.modules[name])]
                os.write(imported, " ".join(libraries).encode() + b"\n")
            status = EXIT_RESTART
        except EOFError:
            status = 0
        except BaseException as error:
            describe_error(error)
        finally:
            _flush()
            os._exit(status)

    def handle_request(self, request: RunRequest) -> bool:
        """Execute one run.

        Return whether it was quick and started no process that is still there.
        """
        process, start = os.getpid(), time.monotonic()
        final_event: list[RunEvent] = []

        def send_event(events: RunEvent) -> None:
            if isinstance(events, RunFinished | RunFailed):
                final_event.append(events)
            else:
                self.connection.send(events)

        if Path.cwd() != self.working_directory:
            os.chdir(self.working_directory)
        for _ in self.function.run(request, self.temp_directory / "folder", send_event):
            pass
        _flush()
        if os.getpid() != process:  # The function has forked, and returned in both processes.
            os._exit(0)
        left_children = has_children()
        if left_children:
            kill_descendants(process)
        self.connection.send(final_event[0])
        return time.monotonic() - start < QUICK_SECONDS and not left_children

    def preload(self, libraries: list[str]) -> None:
        """Import what a run has imported, so that later runs do not have to."""
        if self.may_preload:
            for name in libraries:
                with suppress(Exception):
                    importlib.import_module(name)


def can_fork() -> bool:
    """Return whether it is safe to do runs in a fork of this process.

    A fork lacks this process's threads and GPU, and shares its positions in open files.
    """
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return False
    _flush()
    fork = os.fork()  # Libraries that can survive a fork stop their threads for it.
    if fork == 0:
        os._exit(0)
    os.waitpid(fork, 0)
    threads = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    other_threads = len([name for name in threads if not name.startswith("jemalloc")]) - 1
    # The link to an open file has the owner's permission to read if the file was opened for that.
    files = [link for link in Path("/proc/self/fd").iterdir() if link.is_file()]
    return not other_threads and not any(link.lstat().st_mode & 0o400 for link in files)


def main(descriptor: int, temp_directory: Path, row_descriptor: int) -> None:
    faulthandler.enable(c_stack=False)  # C frames would push Python's out of a run's last lines.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        host = Host(connection, temp_directory, row_descriptor)
    except (Exception, SystemExit) as error:
        connection.send(describe_error(error))
        return
    connection.send(CodeLoaded())
    if host.function.spec.is_vectorized:
        host.serve(snapshot=None)
    status = host.fork_for_runs()
    # As a shell does, to pass on a signal's number.
    os._exit(status if status >= 0 else 128 - status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


class ProcessSnapshot:
    """The state of this process that a run is likely to change.

    That is everything that the user's modules and the `loaded` objects hold, the attributes of the
    libraries that they name, Gymnasium's registry, and the process's own settings.
    """

    def __init__(self, loaded: object) -> None:
        modules = [module for name, module in sys.modules.items() if is_user_module(name, module)]
        self._roots = [loaded, [module for module in modules if module.__name__ != "__main__"]]
        self._taken = self._take()

    def is_unchanged(self) -> bool:
        """Return whether the process is known to be as it was."""
        if self._taken is None or (current := self._take()) is None:
            return False
        (state, identities), (old_state, old_identities) = current, self._taken
        is_identical = all(map(operator.is_, identities, old_identities, strict=False))
        return state == old_state and len(identities) == len(old_identities) and is_identical

    def _take(self) -> tuple[list[object], list[object]] | None:
        if any(name in sys.modules for name in OPAQUE_LIBRARIES):
            return None
        buffer = _LimitedBuffer()
        pickler = _StatePickler(buffer)
        try:
            pickler.dump(self._roots)
        except Exception:
            return None
        gymnasium = sys.modules.get("gymnasium")
        registry = gymnasium.registry.values() if gymnasium else ()
        variables = dict(os.environ._data)  # type: ignore[attr-defined]  # It skips the decoding.
        counts = len(sys.modules), threading.active_count()
        state: list[object] = [buffer.getvalue(), variables, list(sys.path), counts, np.geterr()]
        return state, [*pickler.identities, sys.stdout, sys.stderr, *registry]


def has_children() -> bool:
    """Return whether this process has started others that have not been waited for."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_SNAPSHOT_BYTES:
            raise MemoryError
        return super().write(data)


class _StatePickler(pickle.Pickler):
    """Also looks inside modules, functions and classes, which pickle merely names.

    The result is only ever compared, so each is written as `object()` with some state.

    Attributes:
        identities: The objects that are compared by identity, such as a library's attributes.
            Listing them is faster than calling `id`, which raises an audit event.
    """

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.identities: list[object] = []

    def _record_attributes(self, library_object: Any) -> None:
        self.identities += [library_object, *vars(library_object).values()]

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        state: Any = None
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__, value):
                state = _get_members(value)
            else:
                self._record_attributes(value)
        elif isinstance(value, FunctionType | type) and not is_defined_by_user(value):
            self._record_attributes(value)
        elif isinstance(value, type):
            state = [_get_members(value), value.__bases__]
        elif isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self.identities.append(value)
            state = [value.__defaults__, value.__kwdefaults__, vars(value), cells]
            if value.__globals__ is not getattr(
                sys.modules.get(value.__module__), "__dict__", None
            ):
                state.append(_drop_dunders(value.__globals__))  # It came from a script.
        elif isinstance(value, CachedFunction):
            state = [tuple(value.cache_info()), value.__wrapped__]
        elif isinstance(value, staticmethod | classmethod):
            state = value.__func__
        elif get_global_generator_name(value):
            state = None  # Each run seeds it.
        elif isinstance(value, property):
            state = [value.fget, value.fset]
        else:
            return NotImplemented
        return object, (), [state]


def _get_members(owner: ModuleType | type) -> dict[str, Any]:
    return _drop_dunders(vars(owner))


def _drop_dunders(namespace: Any) -> dict[str, Any]:
    """Leave out Python's own records, but keeps methods such as `__init__`."""
    return {
        name: value
        for name, value in namespace.items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }
