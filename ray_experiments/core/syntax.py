"""The syntax tree of a user's Python file, apart from how the file is documented."""

import ast
import warnings

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse_source(name: str, content: bytes) -> ast.Module | None:
    """Return the syntax tree of the file `name`, or None if it is not a valid Python file."""
    if not name.endswith(".py"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(content)
    except SyntaxError, ValueError:
        return None


def strip_docstrings(tree: ast.Module) -> ast.Module:
    """Remove a tree's docstrings, unless its code reads one, as a docopt script does."""
    if "__doc__" in collect_identifiers(tree):
        return tree
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
            if not node.body and not isinstance(node, ast.Module):
                node.body = [ast.Pass()]
    return tree


def collect_identifiers(tree: ast.AST) -> set[str]:
    """Return the name of every variable, attribute and definition in a tree."""
    fields = ("id", "attr", "name")
    values = (getattr(node, field, None) for node in ast.walk(tree) for field in fields)
    return {value for value in values if isinstance(value, str)}
