"""The report in a real browser. `open_report` also checks that the page makes no request."""

import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from selenium.webdriver import ActionChains

from ray_experiments.analysis.formatting import format_value, format_with_stderr
from ray_experiments.analysis.report import filters, latex, page
from ray_experiments.analysis.report.tables import Table
from ray_experiments.errors import InputError
from ray_experiments.reporting import report
from ray_experiments.reporting.report import write_report

GRID = {"alpha": {"log2": [-12, 6]}, "lmbda": [0, 0.9]}
HOSTILE = "</script><script>document.title='run'</script><img src=x><b>&amp;%{y}"


@pytest.fixture
def grid_results(td, no_figures):
    return td({"TD": GRID, "ETD": GRID})


def parse_means(cells):
    return [float(cell.partition(" ± ")[0].replace("diverged", "inf")) for cell in cells]


def test_the_first_screen_explains_the_study_and_has_one_score(td, open_report):
    results = td({"TD": {"alpha": [2**-9, 2**-5]}, "ETD": {"alpha": [64, 128]}}, description="Why.")
    tab = open_report(write_report(results))
    facts, best = " ".join(tab.get_texts(".facts dd")), results.best.iloc[0]
    assert "collision" in facts
    assert "RMSVE; lower is better" in facts
    assert "4 instances × 5 runs of 500 steps" in facts
    assert tab.get_texts(".description") == ["Why."]
    assert tab.get_texts(".statement") == ["TD (α = 2⁻⁵) did best."]
    score = format_with_stderr(best["fresh_auc"], best["fresh_auc_stderr"])
    assert tab.get_texts(".score strong") == [score]
    assert tab.get_texts(".headline dt") == ["α", "fresh runs", "±"]
    assert list(tab.get_curves(".leaders")) == ["TD", "ETD"]
    assert tab.evaluate("document.querySelector('.leaders .plot').offsetTop") < 400

    leaderboard = ".table:first-of-type"
    assert tab.get_column("auc on fresh runs", leaderboard)[0] == score
    assert tab.get_column("instance", leaderboard)[:2] == ["α = 2⁻⁵", "none is stable"]
    assert all(tab.evaluate("[...document.images].map(image => image.naturalWidth)"))
    assert tab.download(".drawn a").read_bytes().startswith(b"%PDF")


def test_picked_rows_are_drawn_with_their_own_curves(grid_results, open_report):
    tab = open_report(write_report(grid_results))
    tab.find(".clear-picks").click()
    tab.filter("α", "2^-9")
    tab.filter("λ", "0.9")
    for row in (1, 2):
        tab.find(f".explorer tbody tr:nth-child({row})").click()
    drawn = tab.get_curves()
    assert sorted(drawn) == ["ETD (α = 2⁻⁹, λ = 0.9)", "TD (α = 2⁻⁹, λ = 0.9)"]
    for name, (x, y) in drawn.items():
        rows = grid_results.instances.query("alpha == 2**-9 and lmbda == 0.9")
        expected = grid_results.curves(rows[rows["algorithm"] == name.split()[0]])
        assert x == expected["step"].tolist()
        assert y == pytest.approx(expected["error"].tolist(), rel=1e-4)

    area = tab.find(".picked .nsewdrag")
    ActionChains(tab.browser).move_to_element(area).move_by_offset(3, 3).perform()
    tab.wait_until(lambda: "TD (α = 2⁻⁹, λ = 0.9)" in "".join(tab.get_texts(".picked .hoverlayer")))
    ActionChains(tab.browser).drag_and_drop_by_offset(area, 150, 60).perform()
    layout = "document.querySelector('.picked .plot').layout"
    tab.wait_until(lambda: tab.evaluate(f"{layout}.xaxis.range[0]") > 200)
    tab.find(".picked .log-scale").click()
    assert tab.evaluate(f"{layout}.yaxis.type") == "log"

    tab.find(".algorithms input[value=ETD]").click()
    assert list(tab.get_curves()) == ["TD (α = 2⁻⁹, λ = 0.9)"]
    assert tab.get_column("algorithm") == ["TD"]
    svg = ElementTree.parse(tab.download(".picked .save-svg")).getroot()
    assert "TD (α = 2⁻⁹, λ = 0.9)" in "".join(svg.itertext())


