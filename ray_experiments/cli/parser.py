"""Parses the command line, executes its command, and maps errors to exit statuses."""

import argparse
import difflib
import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_experiments.core.registry import REGISTRY
from ray_experiments.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILURE,
    EXIT_SUCCESS,
    InputError,
    StoreError,
)


class CliCommand(NamedTuple):
    """A command of `rlsweep`. Its `module`, in this package, is imported only if it is invoked.

    Attributes:
        add_flags: The name of the function that adds its flags to an ArgumentParser.
        main: The name of the function that executes it, and returns its exit status or None.
    """

    summary: str
    module: str
    add_flags: str = "add_flags"
    main: str = "main"


COMMANDS = {
    "run": CliCommand("Run studies, or what is missing of them", "run"),
    "td": CliCommand("Run a TD study given by flags", "td"),
    "list": CliCommand("List studies, tasks and algorithms, or print a built-in study", "list"),
    "template": CliCommand("Print PPO, DQN or SAC as one PyTorch file to edit", "template"),
    "show": CliCommand(
        "Show progress and best instances", "results", "add_show_flags", "show_results"
    ),
    "status": CliCommand("Show finished, running, pruned and failed runs", "status"),
    "debug": CliCommand("Repeat one run in this process, for a debugger", "debug"),
    "export": CliCommand("Write results as CSV", "export"),
    "watch": CliCommand(
        "Record a policy, or a value function being learned",
        "results",
        "add_watch_flags",
        "watch_run",
    ),
    "plot": CliCommand("Draw figures", "plot"),
    "report": CliCommand(
        "Write a report that opens in any browser", "results", "add_report_flags", "write_report"
    ),
    "publish": CliCommand(
        "Upload to W&B and build a W&B report", "results", "add_publish_flags", "publish_results"
    ),
    "merge": CliCommand(
        "Join results directories", "maintenance", "add_merge_flags", "merge_directories"
    ),
    "clean": CliCommand(
        "List what takes disk space, and delete what you confirm",
        "maintenance",
        "add_clean_flags",
        "clean_directory",
    ),
    "submit": CliCommand(
        "Run studies on a cluster that `ray up` started",
        "remote",
        "add_submit_flags",
        "submit_studies",
    ),
    "cluster": CliCommand("Write a cluster file for `ray up`", "cluster"),
    "slurm": CliCommand(
        "Run studies as a Slurm job", "remote", "add_slurm_flags", "submit_slurm_job"
    ),
}


def list_commands() -> dict[str, CliCommand]:
    """Return `COMMANDS`, with the command of each registered deep-RL algorithm after `td`."""
    deep_rl_commands = {
        registration.command: CliCommand(registration.command_help, "deep_rl")
        for registration in REGISTRY.values()
        if registration.command
    }
    return {name: COMMANDS[name] for name in ("run", "td")} | deep_rl_commands | COMMANDS


def execute_command(argv: Sequence[str]) -> int:
    """Execute the command line `argv`, and return its exit status."""
    try:
        arguments = parse_arguments(argv)
        return int(arguments.main(arguments) or EXIT_SUCCESS)
    except InputError as error:
        print(f"rlsweep: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_SUCCESS
    except (StoreError, OSError) as error:
        print(f"rlsweep: {error}", file=sys.stderr)
        return EXIT_FAILURE


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`. The result also has the command's function as `main`, and `argv` itself."""
    parser = argparse.ArgumentParser(
        prog="rlsweep",
        description="Reinforcement-learning parameter studies on Ray Tune.",
        epilog="Start with: rlsweep run collision",
    )
    version = importlib.metadata.version("rlsweep")
    parser.add_argument("--version", action="version", version=f"rlsweep {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, entry in list_commands().items():
        command = commands.add_parser(name, help=entry.summary, description=entry.summary)
        if argv and argv[0] == name:
            module = importlib.import_module(f"{__package__}.{entry.module}")
            handler = module.DeepRLCommand(name) if entry.module == "deep_rl" else module
            getattr(handler, entry.add_flags)(command)
            command.set_defaults(main=getattr(handler, entry.main), argv=list(argv))
            _reject_unknown_flags(command, argv[1:], getattr(handler, "foreign_flags", {}))
    return parser.parse_args(argv)


def _reject_unknown_flags(
    command: argparse.ArgumentParser, argv: Sequence[str], advice: Mapping[str, str]
) -> None:
    """Reject an unknown flag such as `-na`, which argparse would misread as `-n a`."""
    known_flags = list(command._option_string_actions)  # argparse has no public list of them.
    for token in argv:
        if token == "--":
            return
        flag = token.partition("=")[0]
        if flag in advice and flag not in known_flags:
            raise InputError(f"there is no flag {flag}. {advice[flag]}")
        is_single_dash = re.fullmatch(r"-[A-Za-z][A-Za-z_]+", flag) and flag != "-inf"
        if is_single_dash and flag not in known_flags:
            suggestions = difflib.get_close_matches(flag, known_flags, n=1, cutoff=0.7)
            hint = f"Did you mean {suggestions[0]}?" if suggestions else "--help lists them."
            raise InputError(f"there is no flag {flag}. {hint}")
