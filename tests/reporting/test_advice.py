"""Advice about winners on the edge of their grid."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.analysis.statistics.parameters import extend_grid, extend_range
from ray_experiments.reporting.advice import describe_grid_edges


@pytest.mark.parametrize(
    ("algorithms", "expected"),
    [
        ({"TD": {"alpha": {"log2": [-12, -9]}}}, ["TD.alpha={log2: [-12, -7]}"]),
        ({"TD": {"alpha": [1e-4, 1e-3]}, "TB": {}}, ["TD.alpha=[0.0001, 0.001, 0.01, 0.1]"]),
        ({"TD": {"lmbda": [0, 0.4, 0.8]}}, ["TD.lmbda=[0.0, 0.4, 0.8, 1.0]"]),
        ({"TD": {"lmbda": [0, 0.5, 1]}}, []),  # λ ends at 1.
        ({"TD": {"alpha": [0.002, 0.03, 4]}}, []),
        ({"Vtrace": {"rho_bar": [1, float("inf")]}}, []),  # Nothing lies beyond ∞.
        ({"GTD": {"lmbda": 1, "eta": [1, 2, 4]}}, []),  # η has no effect.
    ],
)
def test_an_edge_comes_with_the_set_that_widens_it(td, stored, algorithms, expected):
    results = td(algorithms)
    changes = [shlex.split(line.partition("--set ")[2])[0] for line in describe_grid_edges(results)]
    assert changes == expected
    wider = stored(results.plan.study, set=changes)
    assert (wider.planned.keys() > results.planned.keys()) == bool(expected)


def test_no_value_is_suggested_unless_it_is_known_to_be_valid(store_lookup_study):
    results = store_lookup_study({"A": {"level": [0.1, 0.3, 0.9], "kind": ["a", "b"]}})
    assert describe_grid_edges(results) == [
        "A's best level, 0.9, is at the top of the values tried."
    ]


def test_advice_stays_short(store_lookup_study):
    sentences = describe_grid_edges(
        store_lookup_study({name: {"level": [2, 3, 4]} for name in "ABCDEFGHIJKL"}, runs=1)
    )
    assert len(sentences) == 4
    assert sentences[-1].endswith("H's level and 4 more.")


@pytest.mark.parametrize(
    ("values", "added"),
    [([0.003, 0.01], [0.033, 0.11]), ([0.05, 0.125], [0.3125, 0.78125]), ([0.7, 0.8], [0.9, 1.0])],
)
def test_new_values_are_easy_to_type(values, added):
    assert extend_grid(values, values[-1], lambda value: value > 0) == added


def test_a_range_is_widened_at_the_end_where_the_best_lies():
    def is_in_unit_interval(value):
        return 0 <= value <= 1

    assert extend_range(1e-4, 1e-2, True, 9.5e-3, is_in_unit_interval) == (1e-4, 0.1)
    assert extend_range(1e-4, 1e-2, True, 1e-3, is_in_unit_interval) is None
    assert extend_range(0.1, 0.9, False, 0.11, is_in_unit_interval) == (0, 0.9)
    assert extend_range(0.0, 1.0, False, 0.99, is_in_unit_interval) is None


@given(
    st.sets(st.integers(1, 5000), min_size=2) | st.sets(st.floats(1e-6, 1), min_size=2),
    st.booleans(),
)
def test_new_values_lie_beyond_the_edge_and_are_allowed(values, upward):
    best = max(values) if upward else min(values)
    for value in extend_grid(list(values), best, lambda value: value > 0):
        assert type(value) is type(best)
        assert value > best if upward else 0 < value < best
