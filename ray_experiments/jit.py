"""Numba compilation, with the machine code cached in rlsweep's cache directory.

Use `njit` from here in place of Numba's `cache=True`, which fails at import if no directory is
writable, fails on every call once one of its files is damaged, and misses an edit to an imported
function or constant. Every private call into Numba's caching and compiler is in this file.
"""

import functools
import hashlib
import inspect
import os
import pickle
import sys
import types
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import platformdirs
from numba.core import caching, ccallback, codegen, compiler, registry, runtime, serialize

from ray_experiments.hashing import compute_digest

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    return Path(os.environ.get("RLSWEEP_CACHE") or platformdirs.user_cache_dir("rlsweep"))


def has_avx512() -> bool:
    """Return whether Numba targets AVX-512, which has four times the register space of AVX2."""
    _, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features


def njit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Apply `numba.njit` with a disk cache. Use as `@njit` or as `@njit(nogil=True)`."""
    if function is None:
        return functools.partial(njit, **options)
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = _DiskCache(function, options)
    return dispatcher


def compile_c_function(source: str, name: str, signature: Any, **options: Any) -> Any:
    """Compile the function `name` of the generated `source`, and return it as a ctypes function."""
    # Numba names machine code after its module, so each source gets a module of its own.
    module = types.ModuleType("generated_" + compute_digest(source, length=20))
    sys.modules[module.__name__] = module
    exec(source, vars(module))
    function = getattr(module, name)
    signature_types = signature.args, signature.return_type
    compiled: Any = ccallback.CFunc(function, signature_types, {}, options)
    compiled._cache = _DiskCache(function, options)
    compiled.compile()
    setattr(module, name, compiled)  # The machine code lasts only as long as this object.
    return compiled.ctypes


# Code compiled with these options cannot allocate arrays, so Numba omits reference counting.
# Division by zero gives infinity, as in NumPy.
_NO_ALLOCATION_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile an allocation-free function that Python calls, and cache it with its helpers."""
    return njit(function, **_NO_ALLOCATION_OPTIONS)


def specialize_kernel(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """Return `kernel` for the types of `arguments`. It must be called with exactly those types.

    A call then skips Numba's type dispatch, which takes over 10 µs for large named tuples.
    """
    return kernel.compile(tuple(map(numba.typeof, arguments)))


class _HelperLibrary(codegen.JITCodeLibrary):
    """A helper's LLVM code, which is optimized and compiled only as a part of a kernel.

    Numba would do both for each function, together with all that it calls. So the innermost
    functions would be compiled once for each level of calls above them.
    """

    @property
    def codegen(self) -> Any:
        """Stand in for the code generator, which has no machine code to give an environment to."""
        return types.SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), "helper")


_HELPER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}


def compile_helper(function: Callable[..., Any]) -> Any:
    """Compile an allocation-free function that only compiled code can call."""
    return numba.njit(function, **_HELPER_OPTIONS, **_NO_ALLOCATION_OPTIONS)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper inline into its callers, which avoids the cost of passing many arrays."""
    return numba.njit(function, forceinline=True, **_HELPER_OPTIONS, **_NO_ALLOCATION_OPTIONS)


class _DiskCache(caching.NullCache):
    """One function's machine code, in a file for each signature. A file begins with its checksum.

    A file that is missing, damaged or cannot be written only means that Numba compiles again.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function, self.options = function, options

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            content = self._get_path(signature, context).read_bytes()
        except OSError:
            return None
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() != checksum:
            return None
        # Numba would load its whole compiler here, which takes half a second. Machine code needs
        # only the runtime, unless it hashes text, with secrets that the compiler's modules supply.
        runtime.rtsys.initialize(context)
        if b"_numba_hashsecret" in code:
            context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return  # It holds addresses that are valid only in this process.
        code = serialize.dumps(result._reduce())
        path = self._get_path(signature, result.target_context)
        temp_path = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temp_path.write_bytes(hashlib.sha256(code).digest() + code)
                temp_path.replace(path)
            finally:
                temp_path.unlink(missing_ok=True)

    def _get_path(self, signature: Any, context: Any) -> Path:
        """Return the cache file, whose name hashes every input of the machine code."""
        compiler_and_cpu = (sys.version, numba.__version__, context.codegen().magic_tuple())
        options = {name: _describe_value(value) for name, value in self.options.items()}
        inputs = (compiler_and_cpu, options, str(signature), _describe_value(self.function))
        digest = compute_digest(repr(inputs), length=32)
        return get_cache_directory() / f"{self.function.__name__}-{digest}.code"


def _describe_value(value: Any) -> Any:
    """Describe an option, or a function with its source and closure, equally in every process."""
    value = getattr(value, "py_func", value)
    if isinstance(value, set):
        return sorted(value)
    if not inspect.isfunction(value):
        return repr(value)
    closure = [_describe_value(cell.cell_contents) for cell in value.__closure__ or ()]
    modules = sorted(_find_used_modules(value.__module__))
    sources = [(name, _compute_source_digest(name), _describe_constants(name)) for name in modules]
    return value.__qualname__, value.__code__.co_firstlineno, closure, sources


def _find_used_modules(name: str) -> set[str]:
    """Return `name` and the modules of this package that it imports from, transitively."""
    module_names, pending = {name}, [name]
    while pending:
        for value in list(vars(sys.modules[pending.pop()]).values()):
            module_name = (
                value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
            )
            if str(module_name).startswith(f"{__package__}.") and module_name not in module_names:
                module_names.add(module_name)
                pending.append(module_name)
    return module_names


def _describe_constants(module_name: str) -> dict[str, str]:
    """Describe a module's constant globals, which Numba freezes into machine code.

    An imported constant does not name the module that defines it, so its value stands for that.
    """
    return {
        name: description
        for name, value in list(vars(sys.modules[module_name]).items())
        if not name.startswith("__") and (description := _describe_constant(value))
    }


def _describe_constant(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{compute_digest(value.tobytes(), length=64)}"
    if isinstance(value, tuple):
        return repr([_describe_constant(item) for item in value])
    if isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | type | None):
        return repr(value)
    return None


@functools.cache
def _compute_source_digest(module_name: str) -> str:
    """Hash a module's file. Return "" for a generated module, whose name is already a digest."""
    file = getattr(sys.modules[module_name], "__file__", None)
    return compute_digest(Path(file).read_bytes(), length=64) if file else ""
