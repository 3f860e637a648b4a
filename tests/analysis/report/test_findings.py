"""The sentences and tables in the terminal, LaTeX and notebooks, including failed runs."""

import dataclasses
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ray_experiments
import ray_experiments as rx
from ray_experiments import load
from ray_experiments.analysis.formatting import format_with_stderr
from ray_experiments.analysis.report.findings import StudyFindings, build_leaderboard_table
from ray_experiments.reporting.tables import format_latex
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summary
from ray_experiments.runner import TrialsFailed

ALPHAS = {"alpha": [0.002, 0.03, 4]}

AGENT = """
import os

def agent(run, *, api_key, fails):
    if fails:
        raise RuntimeError(f"rejected {api_key} and {os.environ['HUB_TOKEN']}")
    return 1.0
"""


def format_findings(results):
    return " ".join(StudyFindings(build_summary(results)).get_sentences())


def test_winners_are_compared_on_their_fresh_runs(td):
    results = td({"TD": ALPHAS, "TB": ALPHAS, "ETD": {"alpha": 1e-5}}, runs=25)
    text = format_findings(results)
    assert "clearly better than ETD." in text
    assert "It ties with TB." in text  # At λ = 0, TB is TD.
    assert "over 25 fresh runs" in text
    assert "2 of 7 instances are unstable (29%), from 0% for ETD to 33% for TD." in text
    assert f"{(results.runs['auc'] == np.inf).sum()} of 175 runs diverged" in text

    findings = StudyFindings(build_summary(results))
    fresh = results.reruns.pivot(index="run", columns="algorithm", values="auc")
    expected = 3 * stats.ttest_rel(fresh["TD"], fresh["ETD"]).pvalue
    assert findings.comparisons[0].pairs["p"].min() == pytest.approx(expected, rel=1e-6, abs=0)
    last, gaps = build_leaderboard_table(findings).rows[-1], fresh["ETD"] - fresh["TD"]
    assert last["difference"] == format_with_stderr(gaps.mean(), gaps.sem())
    assert last["verdict"] == "clearly worse"
    assert last["picked again"] == ""  # ETD had no choice.


def test_an_only_instances_own_runs_replace_fresh_ones(store_lookup_study):
    results = store_lookup_study(
        {"Swept": {"level": [0, 1, 2]}, "Single": {"level": 9}}, rerun=None
    )
    assert set(results.reruns["algorithm"]) == {"Swept"}
    findings = StudyFindings(build_summary(results))
    single = results.runs.query("algorithm == 'Single'")["auc"]
    expected = stats.ttest_ind(single, results.reruns["auc"], equal_var=False).pvalue
    assert findings.comparisons[0].pairs["p"].item() == pytest.approx(expected)
    assert findings.headline.statement == "Single did best."
    assert findings.headline.basis == "mean return over 5 runs"
    assert "flatter" not in format_findings(results)
    assert "for Single the sweep's runs stand in" in results._repr_html_().replace("&#x27;", "'")


def test_the_fresh_runs_decide_the_order_of_the_algorithms(store_lookup_study):
    summary = build_summary(store_lookup_study({"A": {"level": [0, 2]}, "B": {"level": [0, 1]}}))
    assert summary.leaderboard.rows["algorithm"].tolist() == ["A", "B"]
    reversed_fresh = summary.fresh.set_axis(summary.fresh.index[::-1])
    other = dataclasses.replace(summary, fresh=reversed_fresh)
    assert StudyFindings(other).headline.statement == "B (level = 1) did best."


def test_without_fresh_runs_the_correction_covers_every_instance(td):
    text = format_findings(td({"TD": ALPHAS, "TB": ALPHAS}, rerun=False))
    assert "correction for 6 comparisons" in text  # Four instances are stable.
    assert "runs that picked the best" in text


@pytest.mark.parametrize("runs", [1, 2])
def test_too_few_runs_are_reported(td, runs):
    text = format_findings(td({"TD": ALPHAS, "ETD": {"alpha": 1e-5}}, runs=runs))
    assert "too few runs for an interval" in text
    assert "no test against ETD" in text
    assert "clearly" not in text


