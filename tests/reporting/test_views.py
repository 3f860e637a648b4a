"""No view outlives its study, and no file of the user's is replaced or removed."""

import shutil
from pathlib import Path

import pytest

from ray_experiments import load
from ray_experiments.execution import engines
from ray_experiments.reporting import drawing, outputs
from ray_experiments.reporting.views import ViewDirectory

STUDY = {"task": "collision", "runs": 2, "steps": 50, "algorithms": {"TD": {"alpha": 64}}}
TD = ["td", "--algorithm", "TD", "--task", "collision", "--num_of_runs", 2, "--num_steps", 50]
TD += ["--wandb", "off", "--out", "r"]


def list_views(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    suffixes = {".png", ".pdf", ".html", ".csv", ".gif"}
    return {path.relative_to(directory).as_posix() for path in paths if path.suffix in suffixes}


def test_figures_are_drawn_once(stored, saved_charts):
    results = stored(STUDY, figures=True)
    assert (results.folder / "figures/waterfall.pdf").read_bytes().startswith(b"%PDF")
    before = list_views(results.folder)
    drawn = outputs.get_figures(load(stored(STUDY).folder))
    assert [figure.name for figure in drawn] == [chart.name for chart in saved_charts]
    assert list_views(results.folder) == before

    drawn[0].path.unlink()
    assert outputs.get_figures(results) == drawn
    assert list_views(results.folder) == before


@pytest.mark.slow_except("another grid")
@pytest.mark.parametrize("alphas", [[0.02], [0.01, 0.02]], ids=["another grid", "a wider grid"])
def test_no_view_outlives_its_study_when_the_next_is_interrupted(
    rlsweep, without_ray, monkeypatch, alphas
):
    assert rlsweep(*TD, "--alpha", 0.01, "--save_value_function", "True").status == 0
    assert rlsweep("plot", "r", "--where", "alpha=0.01").status == 0
    assert {"report.html", "values.csv", "figures/waterfall.png"} <= list_views("r")
    Path("r/figures/mine.png").write_text("the user's own")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(engines, "run_rounds", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rlsweep(*TD, "--alpha", *alphas)
    assert list_views("r") == {"figures/mine.png"}


def test_the_user_s_own_report_and_figures_are_kept(stored, tmp_path):
    directory = tmp_path / "results"
    (directory / "figures").mkdir(parents=True)
    user_files = {"report.html", "figures/waterfall.png"}
    for name in user_files:
        (directory / name).write_text("the user's own")
    stored(STUDY, figures=True)
    assert {"report-2.html", "figures/waterfall-2.png", "figures/waterfall-2.pdf"} <= list_views(
        directory
    )

    user_files.add(
        "figures/learning-curves.pdf"
    )  # A figure that the user has edited is theirs too.
    (directory / "figures/learning-curves.pdf").write_text("the user's own")
    stored(STUDY | {"seed": 1})
    assert list_views(directory) == user_files
    assert {(directory / name).read_text() for name in user_files} == {"the user's own"}


def test_plot_replaces_only_its_own_files_in_out(stored, rlsweep):
    directory = stored(STUDY).folder
    Path("waterfall.pdf").write_text("the user's own")
    for _ in range(2):
        printed = rlsweep("plot", directory, "--out", ".").out.split()
        assert printed == ["learning-curves.png", "waterfall-2.png"]
    assert Path("waterfall.pdf").read_text() == "the user's own"


def test_the_report_of_a_directory_without_an_index_is_kept(rlsweep):
    shutil.copytree(Path(__file__).parents[1] / "release/data/stored/own_rule", "old")
    Path("old/report.html").write_text("from 0.1")
    assert rlsweep("report", "old").status == 0
    assert Path("old/report.html").read_text() == "from 0.1"
    assert "report-2.html" in list_views("old")


def test_an_index_from_elsewhere_removes_nothing_outside(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "keep.png").write_bytes(b"known")
    directory = ViewDirectory(tmp_path / "results")
    for name in ("../keep.png", str(tmp_path / "keep.png")):
        directory.add_to_index(name, b"known", "old")
    directory.remove_stale_files("new")
    assert (tmp_path / "keep.png").exists()


def test_a_failure_to_draw_costs_no_result(stored, monkeypatch, caplog):
    monkeypatch.setattr(drawing, "iterate_study_charts", lambda *_: 1 / 0)
    assert len(stored(STUDY, figures=True).runs) == 2
    assert "ZeroDivisionError" in caplog.text
