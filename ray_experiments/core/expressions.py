"""Expressions over parameters, for derived values and constraints. simpleeval evaluates them."""

import ast
import functools
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import simpleeval
from pydantic import BaseModel, ConfigDict

from ray_experiments.errors import InputError

MAX_EXPRESSION_LENGTH = 500
LITERALS = {"true": True, "false": False, "null": None}  # as YAML spells them

_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ALLOWED_NODES: tuple[Any, ...] = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.IfExp),
    *(ast.BinOp, *_ARITHMETIC, ast.UnaryOp, ast.UAdd, ast.USub, ast.Not),
    *(ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.In, ast.NotIn),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_SYNTAX_HINTS = {
    ast.Call: "a function call is not allowed",
    ast.BitXor: "^ is not allowed; write a power with **",
    ast.LShift: "a shift is not allowed; write a power with **",
    ast.RShift: "a shift is not allowed; write a power with **",
}


class InactiveParameterError(Exception):
    """An expression needs the value of a parameter that is inactive."""


class Expression(BaseModel):
    """An expression whose names have been resolved.

    Attributes:
        names: For each name as `text` spells it, the parameter that it means.
    """

    model_config = ConfigDict(frozen=True)

    text: str
    names: dict[str, str]

    def evaluate(self, point: Mapping[str, Any]) -> Any:
        """Return the value at `point`. Raise InactiveParameterError if it lacks a needed name."""

        def get_value(node: ast.Name) -> Any:
            if self.names[node.id] not in point:
                raise InactiveParameterError(node.id)
            return point[self.names[node.id]]

        evaluator = _get_evaluator(threading.get_ident())
        evaluator.names = get_value
        try:
            return evaluator.eval(self.text, _parse_expression(self.text))
        except (ArithmeticError, TypeError, ValueError) as error:
            cause = "the result is too large" if isinstance(error, OverflowError) else error
            raise InputError(f"{self.format_at(point)}: {cause}") from None

    def format_at(self, point: Mapping[str, Any]) -> str:
        """Format the text with its parameters' values at `point`, for an error message."""
        values = [f"{name}={point[name]!r:.40}" for name in self.names.values() if name in point]
        return f"`{self.text}`" + (f" at {', '.join(values)}" if values else "")


def list_expression_names(text: str) -> list[str]:
    """Return the names in `text`, each once. Raise an InputError for unsupported syntax."""
    nodes = ast.walk(_parse_expression(text))
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))


class _NameNormalizer(ast.NodeTransformer):
    """Turns `optim.lr` into one name, and YAML's literals into constants."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        parent = self.visit(node.value)
        return ast.Name(f"{parent.id}.{node.attr}") if isinstance(parent, ast.Name) else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(LITERALS[node.id]) if node.id in LITERALS else node


@functools.lru_cache(maxsize=1024)
def _parse_expression(text: str) -> ast.expr:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"an expression is past the limit of {MAX_EXPRESSION_LENGTH} characters")
    source = re.sub(r"""(?<![\w'"])lambda(?![\w'"])""", "λ", " ".join(text.splitlines()).strip())
    try:
        tree = _NameNormalizer().visit(ast.parse(source, mode="eval").body)
    except RecursionError, MemoryError:
        raise InputError("the expression is nested too deeply") from None
    except (SyntaxError, ValueError) as error:
        hint = ". Compare with ==" if re.search(r"(?<![=!<>])=(?!=)", text) else ""
        raise InputError(f"`{text}` is not an expression: {error.args[0]}{hint}") from None
    for node in ast.walk(tree):
        if not isinstance(node, _ALLOWED_NODES):
            hint = _SYNTAX_HINTS.get(type(node), f"{type(node).__name__} is not allowed")
            raise InputError(
                f"`{text}`: {hint}. An expression has arithmetic (+ - * / // % **), comparisons, "
                "in, and, or, not, and `A if CONDITION else B`"
            )
    return tree


def _apply_arithmetic(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply a binary operator to two numbers, in bounded time and memory."""
    for operand in (left, right):
        if not isinstance(operand, int | float):
            raise TypeError(f"arithmetic needs numbers, not {operand!r:.40}")
    if function is operator.pow:
        # Unlike an integer power, this overflows at once. It also rejects a complex result.
        math.pow(left, right)
    result = function(left, right)
    if abs(result) > sys.float_info.max and math.isfinite(left) and math.isfinite(right):
        raise OverflowError
    return result


@functools.lru_cache
def _get_evaluator(thread_id: int) -> simpleeval.EvalWithCompoundTypes:
    """Return a thread's evaluator. Creating one costs much more than an evaluation."""
    arithmetic = {
        node_type: functools.partial(_apply_arithmetic, function)
        for node_type, function in _ARITHMETIC.items()
    }
    evaluator = simpleeval.EvalWithCompoundTypes(simpleeval.DEFAULT_OPERATORS | arithmetic)
    evaluator.functions = {}
    return evaluator