def test_an_algorithm_with_no_stable_instance_keeps_its_row(td, rlsweep):
    results = td({"TD": {"alpha": [64, 128]}, "ETD": {"alpha": [64, 128]}})
    assert format_findings(results).startswith("There is no winner")
    assert "20 of 20 runs diverged (100%)" in format_findings(results)
    assert re.search(r"TD & (-- & )*100\\% \\\\", format_latex(results))
    assert re.search(r"ETD +none is stable +100%", rlsweep("show", results.folder).out)


def test_a_goal_picks_the_preferred_instance(store_lookup_study):
    select = {"reach": 10, "prefer": {"level": "min"}}
    text = format_findings(store_lookup_study({"A": {"level": [0, 20, 40]}}, select=select))
    assert text.startswith("A (level = 20) did best.")
    assert "the smallest level, at which most runs reach the goal" in text


def test_identical_runs_are_reported(store_lookup_study, rlsweep):
    results = store_lookup_study({"A": {"noise": [0, 1]}})
    assert "every seed gave the same scores for A (noise = 0)." in format_findings(results)
    assert "Identical runs" in rlsweep("show", results.folder).out
    assert "Identical" not in format_findings(store_lookup_study({"A": {"noise": [1, 2]}}))


def test_mixed_package_versions_are_reported(td, monkeypatch):
    results = td({"TD": {}})
    assert "versions" not in format_findings(results)
    monkeypatch.setattr(
        StudyResults, "get_package_versions", lambda _: {"numpy": ["2.3.0", "2.4.6"]}
    )
    assert "different versions of packages: numpy 2.3.0 and 2.4.6." in format_findings(results)


def test_every_view_of_a_race_says_how_many_runs_an_instance_had(store_lookup_study, rlsweep):
    results = store_lookup_study({"A": {"level": list(range(9))}}, race=True, runs=9)
    assert "1 had 9 runs, 2 had 3 runs and 6 had 1 run" in format_findings(results)
    assert "stored so far" not in format_findings(results)
    output = rlsweep("show", results.folder).out
    assert "9 instances × up to 9 runs" in output
    assert re.search(r"level = 7 .* 3$", output, re.MULTILINE)
    assert "& Runs &" in format_latex(results)


def test_the_terminal_writes_values_one_way_and_explains_its_terms(td, rlsweep):
    results = td({"TD": {"alpha": [2**-9, 2**-6]}, "ETD": {"alpha": 64}})
    output = rlsweep("show", results.folder).out
    assert output.startswith("small: 3 instances × 5 runs of 500 steps")
    assert "0.0156" not in output.partition("--set")[0]  # What follows is YAML.
    assert "TD's best α, 2⁻⁶, is at the top" in output
    for term in ("instance", "α", "auc", "fresh runs", "unstable", "±"):
        assert re.search(rf"^{term}  +\w", output, re.MULTILINE), term
    assert "lower is better" in output


def test_a_lone_instance_with_many_parameters_gets_a_short_row(store_lookup_study, rlsweep):
    output = rlsweep("show", store_lookup_study({"A": {}}).folder).out
    assert re.search(r"^A +the only one ", output, re.MULTILINE)
    assert max(map(len, output.splitlines()[1:])) <= 100


