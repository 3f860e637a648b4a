"""The real `ray up`, `rlsweep submit` and `ray down`, from a laptop to a head and two workers.

The tests are the steps of one cluster's life cycle, in order.
"""

import shutil
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

import ray_experiments

pytestmark = pytest.mark.slow
PROGRAMS = {"sshd": "openssh-server", "ssh": "openssh-client", "rsync": "rsync"}
SUBMIT = ("rlsweep", "submit", "lab-cluster.yaml")
QUIET_FLAGS = ("--no-figures", "--wandb", "off")
SSHD = ["UsePAM=no", "StrictModes=no", "PasswordAuthentication=no", "HostKey=/run/home/host_key"]


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


def start_ssh_server(machine, public_key, site_packages):
    """Start sshd on `machine`, where the setup commands find the pins already installed."""
    (machine.home / ".ssh").mkdir()
    (machine.home / ".ssh/authorized_keys").write_text(public_key)
    variables = machine.environment | {"PATH": "/usr/bin:/bin", "RAY_health_check_period_ms": 1000}
    del variables["PYTHONPATH"]  # rlsweep must come from the laptop.
    variables |= {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": "/run/shared",
        "PIP_CONFIG_FILE": "/dev/null",
    }
    (machine.home / ".bashrc").write_text(
        "".join(f"export {name}={value}\n" for name, value in variables.items())
    )
    machine.run(sys.executable, "-m", "venv", "--without-pip", ".rlsweep/venv")
    venv = machine.home / ".rlsweep/venv"
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(site_packages)
    for name, module in {"pip": "pip", "ray": "ray.scripts.scripts"}.items():
        (venv / "bin" / name).write_text(f'#!/bin/sh\nexec "${{0%/*}}/python" -m {module} "$@"\n')
        (venv / "bin" / name).chmod(0o755)
    # uv does not see libraries that a .pth file adds, so pip checks the requirements in its place.
    (uv := machine.home / ".rlsweep/bin/uv").parent.mkdir()
    uv.write_text(
        "#!/bin/sh\nexec ~/.rlsweep/venv/bin/pip install -r ~/.rlsweep/requirements.txt\n"
    )
    uv.chmod(0o755)
    make_key(machine.home / "host_key")
    machine.run("/usr/sbin/sshd", "-f", "/dev/null", *(f"-o{option}" for option in SSHD))


@pytest.fixture(scope="module")
def lab(network, site_packages, copy_user_files, wait_until):
    laptop, head, *workers = map(network.add, ("laptop", "head", "worker1", "worker2"))
    (laptop.home / ".ssh").mkdir()
    make_key(laptop.home / ".ssh/rlsweep")
    for machine in (head, *workers):
        start_ssh_server(machine, (laptop.home / ".ssh/rlsweep.pub").read_text(), site_packages)
    copy_user_files(laptop.home)

    laptop.run("rlsweep", "cluster", "init", "lab")
    text = (laptop.home / "lab-cluster.yaml").read_text()
    for old, new in {
        "HEAD_ADDRESS": head.address,
        "WORKER_ADDRESS_1": workers[0].address,
        "WORKER_ADDRESS_2": workers[1].address,
        "YOUR_LOGIN": "root",
        # Whatever this machine has, the cluster has three CPUs, and none is on the head.
        "ray start --head": "ray start --head --num-cpus=0",
        "ray start --address": "ray start --num-cpus=$(cat ~/cpus) --address",
    }.items():
        assert old in text
        text = text.replace(old, new)
    (laptop.home / "lab-cluster.yaml").write_text(text)
    for worker, cpus in zip(workers, "12", strict=True):
        (worker.home / "cpus").write_text(cpus)

    assert "Has `ray up" in laptop.run(*SUBMIT, "rule.yaml", status=1)
    laptop.run("ray", "up", "-y", "lab-cluster.yaml")

    def has_all_cpus():
        """For some seconds after a worker has died, Ray's status still counts its CPUs as used."""
        status = laptop.run("ray", "exec", "lab-cluster.yaml", "ray status")
        return "0.0/3.0 CPU" in status and all(
            "raylet" in worker.list_processes() for worker in workers
        )

    wait_until(has_all_cpus)
    machines = {"laptop": laptop, "head": head, "workers": workers}
    return SimpleNamespace(**machines, home=laptop.home, has_all_cpus=has_all_cpus)


