"""Formatting of parameter values, scores and lists.

Tables, figures, the report and W&B all use `format_value`, so a value looks the same everywhere.
`report/filters.py` parses all that it produces.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

SYMBOLS = {"alpha": "α", "lmbda": "λ", "eta": "η", "beta": "β", "zeta": "ζ"}
DIGITS, SUPERSCRIPTS = "-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"

# Powers of two from this one down are written as powers. Those above are short as decimals.
_MAX_POWER_EXPONENT = -4
_AMBIGUOUS_STRING = re.compile(r"|null|[-+]?\.?\d[\d.]*(e[-+]?\d+)?", re.I)


def get_symbol(name: str) -> str:
    """Return the Greek letter for a parameter that has one, or else its name."""
    return SYMBOLS.get(name, name)


def format_value(value: Any) -> str:
    """Format a parameter value: `2⁻⁶`, `0.9`, `∞`, `64`, `true`, `null` or `[64, 64]`.

    In a DataFrame, a missing cell is `null` and a list is JSON text. Other text is quoted only if
    it would pass for a number or null.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_value, value)) + "]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return _format_string(value)
    if pd.isna(value):
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _format_float(value)
    return str(value)


def _format_string(value: str) -> str:
    if value.startswith("["):
        with suppress(ValueError):
            return format_value(json.loads(value))
    ambiguous = value != value.strip() or _AMBIGUOUS_STRING.fullmatch(value)
    return json.dumps(value, ensure_ascii=False) if ambiguous else value


def _format_float(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if value.is_integer() and abs(value) < 1e12:
        return str(int(value))
    power = math.log2(value) if value > 0 else 0.0
    if power <= _MAX_POWER_EXPONENT and value == 2.0 ** round(power):
        return "2" + format_superscript(round(power))
    # A value that someone typed, such as 0.9999999, is kept whole. A computed one is cut short.
    is_literal = f"{value:.9g}" == f"{value:.14g}"
    return f"{value:.9g}" if is_literal else f"{value:.6g}"


def format_assignments(values: Mapping[str, Any]) -> str:
    """Format parameters with their values, as in `α = 2⁻⁶, λ = 0.9`."""
    return ", ".join(
        f"{get_symbol(name)} = {format_value(value)}" for name, value in values.items()
    )


def format_superscript(power: int) -> str:
    return str(power).translate(str.maketrans(DIGITS, SUPERSCRIPTS))


def format_number(value: float, digits: int = 4) -> str:
    """Format a measurement to `digits` significant digits, or to the nearest integer."""
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:z.{digits}g}"


def format_with_stderr(mean: float, stderr: float) -> str:
    """Format `mean ± stderr` to the second digit of `stderr`. A NaN mean gives ""."""
    if math.isnan(mean):
        return ""
    if math.isinf(mean):
        return "diverged"
    if not 0 < stderr < math.inf or stderr < 1e-12 * abs(mean):  # The last is rounding error.
        return format_number(mean)
    decimals = max(0, 1 - math.floor(math.log10(float(f"{stderr:.2g}"))))
    if abs(mean) >= 1e6 or decimals > 6:
        return f"{mean:z.3g} ± {stderr:.2g}"
    return f"{mean:z.{decimals}f} ± {stderr:.{decimals}f}"


def format_bounds(values: Iterable[float], width: float) -> list[str]:
    """Format `values` to the second digit of `width`, such as that of their interval."""
    if not 1e-6 < width < 1e6:
        return [format_number(value) for value in values]
    decimals = max(0, 1 - math.floor(math.log10(width)))
    return [f"{value:z.{decimals}f}" for value in values]


def format_percent(fraction: float) -> str:
    """Format a `fraction` in [0, 1]. Only exactly 0 and 1 give "0%" and "100%"."""
    if 0 < fraction <= 0.005:
        return "<1%"
    if 0.995 <= fraction < 1 - 1e-9:
        return ">99%"
    return f"{fraction:.0%}"


def pluralize(count: int, noun: str) -> str:
    """Format `count` with `noun`, as in `1 run` or `1,200 runs`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_list(names: Iterable[str], max_count: int = 12) -> str:
    """Join `names` as `a, b and c`.

    Names after the first `max_count` are replaced by their count.
    """
    items = list(names)
    if len(items) > max_count + 1:
        items = [*items[:max_count], f"{len(items) - max_count:,} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def format_instance_score(row: Mapping, score: str) -> str:
    """Format the `score` column of an instance's `row` with its standard error."""
    if row.get("failed_runs"):
        return "failed"
    return format_with_stderr(row[score], row[f"{score}_stderr"])


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, so that Matplotlib does not parse it as mathtext."""
    return text.replace("$", r"\$")
