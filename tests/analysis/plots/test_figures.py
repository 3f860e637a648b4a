"""A whole study's figures, checked against its tables."""

import io
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread
from matplotlib.text import Text

from ray_experiments import load
from ray_experiments.analysis.plots.chart import PAPER, SCREEN
from ray_experiments.analysis.plots.grids import plot_heat_maps
from ray_experiments.analysis.plots.line_styles import BUILT_IN_STYLES
from ray_experiments.reporting.charts import describe_omitted_charts, iterate_study_charts
from ray_experiments.reporting.outputs import get_figures
from ray_experiments.results.summary import build_summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

GRID = {"alpha": [2**-9, 2**-6, 2**-3, 8], "lmbda": [0, 0.5, 1]}
ALGORITHMS = {"TD": GRID, "GTD": GRID | {"eta": [0.25, 16]}, "ETD": GRID}
ALGORITHMS["ETDLB"] = GRID | {"beta": [0.2, 0.8]}
BASE_FIGURES = {"learning-curves", "waterfall"}
VALUE_FIGURES = {"values-during-a-run", "final-values"}


@pytest.fixture
def store_pg_study(stored):
    """Store a small CartPole study."""

    def run(grid, *out, **config):
        study = {"name": "pole", "env": "CartPole-v1", "runs": 3}
        study |= {} if "total_steps" in config else {"iterations": 4}
        algorithms = {"PG": {"batch_size": 40, "size": 4} | grid}
        return stored(study | {"algorithms": algorithms} | config, *out)

    return run


@pytest.fixture
def store_function_study(stored):
    """Store a study of `algorithms`, which maps each name to (function, grid)."""

    def run(algorithms, **config):
        study = {"name": "mine", "runs": 3}
        study["functions"] = {name: function for name, (function, _) in algorithms.items()}
        study["algorithms"] = {name: grid for name, (_, grid) in algorithms.items()}
        return stored(study | config)

    return run


def draw_charts(results, page=SCREEN):
    """Draw every figure of `results`, and return the charts by name."""
    with page.apply_style():
        charts = {chart.name: chart for _, chart in iterate_study_charts(results, page)}
        for chart in charts.values():
            chart.figure.draw_without_rendering()
    return charts


def get_texts(chart):
    return [text.get_text() for text in chart.figure.findobj(Text) if text.get_text()]


def find_line(axes, label):
    [match] = (item for item in axes.lines if item.get_label() == label)
    return match


def test_a_td_studys_figures_show_what_is_stored(td):
    results = td(ALGORITHMS)
    charts, table = draw_charts(results, PAPER), results.instances
    by = {"sensitivity", "sensitivity-by-eta", "sensitivity-by-beta"}
    assert set(charts) == BASE_FIGURES | VALUE_FIGURES | by | {"importance"}
    assert all("500 steps" in chart.caption for chart in charts.values())

    gtd = table[table["algorithm"] == "GTD"]
    for lmbda in (0, 1):
        at = gtd[gtd["lmbda"] == lmbda]
        expected = at[at["eta"] == at.loc[at["auc"].idxmin(), "eta"]]["auc"].to_numpy()
        plotted = find_line(charts["sensitivity"].figure.axes[1], f"λ = {lmbda}")
        assert plotted.get_xdata() == pytest.approx(GRID["alpha"])
        assert plotted.get_ydata()[:2] == pytest.approx(expected[:2])
    assert {"ETD", "TD", "β = 0.2", "β = 0.8"} <= set(get_texts(charts["sensitivity-by-beta"]))

    winner = results.winners.query("algorithm == 'GTD' and lmbda == 0")
    curve = find_line(charts["learning-curves"].figure.axes[0], "GTD")
    assert curve.get_ydata() == pytest.approx(
        results.curves(winner, fresh=True)["error"].to_numpy()
    )
    assert to_hex(curve.get_color()) == BUILT_IN_STYLES["GTD"].color
    assert "fresh runs" in charts["learning-curves"].caption

    shares = table[table["lmbda"] == 0].groupby("algorithm")["unstable"].mean()
    at_zero, every = charts["waterfall"].figure.axes
    printed = {text.get_position()[0]: text.get_text() for text in at_zero.texts}
    assert printed == {i: f"{shares[name]:.0%}" for i, name in enumerate(ALGORITHMS)}
    assert sum(len(find_line(every, name).get_xdata()) for name in ALGORITHMS) == len(table)

    panel = charts["final-values"].figure.axes[0]
    true, finals = 0.9 ** np.arange(7, -1, -1), np.array(panel.collections[-1].get_segments())
    assert find_line(panel, "true value").get_ydata() == pytest.approx(true)
    errors = np.sqrt((finals[:, :, 1] - true) ** 2 @ np.array([2, 4, 6, 8, 8, 4, 2, 1]) / 35)
    best = results.best.query("algorithm == 'TD'").index
    assert errors == pytest.approx(results.reruns.loc[best, "final"].to_numpy(), abs=0.03)

    for chart in charts.values():
        page = chart.figure.bbox_inches.padded(0.01)
        assert page.count_contains(chart.figure.get_tightbbox().corners()) == 4, chart.name