def test_a_second_ray_up_leaves_the_cluster_running(lab):
    def list_daemon_pids():
        return lab.head.run("pgrep", "-x", "gcs_server|raylet")

    before = list_daemon_pids()
    lab.laptop.run("ray", "up", "-y", "lab-cluster.yaml")
    assert list_daemon_pids() == before


def test_an_own_rule_adds_to_what_the_laptop_has(lab, tmp_path, assert_same_as_local):
    out = "my 'results' $HOME"
    lab.laptop.run("rlsweep", "run", "rule.yaml", "--out", out, "--set", "runs=1", *QUIET_FLAGS)
    before = {path: path.read_bytes() for path in (lab.home / out).glob("*/*.parquet")}
    shutil.copytree(lab.home / out, tmp_path / "local")

    output = lab.laptop.run(*SUBMIT, "rule.yaml", "--out", out)

    assert "Started job" in output and "Damped" in output
    assert_same_as_local(lab.home / out, lab.home / "rule.yaml", tmp_path / "local")
    assert all(path.read_bytes() == content for path, content in before.items())
    scores = ray_experiments.load(lab.home / out).store.parts.get_score_table().to_pandas()
    assert scores.query("not fresh")["runs"].sum() == 6 * 3  # No run was computed twice.
    assert list((lab.home / out).rglob("*.png"))
    assert not list((lab.head.home / ".rlsweep/transit").iterdir())


def test_a_search_picks_what_it_would_on_the_laptop(lab, assert_same_as_local):
    (lab.home / "search.yaml").write_text(
        "{task: collision, runs: 2, steps: 200, search: {method: optuna, samples: 26},"
        " algorithms: {TD: {alpha: {log_uniform: [0.001, 0.5]}}}}"
    )
    lab.laptop.run(*SUBMIT, "search.yaml", "--out", "search", *QUIET_FLAGS)
    assert_same_as_local(lab.home / "search", lab.home / "search.yaml")


