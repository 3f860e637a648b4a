"""Parsing of filters, such as `≤ 2^-6` or `TD, GTD`, and matching of a column's cells.

`filters.js` implements the same grammar for the page, and a test checks that the two agree.

    a value       as it is shown; a number also as 0.015625, 2^-6, 2**-6, 1/64 or 50%
    bounds        <0.1   ≥ 2^-8   >0.1 <0.5            =< and => are read as <= and >=
    a range       0.1..0.5   0.1 to 0.5   0.1–0.5      both ends are included
    either        TD, GTD   0, 0.9..1
    all but       != 0   ≠ TD, GTD
"""

import math
import operator
import re
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import DIGITS, SUPERSCRIPTS, format_value
from ray_experiments.errors import InputError

# A number matches the column's nearest value within this relative tolerance (six digits).
MATCH_TOLERANCE = 1e-5

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATOR_ALIASES = str.maketrans({"≤": "<=", "≥": ">=", "≠": "!=", "−": "-"})
_VALUE_ALIASES = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}
_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


def match_filter(column: pd.Series, text: str, is_measured: bool = False) -> np.ndarray:
    """Return whether each cell matches the filter `text`. Raise InputError if it is invalid.

    Args:
        is_measured: The column holds results, not parameters. A bound is then exact, whereas a
            bound on a parameter stands for the value within `MATCH_TOLERANCE` of it.
    """
    hashable = column.map(format_value) if column.dtype == object else column
    codes, _ = pd.factorize(hashable, use_na_sentinel=False)
    first_indices = np.unique(codes, return_index=True)[1]
    values = _ColumnValues(column.iloc[first_indices].tolist(), is_measured)
    return values.match(text.strip())[codes]


def is_restriction(text: str) -> bool:
    """Return whether the filter `text` excludes values (`<`, `>`, `!=`) or names them."""
    return _normalize_operators(text).startswith(("<", ">", "!="))


def parse_number(text: str) -> float | None:
    """Parse `text` as a number, or return None."""
    text = re.sub(r"[\s_]", "", text.lower()).replace("−", "-").replace("**", "^")
    text = re.sub(f"([{SUPERSCRIPTS}]+)", r"^\1", text)
    text = text.translate(str.maketrans(SUPERSCRIPTS, DIGITS))
    if re.fullmatch(r"[-+]?(∞|\.?inf|infinity)", text):
        return -math.inf if text.startswith("-") else math.inf
    if re.fullmatch(f"{_DECIMAL}%", text):
        return float(text[:-1]) / 100
    match = re.fullmatch(rf"({_DECIMAL})(?:([/^])\(?({_DECIMAL})\)?)?", text)
    if match is None:
        return None
    first, sign, second = match.groups()
    try:
        if sign == "/":
            return float(first) / float(second)
        return math.pow(float(first), float(second or 1))
    except ZeroDivisionError, OverflowError, ValueError:
        return None


def split_at_commas(text: str) -> list[str]:
    """Split `text` at the commas outside brackets and quotes."""
    parts, depth, quoted = [""], 0, False
    for character in text:
        if character == '"':
            quoted = not quoted
        elif character in "[{(" and not quoted:
            depth += 1
        elif character in "]})" and not quoted:
            depth -= 1
        if character == "," and depth == 0 and not quoted:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


class _ColumnValues:
    """A column's distinct values, as formatted text and as numbers (NaN if not numeric)."""

    def __init__(self, values: list[Any], is_measured: bool) -> None:
        self.is_measured = is_measured
        self.texts = np.array([format_value(value) for value in values], object)
        self.normalized_texts = np.array([_normalize_text(text) for text in self.texts], object)
        self.numbers = np.array([_to_number(value) for value in values], float)

    def match(self, text: str) -> np.ndarray:
        if (self.texts == text).any():
            return self.texts == text
        if negated := re.fullmatch(r"(?:!=|≠)(.+)", text):
            return ~self.match(negated[1].strip())
        return np.logical_or.reduce([self._match_clause(part) for part in split_at_commas(text)])

    def _match_clause(self, clause: str) -> np.ndarray:
        for literal in (clause, clause.removeprefix("=")):  # `=<pad>` may name the value `<pad>`.
            if (self.texts == literal).any():
                return self.texts == literal
        text = _normalize_operators(clause)
        if (number := parse_number(text)) is not None and (
            matches := self._match_number(number)
        ).any():
            return matches
        value = _normalize_text(clause.lstrip("=")).replace("−", "-")
        for spelling in (value, _VALUE_ALIASES.get(value)):
            if (self.normalized_texts == spelling).any():
                return self.normalized_texts == spelling
        if bounds := _parse_bounds(text):
            if not self.is_measured:
                bounds = [(sign, self._find_nearest(bound)) for sign, bound in bounds]
            tests = [_COMPARISONS[sign](self.numbers, bound) for sign, bound in bounds]
            return np.logical_and.reduce(tests)
        if number is not None:
            return np.zeros(len(self.texts), bool)
        raise InputError(f"{clause!r} is not one of its values, a number, a bound or a range")

    def _match_number(self, number: float) -> np.ndarray:
        return self.numbers == self._find_nearest(number)

    def _find_nearest(self, number: float) -> float:
        close = self.numbers[np.isclose(self.numbers, number, rtol=MATCH_TOLERANCE, atol=0)]
        is_exact = number.is_integer() or math.isinf(number)
        if is_exact or len(close) == 0:
            return number
        return float(close[np.abs(close - number).argmin()])


def _normalize_operators(text: str) -> str:
    """Rewrite `≤` and `=<` as `<=`, likewise other operators, and drop a leading `=`."""
    text = re.sub(r"=+([<>])=?", r"\1=", text.translate(_OPERATOR_ALIASES))
    return text.strip().lstrip("=").strip()


def _parse_bounds(text: str) -> list[tuple[str, float]]:
    """Parse a range or a series of bounds as (operator, number) pairs, or return []."""
    ends = re.split(r"\.\.+|…|–|\bto\b|(?<=\d)\s*-\s*(?=[\d.])", text)
    if text.startswith(("<", ">")):
        raw_bounds = re.findall(r"([<>]=?)([^<>]*)", text)
    elif len(ends) == 2:
        raw_bounds = [(">=", ends[0]), ("<=", ends[1])]
    else:
        return []
    bounds = []
    for sign, bound in raw_bounds:
        if (number := parse_number(bound)) is None:
            return []
        bounds.append((sign, number))
    return bounds


def _to_number(value: Any) -> float:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return float(value) if is_number else math.nan


def _normalize_text(text: str) -> str:
    """Lowercase `text`, and remove its whitespace and quotes."""
    return re.sub(r"""[\s"']""", "", text.lower())