def test_show_imports_nothing_heavy(td):
    directory = td({"TD": ALPHAS}).folder
    script = (
        "import json, sys; from ray_experiments.cli.parser import execute_command;"
        f"execute_command(['show', {str(directory)!r}]); print(json.dumps(list(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    modules = set(json.loads(output.splitlines()[-1]))
    assert not modules & {"scipy", "matplotlib", "jinja2", "ray", "torch", "numba"}


def test_all_names_the_setting_that_tells_results_apart(td, rlsweep):
    td({"TD": ALPHAS}, steps=400)
    directory = td({"TD": ALPHAS}).folder
    for argv in (["show"], ["export", "--latex"]):
        text = rlsweep(*argv, directory, "--all").out
        assert "collision (steps = 400)" in text
        assert "collision (steps = 500)" in text


def test_latex_has_the_winner_and_escapes_text(td):
    results = td({"TD": {"alpha": [2**-9, 2**-5]}}, name=r"50% a_b \input{x}")
    text = format_latex(results)
    assert r"50\% a\_b \textbackslash{}input\{x\}" in text
    assert r"Algorithm & $\alpha$ &" in text
    assert "5 runs of 500 steps; lower is better" in text
    row = next(line for line in text.splitlines() if "TD &" in line).split(" & ")
    assert row[1] == "$2^{-5}$"
    printed = [float(cell.strip("$").partition(r" \pm ")[0]) for cell in row[2:4]]
    assert printed == pytest.approx(results.best.iloc[0][["auc", "fresh_auc"]].tolist(), abs=0.005)
    assert text.isascii()


@pytest.mark.parametrize("value", ["2^-9", "0.001953125"])
def test_latex_applies_where(value, td, rlsweep):
    directory = td({"TD": {"alpha": [2**-9, 2**-5]}, "ETD": {"alpha": 0.01}}).folder
    text = rlsweep("export", directory, "--latex", "--where", f"alpha={value}").out
    assert "TD & $2^{-9}$" in text
    assert "ETD" not in text


def test_a_notebook_gets_a_table_in_which_text_stays_text(store_lookup_study):
    html = ray_experiments.load(
        store_lookup_study({"A": {"kind": ["<i>", "b"]}}).folder
    )._repr_html_()
    assert "<td>kind = &lt;i&gt;</td>" in html
    assert "<i>" not in html


def train(run, *, last_step):
    if not last_step:
        raise ValueError("<b>no steps</b>")
    return {"step": last_step, "return": 1}


def test_the_export_and_the_report_show_failures_and_early_exits(stored, rlsweep):
    study = {"functions": {"A": train}, "algorithms": {"A": {"last_step": [0, 6, 10]}}}
    with pytest.raises(rx.TrialsFailed) as raised:
        stored(study, total_steps=10, runs=2)
    directory = raised.value.results.folder

    table = pd.read_csv(io.StringIO(rlsweep("export", directory).out), keep_default_na=False)
    assert table["failed_runs"].tolist() == [2, 0, 0]
    assert table["diverged"].tolist() == [0, 0, 0]
    assert table["early_exits"].tolist() == [0, 2, 0]
    assert table["failure_message"].tolist() == ["ValueError: <b>no steps</b>", "", ""]

    assert rlsweep("report", directory).status == 0
    page = (directory / "report.html").read_text()
    assert "ValueError: &lt;b&gt;no steps&lt;/b&gt; (2 runs)" in page
    assert "0 of 6 runs diverged (0%), 2 failed, and 1 of 3 instances is unstable" in page


def test_a_failure_message_quotes_no_credential(rlsweep, stored, no_figures, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "opensesame-variable")
    Path("agent.py").write_text(AGENT)
    parameters = {"api_key": "opensesame-parameter", "fails": [False, True]}
    with pytest.raises(TrialsFailed):
        stored({"functions": {"agent": "agent.py"}, "algorithms": {"agent": parameters}}, "out")

    [message] = load("out").failures["failure_message"]
    page = Path(rlsweep("report", "out").out.strip()).read_text("utf-8")
    assert "opensesame" not in rlsweep("export", "out").out
    for text in (message, page):
        assert "rejected *** and ***" in text and "opensesame" not in text


def test_runs_that_never_find_a_reward_are_not_blamed_on_the_seed(store_lookup_study):
    text = format_findings(
        store_lookup_study({"A": {"noise": 0, "slope": 0, "flag": [True, False]}})
    )
    assert "scores 0 throughout" in text
    assert "its seed" not in text
    assert "no effect" not in text


def test_a_winner_within_the_noise_only_ranks_first(store_lookup_study):
    results = store_lookup_study({"A": {"noise": 1}, "B": {"noise": -1}})
    scores = results.runs.pivot(index="run", columns="algorithm", values="auc")
    assert stats.ttest_rel(scores["A"], scores["B"]).pvalue > 0.05
    assert format_findings(results).startswith(f"{scores.mean().idxmax()} ranks first.")
