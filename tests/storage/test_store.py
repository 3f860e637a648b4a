import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ray_experiments import InputError, get_task, load, run_plainly
from ray_experiments.algos.td.rules import RULES
from ray_experiments.analysis.statistics.scores import (
    compute_mean_and_stderr,
    is_no_better_than,
    rank_instances,
)
from ray_experiments.core.registry import get_family
from ray_experiments.execution import scheduler
from ray_experiments.storage import parts
from ray_experiments.storage.store import Store

QUIETLY = ("--no-figures", "--wandb", "off")
STUDY = {"task": "collision", "runs": 4, "steps": 1200, "rerun": False}
STUDY["algorithms"] = {"TD": {"alpha": [0.01, 0.05], "lmbda": [0, 0.9]}}


def list_runs(run_batches):
    count = sum(len(run_batch.instances) * len(run_batch.runs) for run_batch in run_batches)
    run_batches.clear()
    return count


def read_csv(ended):
    assert ended.status == 0, ended.err
    return pd.read_csv(io.StringIO(ended.out))


def test_only_what_is_missing_is_computed(stored, without_ray, tmp_path):
    stored(STUDY)
    assert list_runs(without_ray) == 16
    stored(STUDY)
    assert list_runs(without_ray) == 0
    wider = STUDY | {"runs": 7, "override": {"alpha": [0.01, 0.05, 0.1]}}
    grown = stored(wider)
    assert list_runs(without_ray) == 4 * 3 + 2 * 7
    at_once = stored(wider, tmp_path / "at once")
    pd.testing.assert_frame_equal(grown.runs, at_once.runs, check_exact=True)
    pd.testing.assert_frame_equal(grown.curves(), at_once.curves(), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(("runs", "stride"), [(4, None), (2, None), (4, 1), (4, 6)])
def test_curves_are_the_plain_loops_whether_stored_or_recomputed(runs, stride, stored):
    stored(STUDY)
    results = stored(STUDY | {"runs": runs})
    curve = results.curves(results.instances.iloc[0], stride=stride)
    settings = {"steps": 1200, "alpha": 0.01, "lmbda": 0}
    plain = [
        run_plainly(RULES["TD"], get_task("collision"), run=r, **settings) for r in range(runs)
    ]
    errors = np.array([run.errors for run in plain])[:, :: stride or 3]
    np.testing.assert_allclose(curve["error"], errors.mean(axis=0))
    np.testing.assert_allclose(curve["error_stderr"], stats.sem(errors), atol=1e-12)


@pytest.mark.parametrize(
    "change", [{"steps": 600}, {"seed": 1}, {"features": np.eye(8)[:, :6]}, {"metric": "rmspbe"}]
)
def test_another_setting_shows_nothing_stale_and_loses_nothing(change, stored, without_ray):
    first, second = stored(STUDY), stored(STUDY | change)
    assert not set(first.runs["auc"]) & set(load(second.folder).runs["auc"])
    everything = load(second.folder, all=True)
    assert (len(everything.instances), len(everything.split())) == (8, 2)
    assert everything.labels.columns[1] == next(iter(change)).replace("features", "data")
    without_ray.clear()
    pd.testing.assert_frame_equal(stored(STUDY).runs, first.runs)
    assert not without_ray


def test_winners_are_rerun_on_seeds_of_their_own(stored, without_ray):
    results = stored(STUDY | {"rerun": True})
    assert list_runs(without_ray) == 16 + 2 * 4
    expected = results.instances.groupby("lmbda")["auc"].min()
    assert results.winners.set_index("lmbda")["auc"].to_dict() == expected.to_dict()
    assert not set(results.reruns["auc"]) & set(results.runs["auc"])
    assert results.best["fresh_auc"].item() == pytest.approx(
        results.reruns["auc"][results.best.index].mean()
    )


def test_supplied_trajectories_are_not_rerun_and_the_output_says_so(rlsweep, without_ray):
    np.savez("logged.npz", states=[[3, 4, 5, 6, 7, 0, 1]], actions=[[0] * 6])
    ended = rlsweep("td", "-a", 0.1, "--set", "trajectories=logged.npz", *QUIETLY)
    assert "not rerun on fresh seeds" in ended.err
    assert [run_batch.fresh for run_batch in without_ray] == [False]


@pytest.mark.parametrize("kind", ["scores", "curves", "data", "settings"])
def test_a_file_cut_short_is_named_and_made_again(kind, stored, without_ray, caplog):
    stored(STUDY | {"runs": 2})
    directory = stored(STUDY).folder
    whole = load(directory).curves()
    victim = max((directory / kind).iterdir(), key=lambda path: path.stat().st_mtime_ns)
    victim.write_bytes(victim.read_bytes()[:-40])
    if kind in parts.SCHEMAS:
        assert load(directory).instances["runs"].tolist() == [2] * 4
        assert victim.name in caplog.text
    without_ray.clear()
    stored(STUDY)
    assert list_runs(without_ray) == (8 if kind in parts.SCHEMAS else 0)
    pd.testing.assert_frame_equal(load(directory, all=True).curves(), whole)
    assert len(load(directory).weights()) == 4 * 6


def test_a_flipped_bit_in_the_curves_is_noticed(stored, rlsweep):
    directory = stored(STUDY).folder
    [path] = (directory / "curves").iterdir()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    ended = rlsweep("export", directory, "--curves")
    assert ended.status == 1
    assert path.name in ended.err


def test_a_full_disk_is_a_clear_error_and_costs_nothing_stored(rlsweep, without_ray, monkeypatch):
    rlsweep("td", "-a", 0.01, "-ns", 500, *QUIETLY)
    before = rlsweep("export", "results/td").out
    real = os.fsync

    def fail_fsync(descriptor):
        if len(without_ray) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fail_fsync)
    ended = rlsweep("td", "-a", 0.01, 0.02, "-ns", 500, *QUIETLY)
    assert ended.status == 1
    assert "No space left on device" in ended.err
    assert rlsweep("export", "results/td").out == before


