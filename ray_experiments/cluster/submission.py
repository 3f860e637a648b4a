"""The client's side of `rlsweep submit`: uploads studies, follows their job, fetches the results.

head.py is the other side.
"""

import dataclasses
import enum
import hashlib
import json
import logging
import shlex
import subprocess
import sys
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from ray_experiments import runner
from ray_experiments.cluster.studies import compute_fingerprint
from ray_experiments.config.loader import parse_yaml
from ray_experiments.core import interrupts
from ray_experiments.core.host import create_temp_directory
from ray_experiments.core.plan import Plan
from ray_experiments.errors import InputError, prefix_input_errors
from ray_experiments.execution.options import RunOptions
from ray_experiments.execution.ray.connection import copy_package
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance.inputs import Manifest
from ray_experiments.storage.filesystem import to_directory_name
from ray_experiments.storage.merging import list_part_names, merge_stores
from ray_experiments.storage.store import Store

REMOTE_HOME = "~/.rlsweep"  # rlsweep's directory on the head
HEAD_MODULE = f"{__package__}.head"
# Ray and the login shell print too, so the head starts each line for this client with one of
# these. The first is for text to show the user, and the second for a function's result, as JSON.
MESSAGE_PREFIX = "rlsweep-message:"
RESPONSE_PREFIX = "rlsweep-answer:"
ERROR_LINE_COUNT = 15  # of Ray's output, quoted by a ClusterError

MAX_RECONNECTS = 5
RECONNECT_DELAY_SECONDS = 10
STABLE_CONNECTION_SECONDS = 300  # A connection that lasts this long resets the failure count.

log = logging.getLogger(__name__)


class ClusterError(OSError):
    """The head cannot be reached, or a command failed there."""


class HeadConnection:
    """Reaches the head of `cluster_file` through `ray exec`, `rsync-up` and `rsync-down`.

    Paths on the head are relative to `REMOTE_HOME`. Call `connect` before anything else.
    """

    def __init__(self, cluster_file: str) -> None:
        self.file = Path(cluster_file).expanduser().absolute()
        if not self.file.is_file():
            raise InputError(f"{cluster_file}: no such file. `rlsweep cluster init` writes one")
        with prefix_input_errors(cluster_file):
            config = parse_yaml(self.file.read_bytes())
            if not isinstance(config, dict) or "provider" not in config:
                raise InputError("not a cluster file. Give that first, and then the study")
        self._remote_code = ""

    def connect(self) -> None:
        """Upload this copy of rlsweep, to a directory per version, since a job may be using one."""
        try:
            self._run_ray_command("exec", f"mkdir -p {REMOTE_HOME}/code {REMOTE_HOME}/transit")
        except ClusterError as error:
            up_command = shlex.join(["ray", "up", str(self.file)])
            raise ClusterError(
                f"cannot reach the cluster. Has `{up_command}` run?\n{error}"
            ) from None
        with create_temp_directory() as temp_directory:
            code = temp_directory / "code"
            _copy_rlsweep(code)
            self._remote_code = f"code/{_compute_directory_digest(code)}"
            self.upload(code, self._remote_code)

    def upload(self, directory: Path, remote_directory: str) -> None:
        self._run_ray_command("rsync-up", f"{directory}/", f"{REMOTE_HOME}/{remote_directory}/")

    def download(self, remote_directory: str, directory: Path) -> None:
        self._run_ray_command("rsync-down", f"{REMOTE_HOME}/{remote_directory}/", f"{directory}/")

    def call(self, function: str, **arguments: Any) -> Any:
        """Call `function` of head.py on the head. Its arguments and result are sent as JSON."""
        command = shlex.join(["python", "-m", HEAD_MODULE, function, json.dumps(arguments)])
        path = f"PATH={REMOTE_HOME}/venv/bin:$PATH"
        response = self._run_ray_command(
            "exec", f"cd {REMOTE_HOME}/{self._remote_code} && {path} {command}"
        )
        if "input_error" in response:
            raise InputError(response["input_error"])
        return response["result"]

    def _run_ray_command(self, subcommand: str, *argv: str) -> dict[str, Any]:
        """Run `ray SUBCOMMAND`, print the head's messages, and return its response, if any."""
        response: dict[str, Any] = {}
        other_lines: deque[str] = deque(maxlen=ERROR_LINE_COUNT)
        with subprocess.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", subcommand, str(self.file), *argv],
            stdin=subprocess.DEVNULL,  # With no terminal, ssh leaves Ctrl-C to this process.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            assert process.stdout
            try:
                for line in process.stdout:
                    if line.startswith(MESSAGE_PREFIX):
                        print(line.removeprefix(MESSAGE_PREFIX), end="", file=sys.stderr)
                    elif line.startswith(RESPONSE_PREFIX):
                        response = json.loads(line.removeprefix(RESPONSE_PREFIX))
                    elif line.strip() and f"{HEAD_MODULE} " not in line:  # Ray echoes the command.
                        other_lines.append(line)
            except KeyboardInterrupt:
                process.terminate()
                raise
        if process.returncode:
            raise ClusterError(f"`ray {subcommand}` failed:\n{''.join(other_lines).rstrip()}")
        return response


