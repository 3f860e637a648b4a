"""The report's explorer in a real browser: exact values, the chart's axes, and LaTeX downloads."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver import ActionChains

from ray_experiments.analysis.report import latex
from ray_experiments.analysis.report.tables import Table
from ray_experiments.reporting.report import write_report

pytestmark = pytest.mark.usefixtures("no_figures")

# 195 instances, many of whose scores are equal once they are rounded for display.
GTD_GRID = {"alpha": {"log2": [-18, -6]}, "eta": {"log2": [-6, 8]}, "lmbda": 0}
UNSTABLE_GRID = {"alpha": [2**-9, 2**-7, 2**-5, 2, 4, 2**20]}


def read_displayed_rows(tab):
    return pd.read_csv(tab.download(".save-csv"))


def toggle_row(tab, heading, value):
    tab.filter(heading, value)
    tab.find(".explorer tbody tr").click()


def assert_curves_are_in_view(tab, curve_count):
    curves = tab.get_curves()
    assert len(curves) == curve_count
    values = np.array([y for _, y in curves.values()], float)
    low, high = tab.get_axis_ranges()[1]
    assert low <= np.nanmin(values) < np.nanmax(values) <= high
    assert np.nanmax(values) - np.nanmin(values) > 0.3 * (high - low)


@pytest.mark.slow
def test_sorting_uses_exact_values(td, open_report):
    results = td({"GTD": GTD_GRID}, runs=3, steps=200)
    tab = open_report(write_report(results))
    tab.sort("η")
    tab.sort("auc")
    assert read_displayed_rows(tab)["auc"].tolist() == sorted(results.instances["auc"])
    tab.sort("η")
    tab.sort("final")
    tab.sort("final")
    expected = sorted(results.instances["final"], reverse=True)
    assert read_displayed_rows(tab)["final"].tolist() == expected


def test_bounds_on_scores_are_exact_in_the_page_and_in_where(td, open_report, rlsweep):
    results = td({"GTD": GTD_GRID, "TD": UNSTABLE_GRID}, runs=3, steps=200)
    tab, instances = open_report(write_report(results)), results.instances
    assert np.isinf(instances["auc"]).any()
    score = float(instances["auc"].sort_values().iloc[100])
    above, below = score * (1 + 1e-7), score * (1 - 1e-7)
    bounds = [">0.687", "<0.68", f"<{above}", f"<={below}", f">{below}", f"<{score}", f"=<{score}"]
    for bound in bounds:
        expected = sorted(instances.query("auc" + bound.replace("=<", "<="))["auc"])
        tab.filter("auc", bound)
        assert sorted(read_displayed_rows(tab)["auc"]) == expected, bound
        exported = rlsweep("export", results.folder, "--where", f"auc{bound}").out
        table = pd.read_csv(io.StringIO(exported))
        assert sorted(table["auc"]) == expected, bound


@pytest.mark.slow
def test_parameters_sort_by_exact_value_and_text_is_not_a_number(store_lookup_study, open_report):
    levels = [1 / 3 + 2e-8, 1 / 3, 1 / 3 + 1e-8]
    results = store_lookup_study({"A": {"level": levels, "kind": [3, "1/2", 'a,"b"']}}, runs=3)
    tab = open_report(write_report(results))
    tab.sort("level")
    rows = read_displayed_rows(tab)
    assert rows["level"].tolist() == sorted(levels * 3)
    assert set(rows["kind"]) == {"3", "1/2", 'a,"b"'}
    tab.filter("kind", ">0")
    assert tab.get_column("kind") == ["3"] * 3
    tab.filter("kind", "")
    tab.filter("picked again", "<1%")
    assert tab.get_column("picked again") == ["0%"] * 6


@pytest.mark.slow
def test_every_ticked_curve_is_in_view(td, open_report):
    tab = open_report(write_report(td({"TD": UNSTABLE_GRID})))
    tab.get_curves()
    tab.find(".clear-picks").click()
    toggle_row(tab, "α", "2^-9")
    toggle_row(tab, "α", "2^-7")
    assert_curves_are_in_view(tab, 2)

    tab.drag_to_zoom()
    [zoomed_steps, _] = tab.get_axis_ranges()
    toggle_row(tab, "α", "2^-5")
    assert_curves_are_in_view(tab, 3)
    assert tab.get_axis_ranges()[0] == zoomed_steps

    toggle_row(tab, "α", "2")  # It diverges before the zoomed steps.
    assert tab.get_column("unstable") == ["yes"]
    assert_curves_are_in_view(tab, 4)
    assert tab.get_axis_ranges()[0][0] == 0


@pytest.mark.slow_except(".picked")
@pytest.mark.parametrize("chart", [".leaders", ".picked"])
def test_a_double_click_restores_the_view_before_the_zoom(td, open_report, chart):
    tab = open_report(write_report(td({"TD": {"alpha": [2**-7, 2**-5]}, "ETD": {"alpha": 2}})))
    tab.get_curves(chart)
    for _ in ("linear", "log"):
        expected = tab.get_axis_ranges(chart)
        tab.drag_to_zoom(chart)
        zoomed = tab.get_axis_ranges(chart)
        tab.evaluate("dispatchEvent(new Event('afterprint'))")  # This redraws the chart.
        assert tab.get_axis_ranges(chart) == zoomed
        ActionChains(tab.browser).pause(0.4).double_click(tab.find(f"{chart} .nsewdrag")).perform()
        tab.wait_until(lambda zoomed=zoomed: tab.get_axis_ranges(chart) != zoomed)
        np.testing.assert_allclose(tab.get_axis_ranges(chart), expected, rtol=1e-2)
        tab.find(f"{chart} .log-scale").click()


@pytest.mark.slow
def test_a_tap_on_a_phone_shows_a_tooltip(td, open_report):
    """Plotly counts a tap and the mouse events that follow it as a double click."""
    results = td({"TD": {"alpha": [2**-7, 2**-5]}, "ETD": {"alpha": 2}})
    tab = open_report(write_report(results), width=360, height=640)
    for chart in (".leaders", ".picked"):
        tab.get_curves(chart)
        expected = tab.get_axis_ranges(chart)
        tab.tap(f"{chart} .nsewdrag")
        tab.wait_until(lambda chart=chart: "TD" in "".join(tab.get_texts(f"{chart} .hoverlayer")))
        assert tab.get_axis_ranges(chart) == expected


@pytest.mark.slow
def test_log_scale_is_disabled_while_a_curve_is_not_positive(store_lookup_study, open_report):
    tab = open_report(
        write_report(store_lookup_study({"A": {"level": [-50, 10, 20, 30], "noise": 0.1}}))
    )
    tab.get_curves()
    assert not tab.find(".leaders .log-scale").is_enabled()
    option, layout = (
        tab.find(".picked .log-scale"),
        "document.querySelector('.picked .plot').layout",
    )
    option.click()
    assert tab.evaluate(f"{layout}.yaxis.type") == "log"

    toggle_row(tab, "level", "-50")
    assert not option.is_enabled()
    assert not option.is_selected()
    assert_curves_are_in_view(tab, 4)
    toggle_row(tab, "level", "-50")
    assert option.is_enabled()


@pytest.mark.slow
def test_a_filtered_latex_download_compiles_with_every_row(td, open_report, compile_to_text):
    tab = open_report(write_report(td({"GTD": GTD_GRID}, runs=3, steps=20)))
    tab.filter("α", "≤ 2⁻⁶")
    tab.filter("η", "≠ −1")
    source = tab.download(".save-latex").read_text()
    text = compile_to_text(source, "booktabs,graphicx")
    assert len(re.findall(r"^\s*GTD ", text, re.MULTILINE)) == 195
    assert set(re.findall(r"Table \d+", text)) == {"Table 1"}
    assert "≤" in text


def test_latex_compiles_with_any_character_and_any_row_count(compile_to_text):
    characters = [*map(chr, range(0x400)), *latex.REPLACEMENTS, *"⁻⁶中٣🙂"]
    rows = [
        {"text": character, "index": f"row{index}"}
        for index, character in enumerate(characters * 2)
    ]
    text = compile_to_text(latex.render_table(Table("".join(latex.REPLACEMENTS)[:60], rows)))
    assert re.findall(r"row(\d+)", text) == [str(index) for index in range(len(rows))]
    assert "(U+4E2D)" in text
