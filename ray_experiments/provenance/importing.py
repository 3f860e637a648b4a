"""Distinguishes a user's modules from installed ones, and imports them in isolation.

An editable install counts as the user's own.
"""

import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.provenance.startup.sitecustomize import is_installed

# rlsweep shares objects with these, so a second copy must never be imported, wherever they lie.
SHARED_PACKAGES = frozenset(
    {
        "ray_experiments",
        "gymnasium",
        "numba",
        "numpy",
        "ray",
        "torch",
        "sitecustomize",
        *sys.stdlib_module_names,
    }
)


def get_top_level(module_name: str) -> str:
    """`a` for `a.b.c`."""
    return module_name.partition(".")[0]


def get_user_locations(spec: ModuleSpec | None) -> list[Path]:
    """Return a user's module's file, or their package's directories. Empty for an installed one."""
    if spec is None or get_top_level(spec.name) in SHARED_PACKAGES:
        return []
    if spec.submodule_search_locations is not None:
        indices = list(spec.submodule_search_locations)
    else:
        indices = [spec.origin] if spec.has_location and spec.origin else []
    if any(map(is_installed, indices)):
        return []
    return [make_absolute(index) for index in indices if Path(index).exists()]


def is_user_module(name: str, module: object) -> bool:
    """Return whether the module that `sys.modules` holds under `name` is a user's own."""
    # Some libraries put objects there that only pretend to be modules, and fool `isinstance`.
    if get_top_level(name) in SHARED_PACKAGES or not issubclass(type(module), ModuleType):
        return False
    # Asking a lazy module for an attribute would make it load.
    attributes = object.__getattribute__(module, "__dict__")
    file = attributes.get("__file__")
    if isinstance(file, str):
        return file.startswith(os.sep) and not is_installed(file)
    return "." not in name and bool(get_user_locations(attributes.get("__spec__")))


def make_absolute(path: str | Path) -> Path:
    """Return the path from the root and without `..`.

    Links are kept, as the user's code sees them.
    """
    return Path(os.path.normpath(Path(path).absolute()))


def find_root_package(file: Path) -> Path | None:
    """Return the outermost package that holds a file, if one does."""
    package = None
    for parent in file.parents:
        if not (parent / "__init__.py").is_file():
            break
        package = parent
    return package


def load(reference: str, default_name: str) -> Any:
    """Run FILE.py anew, and return what `FILE.py:NAME` names in it.

    Args:
        reference: `FILE.py:NAME`, or `FILE.py` alone.
        default_name: The name to take when the reference gives none.
    """
    with open_reference(reference, default_name) as value:
        return value


@contextmanager
def open_reference(reference: str, default_name: str) -> Iterator[Any]:
    """As `load`. Call the result inside, and imports within its functions find its neighbours."""
    path, name = split_reference(reference, default_name)
    with isolate_imports([make_absolute(path).parent]):
        yield get_attribute(run_file(path), name, path)


def split_reference(reference: str, default_name: str) -> tuple[Path, str]:
    """Return the file and the name in `FILE.py:NAME`."""
    file, _, name = reference.partition(".py:")
    return (Path(file + ".py"), name) if name else (Path(reference), default_name)


def run_file(path: Path) -> ModuleType:
    """Import a file as a module named after it.

    Use it inside `isolate_imports`, which forgets it again.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    name = path.stem.replace(".", "_")
    if name in sys.modules or name in SHARED_PACKAGES:
        name = f"{name}_of_user"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file = str(make_absolute(path))
    if package := find_root_package(Path(file)):  # Relative imports then work.
        module.__package__ = ".".join(Path(file).parent.relative_to(package.parent).parts)
        sys.path.append(str(package.parent))
    try:
        exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        line = frames[-1].lineno if frames else getattr(error, "lineno", "?")
        raise InputError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
    return module


def get_attribute(module: ModuleType, name: str, path: Path) -> Any:
    """Return what the module that was read from `path` calls `name`."""
    if name not in vars(module):
        with prefix_input_errors(path):
            raise make_unknown_name_error(
                "name", name, (key for key in vars(module) if not key.startswith("_"))
            )
    return vars(module)[name]


@contextmanager
def isolate_imports(
    directories: Sequence[Path], *, keep_other_modules: bool = False
) -> Iterator[set[Path]]:
    """Inside, users' modules are imported anew. Afterwards, the earlier ones are back.

    Args:
        directories: Searched first.
        keep_other_modules: Leave alone the modules, imported before, that these directories do not
            hold.

    Yields:
        The users' top-level modules and packages that have been imported inside, so far.
    """
    provided = {
        name for directory in directories for name in _iterate_module_names(directory)
    } - SHARED_PACKAGES

    kept = set(sys.modules) if keep_other_modules else set()

    def pop_user_modules() -> dict[str, ModuleType]:
        names = _list_imported_modules(provided | _find_reloadable_packages(excluded_names=kept))
        return {name: sys.modules.pop(name) for name in names}

    saved_modules, search_path, finder = pop_user_modules(), list(sys.path), _SourceFinder()
    sys.path[:0] = map(str, directories)
    sys.meta_path.insert(0, finder)
    importlib.invalidate_caches()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield finder.imported
    finally:
        pop_user_modules()
        sys.modules.update(saved_modules)
        sys.meta_path.remove(finder)
        # Some libraries, such as Ray, extend the search path when imported, and rely on it later.
        added = [entry for entry in sys.path if entry not in search_path]
        sys.path[:] = [entry for entry in added if is_installed(str(entry))] + search_path


def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
    """Return where `import` would find a module now, even if it has been imported before."""
    for finder in sys.meta_path:
        if not isinstance(finder, _SourceFinder) and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


class _SourceLoader(SourceFileLoader):
    """Always compiles the source. Cached bytecode can miss a quick edit that keeps the size."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    """Has users' modules read from their source, and notes where they are."""

    def __init__(self) -> None:
        self.imported: set[Path] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if get_top_level(name) in SHARED_PACKAGES:
            return None
        spec = find_spec(name, path, target)
        locations = get_user_locations(spec)
        if spec and locations and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.origin)
        if "." not in name:
            self.imported.update(locations)
        return spec


def _iterate_module_names(directory: Path) -> Iterable[str]:
    """Return the modules and packages that a directory would supply."""
    for path in directory.glob("*"):
        if path.suffix == ".py":
            yield path.stem
        elif path.name.isidentifier() and path.is_dir():
            imported = sys.modules.get(path.name)
            # A directory without __init__.py, such as `wandb`, never hides an installed package.
            is_free = imported is None or is_user_module(path.name, imported)
            if is_free or any(path.glob("__init__.py")):
                yield path.name


def _find_reloadable_packages(excluded_names: set[str]) -> set[str]:
    """Return the users' packages that are imported. Compiled code cannot be loaded twice."""
    modules = sys.modules.copy()
    names = modules.keys() - excluded_names
    packages = {name for name in names if "." not in name and is_user_module(name, modules[name])}
    if not packages:
        return packages
    compiled = {
        get_top_level(name)
        for name in _list_imported_modules(packages)
        if is_user_module(name, module := modules.get(name))
        and str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    }
    return packages - compiled - {"__main__", "__mp_main__"}


def _list_imported_modules(packages: set[str]) -> list[str]:
    """List the names in `sys.modules` whose top-level package is in `packages`."""
    # `get_top_level` is inlined, since each inline run scans thousands of names several times.
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]
