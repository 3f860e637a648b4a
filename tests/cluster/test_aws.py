"""cluster.yaml against moto's imitation of AWS, in a namespace with no route out.

The account has a second VPC, which Ray would pick if it were left to choose.
"""

import json
import sys
from pathlib import Path

import pytest
import yaml


@pytest.fixture(scope="module")
def aws(network):
    """What happened to the account, as launch_on_moto.py saw it."""
    pytest.importorskip("moto", reason="needs moto")
    laptop = network.add("laptop")
    laptop.run("rlsweep", "cluster", "init")
    laptop.run(sys.executable, Path(__file__).with_name("launch_on_moto.py"))
    observed = json.loads((laptop.home / "observed.json").read_text())
    return observed | {
        "account": yaml.safe_load((laptop.home / "cluster-account.yaml").read_bytes())
    }


def test_nodes_are_created_tagged_and_terminated(aws):
    head, *workers = aws["running"]
    assert head["InstanceType"] == "m7i.large" and "InstanceLifecycle" not in head
    assert [worker["InstanceLifecycle"] for worker in workers] == ["spot", "spot"]
    for node, node_type in zip(aws["running"], ("head", "worker", "worker"), strict=True):
        tags = {tag["Key"]: tag["Value"] for tag in node["Tags"]}
        assert (tags["ray-cluster-name"], tags["ray-node-type"]) == ("rlsweep", node_type)
    assert all(
        {"Key": "ray-node-status", "Value": "up-to-date"} in worker["Tags"] for worker in workers
    )
    assert aws["states after scaling down"] == ["running", "terminated", "terminated"]
    assert aws["states at the end"] == ["terminated"] * 3


def test_the_head_has_no_cpus_and_workers_start_from_zero(aws):
    head, worker = (aws["config"]["available_node_types"][name] for name in ("head", "worker"))
    assert (head["resources"]["CPU"], worker["resources"]["CPU"]) == (0, 16)
    assert worker["min_workers"] == 0


def test_only_ssh_is_open_and_only_to_the_user(aws):
    [group] = aws["groups"]
    opened = [
        (rule.get("FromPort"), rule.get("ToPort"), addresses["CidrIp"])
        for rule in group["IpPermissions"]
        for addresses in rule["IpRanges"]
    ]
    assert opened == [(22, 22, "203.0.113.7/32")]
    peers = [
        pair["GroupId"] for rule in group["IpPermissions"] for pair in rule["UserIdGroupPairs"]
    ]
    assert peers == [group["GroupId"]]


def test_ray_makes_no_firewall_of_its_own(aws):
    assert sorted(group["GroupName"] for group in aws["all groups"]) == [
        *("default", "default"),  # one for each VPC
        "rlsweep",
    ]
    assert {node["VpcId"] for node in aws["running"]} == {aws["groups"][0]["VpcId"]}


def test_ray_up_before_the_stack_fails_and_leaves_no_firewall(aws):
    assert "launch template" in aws["too early"]["error"].lower()
    assert aws["too early"]["groups"] == ["default"]


def test_the_head_may_do_what_autoscaling_does_and_no_more(aws):
    head, *workers = aws["running"]
    assert head["IamInstanceProfile"]["Arn"].endswith("/rlsweep-head")
    assert not any(worker.get("IamInstanceProfile") for worker in workers)
    assert len(aws["roles"]) == 1  # Ray has not added its own.
    [policy] = aws["account"]["Resources"]["HeadRole"]["Properties"]["Policies"]
    allowed = {
        action
        for statement in policy["PolicyDocument"]["Statement"]
        for action in statement["Action"]
    }
    checked_by_a_launch = {"ssm:GetParameters", "iam:CreateServiceLinkedRole"}
    assert allowed - checked_by_a_launch == set(aws["calls of the head"])
