"""Finds the statements of a Python file on which one of its functions depends.

Comments, docstrings, layout and the definitions that the function never reaches do not count.
Whatever is in doubt does: any top-level statement that might have a side effect, and the whole file
if the code looks names up as text.
"""

import ast
import builtins
import dis
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ray_experiments.core.syntax import DEFINITIONS, collect_identifiers, strip_docstrings
from ray_experiments.provenance.fingerprints import iterate_global_names
from ray_experiments.provenance.importing import get_top_level

TOP_LEVEL = "top-level code"

_IMPORTS = (ast.Import, ast.ImportFrom)
_STORES = ("STORE_NAME", "STORE_GLOBAL")
_LOOKS_UP_NAMES = {"globals", "locals", "vars", "eval", "exec", "__import__"}
_INTROSPECTS = {"__globals__", "f_globals", "__subclasses__", "getmembers", "getmodule"}
# Importing these, subclassing their classes and using their decorators registers nothing by which
# other code could find a definition.
_INERT_LIBRARIES = {
    *("flax", "gymnasium", "jax", "numba", "numpy", "pydantic", "ray_experiments", "torch"),
    *sys.stdlib_module_names,
}
# Calls with which grids and studies are written. They change nothing else.
_PURE_CALLS = {
    *("dict", "list", "tuple", "set", "range", "zip", "sorted", "round", "len", "min", "max"),
    *(
        "int",
        "float",
        "str",
        "abs",
        "pow",
        "sqrt",
        "exp",
        "log",
        "product",
        "Path",
        "tolist",
        "field",
    ),
    *("array", "arange", "linspace", "logspace", "geomspace"),
}


@dataclass(frozen=True, eq=False)
class Statement:
    """One top-level statement, with the global names that it gives a value and that it reads."""

    node: ast.stmt
    binds: frozenset[str]
    uses: frozenset[str]

    @property
    def text(self) -> str:
        return ast.unparse(self.node)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, _IMPORTS)


def find_reached_statements(
    tree: ast.Module, name: str, other_trees: Iterable[ast.Module] = ()
) -> list[Statement]:
    """Return the statements that may affect the function called `name`, in the file's order.

    `other_trees` are the user's modules that the file imports, which may inspect it too.
    """
    statements = [_parse_statement(node) for node in _iterate_top_level_nodes(tree)]
    inert_imports = [x for x in statements if x.is_import and _is_inert_import(x.node)]
    inert_names = set(dir(builtins)).union(*(statement.binds for statement in inert_imports))
    inert_names = inert_names.difference(*(x.binds for x in statements if x not in inert_imports))
    reached = {x for x in statements if _can_have_effect(x.node, inert_names)}
    names = {name}
    while True:
        names |= {used for item in reached for used in item.uses}
        more = {item for item in statements if item.binds & names} - reached
        if not more:
            break
        reached |= more
    trees = [*(statement.node for statement in reached), *other_trees]
    if names & _LOOKS_UP_NAMES or any(map(_can_introspect, trees)):
        return statements
    return [item for item in statements if item in reached]


def group_statements(statements: list[Statement]) -> dict[str, str]:
    """Return the statements' text, grouped under the names that they define."""
    parts: dict[str, str] = {}
    for statement in statements:
        name = ", ".join(sorted(statement.binds)) or TOP_LEVEL
        parts[name] = parts.get(name, "") + statement.text + "\n"
    # Definitions may be moved about, but the order of other statements can matter.
    in_order = [item for item in statements if not isinstance(item.node, DEFINITIONS + _IMPORTS)]
    if len(in_order) > 1:
        parts[TOP_LEVEL] = parts.get(TOP_LEVEL, "") + str([sorted(s.binds) for s in in_order])
    return parts


def _iterate_top_level_nodes(tree: ast.Module) -> Iterator[ast.stmt]:
    """Return what runs on import. Each imported name gets a statement of its own."""
    for node in strip_docstrings(tree).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from node.orelse
        elif isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        else:
            yield node


def _parse_statement(node: ast.stmt) -> Statement:
    """Find the global names that a statement sets and read, with Python's own compiler."""
    code = compile(ast.unparse(node), "<statement>", "exec", dont_inherit=True)
    binds = {step.argval for step in dis.get_instructions(code) if step.opname in _STORES}
    binds -= {"__annotate__", "__conditional_annotations__"}  # Every annotated statement sets them.
    return Statement(node, frozenset(binds), frozenset(iterate_global_names(code)))


def _is_inert_import(node: ast.stmt) -> bool:
    assert isinstance(node, _IMPORTS)
    if isinstance(node, ast.Import):
        return get_top_level(node.names[0].name) in _INERT_LIBRARIES
    is_named = not node.level and node.names[0].name != "*" and node.module != "__future__"
    return is_named and get_top_level(node.module or "") in _INERT_LIBRARIES


def _can_introspect(tree: ast.AST) -> bool:
    """Return whether code may find a definition without naming it."""
    identifiers = collect_identifiers(tree)
    return bool(identifiers & _INTROSPECTS) or {"sys", "modules"} <= identifiers


def _can_have_effect(node: ast.AST, inert_names: set[str]) -> bool:
    """Return whether running a statement may do more than give its own names a value.

    `inert_names` are the built-in names, and those imported from _INERT_LIBRARIES.
    """
    if isinstance(node, _IMPORTS):
        return not _is_inert_import(node)
    if isinstance(node, DEFINITIONS):
        # A decorator, base class or metaclass may put the definition in a registry.
        hooks = [*node.decorator_list, *getattr(node, "bases", []), *getattr(node, "keywords", [])]
        for hook in hooks:
            names = {inner.id for inner in ast.walk(hook) if isinstance(inner, ast.Name)}
            if names - inert_names or "regist" in ast.unparse(hook).lower():
                return True
        executed = node.body if isinstance(node, ast.ClassDef) else [node.args]
        return any(_can_have_effect(inner, inert_names) for inner in executed)
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Pass | ast.arguments):
        return True
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.ctx, ast.Store):
            return True
        if isinstance(inner, ast.Call):
            called = ast.unparse(inner.func)
            root, last = re.split(r"\W", called)[0], called.rpartition(".")[2]
            if root not in inert_names or last not in _PURE_CALLS:
                return True
    return False
