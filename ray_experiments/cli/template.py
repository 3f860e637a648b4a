"""`rlsweep template`: prints a built-in algorithm as one editable PyTorch file."""

from argparse import ArgumentParser, Namespace
from importlib.resources import files

TEMPLATE_NAMES = ("ppo", "dqn", "sac")


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("algorithm", type=str.lower, choices=TEMPLATE_NAMES)
    command.epilog = "For example: rlsweep template dqn > dqn.py"


def main(arguments: Namespace) -> None:
    template = files("ray_experiments.templates") / f"{arguments.algorithm}.py"
    print(template.read_text("utf-8"), end="")
