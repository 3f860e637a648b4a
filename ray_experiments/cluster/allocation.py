"""A Slurm allocation: the job script that requests it, and the program that runs in it.

    python -m ray_experiments.cluster.allocation run DIRECTORY... [the flags of `rlsweep run`]

With several nodes, the program starts itself again as `lead` on the first and as `join` on the
others. The Ray cluster has its own token, free ports and its own temporary directories. All of its
processes descend from the job, so Slurm ends them with it, and nothing needs `ray stop`.
"""

import os
import re
import runpy
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ray_experiments.core.host import count_available_cpus
from ray_experiments.core.interrupts import INTERRUPTED
from ray_experiments.errors import InputError
from ray_experiments.execution.ray.connection import local_ray, set_environment
from ray_experiments.hashing import compute_digest
from ray_experiments.storage.filesystem import open_atomically, to_directory_name

TIME_PATTERN = r"(\d+-)?\d+(:\d+){0,2}|(?i:infinite|unlimited)"
MEMORY_PATTERN = r"(?i)\d+[KMGT]B?|0|none"
OTHER_MEMORY_OPTIONS = {"mem-per-cpu", "mem-per-gpu"}  # Slurm refuses either of these with --mem.
WARNING_SECONDS = 20  # before the time limit, to store finished work and shut Ray down
MEMORY_ADVICE = (
    "If your site does not take --mem, give --sbatch mem-per-cpu=SIZE, or --mem none to ask for "
    "no particular amount."
)

JOIN_TIMEOUT_SECONDS = 600
LEAVE_TIMEOUT_SECONDS = 10
STOP_TIMEOUT_SECONDS = 20  # Slurm usually allows 30 between SIGTERM and SIGKILL.
PYTHON = [sys.executable, "-P", "-m"]  # -P keeps the working directory from hiding a library.
PROGRAM = [*PYTHON, f"{__package__}.allocation"]
# A job that was submitted from inside another inherits these, and srun would take them for
# options. Without them, a step gets all of its job's memory and CPUs.
SRUN_EXCLUDED_PREFIXES = ("SLURM_MEM_PER_", "SLURM_MEM_BIND", "SLURM_CPU_BIND")


@dataclass(frozen=True)
class SlurmJobRequest:
    """The resources to request from Slurm.

    Attributes:
        cpus, memory: On each node. `memory` is None for the default, and "none" to omit it.
        time: The time limit, in one of Slurm's formats.
        other_options: Any of sbatch's long options, such as "qos=long". They replace the defaults.
    """

    nodes: int
    cpus: int
    time: str
    memory: str | None = None
    account: str | None = None
    partition: str | None = None
    other_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        for flag, count in (("--nodes", self.nodes), ("--cpus", self.cpus)):
            if count < 1:
                raise InputError(f"{flag} must be at least 1, not {count}")
        if not re.fullmatch(TIME_PATTERN, self.time):
            raise InputError(f"--time should be like 90, 1:30:00 or 2-00:00:00, not {self.time!r}")
        if self.memory is not None and not re.fullmatch(MEMORY_PATTERN, self.memory):
            raise InputError(
                f"--mem needs a whole number and a unit, like 16G, not {self.memory!r}"
            )


def format_directives(request: SlurmJobRequest, directory: Path) -> list[str]:
    """Return the #SBATCH lines of a job that writes its log to the results `directory`."""
    extra_options = dict(map(_parse_sbatch_option, request.other_options))
    path_digest = compute_digest(os.fsencode(directory), length=6)
    options = {
        "job-name": f"rlsweep-{to_directory_name(directory.name)}-{path_digest}",
        "nodes": str(request.nodes),
        "ntasks-per-node": "1",
        "cpus-per-task": str(request.cpus),
        "mem": _resolve_memory(request, extra_options),
        "time": request.time,
        "account": request.account,
        "partition": request.partition,
        "output": str(directory).replace("%", "%%") + "/slurm-%j.log",
        "open-mode": "append",  # for a job that is requeued
        "signal": f"B:TERM@{WARNING_SECONDS}",
        "dependency": "singleton",  # A second job of this name waits for the first.
    }
    if request.nodes > 1:
        options["no-kill"] = ""  # The other nodes take over a failed one's trials.
    if extra_options.get("dependency"):
        extra_options["dependency"] = f"singleton,{extra_options['dependency']}"

    lines = []
    for name, value in (options | extra_options).items():
        if value is None:
            continue
        if re.search(r"[\x00-\x1f\\]", value):
            raise InputError(f"Slurm cannot take a line break or backslash in {name}: {value!r}")
        lines.append(f"#SBATCH --{name}={shlex.quote(value)}" if value else f"#SBATCH --{name}")
    return lines


def format_job_script(sbatch_lines: list[str], commands: list[list[str]]) -> str:
    """Return a script that runs `commands` in order. The last is `exec`ed, to receive signals."""
    *first, last = map(shlex.join, commands)
    body = [f"{command} || exit" for command in first] + [f"exec {last}"]
    return "\n".join(["#!/bin/sh", *sbatch_lines, "", *body, ""])