@pytest.mark.slow
def test_noisy_curves_start_smoothed_and_say_so(store_lookup_study, no_figures, open_report):
    results = store_lookup_study({"A": {"rows": 200, "slope": 0}})
    tab, exact = open_report(write_report(results)), results.compute_mean_curves().popitem()[1].mean
    assert tab.get_curves()["A"][1][100] == pytest.approx(exact[95:106].mean(), abs=1e-3)
    assert "5 runs of about 200 logged steps" in tab.get_texts(".facts dd")[2]
    assert "smoothed" in tab.get_texts(".picked .xtitle")[0]
    tab.find(".picked .smooth").click()
    assert tab.get_curves()["A"][1] == pytest.approx(exact, abs=1e-3)


def test_the_table_sorts_and_filters(grid_results, open_report):
    tab, table = open_report(write_report(grid_results)), grid_results.instances
    assert tab.find("output").text == "Rows 1 to 15 of 76."
    tab.find(".next").click()
    assert parse_means(tab.get_column("auc")) == pytest.approx(
        sorted(table["auc"])[15:30], abs=0.006
    )
    tab.sort("final")
    assert parse_means(tab.get_column("final")) == pytest.approx(
        sorted(table["final"])[:15], abs=0.006
    )

    tab.filter("algorithm", "etd")
    tab.filter("λ", "0.9")
    for text in ("2⁻⁶", "2^-6", "1/64", "0.015625"):
        tab.filter("α", text)
        assert tab.get_column("α") == ["2⁻⁶"]
    for text in ("≤ 2^-11", "<2⁻¹⁰", "2^-12..2^-11", "1/4096, 1/2048"):
        tab.filter("α", text)
        assert sorted(tab.get_column("α")) == ["2⁻¹²", "2⁻¹¹"]
    tab.filter("auc", displayed := tab.get_column("auc")[0])
    assert tab.get_column("auc") == [displayed]

    tab.filter("α", "small")
    assert "The filter on α is not understood" in tab.find(".problem").text
    assert tab.get_column("α") == []


NUMBERS = [2**-10, 2**-6, 0.1, 1 / 3, 0.5, 1, -2, 64, 1e-5, np.inf, None]
WORDS = ["TD", "GTD", "a, b", "1", True, False, [64, 64], [64], None]
FILTERS = [  # a column's values, a filter, and the values that pass, or None if it is refused
    *((NUMBERS, text, [2**-6]) for text in ("2⁻⁶", "2^-6", "2**(-6)", "1/64", "= 0.015625")),
    *((NUMBERS, text, [0.1, 1 / 3, 0.5]) for text in ("0.1..1/2", "0.1 to 50%", "0.1–0.5")),
    (NUMBERS, "0.1-0.5", [0.1, 1 / 3, 0.5]),
    (NUMBERS, "0.000976562", [2**-10]),
    (NUMBERS, "1/3", [1 / 3]),
    (NUMBERS, "1e-5", [1e-5]),
    (NUMBERS, "≤ 2^-10", [2**-10, -2, 1e-5]),
    (NUMBERS, ">0.333333 <=1", [0.5, 1]),
    *((NUMBERS, text, [1, 64, np.inf]) for text in ("≥1", "=>1", "=> 1", "=>=1")),
    *((NUMBERS, text, [0.5, 1]) for text in ("=>0.5 =<1", ">0.4 =< 1")),
    (NUMBERS, "=<-2", [-2]),
    (["<pad>", "<PAD>"], "=<pad>", ["<pad>"]),
    (NUMBERS, "−2, inf, null", [-2, np.inf, None]),
    (NUMBERS, "-3..-1", [-2]),
    (NUMBERS, "≠ <1, null", [1, 64, np.inf]),
    (NUMBERS, "7", []),
    *((NUMBERS, text, None) for text in ("2^", "1/0", "<", "=<", "<>1", "0.1..", "0.5,", "tiny")),
    (WORDS, "td", ["TD"]),
    (WORDS, "TD,GTD", ["TD", "GTD"]),
    (WORDS, "a, b", ["a, b"]),
    (WORDS, "1", ["1"]),
    (WORDS, "no", [False]),
    (WORDS, "[64,64], [64]", [[64, 64], [64]]),
    (WORDS, "ETD", None),
]


