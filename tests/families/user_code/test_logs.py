"""How printed lines, TensorBoard events and a function's rows become the score's series."""

import json
import math
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands.logs import LogReader
from ray_experiments.families.user_code.rows import Rows


def get_points(rows, metric="return"):
    """List the (step, value) of each row that has `metric`. A missing step is None."""
    values, table = rows.get_values(), {}
    for row, index, number in zip(values.rows, values.metrics, values.numbers, strict=True):
        table.setdefault(row, {})[values.names[index]] = number.item()
    return [(row.get("step"), row[metric]) for row in table.values() if metric in row]


@pytest.fixture
def read_rows(tmp_path):
    """Read the event files in `tmp_path` and the text `stdout` as the logs of a finished run."""

    def read(score="return", stdout=""):
        reader = LogReader(score, [tmp_path], lambda path: False)
        reader.add_stdout(stdout.encode())
        return reader.read_final_rows()

    return read


@pytest.fixture
def write_events(tmp_path):
    """Write `points`, each a (step, value), to a new event file in `directory`."""

    def write(directory, points, tag="return", **options):
        suffix = f".{time.time_ns()}"
        with SummaryWriter(str(tmp_path / directory), filename_suffix=suffix, **options) as writer:
            for step, value in points:
                writer.add_scalar(tag, value, step)

    return write


def make_points(steps, value):
    return [(step, value) for step in steps]


# Standard output


def test_chunk_boundaries_do_not_change_the_rows():
    text = (
        b'hello\n{"a": 1}\r\n{broken\n[1]\n  {"a": 2, "b": 2}\n\r 5%|#  | eval{"a": 3}\n'
        b'{"a": 4}\r 9%|## |\r{"a": 5}{"a": 6}\n\n\x1b[32m{"a": 7}\x1b[0m\n...{"a": 8}'
    )
    for size in range(1, len(text)):
        reader = LogReader("a", [], lambda path: False)
        for start in range(0, len(text), size):
            reader.add_stdout(text[start : start + size])
        assert get_points(reader.read_final_rows(), "a") == [(None, n) for n in range(1, 9)]


def test_rows_after_a_progress_bar_are_scored(write, work):
    script = """
        import json
        for index, value in enumerate([10, 20, 30, 40]):
            print(end=chr(13) + f"train: {25 * index}%|##  | {index}/4 [00:01<?, ?it/s]")
            print(json.dumps({"return": value}))
    """
    write({"train.py": script})
    assert work(commands={"S": "python train.py"}, algorithms=["S"])[0].auc == 25


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"step": "20", "return": "2.5"}', [(20, 2.5)]),
        ('{"step": 20, "return": [2]}', [(20, 2)]),
        ('{"step": 20, "return": -inf, "done": true}', [(20, -math.inf)]),
        (str({"step": np.int64(20), "return": np.array([-2], np.float32), "x": None}), [(20, -2)]),
        ("{'step': 20, 'return': tensor(2., grad_fn=MeanBackward)}", [(20, 2)]),
        ('evaluating... {"step": 20, "return": 2}', [(20, 2)]),
        ('{"return": null}', []),
        ('{"return": []}', []),
        ('{"step": -1, "loss": 2}', []),
        ('{"step": "warmup", "loss": [1, 2]}', []),
        ("{'lr': 0.1, 'step': 5,", []),
        ("Summary: {'return': 2}", []),
        ('Last row: {"step": 10, "return": 1}', []),
    ],
)
def test_unambiguous_line_is_read_or_ignored(read_rows, line, expected):
    rows = read_rows(stdout=f'{{"step": 10, "return": 1}}\n{line}\n')
    assert get_points(rows) == [(10, 1), *expected]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"return": [1, 2]}', "[1, 2]"),
        ('{"return": {"mean": 2}}', "'mean': 2"),
        ('{"return": "n/a"}', "n/a"),
        ('{"step": "2k", "return": 2}', "2k"),
        ('{"step": -1, "return": 2}', "0 or more"),
        ('{"step": 20, "return": 2', '"return": 2'),
        ('{"step": 20, "ret', '"ret'),
        ("{'step': 20, 'return': ", "'step': 20"),
        ("{'return': array([1., 2.])}", "[1.0, 2.0]"),
        ("{'return': exit(2)}", "exit(2)"),
        ('best: {"return": 2}', "has a label"),
        pytest.param('{"return": 2, "x": "' + "x" * 2**20, "longer than", id="overlong"),
    ],
)
def test_unreadable_score_fails_and_shows_the_row(line, expected):
    reader = LogReader("return", [], lambda path: False)
    for text in ('{"return": 1}\n', line, '\n{"return": 3}\n'):
        reader.add_stdout(text.encode())
    with pytest.raises(InputError) as raised:
        reader.read_final_rows()
    assert expected in str(raised.value)