def _copy_rlsweep(directory: Path) -> None:
    """Copy the package into `directory`, with enough metadata to report its version."""
    copy_package(directory)
    version = metadata.version("rlsweep")
    dist_info = directory / f"rlsweep-{version}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: rlsweep\nVersion: {version}\n")


def _compute_directory_digest(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*")):
        if path.is_file():
            digest.update(bytes(path.relative_to(directory)) + path.read_bytes())
    return digest.hexdigest()[:16]


class JobState(enum.Enum):
    """A job's state when the client stopped following it. An INTERRUPTED job keeps running."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    RUNNING = "running"
    INTERRUPTED = "interrupted"


def get_remote_name(plan: Plan) -> str:
    """Return the name of a study's store on the head, which all versions of the study share."""
    readable = to_directory_name(plan.name.encode("ascii", "ignore").decode())
    return f"{readable}-{compute_digest(plan.name, length=8)}"


class Submission:
    """Studies on one cluster. The constructor connects to the head and queries their status.

    Results move both ways through a transit directory, which holds a small store for each study.
    """

    def __init__(self, connection: HeadConnection, studies: runner.Studies) -> None:
        self._connection = connection
        self._studies = {get_remote_name(plan): (plan, directory) for plan, directory in studies}
        if len(self._studies) < len(studies):
            raise InputError("two of these studies have the same name; submit them one by one")
        connection.connect()
        status = connection.call("get_status", names=list(self._studies))
        # For each unfinished job, the fingerprints of its studies by name.
        self._existing_jobs: dict[str, dict[str, str]] = status["jobs"]
        self._remote_parts: dict[str, list[str]] = status["parts"]
        _warn_of_version_mismatches(status["versions"])

    def run(self, incomplete: runner.Studies, options: RunOptions, wait: bool) -> JobState:
        """Attach to the jobs that run the `incomplete` studies, and start one for the rest."""
        requested = {get_remote_name(plan): compute_fingerprint(plan) for plan, _ in incomplete}
        job_ids = []
        for job_id, running in self._existing_jobs.items():
            names = running.keys() & requested.keys()
            for name in names:
                if requested.pop(name) != running[name]:
                    plan, _ = self._studies[name]
                    raise InputError(
                        f"the cluster is running another version of {plan.name}. Wait for it, or "
                        "end it with --stop, which keeps its results"
                    )
            if names:
                log.info("Attaching to job %s.", job_id)
                job_ids.append(job_id)
        if requested:
            job_ids.append(self._start_job(requested, options))
            log.info("Started job %s. It goes on if you press Ctrl-C or disconnect.", job_ids[-1])
        if not wait:
            return JobState.RUNNING
        try:
            states = [self._follow_job(job_id) for job_id in job_ids]
        except KeyboardInterrupt:
            interrupts.clear_interrupt()
            log.info("Fetching the results so far.")
            return JobState.INTERRUPTED
        unsuccessful = [state for state in states if state is not JobState.SUCCEEDED]
        return unsuccessful[0] if unsuccessful else JobState.SUCCEEDED

    def stop(self) -> JobState:
        """Stop every job that runs one of the studies."""
        self._connection.call("stop_jobs", job_ids=list(self._existing_jobs))
        return JobState.STOPPED

    def fetch_results(self) -> None:
        """Merge the results that only the head has into the local results directories."""
        transit = uuid.uuid4().hex
        known_parts = {
            name: list_part_names(directory) for name, (_, directory) in self._studies.items()
        }
        self._connection.call("pack_results", known_parts=known_parts, transit=transit)
        with self._create_local_transit() as fetched:
            self._connection.download(f"transit/{transit}", fetched)
            for name, (_, directory) in self._studies.items():
                store = Store(directory)
                with store.hold_lock():
                    merge_stores(Store(fetched / name), store)
        self._connection.call("remove_transit", transit=transit)

    def _start_job(self, fingerprints: dict[str, str], options: RunOptions) -> str:
        """Upload the studies, with the results that the head is missing, and start their job."""
        transit = uuid.uuid4().hex
        with self._create_local_transit() as outgoing:
            for name in fingerprints:
                plan, directory = self._studies[name]
                copy = Store(outgoing / name)
                copy.write_plan(plan)
                copy.inputs.write_manifests(_build_manifests(plan))
                merge_stores(Store(directory), copy, skip_parts=self._remote_parts[name])
            self._connection.upload(outgoing, f"transit/{transit}")
        job_id = self._connection.call(
            "start_job",
            fingerprints=fingerprints,
            transit=transit,
            options=dataclasses.asdict(options),
        )
        return str(job_id)

    def _follow_job(self, job_id: str) -> JobState:
        """Print the job's log until the job ends, reconnecting after a lost connection."""
        failure_count = 0
        from_start = job_id not in self._existing_jobs
        while True:
            start_time = time.time()
            try:
                return JobState(
                    self._connection.call("follow_job", job_id=job_id, from_start=from_start)
                )
            except ClusterError as error:
                from_start = False
                failure_count = (
                    1 if time.time() - start_time > STABLE_CONNECTION_SECONDS else failure_count + 1
                )
                if failure_count > MAX_RECONNECTS:
                    raise ClusterError(
                        f"{error}\nLost the cluster. If it is still up, the job goes on, and the "
                        "same command attaches again."
                    ) from None
                log.warning("Lost the connection. Trying again.")
                time.sleep(RECONNECT_DELAY_SECONDS)

    @contextmanager
    def _create_local_transit(self) -> Iterator[Path]:
        """Create a temporary directory beside the results, since /tmp may be too small for them."""
        _, directory = next(iter(self._studies.values()))
        with tempfile.TemporaryDirectory(prefix=".transit-", dir=directory.absolute()) as path:
            yield Path(path)


def _build_manifests(plan: Plan) -> dict[str, Manifest]:
    """Describe each study directory, so that the head can detect a missing input file."""
    directories = {sweep.setting.directory for sweep in plan.sweeps}
    return {path: Manifest.from_directory(path) for path in directories if path}


def _warn_of_version_mismatches(remote_versions: dict[str, str]) -> None:
    for name, local_version in runner.get_versions().items():
        remote_version = remote_versions[name]
        # What follows a + names only the build, as in PyTorch's 2.13.0+cpu.
        if name != "python" and local_version.partition("+")[0] != remote_version.partition("+")[0]:
            log.warning(
                f"The cluster has {name} {remote_version} and this machine {local_version}, "
                "so their results may differ. `rlsweep cluster init` writes this machine's "
                "versions."
            )
