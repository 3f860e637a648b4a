"""Runs W&B's client in a subprocess, where it cannot prompt, hang or break a study.

The subprocess only reads the store, so its failure loses no result.
"""

import json
import logging
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ray_experiments.core.registry import REGISTRY
from ray_experiments.core.supervisor import Supervisor, kill_tree
from ray_experiments.errors import InputError
from ray_experiments.integrations.wandb.sync_state import SyncState, is_up_to_date
from ray_experiments.results.results import load_results

TIMEOUT_VARIABLE = "RLSWEEP_WANDB_TIMEOUT"
TEMP_PREFIX = ".scratch-"
# Any other W&B variable, such as a run's id or tags, was set for something else.
ONLINE_VARIABLES = {
    *("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_CREDENTIALS_FILE", "WANDB_CONFIG_DIR"),
    *("WANDB_BASE_URL", "WANDB_APP_URL", "WANDB_ORGANIZATION", "WANDB_ENTITY", "WANDB_PROJECT"),
    *("WANDB_HTTP_PROXY", "WANDB_HTTPS_PROXY", "WANDB_INSECURE_DISABLE_SSL"),
    "WANDB_X_EXTRA_HTTP_HEADERS",
}

# The records that each value of --wandb keeps. Logging live comes on top of the offline record, so
# that nothing is lost if it fails.
MODES_BY_OPTION = {"off": [], "offline": ["offline"], "online": ["offline", "online"]}

log = logging.getLogger(__name__)


def get_timeout() -> float:
    """Return the timeout in seconds for one W&B operation."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}")


def remove_temp_files(results_directory: Path) -> None:
    """Remove W&B's temporary files. The caller must hold the lock, with no job running.

    Offline runs link to a log in a temporary directory. Once that is gone, the link would keep the
    results directory from being copied.
    """
    for temp_directory in results_directory.glob(f"wandb/{TEMP_PREFIX}*"):
        shutil.rmtree(temp_directory, ignore_errors=True)
    for path in results_directory.glob("wandb/offline-run-*/logs/*"):
        if path.is_symlink():
            with suppress(OSError):
                path.unlink()


class JobProcess:
    """Calls a function in a subprocess (see `child`), which exits when this process does.

    Args:
        results_directory: Where the process keeps its temporary files.
        mode: W&B's mode, "offline" or "online".
        job: The function, as "module:function". It takes a `ParentConnection` and `arguments`.

    Attributes:
        error: Why the job failed, once it has.
        links: The addresses of what the job has made.
    """

    def __init__(self, results_directory: Path, mode: str, job: str, **arguments: Any) -> None:
        self.error: str | None = None
        self.links: list[str] = []
        request = {
            "job": job,
            "arguments": arguments,
            "timeout": get_timeout(),
            "families": REGISTRY,
            "import_path": [str(Path(directory).absolute()) for directory in sys.path],
        }
        (results_directory / "wandb").mkdir(exist_ok=True)
        self._temp_directory = tempfile.mkdtemp(prefix=TEMP_PREFIX, dir=results_directory / "wandb")
        self._supervisor = Supervisor([self._temp_directory])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child", json.dumps(request)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._temp_directory,
            env=_build_environment(mode, self._temp_directory),
            start_new_session=True,  # It has no terminal to prompt on.
        )
        self._supervisor.watch(self._process.pid)
        self._listener = threading.Thread(target=self._read_messages, daemon=True)
        self._listener.start()

    def request_finish(self) -> None:
        """Notify the job that no more results will be stored, which starts its timeout."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(b"\n")

    def wait(self) -> None:
        """Wait until the job has ended. `error` then says whether it failed."""
        self.request_finish()
        self._listener.join()
        status = self._process.wait()
        self._supervisor.watch(None)
        if status and not self.error:
            self.error = f"its process ended with status {status}"

    def close(self) -> None:
        """Terminate the process, whether or not the job is done."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            kill_tree(self._process.pid)
            self._process.wait()
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        self._supervisor.close()

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):
                    message_type, text = json.loads(line)
                    if message_type == "error":
                        self.error = text
                    elif message_type == "link":
                        self.links.append(text)
                    else:
                        log.info("%s", text)


def _build_environment(mode: str, temp_directory: str) -> dict[str, str]:
    """Return the subprocess's environment, which confines W&B's writes to `temp_directory`."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    if mode == "online":
        variables |= {name: value for name, value in os.environ.items() if name in ONLINE_VARIABLES}
    else:
        variables["WANDB_CONFIG_DIR"] = temp_directory
    return variables | {
        "WANDB_DIR": temp_directory,
        "WANDB_DATA_DIR": temp_directory,
        "WANDB_CACHE_DIR": temp_directory,
        "WANDB_MODE": mode,
        "WANDB_ERROR_REPORTING": "false",
        "OPENBLAS_NUM_THREADS": "1",
        "TMPDIR": ".",  # Relative, because W&B puts a socket there, whose path must be short.
    }


