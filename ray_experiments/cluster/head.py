"""The head node's side of `rlsweep submit`. Each study has a store here, and runs in a Ray job.

    python -m ray_experiments.cluster.head FUNCTION ARGUMENTS_AS_JSON

`submission.HeadConnection.call` runs that over SSH. Studies are identified by the names of their
stores. `transit` names a temporary directory for rsync, which holds a small store for each study. A
part is a pair of files of finished results in a store.
"""

import dataclasses
import json
import logging
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_experiments import runner
from ray_experiments.cluster.submission import (
    HEAD_MODULE,
    MESSAGE_PREFIX,
    REMOTE_HOME,
    RESPONSE_PREFIX,
)
from ray_experiments.errors import InputError
from ray_experiments.execution.options import RunOptions
from ray_experiments.storage.merging import list_part_names, merge_stores
from ray_experiments.storage.store import Store

STORES_DIRECTORY = Path(REMOTE_HOME, "results").expanduser()
TRANSIT_DIRECTORY = Path(REMOTE_HOME, "transit").expanduser()
POLL_SECONDS = 1
RECENT_LINE_COUNT = 5  # of a job's log, shown when a client attaches
RAY_LOG_MARKERS = ("job_manager.py", "Running entrypoint for")

AUTOSCALER_LOG = Path("/tmp/ray/session_latest/logs/monitor.log")  # what `ray monitor` shows
# Ray's two autoscalers word it as "N nodes of type T: CAUSE" and "N node(s) of type T. CAUSE".
_LAUNCH_FAILURE = re.compile(r"Failed to launch \d+ node\(?s\)? of type (\S+)[:.] (.+)")
_QUOTA_ERRORS = ("MaxSpotInstanceCountExceeded", "VcpuLimitExceeded")
QUOTA_ADVICE = (
    "Your AWS account's quota of CPUs is too low. Choose a smaller InstanceType, or raise the "
    "quota in Service Quotas, under EC2. For spot workers it is called "
    '"All Standard (A, C, D, H, I, M, R, T, Z) Spot Instance Requests".'
)
BILLING_NOTICE = "Ray keeps trying, and the head keeps running until `ray down`."


def get_status(names: list[str]) -> dict[str, Any]:
    """Return the unfinished jobs and stored parts of these studies, and the library versions."""
    jobs = {}
    for job in _create_job_client().list_jobs():
        fingerprints = json.loads((job.metadata or {}).get("rlsweep", "{}"))
        if fingerprints.keys() & names and not job.status.is_terminal():
            jobs[job.submission_id] = fingerprints
    parts = {name: list_part_names(STORES_DIRECTORY / name) for name in names}
    return {"jobs": jobs, "parts": parts, "versions": runner.get_versions()}


def start_job(fingerprints: dict[str, str], transit: str, options: dict[str, Any]) -> str:
    """Merge the uploaded studies into their stores, start a job for them, and return its id."""
    for name in fingerprints:
        sent, store = Store(TRANSIT_DIRECTORY / transit / name), Store(STORES_DIRECTORY / name)
        [plan] = runner.load_plans(sent.directory)
        with store.hold_lock():
            store.write_plan(plan)
            store.inputs.write_manifests(sent.inputs.read_manifests())
            merge_stores(sent, store)
    remove_transit(transit)
    arguments = json.dumps({"names": list(fingerprints), "options": options})
    command = shlex.join([sys.executable, "-m", HEAD_MODULE, "run_job", arguments])
    job_id = _create_job_client().submit_job(
        entrypoint=f"cd {shlex.quote(str(Path.cwd()))} && {command}",
        metadata={"rlsweep": json.dumps(fingerprints)},
    )
    return str(job_id)


def run_job(names: list[str], options: dict[str, Any]) -> None:
    """Run the studies `names`. The client draws figures and writes to W&B, after fetching."""
    logger = logging.getLogger("ray_experiments")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    job_options = dataclasses.replace(RunOptions(**options), wandb="off", figures=False)
    if job_options.engine != "inline":
        job_options = dataclasses.replace(job_options, address="auto")
    plans = [plan for name in names for plan in runner.load_plans(STORES_DIRECTORY / name)]
    try:
        _, failures = runner.run_studies(runner.assign_directories(plans, out=None), job_options)
    except InputError as error:
        sys.exit(f"rlsweep: {error}")
    if failures:
        sys.exit("\n".join(f"rlsweep: {failure}" for failure in failures))


