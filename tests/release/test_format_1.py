"""Results directories of release 0.1 open completely, and their runs are reused."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx

EXPORTS = sorted(path.stem for path in Path(__file__).parent.glob("data/exports/*.csv"))
FINISHED = ["own_rule", "search", "cartpole", "rllib"]
QUIET = ("--wandb", "off", "--no-figures")


def export_table(rlsweep, directory, *flags):
    process = rlsweep("export", directory, *flags)
    assert process.status == 0, process.err
    return pd.read_csv(io.StringIO(process.out))


def read_export(data, name):
    table = pd.read_csv(data / "exports" / f"{name}.csv")
    table["algorithm"] = table["algorithm"].replace("PPO", "RLlibPPO")
    return table


def list_parts(directory):
    return sorted(path.relative_to(directory) for path in directory.glob("*/*.parquet"))


@pytest.fixture(params=["study file", "results directory"])
def run_again(request, data, rlsweep, tmp_path, without_ray):
    """Return a function that runs a released directory's study, from either source."""

    def run(directory):
        if request.param == "results directory":
            process = rlsweep("run", directory, *QUIET)
        else:
            studies = shutil.copytree(data / "studies", tmp_path / "studies")
            file = studies / f"{directory.name}.yaml"
            file.write_text(file.read_text().replace(" PPO:", " RLlibPPO:"))
            process = rlsweep("run", file, "--out", directory, *QUIET)
        assert process.status == 0, process.err

    return run


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_are_the_releases(name, data, copy_released, rlsweep):
    study, *flags = name.split(".")
    table = export_table(rlsweep, copy_released(study), *(f"--{flag}" for flag in flags))
    pd.testing.assert_frame_equal(table, read_export(data, name), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["cartpole", "rllib", "own_environment"])
def test_policies_act_as_in_the_release(name, data, copy_released):
    recorded = json.loads((data / "policies.json").read_text())[name]
    observations = np.array(recorded["observations"])
    results = rx.load(copy_released(name))
    assert set(results.instances.index) == set(map(int, recorded["actions"]))
    for key, actions in recorded["actions"].items():
        policy, rng = results.policy([int(key)]), np.random.default_rng(0)
        assert (
            "".join(str(policy(observation)) for observation in observations)
            == actions["likeliest"]
        )
        assert (
            "".join(str(policy(observation, rng)) for observation in observations)
            == actions["sampled"]
        )


@pytest.mark.parametrize("name", FINISHED)
def test_everything_stored_is_found_without_the_study(name, data, copy_released):
    instances = rx.load(copy_released(name), all=True).instances
    assert sorted(instances["auc"]) == pytest.approx(sorted(read_export(data, name)["auc"]))


@pytest.mark.parametrize("name", FINISHED)
def test_finished_runs_are_not_computed_again(
    name, data, copy_released, run_again, rlsweep, without_ray
):
    directory = copy_released(name)
    before = list_parts(directory)
    run_again(directory)
    assert without_ray == []
    assert set(before) <= set(
        list_parts(directory)
    )  # A run is copied if its instance has a new key.
    table = export_table(rlsweep, directory, "--runs")
    pd.testing.assert_frame_equal(table, read_export(data, f"{name}.runs"), check_exact=True)


def test_an_unfinished_run_resumes_from_its_checkpoint(data, copy_released, run_again, rlsweep):
    directory = copy_released("own_environment")
    [checkpoint_path] = directory.glob("progress/*.npz")
    with np.load(checkpoint_path) as saved:
        times_so_far = saved["Time"].tolist()

    run_again(directory)

    curves = export_table(rlsweep, directory, "--curves")
    uninterrupted = pd.read_csv(data / "uninterrupted.csv")
    pd.testing.assert_frame_equal(
        curves.drop(columns="Time"), uninterrupted.drop(columns="Time"), rtol=1e-9
    )
    # An iteration that was computed again would have another clock reading.
    times = read_export(data, "own_environment.curves")["Time"].tolist() + times_so_far
    assert 0 < len(times_so_far) < 60
    assert curves["Time"].tolist()[: len(times)] == times
    assert not checkpoint_path.exists()