@pytest.mark.slow
def test_the_page_and_the_command_line_read_filters_and_write_latex_alike(
    td, no_figures, open_report
):
    tab = open_report(write_report(td({"TD": {}})))
    script = """(() => {
        const values = new ColumnValues(arguments[0], arguments[0].map(parseNumber));
        try { return values.match(arguments[1]); }
        catch (error) { if (error instanceof FilterSyntaxError) return null; throw error; }
    })()"""
    for values, text, expected in FILTERS:
        column, texts = pd.Series(values, dtype=object), list(map(format_value, values))
        if expected is None:
            with pytest.raises(InputError):
                filters.match_filter(column, text)
        else:
            expected = [item in map(format_value, expected) for item in texts]
            assert filters.match_filter(column, text).tolist() == expected, text
        assert tab.evaluate(script, texts, text) == expected, text
    cells = [*map(format_value, NUMBERS + WORDS), "1.2e+07 ± 3e-09", "α = 2⁻⁶ & 5%", "", HOSTILE]
    assert tab.evaluate("arguments[0].map(formatLatexCell)", cells) == list(
        map(latex.format_cell, cells)
    )
    for row_count in (0, 30, 61):
        table = Table("≤ é 中 🙂", [{"α": str(row), "*": "٣"} for row in range(row_count)])
        arguments = table.caption, table.headings or [""], table.cells
        assert tab.evaluate("renderLatexTable(...arguments)", *arguments) == latex.render_table(
            table
        )


def test_tables_download_as_filtered(grid_results, open_report, rlsweep):
    tab = open_report(write_report(grid_results))
    tab.filter("α", "<= 2^-10")
    exported = rlsweep("export", grid_results.folder, "--where", "alpha<=2^-10").out
    expected = pd.read_csv(io.StringIO(exported)).sort_values("auc", ignore_index=True)
    saved = pd.read_csv(tab.download(".save-csv"))
    assert len(saved) == 12
    pd.testing.assert_frame_equal(saved[expected.columns], expected, check_dtype=False)

    tex = tab.download(".save-latex").read_text()
    assert tex.count("$2^{-12}$") == 4
    assert "500 steps), filtered from 76" in tex
    leaderboard = pd.read_csv(tab.download(".table a[download$='.csv']"))
    best = grid_results.best.sort_values("fresh_auc")
    assert leaderboard["alpha"].tolist() == best["alpha"].tolist()
    assert leaderboard["auc"].tolist() == pytest.approx(best["fresh_auc"].tolist())
    assert r"\toprule" in tab.download(".table a[download$='.tex']").read_text()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's pdftotext")
def test_on_a4_the_last_column_is_whole_and_a_filter_is_named(
    store_lookup_study, no_figures, open_report, tmp_path
):
    values = {"kind": ["a_fairly_long_choice", "another_long_choice"], "flag": [True, False]}
    values |= {"net": [[256, 256, 256], [512, 512, 512]], "cap": [None, 123456.5]}
    results = store_lookup_study(
        {"A_long_algorithm_name": values | {"level": [1234.5, 4321.5]}}, runs=3
    )
    tab = open_report(write_report(results), scheme="dark")
    tab.filter("flag", "true")
    assert tab.get_texts(".explorer th")[-1] == "picked again"
    last_column = tab.get_column("picked again")
    (tmp_path / "page.pdf").write_bytes(tab.print_to_pdf())

    command = [
        "pdftotext",
        "-layout",
        "-x",
        "0",
        "-y",
        "0",
        "-W",
        "562",
        "-H",
        "842",
    ]  # less a margin
    text = subprocess.check_output([*command, tmp_path / "page.pdf", "-"], text=True)
    table = text.partition("Explore")[2]
    assert "filtered from 32 (flag: true)" in table
    assert re.findall(r"(\S+%) *$", table, re.MULTILINE) == last_column


