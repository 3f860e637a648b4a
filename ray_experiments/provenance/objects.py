"""Sends workers the functions, classes and module attributes that a script or notebook defined.

The bytes are pickles, so they travel with a command and are never stored. A worker imports modules
anew, so it would lack an assignment such as `lunar_lander.FPS = 30` unless that is sent too.
"""

import dis
import functools
import inspect
import io
import pickle
import pkgutil
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.provenance.importing import get_top_level, is_installed, is_user_module

# By `module` or `module:Class`, the value of each attribute that a worker must set.
type ModulePatches = dict[str, dict[str, Any]]

# Their attributes describe one process, such as its streams and arguments.
_VARIABLE_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_PROCESS_MODULES = ("__main__", "builtins", "os", "sys", "ray_experiments")
CachedFunction = type(functools.cache(print))
# The names that Python and IPython put among a script's globals.
_INTERPRETER_GLOBAL = re.compile(r"__\w+__|_+|_i*\d*|_[iod]h|In|Out|get_ipython|exit|quit|open")


def find_module_patches(is_imported_by_worker: Callable[[Path], bool]) -> ModulePatches:
    """Return the module attributes that the calling scripts, or the notebook's cells, may have
    changed.

    Those are the attributes that they assign to, and the containers of a user's module that they
    name, which may be mutated. A user's module counts only if its file `is_imported_by_worker`.
    """
    patches: ModulePatches = {}
    for code, namespace in _iterate_calling_code():
        for owner, attribute, is_assignment in _iterate_attribute_uses(code, namespace):
            is_class = isinstance(owner, type)
            module_name = owner.__module__ if is_class else owner.__name__
            module = sys.modules.get(module_name)
            if module is None or get_top_level(module_name) in _PROCESS_MODULES:
                continue
            is_own = is_user_module(module_name, module)
            if is_own and not is_imported_by_worker(Path(vars(module).get("__file__") or "")):
                continue
            name = f"{module_name}:{owner.__qualname__}" if is_class else module_name
            if attribute in vars(owner) and "<locals>" not in name:
                value = vars(owner)[attribute]
                if is_assignment or (is_own and isinstance(value, dict | list | set)):
                    patches.setdefault(name, {})[attribute] = value
    return patches


def _iterate_attribute_uses(
    code: CodeType, namespace: dict[str, Any]
) -> Iterator[tuple[Any, str, bool]]:
    """Return each `owner.attribute` whose owner is a module or class, and whether it is assigned
    to.
    """
    owner: Any = None
    updated: Any = None  # the owner in `owner.attribute += 1`, which is loaded only once
    for step in dis.get_instructions(code):
        name = step.argval[-1] if step.opname.count("LOAD_FAST") == 2 else step.argval
        is_setattr = step.opname == "LOAD_CONST" and "setattr" in code.co_names
        is_use = step.opname in ("LOAD_ATTR", "STORE_ATTR") or (is_setattr and type(name) is str)
        if step.opname == "COPY":
            updated = owner
        elif step.opname == "SWAP":
            owner = updated
        elif is_use and issubclass(type(owner), ModuleType | type):
            yield owner, name, step.opname != "LOAD_ATTR"
            owner = vars(owner).get(name) if step.opname == "LOAD_ATTR" else None
        elif step.opname.startswith(_VARIABLE_LOADS) and type(name) is str:
            owner = namespace.get(name)
        elif step.opname != "EXTENDED_ARG":
            owner = None


def _iterate_calling_code() -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Return the user's code on the call stack and in IPython's history, with the variables it
    sees.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_ours = str(frame.f_globals.get("__name__")).startswith("ray_experiments")
        if not is_ours and not is_installed(frame.f_code.co_filename):
            namespace = frame.f_globals | dict(frame.f_locals)
            codes = [frame.f_code]
            if frame.f_code.co_name == "<module>":
                for cell in frame.f_globals.get("_ih", ()):
                    with suppress(SyntaxError):
                        codes.append(compile(cell, "<cell>", "exec", dont_inherit=True))
            for code in codes:  # The list grows by nested functions, which may have been called.
                codes += [value for value in code.co_consts if isinstance(value, CodeType)]
                yield code, namespace
        frame = frame.f_back


