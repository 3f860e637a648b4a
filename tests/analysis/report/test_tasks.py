"""One study of several algorithms on several tasks: its tables, its figures and its page.

The tests share the study and its page. `Partial` is absent from the task `west`.
"""

import io
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ray_experiments as rx
from ray_experiments.analysis.plots.chart import SCREEN
from ray_experiments.reporting import report
from ray_experiments.reporting.plots import build_figures
from ray_experiments.reporting.tables import format_latex, print_summary
from ray_experiments.reporting.task_panels import iterate_task_panel_charts
from ray_experiments.results.results import StudyResults

TASKS = ["north", "south", "west"]
# `level` matters most, but only `rate` has another best value on each task. `jitter` gives noise
# that the instances do not share.
AGENT = """
import numpy as np

def agent(run, *, rate=1, level=0, jitter=0):
    best_rate = {"north": 1, "south": 2, "west": 1}[run.env]
    noise = np.random.default_rng([run.seed, rate, level, jitter, ord(run.env[0])]).normal()
    for step in range(1, 11):
        yield {"step": step, "return": step * (10 + level - 3 * abs(rate - best_rate) + noise / 4)}
"""
STUDY = """
name: compass
env: [north, south, west]
runs: 6
functions: {Main: 'agent.py:agent', Twin: 'agent.py:agent', Partial: 'agent.py:agent'}
algorithms:
  Main: {jitter: [0, 1], rate: [1, 2], level: [0, 8]}
  Twin: {jitter: [2, 3], level: 8}
  Partial: {rate: [1, 2], level: 4}
"""
SOUTH = "#task-1-2"


@pytest.fixture(scope="module")
def complete_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compass")
    (directory / "agent.py").write_text(AGENT)
    (directory / "study.yaml").write_text(STUDY)
    options = {"wandb": "off", "figures": False, "engine": "inline"}
    return rx.run(directory / "study.yaml", directory / "results", **options)


def restrict_tasks(results, **tasks_by_algorithm):
    """Return `results` as if the named algorithms were run on only the given tasks."""
    sweeps = [
        sweep
        for sweep in results.plan.sweeps
        if sweep.setting.task in tasks_by_algorithm.get(sweep.setting.algorithm, TASKS)
    ]
    return StudyResults(results.store, results.plan.model_copy(update={"sweeps": sweeps}))


@pytest.fixture(scope="module")
def results(complete_results):
    return restrict_tasks(complete_results, Partial=["north", "south"])


@pytest.fixture(scope="module")
def page(results, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "get_report_images", lambda *_: [])
        path.write_bytes(report.render_report([results]))
    return path


def get_fresh_scores(results, key):
    return results.reruns.loc[key, "auc"].to_numpy()


def get_overall_key(results, task):
    """Return the key on `task` of the overall winner with the best IQM among those on all tasks."""
    winner = results.across.query("algorithm != 'Partial'").sort_values("iqm").iloc[-1]
    rows = results.instances.query("task == @task")
    names = ["algorithm", "rate", "level", "jitter"]
    return rows.index[(rows[names] == winner[names]).all(axis=1)].item()


def assert_ticked_curves_are_in_view(tab):
    curves = tab.get_curves(f"{SOUTH} .picked")
    assert len(curves) == len(tab.find_all(f"{SOUTH} .explorer tbody :checked"))
    plot = tab.find(f"{SOUTH} .picked .plot")
    assert tab.evaluate("arguments[0].data.every(trace => trace.visible === true)", plot)
    x_range, y_range = np.array(tab.get_axis_ranges(f"{SOUTH} .picked"))
    if tab.evaluate("arguments[0].layout.yaxis.type", plot) == "log":
        y_range = 10**y_range
    for x, y in curves.values():
        assert x_range[0] <= min(x) and max(x) <= x_range[1]
        assert y_range[0] <= min(y) and max(y) <= y_range[1]


