"""Reports each path, environment variable and module that a user's Python code accesses.

A report is sent before the access happens, so that the receiver can first put a missing file in
place. In a child process, Python loads this module at start-up and reports go to a Unix socket. In
rlsweep's own process, they go to `receivers`.

It may run in another interpreter than rlsweep's, and at the start of every run. So it is written
for Python 3.9, and imports only built-in modules and those that Python has already loaded.
"""

# ruff: noqa: PTH100, PTH118, PTH120
import _socket
import _thread
import os
import posix
import sys

SOCKET_VARIABLE = "RLSWEEP_OBSERVER"
# The directory through which a script's W&B client exchanges parameters and rows with rlsweep.
WANDB_VARIABLE = "RLSWEEP_WANDB"
DEBUG_VARIABLE = "RLSWEEP_DEBUG_RUN"  # It is set while `rlsweep debug` repeats a run.
STARTUP_DIRECTORY = os.path.dirname(__file__)
_WANDB_HOOK = "families.user_code.commands.wandb_hook"

# Operations. READ includes a test of whether a path exists, and MODIFY keeps a file's contents.
READ, LIST, WRITE, MODIFY, MKDIR, REMOVE, MOVE = (
    "read", "list", "write", "modify", "mkdir", "remove", "move",
)  # fmt: skip
COMMAND, VARIABLE, MODULE = "command", "variable", "module"
# Callers: the user's code, a library that it called, the import system or another tool that looks
# for code, a library that rlsweep called (such as an installed environment), and any process.
USER, LIBRARY, IMPORTER, RLSWEEP, UNKNOWN = "user", "library", "importer", "rlsweep", "unknown"

SYSTEM_DIRECTORIES = (
    *("/bin/", "/dev/", "/etc/", "/lib/", "/lib64/", "/nix/", "/proc/", "/run/", "/sbin/", "/sys/"),
    *("/snap/", "/System/", "/Library/", "/var/cache/", "/var/run/", "/usr/bin/", "/usr/include/"),
    *("/usr/lib/", "/usr/lib64/", "/usr/libexec/", "/usr/sbin/", "/usr/share/", "/usr/local/bin/"),
    *("/usr/local/cuda", "/usr/local/lib/", "/usr/local/share/"),
)
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + "/", "<frozen")
_IMPORTERS = {
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "pkgutil"),
    *("pkg_resources", "importlib_metadata", "inspect", "linecache", "traceback", "tempfile"),
    *("site", "numba", "ray", "wandb"),
}
# These libraries read environment variables on behalf of the user's code.
_SETTINGS_LIBRARIES = ("click", "decouple", "dotenv", "environs", "omegaconf", "pydantic_settings")
_PATH_EVENTS = {
    "os.listdir": (LIST,),
    "os.scandir": (LIST,),
    "os.chdir": (READ,),
    "os.chmod": (MODIFY,),
    "os.truncate": (MODIFY,),
    "os.mkdir": (MKDIR,),
    "os.remove": (REMOVE,),
    "os.rmdir": (REMOVE,),
    "shutil.rmtree": (REMOVE,),
    "os.rename": (MOVE, WRITE),
    "os.link": (READ, WRITE),
    "sqlite3.connect": (READ,),
}
_COMMAND_EVENTS = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}

# Functions of (operation, caller, target), of which the last is in use. Empty if none observes.
receivers: list = []
_paused_threads: set = set()
_is_installed = False


def install_hooks() -> None:
    """Install the hooks, once. They cannot be removed, but do nothing without `receivers`."""
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    sys.addaudithook(_on_audit_event)
    sys.meta_path.insert(0, _ImportReporter())
    os.environ.__class__ = _ObservedEnviron
    for name in ("stat", "lstat", "access"):  # These raise no audit event.
        _wrap_path_function(name)


def is_installed(path: str) -> bool:
    """Return whether a path belongs to Python itself or to an installed package."""
    is_package = "/site-packages/" in path or "/dist-packages/" in path
    return is_package or path.startswith(_STANDARD_LIBRARY)


def is_system_path(path: str) -> bool:
    """Return whether a path belongs to the system, an installed package or a code cache."""
    path += "/"
    # Removable disks and rlsweep's temporary directories may lie in a system directory.
    is_exempt = path.startswith("/run/media/") or "/rlsweep-" in path
    is_system = path.startswith(SYSTEM_DIRECTORIES) and not is_exempt
    return is_system or is_installed(path) or "/__pycache__/" in path


def classify_open_flags(flags: int) -> tuple[str, ...]:
    """Return the operations that `os.open` allows with these flags."""
    if flags & (os.O_TRUNC | os.O_EXCL):
        return (WRITE,)
    if flags & os.O_RDWR:
        return READ, MODIFY
    return (MODIFY,) if flags & os.O_WRONLY else (READ,)


