"""The packing policy: which of the user's files a report may carry.

A file is packed if the study lists it, or if it is source code that is inside the study's
directory and not hidden. A file that contains a credential is never packed.
"""

import ast
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any

from ray_experiments.core.masking import (
    MIN_CREDENTIAL_LENGTH,
    find_credentials,
    is_secret,
    is_secret_argument,
)
from ray_experiments.core.syntax import parse_source

# The study keys that name data files. Such a file counts as listed.
DATA_KEYS = ("features", "trajectories", "task")
DATA_SUFFIXES = (".npy", ".npz")
SOURCE_SUFFIXES = frozenset({
    ".py", ".pyi", ".pyx", ".pxd", ".sh", ".bash", ".zsh", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp",
    ".go", ".java", ".jl", ".js", ".lua", ".m", ".pl", ".r", ".rb", ".rs", ".ts",
})  # fmt: skip

# A variable, a placeholder, a call, a subscript or a file's name, which only refers to a secret.
_REFERENCE = re.compile(
    r"[$<%{*~].*|\w+:[$<%{].*|[\w.]+[(\[].*|.*\.(?:json|txt|ya?ml|toml|pem|env)"
)
_LOOKUP_FUNCTIONS = ("get", "getenv", "putenv", "setdefault", "add_header")


class Exclusion(StrEnum):
    """Why a file is not packed. The values are stored in study.json."""

    OUTSIDE = "outside"
    HIDDEN = "hidden"
    NOT_SOURCE = "not_source"
    CREDENTIAL = "credential"


def find_exclusion(
    name: str, content: bytes, listed_names: Collection[str], is_outside: bool = False
) -> Exclusion | None:
    """Return why a file must not be packed, or None if it may be.

    Args:
        name: Its normalised path, relative to the study's directory.
        content: Its content.
        listed_names: The files and directories that the study lists, in the same form as `name`.
        is_outside: True for a file outside the study's directory whose `name` does not show that.
    """
    # A listed directory covers its files, but not the hidden ones.
    paths = [path for root in listed_names if (path := get_path_below(name, root)) is not None]
    if all(map(_is_hidden, paths)):
        if _is_hidden(PurePosixPath(name)):
            return Exclusion.HIDDEN
        if is_outside or name.startswith(("../", "/")):
            return Exclusion.OUTSIDE
        has_source_suffix = PurePosixPath(name).suffix.lower() in SOURCE_SUFFIXES
        if not has_source_suffix and not content.startswith(b"#!"):
            return Exclusion.NOT_SOURCE
    return Exclusion.CREDENTIAL if _contains_credential(name, content) else None


def get_path_below(name: str, root: str) -> PurePosixPath | None:
    """Return `name` relative to `root`, or None if it is neither `root` nor inside it."""
    path = PurePosixPath(name)
    if not path.is_relative_to(root) or ".." in path.relative_to(root).parts:
        return None
    return path.relative_to(root)


def iter_listed_names(study: Mapping[str, Any]) -> Iterator[str]:
    """Yield the files and directories that a study's shared copy lists."""
    for key in ("files", *DATA_KEYS):
        for name in _iter_strings(study.get(key)):
            if key == "files" or name.lower().endswith(DATA_SUFFIXES):
                yield posixpath.normpath(name.replace("\\", "/"))


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)


def _is_hidden(path: PurePosixPath) -> bool:
    return any(part.startswith(".") and part != ".." for part in path.parts)


def _contains_credential(name: str, content: bytes) -> bool:
    if b"\0" in content:  # a binary file
        return False
    text = content.decode(errors="replace")
    tree = parse_source(name, content)
    if tree is None:
        return any(_is_literal(text[start:end]) for start, end in find_credentials(text))

    # In Python, `token=token` is no credential, so only literals and comments are searched.
    strings = [string for node in ast.walk(tree) for string in _get_strings(node)]
    for string in [*strings, *re.findall(r"#.*", text)]:
        for start, end in find_credentials(string):
            is_prose = re.search(r":\s+$", string[max(0, start - 9) : start]) and re.fullmatch(
                r"[A-Za-z][a-z]*[.;]?", string[start:end]
            )
            if _is_literal(string[start:end]) and not is_prose:
                return True
    return any(_is_literal(value) for node in ast.walk(tree) for value in _iter_secrets(node))


def _is_literal(value: str) -> bool:
    """Whether `value` can be a credential itself, as opposed to a reference to one."""
    value = re.sub(r"(?i)^(?:basic|bearer|token) ", "", value.strip("\"'"))
    return len(value) >= MIN_CREDENTIAL_LENGTH and not _REFERENCE.fullmatch(value)


def _iter_secrets(node: ast.AST) -> Iterator[str]:
    """Yield the string literals that `node` binds to a credential's name."""
    for name, expression in _iter_bindings(node):
        for value in _get_strings(expression):
            # `GOAL_KEY = "desired_goal"` is a dictionary's key, not an environment variable.
            is_identifier = re.fullmatch(r"[a-z_/]+", value) is not None
            if is_secret(name.lower() if is_identifier else name, value):
                yield value
    if isinstance(node, ast.List | ast.Tuple):
        for previous, item in itertools.pairwise(node.elts):
            label = _get_name(previous) if isinstance(previous, ast.Constant) else ""
            for value in _get_strings(item):
                if is_secret_argument(label, value) and not is_secret(value.partition("-")[0]):
                    yield value


