"""The flags that several commands share, and the parsing of their values."""

import argparse
import dataclasses
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ray_experiments.core.masking import mask_text, mask_value
from ray_experiments.errors import InputError
from ray_experiments.execution.options import ENGINES, WANDB_MODES, RunOptions

if TYPE_CHECKING:
    from ray_experiments.core.schema import Parameter


def add_directory_arguments(command: argparse.ArgumentParser, multiple: bool = False) -> None:
    """Add the results directory to read as `directory`, or `multiple` ones as `directories`."""
    if multiple:
        command.add_argument("directories", nargs="+", metavar="DIR", help="of results")
    else:
        command.add_argument("directory", metavar="DIR", help="of results")
    command.add_argument(
        "--all", action="store_true", help="all that is stored, not only the study last run"
    )


def add_where_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="choose instances, as in --where algorithm=GTD --where lmbda=0",
    )


def add_study_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "studies",
        nargs="+",
        metavar="STUDY",
        help="a built-in study, a study file or directory, or a results directory to finish",
    )


def add_study_flags(command: argparse.ArgumentParser, *out_aliases: str) -> None:
    """Add the flags that define a study and its output, and that also apply on a cluster."""
    add = command.add_argument
    add(
        "--out",
        *out_aliases,
        metavar="DIR",
        help="the results directory (default: results/NAME)",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the study: runs=10, alpha=[0.1,0.2], GTD.eta=4 or algorithms=[TD,GTD]",
    )
    add("--budget", type=int, metavar="N", help="search with the compute of N full-length runs")
    add("--features", metavar="PATH", help="TD: an .npy of (states, features[, runs])")
    add("--rollout-actors", type=int, metavar="N", help="PG and PPO: samplers for each trial")
    add("--device", choices=("cpu", "cuda"), help="PPO: cuda trains many runs at once on a GPU")
    add("--instances-per-trial", type=int, metavar="N", help="default: sized by cost")
    add(
        "--engine",
        choices=ENGINES,
        default="auto",
        help="inline runs in this process, where breakpoints work (default: auto)",
    )
    add("--reuse", action="store_true", help="my edits change no result, so keep the stored runs")
    add("--wandb", choices=WANDB_MODES, default="offline", help="default: offline")
    add(
        "--no-figures",
        dest="figures",
        action="store_false",
        help="draw no figures and write no report",
    )


def add_cpus_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--cpus", type=int, metavar="N", help="use at most this many (default: all available)"
    )


def add_run_flags(command: argparse.ArgumentParser, *out_aliases: str) -> None:
    """Add all the flags of a command that runs a study from this machine."""
    add_study_flags(command, *out_aliases)
    add_cpus_flag(command)
    add = command.add_argument
    add("--dry-run", action="store_true", help="say what would run, and what it would cost")
    add("--address", metavar="ADDR", help="join a Ray cluster that is up: auto or HOST:PORT")


def add_parameter_flags(
    command: argparse.ArgumentParser,
    parameters: Mapping[str, Parameter],
    aliases: Mapping[str, Sequence[str]],
) -> None:
    """Add a flag for each parameter, which takes one or more values. A bare boolean is true."""
    group = command.add_argument_group("parameters", "Several values make a grid.")
    for name, parameter in parameters.items():
        help_text = parameter.description.rstrip(".").replace("%", "%%")
        if isinstance(parameter.default, int | float | str):
            help_text += f" (default: {str(parameter.default).lower()})"
        group.add_argument(
            f"--{name}",
            *aliases.get(name, ()),
            nargs="*" if parameter.type is bool else "+",
            action="extend",
            metavar="BOOL" if parameter.type is bool else "X",
            help=help_text,
        )


def get_supplied_values(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the values of those flags in `names` that the user supplied."""
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def get_supplied_axes(arguments: argparse.Namespace, *names: str) -> dict[str, list[Any]]:
    """Return the grid axes that the user supplied through `add_parameter_flags`' flags."""
    return {
        name: values or [True] for name, values in get_supplied_values(arguments, *names).items()
    }


def build_options(arguments: argparse.Namespace) -> RunOptions:
    return RunOptions(
        **get_supplied_values(arguments, *(field.name for field in dataclasses.fields(RunOptions)))
    )


def list_assignments(arguments: argparse.Namespace) -> list[str]:
    """Return each `--set` assignment, and those that flags such as `--features` stand for."""
    if (arguments.rollout_actors or 0) < 0:
        raise InputError(f"--rollout-actors must be at least 0, not {arguments.rollout_actors}")
    assignments = list(arguments.set)
    if arguments.budget is not None:
        assignments.append(f"search.budget={arguments.budget}")
    if arguments.features is not None:
        assignments.append(f"features={json.dumps(arguments.features, ensure_ascii=False)}")
    if arguments.device is not None:
        assignments.append(f"device={arguments.device}")
    return assignments


def format_command_line(arguments: argparse.Namespace) -> str:
    """Return the command line, with credentials masked and absolute paths shortened."""
    return mask_text(shlex.join(["rlsweep", *map(mask_value, arguments.argv)]))


def parse_boolean(text: str) -> bool:
    """Parse the value of a flag that takes true or false."""
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise argparse.ArgumentTypeError(f"should be true or false, not {text!r}")