def send_to_socket(socket_path: str, operation: str, caller: str, target: str) -> None:
    """Send a report to the observer's socket, and wait until it has been handled."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(None)
        connection.connect(socket_path)
        connection.sendall(os.fsencode(f"{operation} {caller} {target}"))
        connection.shutdown(_socket.SHUT_WR)
        connection.recv(1)
    except OSError:
        pass  # This process has outlived its run.
    finally:
        connection.close()


class PausedReports:
    """A context in which this thread's accesses are not reported, as a receiver's must not be."""

    def __enter__(self) -> None:
        self._was_paused = _thread.get_ident() in _paused_threads
        _paused_threads.add(_thread.get_ident())

    def __exit__(self, *exception: object) -> None:
        if not self._was_paused:
            _paused_threads.discard(_thread.get_ident())


def _is_observed() -> bool:
    return bool(receivers) and _thread.get_ident() not in _paused_threads


def _report(operation: str, caller: str, target: str) -> None:
    receivers[-1](operation, caller, target)


def _iterate_frames():  # type: ignore[no-untyped-def]
    """Yield each calling frame outside this module, innermost first, with its package."""
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename != __file__:
            yield frame, str(frame.f_globals.get("__name__")).partition(".")[0]
        frame = frame.f_back


def _identify_caller() -> str:
    """Return who makes the current access. Empty if that is rlsweep itself."""
    caller = USER
    for frame, package in _iterate_frames():
        file = frame.f_code.co_filename
        if package == "ray_experiments":
            return "" if caller == USER else RLSWEEP
        if not is_installed(file):
            return caller
        if package in _IMPORTERS or frame.f_code.co_name in ("which", "realpath"):
            return IMPORTER
        if not file.startswith(_STANDARD_LIBRARY):
            caller = LIBRARY
    return LIBRARY  # A thread of a pool, which was handed a library's function.


def _report_path(operation: str, path: object) -> None:
    try:
        absolute = os.path.abspath(os.fsdecode("." if path is None else path))  # type: ignore[arg-type]
    except (TypeError, OSError):  # A file descriptor, or a bad argument that the call reports.
        return
    if not is_system_path(absolute) and (caller := _identify_caller()):
        _report(operation, caller, absolute)


def _on_audit_event(event: str, arguments: tuple) -> None:
    if not receivers or not _is_observed():
        return
    if event == "open":
        # `shutil.rmtree` opens names relative to a descriptor, which the event does not show.
        caller = sys._getframe().f_back
        if caller is None or not caller.f_code.co_name.startswith("_rmtree"):
            for operation in classify_open_flags(arguments[2]):
                _report_path(operation, arguments[0])
    elif event in _PATH_EVENTS:
        if event not in ("os.remove", "os.rmdir") or arguments[1] == -1:
            for operation, path in zip(_PATH_EVENTS[event], arguments):
                _report_path(operation, path)
    elif event in _COMMAND_EVENTS and _identify_caller() in (USER, LIBRARY):
        argv = arguments[_COMMAND_EVENTS[event]]
        argv = argv if isinstance(argv, (list, tuple)) else [argv]
        directory = arguments[2] if event == "subprocess.Popen" else None
        directory = os.path.abspath(os.fsdecode(directory or "."))
        _report(COMMAND, USER, "\0".join([directory, *map(os.fsdecode, argv)]))
        if event == "subprocess.Popen" and isinstance(arguments[3], dict):
            _keep_observing(arguments[3])


def _keep_observing(variables: dict) -> None:
    """Add to a subprocess's own environment what makes a Python child load this module."""
    search_path = variables.get("PYTHONPATH")
    if STARTUP_DIRECTORY not in str(search_path) and SOCKET_VARIABLE in os.environ:
        variables["PYTHONPATH"] = STARTUP_DIRECTORY + (f":{search_path}" if search_path else "")
        variables[SOCKET_VARIABLE] = os.environ[SOCKET_VARIABLE]
        if WANDB_VARIABLE in os.environ:
            variables[WANDB_VARIABLE] = os.environ[WANDB_VARIABLE]


def _wrap_path_function(name: str) -> None:
    original = getattr(posix, name)

    def wrapper(path, *arguments, **options):  # type: ignore[no-untyped-def]
        if _is_observed() and options.get("dir_fd") is None:
            _report_path(READ, path)
        return original(path, *arguments, **options)

    wrapper.__module__, wrapper.__name__, wrapper.__qualname__ = "posix", name, name
    for module in (os, posix):
        setattr(module, name, wrapper)
    for support in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
        functions = getattr(os, "supports_" + support)
        if original in functions:
            functions.add(wrapper)


