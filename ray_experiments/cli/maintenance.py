"""The commands that reorganize results directories: `merge` and `clean`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.filesize import decimal as format_size

from ray_experiments.analysis.formatting import format_list, pluralize
from ray_experiments.errors import InputError
from ray_experiments.results.cleanup import (
    CATEGORY_DESCRIPTIONS,
    Deletion,
    apply_deletion,
    find_deletions,
)
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.joining import join_directories
from ray_experiments.storage.store import Store


def add_merge_flags(command: ArgumentParser) -> None:
    command.add_argument("directories", nargs="+", metavar="DIR", help="of results; only read")
    command.add_argument(
        "--out", required=True, metavar="DIR", help="a new directory, or a results directory"
    )


def merge_directories(arguments: Namespace) -> None:
    out = Path(arguments.out).expanduser()
    sources = [Path(directory).expanduser() for directory in arguments.directories]
    plan, other_directories = join_directories(sources, out)
    instance_count = sum(len(sweep.list_instances()) for sweep in plan.sweeps)
    print(f"{out} holds the study {plan.name}, of {pluralize(instance_count, 'instance')}.")
    for directory in other_directories:
        print(
            f"The study of {directory} differs from it in more than its grids. Its results are "
            f"there too, and `rlsweep show {out} --all` shows them."
        )
    print(f"`rlsweep report {out}` writes its figures and report.")


def add_clean_flags(command: ArgumentParser) -> None:
    command.add_argument("directory", metavar="DIR", help="of results")
    command.add_argument(
        "--delete",
        nargs="+",
        action="extend",
        choices=CATEGORY_DESCRIPTIONS,
        metavar="CATEGORY",
        help=f"offer only these: {', '.join(CATEGORY_DESCRIPTIONS)}",
    )
    command.add_argument("--yes", action="store_true", help="with --delete: do not ask first")


def clean_directory(arguments: Namespace) -> None:
    """List each category's size, and delete those that the user confirms."""
    if arguments.yes and not arguments.delete:
        raise InputError(f"--yes needs --delete, with any of {', '.join(CATEGORY_DESCRIPTIONS)}")
    store = Store(arguments.directory)
    store.read_plan()  # Locking would create a directory that does not exist.
    with store.hold_lock():
        results = StudyResults(store, store.read_plan())
        deletions = find_deletions(results)
        print(f"{results.plan.name}, in {store.directory}:")
        for category, deletion in deletions.items():
            print(_format_category(category, deletion))
        if not results.is_complete:
            print("The study is incomplete, so the files and checkpoints of its runs are all kept.")
        offered = [
            category
            for category in dict.fromkeys(arguments.delete or deletions)
            if not deletions[category].is_empty
        ]
        if offered and not arguments.yes and not sys.stdin.isatty():
            advice = "there is no terminal to ask on. Confirm with --delete CATEGORY --yes"
            if arguments.delete:
                raise InputError(f"nothing was deleted: {advice}")
            print(f"Nothing was deleted: {advice}.")
            return
        confirmed = [category for category in offered if arguments.yes or _confirm(category)]
        for category in confirmed:
            apply_deletion(store, deletions[category])
        print(f"Deleted {format_list(confirmed)}." if confirmed else "Nothing was deleted.")


def _format_category(category: str, deletion: Deletion) -> str:
    freed_bytes, shared_bytes = deletion.measure_bytes()
    line = f"  {category:13} {format_size(freed_bytes):>10}  {CATEGORY_DESCRIPTIONS[category]}"
    if deletion.algorithms:
        algorithms = format_list(sorted(deletion.algorithms), 6)
        line += f": {pluralize(deletion.run_count, 'complete run')} of {algorithms}"
    if shared_bytes:
        line += f" (and {format_size(shared_bytes)} that other hard links keep)"
    return line


def _confirm(category: str) -> bool:
    sys.stdout.flush()
    print(f"Delete {category}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