def test_small_steps_settle_on_the_dashed_fixed_points(td):
    results = td({"TD": {"alpha": 2**-10}, "ETD": {"alpha": 2**-12}}, steps=300_000, runs=3)
    [panel] = draw_charts(results)["learning-curves"].figure.axes
    for name, point in (("TD", "TD fixed point"), ("ETD", "Emphatic fixed point")):
        settled = find_line(panel, name).get_ydata()[-100:].mean()
        assert settled == pytest.approx(find_line(panel, point).get_ydata()[0], abs=0.015)


def update_weights(step, w, *, rate, damping=1.0):
    return {"w": w + rate * step.rho * step.td_error(w) * step.x / damping}


@pytest.mark.parametrize(
    ("algorithms", "config", "expected"),
    [
        ({"TD": {}}, {"runs": 1, "steps": 1}, set()),
        ({"TD": {}}, {"runs": 1, "rerun": False}, VALUE_FIGURES),
        ({"TD": {"alpha": [64, 1e200], "lmbda": [0, 1]}}, {}, {"sensitivity"}),
        (
            {"TD": {"lmbda": [0, 1]}},
            {"task": "four_rooms"},
            VALUE_FIGURES | {"sensitivity-to-lmbda"},
        ),
        (
            {"Own": {"rate": [0.01, 0.1], "damping": [1, 2]}, "TD": {}},
            {"rules": {"Own": update_weights}},
            VALUE_FIGURES | {"sensitivity-to-rate", "sensitivity-to-rate-by-damping"},
        ),
        (
            {"TD": {"alpha": {"log2": [-9, 3]}, "lmbda": {"uniform": [0, 1]}}},
            {"search": {"method": "random", "samples": 12}},
            VALUE_FIGURES | {"search-alpha", "search-lmbda"},
        ),
    ],
    ids=["one step", "one run", "all diverged", "subtasks", "own rule", "search"],
)
def test_any_td_study_has_figures(td, algorithms, config, expected):
    assert set(draw_charts(td(algorithms, **config))) - {"importance"} == BASE_FIGURES | expected


def test_a_partly_stored_study_has_figures_of_what_is_there(td):
    store = td({"TD": {"alpha": [0.01, 0.1]}}).store
    plan = store.read_plan()
    [sweep] = plan.sweeps

    def write_plan(alphas):
        changed = sweep.replace(grids=[sweep.grids[0] | {"alpha": alphas}])
        store.write_plan(plan.replace(runs=plan.runs + 2, sweeps=[changed]))

    write_plan([0.01, 0.1, 0.2])
    assert set(draw_charts(load(store.directory))) == BASE_FIGURES | VALUE_FIGURES | {"sensitivity"}

    write_plan([0.3])
    assert draw_charts(load(store.directory)) == {}


def test_each_task_gets_its_own_figures(td):
    results = td({"TD": {"alpha": [0.01, 0.1]}}, task=["collision", "four_rooms"], runs=2)
    charts, names = draw_charts(results), BASE_FIGURES | VALUE_FIGURES | {"sensitivity"}
    of_tasks = {name for name in charts if "/" in name}
    assert of_tasks == {f"{task}/{name}" for task in results.plan.tasks for name in names}
    winner = results.comparison.with_winner[0].winner_keys[1]
    plotted = find_line(charts["overall-winners-2-four_rooms"].figure.axes[0], "TD").get_ydata()
    assert plotted == pytest.approx(results.curves([winner], fresh=True)["error"].to_numpy())
    for task, rows in results.instances.groupby("task"):
        figure = charts[f"{task}/sensitivity"].figure
        assert task in figure.get_suptitle()
        assert find_line(figure.axes[0], "TD").get_ydata() == pytest.approx(rows["auc"].to_numpy())


