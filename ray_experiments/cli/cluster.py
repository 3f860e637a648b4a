"""`rlsweep cluster init`: writes a cluster file for `ray up`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ray_experiments.cluster.cluster_files import FILE_NAMES, write_cluster_files
from ray_experiments.errors import EXIT_SUCCESS


def add_flags(command: ArgumentParser) -> None:
    actions = command.add_subparsers(metavar="ACTION", required=True)
    summary = "Write a cluster file, and the versions of the libraries that its nodes install"
    init = actions.add_parser("init", help=summary, description=summary)
    init.add_argument(
        "provider",
        nargs="?",
        choices=list(FILE_NAMES),
        default="aws",
        help="autoscaled spot machines (the default), or your own machines over SSH",
    )
    init.add_argument("--out", metavar="FILE", help="default: cluster.yaml or lab-cluster.yaml")


def main(arguments: Namespace) -> int:
    cluster_file = Path(arguments.out or FILE_NAMES[arguments.provider]).expanduser().absolute()
    for path in write_cluster_files(arguments.provider, cluster_file):
        print(f"Wrote {path}")
    up_command = shlex.join(["ray", "up", "--no-config-cache", str(cluster_file)])
    print(f"Do what the top of {cluster_file.name} says, then: {up_command}")
    return EXIT_SUCCESS
