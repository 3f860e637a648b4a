"""Chooses the files that a user's code needs: those listed, imported or read.

They are packed as a bundle (see `bundle`), from which each worker makes its own copy of the files.
"""

import ast
import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from ray_experiments.errors import InputError
from ray_experiments.provenance import bundle
from ray_experiments.provenance.importing import (
    find_spec,
    get_top_level,
    get_user_locations,
    isolate_imports,
    make_absolute,
)
from ray_experiments.provenance.inputs import (
    ABSENT,
    Inputs,
    compute_path_state,
    is_file_state,
    is_generated_directory,
)
from ray_experiments.provenance.observer import observe_in_place, open_working_copy


def gather[Result](
    use: Callable[[], Result],
    directory: Path,
    *,
    files: Iterable[str] = (),
    modules: Iterable[str] = (),
    arguments: object = None,
) -> tuple[bundle.Bundle, Result]:
    """Return the bundle of all that `use` needs, and what `use` returns in a copy of that bundle.

    `use` is called twice: in `directory`, to see what it imports and reads, and then in the copy,
    as a worker would call it.

    Args:
        use: Exercises the code, for example by making an environment and taking a few steps.
        directory: The study's directory. Its modules can be imported, and relative paths start
            there.
        files: The study's `files`.
        modules: The names of modules that the code is known to import.
        arguments: Values for the code, such as `env_kwargs`. Any that names a file brings it along.
    """
    collection = FileCollection(directory)
    for path in files:
        collection.add_listed(Path(path))
    collection.add_imports(modules, [collection.directory])
    with (
        chdir(collection.directory),
        isolate_imports([collection.directory]) as imported,
        observe_in_place(collection.directory) as observed,
    ):
        named = {Path(name) for name in _iterate_named_files(arguments)}
        # Errors and output of this first call are dropped. They happen again in the second call.
        with (
            suppress(Exception, SystemExit),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            use()
    for location in sorted(imported):
        collection.add_module(location)

    covered = set(collection.files.values())
    outside = {make_absolute(path) for path in named if path.is_absolute()}
    data = collection.select_data_files(observed)
    data |= {make_absolute(collection.directory / path) for path in named}
    data -= covered | outside
    small = {path for path in data if path.stat().st_size <= bundle.MAX_BYTES}
    with open_working_copy(collection.pack(small), str(collection.directory)) as observer:
        result = use()
        observed_in_copy = observer.take_inputs()
    # A file that is read at its original path even now is named by its absolute path.
    outside |= {path for path in data if str(path) in observed_in_copy}
    states = {str(path): compute_path_state(str(path)) for path in outside - covered}
    # What `use` has found in the copy may shape its result, and so belongs in the key.
    for name, state in observed_in_copy.items():
        if not name.startswith("/") and state != ABSENT:
            states[name] = state
    return collection.pack(small - outside, states), result


class FileCollection:
    """The files that go into a bundle.

    Attributes:
        directory: The study's directory, which becomes the copy's working directory.
        files: Each file, by its name in the copy.
        import_directories: The copy's other directories in which modules are found.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = make_absolute(directory)
        self.files: dict[str, Path] = {}
        self.import_directories: set[str] = set()
        self._listed: set[Path] = set()
        self._modules: set[Path] = set()

    def add_listed(self, path: Path) -> None:
        """Add an entry of `files`. One from outside the directory lands at the top of the copy."""
        if not path.exists():
            raise InputError(f"files: {path}: no such file or directory")
        path = make_absolute(path)
        self._listed.update(iterate_files(path))
        self.add(path, self.directory if path.is_relative_to(self.directory) else path.parent)

    def add(self, path: Path, base: Path | None = None) -> None:
        """Add a file or a whole directory, named relative to `base` or the study's directory."""
        for file in iterate_files(path):
            self.files[self.get_name(file, base)] = file
            if len(self.files) > bundle.MAX_FILES:
                raise InputError(f"files: past the limit of {bundle.MAX_FILES:,} files")

    def add_imports(self, names: Iterable[str], directories: Sequence[Path]) -> None:
        """Add those of these modules that are the user's own, looking in `directories` first."""
        for name in sorted({get_top_level(name) for name in names}):
            for location in _locate_module(name, directories):
                self.add_module(location, directories)

    def add_module(self, location: Path, directories: Sequence[Path] = ()) -> None:
        """Add a module or package, and all that its source imports, even inside functions.

        A package comes whole, with its assets and any modules that are named only in strings.
        """
        if location in self._modules:
            return
        self._modules.add(location)
        sources = [path for path in iterate_files(location) if path.suffix == ".py"]
        if location.is_dir() and not sources:
            return
        is_listed = bool(sources) and self._listed.issuperset(sources)
        if location.parent == self.directory or not is_listed:
            self.add(location)
            if location.parent != self.directory:
                self.import_directories.add(self.get_name(location.parent))
        for source in sources:
            self.add_imports(
                iterate_imported_modules(parse(source)), directories or [self.directory]
            )

    def contains_module_file(self, file: Path) -> bool:
        """Return whether a file is one of the modules, or part of one of the packages."""
        return any(file.is_relative_to(location) for location in self._modules)

    def get_name(self, path: Path, base: Path | None = None) -> str:
        """Return what a path is called in the copy."""
        return Path(os.path.relpath(path, base or self.directory)).as_posix()

    def select_data_files(self, observed: Inputs) -> set[Path]:
        """Return the observed files that are worth packing. Hidden ones tend to hold secrets."""
        paths = (Path(name) for name, state in observed.items() if is_file_state(name, state))
        return {
            path
            for path in paths
            if path.is_file() and not re.search(r"(^|/)\.(?!\./)", self.get_name(path))
        }

    def pack(self, data: Iterable[Path] = (), outside: Inputs | None = None) -> bundle.Bundle:
        """Return the bundle, with these `data` files and the states of the `outside` inputs."""
        files = self.files | {self.get_name(path): path for path in data}
        return bundle.pack(files, self.import_directories, outside)


def iterate_files(root: Path) -> Iterator[Path]:
    """Return `root` or the files under it, except hidden and generated ones."""
    if root.is_file():
        yield root
    for parent, directories, names in os.walk(root):
        directories[:] = [name for name in directories if not _is_excluded(Path(parent, name))]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def parse(source: Path) -> ast.Module:
    """Return a Python file's syntax tree."""
    try:
        return ast.parse(source.read_bytes(), source)
    except SyntaxError as error:
        raise InputError(f"{source}, line {error.lineno}: {error.msg}") from None


def iterate_imported_modules(tree: ast.AST) -> Iterator[str]:
    """Return the top-level modules that some code imports, or names in an entry point like
    "maze:Maze".
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (get_top_level(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield get_top_level(node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^(\w+)[\w.]*:\w+$", node.value)


def _is_excluded(directory: Path) -> bool:
    return directory.name.startswith(".") or is_generated_directory(directory)


def _locate_module(name: str, directories: Sequence[Path]) -> list[Path]:
    """Return where a top-level module is, if it is the user's own."""
    if not name.isidentifier() or name in ("ray_experiments", "__main__"):
        return []
    for directory in directories:
        if (directory / f"{name}.py").exists():
            return [directory / f"{name}.py"]
        if any(path.suffix == ".py" for path in iterate_files(directory / name)):
            return [directory / name]
    return get_user_locations(find_spec(name))


def _iterate_named_files(value: object) -> Iterator[str]:
    """Return the texts within a value that are the names of existing files."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_named_files(item)
    elif isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (never raises)
        yield str(value)
