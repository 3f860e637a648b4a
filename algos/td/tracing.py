"""Trace a rule into a `Program` by calling it on symbols, as its signature declares them."""

import builtins
import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import annotationlib
import numpy as np

from ray_experiments.algos.td.program import STEP_VECTORS, Program, Step
from ray_experiments.algos.td.symbols import (
    BUFFER_MESSAGE,
    MATRIX_MESSAGE,
    STATE_MESSAGE,
    Graph,
    Symbol,
    locate_errors,
)
from ray_experiments.errors import InputError, make_unknown_name_error

MAX_STATE_VARIABLES = 16  # A kernel keeps them on the stack.

Rule = Callable[..., Any]


class StateVariable(NamedTuple):
    """A scalar with the initial value `start`, or a vector filled with it."""

    is_vector: bool
    start: float


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if annotations use names imported under TYPE_CHECKING."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def get_declared_parameters(rule: Rule) -> dict[str, float | None]:
    """Map each keyword-only argument of `rule` to its default, or to None if it has none."""
    return {
        name: None if argument.default is argument.empty else _parse_default(name, argument.default)
        for name, argument in read_signature(rule).parameters.items()
        if argument.kind is argument.KEYWORD_ONLY
    }


def get_declared_state(rule: Rule) -> dict[str, StateVariable]:
    """Return the state variables of `rule`: its positional arguments after the step, w first.

    An argument without a default is a zero vector, and one with a numeric default is a scalar.
    `infer_state_variables` may then promote that scalar to a vector.
    """
    arguments = read_signature(rule).parameters.values()
    positional = [argument for argument in arguments if argument.kind is not argument.KEYWORD_ONLY][
        1:
    ]
    if (
        not positional
        or positional[0].name != "w"
        or _parse_state_variable(positional[0]) != (True, 0)
    ):
        raise InputError("a rule's arguments must begin with (step, w, ...)")
    if len(positional) > MAX_STATE_VARIABLES:
        raise InputError(f"the rule is past the limit of {MAX_STATE_VARIABLES} state variables")
    return {argument.name: _parse_state_variable(argument) for argument in positional}


def _parse_state_variable(argument: inspect.Parameter) -> StateVariable:
    name, default = argument.name, argument.default
    if default is argument.empty:
        return StateVariable(is_vector=True, start=0.0)
    if isinstance(default, np.ndarray) and default.ndim == 1:
        if len(np.unique(default)) != 1:
            raise InputError(f"{name} must start with the same number for every feature")
        return StateVariable(is_vector=True, start=float(default[0]))
    return StateVariable(is_vector=False, start=_parse_default(name, default))


def _parse_default(name: str, default: Any) -> float:
    if isinstance(default, numbers.Real | np.bool_):
        return float(default)
    if isinstance(default, np.ndarray) and default.ndim > 1:
        raise InputError(f"{name}: {MATRIX_MESSAGE}")
    if isinstance(default, Collection) and not isinstance(default, str):
        raise InputError(f"{name}: {BUFFER_MESSAGE}")
    raise InputError(f"the default of {name} must be a number, not {default!r}. {STATE_MESSAGE}")


def trace_rule(rule: Rule) -> Program:
    """Return `rule` as a Program, or raise an InputError that names its file and line.

    The Program is correct only for a pure function, which `purity.trace_pure_rule` verifies.
    """
    if not inspect.isfunction(rule):
        raise InputError(f"a rule must be a function, not {rule!r}")
    with locate_errors(rule):
        state = infer_state_variables(rule)
        graph = Graph(shapes_known=True)
        results = _call_on_symbols(rule, graph, state)
        for name, variable in state.items():
            if variable.is_vector and not results[name].is_vector:
                raise InputError(
                    f"{name} is a vector but the rule returns a scalar. Declare a scalar as "
                    f"`{name}=0.0`, and a vector with no default"
                )
        variables = list(state.values())
        return Program(
            nodes=tuple(graph.node_indices),
            initial=tuple(None if variable.is_vector else variable.start for variable in variables),
            results=tuple(symbol.node_index for symbol in results.values()),
            parameters=tuple(get_declared_parameters(rule)),
            vector_starts=tuple(
                (index, variable.start)
                for index, variable in enumerate(variables)
                if variable.is_vector and variable.start != 0
            ),
        )


def infer_state_variables(rule: Rule) -> dict[str, StateVariable]:
    """Return the declared state, with each scalar that `rule` returns as a vector promoted."""
    state = get_declared_state(rule)
    while True:
        scalars = [name for name, variable in state.items() if not variable.is_vector]
        if not scalars:
            return state
        with suppress_output():
            results = _call_on_symbols(rule, Graph(shapes_known=False), state)
        promoted = [name for name in scalars if results[name].is_vector]
        if not promoted:
            return state
        for name in promoted:
            state[name] = StateVariable(is_vector=True, start=state[name].start)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Disable `breakpoint`, and `print` to standard output, inside the block."""
    original_print, original_hook = builtins.print, sys.breakpointhook

    # Redirecting the stream would also hide the prompt of a debugger, which passes `file`.
    def print_to_file_only(*values: Any, file: Any = None, **options: Any) -> None:
        if file is not None:
            original_print(*values, file=file, **options)

    builtins.print, sys.breakpointhook = print_to_file_only, lambda *_, **__: None
    try:
        yield
    finally:
        builtins.print, sys.breakpointhook = original_print, original_hook


def _call_on_symbols(
    rule: Rule, graph: Graph, state: dict[str, StateVariable]
) -> dict[str, Symbol]:
    """Call `rule` on new symbols in `graph`, and return each state variable's new value."""
    step = [graph.add(("step", i), name in STEP_VECTORS) for i, name in enumerate(Step._fields)]
    old_state = [
        graph.add(("state", i), variable.is_vector) for i, variable in enumerate(state.values())
    ]
    parameters = {
        name: graph.add(("parameter", i), is_vector=False)
        for i, name in enumerate(get_declared_parameters(rule))
    }
    returned = rule(Step(*step), *old_state, **parameters)
    _check_returned_names(returned, state)
    return {name: graph.to_symbol(returned[name]) for name in state}


def _check_returned_names(returned: Any, state: dict[str, StateVariable]) -> None:
    if not isinstance(returned, Mapping):
        raise InputError('a rule must return its new state, such as {"w": w, "z": z}')
    for name in returned:
        if name not in state:
            raise make_unknown_name_error("state variable", name, state)
    for name in state:
        if name not in returned:
            raise InputError(
                f"the rule does not return {name!r}. If it is a parameter, put it after a `*`"
            )