def test_a_second_writer_is_refused_while_readers_are_not(stored):
    directory = stored(STUDY).folder
    with Store(directory).hold_lock():
        with pytest.raises(InputError, match="another command is writing"):
            stored(STUDY)
        assert len(load(directory).instances) == 4


def test_copying_files_merges_stores(stored, without_ray, tmp_path):
    stored(STUDY | {"runs": 3}, tmp_path / "a")
    expected = stored(STUDY, tmp_path / "b")
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    without_ray.clear()
    merged = stored(STUDY, tmp_path / "b")
    assert not without_ray
    pd.testing.assert_frame_equal(merged.runs, expected.runs)
    pd.testing.assert_frame_equal(merged.curves(), expected.curves())


def test_the_number_of_files_stays_bounded(stored, monkeypatch, tmp_path):
    study = STUDY | {"override": {"alpha": {"log2": [-12, -3]}}}
    expected = stored(study, tmp_path / "whole")
    monkeypatch.setattr(parts, "MAX_PARTS", 4)
    finish = scheduler.Scheduler.finish_trial
    monkeypatch.setattr(scheduler.Scheduler, "finish_trial", lambda s, t: (finish(s, t), s.flush()))
    directory = stored(study, instances_per_trial=1).folder
    assert 1 < len(list((directory / "curves").iterdir())) <= 4
    pd.testing.assert_frame_equal(load(directory).curves(), expected.curves(), check_exact=True)


def test_a_newer_format_and_a_strangers_study_file_are_left_alone(stored, tmp_path):
    path = stored(STUDY).folder / "study.json"
    path.write_text(path.read_text().replace('"rlsweep_format": 4', '"rlsweep_format": 5'))
    for attempt in (lambda: load(path.parent), lambda: stored(STUDY)):
        with pytest.raises(InputError, match="needs a newer rlsweep"):
            attempt()
    (tmp_path / "study.json").write_text("mine")
    with pytest.raises(InputError, match="not rlsweep's"):
        stored(STUDY, tmp_path)
    assert (tmp_path / "study.json").read_text() == "mine"


