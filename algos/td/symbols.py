"""Symbolic scalars and vectors that record a rule's operations, and reject unsupported ones."""

import math
import numbers
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from ray_experiments.algos.td.program import ELEMENTWISE, REDUCTIONS, Node
from ray_experiments.errors import InputError

SUPPORTED_MESSAGE = (
    "A rule may use arithmetic, comparisons, @, and NumPy's dot, sum, max, min, linalg.norm, "
    "minimum, maximum, clip, abs, sign, sqrt, exp, log, tanh and where"
)
STATE_MESSAGE = (
    "State belongs in the rule's arguments: add a vector as `z` or a scalar as `n=0.0` before "
    "the `*`, and return it"
)
BRANCH_MESSAGE = (
    "a rule cannot branch on a value, as `if`, `and`, `or` and Python's min and max do. "
    "Use np.where(condition, a, b), &, |, np.minimum or np.maximum"
)
MATRIX_MESSAGE = (
    "a rule cannot make or keep a matrix, as LSTD would. It has only scalars, and vectors with "
    "one number for each feature. For np.outer(a, b) @ c, write a * (b @ c)"
)
BUFFER_MESSAGE = (
    f"a rule cannot keep a list or a buffer of earlier steps. {STATE_MESSAGE}. An eligibility "
    "trace does the work of an n-step buffer"
)
COUNT_MESSAGE = (
    "a rule cannot count with a parameter or a value, as range(n) does, since all instances share "
    "one compiled loop. Write the count as a plain number, as in range(3)"
)
CONVERSION_MESSAGE = (
    "a rule cannot turn a value into a Python number, as float() and the math module do. "
    "Use NumPy's functions, such as np.sqrt"
)
LENGTH_MESSAGE = (
    "a rule cannot ask for a vector's length or shape. A plain number stands for that number in "
    "every feature, and a vector of state is declared as an argument"
)
INDEXING_MESSAGE = (
    "a rule cannot index a vector or loop over it, as Python's sum and max do. Work on whole "
    "vectors, with np.sum, np.max or np.where"
)
ARRAY_MESSAGE = (
    "a rule cannot make or use an array of its own. Its vectors are step.x, step.next_x, its "
    "arguments and whatever it computes from them. A plain number serves for every feature"
)

_NAMES_BY_MESSAGE = {
    MATRIX_MESSAGE: ("outer", "diag", "kron", "inv", "pinv", "solve", "reshape", "transpose", "T"),
    BUFFER_MESSAGE: ("append", "concatenate", "stack", "vstack", "hstack", "roll", "insert", "pop"),
    LENGTH_MESSAGE: ("shape", "size", "ndim", "zeros_like", "ones_like", "full_like"),
}

MAX_OPERATIONS = 2000


class UnsupportedAttributeError(InputError, AttributeError):
    """An unsupported array attribute. It is an AttributeError, so `hasattr` still works."""


def make_unsupported_error(name: str, keywords: Sequence[str] = ()) -> InputError:
    """Return the error for NumPy function or array attribute `name`, called with `keywords`."""
    for message, names in _NAMES_BY_MESSAGE.items():
        if name in names:
            return InputError(message)
    if keywords:
        name = f"{name} with {', '.join(keywords)}"
    return InputError(f"{name} is not supported here. {SUPPORTED_MESSAGE}")


def _make_operand_error(value: Any) -> InputError:
    """Return the error for a `value` that is neither a number nor a `Symbol`."""
    if isinstance(value, np.ndarray):
        return InputError(MATRIX_MESSAGE if value.ndim > 1 else ARRAY_MESSAGE)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return InputError(BUFFER_MESSAGE)
    return InputError(f"a rule can use numbers, but not a {type(value).__name__}")


def make_impurity_error(evidence: str) -> InputError:
    """Return the error for a rule whose result depends on more than its arguments."""
    return InputError(
        f"a rule must be a pure function of its arguments, but {evidence}. It is called once and "
        f"then compiled, so nothing else can change from step to step. {STATE_MESSAGE}"
    )


@contextmanager
def locate_errors(rule: Callable[..., Any]) -> Iterator[None]:
    """Convert any exception to an InputError that names the failing file and line of `rule`."""
    try:
        yield
    except Exception as error:
        file, line = rule.__code__.co_filename, rule.__code__.co_firstlineno
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == file and frame.lineno:
                line = frame.lineno
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{file}, line {line}: {cause}") from error