def _iter_bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Yield each name that `node` gives a value, with the value's expression."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield _get_name(target), value
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    yield from zip(map(_get_name, target.elts), value.elts, strict=False)
        case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target, value):
            yield _get_name(target), value
        case ast.Dict(keys, values):
            yield from zip(map(_get_name, keys), values, strict=True)
        case ast.arguments():
            names = [argument.arg for argument in (*node.posonlyargs, *node.args)]
            yield from zip(reversed(names), reversed(node.defaults), strict=False)
            names = [argument.arg for argument in node.kwonlyargs]
            yield from zip(names, node.kw_defaults, strict=True)
        case ast.Call(function, arguments, keywords):
            function_name = _get_name(function)
            subject = _get_name(arguments[0]) if arguments else ""
            for keyword in keywords:
                if function_name == "login" and keyword.arg == "key":
                    yield "api_key", keyword.value
                yield subject if keyword.arg == "default" else keyword.arg or "", keyword.value
            if function_name in _LOOKUP_FUNCTIONS and len(arguments) == 2:
                yield subject, arguments[1]


def _get_name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""


def _get_strings(node: ast.AST | None) -> list[str]:
    """Return the string literals that an expression can evaluate to."""
    match node:
        case ast.Constant(str(value)):
            return [value]
        case ast.Constant(bytes(content)):
            return [content.decode(errors="replace")]
        case ast.BoolOp(values=operands):
            return [string for operand in operands for string in _get_strings(operand)]
        case ast.Tuple([_, password]):  # as in `auth=(user, password)`
            return _get_strings(password)
        case ast.IfExp(body=first, orelse=second):
            return _get_strings(first) + _get_strings(second)
    return []


@dataclass
class StudyFiles:
    """Resolves the paths in a study, and collects the files that are needed to reproduce it.

    Callers offer every file that the study uses. `select_packed` applies the packing policy.

    Attributes:
        directory: The study's directory.
        directories: The directory of the file that defines each key, which may be a parent study.
            An entry of a mapping, such as one of `rules`, is listed as "rules.NAME".
        offered: Each offered file's path or contents, by its name relative to a shared study.
        renamed: The name in a shared study of each absolute path that the study has.
        listed: The name in a shared study of each entry of `files`, by its path relative to the
            study's directory.
        outside_names: The names in `offered` whose files are outside the study's directory.
    """

    directory: Path
    directories: Mapping[str, Path] = field(default_factory=dict)
    offered: dict[str, Path | bytes] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)
    outside_names: set[str] = field(default_factory=set)

    def get_directory(self, key: str, entry: str | None = None) -> Path:
        """Return the base directory of the relative paths under `key`."""
        return self.directories.get(f"{key}.{entry}") or self.directories.get(key) or self.directory

    def resolve_path(self, raw_path: str | Path, key: str, entry: str | None = None) -> Path:
        """Return the path that the user wrote under `key`, and offer its file for packing."""
        directory = self.get_directory(key, entry)
        expanded_path = Path(str(raw_path).replace("\\", "/")).expanduser()
        path = directory / expanded_path
        name = shared_name = Path(os.path.relpath(path, directory)).as_posix()
        if expanded_path.is_absolute():
            if name.startswith(".."):
                shared_name = self._get_listed_name(name) or path.name
            self.renamed[str(raw_path)] = shared_name
        elif ".." not in expanded_path.parts or name.startswith(".."):
            name = shared_name = posixpath.normpath(expanded_path.as_posix())
        else:  # such as ../project/train.py, which leads back into the directory
            self.renamed[str(raw_path)] = shared_name
        if key == "files":
            self.listed[name] = shared_name
        if path.is_file():
            self.offer_file(shared_name, path)
        return path

    def offer_file(self, name: str, content: Path | bytes) -> None:
        """Offer a file that the study uses without naming it, such as an imported module.

        Args:
            name: Its path relative to the study's directory, which starts with `../` if outside.
            content: Its path, or its content.
        """
        name = posixpath.normpath(name)
        if not (self.directory / name).exists():
            # An environment's copy has an outside entry of `files` at its top, without the `../`.
            roots = {posixpath.basename(root): root for root in self.listed}
            top_name, separator, rest = name.partition("/")
            if roots.get(top_name, "").startswith("../"):
                name = roots[top_name] + separator + rest
        real_path = (content if isinstance(content, Path) else self.directory / name).resolve()
        name = self._get_listed_name(name) or name
        self.offered[name] = content
        directories = {self.directory, *self.directories.values()}
        if not any(real_path.is_relative_to(directory.resolve()) for directory in directories):
            self.outside_names.add(name)

    def select_packed(
        self, study: Mapping[str, Any], max_bytes: int
    ) -> tuple[dict[str, bytes | None], dict[str, Exclusion]]:
        """Apply the packing policy to the offered files, smallest first.

        Args:
            study: The study's shared copy, which says what is listed.
            max_bytes: The limit on the packed files' total size.

        Returns:
            The content of each file that may be packed, or None once `max_bytes` are used up, and
            the reason for each of the others.
        """
        listed_names = set(iter_listed_names(study))
        packed: dict[str, bytes | None] = {}
        excluded: dict[str, Exclusion] = {}
        for name, source in sorted(self.offered.items(), key=lambda item: _get_size(item[1])):
            content = None
            if _get_size(source) <= max_bytes:
                content = source.read_bytes() if isinstance(source, Path) else source
            is_outside = name in self.outside_names
            if reason := find_exclusion(name, content or b"", listed_names, is_outside):
                # The directories of an outside path may be private.
                excluded[posixpath.basename(name) if is_outside else name] = reason
            else:
                packed[name] = content
                max_bytes -= len(content or b"")
        return packed, excluded

    def _get_listed_name(self, name: str) -> str | None:
        """Return the shared name of a file that the study lists, itself or by its directory."""
        for root, shared_root in self.listed.items():
            if (path := get_path_below(name, root)) is not None:
                return (shared_root / path).as_posix()
        return None


def _get_size(source: Path | bytes) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source)
