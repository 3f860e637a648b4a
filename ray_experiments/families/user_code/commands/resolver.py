"""Resolves an entry of `commands`: its template, the files that it needs, and their digests."""

import ast
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_experiments.core.axes import Grid
from ray_experiments.core.resolution import ResolutionRequest
from ray_experiments.core.schema import SEED_ADVICE, Parameter
from ray_experiments.errors import InputError
from ray_experiments.families.user_code import code_files
from ray_experiments.families.user_code.code_files import LaunchSpec, ResolvedCode
from ray_experiments.families.user_code.commands import templates
from ray_experiments.families.user_code.config import CommandEntryConfig
from ray_experiments.families.user_code.script_options import WANDB_LOG, ScriptOptions
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance.collecting import FileCollection, parse
from ray_experiments.provenance.importing import make_absolute
from ray_experiments.provenance.inputs import compute_path_state

CODE_SUFFIXES = (".py", ".sh")


def resolve_command(
    name: str, entry: CommandEntryConfig, request: ResolutionRequest
) -> ResolvedCode:
    """Read one entry of `commands`. Its `run` is a template, as text or as a list of words."""
    raw_value, options = entry.run, ScriptOptions.from_own_fields(dict(entry))
    options.check_consistency(entry.score)
    is_list = isinstance(raw_value, list | tuple)
    if not is_list and not isinstance(raw_value, str):
        raise InputError(f"should be a command, such as 'python train.py', not {raw_value!r:.80}")
    words = templates.split_template([str(word) for word in raw_value] if is_list else raw_value)
    collection = code_files.collect_listed_files(
        request, request.files.get_directory("commands", name)
    )
    outside: list[Path] = []
    modules = []

    words[0] = _resolve_program(words[0], collection, outside)
    for index, word in enumerate(words[1:], start=1):
        flag, equals, value = word.partition("=") if "=" in word else ("", "", word)
        if templates.list_fields([word]):
            continue
        if words[index - 1] == "-m":
            modules.append(word.partition(".")[0])
        elif options.log_file and Path(value).full_match(templates.fill_glob(options.log_file)):
            continue  # The script writes it.
        elif _is_own_file(value, collection.directory):
            path = make_absolute(request.files.resolve_path(value, "commands", name))
            _add_file(path, collection)
            words[index] = flag + equals + collection.get_name(path)
        elif index == 1 and word.endswith(CODE_SUFFIXES):
            raise InputError(f"{collection.directory / word}: no such file")
    collection.add_imports(modules, [collection.directory])

    files = collection.pack(outside={str(path): compute_path_state(str(path)) for path in outside})
    parts = {"the command": compute_digest(json.dumps(words))}
    if option_values := options.model_dump(exclude_defaults=True):
        if options.step is False:  # The steps then count the score's values.
            option_values["score"] = entry.score
        parts["the command's options"] = compute_digest(json.dumps(option_values))
    modules += code_files.iterate_imported_names(files)
    return ResolvedCode(
        bundle=files,
        directory=collection.directory,
        parts=parts | code_files.compute_file_digests(files),
        notes=LaunchSpec(words=words, script_options=options, modules=sorted(set(modules))),
        parameters={item: Parameter() for item in templates.list_placeholder_parameters(words)},
        accepts_any_parameter=True,
    )


def check_study(launch: LaunchSpec, study: Mapping[str, Any], runs: int) -> None:
    """Refuse a template that does not fit the study's keys, which `study` holds by field name."""
    used, options = templates.list_fields(launch.words or []), launch.script_options
    for name in templates.list_fields([options.log_file or ""]):
        if name not in used:
            raise InputError(f"`log` has {{{name}}}, but the command does not")
    if runs > 1 and "seed" not in used and not options.seed_parameter:
        raise InputError(
            "the command has no {seed}, so its runs would be one run repeated. "
            "Pass it to the script, as in `--seed {seed}`, or set `seed_parameter`"
        )
    for name in used:
        is_study_key = name in ("env", "total_steps") or name.startswith("env_kwargs.")
        if is_study_key and name not in study:
            raise InputError(f"the command has {{{name}}}, but the study gives no {name}")
    for name in study:
        if name.startswith("env_kwargs.") and name not in used and "env_kwargs" not in used:
            raise InputError(
                f"{name} reaches the script nowhere. Put {{{name}}} in the command, "
                "or {env_kwargs} for all of them as JSON"
            )


def check_grid(launch: LaunchSpec, grid: Grid) -> None:
    """Refuse a parameter that would not reach the script."""
    words, options = launch.words or [], launch.script_options
    if options.seed_parameter in grid:
        raise InputError(f"{options.seed_parameter} is the `seed_parameter`. {SEED_ADVICE}")
    names = [*grid, *filter(None, [options.seed_parameter])]
    omitted = templates.list_omitted_parameters(words, names)
    sets_seed = re.search(r"(^| )-*seed[= ]\{seed[:}]", " ".join(words))
    if "seed" in grid and (sets_seed or "seed" in omitted):
        raise InputError(f"the parameter seed conflicts with {{seed}}. {SEED_ADVICE}")
    uses_wandb = options.log == WANDB_LOG or (options.capture_wandb and "wandb" in launch.modules)
    if omitted and not uses_wandb:
        raise InputError(templates.describe_omitted_parameter(omitted[0]))


def _resolve_program(word: str, collection: FileCollection, outside: list[Path]) -> str:
    """Return the first word as workers will run it.

    A program of the user's own is added to the files.
    """
    if templates.list_fields([word]) or word in templates.PYTHON_NAMES:
        return word
    if "/" not in word:
        if shutil.which(word) is None:
            advice = f". Write `python {word}`" if word.endswith(".py") else ""
            raise InputError(f"there is no program called {word!r}{advice}")
        return word
    written = Path(word).expanduser()
    path = make_absolute(collection.directory / written)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # An interpreter, or a program of a virtual environment, works only where it is installed.
    if path.name.startswith("python") or (path.parent.parent / "pyvenv.cfg").exists():
        return str(path)
    if written.is_absolute() and path.suffix not in CODE_SUFFIXES:
        outside.append(path)
        return str(path)
    _add_file(path, collection)
    return f"./{collection.get_name(path)}"


def _is_own_file(word: str, directory: Path) -> bool:
    """Return whether a word of a command names a file of the user's, which workers need a copy of.

    Code counts wherever it is. Any other file counts if it is named by a relative path.
    """
    path = Path(os.path.expanduser(word))  # noqa: PTH111 - Path's raises for a word like `~x`
    if path.is_absolute() and path.suffix not in CODE_SUFFIXES:
        return False
    return os.path.isfile(directory / path)  # noqa: PTH113 - Path's raises for a very long word


def _add_file(path: Path, collection: FileCollection) -> None:
    collection.add(path)
    if path.suffix == ".py":
        directories = [path.parent, collection.directory]
        collection.add_module(path, [*directories, *_find_search_path_additions(path, directories)])


def _find_search_path_additions(script: Path, bases: list[Path]) -> list[Path]:
    """Return the directories that a script names in statements such as `sys.path.append("..")`."""
    value = []
    for call in ast.walk(parse(script)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).startswith("sys.path."):
            constants = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
            names = [name for name in constants if isinstance(name, str)]
            value += [make_absolute(base.joinpath(*names)) for base in bases]
            if "__file__" in ast.unparse(call):
                value.append(script.parent.parent.joinpath(*names))
    return [make_absolute(directory) for directory in value if directory.is_dir()]