def test_the_results_table_has_intervals_and_marks_the_best(results, capsys):
    print_summary(results)
    terminal, latex = capsys.readouterr().out, format_latex(results)
    lines = terminal.partition("Results by task, tuned on each task:\n")[2].splitlines()
    assert lines[0].split() == ["algorithm", *TASKS]
    rows = {name: cells for name, *cells in (re.split(r"  +", line) for line in lines[2:5])}
    assert rows["Partial"][2] == "not run"
    for key, best in results.best.iterrows():
        cell, scores = (
            rows[best["algorithm"]][TASKS.index(best["task"])],
            get_fresh_scores(results, key),
        )
        expected = [scores.mean(), *stats.t.interval(0.95, 5, scores.mean(), stats.sem(scores))]
        assert list(map(float, re.findall(r"[\d.]+", cell))) == pytest.approx(expected, abs=0.051)
        is_best = best["fresh_auc"] == results.best.groupby("task")["fresh_auc"].max()[best["task"]]
        assert cell.endswith("*") == is_best
        latex_row = re.search(rf"{best['algorithm']} & (.*)", latex)[1]
        latex_cell = latex_row.split(" & ")[TASKS.index(best["task"])]
        assert rf"${cell.split()[0]}\ [" in latex_cell
        assert latex_cell.startswith(r"\textbf") == is_best
    # Twin has Main's best parameters on north, but not on south.
    assert {rows["Main"][0][-1], rows["Twin"][0][-1]} == {"*", "†"}
    assert rows["Twin"][1].endswith("]")


def test_the_ranking_says_where_a_difference_is_not_clear(results, page, open_report):
    tab = open_report(page)
    [statement] = tab.get_texts(".overview .statement")
    assert re.search("With one setting for 3 tasks, .* ranks first, with no clear", statement)
    assert "Partial" not in statement
    assert "Partial is not run on west" in tab.find(".overview .headline").text

    ranking = pd.read_csv(tab.download("a[download*='ranking'][download$='.csv']"))
    runs = results.runs
    bounds = results.instances.groupby("task")["auc"].quantile([0.05, 0.95]).unstack()
    low, high = (runs["task"].map(bounds[quantile]) for quantile in (0.05, 0.95))
    runs = runs.assign(score=(runs["auc"] - low) / (high - low)).query("algorithm != 'Partial'")
    seed_means = runs.pivot_table("score", ["algorithm", "rate", "level", "jitter"], "run")
    seed_means = seed_means.loc[seed_means.mean(axis=1).sort_values(ascending=False).index]
    assert ranking["normalized_score"].tolist() == pytest.approx(seed_means.mean(axis=1).tolist())
    p = stats.ttest_rel(seed_means.iloc[1:], seed_means.iloc[:1], axis=1).pvalue
    assert ranking["corrected_p"].min() == pytest.approx(
        p.min() * 45
    )  # 10 instances have 45 pairs.
    # Four instances have rate 1 and level 8, and differ only by noise.
    assert ranking["verdict"].tolist()[1:4] == ["no clear difference"] * 3
    assert ranking["verdict"].tolist()[6:] == ["clearly worse"] * 4

    captions = tab.get_texts(".overview h3")
    assert "The ranking of 12 instances on north and south, on the sweep's runs" in captions


def test_algorithms_that_share_no_task_are_not_compared(complete_results, capsys):
    print_summary(
        restrict_tasks(complete_results, Main=["north"], Twin=["south"], Partial=["west"])
    )
    terminal = capsys.readouterr().out
    assert "the study has no overall winner" in terminal
    assert re.search(r"^Twin +not run +[\d.]+ \[.*\] +not run$", terminal, re.MULTILINE)


def test_the_parameter_to_tune_is_named_though_another_is_more_important(results, capsys):
    importance = results.importance.query("algorithm == 'Main'").set_index("parameter")
    assert importance["importance"].idxmax() == "level"
    print_summary(results)
    terminal = capsys.readouterr().out
    assert re.search(r"^Main .* 3 of 3 .*  1 +rate$", terminal, re.MULTILINE)
    assert "on each task, tune rate for Main and Partial." in terminal


@pytest.mark.slow
def test_the_overall_winner_is_shown_on_a_task_that_it_does_not_win(results, page, open_report):
    tab, key = open_report(page), get_overall_key(results, "south")
    expected = get_fresh_scores(results, key).mean()
    [sentence] = tab.get_texts(f"{SOUTH} .overall-winner")
    assert float(re.search(r"scores ([\d.]+) ± .* 6 fresh runs", sentence)[1]) == pytest.approx(
        expected, abs=0.051
    )
    curves = tab.get_curves(f"{SOUTH} .leaders")
    [name] = (name for name in curves if "[overall winner]" in name)
    assert np.mean(curves[name][1]) == pytest.approx(expected, rel=1e-4)
    assert re.fullmatch(r"Main( \(.*rate = 2.*)?", next(iter(curves)))
    roles = tab.get_column("algorithm's best on", f"{SOUTH} .explorer")
    assert roles[0] == "this task"
    assert "all tasks" in roles
    by_task = pd.read_csv(tab.download("a[download*='one-instance-for-all-tasks.csv']"))
    row = by_task[
        (by_task["task"] == "south") & (by_task["algorithm"] == results.labels["algorithm"][key])
    ]
    assert row["auc"].item() == pytest.approx(expected)


