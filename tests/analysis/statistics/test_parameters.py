"""Parameter importance, and the detection of parameters without effect."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.analysis.statistics.parameters import (
    compute_importance,
    find_ineffective_parameters,
)
from ray_experiments.analysis.statistics.scores import compute_score_columns
from ray_experiments.reporting import report
from ray_experiments.reporting.report import write_report

FUNCTION = """
def train(run, *, a=0, b=0, c=0):
    yield {"return": 0.2 * a + 2.1 * b + 5 * c + 0.01 * run.rng.normal()}
"""
FULL_GRID = [
    dict(zip("abc", values, strict=True)) for values in itertools.product([0, 1], repeat=3)
]
SINGLE_CHANGES = [point for point in FULL_GRID if sum(point.values()) <= 1]
HALF_FRACTION = [point for point in FULL_GRID if sum(point.values()) % 2]


def test_importance_is_the_main_effect():
    a, b, c = map(pd.Series, zip(*itertools.product(range(4), range(4), "xy"), strict=True))
    # The ranks are 8a + 2b + a constant, so the variances are as 64 to 4.
    shares = [compute_importance(values, np.exp(4 * a + b).to_numpy()) for values in (a, b, c)]
    np.testing.assert_allclose(shares, [64 / 68, 4 / 68, 0], atol=1e-12)
    assert compute_importance(a, np.ones(32)) == 0


def test_importance_after_a_search_does_not_credit_noise():
    used, unused = map(pd.Series, np.random.default_rng(0).random((2, 200)))
    scores = -((used - 0.5) ** 2).to_numpy()
    assert compute_importance(used, scores, is_continuous=True) > 0.85
    assert compute_importance(unused, scores, is_continuous=True) < 0.05


@pytest.fixture
def run_designs(stored, tmp_path):
    (tmp_path / "additive.py").write_text(FUNCTION)

    def run(**algorithms):
        functions = dict.fromkeys(algorithms, f"{tmp_path}/additive.py:train")
        return stored({"functions": functions, "algorithms": algorithms, "runs": 1})

    return run


def test_only_orthogonal_designs_have_importance(run_designs):
    results = run_designs(
        Full=FULL_GRID,
        Half=HALF_FRACTION,
        Single=SINGLE_CHANGES,
        Together=[FULL_GRID[0], FULL_GRID[-1]],
        Incomplete=FULL_GRID[1:],
    )
    shares = results.importance.set_index(["algorithm", "parameter"])["importance"]
    assert set(results.importance["algorithm"]) == {"Full", "Half"}
    # The rank is a + 2b + 4c, so the variances are in the ratio 1 : 4 : 16.
    assert shares["Full"].to_dict() == pytest.approx({"a": 1 / 21, "b": 4 / 21, "c": 16 / 21})
    assert shares["Half"].sum() == pytest.approx(1)


def test_single_changes_get_a_note_and_no_importance(run_designs, rlsweep, monkeypatch):
    monkeypatch.setattr(report, "get_report_images", lambda *_: [])
    results = run_designs(A=SINGLE_CHANGES)
    exported = rlsweep("export", results.folder, "--importance")
    assert exported.out.splitlines()[1:] == []
    page = write_report(results).read_text("utf-8")
    for text in (rlsweep("show", results.folder).out, exported.err, page):
        assert "Importance is left out for A" in text
        assert "The importance of each parameter" not in text


@given(st.sets(st.sampled_from("abc")), st.integers(0, 2**32 - 1))
def test_exactly_the_unused_parameters_have_no_effect(used, seed):
    design = pd.DataFrame(itertools.product([0, 1, 2], repeat=3), columns=list("abc"))
    generator = np.random.default_rng(seed)
    indices = [design[name] * (name in used) for name in "abc"]
    scores = generator.normal(size=(3, 3, 3, 4))[*indices]
    scores[generator.random(len(scores)) < 0.3, 2:] = np.nan  # as in a race
    instances = design.assign(**compute_score_columns(scores, scores))
    expected = sorted(set("abc") - used)
    assert find_ineffective_parameters(instances, scores, list("abc")) == expected


def test_diverged_runs_do_not_show_that_a_parameter_has_no_effect():
    scores = np.full((2, 3), np.inf)
    instances = pd.DataFrame({"alpha": [64, 128], **compute_score_columns(scores, scores)})
    assert find_ineffective_parameters(instances, scores, ["alpha"]) == []
