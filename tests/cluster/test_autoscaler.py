"""Ray's real autoscaler, with a provider that starts its nodes on the one machine."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.slow
QUIET_FLAGS = ("--address", "auto", "--no-figures", "--wandb", "off")
FAKE_HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
WATCH = """
import ray, time
ray.init(address="auto", logging_level="ERROR")
while True:
    print("workers:", sum(n["Alive"] and "CPU" in n["Resources"] for n in ray.nodes()), flush=True)
    time.sleep(0.3)
"""


def build_cluster_config():
    """cluster.yaml's policy, with three one-CPU workers that are idle after six seconds."""
    config = yaml.safe_load(Path(__file__).parents[2].joinpath("cluster.yaml").read_bytes())
    head, worker = (config["available_node_types"][name] for name in ("head", "worker"))
    types = {
        "ray.head.default": head | {"node_config": {}, "max_workers": 0},
        "worker": worker | {"node_config": {}, "max_workers": 3, "resources": {"CPU": 1}},
    }
    provider = {
        "type": "external",
        "module": "quota_provider.QuotaProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    }
    config |= {key: [] for key in config if key.endswith("_commands")}
    config |= {key: [] for key in ("initialization_commands", "worker_setup_commands")}
    config |= {"file_mounts": {}, "cluster_synced_files": [], "provider": provider, "auth": {}}
    config |= {"available_node_types": types, "head_node_type": "ray.head.default"}
    return config | {"max_workers": 3, "idle_timeout_minutes": 0.1}


@pytest.fixture(scope="module")
def head(network, copy_user_files):
    head = network.add("head")
    copy_user_files(head.home)
    (head.home / "ray_bootstrap_config.yaml").write_text(json.dumps(build_cluster_config()))
    head.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    head.run("ray", "get-auth-token", "--generate")
    head.run(
        *("ray", "start", "--head", "--num-cpus=0", "--dashboard-host=127.0.0.1"),
        "--autoscaling-config=~/ray_bootstrap_config.yaml",
        PYTHONPATH=f"{head.environment['PYTHONPATH']}:{Path(__file__).parent}",
        RAY_FAKE_CLUSTER="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_enable_autoscaler_v2="1",  # as `ray up` sets it
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD,
    )
    return head


def test_studies_take_workers_from_zero_to_several_and_back(
    head, corridor, wait_until, assert_same_as_local
):
    watcher = head.start(sys.executable, "-c", WATCH)

    def read_worker_counts():
        return [int(count) for count in re.findall(r"workers: (\d+)", watcher.log.read_text())]

    assert wait_until(read_worker_counts)[-1] == 0

    output = head.run(
        "rlsweep", "run", "rule.yaml", "--out", "rule", "--instances-per-trial=1", *QUIET_FLAGS
    )
    assert "no CPUs yet" in output
    assert max(read_worker_counts()) == 3
    wait_until(lambda: read_worker_counts()[-1] == 0)
    assert_same_as_local(head.home / "rule", head.home / "rule.yaml")

    # From no workers again: a trial gets all the actors that the autoscaler can place, and no more.
    output = head.run("rlsweep", "run", "corridor.yaml", "--rollout-actors=5", *QUIET_FLAGS)
    assert "5 rollout actors do not fit on 3 CPUs" in output
    assert len(set(corridor.read_field("node"))) == 3
    wait_until(lambda: read_worker_counts()[-1] == 0)
    assert_same_as_local(head.home / "results/corridor", head.home / "corridor.yaml")


def test_trials_whose_nodes_are_lost_resume_from_the_store(
    head, corridor, wait_until, record_progress, assert_same_as_local
):
    corridor.slow.touch()
    study = head.start(
        "rlsweep", "run", "corridor.yaml", "--rollout-actors=0", "--out=lost", *QUIET_FLAGS
    )
    wait_until(lambda: len(list(head.home.glob("lost/progress/*.npz"))) == 2)
    has_resumed = record_progress(head.home / "lost")
    lost = set(corridor.read_field("node"))
    for pid in head.run("pgrep", "-f", f"raylet .*--node_id=({'|'.join(lost)})").split():
        head.run("kill", "-KILL", pid)
    wait_until(lambda: set(corridor.read_field("node")) - lost)
    corridor.slow.unlink()
    head.wait_for_exit(study)
    assert_same_as_local(head.home / "lost", head.home / "corridor.yaml")
    assert has_resumed()


def test_a_job_that_gets_no_workers_reports_the_cause(head, wait_until, assert_same_as_local):
    """The head's side of `submit`, called as `submit` calls it over SSH."""

    def call_head(function, **arguments):
        module = "ray_experiments.cluster.head"
        return head.start(sys.executable, "-m", module, function, json.dumps(arguments))

    wait_until(lambda: " CPU" not in head.run("ray", "status"))
    (head.home / "over-quota").touch()
    head.run("rlsweep", "slurm", "rule.yaml", "--print", "--out", ".rlsweep/transit/t/rule")
    started = head.wait_for_exit(
        call_head("start_job", fingerprints={"rule": ""}, transit="t", options={})
    )
    job = re.search(r"raysubmit_\w+", started)[0]

    follower = call_head("follow_job", job_id=job, from_start=True)
    wait_until(lambda: "ray down" in follower.log.read_text())
    (head.home / "over-quota").unlink()
    output = head.wait_for_exit(follower)

    assert output.count("Max spot instance count exceeded") == 1 and "Service Quotas" in output
    assert_same_as_local(head.home / ".rlsweep/results/rule", head.home / "rule.yaml")


def start_head_by_hand(network, version, is_autoscaled):
    """Start a head with one CPU and an empty ~/ray_bootstrap_config.yaml. Workers have a GPU."""
    machine = network.add(f"head{len(network.machines)}")
    config = build_cluster_config()
    config["available_node_types"]["worker"]["resources"] = {"CPU": 1, "GPU": 1}
    (machine.home / "nodes.yaml").write_text(json.dumps(config))
    machine.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables = {"RAY_enable_autoscaler_v2": str(version - 1), "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    command = ["ray", "start", "--head", "--num-cpus=1", "--include-dashboard=false"]
    if is_autoscaled:
        command.append("--autoscaling-config=~/nodes.yaml")
        variables |= {
            "PYTHONPATH": f"{machine.environment['PYTHONPATH']}:{Path(__file__).parent}",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD,
        }
        if version == 2:
            variables["RAY_CLOUD_INSTANCE_ID"] = FAKE_HEAD
    machine.run("ray", "get-auth-token", "--generate")
    machine.run(*command, **variables)
    return machine


CHECK_GPU_RUN = """
import logging
from ray_experiments.execution.ray.session import RaySession
logging.basicConfig()
with RaySession(address="auto") as session:
    session.start()
    session.check_resources(cpus=1, gpus=1)
"""


@pytest.mark.parametrize("is_autoscaled", [True, False], ids=["autoscaled", "fixed"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_gpu_run_waits_only_if_an_autoscaler_can_add_a_node(network, version, is_autoscaled):
    machine = start_head_by_hand(network, version, is_autoscaled)
    output = machine.run(sys.executable, "-c", CHECK_GPU_RUN, status=0 if is_autoscaled else 1)
    assert ("runs wait for the autoscaler" in output) == is_autoscaled
    assert ("machines each have 1 CPU and 0 GPUs" in output) != is_autoscaled


def test_a_gpu_run_gets_its_node_from_the_autoscaler(network):
    machine = start_head_by_hand(network, version=2, is_autoscaled=True)
    (machine.home / "agent.py").write_text("def agent(run):\n    return 1.0\n")
    (machine.home / "gpu.yaml").write_text(
        "{functions: {agent: {run: agent.py, resources: {gpus: 1}}}, algorithms: [agent]}"
    )
    assert "runs wait for the autoscaler" in machine.run("rlsweep", "run", "gpu.yaml", *QUIET_FLAGS)
