"""How tables, exports, figures and the report show the runs that a step rung pruned."""

import io

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.storage import checkpoints

# The instances that are best at step 30 are worse at the end than those that it prunes.
TRAIN = """
def train(run, *, level, fails_at=0):
    saved = run.folder / "step"
    for step in range(int(saved.read_text()) + 10 if run.resumed else 10, 101, 10):
        if step == fails_at and level == 1:
            raise ValueError("broken")
        yield {"step": step, "return": 100 * level if step <= 30 else -100 * level}
        saved.write_text(str(step))
        run.checkpoint()
"""
LEVELS = [1, 2, 3, 4, 5, 6]


@pytest.fixture
def study(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text(TRAIN)
    return {
        "functions": {"Own": f"{tmp_path}/code/own.py:train"},
        "algorithms": {"Own": {"level": LEVELS}},
        "total_steps": 100,
        "race": {"steps": [30, 100]},
    }


def test_a_pruned_run_is_labelled_and_never_wins(study, stored, rlsweep):
    results = stored(study)
    table = results.instances.set_index("level")
    pruned, complete = (table[table["status"] == name] for name in ("pruned", "complete"))
    assert [*pruned.index, *complete.index] == LEVELS and len(pruned) and len(complete)
    assert pruned["pruned_auc"].tolist() == [100 * level for level in pruned.index]
    assert (pruned["pruned_step"] == 30).all() and pruned[["auc", "final"]].isna().all(axis=None)
    assert complete["pruned_auc"].isna().all()
    assert results.best["level"].tolist() == [complete.index.min()]

    def export(*flags):
        return pd.read_csv(io.StringIO(rlsweep("export", results.folder, *flags).out))

    for flags in ([], ["--runs"], ["--all"]):
        assert export(*flags).set_index("level")["status"].equals(table["status"].astype(str))
    assert export("--where", "status=pruned")["level"].tolist() == pruned.index.tolist()
    last_steps = export("--curves").groupby("status")["step"].max()
    assert last_steps.to_dict() == {"complete": 100, "pruned": 30}
    summary = rlsweep("show", results.folder).out
    assert f"pruned {len(pruned)} instances" in summary and "pruned at step" in summary
    assert "so far." not in summary.replace("steps so far", "") and "run 0:" not in summary


def test_stored_full_runs_change_no_table_of_a_race(study, stored, tmp_path):
    expected = stored(study, tmp_path / "raced")
    stored(study | {"race": False}, tmp_path / "reused")
    reused = stored(study, tmp_path / "reused")
    pd.testing.assert_frame_equal(reused.instances, expected.instances)
    pd.testing.assert_frame_equal(reused.curves(), expected.curves())


def test_a_failure_before_the_rung_is_not_pruning(study, stored):
    study["algorithms"]["Own"]["fails_at"] = 20
    with pytest.raises(rx.TrialsFailed) as error:
        stored(study)
    table = error.value.results.instances
    assert table["status"].tolist()[:2] == ["failed", "pruned"]
    assert table["auc"].iloc[0] == -np.inf


def test_figures_draw_pruned_runs_up_to_their_rung(study, stored):
    results = stored(study)
    lines = results.figures()["pruned-learning-curves"].axes[0].lines
    ends = [line.get_xdata()[-1] for line in lines if line.get_label() == "pruned"]
    assert ends == [30] * (results.instances["status"] == "pruned").sum()
    [line] = results.plot(results.instances.head(1)).axes[0].lines
    assert line.get_label().endswith("(pruned)")


def test_reuse_carries_paused_runs_over_an_edit(study, stored, without_ray, tmp_path):
    expected = stored(study).instances
    (tmp_path / "code/own.py").write_text(TRAIN.replace("saved", "path"))
    without_ray.clear()
    results = stored(study, reuse=True)
    assert not without_ray
    assert results.instances["status"].tolist() == expected["status"].tolist()
    assert {run.instance for run in results.store.checkpoints.list_runs()} >= {*results.stop_steps}


def test_a_run_whose_checkpoint_was_too_large_to_keep_is_computed_again(
    study, stored, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "MAX_PRUNED_BYTES", 3000)
    results = stored(study)
    assert 0 < len(results.store.checkpoints.list_runs()) < len(results.stop_steps)
    grid = study | {"race": False}
    pd.testing.assert_frame_equal(stored(grid).curves(), stored(grid, tmp_path / "new").curves())