def test_workers_get_the_pip_list(lab, network):
    with zipfile.ZipFile(network.shared / "prize-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("prize.py", "POINTS = 7.0")
        dist_info = "prize-1.0.dist-info"
        wheel.writestr(
            f"{dist_info}/METADATA", "Metadata-Version: 2.1\nName: prize\nVersion: 1.0\n"
        )
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{dist_info}/RECORD", "")
    (lab.home / "prized.py").write_text(
        "import gymnasium, prize\n"
        "def make():\n"
        "    env = gymnasium.make('Pendulum-v1').unwrapped\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda _: prize.POINTS)\n"
        "gymnasium.register('Prized-v0', entry_point=make, max_episode_steps=3)\n"
    )
    (lab.home / "prized.yaml").write_text(
        "{env: 'prized:Prized-v0', pip: [prize==1.0], runs: 1, iterations: 1,"
        " algorithms: {PG: {batch_size: 6}}}"
    )
    installed = "/run/shared/prize-1.0-py3-none-any.whl"  # on the laptop alone
    path = f"{lab.laptop.environment['PYTHONPATH']}:{installed}"
    lab.laptop.run(*SUBMIT, "prized.yaml", "--out", "prized", *QUIET_FLAGS, PYTHONPATH=path)
    assert ray_experiments.load(lab.home / "prized").runs["auc"].tolist() == [21.0]


def test_failed_trials_are_explained(lab, corridor):
    corridor.broken.touch()
    output = lab.laptop.run(*SUBMIT, "corridor.yaml", "--set", "runs=1", *QUIET_FLAGS, status=1)
    assert "the corridor is closed" in output and "The job has failed" in output


def test_own_code_survives_losing_a_worker(
    lab, corridor, wait_until, assert_same_as_local, assert_run_artifacts_exist
):
    corridor.slow.touch()
    submitted = lab.laptop.start(*SUBMIT, "own_code.yaml", "--out", "own")
    stored = ".rlsweep/results/own-code-*/progress/*.npz"
    wait_until(
        lambda: len(list(lab.head.home.glob(stored))) == 2 and len(corridor.read_field("host")) == 3
    )
    # At least one of the function's two runs is on the worker with two CPUs.
    lab.workers[1].kill_processes()
    corridor.slow.unlink()
    lab.laptop.wait_for_exit(submitted)

    assert True in corridor.read_field("resumed")
    assert_same_as_local(lab.home / "own", lab.home / "own_code.yaml")
    assert_run_artifacts_exist(lab.home / "own")
    assert len(list(lab.home.glob("own/wandb/offline-run-*"))) == 3
    wait_until(lab.has_all_cpus)  # The autoscaler starts Ray there again.


def test_a_study_survives_a_disconnection_a_stop_and_a_lost_worker(
    lab, corridor, wait_until, record_progress, assert_same_as_local
):
    laptop, submit = lab.laptop, (*SUBMIT, "corridor.yaml", "--rollout-actors", "3", *QUIET_FLAGS)
    results = lab.home / "results/corridor"
    corridor.slow.touch()

    closed = laptop.start(*submit)
    wait_until(lambda: list(lab.head.home.glob(".rlsweep/results/corridor-*/progress/*.npz")))
    laptop.send_signal(closed, signal.SIGKILL)
    episodes = len(corridor.read_field("host"))
    wait_until(lambda: len(corridor.read_field("host")) > episodes + 5)
    wait_until(lambda: len(set(corridor.read_field("actor"))) >= 3)
    assert set(corridor.read_field("host")) == {"worker1", "worker2"}
    assert all("py_modules" in path for path in corridor.read_field("code"))

    assert "another version" in laptop.run(*submit, "--set", "runs=5", status=2)

    attached = laptop.start(*submit)
    wait_until(lambda: "corridor: " in attached.log.read_text())
    laptop.run("ip", "link", "set", "eth0", "down")
    wait_until(lambda: "Lost the connection" in attached.log.read_text())
    laptop.run("ip", "link", "set", "eth0", "up")
    wait_until(lambda: "corridor: " in attached.log.read_text().rpartition("Lost")[2])
    laptop.send_signal(attached, signal.SIGINT)
    output = laptop.wait_for_exit(attached, status=130)
    assert "Attaching to job" in output and "Started job" not in output
    has_resumed = record_progress(results)

    assert "The job has stopped" in laptop.run(*submit, "--stop")

    corridor.log.unlink()
    resumed = laptop.start(*submit)
    wait_until(lambda: set(corridor.read_field("host")) == {"worker1", "worker2"})
    assert len(ray_experiments.load(results).runs) < 2
    lab.workers[0].power_off()  # Three actors no longer fit, and nothing replaces it.
    corridor.slow.unlink()
    assert "Started job" in laptop.wait_for_exit(resumed)
    assert_same_as_local(results, lab.home / "corridor.yaml")
    assert has_resumed() and not list(results.glob("progress/*.npz"))


def test_ray_down_ends_the_cluster_and_results_stay(lab, wait_until):
    lab.laptop.run(*SUBMIT, "rule.yaml", "--out", "kept", *QUIET_FLAGS)
    lab.laptop.run("ray", "down", "-y", "lab-cluster.yaml")
    wait_until(lambda: "raylet" not in lab.head.list_processes() + lab.workers[1].list_processes())
    assert "Damped" in lab.laptop.run(*SUBMIT, "rule.yaml", "--out", "kept", *QUIET_FLAGS)
