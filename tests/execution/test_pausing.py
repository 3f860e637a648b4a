"""Runs that are paused at a step: they go on exactly, and have one score there."""

import io
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import runner
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.core.setting import Measure, Setting
from ray_experiments.core.work import RunBatch, RunId
from ray_experiments.errors import InputError
from ray_experiments.execution import trial_runner
from ray_experiments.execution.trial_runner import Trial, TrialRunner
from ray_experiments.families.user_code import rungs
from ray_experiments.families.user_code.rows import Rows
from ray_experiments.results.results import StudyResults
from ray_experiments.results.rungs import RungResults, check_stop_steps
from ray_experiments.storage import checkpoints, merging
from ray_experiments.storage.parts import FinishedBatch
from ray_experiments.storage.store import Store

FUNCTIONS = """
import pathlib, pickle

def record_step(step):
    with open(TRACE, "a") as file:
        print(step, file=file)

def resumable(run):
    saved, start, rng = run.folder / "state", 0, run.rng
    if run.resumed:
        start, rng = pickle.loads(saved.read_bytes())
    for step in range(start + 10, 101, 10):
        record_step(step)
        yield {"step": step, "return": step + rng.random()}
        saved.write_bytes(pickle.dumps((step, rng)))
        run.checkpoint()

def plain(run):
    for step in range(10, 101, 10):
        record_step(step)
        run.log({"step": step, "loss": 1})
        run.log({"step": step, "return": step + run.rng.random()})

def catching(run):
    for step in range(10, 101, 10):
        try:
            run.log({"step": step, "return": step + run.rng.random()})
        except BaseException:
            pass

def diverging(run):
    for step in range(10, 101, 10):
        yield {"step": step, "return": step if step < 50 else float("nan")}
"""
SCRIPT = """
import json, sys, time
for step in range(7, 101, 7):
    print(json.dumps({"step": step, "return": step}))
time.sleep(float(sys.argv[1]))
sys.exit(int(sys.argv[2]))
"""


class SingleRun:
    """Computes the first run of a study to any step, as the scheduler does."""

    def __init__(self, study, directory, is_inline=True):
        [self.plan] = runner.load_plans({"algorithms": {"Own": {}}} | study)
        self.store, self.is_inline = Store(directory), is_inline
        self.store.write_plan(self.plan)
        self.setting = self.plan.sweeps[0].setting
        [self.instance] = self.plan.sweeps[0].list_instances()
        self.keys = [self.instance.key]

    def run_until(self, stop_step):
        """Return the reports."""
        batch = RunBatch(self.setting, [self.instance], range(1), stop_step=stop_step)
        paths, _ = self.store.find_resume_point(batch)
        trial, reports = Trial([batch], REGISTRY[self.setting.kind].location, paths), []
        with closing(TrialRunner(self.is_inline)) as worker:
            objects = self.plan.objects.get(self.setting.key)
            worker.start_trial(trial, self.store.read_data(self.setting), objects)
            while not worker.is_done:
                reports += worker.run_step()
        for report in reports:
            assert report.failure is None
            self.store.checkpoints.write_chunks(report.checkpoint)
        self.store.add([FinishedBatch(batch, reports[-1].outcome, 1)])
        return reports

    def read_rung(self, stop_step):
        results = StudyResults(Store(self.store.directory), self.plan)
        return RungResults(results).read_results(self.keys, 1, stop_step).ravel().tolist()

    def read_arrays(self):
        [run_range] = self.store.parts.read_run_ranges(self.keys, fresh=False)
        return {name: array.tobytes() for name, array in run_range.arrays.items() if name != "Time"}


def create_cartpole_study(algorithm="PPO"):
    parameters = {"batch_size": 256, "size": 8}
    return {"env": "CartPole-v1", "total_steps": 2048, "algorithms": {algorithm: parameters}}


@pytest.fixture
def create_function_study(tmp_path):
    path = tmp_path / "code/functions.py"
    path.parent.mkdir()
    path.write_text(f"TRACE = {str(tmp_path / 'trace')!r}\n{FUNCTIONS}")
    return lambda name: {"functions": {"Own": f"{path}:{name}"}, "total_steps": 100}