def test_an_extending_study_computes_only_its_own_rule(rlsweep, without_ray, tmp_path):
    (tmp_path / "base.yaml").write_text("{task: boyan, steps: 300, algorithms: [TD, ETD]}")
    (tmp_path / "mine.yaml").write_text(
        "{extends: base.yaml, rules: {Own: own.py}, algorithms: {Own: {}}}"
    )
    rule = (
        "def Own(step, w, *, alpha):\n    return {'w': w + 1 * alpha * step.td_error(w) * step.x}"
    )
    rlsweep("run", "base.yaml", *QUIETLY)
    for source, computed in (
        (rule, True),
        (rule + " # why", False),
        (rule.replace("1", "2"), True),
    ):
        (tmp_path / "own.py").write_text(source)
        without_ray.clear()
        assert f"to run: {50 * computed} runs" in rlsweep("run", "mine.yaml", "--dry-run").out
        assert rlsweep("run", "mine.yaml", *QUIETLY).status == 0
        assert {run_batch.setting.algorithm for run_batch in without_ray} == (
            {"Own"} if computed else set()
        )
    (tmp_path / "own.py").unlink()  # Views need none of the user's code.
    assert read_csv(rlsweep("export", "results/mine"))["algorithm"].tolist() == ["TD", "ETD", "Own"]
    both = read_csv(
        rlsweep("export", "results/mine", "--all", "--values", "--where", "algorithm=Own")
    )
    assert both["rule"].nunique() == 2


def test_export_columns_and_full_floats(stored, rlsweep):
    results = stored(STUDY | {"rerun": True})
    labels = ["algorithm", "alpha", "lmbda"]
    for flags, columns, rows in [
        ([], ["runs", "auc", "auc_stderr", "final", "final_stderr", "diverged"], 4),
        (["--runs"], ["run", "auc", "final"], 16),
        (["--runs", "--fresh"], ["run", "auc", "final"], 8),
        (["--curves"], ["step", "error", "error_stderr"], 4 * 400),
        (["--weights"], ["run", "subtask", "feature", "weight"], 4 * 6),
        (["--values"], ["run", "subtask", "state", "value", "true_value"], 4 * 8),
    ]:
        table = read_csv(rlsweep("export", results.folder, *flags))
        assert (list(table), len(table)) == (labels + columns, rows)
    assert (
        read_csv(rlsweep("export", results.folder, "--runs"))["auc"].tolist()
        == results.runs["auc"].tolist()
    )


def test_users_text_stays_text(rlsweep, without_ray, tmp_path):
    np.savez("=1+1,2.npz", **get_task("boyan").arrays())
    for task in ("random_walk", "=1+1,2.npz"):
        ended = rlsweep("td", "-t", task, "-ns", 50, "--set", "name=../[red]x", *QUIETLY)
    assert ended.out.startswith("../[red]x: ")
    [directory] = (tmp_path / "results").iterdir()
    assert set(read_csv(rlsweep("export", directory, "--all"))["task"]) == {
        "random_walk",
        "'=1+1,2",
    }


@pytest.mark.filterwarnings("error")
def test_divergence_one_run_and_rerun_false(rlsweep, without_ray):
    ended = rlsweep("td", "-a", 100, 200, "-nr", 1, "-svf", "True", *QUIETLY)
    assert (ended.status, ended.err) == (0, f"Values:  {Path.cwd()}/results/td/values.csv\n")
    assert "There is no winner: no instance is stable." in ended.out
    assert rlsweep("export", "results/td").out.splitlines()[1] == "TD,100,0,1,inf,,inf,,1"
    rlsweep("td", "-a", 0.01, "-nr", 1, "--rerun", "False", *QUIETLY)
    assert not any(run_batch.fresh for run_batch in without_ray)
    assert read_csv(rlsweep("export", "results/td"))["auc_stderr"].isna().all()