class Graph:
    """The expression graph that one call of a rule has recorded so far.

    Attributes:
        node_indices: Each node's index. An expression that is computed twice is one node.
        shapes_known: Whether it is known which state variables are vectors. Until then, a scalar
            is accepted where a vector is required.
    """

    def __init__(self, shapes_known: bool) -> None:
        self.node_indices: dict[Node, int] = {}
        self.shapes_known = shapes_known

    def add(self, node: Node, is_vector: bool) -> "Symbol":
        if len(self.node_indices) > MAX_OPERATIONS:
            raise InputError(f"the rule is past the limit of {MAX_OPERATIONS:,} operations")
        return Symbol(self, self.node_indices.setdefault(node, len(self.node_indices)), is_vector)

    def to_symbol(self, value: Any) -> "Symbol":
        """Convert `value` to a symbol of this graph."""
        if isinstance(value, Symbol):
            if value.graph is not self:
                raise make_impurity_error("it uses a value that it kept from an earlier call")
            return value
        if not isinstance(value, numbers.Real | np.bool_):
            raise _make_operand_error(value)
        return self.add(("constant", repr(float(value))), is_vector=False)

    def apply(self, operation: str, *operands: Any) -> "Symbol":
        """Record `operation`, which is one of a Program's primitives."""
        symbols = [self.to_symbol(operand) for operand in operands]
        is_vector = operation not in REDUCTIONS and any(symbol.is_vector for symbol in symbols)
        return self.add((operation, *(symbol.node_index for symbol in symbols)), is_vector)

    def call(self, name: str, *operands: Any) -> "Symbol":
        """Record the NumPy function `name` in terms of a Program's primitives."""
        match name, operands:
            case (("matmul" | "dot" | "inner"), (a, b)):
                both_vectors = self.to_symbol(a).is_vector and self.to_symbol(b).is_vector
                if self.shapes_known and not both_vectors:
                    raise InputError("a dot product needs two vectors; use * for scalars")
                return self.apply("sum", a * b)
            case "sum", (a,):
                return self.apply("sum", a) if self.to_symbol(a).is_vector else a
            case (("max" | "amax"), (a,)):
                return self.apply("max", a) if self.to_symbol(a).is_vector else a
            case (("min" | "amin"), (a,)):
                return -self.call("max", -a)
            case "norm", ((a,) | (a, None) | (a, 2)):
                return self.apply("sqrt", self.call("sum", a * a))
            case "norm", (a, 1):
                return self.call("sum", abs(a))
            case "norm", (a, math.inf):
                return self.call("max", abs(a))
            case "greater", (a, b):
                return self.apply("less", b, a)
            case "greater_equal", (a, b):
                return self.apply("less_equal", b, a)
            case "power", (a, int() | float() as exponent) if exponent == 2:
                return a * a
            case "square", (a,):
                return a * a
            case (("positive" | "copy"), (a,)):
                return 1 * a
            case "clip", (a, low, high):
                return self.apply("minimum", self.apply("maximum", a, low), high)
            case (("logical_and" | "bitwise_and"), (a, b)):
                return self.apply("minimum", a != 0, b != 0)
            case (("logical_or" | "bitwise_or"), (a, b)):
                return self.apply("maximum", a != 0, b != 0)
            case (("logical_not" | "invert"), (a,)):
                return a == 0
        if name not in ELEMENTWISE or (name == "where" and len(operands) != 3):
            raise make_unsupported_error(name)
        return self.apply(name, *operands)


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic scalar or vector: the node at `node_index` in `graph`.

    NumPy dispatches its operators and functions to `__array_ufunc__` and `__array_function__`.
    """

    def __init__(self, graph: Graph, node_index: int, is_vector: bool) -> None:
        self.graph, self.node_index, self.is_vector = graph, node_index, is_vector

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> "Symbol":
        if method == "outer":
            raise InputError(MATRIX_MESSAGE)
        if method != "__call__" or options:
            raise make_unsupported_error(f"this use of {ufunc.__name__}")
        result = self.graph.call(ufunc.__name__, *operands)
        if out is None:
            return result
        # As in NumPy, `w += ...` changes a vector under all its names, but makes a new scalar.
        target = self.graph.to_symbol(out[0])
        if not target.is_vector:
            return result
        target.node_index = result.node_index
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Symbol":
        if function is np.linalg.norm and list(kwargs) == ["ord"]:
            return self.graph.call("norm", *args, kwargs["ord"])
        if kwargs:
            raise make_unsupported_error(function.__name__, keywords=list(kwargs))
        return self.graph.call(function.__name__, *args)

    def dot(self, other: "Symbol") -> "Symbol":
        return self.graph.call("dot", self, other)

    def sum(self) -> "Symbol":
        return self.graph.call("sum", self)

    def max(self) -> "Symbol":
        return self.graph.call("max", self)

    def min(self) -> "Symbol":
        return self.graph.call("min", self)

    def copy(self) -> "Symbol":
        return self.graph.call("copy", self)

    def __repr__(self) -> str:
        return "<vector>" if self.is_vector else "<scalar>"

    def __format__(self, _: str) -> str:
        return repr(self)

    # The remaining methods reject operations that need a concrete value or length.

    def __bool__(self) -> NoReturn:
        raise InputError(BRANCH_MESSAGE)

    def __index__(self) -> NoReturn:
        raise InputError(COUNT_MESSAGE)

    def __float__(self) -> NoReturn:
        raise InputError(CONVERSION_MESSAGE)

    def __len__(self) -> NoReturn:
        raise InputError(LENGTH_MESSAGE)

    def __iter__(self) -> NoReturn:
        raise InputError(INDEXING_MESSAGE)

    def __getitem__(self, index: Any) -> NoReturn:
        adds_an_axis = index is None or isinstance(index, tuple)
        raise InputError(MATRIX_MESSAGE if adds_an_axis else INDEXING_MESSAGE)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InputError(INDEXING_MESSAGE)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(ARRAY_MESSAGE)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedAttributeError(str(make_unsupported_error(name)))
