"""Verify that a user's rule is a pure function, and that its trace matches its Python code.

A kernel repeats one traced call at every step. A rule with a buffer, a counter or a random number
would be compiled as a different rule, and would get that rule's scores.
"""

import collections
import dis
import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ray_experiments.algos.td.program import Program, Step
from ray_experiments.algos.td.symbols import STATE_MESSAGE, locate_errors, make_impurity_error
from ray_experiments.algos.td.tracing import (
    Rule,
    get_declared_state,
    read_signature,
    suppress_output,
    trace_rule,
)
from ray_experiments.errors import InputError

TRIAL_STEPS = 24
TRIAL_FEATURES = 5

MAX_ITEMS = 1000  # A longer collection is compared by its length and both ends.
MAX_DEPTH = 8
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_THIS_PACKAGE = str(Path(__file__).parents[2])
_CLOCKS = {
    *("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns"),
    *("process_time", "process_time_ns", "datetime.now", "datetime.utcnow", "date.today"),
}


def trace_pure_rule(rule: Rule) -> Program:
    """Call `trace_rule`, and raise an InputError if the trace may misrepresent `rule`."""
    program = trace_rule(rule)
    # The first call may import modules and fill caches, so the snapshot follows it.
    before = _capture_external_state(rule)
    with suppress_output():
        with _record_impure_calls() as impure_calls:
            traced_again = trace_rule(rule)
        with locate_errors(rule):
            if impure_calls:
                raise make_impurity_error(impure_calls[0])
            _check_state_unchanged(rule, before)
            if traced_again != program:
                raise make_impurity_error("it computes something else when it is called again")
            _compare_on_numpy_arrays(rule, program)
            _check_state_unchanged(rule, before)
    return program


def _check_state_unchanged(rule: Rule, before: dict[str, Any]) -> None:
    for name, contents in _capture_external_state(rule).items():
        if name not in before or contents != before[name]:
            raise make_impurity_error(f"it changes {name}")


@np.errstate(all="ignore")
def _compare_on_numpy_arrays(rule: Rule, program: Program) -> None:
    """Check that `rule` and `program` give the same results on TRIAL_STEPS random steps."""
    rng = np.random.default_rng(0)
    names = list(get_declared_state(rule))
    state: list[Any] = []
    for _ in range(TRIAL_STEPS):
        if not state or not all(np.all(np.abs(value) < 1e6) for value in state):
            state = _make_initial_state(program, rng.normal(size=TRIAL_FEATURES))
        step = _sample_step(rng)
        parameters = {name: np.float64(rng.uniform(0.1, 0.9)) for name in program.parameters}
        expected = _evaluate_program(program, step, state, list(parameters.values()))
        try:
            returned = rule(step, *state, **parameters)
        except TypeError:
            return  # NumPy rejects some traceable expressions, such as (a > 0) - (a < 0).
        for name, value in zip(names, expected, strict=True):
            if not np.allclose(returned[name], value, rtol=1e-6, atol=1e-9, equal_nan=True):
                raise InputError(
                    f"on plain arrays the rule gives another {name} than when it is compiled. It "
                    "must not catch errors or ask for its values' types. To add comparisons, "
                    f"make numbers of them first, as in 1.0 * (a > b). {STATE_MESSAGE}"
                )
        state = expected


def _make_initial_state(program: Program, weights: np.ndarray) -> list[Any]:
    """Return the state variables before the first step, as NumPy values."""
    state: list[Any] = [weights.copy()]
    for index, start in list(enumerate(program.initial))[1:]:
        if start is None:
            state.append(np.full(len(weights), program.get_vector_start(index)))
        else:
            state.append(np.float64(start))
    return state


def _evaluate_program(
    program: Program, step: Step, state: list[Any], parameters: list[Any]
) -> list[Any]:
    """Return the state variables after one step of `program`, computed with NumPy."""
    leaves: dict[str, Any] = {"step": step, "state": state, "parameter": parameters}
    values: list[Any] = []
    for operation, *arguments in program.nodes:
        if operation == "constant":
            value = float(arguments[0])
        elif operation in leaves:
            value = leaves[operation][arguments[0]]
        else:
            value = getattr(np, operation)(*(values[i] for i in arguments))
        values.append(np.float64(value))
    return [values[node].copy() for node in program.results]


