"""`StudyResults.figures` and `StudyResults.plot`."""

import io

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure

from ray_experiments.errors import InputError


def get_labels(texts):
    return [text.get_text() for text in texts]


def test_figures_can_be_restyled_and_leave_no_trace(td):
    results = td({"TD": {"alpha": [0.01, 0.1]}, "GTD": {"alpha": [0.01, 0.1]}})
    settings = dict(mpl.rcParams.copy())
    figures = results.figures()
    assert dict(mpl.rcParams.copy()) == settings
    assert not (results.folder / "figures").exists()

    [axes] = figures["learning-curves"].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Steps", "RMSVE")
    assert get_labels(axes.get_legend().get_texts())[:2] == ["TD", "GTD"]
    axes.set(xticks=[0, 250], ylabel=r"$\sqrt{VE}$", yscale="log", ylim=(0.1, 1))
    assert get_labels(axes.get_xticklabels()) == ["0", "250"]
    assert get_labels(axes.legend(loc="upper right").get_texts())[:2] == ["TD", "GTD"]
    axes.figure.savefig(file := io.BytesIO(), format="svg")
    assert b"sqrt{VE}" in file.getvalue()

    first, second = figures["sensitivity"].axes
    first.set_ylim(0.2, 0.4)
    assert second.get_ylim() == (0.2, 0.4)
    assert figures["sensitivity"]._repr_png_().startswith(b"\x89PNG")


def test_plot_draws_the_chosen_on_the_user_s_axes(td):
    results = td({"TD": {"alpha": [0.01, 0.05, 0.1]}})
    chosen = results.instances.iloc[[1, 0]]
    figure = Figure()
    left, right = figure.subplots(1, 2)
    right.plot([0, 900], [0, 3], label="mine")
    assert results.plot(chosen, ax=right) is figure
    assert not left.lines
    named = ["mine", "α = 0.05", "α = 0.01", "TD fixed point", "Emphatic fixed point"]
    assert get_labels(right.get_legend().get_texts()) == named
    for line, key in zip(right.lines[1:3], chosen.index, strict=True):
        assert line.get_ydata() == pytest.approx(results.curves([key])["error"].to_numpy())
    assert right.get_xlim()[1] >= 900
    assert right.get_ylim()[1] >= 3


def test_plot_defaults_to_the_best_on_fresh_runs(td):
    results = td({"TD": {"alpha": [0.01, 0.1]}})
    for fresh, asked in ((True, None), (False, False)):
        figure = results.plot(fresh=asked)
        expected = results.curves(results.best, fresh=fresh)["error"].to_numpy()
        assert figure.axes[0].lines[0].get_ydata() == pytest.approx(expected)
        assert ("fresh" in figure.get_suptitle()) == fresh


def log_sparse_metrics(run, *, scale):
    for step in range(1, 7):
        yield {"step": step, "return": -step}
        if step % 2 == 0:
            yield {"step": step, "losses/td": scale * step}


def test_any_metric_by_name_smoothed_on_a_log_scale(store_function_study):
    results = store_function_study({"Mine": (log_sparse_metrics, {"scale": 10})})
    figure = results.plot(value="losses/td", smooth=2, log_y=True, xlim=(1, 9), size="paper")
    [axes] = figure.axes
    assert np.array(axes.lines[0].get_data()).tolist() == [[2, 4, 6], [20, 30, 50]]
    assert axes.get_ylabel() == "losses/td (smoothed)"
    assert (axes.get_yscale(), axes.get_xlim()) == ("log", (1, 9))
    assert figure.get_figwidth() == 3.5

    for options, cause in [
        ({"value": "losses/dt"}, "losses/td"),
        ({"log_y": True}, "never above 0"),
        ({"smooth": 0}, "at least 1"),
        ({"ylim": (2, 1)}, "the lower first"),
        ({"xlim": (0, 5), "log_x": True}, "above 0"),
        ({"fresh": True}, "rerun"),
        ({"size": "poster"}, "size"),
        ({"chosen": [17]}, "no stored run"),
    ]:
        with pytest.raises(InputError, match=cause):
            results.plot(**options)


def test_a_diverging_error_does_not_flatten_a_log_scale(td):
    results = td({"TD": {"alpha": [0.02, 2], "lmbda": 0.9}}, steps=3000)
    [axes] = results.plot(results.instances, log_y=True).axes
    assert (axes.get_ylabel(), axes.get_yscale()) == ("RMSVE", "log")
    assert axes.get_ylim()[1] < 100 < axes.lines[1].get_ydata().max()
