"""Writes a function from a script or notebook as a file, with which a colleague can run the study.

The file holds the function and the definitions and values that it reaches, and no more of the
script. It is never run here: it only goes into the report.
"""

import __future__

import ast
import inspect
import json
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from ray_experiments.core.masking import mask_entry
from ray_experiments.core.packing import StudyFiles
from ray_experiments.errors import InputError
from ray_experiments.provenance.collecting import FileCollection, iterate_imported_modules
from ray_experiments.provenance.fingerprints import iterate_global_names
from ray_experiments.provenance.importing import make_absolute


class _NotExportable(Exception):
    """Something that the function reaches cannot be written as source, or must not be shared."""


def export_entry(entry: Any, files: StudyFiles) -> Any:
    """Return an entry of `functions`, with its function replaced by FILE.py:NAME if that can be
    done.
    """
    if isinstance(entry, Mapping):
        return {**entry, "run": export_entry(entry["run"], files)}
    if not inspect.isfunction(entry):
        return entry
    try:
        source = _build_source_file(entry)
        modules = FileCollection(files.directory)
        modules.add_imports(iterate_imported_modules(ast.parse(source)), [modules.directory])
    except _NotExportable, InputError:
        return entry
    name = f"shared_{entry.__name__}.py"
    if files.offered.get(name, source) != source:  # Another function has the same name.
        return entry
    files.offer_file(name, source)
    roots = [
        make_absolute(modules.directory / directory)
        for directory in (".", *modules.import_directories)
    ]
    for path in modules.files.values():  # In the colleague's directory, all lie beside the study.
        inside = [path.relative_to(root) for root in roots if path.is_relative_to(root)]
        files.offer_file(min(inside, key=lambda item: len(item.parts)).as_posix(), path)
    return f"{name}:{entry.__name__}"


def _build_source_file(function: Any) -> bytes:
    namespace = inspect.unwrap(function).__globals__
    statements: list[str] = []
    _add_definition(function.__name__, function, namespace, statements, seen={function.__name__})
    imports = [item for item in statements if item.startswith(("import ", "from "))]
    if namespace.get("annotations") is __future__.annotations:
        imports.insert(0, "from __future__ import annotations")
    blocks = ["\n".join(imports), *(item for item in statements if item not in imports)]
    return ("\n\n\n".join(filter(None, blocks)) + "\n").encode()


def _add_definition(
    name: str, value: Any, namespace: dict[str, Any], statements: list[str], seen: set[str]
) -> None:
    """Add a function's or class's source to `statements`, after all the globals that it uses."""
    has_closure = getattr(inspect.unwrap(value), "__closure__", None) is not None
    if value.__name__ != name or not name.isidentifier() or has_closure:
        raise _NotExportable
    try:
        source = textwrap.dedent(inspect.getsource(value)).rstrip()
        code = compile(source, "<shared>", "exec", dont_inherit=True)
    except OSError, TypeError, SyntaxError:
        raise _NotExportable from None
    for used in sorted(set(iterate_global_names(code)) & namespace.keys()):
        if used in seen or used.startswith("__"):
            continue
        seen.add(used)
        inner = namespace[used]
        is_definition = inspect.isfunction(inner) or inspect.isclass(inner)
        if is_definition and inner.__module__ == namespace["__name__"]:
            _add_definition(used, inner, namespace, statements, seen)
        else:
            statements.append(_build_binding(used, inner))
    statements.append(source)


def _build_binding(name: str, value: Any) -> str:
    """Return the statement that gives a global its present value."""
    if inspect.ismodule(value):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    module, own_name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if module != "__main__" and getattr(sys.modules.get(module), own_name, ...) is value:
        statement = f"from {module} import {own_name}"
        return statement if own_name == name else f"{statement} as {name}"
    try:
        literal = ast.literal_eval(repr(value))
        # Masking turns tuples into lists, so both sides are compared as JSON.
        is_private = json.dumps(mask_entry(name, value)) != json.dumps(value)
    except ValueError, TypeError, SyntaxError:
        raise _NotExportable from None
    if type(literal) is not type(value) or is_private:
        raise _NotExportable
    return f"{name} = {value!r}"
