"""Detects edits to the source of the built-in algorithms and environments, as in a clone.

`builtin_manifest.py` holds the digests of the released source. A setting's key covers only the
files that differ from it, so unedited releases share their results. To accept the current source as
released, run `python -m ray_experiments.core.builtin_source`.
"""

import ast
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ray_experiments.core.builtin_manifest import MANIFEST
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.core.setting import Setting, compute_setting_key
from ray_experiments.errors import InputError
from ray_experiments.hashing import compute_digest

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TRACKED_PACKAGES = ("algos", "envs")
DIGEST_LENGTH = 12
SOURCE_EDITS = "source_edits"  # the name of the input that holds the edited files' digests


class FileDigests(NamedTuple):
    """Digests of a file's bytes, and of its code without comments, docstrings and layout."""

    content: str
    code: str


def add_source_edits(setting: Setting) -> Setting:
    """Return `setting` with a new key if its family's source is edited, and otherwise unchanged."""
    edits = get_imported_edits(setting.kind)
    if edits != find_edits(setting.kind):
        raise InputError(
            f"the source of {setting.algorithm} was edited after this process imported it. "
            "Restart Python to run the edited code"
        )
    if not edits:
        return setting
    inputs = setting.inputs | {SOURCE_EDITS: edits}
    changes = {
        "key": compute_setting_key(setting.kind, setting.algorithm, inputs),
        "inputs": inputs,
        "algorithm_inputs": [*setting.algorithm_inputs, SOURCE_EDITS],
        "code": setting.code | edits,
        "code_inputs": [*setting.code_inputs, SOURCE_EDITS],
    }
    return setting.model_copy(update=changes)


def list_mismatched_files(setting: Setting) -> list[str]:
    """Return the built-in files whose imported code differs from that in `setting`'s key."""
    planned, imported = setting.inputs.get(SOURCE_EDITS, {}), get_imported_edits(setting.kind)
    return sorted(path for path in planned | imported if planned.get(path) != imported.get(path))


def find_edits(family_name: str) -> dict[str, str]:
    """Map each file of the family whose code differs from the manifest to that code's digest."""
    if family_name not in REGISTRY:
        return {}
    released = MANIFEST.get(family_name, {})
    return {path: digests.code for path, digests in _scan_imports(family_name, released).items()}


# A process keeps the modules that it has imported, whatever happens to their files afterwards.
get_imported_edits = functools.cache(find_edits)


def _scan_imports(family_name: str, released: dict[str, tuple[str, str]]) -> dict[str, FileDigests]:
    """Digest each file that the family imports, transitively, whose code is not as `released`.

    Only files whose bytes differ are parsed, since the others' imports are all in `released`.
    """
    pending = list(released)
    for module in get_family(family_name).source_modules:
        pending += _locate_module(module)
    visited, edited = set(), {}
    while pending:
        path = pending.pop()
        if path in visited or not (PACKAGE_DIRECTORY / path).is_file():
            continue
        visited.add(path)
        content = (PACKAGE_DIRECTORY / path).read_bytes()
        released_content, released_code = released.get(path, (None, None))
        if compute_digest(content, DIGEST_LENGTH) == released_content:
            continue
        tree = _parse_code(content, path)
        digests = FileDigests(
            compute_digest(content, DIGEST_LENGTH), compute_digest(ast.unparse(tree), DIGEST_LENGTH)
        )
        if digests.code != released_code:
            edited[path] = digests
            pending += _list_imported_files(tree, path)
    return dict(sorted(edited.items()))


def _parse_code(content: bytes, path: str) -> ast.Module:
    """Return the syntax tree of a file, without its docstrings."""
    tree = ast.parse(content, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [
                statement
                for statement in node.body
                if not (
                    isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
                )
            ]
    return tree


def _list_imported_files(tree: ast.Module, path: str) -> Iterator[str]:
    package = ".".join(["ray_experiments", *Path(path).parent.parts])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _locate_module(alias.name)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from _locate_module(f"{module}.{alias.name}")


def _locate_module(name: str) -> list[str]:
    """Return the files that importing the dotted `name` can run, if it is in a tracked package."""
    top_level, *parts = name.split(".")
    if top_level != "ray_experiments" or not parts or parts[0] not in TRACKED_PACKAGES:
        return []
    stems = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return [stem + suffix for stem in stems for suffix in (".py", "/__init__.py")]


def write_manifest() -> None:
    """Record the current source as the released one."""
    lines = [
        '"""Generated by `python -m ray_experiments.core.builtin_source`. Do not edit."""',
        "",
        "MANIFEST: dict[str, dict[str, tuple[str, str]]] = {",
    ]
    for family_name in REGISTRY:
        if files := _scan_imports(family_name, released={}):
            lines.append(f'    "{family_name}": {{')
            for path, digests in files.items():
                lines.append(f'        "{path}": ("{digests.content}", "{digests.code}"),')
            lines.append("    },")
    Path(__file__).with_name("builtin_manifest.py").write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    write_manifest()
