"""The two ways to get Ray: start a private session on this machine, or join a cluster.

A private session listens on loopback only, contacts nothing, writes nothing to HOME, and leaves
no process or file behind. `local_ray` starts one for users' scripts, and `start_watched_ray` for
rlsweep's own commands.

Ray itself is imported only when it is needed.
"""

import json
import os
import secrets
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ray_experiments.core import interrupts
from ray_experiments.core.host import (
    count_available_cpus,
    create_temp_directory,
    remove_abandoned_temp_directories,
)
from ray_experiments.core.supervisor import Supervisor
from ray_experiments.errors import InputError

COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Otherwise `uv run` uploads the working directory.
    # ray.init overwrites this, which disables `breakpoint()`. Listing it restores it afterwards.
    "PYTHONBREAKPOINT": "",
}
PRIVATE_VARIABLES = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # A trial that asks for no GPU sees none.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "RAY_ROTATION_MAX_BYTES": str(8 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_gcs_server_port_wait_time_s": "25",  # Nothing can interrupt this wait for a dead GCS.
    # Otherwise ray.init waits for the first workers, and forever if one of them dies meanwhile.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
SESSION_LOST_MESSAGE = (
    "one of Ray's own processes died, perhaps for lack of memory. "
    "Finished work is kept, and the same command goes on from it."
)
POLL_SECONDS = 0.2
CLOSE_TIMEOUT_SECONDS = 10  # for the driver to close a session that has lost a daemon


class SessionLost(ConnectionError):
    """Ray's own processes have died."""

    def __init__(self, message: str = SESSION_LOST_MESSAGE) -> None:
        super().__init__(message)


class Watchdog:
    """Detects the death of a private session's GCS or raylet, which Ray itself does not.

    Without the raylet, trials wait forever. Without the GCS, the driver blocks in native code for a
    minute, so a thread exits this process after CLOSE_TIMEOUT_SECONDS.

    Attributes:
        daemons: The processes that have started so far.
    """

    def __init__(self) -> None:
        self.daemons: list[subprocess.Popen] = []
        self._stopped = threading.Event()

    def has_lost_daemon(self) -> bool:
        return any(daemon.poll() is not None for daemon in self.daemons)

    @contextmanager
    def watch_daemons(self) -> Iterator[None]:
        thread = threading.Thread(target=self._poll_daemons, name="rlsweep-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped.set()

    def _poll_daemons(self) -> None:
        while not self.has_lost_daemon():
            if self._stopped.wait(POLL_SECONDS):
                return
        if not self._stopped.wait(CLOSE_TIMEOUT_SECONDS):
            interrupts.exit_immediately(f"rlsweep: {SESSION_LOST_MESSAGE}", status=1)


@contextmanager
def local_ray(cpus: int | None = None, *, listen_on: str | None = None) -> Iterator[None]:
    """Start a private Ray session on this machine, for your own Tuner or several calls of `run`.

    Args:
        cpus: How many CPUs it offers. Default: all that this process may use. Trials that ask
            for GPUs get the machine's.
        listen_on: One of this machine's addresses, in place of loopback, for other nodes to join.
    """
    with _start_private_ray(
        cpus or count_available_cpus(), [], listen_on=listen_on, show_output=True
    ):
        yield


@contextmanager
def start_watched_ray(cpus: int) -> Iterator[Watchdog]:
    """Start a private session that hides its workers' output, and yield its watchdog."""
    watchdog = Watchdog()
    with watchdog.watch_daemons(), _start_private_ray(cpus, watchdog.daemons, show_output=False):
        yield watchdog


@contextmanager
def _start_private_ray(
    cpus: int, daemons: list[subprocess.Popen], *, show_output: bool, listen_on: str | None = None
) -> Iterator[None]:
    """Start a private session, and append Ray's processes to `daemons` as they start."""
    ray_variables = COMMON_VARIABLES | PRIVATE_VARIABLES
    # Despite its name, this applies on Linux too. With "0", Ray takes loopback as its address.
    ray_variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1" if listen_on else "0"
    # Without a token in the environment, Ray would write one to HOME.
    ray_variables["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    stack = ExitStack()
    try:
        with interrupts.defer_interrupts():
            stack.enter_context(set_environment(ray_variables))
            remove_abandoned_temp_directories()
            directory = stack.enter_context(create_temp_directory(short=True))
            # Workers get a TMPDIR of their own, since a killed worker cannot clean up.
            workers_directory = stack.enter_context(create_temp_directory())
            supervisor = stack.enter_context(Supervisor(marker=str(directory)))
            variables = supervisor.marker_variables | {"TMPDIR": str(workers_directory)}

            import ray

            from ray_experiments.execution.ray import internals

        # Ctrl-C waits for the end of a deferred block. There are two, so that one which is
        # pressed during the slow import above takes effect here, before any daemon starts.
        with interrupts.defer_interrupts():
            stack.enter_context(internals.force_loopback(listen_on is None))
            # Ray keeps the first token that it reads, which may be an earlier session's.
            stack.enter_context(internals.reset_token_cache())
            if not show_output:
                # Ray prints some notices, such as of a dead worker, at any logging level.
                stack.enter_context(internals.suppress_notices())
            # Tune is slow to import, so that is done while Ray waits for its daemons to start.
            stack.enter_context(internals.import_tune_during_init())
            stack.callback(ray.shutdown)
            try:
                with internals.intercept_daemons(daemons, variables, log_monitor=show_output):
                    internals.init_private_ray(cpus, directory, listen_on, show_output)
            except Exception as error:
                if any(daemon.poll() is not None for daemon in daemons):
                    raise SessionLost from error
                raise
        yield
    finally:
        with interrupts.defer_interrupts():
            stack.close()


@contextmanager
def join_cluster(address: str, pip: Sequence[str] = ()) -> Iterator[None]:
    """Connect to a running cluster. Its workers get this copy of rlsweep and the `pip` packages."""
    if "://" in address:
        raise InputError(f"--address takes auto or HOST:PORT, on one of the nodes, not {address}")
    with set_environment(COMMON_VARIABLES), create_temp_directory() as directory:
        import ray

        from ray_experiments.execution.ray import internals

        requested = {"py_modules": [str(copy_package(directory))], "pip": list(pip)}
        # Ray rejects a key that the enclosing job has set.
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
        runtime_env = {key: value for key, value in requested.items() if value and key not in job}
        with internals.suppress_notices():
            try:
                with internals.preserve_sigterm_handler():
                    ray.init(
                        address, runtime_env=runtime_env, log_to_driver=False, logging_level="error"
                    )
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(f"cannot join Ray at {address}: {error}") from error
            try:
                yield
            finally:
                ray.shutdown()


def copy_package(directory: Path) -> Path:
    """Copy rlsweep's code into `directory`, resolving the symbolic links of a checkout."""
    package = Path(__file__).parents[2]
    generated = shutil.ignore_patterns("__pycache__", ".*")
    return shutil.copytree(package, directory / package.name, ignore=generated)


@contextmanager
def set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of a `with` block."""
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