def test_a_phone_shows_the_winner_at_once_and_dark_mode_follows_the_system(
    grid_results, open_report
):
    tab = open_report(write_report(grid_results), width=360, height=640, scheme="dark")
    for selector in (".statement", ".score strong"):
        box = tab.evaluate("arguments[0].getBoundingClientRect()", tab.find(selector))
        assert box["bottom"] < 640
        assert box["right"] <= 360
    tab.get_curves()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    background = tab.find("body").value_of_css_property("background-color")
    assert max(map(int, re.findall(r"\d+", background)[:3])) < 60


@pytest.mark.slow
def test_long_names_fit_in_a_phones_legend(td, no_figures, open_report):
    grid = {"alpha": [0.0123, 0.0234], "lmbda": [0.123456, 0.234567], "eta": [1.23456, 2.34567]}
    results = td({"TDRC": grid | {"tdrc_beta": [0.123456, 0.234567]}})
    tab = open_report(write_report(results), width=360, height=640)
    tab.get_curves()
    boxes = tab.evaluate(
        "[...document.querySelectorAll('.picked .legendtext')].map(x => x.getBoundingClientRect())"
    )
    assert boxes
    assert max(box["right"] for box in boxes) <= 360


def test_users_text_stays_text(store_lookup_study, no_figures, open_report):
    results = store_lookup_study(
        {"A": {"kind": [HOSTILE, "=1+1"]}},
        name=HOSTILE,
        description=HOSTILE,
        descriptions={"A": HOSTILE},
    )
    tab = open_report(write_report(results))
    assert tab.browser.title.startswith(HOSTILE)
    assert tab.get_texts("h1") == tab.get_texts(".description") == [HOSTILE]
    assert HOSTILE in tab.get_column("kind")
    assert f"A (kind = {HOSTILE})" in tab.get_curves()
    assert tab.evaluate("document.images.length") == 0
    assert "'=1+1" in tab.download(".save-csv").read_text()


@pytest.mark.slow
def test_a_large_study_keeps_each_algorithms_best_with_rounded_curves(
    grid_results, open_report, monkeypatch
):
    limits = {"MAX_INSTANCES_PER_TASK": 20, "CURVE_POINTS": 2000, "PRECISE_INSTANCES": 0}
    for name, limit in limits.items():
        monkeypatch.setattr(page, name, limit)
    tab = open_report(write_report(grid_results))
    assert "holds 20 of the 76 instances" in " ".join(tab.find(".explorer .notice").text.split())
    saved = pd.read_csv(tab.download(".save-csv"))
    assert saved["auc"].tolist() == pytest.approx(
        grid_results.ranking.groupby("algorithm").head(10)["auc"].tolist()
    )
    x, y = next(iter(tab.get_curves().values()))
    expected = grid_results.curves(grid_results.ranking.head(1), stride=5)
    assert x == expected["step"].tolist()
    assert y == pytest.approx(expected["error"].tolist(), rel=0.01)


@pytest.mark.slow
def test_each_task_has_its_own_winner_and_a_race_gives_run_counts(td, no_figures, open_report):
    tasks = ["collision", {"task": "collision", "steps": 50, "name": "short"}]
    results = td({"TD": {"alpha": {"log2": [-10, -2]}}}, task=tasks, race=True, runs=9)
    tab = open_report(write_report(results))
    assert tab.get_texts(".task-title") == ["collision", "short"]
    assert tab.get_texts(".overview .statement")[0].startswith("With one setting for 2 tasks, TD")
    assert "IQM" in tab.get_texts(".overview .headline dt")
    scores = [
        format_with_stderr(*pair) for pair in results.best[["fresh_auc", "fresh_auc_stderr"]].values
    ]
    assert tab.get_texts(".task .score strong") == scores
    assert tab.get_column("runs", "#task-1-2 .explorer") == list("933111111")
    assert all(re.search(r"\d runs?\)$", name) for name in tab.get_curves("#task-1-2 .picked"))


