"""Exact ties, and parameters without effect, wherever a winner is named."""

import pytest

from ray_experiments.analysis.report.findings import StudyFindings
from ray_experiments.reporting.report import write_report
from ray_experiments.results.summary import build_summary
from tests.integrations.wandb.offline_reader import read_offline_runs

pytestmark = pytest.mark.usefixtures("no_figures")


def format_findings(results):
    """Return the sentences of the HTML report, which W&B's report also shows."""
    return " ".join(StudyFindings(build_summary(results)).get_sentences())


def test_an_ignored_parameter_is_named_and_its_instances_tie(store_lookup_study, rlsweep):
    results = store_lookup_study({"A": {"level": [0, 5], "flag": [True, False]}})
    page = write_report(results).read_text("utf-8")
    terminal = rlsweep("show", results.folder).out
    for text in (terminal, page, format_findings(results), results._repr_html_()):
        assert "tie for first place" in text
        assert "The parameter flag had no effect on A" in text
        assert "type=bool" in text
        assert "did best" not in text
        assert "the winner comes first" not in text
    tie = "A (level = 5, flag = true) and A (level = 5, flag = false) tie for first place."
    assert tie in terminal
    assert tie in rlsweep("export", results.folder, "--latex").out
    assert "(ties with 1 more)</td>" in page
    assert "<td>tie</td>" in page


@pytest.mark.parametrize(
    ("parameters", "config"),
    [
        ({"cap": [1, 2, 3]}, {"runs": 1}),
        ({"cap": [1, 2, 3]}, {"select": {"reach": -10}}),
        ({"cap": {"uniform": [0, 1]}}, {"search": {"method": "random", "samples": 3}}),
    ],
)
def test_there_is_no_winner_if_all_instances_tie(store_lookup_study, parameters, config):
    findings = format_findings(store_lookup_study({"A": parameters}, **config))
    assert findings.startswith("There is no winner: all 3 instances tie.")
    assert "The parameter cap had no effect on A" in findings


def test_a_tie_at_one_value_of_another_parameter_is_only_a_tie(td):
    # At λ = 1, GTD's correction term is 0, so η has no effect there.
    grid = [{"lmbda": 1, "eta": [1, 2]}, {"lmbda": 0, "eta": [1, 2]}]
    results = td({"GTD": [entry | {"alpha": 2**-6} for entry in grid]}, steps=2000)
    findings = format_findings(results)
    assert findings.startswith("GTD (λ = 1, η = 1) and GTD (λ = 1, η = 2) tie for first place.")
    assert "no effect" not in findings


def test_ties_between_algorithms_and_behind_the_winner(store_lookup_study, tmp_path):
    results = store_lookup_study(
        {"A": {"level": 9}, "B": {"level": 9}, "C": {"cap": [1, 2]}}, rerun=False
    )
    findings = format_findings(results)
    assert findings.startswith("A and B tie for first place.")
    assert "It ties with B." in findings
    assert "For C, several instances tie for best" in findings


def test_a_preferred_value_breaks_a_tie(store_lookup_study):
    results = store_lookup_study(
        {"A": {"cap": [2, 1]}}, select={"reach": -10, "prefer": {"cap": "min"}}
    )
    assert format_findings(results).startswith("A (cap = 1) did best.")


def test_the_winner_across_tasks_ties(td, rlsweep):
    tasks = ["collision", {"task": "collision", "steps": 300, "name": "short"}]
    results = td({"GTD": {"alpha": [2**-6, 2**-12], "lmbda": 1, "eta": [1, 2, 4]}}, task=tasks)
    terminal = rlsweep("show", results.folder).out
    assert "GTD (α = 2⁻⁶, η = 1) ties for first place with 2 other instances." in terminal
    assert "did best" not in terminal


def test_a_wandb_summary_counts_ties(stored):
    algorithms = {"GTD": {"alpha": [2**-6, 2**-8], "lmbda": 1, "eta": [1, 2, 4]}}
    study = {"task": "collision", "runs": 3, "steps": 100, "algorithms": algorithms}
    [run] = read_offline_runs(stored(study, wandb="offline").folder)
    assert run.summary["best/tie_count"] == 2
    assert run.summary["parameters_without_effect"] == "eta"