class _ImportReporter:
    """A finder that finds nothing. It reports the modules that the user's code imports."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        top_level = name.partition(".")[0]
        is_standard = top_level in getattr(sys, "stdlib_module_names", ())
        if not _is_observed() or is_standard or top_level == "ray_experiments":
            return
        for frame, package in _iterate_frames():
            if "importlib" not in package:
                if package == "ray_experiments" or is_installed(frame.f_code.co_filename):
                    return
                break
        _report(MODULE, USER, top_level)
        # A file that is created later at any of these paths would be imported in its place.
        for directory in path or sys.path:  # type: ignore[attr-defined]
            stem = os.path.abspath(os.path.join(directory, name.rpartition(".")[2]))
            if not is_system_path(stem) and os.path.dirname(stem) != STARTUP_DIRECTORY:
                _report(READ, USER, stem + ".py")
                _report(READ, USER, stem + "/__init__.py")


class _WandbFinder:
    """A finder that applies `wandb_hook` to the W&B client as soon as it has been imported."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "wandb":
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        spec = PathFinder.find_spec(name, path)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):  # type: ignore[no-untyped-def]
            execute(module)
            if "wandb.sdk" in sys.modules:  # Otherwise it is a module of the user's.
                package = os.path.dirname(os.path.dirname(STARTUP_DIRECTORY))
                file = os.path.join(package, *_WANDB_HOOK.split(".")) + ".py"
                hook = type(sys)("ray_experiments." + _WANDB_HOOK)
                with PausedReports():
                    SourceFileLoader(hook.__name__, file).exec_module(hook)
                hook.patch_client(module, self._directory)

        spec.loader.exec_module = execute_and_patch
        return spec


class _ObservedEnviron(os._Environ):
    """`os.environ`, which reports the variables that the user's code reads.

    A copy of all variables would make every result depend on the terminal's. So a copy counts
    as a read of those whose names, or the start of them, the calling file quotes.
    """

    _iterated: dict = {}  # noqa: RUF012 - the key objects of the latest iteration, by name

    def __getitem__(self, name: str) -> str:
        is_copy = self._iterated.get(name) is name
        if _is_observed() and isinstance(name, str) and not is_copy and _find_reading_file():
            _report(VARIABLE, USER, name)
        return super().__getitem__(name)

    def __iter__(self):  # type: ignore[no-untyped-def]
        self._iterated = {name: name for name in super().__iter__()}
        if _is_observed() and (file := _find_reading_file()):
            import linecache
            import re

            source = "".join(linecache.getlines(file))
            for prefix in set(re.findall(r"""["']([A-Z][A-Z0-9_]+)["']""", source)):
                _report(VARIABLE, USER, prefix + "*" if prefix.endswith("_") else prefix)
        return iter(self._iterated)


def _find_reading_file() -> str:
    """Return the user's source file that reads an environment variable. Empty if a library does."""
    for frame, package in _iterate_frames():
        file = frame.f_code.co_filename
        if package != "ray_experiments" and not is_installed(file):
            return file
        if package not in ("os", "posixpath", "collections", "string", *_SETTINGS_LIBRARIES):
            return ""
    return ""


def start_post_mortem(error: BaseException) -> None:
    """Under `rlsweep debug`, open pdb where `error` was raised, unless it was a request to exit."""
    if DEBUG_VARIABLE not in os.environ:
        return
    import bdb
    import pdb

    if type(error).__name__ == "InputError":  # It wraps an error in the user's module.
        error = error.__cause__ or error
    if error.__traceback__ and not isinstance(error, (SystemExit, bdb.BdbQuit)):
        pdb.post_mortem(error.__traceback__)


def _debug_uncaught_error(error_type: type, error: BaseException, frames: object) -> None:
    sys.__excepthook__(type(error), error, error.__traceback__)
    start_post_mortem(error)


def _run_shadowed_sitecustomize() -> None:
    """Run the sitecustomize that Python would have found without this one, if there is any."""
    sys.path.remove(STARTUP_DIRECTORY)
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    if _wandb_directory := os.environ.get(WANDB_VARIABLE):
        sys.meta_path.insert(0, _WandbFinder(_wandb_directory))
    if _socket_path := os.environ.get(SOCKET_VARIABLE):
        install_hooks()
        receivers.append(lambda *report: send_to_socket(_socket_path, *report))
    if DEBUG_VARIABLE in os.environ:
        sys.excepthook = _debug_uncaught_error
    _run_shadowed_sitecustomize()