@contextmanager
def record_study(directory: Path, wandb: str) -> Iterator[Callable[[], None]]:
    """Record the study in the locked `directory` for the duration of a `with` block.

    Yields a function to call once the last result is stored, so that W&B can finish while the
    figures are drawn. Leaving the block waits for that. Any failure is only a warning.

    Args:
        wandb: "off", "offline" or "online".
    """
    processes: dict[str, JobProcess] = {}
    errors: dict[str, str] = {}

    def start_outdated_jobs() -> None:
        for mode in MODES_BY_OPTION[wandb]:
            try:
                if mode not in processes and not is_up_to_date(directory, mode):
                    job = f"{__package__}.sync:sync_{mode}"
                    processes[mode] = JobProcess(directory, mode, job, path=str(directory))
                    stack.callback(processes[mode].close)
            except OSError as error:
                errors[mode] = str(error)

    def request_finish() -> None:
        start_outdated_jobs()
        for process in processes.values():
            process.request_finish()

    with ExitStack() as stack:
        stack.callback(remove_temp_files, directory)
        start_outdated_jobs()
        yield request_finish
        for mode, process in processes.items():
            process.wait()
            if process.error:
                errors[mode] = process.error
    for mode, error in errors.items():
        command = shlex.join(["rlsweep", "publish", str(directory)])
        log.warning(
            f"The {mode} W&B record is not complete: {error}. No result is lost: "
            f"`{command}` uploads them all."
        )


class PublishResult(NamedTuple):
    """The links of the reports that were created, and the error that stopped the job, if any."""

    links: list[str]
    error: str | None


def publish_results(
    directories: Sequence[Path],
    *,
    project: str | None,
    entity: str | None,
    everything: bool,
    replace: bool,
    should_share: Callable[[list[str]], bool],
) -> PublishResult:
    """Upload what W&B lacks of `directories`, and build a report in each project.

    Args:
        project: One project for all the directories. By default each has its own.
        entity: The W&B user or team. By default it is the account's.
        everything: Take all that is stored, not only the study that was last run.
        replace: Build a report again if it is there already.
        should_share: Given the projects' names, says whether to make public links.
    """
    projects: dict[str, list[str]] = {}
    with ExitStack() as stack:
        for directory in directories:
            results = load_results(directory, everything)
            if results.instances.empty:
                raise InputError(f"{directory} has no finished run to publish")
            stack.enter_context(results.store.hold_lock())
            stack.callback(remove_temp_files, directory)
            name = project or SyncState(directory).get_default_project(results.plan.name)
            projects.setdefault(name, []).append(str(directory))
        process = JobProcess(
            directories[0],
            "online",
            f"{__package__}.publication:upload_results",
            projects=projects,
            entity=entity,
            everything=everything,
            replace=replace,
            share=should_share(list(projects)),
        )
        stack.callback(process.close)
        process.wait()
    return PublishResult(process.links, process.error)
