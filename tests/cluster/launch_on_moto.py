"""Runs a cluster's life cycle with Ray's AWS provider, and records moto's state."""

import json
import socket
from pathlib import Path
from unittest import mock

import boto3
import moto
import yaml
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.sdk import bootstrap_config


def launch_nodes(provider, config, node_type, count):
    tags = {"ray-node-type": node_type, "ray-user-node-type": node_type}
    for _ in range(count):  # Asked for up to N nodes, moto gives one.
        provider.create_node(config["available_node_types"][node_type]["node_config"], tags, 1)
    return provider.non_terminated_nodes(tags)


def add_second_vpc(ec2):
    """Its public subnet is in a later zone than any of the default VPC's, so Ray prefers it."""
    last = max(ec2.describe_subnets()["Subnets"], key=lambda subnet: subnet["AvailabilityZone"])
    ec2.delete_subnet(SubnetId=last["SubnetId"])
    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(
        VpcId=vpc, CidrBlock="10.9.0.0/24", AvailabilityZone=last["AvailabilityZone"]
    )["Subnet"]["SubnetId"]
    ec2.modify_subnet_attribute(SubnetId=subnet, MapPublicIpOnLaunch={"Value": True})


def bootstrap_without_stack(config, ec2):
    """Return the error of `ray up` on an unprepared account, and the security groups it leaves."""
    error = None
    try:
        bootstrap_config(config, no_config_cache=True)
    except (ClientError, AssertionError) as raised:
        error = str(raised)
    groups = ec2.describe_security_groups()["SecurityGroups"]
    return {"error": error, "groups": sorted({group["GroupName"] for group in groups})}


def run_life_cycle():
    config = yaml.safe_load(Path("cluster.yaml").read_text())
    aws = boto3.Session(region_name=config["provider"]["region"])
    ec2 = aws.client("ec2")
    add_second_vpc(ec2)
    too_early = bootstrap_without_stack(config, ec2)
    aws.client("cloudformation").create_stack(
        StackName="rlsweep",
        TemplateBody=Path("cluster-account.yaml").read_text(),
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": "203.0.113.7/32"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )

    def list_nodes():
        return [
            node
            for reservation in ec2.describe_instances()["Reservations"]
            for node in reservation["Instances"]
        ]

    def list_states():
        return [node["State"]["Name"] for node in list_nodes()]

    config = bootstrap_config(config, no_config_cache=True)  # which validates it
    laptop = AWSNodeProvider(config["provider"], config["cluster_name"])
    [head_node] = launch_nodes(laptop, config, "head", 1)

    real = BaseClient._make_api_call
    spy = mock.patch.object(BaseClient, "_make_api_call", autospec=True, side_effect=real)
    with spy as scaling_up:
        head = AWSNodeProvider(config["provider"], config["cluster_name"])
        workers = launch_nodes(head, config, "worker", 2)
        for worker in workers:
            head.set_node_tags(worker, {"ray-node-status": "up-to-date"})
            head.internal_ip(worker)
    observed = {"config": config, "running": list_nodes(), "too early": too_early}
    with spy as scaling_down:
        head.terminate_nodes(workers)
    calls = [call.args for call in scaling_up.call_args_list + scaling_down.call_args_list]
    observed["calls of the head"] = [
        f"{client.meta.service_model.service_name}:{operation}" for client, operation, _ in calls
    ]
    observed["states after scaling down"] = list_states()
    laptop.terminate_nodes([head_node])
    observed["states at the end"] = list_states()

    groups = list(
        {group["GroupId"] for node in observed["running"] for group in node["SecurityGroups"]}
    )
    observed["groups"] = ec2.describe_security_groups(GroupIds=groups)["SecurityGroups"]
    observed["all groups"] = ec2.describe_security_groups()["SecurityGroups"]
    return observed | {"roles": aws.client("iam").list_roles()["Roles"]}


if __name__ == "__main__":
    assert socket.gethostname() == "laptop", "test_aws.py runs this, on a machine with no route out"
    with moto.mock_aws():
        Path("observed.json").write_text(json.dumps(run_life_cycle(), default=str))
