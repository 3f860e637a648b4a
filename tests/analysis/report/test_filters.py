"""Filters parse every formatted value, and `--where` applies them. test_page.py has the grammar."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.analysis.formatting import format_value
from ray_experiments.analysis.report.filters import match_filter, parse_number
from ray_experiments.errors import InputError
from ray_experiments.results.instances import filter_instances

PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()

GRID = {"alpha": {"log2": [-8, -5]}, "lmbda": [0, 0.9]}


@given(st.lists(PLAIN | st.lists(PLAIN, max_size=3), min_size=1, max_size=6))
def test_a_formatted_value_matches_its_own_rows(values):
    column = pd.Series(values, dtype=object)
    for value in values:
        expected = [format_value(other) == format_value(value) for other in values]
        assert match_filter(column, format_value(value)).tolist() == expected


@given(st.floats(allow_nan=False, allow_subnormal=False))
def test_a_number_reads_back_to_six_digits(value):
    assert parse_number(format_value(value)) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("text", ["2^", "<", "abc", "1/0", "0.1..", "<0.1 or so", "0.5,"])
def test_a_filter_that_is_not_understood_is_rejected(text):
    with pytest.raises(InputError, match="is not one of its values"):
        match_filter(pd.Series([0.25, 0.5]), text)


def test_conditions_choose_what_a_query_does(td):
    results = td({"TD": GRID, "GTD": GRID, "ETD": GRID}, runs=2, steps=50)
    cases = {
        ("algorithm=TD", "algorithm=gtd"): "algorithm != 'ETD'",
        ("algorithm=TD,GTD",): "algorithm != 'ETD'",
        ("algorithm!=TD", "algorithm≠ETD"): "algorithm == 'GTD'",
        ("α = 2⁻⁶, λ = 0.9",): "alpha == 2**-6 and lmbda == 0.9",
        ("alpha>2^-8", "alpha ≤ 1/64"): "2**-8 < alpha <= 2**-6",
        ("alpha=2^-7..2^-6", "lambda=0"): "2**-7 <= alpha <= 2**-6 and lmbda == 0",
        ("alpha=0.00390625", "alpha=2^-5", "alpha<0.01"): "alpha == 2**-8",
        ("alpha=<2^-6", "alpha => 2^-7"): "2**-7 <= alpha <= 2**-6",
        ("alpha=<2^-6, lmbda=>0.9",): "alpha <= 2**-6 and lmbda >= 0.9",
        ("auc<0.6", "task=collision"): "auc < 0.6",
    }
    for conditions, query in cases.items():
        expected = results.instances.query(query).index
        assert 0 < len(expected) < len(results.instances), query
        assert filter_instances(results, list(conditions)).index.equals(expected), conditions


def test_values_of_any_type_are_chosen_as_they_are_shown(store_lookup_study):
    values = {"net": [[64, 64], [256]], "flag": [True, False], "cap": [None, 3], "kind": ["a,b", 1]}
    results = store_lookup_study({"A": values}, runs=1)
    [key] = filter_instances(
        results, ["net = [64, 64], flag = false", "cap=null", "kind=a,b"]
    ).index
    parameters = results.planned[key][1].parameters
    assert [parameters[name] for name in values] == [[64, 64], False, None, "a,b"]


def test_a_task_is_chosen_among_several(td):
    results = td(
        {"TD": {}}, task=["collision", {"task": "collision", "steps": 50, "name": "short"}]
    )
    assert filter_instances(results, ["task=short"])["task"].tolist() == ["short"]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("alpha", "write NAME=VALUE"),
        ("alpah=1", "alpha"),
        ("alpha=small", "'small' is not one of its values.*2⁻⁸, 2⁻⁷, 2⁻⁶ and 2⁻⁵"),
        ("alpha=3", "no stored instance has alpha=3.*2⁻⁸"),
    ],
)
def test_a_bad_condition_says_what_is_wrong(td, condition, message):
    with pytest.raises(InputError, match=message):
        filter_instances(td({"TD": GRID}, runs=1, steps=10), [condition])
