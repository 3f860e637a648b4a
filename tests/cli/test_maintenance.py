"""`rlsweep merge` and `rlsweep clean`, including the state that a kill at each step leaves."""

import io
import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest

import ray_experiments as rx

TRAIN = """
def train(run, *, level=0):
    if level < 0:
        raise ValueError("level is negative")
    (run.folder / "model.txt").write_text(f"level {level}")
    for step in (50, 100):
        yield {"step": step, "return": level + run.rng.random() + OFFSET}
        run.checkpoint()

OFFSET = 0
"""


@pytest.fixture
def run_study(stored, tmp_path):
    """A function that stores a study in `out`, even if runs fail."""

    def store_study(out, levels, offset="0", reuse=False, **config):
        (tmp_path / "train.py").write_text(TRAIN.replace("OFFSET = 0", f"OFFSET = {offset}"))
        study = {"name": "demo", "runs": 1, "total_steps": 100, "rerun": False}
        study |= {"functions": {"F": "train.py:train"}, "algorithms": {"F": {"level": levels}}}
        (tmp_path / "study.yaml").write_text(json.dumps(study | config))
        with suppress(rx.TrialsFailed):
            stored(tmp_path / "study.yaml", tmp_path / out, reuse=reuse)
        return rx.load(tmp_path / out)

    return store_study


@pytest.fixture
def record_steps(tmp_path):
    """A context manager that yields a copy of `directory` from before each change to it."""

    @contextmanager
    def record_copies(directory):
        copies = []

        def wrap_method(method):
            def copy_and_call(path, *arguments, **keywords):
                if path.is_relative_to(directory) and (path.exists() or arguments):
                    copies.append(shutil.copytree(directory, tmp_path / f"step{len(copies)}"))
                return method(path, *arguments, **keywords)

            return copy_and_call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "unlink", "hardlink_to"):
                patch.setattr(Path, name, wrap_method(getattr(Path, name)))
            yield copies

    return record_copies


