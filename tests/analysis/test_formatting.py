"""Formatting of parameter values and scores."""

import math

import numpy as np
import pandas as pd
import pytest

from ray_experiments.analysis.formatting import (
    format_bounds,
    format_number,
    format_value,
    format_with_stderr,
)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.015625, "2⁻⁶"),
        (np.float64(2**-18), "2⁻¹⁸"),
        (0.25, "0.25"),
        (0.984375, "0.984375"),
        (0.9999999, "0.9999999"),
        (0.1 + 0.2, "0.3"),
        (1 / 3, "0.333333"),
        (50000.0, "50000"),
        (1e-5, "1e-05"),
        (math.inf, "∞"),
        (np.True_, "true"),
        (None, "null"),
        (pd.NA, "null"),
        ("softmax", "softmax"),
        ("null", '"null"'),
        ('["a", 0.0625]', "[a, 2⁻⁴]"),
        ("0.1", '"0.1"'),
        ((64, [0.5, "a"]), "[64, [0.5, a]]"),
    ],
)
def test_format_value(value, text):
    assert format_value(value) == text


def test_scores_keep_their_integer_digits_and_follow_their_error():
    assert [format_number(12345.6), format_number(0.123456), format_number(-math.inf)] == [
        "12346",
        "0.1235",
        "-∞",
    ]
    assert format_with_stderr(0.123456, 0.0042) == "0.1235 ± 0.0042"
    assert format_with_stderr(0.4771, 0.0998) == "0.48 ± 0.10"
    assert format_with_stderr(13.0, 1e-15) == "13"
    assert [format_with_stderr(math.inf, math.nan), format_with_stderr(math.nan, math.nan)] == [
        "diverged",
        "",
    ]


def test_a_value_that_rounds_to_zero_has_no_sign():
    assert format_with_stderr(-0.00001, 0.002) == "0.0000 ± 0.0020"
    assert format_number(-0.0) == "0"
    assert format_bounds([-0.00001, 0.002], 0.002) == ["0.0000", "0.0020"]