# Functions


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("{'return': 1}, {'return': '2'}, {'return': [6.0]}, {'return': np.zeros(0)}", 3),
        ("{'step': '50', 'return': 1}, {'step': '75', 'return': 1}, {'step': -1, 'loss': 0}", 1),
        ("{'return': 1}, {'return': np.array([2, 3])}", "array([2, 3])"),
        ("{'return': 1}, {'return': 'high'}", "'return': 'high'"),
        ("{'step': 'last', 'return': 1},", "'step': 'last'"),
        ("{'step': step, 'return': 1} for step in [10, 20, 30] * 2", "restarts: 10 follows 30"),
    ],
)
def test_function_rows_are_read_or_rejected(write, work, rows, expected):
    write({"agent.py": f"import numpy as np\ndef train(run):\n    yield from ({rows})"})
    [result] = work(inline=True, functions={"F": "agent.py:train"}, algorithms=["F"])
    assert expected in result.failure if isinstance(expected, str) else result.auc == expected


# Step order


def check_steps(steps):
    rows = Rows("return")
    for step in steps:
        rows.add({"step": step, "return": 0})
        rows.add({"step": 0, "loss": 0})  # Other metrics may use any step.
    rows.check_step_order()


@given(st.lists(st.integers(3, 60), min_size=2, max_size=4), st.integers(1, 3))
def test_repeated_training_phases_are_rejected(phase_lengths, env_count):
    steps = [100 * (index + 1) for length in phase_lengths for index in range(length)]
    with pytest.raises(InputError, match="restarts"):
        check_steps(np.repeat(steps, env_count))


@pytest.mark.parametrize("steps", [[*range(100), *range(50, 120)], [*range(100), 0]])
def test_rewind_is_rejected(steps):
    with pytest.raises(InputError, match="restarts"):
        check_steps(steps)


@given(st.integers(0, 2**32), st.integers(2, 16))
def test_asynchronous_workers_are_accepted(seed, worker_count):
    rng = np.random.default_rng(seed)
    steps = np.arange(1, 201)
    check_steps(steps[np.argsort(steps + rng.uniform(0, worker_count, 200))])
    # A vectorized rollout whose episodes are logged one environment after another.
    rollouts = np.sort(rng.integers(0, 100, (5, worker_count, 3)))
    check_steps((rollouts + 100 * np.arange(5)[:, None, None]).ravel())


@pytest.mark.parametrize("steps", [[20, 10, 40, 30], [5, 5, 5], [*range(90), 3, *range(90, 99)]])
def test_swaps_ties_and_stragglers_are_accepted(steps):
    check_steps(steps)


def test_restart_is_detected_in_printed_rows_and_across_event_files(read_rows, write_events):
    stdout = "\n".join(json.dumps({"step": step, "return": 1}) for step in [1, 2, 3] * 2)
    with pytest.raises(InputError, match="restarts"):
        read_rows(stdout=stdout)
    write_events("logs", make_points([1, 2, 3], 0))
    write_events("logs", make_points([1, 2, 3], 1))
    with pytest.raises(InputError, match="restarts"):
        read_rows()


def test_purge_step_discards_the_overwritten_steps(read_rows, write_events):
    write_events("other", make_points(range(1, 11), 7), tag="loss")
    write_events("logs", make_points(range(1, 11), 0))
    write_events("logs", make_points(range(4, 7), 1), purge_step=4)
    write_events("logs", make_points([7], 2))
    rows = read_rows()
    assert get_points(rows) == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 1), (6, 1), (7, 2)]
    assert len(get_points(rows, "loss")) == 10


def test_concurrent_writers_in_one_directory_form_one_series(read_rows, tmp_path):
    with (
        SummaryWriter(str(tmp_path), filename_suffix=".a") as first,
        SummaryWriter(str(tmp_path), filename_suffix=".b") as second,
    ):
        for value, writer in enumerate([first, second]):
            for step in range(1, 5):
                writer.add_scalar("return", value, step)
    assert sorted(get_points(read_rows())) == [(s, v) for s in range(1, 5) for v in (0, 1)]


# TensorBoard series