@pytest.mark.parametrize("algorithm", ["PG", "PPO"])
def test_a_promoted_run_equals_an_uninterrupted_one(algorithm, tmp_path):
    whole, paused = (SingleRun(create_cartpole_study(algorithm), tmp_path / name) for name in "ab")
    whole.run_until(None)
    [log] = StudyResults(whole.store, whole.plan).read_run_logs().values()
    row_count = np.argmax(log["TimestepsSoFar"] >= 600) + 1
    expected = [log["AverageReturn"][:row_count].mean(), log["AverageReturn"][row_count - 1]]
    assert whole.read_rung(600) == [*expected, log["TimestepsSoFar"][row_count - 1]]

    times = []
    for stop_step in (600, 1200, None):
        times.append(paused.run_until(stop_step)[-1].outcome.arrays["Time"][0, 0])
        assert paused.store.get_stop_steps(paused.keys, 2).tolist() == [[stop_step or np.inf, 0]]
        assert paused.read_rung(600) == whole.read_rung(600)
        assert paused.read_rung(300) == whole.read_rung(300)
    assert len(set(times)) == 1  # A run that started over would have measured another time.
    assert paused.read_arrays() == whole.read_arrays()
    assert not paused.store.checkpoints.list_runs()


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("PPO", "CartPole-v1"),
        ("DQN", "CartPole-v1"),
        pytest.param("SAC", "Pendulum-v1", marks=pytest.mark.slow),
    ],
)
def test_a_run_is_scored_by_its_evaluations_up_to_the_rung(algorithm, env, tmp_path):
    changes = {"env": env, "evaluation": {"every": 300, "episodes": 2}, "score": "eval_return"}
    study = create_cartpole_study(algorithm) | changes
    whole, paused = (SingleRun(study, tmp_path / name) for name in "ab")
    whole.run_until(None)
    [log] = StudyResults(whole.store, whole.plan).read_run_logs().values()
    first, second, *_ = log["eval_return"][~np.isnan(log["eval_return"])]
    for stop_step in (600, 1111, None):
        paused.run_until(stop_step)
        assert paused.read_rung(600)[:2] == [(first + second) / 2, second]
    assert paused.read_arrays() == whole.read_arrays()


def test_a_kill_between_the_checkpoint_and_the_log_repeats_no_step(tmp_path):
    run = SingleRun(create_cartpole_study(), tmp_path)
    first = run.run_until(600)[-1].outcome.arrays
    (tmp_path / "paused").rename(tmp_path / "lost")
    run.store = Store(tmp_path)
    assert np.isnan(run.read_rung(600)).all()
    np.testing.assert_equal(run.run_until(600)[-1].outcome.arrays, first)


def test_a_large_checkpoint_is_sent_in_chunks_before_its_outcome(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 500)
    monkeypatch.setattr(trial_runner, "CHUNK_BYTES", 500)
    whole, paused = (SingleRun(create_cartpole_study(), tmp_path / name) for name in "ab")
    reports = paused.run_until(600)
    assert len(reports) > 10 and not any(report.outcome for report in reports[:-1])
    whole.run_until(None), paused.run_until(None)
    assert paused.read_arrays() == whole.read_arrays()


def test_loaded_arrays_own_their_memory_so_a_buffer_grows_without_a_copy():
    state = {
        "table": np.arange(12.0).reshape(4, 3),
        "count": np.array(3),
        "empty": np.zeros((0, 2)),
    }
    [chunk] = checkpoints.encode_checkpoint(None, checkpoints.Checkpoint(0.5, state))
    loaded = checkpoints.load_state(io.BytesIO(chunk.content))
    for name, array in state.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    assert loaded["table"].flags.owndata


@pytest.mark.parametrize("offset", [-30, 300])
def test_a_run_with_a_damaged_checkpoint_starts_over(offset, tmp_path, caplog):
    whole, paused = (SingleRun(create_cartpole_study(), tmp_path / name) for name in "ab")
    paused.run_until(600)
    [path] = tmp_path.glob("b/progress/*.npz")
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"x" * 30 + content[offset:][30:])
    whole.run_until(None), paused.run_until(None)
    assert "That run starts over" in caplog.text
    assert paused.read_arrays() == whole.read_arrays()


@pytest.mark.parametrize("by_setting", [False, True])
def test_merging_carries_paused_runs(by_setting, tmp_path):
    source, target = (SingleRun(create_cartpole_study(), tmp_path / name) for name in "ab")
    start_time = source.run_until(600)[-1].outcome.arrays["Time"][0, 0]
    merging.merge_stores(source.store, target.store, [source.setting.key] if by_setting else None)
    assert target.read_rung(600) == source.read_rung(600)
    assert target.run_until(None)[-1].outcome.arrays["Time"][0, 0] == start_time
    assert source.store.checkpoints.list_runs() == [RunId(source.keys[0], 0)]


