"""Identifies a function, class or other object in memory by all that it reaches.

Comments, docstrings, line numbers and definitions that it never uses make no difference.
"""

import annotationlib
import copyreg
import dis
import enum
import json
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAliasType

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance.importing import get_top_level, is_user_module
from ray_experiments.provenance.objects import (
    ModulePatches,
    get_global_generator_name,
    is_defined_by_user,
    select_dynamic_globals,
)

# What Python adds to a class or module, or derives from the rest of it.
_GENERATED_NAMES = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__orig_bases__", "__parameters__", "__abstractmethods__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__", "__builtins__", "__cached__", "__file__"),
    *("__loader__", "__spec__", "__path__", "__warningregistry__", "__signature__"),
    *("__annotate_func__", "__annotations_cache__", "__annotate__", "__conditional_annotations__"),
    *(
        "__classdictcell__",
        "__classdict__",
        "__static_attributes__",
        "__pydantic_fields_complete__",
    ),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_decorators__", "__pydantic_setattr_handlers__"),
}


@dataclass(frozen=True)
class Fingerprint:
    """What some code depends on.

    Attributes:
        parts: A digest for each definition or value that it reaches, by name.
        modules: The top-level modules that it uses or imports, apart from those within `parts`.
    """

    parts: dict[str, str]
    modules: frozenset[str]

    @property
    def digest(self) -> str:
        """One digest of all the parts."""
        return compute_digest(json.dumps(self.parts, sort_keys=True))


def compute_fingerprint(value: object, patches: ModulePatches | None = None) -> Fingerprint:
    """Return the fingerprint of a value.

    It is the same in every process that defines the value alike.
    """
    walk = _Fingerprinter()
    walk.add_part(getattr(value, "__name__", type(value).__name__), value)
    for module, attributes in (patches or {}).items():
        for name, attribute in attributes.items():
            walk.add_part(f"{module}.{name}", attribute)
    return Fingerprint(dict(sorted(walk.parts.items())), frozenset(walk.modules))


class _Fingerprinter:
    """Describes values as text, and follows the global names that functions use."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.modules: set[str] = set()
        self._named: dict[str, object] = {}
        self._enclosing: list[int] = []

    def add_part(self, name: str, value: object) -> str:
        """Describe a value once, under a name of its own, which is returned."""
        while self._named.get(name, value) is not value:  # Two modules may use one name.
            name += "'"
        if name not in self._named:
            self._named[name] = value
            enclosing, self._enclosing = self._enclosing, []
            try:
                self.parts[name] = compute_digest(self.describe(value))
            finally:
                self._enclosing = enclosing
        return name

    def describe(self, value: Any) -> str:
        if type(value) in (type(None), type(...), bool, int, float, complex, str):
            return repr(value)
        if id(value) in self._enclosing:
            return f"enclosing {self._enclosing.index(id(value))}"
        self._enclosing.append(id(value))
        try:
            return f"{type(value).__name__}({compute_digest(self._describe_contents(value))})"
        finally:
            self._enclosing.pop()

    def _describe_contents(self, value: Any) -> str | bytes:
        if type(value) in (bytes, bytearray):
            return bytes(value)
        if type(value) in (list, tuple):
            return ",".join(map(self.describe, value))
        if type(value) in (set, frozenset):
            return ",".join(sorted(map(self.describe, value)))
        if type(value) is dict or type(value).__name__ == "mappingproxy":
            return self.describe(list(value.items()))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}".encode() + value.tobytes()
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return self.describe([str(value.dtype), value.tolist(), value.requires_grad])
        if isinstance(value, CodeType):
            return self._describe_code(value)
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__, value):
                return self._get_members(vars(value))
            self.modules.add(get_top_level(value.__name__))
            return value.__name__
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        return self._describe_instance(value)

    def _describe_function(self, function: FunctionType) -> str:
        if not is_defined_by_user(function) and "<" not in function.__qualname__:
            return self._describe_library_name(function)
        variables = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        cells = [
            cell.cell_contents
            for name, cell in variables
            if name not in _GENERATED_NAMES and _is_filled(cell)
        ]
        own = [function.__code__, function.__defaults__, function.__kwdefaults__, cells]
        description = self.describe([*own, vars(function)])
        if is_defined_by_user(function):
            description += self._describe_annotations(function)
            names = set(iterate_global_names(function.__code__)) - _GENERATED_NAMES
            used = {name: x for name, x in function.__globals__.items() if name in names}
            for name, value in sorted((select_dynamic_globals(function) | used).items()):
                description += "," + self.add_part(name, value)
        return description

    def _describe_annotations(self, definition: FunctionType | type) -> str:
        """Library such as pydantic act on annotations, so the classes that they name count."""
        if getattr(definition, "__name__", "") in _GENERATED_NAMES:
            return ""
        return self.describe(
            annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
        )

    def _describe_code(self, code: CodeType) -> str:
        steps = []
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME" and step.argval:
                self.modules.add(get_top_level(step.argval))
            operand = step.argval if step.opcode in dis.hasconst else (step.arg, step.argrepr)
            steps.append((step.opname, operand))
        arguments = (code.co_varnames, code.co_argcount, code.co_kwonlyargcount)
        return self.describe([steps, arguments, code.co_exceptiontable])

    def _describe_class(self, cls: type) -> str:
        if not is_defined_by_user(cls):
            return self._describe_library_name(cls)
        header = self.describe([cls.__name__, cls.__bases__, type(cls)])
        return header + self._describe_annotations(cls) + self._get_members(vars(cls))

    def _get_members(self, members: Mapping[str, Any]) -> str:
        names = sorted(members.keys() - _GENERATED_NAMES)
        return self.describe([(name, members[name]) for name in names])

    def _describe_library_name(self, definition: Any) -> str:
        self.modules.add(get_top_level(str(definition.__module__)))
        if get_top_level(str(definition.__module__)) == "ray_experiments":
            return definition.__qualname__  # Moving one of our own classes must not change keys.
        return f"{definition.__module__}.{definition.__qualname__}"

    def _describe_instance(self, value: Any) -> str:
        """Any other object is described by what pickle would rebuild it from."""
        if name := get_global_generator_name(value):
            return name
        if isinstance(value, property):
            return self.describe([value.fget, value.fset, value.fdel])
        if isinstance(value, cached_property):
            return self.describe(value.func)
        if isinstance(value, enum.Enum):
            return self.describe([type(value), value.name, value.value])
        if isinstance(value, annotationlib.ForwardRef):
            return value.__forward_arg__
        if isinstance(value, TypeAliasType):
            return self.describe(value.__value__)
        # Such as a static method, or a cached or jitted function.
        if "__wrapped__" in dir(value) and not is_defined_by_user(type(value)):
            return self.describe(value.__wrapped__)
        if isinstance(value, weakref.WeakKeyDictionary):  # the cache of `functools.singledispatch`
            return ""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            definition = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception as error:
            if value is sys.stdout or value is sys.stderr or type(value).__module__ == "typing":
                return type(value).__name__
            raise InputError(
                f"the code uses a {type(value).__name__}, which cannot be sent to a worker "
                f"({error}). Create it inside the function or class"
            ) from None
        if isinstance(definition, str):
            return definition
        return self.describe([list(x) if isinstance(x, Iterator) else x for x in definition])


def iterate_global_names(code: CodeType) -> Iterator[str]:
    """Return the global variables that some code reads, in nested functions too."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_global_names(constant)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