def test_a_race_leaves_out_what_needs_the_whole_grid(td, store_pg_study, tmp_path):
    raced = td({"TD": GRID}, race=True, runs=9)
    assert set(draw_charts(raced)) == {"learning-curves"} | VALUE_FIGURES
    assert "race" in describe_omitted_charts(raced)[0]
    assert not describe_omitted_charts(td({"TD": GRID}))

    grid = {"learning_rate": [0.01, 0.02, 0.03], "discount": [0.9, 1]}
    [chart] = draw_charts(store_pg_study(grid, tmp_path / "pg", race=True)).values()
    labels = [item.get_label() for item in chart.figure.axes[0].lines]
    assert sorted(label.rpartition("(")[2] for label in labels) == ["1 run)"] * 4 + ["3 runs)"] * 2


def test_each_batch_size_gets_a_figure_and_a_row_of_the_heat_map(store_pg_study):
    grid = {"batch_size": [30, 60], "learning_rate": [0.01, 0.02]}
    results = store_pg_study(grid)
    charts = draw_charts(results)
    assert {"heat-map", *(f"learning-curves-batch-size-{n}" for n in (30, 60))} <= set(charts)
    selected = results.instances.query("batch_size == 60 and learning_rate == 0.01")
    expected = results.curves(selected).groupby("Iteration")["AverageReturn"].mean()
    plotted = find_line(
        charts["learning-curves-batch-size-60"].figure.axes[0], "learning_rate = 0.01"
    )
    assert plotted.get_ydata() == pytest.approx(expected.to_numpy())
    [cell] = (t for t in charts["heat-map"].figure.axes[0].texts if t.get_position() == (0, 1))
    assert float(cell.get_text().split()[0]) == pytest.approx(selected["auc"].item(), abs=0.06)

    reaching = store_pg_study(grid, select={"reach": 1, "prefer": {"batch_size": "min"}})
    assert get_texts(draw_charts(reaching)["heat-map"]).count("3 of 3\n100% stay") == 4


def test_unequal_iterations_are_compared_by_steps_and_by_time(store_pg_study):
    charts = draw_charts(
        store_pg_study({"batch_size": [30, 60], "gradient_steps": [1, 2]}, total_steps=200, runs=2)
    )
    assert charts["learning-curves"].figure.axes[0].get_xlabel() == "Environment steps"
    assert charts["learning-curves-by-time"].figure.axes[0].get_xlabel() == "Time (seconds)"


def yield_infinite_return(run, *, rate, depth):
    yield {"return": 1}
    yield {"return": float("inf")}


def test_runs_that_all_diverge_are_labelled_so(store_function_study):
    charts = draw_charts(
        store_function_study({"Mine": (yield_infinite_return, {"rate": [1, 2], "depth": [1, 2]})})
    )
    assert get_texts(charts["heat-map"]).count("diverged") == 4
    assert "rate = 1, depth = 2 (diverged)" in get_texts(charts["learning-curves"])


def score_mixed_types(run, *, net, mode):
    return {"loss": sum(net) + (mode is None) * 1000 + (mode is True) * 2000}


def test_lists_switches_null_and_text_are_drawn_where_they_belong(store_function_study):
    grid = {"net": [[256], [64, 64]], "mode": [None, "$a_$", True]}
    charts = draw_charts(
        store_function_study({"Mine": (score_mixed_types, grid)}, score="loss", goal="min", runs=1)
    )
    assert next(iter(charts)) == "heat-map"  # Each run is one number, so its curve says little.
    [axes] = charts["sensitivity-to-net-by-mode"].figure.axes
    assert [text.get_text() for text in axes.get_xticklabels()] == ["[64, 64]", "[256]"]
    for mode, extra in ((r"\$a_\$", 0), ("null", 1000), ("true", 2000)):
        assert find_line(axes, f"mode = {mode}").get_ydata().tolist() == [128 + extra, 256 + extra]

    [axes] = charts["heat-map"].figure.axes
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert [cells[column, 1] for column in range(3)] == ["256", "2256", "1256"]
    darkness = axes.collections[0].get_array()
    assert darkness.argmax() == 0  # The least loss is the best, and so the darkest.


def yield_episodes(run):
    yield {"return": -9000}
    for episode in range(399):
        yield {"return": -20 - 10 * (episode % 4)}