@pytest.mark.parametrize(
    ("name", "is_inline", "expected_steps"),
    [
        ("resumable", True, [*range(10, 101, 10)]),
        ("resumable", False, [*range(10, 101, 10)]),
        ("plain", True, [10, 20, 30, *range(10, 61, 10), *range(10, 101, 10)]),
        ("catching", True, []),
        ("diverging", True, []),
    ],
)
def test_a_function_goes_on_or_starts_over(
    name, is_inline, expected_steps, create_function_study, tmp_path
):
    whole = SingleRun(create_function_study(name), tmp_path / "a")
    paused = SingleRun(create_function_study(name), tmp_path / "b", is_inline)
    assert get_family(paused.setting.kind).resumes_runs(paused.setting) == (name == "resumable")
    whole.run_until(None)
    assert whole.read_rung(30) == pytest.approx([20.5, 30.5, 30], abs=1)
    assert np.isinf(whole.read_rung(55)[0]) == (name == "diverging")
    (tmp_path / "trace").write_text("")
    for stop_step in (30, 55, None):
        assert paused.run_until(stop_step)[-1].outcome.is_paused == (stop_step is not None)
        assert paused.read_rung(30) == whole.read_rung(30)
    assert paused.read_rung(55) == whole.read_rung(55)
    assert paused.read_arrays() == whole.read_arrays()
    assert list(map(int, (tmp_path / "trace").read_text().split())) == expected_steps


def test_a_notebook_function_is_known_to_resume_only_if_it_has_checkpoints():
    def resumable(run):
        run.checkpoint()

    def plain(run):
        run.log(1)

    [plan] = runner.load_plans(
        {"functions": {"A": resumable, "B": plain}, "algorithms": {"A": {}, "B": {}}}
    )
    family = get_family(plan.sweeps[0].setting.kind)
    assert [family.resumes_runs(sweep.setting) for sweep in plan.sweeps] == [True, False]


@pytest.mark.parametrize("ending", ["600 0", "0 0", "0 1"])
def test_what_a_script_does_after_the_step_does_not_count(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    study = {"commands": {"Own": f"python {tmp_path}/script.py {ending}"}}
    run = SingleRun(study, tmp_path / "results")
    outcome = run.run_until(30)[-1].outcome
    assert outcome.is_paused and outcome.arrays["step"].tolist() == [[7, 14, 21, 28, 35]]
    assert run.read_rung(30)[1:] == [28, 35]


@given(st.integers(0, 2**32), st.integers(1, 3000), st.floats(0, 1))
def test_a_rung_score_ignores_all_rows_after_the_pause(seed, row_count, fraction):
    """The steps have ties and are out of order, and the scores may have a NaN."""
    rng, rows = np.random.default_rng(seed), Rows()
    steps = rng.integers(0, 3, row_count).cumsum() + rng.integers(0, 4, row_count)
    scores = np.where(rng.random(row_count) < 1 / row_count, np.nan, rng.random(row_count))
    for step, score in zip(steps.tolist(), scores.tolist(), strict=True):
        rows.add({"step": step, "return": score})
    stop_step = int(fraction * steps.max())
    stop_row = rungs.StopRule("return", stop_step, 10**6, False).find_stop_row(rows.get_values())
    assert stop_row == np.argmax(steps >= stop_step)
    measure = Measure(name="return", higher_is_better=True)
    setting = Setting(key="", kind="", algorithm="", inputs={}, measure=measure, task="")
    results = []
    for kept in (rows, rungs.truncate_rows(rows.get_values(), stop_row)):
        series = rungs.build_rung_series(kept.get_values(), "return")
        arrays = {rungs.SERIES_PREFIX + "return": series}
        results.append(rungs.compute_rung_results(setting, [arrays], "return", stop_step).get(0))
    assert results[0] == results[1]


def test_a_rung_needs_an_evaluation_at_or_before_it():
    changes = {"evaluation": {"every": 500}, "score": "eval_return"}
    [plan] = runner.load_plans(create_cartpole_study() | changes)
    check_stop_steps(plan.sweeps[0].setting, [500])
    with pytest.raises(InputError, match="eval_return at step 500, after the rung at 499"):
        check_stop_steps(plan.sweeps[0].setting, [499, 1000])