@pytest.mark.slow
def test_every_ticked_curve_is_in_view_after_each_interaction(page, open_report):
    tab = open_report(page)
    assert_ticked_curves_are_in_view(tab)
    last_row = f"{SOUTH} .explorer tbody tr:last-child"
    for selector in (last_row, *[f"{SOUTH} .picked .{name}" for name in ("log-scale", "smooth")]):
        tab.find(selector).click()
        assert_ticked_curves_are_in_view(tab)
    ticks = [float(text) for text in tab.get_texts(f"{SOUTH} .picked .ytick")]
    assert len(ticks) > 2 and ticks == sorted(set(ticks))

    tab.drag_to_zoom(f"{SOUTH} .picked")
    tab.find(f"{SOUTH} .picked .legendtoggle").click()
    plot = tab.find(f"{SOUTH} .picked .plot")
    tab.wait_until(lambda: tab.evaluate("arguments[0].data[0].visible", plot) == "legendonly")
    tab.find(f"{SOUTH} .clear-picks").click()
    assert tab.get_texts(f"{SOUTH} .picked .annotation-text") == ["Tick a row to draw its curve."]
    for selector in (f"{SOUTH} .explorer tbody tr", last_row):
        tab.find(selector).click()
        assert_ticked_curves_are_in_view(tab)


@pytest.mark.slow
def test_a_reload_keeps_filters_sorting_and_ticks(page, open_report):
    def read_state():
        names = list(tab.get_curves("#task-1-1 .picked"))
        return names, tab.get_texts("#task-1-1 .explorer tbody tr"), tab.get_texts("output")

    tab = open_report(page)
    initial = read_state()
    tab.filter("level", "<8")
    tab.sort("auc")
    tab.find(".algorithms input[value=Partial]").click()
    tab.find(".explorer tbody tr").click()
    tab.find("nav a[href='#task-1-2']").click()
    expected = read_state()
    assert all(new != old for new, old in zip(expected, initial, strict=True))
    tab.browser.refresh()
    tab.wait_until_ready()
    assert read_state() == expected


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_every_cell_is_within_the_screen(page, open_report, scheme):
    tab = open_report(page, width=360, height=640, scheme=scheme)
    cells = "[...document.querySelectorAll('tbody td')]"
    assert tab.evaluate(f"Math.max(...{cells}.map(td => td.getBoundingClientRect().right))") <= 360
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    label = "getComputedStyle(document.querySelector('.table td:nth-child(2)'), '::before').content"
    assert "north" in tab.evaluate(label)


@pytest.mark.slow
def test_every_csv_has_numeric_columns_and_names_its_task(results, page, open_report):
    tab = open_report(page)
    tab.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    text_columns = {"algorithm", "task", "first", "second", "parameter", "verdict", "note"}
    text_columns |= {"tune_per_task", "best", "fresh"}
    names = []
    sections = {"#task-1-1": "north", SOUTH: "south", "#task-1-3": "west", ".overview": None}
    for section, task in sections.items():
        for control in tab.find_all(f"{section} :is(a[download$='.csv'], .save-csv)"):
            path = tab.download(control)
            table = pd.read_csv(path)
            names.append(path.name)
            assert len(table)
            assert set(table.select_dtypes(exclude=["number", "bool"])) <= text_columns, path.name
            if task:
                assert task in path.name
                assert set(table["task"]) == {task}
    assert len(set(names)) == len(names) > 30

    saved = pd.read_csv(tab.download(f"{SOUTH} a[download$='.csv']")).set_index("algorithm")
    expected = results.best.query("task == 'south'").set_index("algorithm").loc[saved.index]
    for name in ("auc", "auc_stderr", "runs"):
        assert saved[name].tolist() == pytest.approx(expected[f"fresh_{name}"].tolist())
    assert saved["rate"].tolist() == expected["rate"].tolist()