def submit_job_script(text: str, path: Path) -> str:
    """Save the script `text` at `path`, pass it to sbatch, and return the job's id."""
    with open_atomically(path) as file:
        file.write(os.fsencode(text))
    process = subprocess.run(["sbatch", "--parsable", path], capture_output=True, text=True)
    if process.returncode:
        reason = process.stderr.strip()
        if re.search(r"(?i)\bmem", reason):
            reason += f"\n{MEMORY_ADVICE}"
        raise InputError(f"Slurm refused {path}:\n{reason}")
    print(process.stderr, end="", file=sys.stderr)
    return process.stdout.split()[-1].partition(";")[0]  # It prints ID or ID;CLUSTER.


def _parse_sbatch_option(option: str) -> tuple[str, str]:
    name, _, value = option.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise InputError(f"--sbatch takes a long option, like qos=long, not {option!r}")
    return name, value


def _resolve_memory(request: SlurmJobRequest, extra_options: dict[str, str]) -> str | None:
    """Return the value of sbatch's --mem, or None to omit that option."""
    if request.memory and request.memory.lower() == "none":
        return None
    conflicts = sorted(OTHER_MEMORY_OPTIONS.intersection(extra_options))
    if conflicts and request.memory:
        raise InputError(f"Slurm takes either --mem or --sbatch {conflicts[0]}, but not both")
    if conflicts:
        return None
    return request.memory or f"{3 + request.cpus}G"


def supervise_command(argv: list[str]) -> int:
    """Run the rlsweep command `argv` as a child, clean up after it, and return its exit status.

    `scancel` signals Ray's daemons too, and a driver that loses those may hang or exit immediately.
    The store is always consistent, but temporary directories would remain on the node.
    """
    if os.environ["SLURM_JOB_NUM_NODES"] == "1":
        command = [*PYTHON, "ray_experiments", *argv]
    else:
        command = [*PROGRAM, "lead", *argv]
    with _create_job_tmpdir():
        child = subprocess.Popen(command)
        try:
            return child.wait()
        except KeyboardInterrupt:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_TIMEOUT_SECONDS)
            child.kill()
            raise


def run_head_node(argv: list[str]) -> None:
    """Start Ray on all the nodes, with its head in this process, and run the command `argv`."""
    nodes = _run_scontrol_show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    worker_nodes = [node for node in nodes if node != os.environ["SLURMD_NODENAME"]]
    # The token reaches the other nodes in srun's environment, never in a file or a command line.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    head = local_ray(listen_on=_find_local_address(worker_nodes[0]))
    with set_environment(token), head, _start_worker_nodes(worker_nodes):
        sys.argv = ["rlsweep", *argv]
        runpy.run_module("ray_experiments", run_name="__main__")  # as `python -m` would


def run_worker_node(address: str) -> None:
    """Join this node to the head at `address`, until standard input is closed."""
    from ray_experiments.execution.ray import internals as ray_internals

    with (
        _create_job_tmpdir() as directory,
        ray_internals.join_as_node(address, count_available_cpus(), directory),
    ):
        sys.stdin.read()


@contextmanager
def _start_worker_nodes(worker_nodes: list[str]) -> Iterator[None]:
    """Join `worker_nodes` to this process's Ray cluster until the block exits."""
    import ray

    srun = [
        "srun",
        f"--nodelist={','.join(worker_nodes)}",
        f"--nodes={len(worker_nodes)}",
        f"--ntasks={len(worker_nodes)}",
        f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', '1')}",
        "--export=ALL",
        "--quiet",
        # If one node fails, the rest go on.
        "--no-kill",
        "--kill-on-bad-exit=0",
        "--wait=0",
    ]
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(SRUN_EXCLUDED_PREFIXES)
    }
    variables["TMPDIR"] = "/tmp"  # Slurm would otherwise create this node's TMPDIR on every node.
    address = ray.get_runtime_context().gcs_address
    step = subprocess.Popen(
        [*srun, *PROGRAM, "join", address], stdin=subprocess.PIPE, env=variables
    )
    try:
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        while len(ray.nodes()) <= len(worker_nodes) and time.monotonic() < deadline:
            if step.poll() is not None:
                sys.exit("rlsweep: Ray did not start on the job's other nodes.")
            time.sleep(0.2)
        cpus = int(ray.cluster_resources()["CPU"])
        print(f"Ray has {cpus} CPUs on {len(ray.nodes())} nodes.", file=sys.stderr)
        yield
    finally:
        with suppress(subprocess.TimeoutExpired):
            step.communicate(timeout=LEAVE_TIMEOUT_SECONDS)  # srun forwards the EOF to each node.
        step.kill()


@contextmanager
def _create_job_tmpdir() -> Iterator[Path]:
    """Create a TMPDIR for child processes, with a path short enough for Ray's sockets."""
    temp_directory = tempfile.TemporaryDirectory(
        prefix="rls-", dir="/tmp", ignore_cleanup_errors=True
    )
    with temp_directory as directory, set_environment({"TMPDIR": directory}):
        yield Path(directory)


def _run_scontrol_show(*argv: str) -> str:
    return subprocess.check_output(["scontrol", "show", *argv], text=True)


def _find_local_address(node: str) -> str:
    """Return this host's address on the route to `node`. Its hostname may resolve to loopback."""
    [address] = re.findall(r"\bNodeAddr=(\S+)", _run_scontrol_show("node", node))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def main(argv: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if argv[0] == "join":
            run_worker_node(address=argv[1])
        elif argv[0] == "lead":
            run_head_node(argv[1:])
        else:
            return supervise_command(argv)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
