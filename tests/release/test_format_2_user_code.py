"""User-code results of release 0.2 open completely, and their study files compute them again."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.families.user_code.seeds import compute_run_seed

DATA = Path(__file__).parent / "data_format_2" / "own_code"  # from record_own_code.py
EXPORTS = sorted(path.stem for path in DATA.glob("exports/*.csv"))
STUDIES = ["files", "race", "search", "tasks"]
NOTICE = "scored under rlsweep 0.2's rules"
QUIET = ("--wandb", "off", "--no-figures")


@pytest.fixture
def copy_results(tmp_path):
    return lambda name: shutil.copytree(DATA / "stored" / name, tmp_path / name)


def read_export(name):
    return pd.read_csv(DATA / "exports" / f"{name}.csv")


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_equal_the_releases(name, copy_results, rlsweep):
    study, *flags = name.split(".")
    process = rlsweep("export", copy_results(study), *(f"--{flag}" for flag in flags))
    assert NOTICE in process.err
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(process.out)), read_export(name), rtol=1e-9
    )


@pytest.mark.parametrize("name", STUDIES)
def test_every_run_is_loaded_and_shown(name, copy_results, rlsweep, caplog):
    directory = copy_results(name)
    runs = rx.load(directory, all=True).runs
    assert NOTICE in caplog.text
    assert sorted(runs["auc"]) == pytest.approx(sorted(read_export(f"{name}.runs")["auc"]))
    assert NOTICE in rlsweep("show", directory).out


def test_the_report_has_the_notice(copy_results, rlsweep):
    directory = copy_results("race")
    assert rlsweep("report", directory).status == 0
    assert "scored under rlsweep 0.2" in (directory / "report.html").read_text()


def test_files_and_logs_are_kept(copy_results):
    results = rx.load(copy_results("files"))
    climb, script = (results.best.query(f"algorithm == '{name}'") for name in ("Climb", "Script"))
    seed = compute_run_seed(1, 2, False)
    assert (results.files(script, run=2) / "seed.txt").read_text() == str(seed)
    last_height = results.curves(climb).query("run == 2")["return"].iloc[-1]
    assert float((results.files(climb, run=2) / "height.txt").read_text()) == last_height
    log_path = results.folder / "logs" / f"run_{climb.index[0]}_2.log"
    assert log_path.read_text() == f"finished with seed {seed}\n"


@pytest.mark.parametrize("name", STUDIES)
def test_running_a_finished_directory_computes_nothing(name, copy_results, rlsweep, without_ray):
    assert rlsweep("run", copy_results(name), *QUIET).status == 0
    assert not without_ray


def test_the_study_file_computes_the_runs_again_and_says_why(
    copy_results, rlsweep, without_ray, tmp_path
):
    directory = copy_results("race")
    study_path = shutil.copytree(DATA / "studies", tmp_path / "studies") / "race.yaml"
    old_keys = set(rx.load(directory).instances.index)

    process = rlsweep("run", study_path, "--out", directory, "--reuse", *QUIET)
    assert f"Scale are computed again, because the stored ones were {NOTICE}" in process.err
    results = rx.load(directory)
    assert len(without_ray) == len(results.runs) + len(results.reruns)
    assert results.best["size"].tolist() == [2]
    assert old_keys < set(rx.load(directory, all=True).instances.index)
    assert NOTICE not in "".join(rlsweep("run", study_path, "--out", directory, *QUIET)[1:])