@pytest.mark.slow
def test_every_latex_download_compiles_and_its_caption_stands_alone(
    results, page, open_report, compile_to_text
):
    tab, exported, sources = open_report(page), format_latex(results), []
    tab.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    for section, task in {
        "#task-1-1": "north",
        SOUTH: "south",
        "#task-1-3": "west",
        ".overview": "north",
    }.items():
        controls = tab.find_all(f"{section} :is(a[download$='.tex'], .save-latex)")
        section_sources = [tab.download(control).read_text() for control in controls]
        assert section_sources[0] in exported
        for source in section_sources:
            caption = re.search(r"\\caption\{(.*)\}", source)[1]
            assert task in caption and "return" in caption, caption
            assert "standard error" in caption or r"\pm" not in source
            assert r"95\%" in caption or r"\ [" not in source
        sources += section_sources
    text = compile_to_text("\n\\clearpage\n".join([*sources, exported]), "booktabs,graphicx")
    assert "U+" not in text
    assert len(re.findall(r"Table \d+:", text)) == len(sources) + exported.count(r"\caption")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["screen", "paper"])
def test_one_figure_has_a_panel_for_each_task(results, size):
    figure = build_figures(results, size)["results-by-task"]
    assert [axes.get_title() for axes in figure.axes] == TASKS
    for task, axes in zip(TASKS, figure.axes, strict=True):
        means = {line.get_label(): line.get_ydata().mean() for line in axes.lines}
        best = results.best[results.best["task"] == task]
        assert means == pytest.approx(dict(zip(best["algorithm"], best["fresh_auc"], strict=True)))
    assert "Partial" not in means


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdfinfo"), reason="needs poppler's pdfinfo and pdffonts")
def test_figures_open_at_full_size_and_download_for_a_paper(results, open_report, tmp_path):
    (tmp_path / "report.html").write_bytes(report.render_report([results]))
    tab = open_report(tmp_path / "report.html", width=360, height=640)
    tab.find(".drawn img").click()
    assert tab.find("dialog img").size["width"] >= 900
    tab.find("dialog button").click()
    tab.wait_until(lambda: not tab.find_all("dialog"))

    assert all("south" in caption for caption in tab.get_texts(f"{SOUTH} figcaption"))
    assert "Partial is not run on west" in tab.get_texts(".overview figcaption")[0]
    for control in [tab.find(".drawn a"), *tab.find_all(f"{SOUTH} .drawn a")]:
        path = tab.download(control)
        assert "south" in path.name or path.name == "compass-results-by-task.pdf"
        assert "Page size:       252 x" in subprocess.check_output(["pdfinfo", path], text=True)
        fonts = subprocess.check_output(["pdffonts", path], text=True)
        assert "TrueType" in fonts and "Type 3" not in fonts


@pytest.mark.slow
def test_the_pages_commands_reproduce_the_study_with_an_empty_cache(
    complete_results, no_figures, open_report, launch, rlsweep, tmp_path
):
    page = complete_results.folder.parent / "complete.html"
    page.write_bytes(report.render_report([complete_results]))
    tab = open_report(page)
    shutil.move(tab.download(".recipe"), tmp_path)
    programs = {"python": [sys.executable], "rlsweep": [sys.executable, "-m", "ray_experiments"]}
    for program, *argv in map(shlex.split, tab.find(".commands").text.splitlines()):
        variables = {"RLSWEEP_CACHE": str(tmp_path / "cache"), "WANDB_MODE": "disabled"}
        process = launch(*programs[program], *argv, **variables)
        assert process.wait() == 0, process.err
    [path] = tmp_path.glob("results/**/report.html")
    expected = rlsweep("export", complete_results.folder, "--runs").out
    assert rlsweep("export", path.parent, "--runs").out == expected
    assert len(pd.read_csv(io.StringIO(expected))) == 3 * 12 * 6


@pytest.mark.slow
def test_many_tasks_get_rows_and_runs_of_one_number_get_a_figure_of_scores(
    store_lookup_study, rlsweep
):
    tasks = [f"task{index}" for index in range(5)]
    results = store_lookup_study({"A": {"rows": 1}, "B": {"rows": 1, "level": 3}}, env=tasks)
    lines = rlsweep("show", results.folder).out.partition("Results by task:\n")[2].splitlines()
    assert lines[0].split() == ["task", "A", "B"]
    assert [(line.split()[0], line[-1]) for line in lines[2:7]] == [(task, "*") for task in tasks]
    with SCREEN.apply_style():
        [chart] = iterate_task_panel_charts(results, SCREEN)
    points = [line.get_ydata()[0] for line in chart.figure.axes[0].lines]
    assert points == pytest.approx(results.best.query("task == 'task0'")["auc"].tolist())
