"""Generate and compile a kernel: the loop that runs a `Program` over one subtask's trajectory.

In the generated code, each value is a `lanes.py` vector that holds one group of instances, and
node k of the Program is the variable `nk`. A vector node is never stored whole: its element j is
recomputed in each loop over the features that needs it, which is faster.

A mark is a step at which the kernel records the error, and `move` is the index of a transition.
`driver.py` builds the arguments. The generated source determines the results, bit for bit.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numba.types import CPointer, float64, intp, uint32, void

from ray_experiments import jit
from ray_experiments.algos.td.program import REDUCTIONS, STEP_VECTORS, Program, Step

# Up to this feature count the error is unrolled, so that w can stay in registers.
UNROLLED_FEATURES = 16

# The kernel's arguments, by type. It adds its results to `sums` and `curves`, and fills `weights`.
INTEGER_SCALARS = ("groups", "marks", "first_final_mark", "blocks", "keep_weights")
FLOAT_SCALARS = ("first_error", "floor")
INDEX_ARRAYS = ("taken", "offsets", "stops", "columns", "block_ends")
FLOAT_ARRAYS = (
    *("parameters", "initial_weights", "features", "moves", "holds", "tails"),
    *("coefficients", "targets", "sums", "curves", "weights"),
)
ARGUMENTS = INTEGER_SCALARS + FLOAT_SCALARS + INDEX_ARRAYS + FLOAT_ARRAYS
_SIGNATURE = void(
    *[intp] * len(INTEGER_SCALARS),
    *[float64] * len(FLOAT_SCALARS),
    *[CPointer(uint32)] * len(INDEX_ARRAYS),
    *[CPointer(float64)] * len(FLOAT_ARRAYS),
)

_TEMPLATE = """\
from ray_experiments.algos.td.lanes import *


def kernel({arguments}):
    align_stack()
    zero = splat(0.0)
{allocate}
    for group in range(groups):
{initialise}
        error = splat(first_error)
        # The sums of the error over all steps, over the final ones, and since the last mark.
        total = final = zero
        k = 0
        for mark in range(marks):
            part = zero
            stop = stops[mark]
            while k < stop:
                part = add(part, multiply(splat(holds[k]), error))
                move, last_move = taken[2 * k], taken[2 * k + 1]
                x, next_x = offsets[2 * move], offsets[2 * move + 1]
                k += 1
{update}
                reload_constants()
                squares = splat(floor)
{error}
                error = sqrt(squares)
            if tails[mark] > 0.0:
                part = add(part, multiply(splat(tails[mark]), error))
            total = add(total, part)
            if mark >= first_final_mark:
                final = add(final, part)
            # 0 × total keeps a run that has overflowed from coming back.
            point = group * marks + mark
            store(curves, point, add(load(curves, point), add(error, multiply(zero, total))))
            if keep_weights:
                for j in range({size}):
                    store(weights, point * {size} + j, state0[j])
            elif none_finite(total):  # The whole group has diverged, so it can stop.
                for later in range(point + 1, (group + 1) * marks):
                    store(curves, later, total)
                break
        store(sums, 2 * group, add(load(sums, 2 * group), total))
        store(sums, 2 * group + 1, add(load(sums, 2 * group + 1), final))
"""

# The columns of the kernel's table `moves`, which has a row for each (state, action, next state).
TRANSITION_COLUMNS = ("reward", "next_gamma", "pi", "mu", "rho")
_PREVIOUS_STEP_COLUMNS = {
    "gamma": "next_gamma",
    "last_pi": "pi",
    "last_mu": "mu",
    "last_rho": "rho",
}
# Each reduction's operation and identity. Adding to −0 changes nothing, so LLVM drops that.
_FOLDS = {"sum": ("add", -0.0), "max": ("maximum", float("-inf"))}


@functools.cache
def compile_kernel(program: Program, feature_count: int, block_height: int) -> Callable[..., None]:
    """Compile the kernel for `feature_count` features and an ErrorForm of `block_height`.

    It takes ARGUMENTS by keyword. Arrays must be contiguous, and of the types in `_SIGNATURE`.
    """
    source = generate_kernel_source(program, feature_count, block_height)
    kernel = jit.compile_c_function(source, "kernel", _SIGNATURE, error_model="numpy")
    return functools.partial(_call_kernel, kernel)


def _call_kernel(kernel: Any, **arguments: Any) -> None:
    values = []
    for name, c_type in zip(ARGUMENTS, kernel.argtypes, strict=True):
        value = arguments[name]
        values.append(value.ctypes.data_as(c_type) if isinstance(value, np.ndarray) else value)
    kernel(*values)


def generate_kernel_source(program: Program, size: int, block_height: int) -> str:
    """Return the module source for `size` features and an ErrorForm of `block_height`."""
    vectors = [i for i, start in enumerate(program.initial) if start is None]
    error = (
        _emit_unrolled_error(size)
        if size <= UNROLLED_FEATURES
        else _emit_blocked_error(block_height)
    )
    return _TEMPLATE.format(
        arguments=", ".join(ARGUMENTS),
        size=size,
        allocate=_indent((f"state{i} = on_stack({size})" for i in vectors), 1),
        initialise=_indent(_emit_initialization(program, size), 2),
        update=_indent(_emit_update(program, size), 4),
        error=_indent(error, 4),
    )


def _indent(lines: Iterable[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def _emit_initialization(program: Program, size: int) -> Iterator[str]:
    """Emit code that loads a group's parameters and initializes its state variables."""
    count = len(program.parameters)
    for i in range(count):
        yield f"parameter{i} = load(parameters, group * {count} + {i})"
    for i, start in enumerate(program.initial):
        if start is not None:
            yield f"state{i} = {_format_constant(start)}"
    yield f"for j in range({size}):"
    yield "    state0[j] = splat(initial_weights[j])"
    for i, start in enumerate(program.initial):
        if start is None and i > 0:
            yield f"    state{i}[j] = {_format_constant(program.get_vector_start(i))}"