def test_only_a_finite_stable_score_wins():
    auc = np.array([np.nan, np.inf, 0.3, 0.7])
    table = pd.DataFrame({"auc": auc, "unstable": is_no_better_than(auc, np.array(0.7))})
    assert rank_instances(table)["auc"].tolist() == [0.3]


@given(st.lists(st.floats(0.001, 10), min_size=2, max_size=30), st.sampled_from([1, 1e-200, 1e250]))
def test_standard_errors_match_scipy_at_any_scale(scores, scale):
    _, stderr = compute_mean_and_stderr(np.array([*scores, np.nan]) * scale)
    assert stderr / scale == pytest.approx(stats.sem(scores), abs=1e-12)


@pytest.mark.slow
def test_results_versions_rise_when_numbers_change(stored):
    """If this fails, stored results are stale: raise the version, and only then the numbers."""
    td = stored(STUDY | {"rerun": True, "algorithms": list(RULES), "override": {"lmbda": 0.5}})
    found = td.instances["auc"].sum(), td.winners["fresh_final"].sum()
    assert found == pytest.approx(
        {1: (5.867239018627105, 4.818322096289896)}[get_family("td").results_version], rel=1e-9
    )
    grid = {"batch_size": 200, "nn_baseline": True, "reward_to_go": True}
    pg = stored({"env": "InvertedPendulum-v4", "iterations": 3, "algorithms": {"PG": grid}})
    found = pg.instances["auc"].item(), np.abs(pg.policy().vector).sum()
    assert found == pytest.approx(
        {1: (13.559524, 494.3578)}[get_family("pg").results_version], rel=1e-4
    )


def test_a_parents_rows_are_copied_once_however_its_parts_merge(rlsweep, without_ray, monkeypatch):
    Path("base.yaml").write_text(str(STUDY))
    Path("child.yaml").write_text("extends: base.yaml")
    monkeypatch.setattr(parts, "MAX_PARTS", 2)
    for runs in (1, 2, 3, 4, 4):
        for name in ("base.yaml", "child.yaml"):
            assert rlsweep("run", name, "--set", f"runs={runs}", *QUIETLY).status == 0
    assert list_runs(without_ray) == 4 * 4
    assert pd.read_parquet("results/child/scores")["runs"].sum() == 4 * 4
    pd.testing.assert_frame_equal(load("results/child").curves(), load("results/base").curves())


def test_all_ranks_errors_and_returns_each_their_own_way(stored):
    errors = stored(STUDY).instances["auc"]
    grid = {"batch_size": 30, "size": [2, 3, 4]}
    results = stored({"env": "CartPole-v1", "iterations": 2, "algorithms": {"PG": grid}})
    best = load(results.folder, all=True).best.set_index("algorithm")["auc"]
    assert best.to_dict() == {"TD": errors.min(), "PG": results.instances["auc"].max()}


@pytest.mark.parametrize("damage", ["study.json", "settings", "both"])
@pytest.mark.parametrize("command", ["td -ns 50", "pg CartPole-v1 -n 1 -b 20"])
def test_the_same_command_repairs_a_directory(command, damage, rlsweep, without_ray):
    words = [*command.split(), "--out", "out", *QUIETLY]
    rlsweep(*words)
    before = rlsweep("export", "out", "--all").out
    if damage != "settings":
        Path("out/study.json").write_bytes(bytes(100))
    if damage != "study.json":
        shutil.rmtree("out/settings")
    without_ray.clear()
    assert rlsweep(*words).status == 0
    assert not without_ray
    assert rlsweep("export", "out", "--all").out == before


def test_a_part_of_a_newer_format_is_refused_and_left_alone(stored):
    directory = stored(STUDY).folder
    [path] = (directory / "curves").iterdir()
    pq.write_table(pq.read_table(path).replace_schema_metadata({"rlsweep_format": "5"}), path)
    with pytest.raises(InputError, match="needs a newer rlsweep"):
        stored(STUDY)
    assert path.exists()