def test_add_scalars_gives_a_series_for_each_key(write, work):
    script = """
        import sys; sys.modules["torch"] = None  # tensorboardX would import it, slowly.
        from tensorboardX import SummaryWriter
        with SummaryWriter() as writer:
            for step in 5, 10:
                writer.add_scalars("return", {"explore": 3, "greedy": 8}, step)
    """
    write({"train.py": script})
    study = {"commands": {"S": "python train.py"}, "algorithms": ["S"]}
    assert "return/explore, return/greedy" in work(**study)[0].failure
    [result] = work(**study, score="return/greedy")
    assert result.auc == 8
    assert result.log["return/explore"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("directories", "choices", "score"),
    [
        (["fit/1/train", "fit/1/validation"], "a/r/train, a/r/validation", "a/r/validation"),
        (["runs/a_r_train", "runs/a_r_eval"], "a/r/eval, a/r/train", "a/r/eval"),  # As in torch.
        (["logs", "logs/eval"], "a/r/eval, a/r/logs", "a/r/eval"),
        (["one/tb", "two/tb"], "a/r/one/tb, a/r/two/tb", "a/r/two/tb"),
        (["pre-0915", "fine-0916"], "a/r/fine-0916, a/r/pre-0915", "a/r/fine-*"),
    ],
)
def test_each_directory_is_a_series(read_rows, write_events, directories, choices, score):
    for index, directory in enumerate(directories):
        write_events(directory, [(index + 1, index)], tag="a/r")
    with pytest.raises(InputError, match=f"one of: {choices}\\."):
        read_rows("a/r")
    assert get_points(read_rows(score), score) == [(2, 1)]


def test_printed_score_beside_tensorboard(read_rows, write_events):
    write_events("logs", [(10, 0.5), (20, 1.5)])
    for stdout in ('{"return": 0.5}\n{"return": 1.5}', "{'return': 9}", '{"return": '):
        assert get_points(read_rows(stdout=stdout)) == [(10, 0.5), (20, 1.5)]
    with pytest.raises(InputError, match="return/logs, return/stdout"):
        read_rows(stdout='{"return": 9}')
    assert get_points(read_rows("return/stdout", '{"return": 9}'), "return/stdout") == [(None, 9)]


def test_scalars_without_steps_are_rows_without_steps(read_rows, write_events):
    write_events("logs", [(None, value) for value in range(3)])
    assert get_points(read_rows()) == [(None, 0), (None, 1), (None, 2)]


def test_hparams_metrics_count_only_if_nothing_else_has_the_score(read_rows, tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("return", 1, 10)
        writer.add_hparams({"lr": 0.1}, {"return": 99, "hparam/best": 5})
    rows = read_rows()
    assert (get_points(rows), rows.names) == ([(10, 1)], ["return", "step"])
    assert get_points(read_rows("hparam/best"), "hparam/best") == [(None, 5)]


def test_curve_that_follows_hparams_in_one_file_is_kept(read_rows, tmp_path):
    from tensorboardX.summary import hparams

    with SummaryWriter(str(tmp_path)) as writer:  # The layout that Stable-Baselines3 writes.
        for summary in hparams({"lr": 0.1}, {"loss": 0}):
            writer.file_writer.add_summary(summary)
        for step in 1, 2:
            writer.add_scalar("loss", 3, step)
    assert get_points(read_rows(stdout='{"return": 1}'), "loss") == [(1, 3), (2, 3)]


@pytest.mark.parametrize(("value", "step"), [(1.0, -1), ("text", 1), ([1.0, 2.0], 1)])
def test_unreadable_event_fails_only_if_it_is_the_score(read_rows, tmp_path, value, step):
    from tensorboard.util.tensor_util import make_tensor_proto

    summary = Summary()
    summary.value.add(tag="odd").tensor.ParseFromString(
        make_tensor_proto(value).SerializeToString()
    )
    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("return", 1, 10)
        writer.file_writer.add_summary(summary, step)
    rows = read_rows()
    assert (get_points(rows), rows.count) == ([(10, 1)], 1)
    with pytest.raises(InputError, match=f"'odd' at step {step}"):
        read_rows("odd")


def test_event_file_is_followed_as_it_grows(tmp_path):
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path / "complete"))
    for step in range(5):
        writer.add_scalar("return", 10 * step, step)
    writer.close()
    content = next((tmp_path / "complete").iterdir()).read_bytes()
    (tmp_path / "live").mkdir()
    reader = LogReader("return", [tmp_path / "live"], lambda path: False)
    for start in range(0, len(content), 37):
        with (tmp_path / "live/events.out.tfevents.1").open("ab") as file:
            file.write(content[start : start + 37])
        reader.read_events(math.inf)
        assert reader.merge_rows().count == reader.row_count
    assert get_points(reader.read_final_rows()) == [(step, 10 * step) for step in range(5)]