def _emit_unrolled_error(size: int) -> Iterator[str]:
    """Emit code that adds |Aw + targets|² to `squares`, for a triangular A."""
    yield from (f"w{j} = state0[{j}]" for j in range(size))
    for row in range(size):
        yield f"row = splat(targets[{row}])"
        for j in range(row, size):
            yield f"row = add(row, multiply(splat(coefficients[{row * size + j}]), w{j}))"
        yield "squares = add(squares, multiply(row, row))"


def _emit_blocked_error(height: int) -> Iterator[str]:
    """Emit code that adds |Aw + targets|² to `squares`, for A in blocks of `height` rows."""
    rows = range(height)
    yield "entry = 0"
    yield "for block in range(blocks):"
    yield from (f"    row{i} = splat(targets[{height} * block + {i}])" for i in rows)
    yield "    while entry < block_ends[block]:"
    yield "        weight = state0[columns[entry]]"
    for i in rows:
        coefficient = f"splat(coefficients[{height} * entry + {i}])"
        yield f"        row{i} = add(row{i}, multiply({coefficient}, weight))"
    yield "        entry += 1"
    yield from (f"    squares = add(squares, multiply(row{i}, row{i}))" for i in rows)


def _emit_update(program: Program, size: int) -> Iterator[str]:
    """Emit a loop over the features for each level of nested reductions, and one for the state."""
    used = _list_dependencies(program, program.results, through_scalars=True)
    levels: dict[int, int] = {}
    for node in used:
        levels[node] = max((levels[i] for i in program.get_inputs(node)), default=0)
        if program.get_operation(node) in REDUCTIONS:
            levels[node] += 1

    for level in range(max(levels.values()) + 1):
        scalars = [n for n in used if levels[n] == level and not program.is_vector[n]]
        reductions = [node for node in scalars if program.get_operation(node) in REDUCTIONS]
        if reductions:
            yield from _emit_reductions(program, reductions, size)
        yield from (_format_assignment(program, node) for node in scalars if node not in reductions)

    vectors = {i: node for i, node in enumerate(program.results) if program.is_vector[node]}
    writes = [f"state{i}[j] = n{node}" for i, node in vectors.items()]
    yield from _emit_feature_loop(program, vectors.values(), writes, size)
    yield from (f"state{i} = n{n}" for i, n in enumerate(program.results) if i not in vectors)


def _format_constant(value: float) -> str:
    """Return the source of a vector with `value` in every lane."""
    special_values = {"inf": "1e999", "-inf": "-1e999", "nan": "1e999 * 0.0"}
    return f"splat({special_values.get(repr(value), repr(value))})"


def _emit_reductions(program: Program, reductions: list[int], size: int) -> Iterator[str]:
    """Emit one loop that computes all `reductions`."""
    vectors, folds = [], []
    for node in reductions:
        operation, identity = _FOLDS[program.get_operation(node)]
        [vector] = program.get_inputs(node)
        yield f"n{node} = {_format_constant(identity)}"
        vectors.append(vector)
        folds.append(f"n{node} = {operation}(n{node}, n{vector})")
    yield from _emit_feature_loop(program, vectors, folds, size)


def _emit_feature_loop(
    program: Program, vectors: Iterable[int], statements: list[str], size: int
) -> Iterator[str]:
    """Emit a loop that computes element j of `vectors`, and then runs `statements`."""
    yield f"for j in range({size}):"
    for node in _list_dependencies(program, vectors, through_scalars=False):
        yield f"    {_format_assignment(program, node)}"
    for line in statements:
        yield f"    {line}"


def _list_dependencies(program: Program, roots: Iterable[int], through_scalars: bool) -> list[int]:
    """List `roots` and the nodes that they depend on: only vectors, unless `through_scalars`."""
    nodes = set(roots)
    for node in reversed(range(len(program.nodes))):
        if node in nodes:
            nodes.update(
                i for i in program.get_inputs(node) if through_scalars or program.is_vector[i]
            )
    return sorted(nodes)


def _format_assignment(program: Program, node: int) -> str:
    match program.nodes[node]:
        case "constant", text:
            value = _format_constant(float(text))
        case "parameter", index:
            value = f"parameter{index}"
        case "state", index:
            value = f"state{index}[j]" if program.is_vector[node] else f"state{index}"
        case "step", index:
            value = f"splat({_format_step_field(Step._fields[index])})"
        case operation, *inputs:
            value = f"{operation}({', '.join(f'n{i}' for i in inputs)})"
    return f"n{node} = {value}"


def _format_step_field(name: str) -> str:
    """Return the source of a Step field. `x` and `next_x` are row offsets into `features`."""
    if name in STEP_VECTORS:
        return f"features[{name} + j]"
    row = "last_move" if name in _PREVIOUS_STEP_COLUMNS else "move"
    column = TRANSITION_COLUMNS.index(_PREVIOUS_STEP_COLUMNS.get(name, name))
    return f"moves[{len(TRANSITION_COLUMNS)} * {row} + {column}]"
