"""Rendering figures in worker processes changes no file, and leaves no process."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from ray_experiments.analysis.plots.chart import PAPER
from ray_experiments.reporting import drawing, report
from ray_experiments.reporting.charts import iterate_study_charts

# It has no main guard. It prints its workers' pids, and waits for a line while they render.
SCRIPT = """
import multiprocessing
from matplotlib.figure import Figure
from ray_experiments.analysis.plots.chart import Chart
from ray_experiments.analysis.plots.chart import PAPER
from ray_experiments.reporting.drawing import render_charts

def wait_for_input():
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    input()

charts = [(0, Chart(str(index), "", Figure((1, 1)))) for index in range(9)]
print(len(list(render_charts(charts, PAPER, 2, wait_for_input))))
"""


@pytest.fixture
def results(td, monkeypatch):
    """A small study, whose figures go to workers in batches of four."""
    monkeypatch.setattr(drawing, "MAX_FIGURES_IN_MEMORY", 4)
    monkeypatch.setattr(drawing, "MIN_FIGURES_FOR_WORKERS", 3)
    return td({"TD": {"alpha": [0.01, 0.1], "lmbda": [0, 0.9]}})


@pytest.fixture
def script_process(tmp_path):
    """`SCRIPT`, running in a directory with a file that shadows a standard module."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pickle.py").write_text("raise SystemExit('shadowed')")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    argv = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(argv, cwd=tmp_path / "project", text=True, **pipes) as process:
        yield process


def render_study(results, cpus, background_callback=None):
    with PAPER.apply_style():
        charts = iterate_study_charts(results, PAPER)
        return list(drawing.render_charts(charts, PAPER, cpus, background_callback))


def test_workers_render_the_same_files_in_the_same_order(results, saved_charts):
    expected = render_study(results, cpus=1)
    assert len(saved_charts) == len(expected) > 4
    saved_charts.clear()
    environment = dict(os.environ)
    assert render_study(results, cpus=2) == expected
    assert 0 < len(saved_charts) < len(expected)  # Both this process and the worker rendered some.
    assert not multiprocessing.active_children()
    assert os.environ == environment


def test_figures_are_saved_even_if_packing_the_report_fails(results, monkeypatch):
    def raise_error(studies):
        raise ValueError("cannot pack")

    monkeypatch.setattr(drawing, "count_available_cpus", lambda limit: 2)
    monkeypatch.setattr(report.page, "pack_studies", raise_error)
    with pytest.raises(ValueError, match="cannot pack"):
        report.write_report(results)
    assert (results.folder / "figures/learning-curves.png").is_file()


def test_an_interrupt_ends_the_workers(results):
    workers = []

    def raise_interrupt():
        workers.extend(multiprocessing.active_children())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        render_study(results, 2, raise_interrupt)
    assert [worker.is_alive() for worker in workers] == [False]


def test_a_killed_worker_is_reported(results):
    def kill_workers():
        for worker in multiprocessing.active_children():
            worker.kill()

    with pytest.raises(ChildProcessError, match="was killed"):
        render_study(results, 2, kill_workers)


def test_workers_run_no_file_of_the_user_and_ignore_sigint(script_process):
    os.kill(int(script_process.stdout.readline()), signal.SIGINT)
    assert script_process.communicate("\n", timeout=120) == ("9\n", "")


def test_workers_exit_when_their_parent_is_killed(script_process):
    assert len(script_process.stdout.readline().split()) == 1
    script_process.kill()
    # The worker inherits the pipes, so they reach EOF only once it has exited.
    assert script_process.communicate(timeout=120) == ("", "")
