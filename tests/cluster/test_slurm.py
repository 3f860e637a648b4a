"""Jobs on a real Slurm, whose two nodes share only one directory."""

import re
import secrets
from types import SimpleNamespace

import pytest

import ray_experiments

pytestmark = pytest.mark.slow
PROGRAMS = {"slurmctld": "slurm-wlm", "slurmd": "slurm-wlm", "munged": "munge"}
JOB = ("--cpus", "1", "--account", "rl lab", "--partition", "work")
QUIET_FLAGS = ("--no-figures", "--wandb", "off")
CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/tmp
SlurmdSpoolDir=/tmp/spool
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
MailProg=/bin/true
MpiDefault=none
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=2 RealMemory=8000
PartitionName=work Nodes=ALL
"""


@pytest.fixture(scope="module")
def site(network, copy_user_files, wait_until):
    login, *nodes = machines = list(map(network.add, ("login", "node1", "node2")))
    copy_user_files(network.shared)
    (network.shared / "slurm.conf").write_text(CONFIG)
    (network.shared / "munge.key").write_bytes(secrets.token_bytes(128))
    for machine in machines:
        machine.environment["SLURM_CONF"] = "/run/shared/slurm.conf"
        files = ["--key-file=/run/shared/munge.key", "--log-file=/tmp/munge.log"]
        machine.run("munged", "--force", *files, "--seed-file=/tmp/munge.seed")
        machine.run("slurmctld" if machine is login else "slurmd")
    wait_until(lambda: login.run("sinfo", "-ho", "%D %t", status=None).strip() == "2 idle")

    def submit(study, out, *options, **variables):
        study, out = (f"/run/shared/{name}" for name in (study, out))
        output = login.run("rlsweep", "slurm", study, "--out", out, *JOB, *options, **variables)
        return re.search(r"Submitted job (\d+)", output)[1]

    def wait_for_final_state(job):
        wait_until(lambda: job not in login.run("squeue", "-ho", "%i").split())
        return re.search(r"JobState=(\w+)", login.run("scontrol", "show", "job", job))[1]

    return SimpleNamespace(
        login=login, nodes=nodes, submit=submit, wait_for_final_state=wait_for_final_state
    )


def test_a_cancelled_study_resumes(
    site, network, corridor, wait_until, record_progress, assert_same_as_local
):
    out = network.shared / 'it\'s 100%j "#1" $HOME'
    corridor.slow.touch()
    job = site.submit("corridor.yaml", out.name, "--time", "20", "--mem", "2G", *QUIET_FLAGS)
    requested = site.login.run("squeue", "-ho", "%a|%P|%D|%C|%m|%l", "-j", job)
    assert requested.strip() == "rl lab|work|1|1|2G|20:00"
    wait_until(lambda: list(out.glob("progress/*.npz")))
    site.login.run("scancel", job)
    assert site.wait_for_final_state(job) == "CANCELLED"
    assert (out / f"slurm-{job}.log").exists()
    assert not list(network.directory.glob("node*/tmp/rls*"))
    assert len(ray_experiments.load(out).runs) < 2

    corridor.slow.unlink()
    has_resumed = record_progress(out)
    assert (
        site.wait_for_final_state(site.submit("corridor.yaml", out.name, *QUIET_FLAGS))
        == "COMPLETED"
    )
    assert_same_as_local(out, network.shared / "corridor.yaml")
    assert has_resumed()


def test_two_nodes_hit_the_time_limit_and_resume_beside_another_cluster(
    site, network, corridor, wait_until, assert_same_as_local
):
    # Somebody else's Ray has all the usual ports, on both nodes.
    first, second = site.nodes
    other_cluster_token = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    start = ("ray", "start", "--num-cpus=0")
    head = ("--head", f"--node-ip-address={first.address}", "--include-dashboard=false")
    first.run(*start, *head, **other_cluster_token)
    second.run(*start, f"--address={first.address}:6379", **other_cluster_token)

    def list_daemon_pids():
        return [node.run("pgrep", "-f", "[r]ay/core/src").split() for node in site.nodes]

    before, out = list_daemon_pids(), network.shared / "spanning"
    corridor.slow.touch()
    job = site.submit("corridor.yaml", out.name, "--nodes", "2", *QUIET_FLAGS)
    wait_until(lambda: list(out.glob("progress/*.npz")))
    assert set(corridor.read_field("host")) == {"node1", "node2"}

    processes = first.list_processes() + second.list_processes()
    assert processes.count("dashboard/dashboard.py") == 1  # Theirs. It is what queries metadata.
    [address] = set(re.findall(r"--gcs-address=(\S+)", processes)) - {f"{first.address}:6379"}
    rejection = second.run(
        "ray", "health-check", f"--address={address}", status=1, **other_cluster_token
    )
    assert "Authentication" in rejection

    site.login.run("scontrol", "update", f"job={job}", "TimeLimit=1")
    assert site.wait_for_final_state(job) in ("FAILED", "TIMEOUT")
    assert "ExitCode=130:0" in site.login.run("scontrol", "show", "job", job)

    corridor.slow.unlink()
    job = site.submit("corridor.yaml", out.name, "--nodes", "2", *QUIET_FLAGS)
    assert site.wait_for_final_state(job) == "COMPLETED"
    assert "Ray has 2 CPUs on 2 nodes" in (out / f"slurm-{job}.log").read_text()
    assert_same_as_local(out, network.shared / "corridor.yaml")
    assert list_daemon_pids() == before
    assert not list(network.directory.glob("node*/tmp/rls*"))


def test_a_second_job_for_a_wider_study_waits_for_the_first(
    site, network, corridor, wait_until, stored, tmp_path
):
    out = network.shared / "twice"
    corridor.slow.touch()
    first = site.submit("corridor.yaml", out.name, "--set", "runs=1", *QUIET_FLAGS)
    wait_until(lambda: corridor.read_field("host"))
    second = site.submit("corridor.yaml", out.name, *QUIET_FLAGS)
    wait_until(lambda: "Dependency" in site.login.run("squeue", "-ho", "%r", "-j", second))
    corridor.slow.unlink()
    assert [site.wait_for_final_state(first), site.wait_for_final_state(second)] == [
        "COMPLETED"
    ] * 2
    assert ray_experiments.load(out).runs.equals(stored(network.shared / "corridor.yaml").runs)


def test_own_code_resumes_in_a_job_submitted_from_inside_another(
    site, network, corridor, wait_until, assert_same_as_local, assert_run_artifacts_exist
):
    outer_job = {"SLURM_MEM_PER_NODE": "500", "SLURM_CPU_BIND": "quiet,mask_cpu:0xF00000"}
    options = ("--nodes", "2", "--cpus", "2", "--sbatch", "mem-per-cpu=1G")
    out = network.shared / "own"
    corridor.slow.touch()
    job = site.submit("own_code.yaml", out.name, *options, **outer_job)
    wait_until(
        lambda: len(list(out.glob("progress/*.npz"))) == 2 and len(corridor.read_field("host")) == 3
    )
    site.login.run("scancel", job)
    assert site.wait_for_final_state(job) == "CANCELLED"
    assert not any("script.py" in node.list_processes() for node in site.nodes)

    corridor.slow.unlink()
    assert (
        site.wait_for_final_state(site.submit("own_code.yaml", out.name, *options, **outer_job))
        == "COMPLETED"
    )
    assert corridor.read_field("resumed").count(True) == 2
    assert_same_as_local(out, network.shared / "own_code.yaml")
    assert_run_artifacts_exist(out)
    assert (out / "report.html").exists() and len(list(out.glob("wandb/offline-run-*"))) == 3


def test_an_sbatch_error_is_reported(site):
    argv = ("rlsweep", "slurm", "/run/shared/rule.yaml", "--partition", "nowhere")
    assert "invalid partition" in site.login.run(*argv, status=2).lower()


def test_the_first_node_finishes_a_failed_nodes_work(
    site, network, corridor, wait_until, assert_same_as_local
):
    out = network.shared / "node-failure"
    corridor.slow.touch()
    job = site.submit("corridor.yaml", out.name, "--nodes", "2", *QUIET_FLAGS)
    wait_until(lambda: set(corridor.read_field("host")) == {"node1", "node2"})
    site.nodes[1].power_off()
    site.login.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=off")
    corridor.slow.unlink()
    assert site.wait_for_final_state(job) == "COMPLETED"
    assert_same_as_local(out, network.shared / "corridor.yaml")
