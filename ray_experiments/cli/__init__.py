"""The `rlsweep` command line. `parser.COMMANDS` lists its commands."""

import sys
from typing import NoReturn

from ray_experiments.core import interrupts


def main() -> NoReturn:
    """Install the signal handlers before importing anything else, and run the command."""
    interrupts.run_command(_set_up_and_execute)


def _set_up_and_execute() -> int:
    import gc
    import logging

    # A large study keeps millions of small objects, which the collector would scan repeatedly.
    gc.set_threshold(100_000)
    # Tables hold signs such as α and ±, which another encoding may lack.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    logger = logging.getLogger("ray_experiments")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # With a read-only home directory, Matplotlib warns of its temporary cache on every run.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from ray_experiments.cli.parser import execute_command

    return execute_command(sys.argv[1:])
