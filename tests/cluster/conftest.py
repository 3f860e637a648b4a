"""Machines for the cluster tests: Linux namespaces on a bridge, with no route out.

Each has its own processes, host name, address, /tmp and home directory. Only /run/shared is common.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import ray_experiments

CHECKOUT = Path(__file__).resolve().parents[2]
HOME, SHARED = "/run/home", "/run/shared"
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Many machines share a few cores here, so a slow response does not mean a crash.
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "180",
}
BOOT = """
set -e
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm
mkdir /run/home /run/shared /run/sshd /run/munge
mount --bind "$DISK/home" /run/home; mount --bind "$DISK/../shared" /run/shared
mount --bind "$DISK/../hosts" /etc/hosts; mount --bind "$DISK/../passwd" /etc/passwd
for kept in "$@"; do mkdir -p "$DISK$kept"; mount --bind "$kept" "$DISK$kept"; done
mount --rbind "$DISK/tmp" /tmp
hostname "$NAME"; ip link set lo up; echo up
set +e; while :; do sleep 1000 & wait; done
"""


def skip_unless_available(**programs):
    """Skip without root, or without one of `programs`, which maps to their Debian packages."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("needs root on Linux, to make namespaces")
    programs |= {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
    if missing := {
        package for name, package in programs.items() if not shutil.which(name, path=PATH)
    }:
        pytest.skip(f"needs Debian's {', '.join(sorted(missing))}")
    if subprocess.run(["unshare", "--net", "--mount", "true"], env={"PATH": PATH}).returncode:
        pytest.skip("this machine forbids new namespaces")


class Machine:
    def __init__(self, disk, address):
        self.name, self.address, self.disk, self.home = disk.name, address, disk, disk / "home"
        self.environment = GUARDS | {"PATH": PATH, "HOME": HOME, "LANG": "C.UTF-8"}
        self.environment["PYTHONPATH"] = str(CHECKOUT)  # the code under test, whatever is installed
        # Another BLAS kernel would give other last bits, as another processor does.
        self.environment |= {
            name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")
        }
        self._started = []
        for directory in (self.home, disk / "tmp"):
            directory.mkdir(parents=True)
        (disk / "tmp").chmod(0o1777)
        # Without this file, Ray's dashboard asks the cloud metadata addresses where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        required_paths = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
        hidden = sorted(path for path in required_paths if path.is_relative_to("/tmp"))
        namespace_flags = ["--net", "--pid", "--uts", "--ipc", "--mount-proc", "--kill-child"]
        self._unshare_process = subprocess.Popen(
            ["unshare", *namespace_flags, "bash", "-c", BOOT, "boot", *hidden],
            env={"PATH": PATH, "DISK": disk, "NAME": self.name},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._unshare_process.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._unshare_process.pid).children()[0].pid

    def start(self, *argv, **variables):
        """Start a command in the home directory. Its output goes to the file at `.log`."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--uts", "--ipc", "--mount"]
        log = self.disk / f"command-{len(self._started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*enter, "env", "--default-signal", f"--chdir={HOME}", *map(str, argv)],
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.log = log
        self._started.append(process)
        return process

    def run(self, *argv, status=0, **variables):
        return self.wait_for_exit(self.start(*argv, **variables), status)

    def wait_for_exit(self, process, status=0):
        exit_status, output = process.wait(timeout=900), process.log.read_text()
        assert status in (None, exit_status), f"{shlex.join(process.args[9:])}\n{output[-4000:]}"
        return output

    def send_signal(self, process, number):
        """Send the signal `number` to the command itself, which is nsenter's child."""
        psutil.Process(process.pid).children()[0].send_signal(number)

    def list_processes(self):
        return self.run("ps", "-eww", "-o", "args")

    def kill_processes(self):
        """Kill every process here, except the SSH server and the namespace's own shell."""
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() not in ("sshd", "sleep"):
                    process.kill()

    def power_off(self):
        """Kill the PID namespace's first process, which kills all the others."""
        if self._unshare_process.poll() is None:
            psutil.Process(self.pid).kill()
        for process in (*self._started, self._unshare_process):
            process.wait()
        self._unshare_process.stdout.close()


class Network:
    def __init__(self, directory):
        self.directory, self.shared, self.machines = directory, directory / "shared", []
        self.shared.mkdir()
        (directory / "hosts").write_text("127.0.0.1 localhost\n")
        (directory / "passwd").write_text(
            f"root:x:0:0::{HOME}:/bin/bash\nsshd:x:101:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        self.machines.append(Machine(directory / "switch", None))
        self._run_ip_command(self.machines[0], "link add name bridge0 up type bridge")

    def add(self, name):
        number = len(self.machines)
        machine = Machine(self.directory / name, f"10.77.0.{number}")
        self.machines.append(machine)
        veth_pair = (
            f"name port{number} master bridge0 up type veth peer name eth0 netns {machine.pid}"
        )
        self._run_ip_command(self.machines[0], f"link add {veth_pair}")
        self._run_ip_command(machine, f"address add {machine.address}/24 dev eth0")
        self._run_ip_command(machine, "link set eth0 up")
        with (self.directory / "hosts").open("a") as hosts:
            hosts.write(f"{machine.address} {name}\n")
        assert "default" not in machine.run("ip", "route")
        return machine

    def _run_ip_command(self, machine, argv):
        command = ["nsenter", f"--target={machine.pid}", "--net", "ip", *argv.split()]
        subprocess.run(command, env={"PATH": PATH}, check=True)


@pytest.fixture(scope="module")
def network(request, tmp_path_factory):
    """A test module names the programs that it needs in PROGRAMS."""
    skip_unless_available(ps="procps", **getattr(request.module, "PROGRAMS", {}))
    network = Network(tmp_path_factory.mktemp("network"))
    yield network
    for machine in reversed(network.machines):
        machine.power_off()


@pytest.fixture(scope="session")
def site_packages():
    """The directory of the installed libraries, which the machines cannot download."""
    return str(Path(psutil.__file__).parents[1])


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition, timeout_seconds=420):
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.3)
        return result

    return wait