def _sample_step(rng: np.random.Generator) -> Step:
    """Sample a step with exact zeros and ones, as real steps have, to exercise comparisons."""
    x, next_x = rng.choice([0, 0, 1, 0.5, -0.25], (2, TRIAL_FEATURES))
    gamma, next_gamma = rng.choice([0, 0.9, 0.9, 1], 2)
    pi, last_pi = rng.choice([0, 0.25, 0.5, 1], 2)
    mu, last_mu = rng.choice([0.25, 0.5, 1], 2)
    reward = rng.choice([0, 1, -2.5])
    this_step = {"next_gamma": next_gamma, "pi": pi, "mu": mu, "rho": pi / mu}
    last_step = {"last_pi": last_pi, "last_mu": last_mu, "last_rho": last_pi / last_mu}
    return Step(x, next_x, reward, gamma, **this_step, **last_step)


def _capture_external_state(function: Callable[..., Any]) -> dict[str, Any]:
    """Return a comparable snapshot of all that `function` can reach without its arguments.

    The keys are names for error messages. Installed libraries are not inspected.
    """
    state = {
        f"`{name}`": _capture_value(value, depth=0, seen={id(function)})
        for name, value in _get_variables(function).items()
    }
    state["the state of Python's random numbers"] = random.getstate()
    state["the state of NumPy's random numbers"] = repr(np.random.get_state())  # noqa: NPY002
    return state


@contextmanager
def _record_impure_calls() -> Iterator[list[str]]:
    """Yield a list that gains a description of each clock or entropy read inside the block."""
    descriptions: list[str] = []

    def on_event(frame: types.FrameType, event: str, called: Any) -> None:
        if event != "c_call":
            return
        if called.__name__ == "urandom":
            descriptions.append("it draws random numbers")
        # Libraries such as logging read the clock for their own purposes.
        elif called.__qualname__ in _CLOCKS and not _is_library_file(frame.f_code.co_filename):
            descriptions.append("it reads the clock")

    profiler = sys.getprofile()
    if profiler is not None:
        yield descriptions  # An active profiler could not be restored afterwards.
        return
    sys.setprofile(on_event)
    try:
        yield descriptions
    finally:
        sys.setprofile(None)


def _get_variables(function: Any) -> dict[str, Any]:
    """Return the referenced globals, closure, defaults and attributes of `function`, by name."""
    variables = {
        name: function.__globals__[name]
        for name in _list_global_names(function.__code__)
        if name in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    for name, argument in read_signature(function).parameters.items():
        if argument.default is not argument.empty:
            variables[name] = argument.default
    for name, value in vars(function).items():
        variables[f"{function.__name__}.{name}"] = value
    return variables


def _list_global_names(code: types.CodeType) -> list[str]:
    """List the globals that `code` and its nested functions read or assign."""
    instructions = dis.get_instructions(code)
    names = [
        instruction.argval for instruction in instructions if instruction.opname.endswith("_GLOBAL")
    ]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _list_global_names(constant)
    return names


def _capture_value(value: Any, depth: int, seen: set[int]) -> Any:
    """Return plain data that differs after any mutation of `value` or of its children."""
    if isinstance(value, int | float | str | bytes | np.generic | itertools.count | None):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if id(value) in seen or depth > MAX_DEPTH:
        return None
    seen.add(id(value))
    children = _list_children(value)
    sample = (
        children
        if len(children) <= MAX_ITEMS
        else children[: MAX_ITEMS // 2] + children[-MAX_ITEMS // 2 :]
    )
    return (
        type(value).__name__,
        len(children),
        [_capture_value(child, depth + 1, seen) for child in sample],
    )


def _list_children(value: Any) -> list[Any]:
    """List the contents of a collection, or of a user's function, module, class or object."""
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | collections.deque | np.ndarray):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType):  # such as `buffer.append`
        return [value.__self__]
    if isinstance(value, types.GeneratorType) and value.gi_frame:
        return [value.gi_frame.f_lasti, *value.gi_frame.f_locals.values()]
    if isinstance(value, types.FunctionType):
        return (
            []
            if _is_library_file(value.__code__.co_filename)
            else list(_get_variables(value).values())
        )
    if isinstance(value, types.SimpleNamespace) or _is_user_defined(value):
        attributes = getattr(value, "__dict__", {})
        children = [child for name, child in attributes.items() if not name.startswith("__")]
        return [type(value), *children]
    return []


def _is_user_defined(value: Any) -> bool:
    """Return whether a module, a class or an object's class is defined in the user's code."""
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None)
        return file is not None and not _is_library_file(file)
    name = (value if isinstance(value, type) else type(value)).__module__
    return name == "__main__" or name not in sys.modules or _is_user_defined(sys.modules[name])


def _is_library_file(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or file.startswith((_STANDARD_LIBRARY, _THIS_PACKAGE, "<frozen"))
