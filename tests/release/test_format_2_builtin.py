"""Results directories of release 0.2 open completely, and exactly the valid runs are reused.

record_format_2_builtin.py wrote the data.
"""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx

DATA = Path(__file__).parent / "data_format_2_builtin"
EXPORTS = sorted(path.stem for path in DATA.glob("exports/*.csv"))
QUIET = ("--wandb", "off", "--no-figures")


@pytest.fixture
def copy_directory(tmp_path):
    shutil.copytree(DATA / "studies", tmp_path / "studies")
    return lambda name: shutil.copytree(DATA / "stored" / name, tmp_path / name)


@pytest.fixture(params=["study file", "results directory"])
def run_again(request, rlsweep, without_ray):
    """Run the study of a copied directory, and return what the command printed to stderr."""

    def run(directory):
        source = f"studies/{directory.name}.yaml" if request.param == "study file" else directory
        process = rlsweep("run", source, "--out", directory, *QUIET)
        assert process.status == 0, process.err
        return process.err

    return run


def export_table(rlsweep, directory, *flags):
    process = rlsweep("export", directory, *flags)
    assert process.status == 0, process.err
    return pd.read_csv(io.StringIO(process.out))


def read_export(name):
    return pd.read_csv(DATA / "exports" / f"{name}.csv")


def list_computed_runs(run_batches, *parameter_names):
    return sorted(
        (
            *(run_batch.instances[0].parameters[name] for name in parameter_names),
            run_batch.runs.start,
        )
        for run_batch in run_batches
        if not run_batch.fresh
    )


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_equal_those_of_the_release(name, copy_directory, rlsweep):
    study, *flags = name.split(".")
    table = export_table(rlsweep, copy_directory(study), *(f"--{flag}" for flag in flags))
    expected = read_export(name)
    pd.testing.assert_frame_equal(table[expected.columns], expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["own_rule", "pg", "ppo", "lander", "own_environment"])
def test_all_stored_runs_are_found_without_the_study(name, copy_directory):
    runs = rx.load(copy_directory(name), all=True).runs
    assert sorted(runs["auc"]) == pytest.approx(sorted(read_export(f"{name}.runs")["auc"]))


@pytest.mark.parametrize("name", ["own_rule", "lander", "own_environment"])
def test_unaffected_studies_compute_nothing(name, copy_directory, run_again, without_ray, rlsweep):
    directory = copy_directory(name)
    # The notice about changed library versions only says how to compute the runs again.
    assert "again" not in run_again(directory).replace("To compute them again, use", "")
    assert without_ray == []
    table = export_table(rlsweep, directory, "--runs")
    pd.testing.assert_frame_equal(table, read_export(f"{name}.runs"), check_exact=True)


def test_ppo_computes_only_the_instances_that_the_fixes_change(
    copy_directory, run_again, without_ray
):
    directory = copy_directory("ppo")
    keys_before = set(rx.load(directory).instances.index)

    assert "PPO computes 8 stored runs of an earlier release again" in run_again(directory)

    # Three batches of 280 exceed the 800 steps by exactly 5%, and three of 320 by more.
    affected = [(200, True), (280, True), (320, False), (320, True)]
    computed = list_computed_runs(without_ray, "batch_size", "normalize_observations")
    assert computed == [(*instance, run) for instance in affected for run in (0, 1)]
    assert len(keys_before & set(rx.load(directory).instances.index)) == 2
    assert keys_before < set(rx.load(directory, all=True).instances.index)
    assert "again" not in run_again(directory)
    assert len(without_ray) == 8


def test_pg_computes_only_the_runs_whose_last_batch_is_shortened(
    copy_directory, run_again, without_ray, stored, rlsweep, tmp_path
):
    last_rows = read_export("pg.curves").groupby(["batch_size", "run"], as_index=False).last()
    last_start = last_rows["TimestepsSoFar"] - last_rows["TimestepsThisBatch"]
    affected = last_rows[last_start + last_rows["batch_size"] > 420]
    assert 0 < (affected["batch_size"] == 120).sum() < 4
    directory = copy_directory("pg")

    assert "of an earlier release again" in run_again(directory)

    expected = list(zip(affected["batch_size"], affected["run"], strict=True))
    assert list_computed_runs(without_ray, "batch_size") == expected
    from_scratch = stored(tmp_path / "studies/pg.yaml")
    for flags in (["--curves"], ["--curves", "--fresh"]):
        migrated, computed = (
            export_table(rlsweep, path, *flags).drop(columns="Time")
            for path in (directory, from_scratch.folder)
        )
        pd.testing.assert_frame_equal(migrated, computed, rtol=1e-4)


def test_ppo_computes_unaffected_instances_as_the_release_did(copy_directory, stored, tmp_path):
    released = rx.load(copy_directory("ppo"))
    results = stored(tmp_path / "studies/ppo.yaml")
    shared_keys = results.instances.index.intersection(released.instances.index).tolist()
    assert len(shared_keys) == 2
    computed, expected = (
        version.curves(shared_keys).drop(columns="Time") for version in (results, released)
    )
    # Other CPUs round float32 differently.
    pd.testing.assert_frame_equal(computed, expected, rtol=1e-4, atol=1e-6)


def read_checkpoint_times(directory):
    [path] = directory.glob("progress/*.npz")
    with np.load(path) as checkpoint:
        assert 0 < len(checkpoint["Time"]) < 12
        return checkpoint["Time"].tolist()


def test_an_unaffected_checkpoint_is_resumed(copy_directory, run_again, rlsweep):
    directory = copy_directory("unfinished_ppo")
    times = read_checkpoint_times(directory)
    run_again(directory)
    assert rx.load(directory).curves()["Time"].tolist()[: len(times)] == times
    curves = export_table(rlsweep, directory, "--curves").drop(columns="Time")
    expected = pd.read_csv(DATA / "uninterrupted.csv").drop(columns="Time")
    pd.testing.assert_frame_equal(curves, expected, rtol=1e-4, atol=1e-6)


def test_an_affected_checkpoint_is_not_resumed(copy_directory, run_again, stored, tmp_path):
    directory = copy_directory("unfinished_normalized_ppo")
    times = read_checkpoint_times(directory)
    run_again(directory)
    curves = rx.load(directory).curves()
    assert curves["Time"].iloc[0] != times[0]
    expected = stored(tmp_path / "studies/unfinished_normalized_ppo.yaml").curves()
    pd.testing.assert_frame_equal(curves.drop(columns="Time"), expected.drop(columns="Time"))
