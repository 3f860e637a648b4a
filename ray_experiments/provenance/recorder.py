"""Turns a run's accesses into its inputs, and keeps its working copy ahead of them."""

# ruff: noqa: PTH110, PTH113, PTH120 - paths are text here, since this is a hot path
import functools
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

from ray_experiments.core.host import is_in_temp_directory
from ray_experiments.errors import InputError
from ray_experiments.provenance import inputs
from ray_experiments.provenance.inputs import ABSENT, DIRECTORY, OUTPUT, Inputs
from ray_experiments.provenance.startup import sitecustomize as hooks
from ray_experiments.provenance.working_copy import WorkingCopy

_PACKAGE = Path(__file__).parents[1]
_OWN_DIRECTORIES = tuple(
    f"{directory.resolve()}/"
    for directory in (_PACKAGE, _PACKAGE / "algos", _PACKAGE / "analysis", _PACKAGE / "envs")
)
# Libraries keep their caches, settings and logins here. They count if the user's code opens them.
_TOOL_PATH = re.compile(
    r"/\.(cache|config|local|git|gitconfig|netrc|nv|triton|keras|ray|pyenv)(/|$)"
    r"|/torchinductor_|/fontlist-|^/tmp/ray/|\.nb[ic]$"
)
_PREFIX_DIRECTORIES = ("bin", "etc", "include", "lib", "lib64", "libexec", "share", "ssl")
_SHELL_VARIABLE = re.compile(r"(?:\$\{?|printenv )([A-Za-z_]\w*)")
_SHELL_WORD = re.compile(r"""(>{0,2})\s*([^\s"'`;|&<>()=\0]+)""")


