"""`rlsweep list`: the built-in studies, tasks and algorithms, or one built-in study's file."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from ray_experiments.config.loader import BUILT_IN_STUDIES, parse_yaml_file
from ray_experiments.core.registry import list_families
from ray_experiments.core.schema import find_canonical_name
from ray_experiments.errors import make_unknown_name_error
from ray_experiments.reporting.tables import create_console


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("study", nargs="?", metavar="STUDY", help="print this built-in study")


def main(arguments: Namespace) -> None:
    if arguments.study:
        print(_find_built_in_study(arguments.study).read_text("utf-8"), end="")
        return
    sections: dict[str, list[Sequence[str]]] = {
        "Studies": [
            (name, parse_yaml_file(path)["description"]) for name, path in BUILT_IN_STUDIES.items()
        ]
    }
    for family in list_families():
        for heading, rows in family.build_catalog().items():
            section = sections.setdefault(heading, [])
            section += [row for row in rows if row not in section]
    for heading, rows in sections.items():
        _print_section(heading, rows)


def _find_built_in_study(raw_name: str) -> Path:
    files = {name.replace("-", "_"): path for name, path in BUILT_IN_STUDIES.items()}
    name = find_canonical_name(raw_name.replace("-", "_"), files)
    if name is None:
        raise make_unknown_name_error("built-in study", raw_name, BUILT_IN_STUDIES)
    return files[name]


def _print_section(heading: str, rows: Sequence[Sequence[str]]) -> None:
    table, output = Table(box=None, show_header=False), create_console()
    table.add_column(no_wrap=True)
    for row in rows:
        table.add_row(*row)
    output.print(heading, style="bold")
    output.print(table, "")