@pytest.mark.slow
def test_one_page_holds_studies_with_nothing_stored_no_winner_a_search_or_mixed_families(
    td, store_lookup_study, no_figures, open_report, rlsweep, tmp_path
):
    td({"TD": {}}, tmp_path / "empty")
    shutil.rmtree(tmp_path / "empty" / "scores")
    td({"TD": {"alpha": [64, 128]}}, tmp_path / "diverged", steps=2000)
    search = {"method": "random", "samples": 3}
    td({"TD": {"alpha": {"log2": [-8, -4]}}}, tmp_path / "search", search=search, runs=1)
    td({"TD": {}})
    store_lookup_study({"A": {"level": [1, 20]}}, select={"reach": 10})
    assert "No run is stored yet." in rlsweep("show", "empty").out

    assert rlsweep("report", "empty", "diverged", "search", "results").status == 0
    statements = open_report(tmp_path / "report.html").get_texts(".statement")
    assert statements[:2] == ["No run is stored yet.", "There is no winner: no instance is stable."]
    assert re.fullmatch(r"TD \(α = 0\.0\d+\) did best\.", statements[2])
    assert statements[3] == "A (level = 20) did best."

    assert rlsweep("report", "results", "--all").status == 0
    tab = open_report(tmp_path / "results" / "report-all.html")
    assert tab.get_texts(".task-title") == ["own task", "collision"]
    assert [text.split("(")[-1] for text in tab.get_texts(".score span")] == [
        "higher is better)",
        "lower is better)",
    ]


def test_past_the_limit_a_task_keeps_its_row_but_has_no_part(td, no_figures, monkeypatch):
    monkeypatch.setattr(report, "MAX_TASK_PARTS", 2)
    tasks = [{"task": "collision", "steps": steps, "name": f"t{steps}"} for steps in (10, 20, 30)]
    text = write_report(td({"TD": {"alpha": [0.01, 0.1]}}, task=tasks)).read_text("utf-8")
    assert re.findall(r'"task-title">(\w+)<', text) == ["t10", "t20"]
    assert "<td>t30</td>" in text
    assert "Only the first 2 tasks" in text


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_winner_is_on_top_and_every_curve_can_be_told_apart(
    td, no_figures, open_report, scheme
):
    algorithms = ["TD", "GTD", "GTD2", "PGTD2", "HTD", "TDRC", "ETD", "ETDLB", "TB", "Vtrace"]
    results = td({name: {"alpha": 2**-7, "lmbda": 0} for name in algorithms}, runs=3, steps=300)
    tab = open_report(write_report(results), scheme=scheme)
    names = list(tab.get_curves(".leaders"))
    [merged] = (name for name in names if "TB" in name)  # At λ = 0, these three rules are one.
    assert set(re.findall(r"\w+", merged)) >= {"TD", "TB", "Vtrace", "identical"}

    paths = "[...document.querySelectorAll('.leaders .cartesianlayer .js-line')]"
    styles = tab.evaluate(f"{paths}.map(path => [path.style.stroke, path.style.strokeWidth])")
    widths = [float(width.removesuffix("px")) for _, width in styles]
    assert len(widths) == len(names)
    assert widths[-1] > 1.5 * max(widths[:-1])  # The last path is painted on top.
    assert styles[-1][0] == tab.evaluate(
        "document.querySelector('.leaders .legend .js-line').style.stroke"
    )
    assert results.instances.sort_values("auc")["algorithm"].iloc[0] in names[0]
    colors = [list(map(int, re.findall(r"\d+", color))) for color, _ in styles]
    assert pdist(colors).min() > 60