def send(value: object, patches: ModulePatches | None = None) -> bytes:
    """Return the bytes from which `receive` makes the value, in a process that lacks the user's
    modules.

    Whatever it uses of those modules is included as it is in memory. `receive` first applies
    the `patches`.
    """
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_user_module(name, module) and module.__name__ == name and name not in already
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        _Pickler(buffer).dump((_Patches(patches or {}), value))
        return buffer.getvalue()
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{getattr(value, '__name__', 'the code')} uses something that cannot be sent to a "
            f"worker ({error}). Create that inside the function or class"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def receive(pickled_function: bytes) -> Any:
    """Return a fresh copy of the value that `send` was given."""
    return pickle.loads(pickled_function)[1]


def is_defined_by_user(definition: Any) -> bool:
    """Return whether a function or class comes from a script, a notebook or a user's own module."""
    name = getattr(definition, "__module__", None)
    if not isinstance(name, str):
        return False
    return name == "__main__" or name not in sys.modules or is_user_module(name, sys.modules[name])


def select_dynamic_globals(function: FunctionType) -> dict[str, Any]:
    """If a function may look globals up by text, all of those that its script has defined."""
    codes = [function.__code__]
    for code in codes:
        codes += [value for value in code.co_consts if isinstance(value, CodeType)]
    if not any(name in code.co_names for code in codes for name in ("globals", "eval", "exec")):
        return {}
    return {
        name: value if _is_plain_global(value) else _Unavailable(name)
        for name, value in function.__globals__.items()
        if not _INTERPRETER_GLOBAL.fullmatch(name)
    }


def _is_plain_global(value: Any) -> bool:
    """Return whether a value is data or code, and not a live object such as a file or stored
    results.
    """
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain_global, value))
    plain_types = (bool, int, float, complex, str, bytes, Path, np.ndarray, np.generic, ModuleType)
    is_code = isinstance(value, type) or inspect.isroutine(value)
    return (
        value is None
        or is_code
        or isinstance(value, plain_types)
        or is_defined_by_user(type(value))
    )


def get_global_generator_name(value: object) -> str | None:
    """Return where to find a value, if it is the generator behind `random` or `numpy.random`.

    `from random import choice` binds a method of it. A copy would miss the seeding of each run.
    """
    if value is vars(random)["random"].__self__:
        return "random:random.__self__"
    if value is vars(np.random)["rand"].__self__:
        return "numpy.random:rand.__self__"
    return None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A cached function is pickled by name, which means nothing in another process.
        if isinstance(value, CachedFunction) and is_defined_by_user(value):
            return _make_cached, (value.__wrapped__, value.cache_parameters())
        if _is_single_dispatch(value) and is_defined_by_user(value):  # It holds weak references.
            return (
                functools.singledispatch,
                (value.__wrapped__,),
                dict(value.registry),
                None,
                None,
                _register_all,
            )
        if name := get_global_generator_name(value):
            return pkgutil.resolve_name, (name,)
        is_users_function = isinstance(value, FunctionType) and is_defined_by_user(value)
        if is_users_function and (namespace := select_dynamic_globals(value)):
            make, arguments, (attributes, slots), *rest = self._dynamic_function_reduce(value)
            slots["__globals__"] = namespace | slots["__globals__"]
            return make, arguments, (attributes, slots), *rest
        return super().reducer_override(value)


class _Patches:
    """Applies module patches when it is unpickled."""

    def __init__(self, patches: ModulePatches) -> None:
        self._patches = patches

    def __reduce__(self) -> tuple[Any, ...]:
        return _apply_patches, (self._patches,)


def _apply_patches(patches: ModulePatches) -> None:
    for owner, attributes in patches.items():
        for name, value in attributes.items():
            setattr(pkgutil.resolve_name(owner), name, value)


class _Unavailable:
    """Stands for a global variable that could not be sent, and raises if it is used."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _raise(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(f"the global variable {self.name} cannot be sent to a worker")

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __float__ = __str__ = _raise

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("__") or attribute == "name":
            raise AttributeError(attribute)
        self._raise()


def _is_single_dispatch(value: Any) -> bool:
    return isinstance(value, FunctionType) and {"dispatch", "registry"} <= vars(value).keys()


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for cls, implementation in registry.items():
        dispatcher.register(cls, implementation)


def _make_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