def read_tree(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_contents(directory, everything=False):
    """Return each run's curve and file, and the failures."""
    results = rx.load(directory, everything)
    curves = results.curves()[["level", "run", "step", "return"]]
    runs = results.runs.dropna(subset="auc")
    files = {
        (key, run): [path.read_text() for path in results.files([key], run).iterdir()]
        for key, run in zip(runs.index, runs["run"], strict=True)
    }
    return sorted(curves.itertuples()), files, sorted(results.failures.index)


def test_merged_grids_equal_one_study_of_them_all(run_study, rlsweep, without_ray, tmp_path):
    sources = [run_study("a", [1, 2], runs=2).folder, run_study("b", [-1, 2, 3], runs=2).folder]
    before = list(map(read_tree, sources))
    assert rlsweep("merge", "a", "b", "--out", "c").status == 0
    assert list(map(read_tree, sources)) == before
    expected = run_study("whole", [1, 2, -1, 3], runs=2)
    assert read_contents("c") == read_contents("whole")
    pd.testing.assert_frame_equal(rx.load("c").instances, expected.instances)
    assert all(path.stat().st_nlink == 2 for path in tmp_path.glob("c/files/*"))

    without_ray.clear()
    run_study("c", [1, 2, 3], runs=2)
    assert without_ray == []


def test_merged_algorithms_are_one_study(td, rlsweep, tmp_path):
    grids = {"TD": {"alpha": [0.01, 0.02], "lmbda": 0}, "GTD": {"alpha": 0.01, "lmbda": 0}}
    for name, grid in grids.items():
        td({name: grid}, tmp_path / name)
    rlsweep("merge", "TD", "GTD", "--out", "TD")
    pd.testing.assert_frame_equal(rx.load("TD").best, td(grids).best)


def test_different_studies_stay_apart_in_a_merge(run_study, rlsweep):
    run_study("a", [1])
    run_study("b", [1], offset="100")
    assert "--all` shows them" in rlsweep("merge", "a", "b", "--out", "c").out
    assert read_contents("c") == read_contents("a")
    assert sorted(rx.load("c", all=True).runs["auc"] // 100) == [0, 1]


def test_merge_keeps_both_logs_of_a_run(run_study, rlsweep, tmp_path):
    for name in "ab":
        (log,) = run_study(name, [-1]).folder.glob("logs/*")
        log.write_text(f"printed in {name}\n" * (1 + (name == "b")))
    for _ in range(2):
        rlsweep("merge", "a", "b", "--out", "a")
    assert (tmp_path / "a/logs" / log.name).read_text() == "printed in a\n" + "printed in b\n" * 2


def test_merge_refuses_runs_that_read_different_inputs(run_study, rlsweep, monkeypatch, tmp_path):
    for name in "12":
        monkeypatch.setenv("DEMO_OFFSET", name)
        run_study(
            name, [int(name)], offset="0; import os; train.__doc__ = os.getenv('DEMO_OFFSET')"
        )
    status, _, error = rlsweep("merge", "1", "2", "--out", "c")
    assert status == 2 and "read another $DEMO_OFFSET" in error and not (tmp_path / "c").exists()


def test_merge_refuses_unsuitable_directories(run_study, rlsweep, tmp_path):
    run_study("a", [1])
    assert "holds no results" in rlsweep("merge", "a", "absent", "--out", "c").err
    assert "neither empty nor" in rlsweep("merge", "a", "--out", tmp_path).err
    assert not (tmp_path / "c").exists() and not (tmp_path / "absent").exists()


@pytest.mark.parametrize("out", ["a", pytest.param("c", marks=pytest.mark.slow)])
def test_a_merge_that_is_killed_at_any_step_can_be_repeated(
    out, run_study, rlsweep, record_steps, tmp_path
):
    run_study("a", [1])
    run_study("b", [-1, 2])
    original = read_contents("a")
    with record_steps(tmp_path / out) as copies:
        rlsweep("merge", "a", "b", "--out", out)
    expected = read_contents(out)
    assert len(copies) > 5 and len(expected[1]) == 2
    for copy in copies:
        if out == "a":
            assert read_contents(copy) in (original, expected)
        sources = ["b"] if out == "a" else ["a", "b"]
        assert rlsweep("merge", *sources, "--out", copy).status == 0
        assert read_contents(copy) == expected


@pytest.fixture
def cluttered(run_study):
    """A directory with something of each category, and a part that mixes two of them."""
    run_study("out", [-1, 1], offset="100")
    run_study("out", [-1, 1, 2, 3, 4, 9])
    return run_study("out", [1, 2, 3, 4, 5, 6, 7, 8], race={"steps": [50, 100]})


def test_clean_deletes_nothing_without_confirmation(cluttered, rlsweep):
    before = read_tree(cluttered.folder)
    status, output, _ = rlsweep("clean", "out")
    assert status == 0 and "Nothing was deleted" in output and " 0 bytes" not in output
    assert rlsweep("clean", "out", "--delete", "stale").status == 2
    assert rlsweep("clean", "out", "--yes").status == 2
    assert read_tree(cluttered.folder) == before


def test_clean_deletes_only_the_confirmed_categories(cluttered, rlsweep, monkeypatch, without_ray):
    def list_scores():
        return sorted(rx.load("out", all=True).runs["auc"].dropna())

    before, curves = list_scores(), cluttered.curves()
    terminal = io.StringIO("y\nn\n\nyes\n")  # It ends before the question about checkpoints.
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    assert "Deleted stale and files" in rlsweep("clean", "out").out
    assert list_scores() == [score for score in before if score < 100] != before
    assert any(cluttered.folder.glob("logs/*")) and any(cluttered.folder.glob("progress/*"))
    assert len(list(cluttered.folder.glob("data/*"))) == 1

    rlsweep("clean", "out", "--delete", "other-studies", "logs", "checkpoints", "--yes")
    assert rlsweep("clean", "out").out.count(" 0 bytes") == 5
    results = rx.load("out")
    pd.testing.assert_frame_equal(results.curves(), curves)
    assert set(rx.load("out", all=True).instances["level"]) == set(range(1, 9))
    assert (results.files() / "model.txt").read_text() == "level 8"
    assert len(list(results.folder.glob("files/*"))) == 1
    without_ray.clear()
    rlsweep("run", "out", "--wandb", "off", "--no-figures")
    assert without_ray == []


def test_clean_keeps_the_files_of_an_incomplete_study(run_study, rlsweep):
    first_parts = set(run_study("out", [1, 2]).folder.glob("scores/*"))
    directory = run_study("out", [1, 2, 3]).folder
    for path in set(directory.glob("scores/*")) - first_parts:
        path.unlink()
    assert "is incomplete" in rlsweep("clean", "out", "--delete", "files", "--yes").out
    assert len(list(directory.glob("files/*"))) == 3


def test_a_clean_that_is_killed_at_any_step_loses_nothing_else(run_study, rlsweep, record_steps):
    run_study("out", [1], offset="100")
    run_study("out", [-2, -1, 1, 2, 3])
    directory = run_study("out", [-1, 2, 3]).folder
    expected, flags = read_contents("out"), ["--delete", "stale", "other-studies", "--yes"]
    with record_steps(directory) as copies:
        rlsweep("clean", "out", *flags)
    assert len(copies) > 8
    for copy in copies:
        assert read_contents(copy) == expected
        assert rlsweep("clean", copy, *flags).status == 0
        assert read_contents(copy, everything=True) == expected
        assert len(pd.read_parquet(copy / "scores")) == 2
        assert len(list(copy.glob("curves/*"))) == len(list(copy.glob("scores/*")))
        assert len(list(copy.glob("data/*"))) == 1


def test_reuse_shares_files_which_outlive_their_stale_originals(run_study, rlsweep):
    run_study("out", [1, 2])
    directory = run_study("out", [1, 2], offset="0 * 1", reuse=True).folder
    paths, expected = list(directory.glob("files/*")), read_contents("out")
    assert (len(paths), len({path.stat().st_ino for path in paths})) == (4, 2)
    assert "other hard links keep" in rlsweep("clean", "out", "--delete", "stale", "--yes").out
    assert read_contents("out", everything=True) == expected
