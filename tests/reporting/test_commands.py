"""`rlsweep plot` and `rlsweep watch`."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from ray_experiments.reporting import course_logs

HEADINGS = "Time\tIteration\tAverageReturn\tEpLenMean\n"
LOG = HEADINGS + "0.5\t0\t10.5\t7\n1.5\t1\t20\t8\n"


def write_course_logs(directory, *logs, name="vpg"):
    for seed, log in enumerate(logs):
        (run_directory := Path(directory, str(seed))).mkdir(parents=True)
        (run_directory / "log.txt").write_bytes(log.encode())
        (run_directory / "params.json").write_text(json.dumps({"exp_name": name}))
    return directory


def get_y_values(chart):
    return [list(line.get_ydata()) for line in chart.figure.axes[0].lines]


def get_legend_texts(chart):
    legend = chart.figure.axes[0].get_legend()
    return {text.get_text().replace(r"\$", "$") for text in legend.get_texts()}


def test_named_instances_at_a_journal_s_width(td, rlsweep, saved_charts):
    results = td({"TD": {"alpha": [0.01, 0.02], "lmbda": [0, 1]}})
    ended = rlsweep("plot", results.folder, "--where", "lambda=1", "--legend", "a", "b", "--paper")
    expected = results.curves(results.instances.query("lmbda == 1 and alpha == 0.01"))["error"]
    assert get_y_values(saved_charts[0])[0] == pytest.approx(expected.tolist())
    assert get_legend_texts(saved_charts[0]) == {"a", "b", "TD fixed point", "Emphatic fixed point"}
    with Image.open(path := Path(ended.out.strip())) as image:
        assert image.width / image.info["dpi"][0] == pytest.approx(3.5, abs=0.01)
    assert b"/Type3" not in path.with_suffix(".pdf").read_bytes()


def test_all_keeps_settings_apart(td, rlsweep, saved_charts):
    td({"TD": {"alpha": 64}}, steps=400)
    directory = td({"TD": {"alpha": 64}}, steps=300).folder
    paths = rlsweep("plot", directory, "--all").out.splitlines()
    assert len(set(paths)) == len(saved_charts) == 4
    assert rlsweep("plot", directory, "--all", "--where", "steps=400").status == 0
    assert len(saved_charts) == 5
    assert (
        saved_charts[-1].figure.get_suptitle()
        == "small on collision (steps = 400): learning curves"
    )


def test_limits_a_log_scale_and_smoothing_at_two_columns(store_pg_study, rlsweep, saved_charts):
    results = store_pg_study({})
    flags = ["--xlim", -1, 5, "--ylim", 1, 100, "--log-y", "--smooth", 2, "--double-column"]
    assert rlsweep("plot", results.folder, *flags).status == 0
    [axes] = saved_charts[0].figure.axes
    assert (axes.get_xlim(), axes.get_ylim(), axes.get_yscale()) == ((-1, 5), (1, 100), "log")
    assert axes.figure.get_figwidth() == 7.16
    mean = results.curves().groupby("Iteration")["AverageReturn"].mean().to_numpy()
    assert get_y_values(saved_charts[0])[0] == pytest.approx([mean[0], *(mean[1:] + mean[:-1]) / 2])


def test_too_many_matches_give_the_best_and_say_so(td, rlsweep, saved_charts):
    results = td({"TD": {"alpha": [0.001 * n for n in range(1, 26)]}}, runs=2, steps=50)
    ended = rlsweep("plot", results.folder, "--where", "algorithm=TD")
    assert "25 instances match, so only the best 9" in ended.err
    drawn = {word for word in get_legend_texts(saved_charts[0]) if "fixed point" not in word}
    assert drawn == {f"α = {alpha:g}" for alpha in results.ranking["alpha"][:9]}


def test_chosen_curves_of_two_tasks_go_in_two_figures(store_pg_study, rlsweep, saved_charts):
    results = store_pg_study({}, env=["CartPole-v1", "CartPole-v0"], runs=1, iterations=2)
    paths = rlsweep("plot", results.folder, "--value", "EpLenMean").out.split()
    assert len(set(paths)) == 2
    for chart, (_, rows) in zip(
        saved_charts, results.curves().groupby("task", sort=False), strict=True
    ):
        assert get_y_values(chart) == [pytest.approx(rows["EpLenMean"].tolist())]


def test_watch_prints_the_return_that_it_filmed(store_pg_study, rlsweep):
    directory = store_pg_study({}, runs=1).folder
    ended = rlsweep("watch", directory)
    # CartPole pays 1 for each step.
    total, steps = re.search(r"a return of (\d+) in (\d+) steps", ended.err).groups()
    assert total == steps
    with Image.open(directory / "watch.gif") as video:
        assert 1 < video.n_frames <= int(steps) + 1
    assert "holds no run 1" in rlsweep("watch", directory, "--run", 1).err
    assert "a .gif or an .mp4" in rlsweep("watch", directory, "--out", "film.avi").err


def test_course_logs_are_averaged_by_experiment(rlsweep, saved_charts):
    write_course_logs("data/a", LOG, LOG.replace("20", "30"), name="first")
    write_course_logs("data/b", LOG, name="$econd_")
    assert rlsweep("plot", "data", "--value", "AverageReturn", "EpLenMean").status == 0
    assert get_y_values(saved_charts[0]) == [[10.5, 25], [10.5, 20]]
    assert get_y_values(saved_charts[1]) == [[7, 8], [7, 8]]
    assert {"first", "$econd_"} <= get_legend_texts(saved_charts[0])
    assert len(list(Path("figures").glob("*.p*"))) == 4


def test_exported_logs_overlay_the_study_that_they_came_from(store_pg_study, rlsweep, saved_charts):
    directory = store_pg_study({}).folder
    rlsweep("export", directory, "--course-logs", "logs")
    assert (
        rlsweep("plot", directory, "logs", "--legend", "ours", "theirs", "--out", "o").status == 0
    )
    ours, theirs = get_y_values(saved_charts[0])
    assert ours == pytest.approx(theirs)
    assert {"ours", "theirs"} <= get_legend_texts(saved_charts[0])


@pytest.mark.parametrize(
    "log",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "\n" + LOG.replace("\n", "\n\n"),
        LOG.replace("\t", " \t"),
        LOG.replace("AverageReturn", "AVERAGE RETURN"),
        LOG.rstrip(),
        LOG + "2.5\t2\t3",
    ],
    ids=["Windows", "empty lines", "padded", "retyped heading", "no last newline", "half a row"],
)
def test_logs_as_people_save_them(tmp_path, log):
    [experiment] = course_logs.read_experiments(
        write_course_logs(tmp_path, log), ["Iteration", "AverageReturn"]
    )
    assert [column.tolist() for column in experiment.logs[0].values()] == [[0, 1], [10.5, 20]]


@pytest.mark.parametrize(
    ("log", "flags", "cause"),
    [
        (LOG.replace("10.5", "10,5"), [], "line 2: AverageReturn should be a number"),
        (LOG.replace("\t", ";"), [], "tab-separated"),
        (LOG + LOG.removeprefix(HEADINGS), [], "line 4: Iteration"),
        (HEADINGS, [], "no rows"),
        ("", [], "log.txt"),
        (LOG, ["--value", "AverageRetrun"], "Did you mean 'AverageReturn'"),
        (LOG, ["--legend", "a", "b"], "2 names, for 1 curve group"),
        (LOG, ["--where", "size=1"], "--where"),
        (LOG, ["nowhere"], "no such directory"),
    ],
)
def test_bad_input_names_its_cause(rlsweep, log, flags, cause):
    ended = rlsweep("plot", write_course_logs("a", log), *flags)
    assert ended.status == 2
    assert cause in ended.err
    assert not Path("figures").exists()
