"""The resources that a session reports, and the requests that it rejects."""

import json
import os
import sys

import pytest
import ray

from ray_experiments import InputError
from ray_experiments.core import host
from ray_experiments.execution.ray import internals
from ray_experiments.execution.ray import session as session_module
from ray_experiments.execution.ray.connection import SessionLost
from ray_experiments.execution.ray.session import RaySession

AUTOSCALER = {
    "head_node_type": "head",
    "max_workers": 3,
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "wide": {"resources": {"CPU": 16}, "max_workers": 2},
        "gpu": {"resources": {"CPU": 4, "GPU": 2}},
        "switched off": {"resources": {"CPU": 96, "GPU": 8}, "max_workers": 0},
    },
}


@pytest.fixture(autouse=True)
def no_autoscaler(monkeypatch, tmp_path):
    monkeypatch.setattr(session_module, "AUTOSCALER_FILE", tmp_path / "cluster.json")


@pytest.fixture
def cluster(monkeypatch):
    """A session on a cluster whose nodes have these resources. None is a node that has died."""

    def create_session(*nodes, limit=None, has_autoscaler=False):
        entries = [{"Alive": node is not None, "Resources": node or {}} for node in nodes]
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "nodes", lambda: entries)
        monkeypatch.setattr(internals, "has_autoscaler", lambda: has_autoscaler)
        return RaySession(limit)

    return create_session


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks are Linux's")
@pytest.mark.parametrize("limit", ["slurm", "affinity", "container", None])
def test_a_share_of_a_large_machine_is_one_cpu(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1 if limit == "affinity" else 128))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1" if limit == "slurm" else "128")
    (tmp_path / "cpu.max").write_text("150000 100000" if limit == "container" else "max 100000")
    monkeypatch.setattr(host, "CONTAINER_QUOTA_FILE", tmp_path / "cpu.max")
    assert RaySession().count_cpus() == (1 if limit else 128)


def test_a_private_session_refuses_before_it_starts(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    session = RaySession()
    assert session.count_max_gpus() == 1
    session.check_resources(1, 0.25)
    with pytest.raises(InputError, match=r"asks for 2 CPUs, but this machine has 1 CPU$"):
        session.check_resources(2)
    with pytest.raises(InputError, match="1 CPU and 2 GPUs, but this machine has 1 CPU and 1 GPU"):
        session.check_resources(1, 2)
    with pytest.raises(InputError, match="asks for 4 CPUs, but --cpus is 3"):
        RaySession(3).check_resources(4)
    assert not ray.is_initialized()


def test_a_run_must_fit_on_one_machine(cluster):
    session = cluster({"CPU": 8.0}, {"CPU": 2.0, "GPU": 1.0}, None)
    assert (session.count_cpus(), session.count_max_cpus(), session.count_max_gpus()) == (10, 10, 1)
    session.check_resources(8)
    session.check_resources(2, 1)
    for request in [(9, 0), (3, 0.5), (1, 2)]:
        with pytest.raises(InputError, match="the cluster's machines each have 2 CPUs"):
            session.check_resources(*request)


def test_machines_that_an_autoscaler_may_start_count(cluster):
    session_module.AUTOSCALER_FILE.write_text(json.dumps(AUTOSCALER))
    session = cluster({"memory": 1e9})
    assert (session.count_cpus(), session.count_max_cpus(), session.count_max_gpus()) == (
        0,
        16 + 16 + 4,
        6,
    )
    assert cluster({"memory": 1e9}, limit=20).count_max_cpus() == 20
    session.check_resources(16)
    session.check_resources(4, 2)
    for request in [(17, 0), (5, 1), (1, 8)]:
        with pytest.raises(InputError):
            session.check_resources(*request)


def test_a_cluster_that_waits_for_workers_of_unknown_size_refuses_nothing(cluster):
    session = cluster({"memory": 1e9})
    session.check_resources(64, 8)
    assert session.count_max_cpus() == 1


def test_a_gpu_run_waits_for_an_autoscaler_whose_node_types_are_unknown(cluster, caplog):
    cluster({"CPU": 2.0}, has_autoscaler=True).check_resources(1, 3)
    assert "No node has 1 CPU and 3 GPUs yet, so runs wait for the autoscaler" in caplog.text


def test_a_cluster_with_no_node_left_is_lost(cluster):
    with pytest.raises(SessionLost):
        cluster(None).check_alive()