@pytest.fixture
def assert_same_as_local(stored, tmp_path):
    """Compares a results directory with the study's run in this process, bit for bit."""

    def compare(directory, study, local=None):
        remote = ray_experiments.load(directory)
        local_results = stored(study, local or tmp_path / f"local-{directory.name}")
        assert len(local_results.runs) == len(local_results.planned) * local_results.plan.runs
        for view in (
            lambda results: results.runs,
            lambda results: results.reruns,
            lambda results: results.curves().drop(columns="Time", errors="ignore"),
        ):
            pd.testing.assert_frame_equal(view(remote), view(local_results), check_exact=True)

    return compare


@pytest.fixture(scope="session")
def record_progress():
    """Returns a check that the unfinished runs resumed: a restart would log other times."""

    def record(directory):
        times = {np.load(path)["Time"][0] for path in Path(directory).glob("progress/*.npz")}
        assert times
        return lambda: times <= set(ray_experiments.load(directory).curves()["Time"])

    return record


@pytest.fixture
def assert_run_artifacts_exist():
    """For the results of own/own_code.yaml."""

    def check(directory):
        results = ray_experiments.load(directory)
        for key in results.instances.query("algorithm == 'Walk'").index:
            last = results.curves([key])["return"].iloc[-1]
            assert float((results.files([key], 0) / "model.txt").read_text()) == last
        assert any("walking from step 5" in log.read_text() for log in directory.glob("logs/*.log"))

    return check


@pytest.fixture(scope="session")
def copy_user_files():
    """Copies a user's own rule, environment and studies into a directory."""
    return lambda directory: shutil.copytree(
        Path(__file__).with_name("own"), directory, dirs_exist_ok=True
    )


class Corridor:
    """Reads the log of own/corridor/control.py and own/holding.py, and controls them by files."""

    def __init__(self, shared):
        self.log, self.slow, self.broken = (
            shared / name for name in ("episodes", "slow", "broken")
        )

    def read_field(self, field):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [json.loads(line)[field] for line in lines]


@pytest.fixture
def corridor(network):
    corridor = Corridor(network.shared)
    for path in (corridor.log, corridor.slow, corridor.broken):
        path.unlink(missing_ok=True)
    return corridor