def test_a_row_for_each_episode_is_smoothed_and_the_first_is_cut_off(store_function_study):
    results = store_function_study({"Mine": (yield_episodes, {})}, runs=1)
    chart = draw_charts(results)["learning-curves"]
    [axes] = chart.figure.axes
    assert find_line(axes, "Mine").get_ydata()[4:] == pytest.approx(-35)
    assert axes.get_ylim()[0] > -100
    assert "smoothed" in axes.get_ylabel()
    assert "off the scale" in chart.caption
    assert results.plot().axes[0].lines[0].get_ydata()[:3].tolist() == [-9000, -20, -30]


def yield_ramp(run, *, slope):
    for step in range(50, 201, 50):
        yield {"step": step, "return": slope * step / 10 + run.rng.random()}


def test_own_code_shares_a_figure_and_an_axis_with_pg(stored):
    study = {"env": "CartPole-v1", "total_steps": 200, "runs": 3, "functions": {"Ramp": yield_ramp}}
    study["algorithms"] = {"Ramp": {"slope": [1, 2]}, "PG": {"batch_size": 40, "size": 4}}
    results = stored(study)
    charts = draw_charts(results)
    [axes] = charts["learning-curves"].figure.axes
    assert axes.get_xlabel() == "Environment steps"
    assert find_line(axes, "Ramp, slope = 2").get_ydata() == pytest.approx(
        [10.5, 20.5, 30.5, 40.5], abs=0.5
    )
    assert find_line(axes, "PG").get_xdata()[-1] >= 200

    fresh = results.curves(results.best.query("algorithm == 'Ramp'"), fresh=True)
    plotted = find_line(charts["best-learning-curves"].figure.axes[0], "Ramp (slope = 2)")
    assert plotted.get_ydata() == pytest.approx(fresh.groupby("step")["return"].mean().to_numpy())


def test_users_text_is_not_read_as_mathematics(td):
    name = r"$x_1 \oops$ 强化"
    chart = draw_charts(td({"TD": {}}, name=name))["waterfall"]  # As mathematics, it would raise.
    assert chart.figure.get_suptitle().replace(r"\$", "$") == f"{name}: every instance"


def test_drawing_stored_winners_loads_nothing_heavy(td):
    script = (
        "import sys, ray_experiments as r; from ray_experiments.reporting import outputs as p;"
        "results = r.load(sys.argv[1]); p.remove_stale_outputs(results);"
        "assert not {'matplotlib', 'scipy', 'jinja2'} & set(sys.modules);"
        "p.get_figures(results);"
        "heavy = {'numba', 'torch', 'ray', 'scipy.stats', 'matplotlib.pyplot'};"
        "assert not heavy & set(sys.modules)"
    )
    directory = td({"TD": {"alpha": [0.01, 0.1]}}).folder
    subprocess.run([sys.executable, "-c", script, directory], check=True)
    assert all(item.path.exists() for item in get_figures(load(directory)))


def test_the_heat_map_has_the_most_important_parameters(store_lookup_study):
    grid = {"cap": [1, 2, 3], "slope": [1, 2], "level": [0, 50]}  # `cap` has no effect.
    with SCREEN.apply_style():
        [chart] = plot_heat_maps(build_summary(store_lookup_study({"A": grid}, runs=1)), SCREEN)
    [axes] = chart.figure.axes
    assert {axes.get_xlabel(), axes.get_ylabel()} == {"slope", "level"}


def test_a_heat_map_of_very_many_columns_is_not_hidden_by_its_borders(stored, tmp_path):
    (tmp_path / "f.py").write_text("def f(run, *, x, y):\n    return x + y\n")
    functions = {"A": {"run": f"{tmp_path}/f.py:f", "vectorize": ["x", "y"], "batch_size": 2000}}
    grid = {"x": list(range(1000)), "y": [0, 100]}
    results = stored({"functions": functions, "algorithms": {"A": grid}, "runs": 1})
    with SCREEN.apply_style():
        [chart] = plot_heat_maps(build_summary(results), SCREEN)
        pixels = imread(io.BytesIO(chart.to_png()))
    assert (pixels[..., 2] - pixels[..., 0] > 0.1).mean() > 0.3  # blue


def test_one_number_gets_no_figure(store_lookup_study):
    assert draw_charts(store_lookup_study({"A": {"rows": 1}}, runs=2)) == {}