class InputRecorder:
    """Records the inputs of one run after another. `inputs` describes their names and states.

    A path that a run has written is its output, and so is no input from then on.

    Args:
        copy: The working copy, or None if the code runs in `directory` itself.
        directory: The working directory.
        variables: The environment variables with which the code starts.

    Attributes:
        modules: The top-level modules that the user's code has imported.
        is_traced: Whether system calls are reported, so that no access goes unseen.
    """

    def __init__(
        self, copy: WorkingCopy | None, directory: Path, variables: Mapping[str, str]
    ) -> None:
        self.modules: set[str] = set()
        self.is_traced = False
        self._copy, self._directory, self._variables = copy, str(directory), dict(variables)
        self._copy_states: dict[str, str] = {}  # by path, as they were before any write
        self._shared: Inputs = {}  # inputs of every run, such as those that were read on import
        self._written_on_import: set[str] = set()
        self.begin_run()

    def begin_run(self) -> None:
        """Forget the previous run."""
        self._inputs: Inputs = dict(self._shared)
        self._reported: Inputs = {}
        self._written = set(self._written_on_import)
        self._removed: set[str] = set()  # with all below them
        self._modifiable: set[str] = set()  # outside files that are open for writing
        self._changed: set[str] = set()
        self._scanned: set[str] = set()
        if copy := self._copy:
            self._copy_states = {p: x for p, x in self._copy_states.items() if copy.is_fetched(p)}
        self._began_at = time.time_ns()

    def share_inputs(self) -> None:
        """Make the inputs so far count for every later run."""
        self._shared |= self._inputs
        self._written_on_import |= self._written

    def take_inputs(self) -> Inputs:
        """Return the run's inputs that are new since the last call.

        Raises:
            InputError: If the run has read two versions of a file.
        """
        for name, state in self._inputs.items():
            is_file = name.startswith("/") and inputs.is_file_state(name, state)
            needs_check = is_file and (name not in self._reported or name in self._modifiable)
            if needs_check and inputs.compute_path_state(name) != state:
                self._changed.add(name)
        for name in self._changed:
            if name not in self._modifiable and self._inputs[name] != OUTPUT:
                raise InputError(describe_change(name))
            self._inputs[name] = OUTPUT
        new = {name: x for name, x in self._inputs.items() if self._reported.get(name) != x}
        self._reported |= new
        return new

    def record(self, operation: str, caller: str, target: str) -> None:
        """Handle one report, as `sitecustomize` defines them, before the access happens."""
        if operation == hooks.MODULE:
            self.modules.add(target)
        elif operation == hooks.VARIABLE:
            name = f"${target}"
            if name not in self._shared and inputs.is_tracked_variable(target):
                state = inputs.compute_variable_state(name, self._variables)
                self._shared[name] = self._inputs[name] = state
        elif operation == hooks.COMMAND:
            directory, _, command = target.partition("\0")
            self._record_shell_text(command, directory)
        elif any(path in self._removed for path in _iterate_ancestors(target)):
            pass
        elif self._copy and self._copy.contains(target):
            self._record_in_copy(self._copy, operation, caller, target)
        elif not _is_installation(target):
            self._record_outside(operation, caller, target)

    def _record_in_copy(self, copy: WorkingCopy, operation: str, caller: str, path: str) -> None:
        if "/.git/" in f"{path}/":  # A run never sees the repository, which changes all the time.
            return
        copy.fetch(os.path.dirname(path) if operation == hooks.WRITE else path)
        if _is_installation(path) or copy.is_output(path):
            return
        if operation in (hooks.LIST, hooks.MOVE):
            self._fetch_listing(copy, operation, caller, path)
        if operation in (hooks.READ, hooks.MOVE) and path not in self._written:
            self._record_read_in_copy(copy, caller, path)
        if operation == hooks.MODIFY and copy.is_fetched(path):
            self._copy_states[path] = self._compute_copy_state(copy, path)
        if operation in (hooks.WRITE, hooks.MODIFY):
            copy.detach(path, keep_contents=operation == hooks.MODIFY)
        if operation == hooks.WRITE:
            self._written.add(path)
        elif operation in (hooks.REMOVE, hooks.MOVE):
            self._removed.add(path)
        elif operation == hooks.MKDIR:  # The run is the same whether or not these existed.
            for directory in _iterate_ancestors(path):
                self._written.add(directory)
                if self._inputs.get(name := self._get_name(directory)) in (ABSENT, DIRECTORY):
                    del self._inputs[name]

    def _record_read_in_copy(self, copy: WorkingCopy, caller: str, path: str) -> None:
        if not copy.is_bundled(path):  # The setting's own key covers the bundle.
            state = self._compute_copy_state(copy, path)
            is_relevant = {ABSENT: caller != hooks.IMPORTER, DIRECTORY: caller == hooks.USER}
            if is_relevant.get(state, True):
                self._inputs.setdefault(self._get_name(path), state)
        self._scan_script(path)

    def _fetch_listing(self, copy: WorkingCopy, operation: str, caller: str, path: str) -> None:
        is_import = caller == hooks.IMPORTER
        for child in copy.list_children(path, modules_only=is_import):
            if operation == hooks.MOVE:
                self.record(hooks.MOVE, caller, child)
            elif child not in self._removed:
                copy.fetch(child)
                # Without tracing, a compiled library could read any of them unseen.
                if not (is_import or self.is_traced or path == self._directory):
                    self.record(hooks.READ, hooks.LIBRARY, child)
        name = f"{self._get_name(path)}/"
        if operation == hooks.LIST and not is_import and name not in self._inputs:
            self._inputs[name] = inputs.compute_listing_state(copy.get_original(path) or path)

    def _compute_copy_state(self, copy: WorkingCopy, path: str) -> str:
        """Return the state that a path had before the run wrote to it."""
        if path in self._copy_states:
            return self._copy_states[path]
        return inputs.compute_path_state(path) if copy.is_fetched(path) else ABSENT

    def _record_outside(self, operation: str, caller: str, path: str) -> None:
        is_in_study = self._copy is None and f"{path}/".startswith(f"{self._directory}/")
        is_code = path.endswith(tuple(all_suffixes()))
        is_internal = caller == hooks.RLSWEEP or (caller == hooks.IMPORTER and not is_code)
        is_tool_path = caller != hooks.USER and _TOOL_PATH.search(path)
        if ((is_internal or is_tool_path) and not is_in_study) or is_in_temp_directory(Path(path)):
            return
        if operation not in (hooks.READ, hooks.LIST):
            self._record_outside_write(operation, path)
            return
        name = f"{path}/" if operation == hooks.LIST else path
        if path in self._written or self._inputs.get(name) == OUTPUT:
            return
        is_explicit = caller in (hooks.USER, hooks.LIBRARY)
        if operation == hooks.LIST:
            is_shared = path in ("/", tempfile.gettempdir(), str(Path.home()))
            if caller == hooks.USER or not (caller == hooks.IMPORTER or is_shared):
                self._inputs.setdefault(name, inputs.compute_listing_state(path))
            return
        state = inputs.compute_path_state(path)
        if state in (ABSENT, DIRECTORY):
            if is_explicit and (state == ABSENT or caller == hooks.USER):
                self._inputs.setdefault(name, state)
        elif not self.is_traced and self._can_be_output(path):
            if name in self._inputs:
                self._inputs[name] = OUTPUT
        elif self._inputs.setdefault(name, state) != state:
            self._changed.add(name)
        else:
            self._scan_script(path)

    def _can_be_output(self, path: str) -> bool:
        """Return whether the file is newer than the run, and was not there when the run first
        looked.
        """
        is_new = Path(path).stat().st_ctime_ns >= self._began_at
        return is_new and self._copy is not None and self._inputs.get(path, ABSENT) == ABSENT

    def _record_outside_write(self, operation: str, path: str) -> None:
        """Mark what the run has read of `path`, or of the directory that it changes, as OUTPUT."""
        exists = os.path.exists(path)
        if operation == hooks.MODIFY and exists:  # A database is opened so, even to be read.
            self._modifiable.add(path)
            return
        if operation == hooks.MKDIR:
            for directory in _iterate_ancestors(path):
                if self._inputs.get(directory) in (ABSENT, DIRECTORY):
                    del self._inputs[directory]
            if exists:
                return
        if operation in (hooks.MKDIR, hooks.REMOVE, hooks.MOVE):
            self._removed.add(path)  # All that appears below it is the run's own.
        self._written.add(path)
        changes_listing = not exists or operation in (hooks.REMOVE, hooks.MOVE)
        for name in (path, f"{path}/", f"{os.path.dirname(path)}/" if changes_listing else path):
            if name in self._inputs:
                self._inputs[name] = OUTPUT

    def _scan_script(self, path: str) -> None:
        """If `path` is a shell script, records what its text names."""
        if path in self._scanned or not os.path.isfile(path):
            return
        self._scanned.add(path)
        with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            first_line = file.readline(200)
            if path.endswith((".sh", ".bash")) or re.match(rb"#!.*sh\b", first_line):
                self._record_shell_text(os.fsdecode(first_line + file.read()), self._directory)

    def _record_shell_text(self, text: str, directory: str) -> None:
        """Record the variables in a command, whose reads no hook sees.

        Without tracing, each word that names a file counts as a read of it.
        """
        for name in set(_SHELL_VARIABLE.findall(text)):
            self.record(hooks.VARIABLE, hooks.USER, name)
        if not self.is_traced:
            self.record(hooks.READ, hooks.UNKNOWN, directory)
            operations = {">": hooks.WRITE, ">>": hooks.MODIFY}
            for redirection, word in _SHELL_WORD.findall(text):
                path = os.path.normpath(Path(directory, word))
                if re.search("[A-Za-z]", word) and not hooks.is_system_path(path):
                    self.record(operations.get(redirection, hooks.READ), hooks.UNKNOWN, path)

    def _get_name(self, path: str) -> str:
        name = os.path.relpath(path, self._directory)
        return f"./{name}" if name.startswith("$") else name


def describe_change(name: str) -> str:
    """Return the message for a run that cannot be stored beside the earlier ones."""
    return (
        f"{name} has changed since the study first read it. Run the study's file again, on a "
        "machine that has it, and its runs are computed from the new contents"
    )


def _iterate_ancestors(path: str) -> Iterator[str]:
    """Return a path, and then each directory above it but the root."""
    while path.strip("/"):
        yield path
        path = os.path.dirname(path)


@functools.lru_cache(maxsize=4096)
def _is_installation(path: str) -> bool:
    """Return whether a path lies in rlsweep, or in what Python or a Python environment has
    installed.
    """
    if f"{path}/".startswith(_OWN_DIRECTORIES):
        return True
    parent, name = os.path.split(path)
    if name in _PREFIX_DIRECTORIES and (
        parent == sys.base_prefix or inputs.is_python_environment(Path(parent))
    ):
        return True
    return name == "pyvenv.cfg" or (bool(name) and _is_installation(parent))
