"""`ablate`: its instances, its paired differences, and how they are shown."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ray_experiments as rx
from ray_experiments.errors import InputError


def train(run, *, double=True, loss="huber", n_step=3, inert=0):
    """Each seed has a large offset, which only pairing removes."""
    offset, noise = run.rng.normal(size=2)
    if loss == "broken":
        return float("nan")
    return 100 * offset + 5 * double - 2 * (loss == "mse") + n_step * 0.1 * noise


STUDY = {"functions": {"A": train}, "algorithms": {"A": {}}, "runs": 6}
CHANGES = {"double": False, "loss": "mse", "n_step": [1, 3, 5], "inert": 1}


def test_differences_are_paired(stored):
    results = stored(STUDY | {"ablate": CHANGES})
    table = results.ablation.set_index("change")
    assert list(table.index) == [
        *("double = false", "loss = mse", "n_step = 1", "n_step = 5", "inert = 1")
    ]
    assert table["difference"].iloc[[0, 1, 4]].tolist() == pytest.approx([-5, -2, 0])
    assert results.reruns.empty

    runs = results.runs.query("double and loss == 'huber' and inert == 0")
    test = stats.ttest_rel(*(runs[runs["n_step"] == value]["auc"] for value in (5, 3)))
    row = table.loc["n_step = 5"]
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(
        test.confidence_interval()
    )
    assert row["p"] == pytest.approx(min(1, 3 * test.pvalue))  # Holm's, after two smaller ones


def test_change_applies_to_the_algorithms_that_have_it(stored):
    def baseline(run, *, loss="huber"):
        return float(loss == "mse")

    study = {"functions": {"A": train, "B": baseline}, "algorithms": {"A": {}, "B": {}}}
    table = stored(study | {"ablate": {"double": False, "B.loss": "mse"}}).ablation
    assert table[["algorithm", "change"]].to_numpy().tolist() == [
        ["A", "double = false"],
        ["B", "loss = mse"],
    ]
    assert table["difference_low"].isna().all()  # There is one run.


def test_base_may_be_a_tuned_winner(stored, tmp_path):
    tuning = stored(STUDY | {"algorithms": {"A": {"loss": ["mse", "huber"], "n_step": 0}}})
    study = {"from_best": tuning.folder, "ablate": {"loss": "mse"}}
    with pytest.raises(InputError, match="Give functions in this study"):
        stored(study, tmp_path / "ablation")
    results = stored(study | {"functions": {"A": train}}, tmp_path / "ablation")
    assert results.ablation["difference"].item() == pytest.approx(-2)


def test_shared_study_gives_the_same_instances(td, stored, tmp_path):
    results = td({"TD": {"alpha": 0.01, "lmbda": 0.5}}, ablate={"lambda": [0, 0.9]})
    repeated = stored(results.plan.study, tmp_path / "repeated")
    assert len(results.ablation) == 2
    pd.testing.assert_frame_equal(repeated.ablation, results.ablation)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ablate": {"doubel": False}}, "double"),
        ({"ablate": {"double": True}}, "double adds no instance"),
        ({"ablate": CHANGES, "algorithms": {"A": {"inert": [2, 3]}}}, "but A has 2"),
        ({"ablate": CHANGES, "race": True}, "cannot have `search` or `race`"),
    ],
)
def test_bad_ablation_is_refused(stored, config, message):
    with pytest.raises(InputError, match=message):
        stored(STUDY | config)


def test_table_and_figure_show_each_difference(stored, rlsweep):
    results = stored(STUDY | {"ablate": {"double": False, "n_step": 5, "loss": "broken"}})
    lines = rlsweep("show", results.folder).out.splitlines()
    assert any(
        "double = false" in line and "[-5, -5]" in line and "worse" in line for line in lines
    )
    assert any("loss = broken" in line and "cannot be tested" in line for line in lines)
    assert "95\\% interval" in rlsweep("export", results.folder, "--latex").out
    exported = pd.read_csv(io.StringIO(rlsweep("export", results.folder, "--ablation").out))
    assert exported["difference"].tolist() == pytest.approx(results.ablation["difference"].tolist())

    [axes] = rx.load(results.folder).figures()["ablation"].axes
    bounds = [segment[:, 0] for segment in axes.collections[0].get_segments()[:2]]
    expected = results.ablation[["difference_low", "difference_high"]].to_numpy()[:2]
    np.testing.assert_allclose(bounds, expected)


def test_ablation_on_several_tasks_has_findings_and_no_winner(stored, rlsweep):
    results = stored(STUDY | {"env": ["a", "b"], "ablate": {"double": False, "inert": 1}})
    terminal = rlsweep("show", results.folder).out
    assert "A does worse with double = false on every task." in terminal
    assert "no clear difference in 2 of 4 comparisons" in terminal
    assert not re.search("winner|best|rank|tuned|tie for", terminal.partition("\n")[2])
    latex = rlsweep("export", results.folder, "--latex").out
    assert latex.count(r"\begin{table}") == 2  # the effects, and the base's parameters
    assert "$[-5, -5]$" in latex
    figures = results.figures()
    assert [axes.get_title() for axes in figures["ablation"].axes] == ["a", "b"]
    assert not any("winner" in name or "best" in name for name in figures)