def follow_job(job_id: str, from_start: bool) -> str:
    """Forward the job's log and any worker launch failures, and return its final state."""
    client, launch_failures = _create_job_client(), LaunchFailureMonitor()
    sent_line_count = (
        0 if from_start else max(0, len(_read_log_lines(client, job_id)) - RECENT_LINE_COUNT)
    )
    while True:
        info = client.get_job_info(job_id)
        lines = _read_log_lines(client, job_id)
        _send_messages(lines[sent_line_count:] + launch_failures.poll_notices())
        sent_line_count = len(lines)
        if info.status.is_terminal():
            if info.status == "FAILED" and info.driver_exit_code != 1:  # The log will not say why.
                _send_messages(info.message.splitlines()[:1])
            return str(info.status).lower()
        time.sleep(POLL_SECONDS)


def stop_jobs(job_ids: list[str]) -> None:
    client = _create_job_client()
    for job_id in job_ids:
        client.stop_job(job_id)
        while not client.get_job_status(job_id).is_terminal():
            time.sleep(POLL_SECONDS)


def pack_results(known_parts: dict[str, list[str]], transit: str) -> None:
    """Copy each study's new results into `transit`.

    rsync cannot read the store itself, since a running job may modify it concurrently.
    """
    (TRANSIT_DIRECTORY / transit).mkdir(parents=True)
    for name, parts in known_parts.items():
        merge_stores(
            Store(STORES_DIRECTORY / name),
            Store(TRANSIT_DIRECTORY / transit / name),
            skip_parts=parts,
        )


def remove_transit(transit: str) -> None:
    shutil.rmtree(TRANSIT_DIRECTORY / transit, ignore_errors=True)


def _create_job_client() -> Any:
    from ray.job_submission import JobSubmissionClient

    return JobSubmissionClient(os.environ.get("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:8265"))


def _read_log_lines(client: Any, job_id: str) -> list[str]:
    """Return the complete lines of the job's log, without Ray's own."""
    *lines, _ = client.get_job_logs(job_id).split("\n")
    return [line for line in lines if not any(marker in line for marker in RAY_LOG_MARKERS)]


def _send_messages(lines: list[str]) -> None:
    for line in lines:
        print(MESSAGE_PREFIX + line, flush=True)


FUNCTIONS: list[Callable[..., Any]] = [
    get_status,
    start_job,
    run_job,
    follow_job,
    stop_jobs,
    pack_results,
    remove_transit,
]


def main(name: str, arguments: str) -> None:
    function = {function.__name__: function for function in FUNCTIONS}[name]
    try:
        response = {"result": function(**json.loads(arguments))}
    except InputError as error:
        response = {"input_error": f"on the cluster, {error}"}
    if function is not run_job:  # A job's output is its log, which no client parses.
        print(f"\n{RESPONSE_PREFIX}{json.dumps(response)}")


class LaunchFailureMonitor:
    """Follows the autoscaler's log from its current end, to report why workers fail to launch.

    The cloud's reason appears only there: `ray status` reports a failed launch without it. A
    persistent failure is logged repeatedly.
    """

    def __init__(self, log_file: Path = AUTOSCALER_LOG) -> None:
        self._file = log_file
        self._offset = log_file.stat().st_size if log_file.exists() else 0
        self._reported: set[str] = set()

    def poll_notices(self) -> list[str]:
        """Return lines for the user about each cause of failure that has not been reported yet."""
        notices = []
        for node_type, cause in _LAUNCH_FAILURE.findall(self._read_new_lines()):
            # Each attempt's message may name another zone or request, so only its start counts.
            signature = f"{node_type} {cause.partition(':')[0]}"
            if signature in self._reported:
                continue
            self._reported.add(signature)
            notices.append(f"The cluster cannot launch a machine of the type {node_type}: {cause}")
            if any(error in cause for error in _QUOTA_ERRORS):
                notices.append(QUOTA_ADVICE)
            notices.append(BILLING_NOTICE)
        return notices

    def _read_new_lines(self) -> str:
        if not self._file.exists():
            return ""
        if self._file.stat().st_size < self._offset:  # The log was rotated.
            self._offset = 0
        with self._file.open("rb") as file:
            file.seek(self._offset)
            complete_lines, line_break, _ = file.read().rpartition(b"\n")
        self._offset += len(complete_lines + line_break)
        return complete_lines.decode(errors="replace")


if __name__ == "__main__":
    main(*sys.argv[1:])
