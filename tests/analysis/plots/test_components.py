"""Styles, scales, ticks and averaging, on synthetic data."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from ray_experiments.analysis.plots import curves, scales
from ray_experiments.analysis.plots.chart import PAPER, SCREEN, create_panel_figure
from ray_experiments.analysis.plots.line_styles import (
    BUILT_IN_STYLES,
    LineStyle,
    assign_algorithm_styles,
    assign_instance_styles,
)
from ray_experiments.analysis.plots.scales import find_levels, fit_parameter
from ray_experiments.analysis.statistics.scores import average_curves, compute_moving_average

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def get_tick_labels(scale):
    axes = Figure().subplots()
    scale.apply_to_x(axes, tick_count=7)
    return [t.get_text() for t in axes.get_xticklabels() if scale.contains(t.get_position()[0])]


def make_curve(*heights):
    mean = np.array(heights, float)
    return curves.Curve("", LineStyle("k"), np.arange(len(mean)), mean, np.zeros(len(mean)))


def test_an_own_algorithms_style_depends_on_its_name_alone():
    alone = assign_algorithm_styles(["Mine"])["Mine"]
    assert assign_algorithm_styles(["Another", "TD", "Mine", "Zebra"])["Mine"] == alone
    script = (
        "from ray_experiments.analysis.plots.line_styles import assign_algorithm_styles;"
        "print(assign_algorithm_styles(['Mine'])['Mine'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(alone)


@given(st.sets(st.text(), max_size=60))
def test_no_two_algorithms_share_a_style(names):
    own = sorted(names - set(BUILT_IN_STYLES))
    styles = assign_algorithm_styles([*own, "PG", "PPO", "RLlibPPO"])
    assert len(set(styles.values())) == len(styles)
    assert assign_algorithm_styles(reversed(styles)) == styles


def test_instances_keep_their_algorithms_color():
    styles = assign_instance_styles({"a": "Mine", "b": "PG", "c": "Mine", "d": "Mine"})
    assert styles["a"] == assign_algorithm_styles(["Mine"])["Mine"]
    assert styles["a"].color == styles["c"].color == styles["d"].color != styles["b"].color
    assert len(set(styles.values())) == 4


@given(st.lists(st.integers(-50, 900), min_size=1))
def test_integers_get_integer_ticks(values):
    labels = get_tick_labels(scales.fit_integer("", np.array(values)))
    assert labels
    assert all(label.lstrip("−").isdigit() for label in labels)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([1, 2, 3], ["1", "2", "3"]),
        ([2.0**-n for n in range(9)], ["2⁻⁸", "2⁻⁶", "2⁻⁴", "0.25", "1"]),
        ([1e-5, 0.01], ["1e-05", "0.01"]),
        ([1e-5, 2e-5, 0.01], ["10⁻⁵", "0.0001", "0.001", "0.01"]),
        ([0, 1, 20_000], ["0", "4k", "8k", "12k", "16k", "20k"]),
        ([True, False], ["false", "true"]),
        (["softmax", None, "greedy"], ["greedy", "softmax", "null"]),
        (["[256]", "[64, 64]", "[64]"], ["[64, 64]", "[64]", "[256]"]),
        ([np.inf, 10.0, np.nan, 2.0], ["2", "10", "∞", "null"]),
        (["auto", 10, 2], ["2", "10", "auto"]),
    ],
)
def test_a_parameter_of_any_type_gets_an_axis(values, labels):
    scale, positions = fit_parameter("p", pd.Series(values))
    assert get_tick_labels(scale) == labels
    assert scale.contains(positions.to_numpy()).all()
    assert positions.is_unique


@given(st.lists(st.none() | st.booleans() | st.integers(-3, 3) | st.text("ab1", max_size=2)))
def test_levels_give_each_value_back(values):
    levels = find_levels(pd.Series(values, dtype=object))
    assert [repr(levels.values[code]) for code in levels.codes] == list(map(repr, values))
    assert len(levels.values) == len(set(map(repr, values)))


def test_a_bad_first_episode_does_not_flatten_a_curve():
    later = np.linspace(-100, -20, 99)
    _, y = curves.fit_metric_scales([make_curve(-9000, *later)], "", "", higher_is_better=True)
    assert -110 < y.low < -100
    _, y = curves.fit_metric_scales([make_curve(-300, *later)], "", "", higher_is_better=True)
    assert y.low < -300


@pytest.mark.parametrize("sign", [1, -1])
def test_a_collapsed_policy_does_not_flatten_the_others(sign):
    curve_list = [make_curve(-100 * sign, 200 * sign), make_curve(-100 * sign, -4e5 * sign)]
    _, y = curves.fit_metric_scales(curve_list, "", "", higher_is_better=sign > 0)
    assert y.high - y.low == pytest.approx(330)


def test_a_curve_that_settles_at_zero_keeps_its_start():
    _, y = curves.fit_metric_scales([make_curve(50, *[0] * 30)], "", "", higher_is_better=False)
    assert y.high > 50


@given(st.lists(st.floats(), max_size=8), st.booleans())
def test_any_scores_give_a_scale_that_can_be_drawn(scores, higher_is_better):
    scores = np.array(scores, float)
    for scale in (
        scales.fit_scores("", scores, higher_is_better),
        scales.fit_errors("", scores, 1),
    ):
        assert -np.inf < scale.low < scale.high < np.inf
        assert not np.isinf(scale.clip(scores)).any()


def test_runs_are_interpolated_and_a_short_one_is_not_hidden():
    long, short = np.array([1.0, 3, 5, 17]), np.array([2.0, 6])
    mean = average_curves([(long, long), (short, 3 * short)])
    assert mean.x.tolist() == [2, 3, 5, 17]
    assert mean.mean.tolist() == [4, 6, 10, 17]
    assert mean.stderr[:3] == pytest.approx([2, 3, 5])
    assert mean.complete == 3
    alike = average_curves([(long[:3], long[:3]), (short, 3 * short)])
    assert (alike.x[-1], alike.mean[-1], alike.complete) == (5, 10, len(alike.x))


@given(st.lists(st.floats(-1e3, 1e3), min_size=1), st.integers(1, 9))
def test_smoothing_is_the_mean_of_the_last_points(values, window):
    expected = [np.mean(values[max(0, i + 1 - window) : i + 1]) for i in range(len(values))]
    assert compute_moving_average(np.array(values), window) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("page", [SCREEN, PAPER], ids=["screen", "paper"])
@pytest.mark.parametrize("panels", [1, 5])
def test_long_text_stays_on_the_page_and_clear_of_the_legend(page, panels):
    long = "a_long_parameter_name = a long value, " * 3
    x = scales.fit_categorical(long, [f"{long} {i}" for i in range(6)])
    y = scales.fit_categorical(long, [long, "b"])
    legend = {f"{long} {i}" if i % 3 else str(i): LineStyle("k") for i in range(7)}
    with page.apply_style():
        figure, all_axes = create_panel_figure(page, long * 2, [long] * panels, x, y, legend)
        figure.draw_without_rendering()
    bounds = figure.get_tightbbox()
    assert figure.bbox_inches.padded(0.02).count_contains(bounds.corners()) == 4
    box = (all_axes[0].get_legend() or figure.legends[0]).get_window_extent()
    assert box.y1 <= all_axes[-1].xaxis.label.get_window_extent().y0
