"""Resolves an entry of `functions`: its parameters, the files that it needs, and their digests."""

import annotationlib
import ast
import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Literal

from ray_experiments import provenance
from ray_experiments.core.resolution import ResolutionRequest
from ray_experiments.core.schema import NoDefault, Parameter, to_json_value
from ray_experiments.core.syntax import parse_source
from ray_experiments.errors import InputError
from ray_experiments.families.user_code import code_files
from ray_experiments.families.user_code.code_files import LaunchSpec, ResolvedCode
from ray_experiments.families.user_code.functions import definitions
from ray_experiments.families.user_code.rungs import has_checkpoint_call
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance import bundle
from ray_experiments.provenance.collecting import FileCollection, iterate_imported_modules, parse
from ray_experiments.provenance.importing import (
    find_root_package,
    get_attribute,
    isolate_imports,
    make_absolute,
    run_file,
    split_reference,
)
from ray_experiments.provenance.objects import find_module_patches
from ray_experiments.provenance.observer import observe_in_place

_CHECKED_TYPES = (bool, int, float, str)


def resolve_function(name: str, raw_value: Any, request: ResolutionRequest) -> ResolvedCode:
    """Read one entry of `functions`.

    `raw_value` is `FILE.py:NAME`, `FILE.py` for the function called `name`, or a function.
    """
    collection = code_files.collect_listed_files(
        request, request.files.get_directory("functions", name)
    )
    if not isinstance(raw_value, str | Path):
        return _resolve_in_memory_function(raw_value, collection)
    written, function_name = split_reference(str(raw_value), name)
    if written.suffix != ".py":
        raise InputError(f"should be FILE.py:NAME, not {str(raw_value)!r}")
    path = make_absolute(request.files.resolve_path(written, "functions", name))
    return _resolve_file_function(path, function_name, collection)


def _resolve_in_memory_function(
    function: Callable[..., Any], collection: FileCollection
) -> ResolvedCode:
    parameters, accepts_any_parameter = read_signature(function)
    collection.add_imports(provenance.compute_fingerprint(function).modules, [collection.directory])
    files = collection.pack()
    patches = find_module_patches(collection.contains_module_file)
    reached = provenance.compute_fingerprint(function, patches)
    modules = {*reached.modules, *code_files.iterate_imported_names(files)}
    pickled_function = provenance.send(function, patches)
    has_checkpoints = has_checkpoint_call([pickled_function, *bundle.read_files(files).values()])
    return ResolvedCode(
        bundle=files,
        directory=collection.directory,
        parts=reached.parts | code_files.compute_file_digests(files),
        notes=LaunchSpec(modules=sorted(modules), has_checkpoints=has_checkpoints),
        parameters=parameters,
        accepts_any_parameter=accepts_any_parameter,
        pickled_function=pickled_function,
        description=_get_summary(function),
    )


def _resolve_file_function(path: Path, name: str, collection: FileCollection) -> ResolvedCode:
    directories = [path.parent, collection.directory]
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with (
            chdir(collection.directory),
            isolate_imports(directories) as imported,
            observe_in_place(collection.directory) as observed,
            redirect_stdout(sys.stderr),
        ):
            module = run_file(path)
            function = get_attribute(module, name, path)
            parameters, accepts_any_parameter = read_signature(function)
            statements = definitions.find_reached_statements(parse(path), name)
            modules = {item for s in statements for item in iterate_imported_modules(s.node)}
            collection.add_imports(modules, directories)
    finally:
        sys.argv = arguments
    for location in sorted(imported):
        collection.add_module(location, directories)
    package = find_root_package(path)
    if package and any(_is_relative_import(node) for node in ast.walk(parse(path))):
        collection.add_module(package, directories)

    file = collection.get_name(path)
    counts_whole = collection.contains_module_file(path)
    collection.add(path)
    if path.parent != collection.directory:
        collection.import_directories.add(collection.get_name(path.parent))
    data = collection.select_data_files(observed) - {path}
    files = collection.pack(file for file in data if file.stat().st_size <= bundle.MAX_BYTES)
    sources = bundle.read_files(files).items()
    other_trees = (parse_source(other, content) for other, content in sources if other != file)
    statements = definitions.find_reached_statements(parse(path), name, filter(None, other_trees))
    texts = definitions.group_statements(statements)
    parts = {f"{part} in {path.name}": compute_digest(text) for part, text in texts.items()}
    parts |= code_files.compute_file_digests(files, excluded=[] if counts_whole else [file])
    parts["the choice of function"] = compute_digest(name)
    modules.update(code_files.iterate_imported_names(files))
    codes = [*map(str.encode, texts.values()), *(code for other, code in sources if other != file)]
    return ResolvedCode(
        bundle=files,
        directory=collection.directory,
        parts=parts,
        notes=LaunchSpec(
            reference=f"{file}:{name}",
            modules=sorted(modules),
            has_checkpoints=has_checkpoint_call(codes),
        ),
        parameters=parameters,
        accepts_any_parameter=accepts_any_parameter,
        description=_get_summary(function),
    )


def _is_relative_import(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.level > 0


def _get_summary(function: Callable[..., Any]) -> str:
    """Return the first line of a function's docstring, to describe it in the report."""
    docstring = inspect.getdoc(function) if inspect.isfunction(function) else None
    return (docstring or "").partition("\n")[0]


def read_signature(function: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """Return the keyword-only arguments as parameters, and whether `**kwargs` takes any others."""
    if not callable(function):
        raise InputError(f"should be a function, not {function!r:.80}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise InputError("should be an ordinary function, not an `async` one")
    # Annotations may name what only a type checker imports.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    name = getattr(function, "__name__", "train")
    arguments = list(signature.parameters.values())
    positional = [item for item in arguments if item.kind <= item.POSITIONAL_OR_KEYWORD]
    if not positional and not any(item.kind is item.VAR_POSITIONAL for item in arguments):
        raise InputError(f"{name} should take the run as its first argument: def {name}(run, ...)")
    for extra in positional[1:]:
        if extra.default is extra.empty:
            raise InputError(
                f"parameters come after a `*`, as in def {name}({positional[0].name}, *, "
                f"{extra.name})"
            )
    parameters = {
        item.name: Parameter(_get_annotation(item, function), _get_default(item))
        for item in arguments
        if item.kind is item.KEYWORD_ONLY
    }
    return parameters, any(item.kind is item.VAR_KEYWORD for item in arguments)


def _get_default(argument: inspect.Parameter) -> Any:
    """Return an argument's default.

    One that no study could write, such as a class, is not passed.
    """
    if argument.default is argument.empty:
        return NoDefault.REQUIRED
    with suppress(InputError):
        plain = to_json_value(argument.default)
        # A NumPy array or an enum would reach the function as something else.
        if _is_built_in(argument.default):
            return plain
    return NoDefault.SUPPLIED


def _is_built_in(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(type(item) is not tuple and _is_built_in(item) for item in value)
    return value is None or type(value) in _CHECKED_TYPES


def _get_annotation(argument: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Return the declared type if values can be checked against it, and otherwise `Any`."""
    annotation = argument.annotation
    if isinstance(annotation, str):  # As under `from __future__ import annotations`.
        with suppress(Exception):
            annotation = eval(annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    if annotation is argument.empty:
        return bool if isinstance(argument.default, bool) else Any
    bare = Parameter(annotation).type
    if bare is int and isinstance(argument.default, float):
        return Any
    return annotation if bare in _CHECKED_TYPES or typing.get_origin(bare) is Literal else Any
