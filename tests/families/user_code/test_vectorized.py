"""Vectorized functions, against the same training done one run at a time."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_experiments as rx
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Instance
from ray_experiments.core.work import RunBatch, WorkerContext
from ray_experiments.errors import InputError
from ray_experiments.families.user_code.vectorized.batches import VectorOptions, split_batch

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_code" / "jax_cliff.yaml"
QUIET = {"wandb": "off", "figures": False, "engine": "inline"}
AGENT = """
    import json
    import numpy as np

    CALLS = []

    def learn(rngs, alpha, arms, total_steps):
        '''A greedy bandit learner. Rows have the mean reward of 10 steps.'''
        q, runs = np.ones((len(rngs), arms)), np.arange(len(rngs))
        for step in range(10, total_steps + 1, 10):
            total = 0
            for noise in np.array([rng.normal(size=10) for rng in rngs]).T:
                action = q.argmax(axis=1)
                reward = action / arms + noise
                q[runs, action] += alpha * (reward - q[runs, action])
                total = total + reward / 10
            yield {"step": step, "return": total, "q": {"max": q.max(axis=1)}}

    def train_batch(run, *, alpha=0.5, arms=3):
        CALLS.append(len(run.seeds))
        print(json.dumps({"calls": CALLS}))
        yield from learn(run.rngs, alpha, arms, run.total_steps)

    def train_one(run, *, alpha=0.5, arms=3):
        yield from learn([run.rng], alpha, arms, run.total_steps)
"""
# Each run's rows are a function of its seed and `x`, with every irregularity that `form` allows.
IRREGULAR = """
    import numpy as np

    def create_rows(seed, x, form):
        rng = np.random.default_rng([seed, x])
        count = 1300 if form == "long" else 40
        steps = np.arange(count) // 2 * 7
        if form == "own steps":
            steps = rng.integers(0, 9, count).cumsum()
        values, loss = rng.normal(size=(2, count))
        values[: rng.integers(3)] = loss[: rng.integers(2)] = np.nan
        if x == 2 and seed % 2:
            values[30] = np.nan
        if x == 1:
            loss[-1] = np.inf
        return {"return": values, "loss": loss} | ({} if form == "no steps" else {"step": steps})

    def train_one(run, *, x, form):
        rows = create_rows(run.seed, x, form)
        for values in zip(*rows.values()):
            yield dict(zip(rows, values))

    def train_batch(run, *, x, form):
        runs = [create_rows(seed, value, form) for seed, value in zip(run.seeds, x)]
        return {name: np.array([rows[name] for rows in runs]) for name in runs[0]}
"""


def make_study(grid, vectorize=None, batch_size=None, **keys):
    entry = {"run": "agent.py:train_one"}
    if vectorize is not None:
        entry = {"run": "agent.py:train_batch", "vectorize": vectorize}
        entry |= {"batch_size": batch_size} if batch_size else {}
    return {"functions": {"A": entry}, "algorithms": {"A": grid}} | keys


def read_calls(capsys):
    """Return the lengths of the calls that the latest copy of the module has seen."""
    lines = [line for line in "".join(capsys.readouterr()).splitlines() if '"calls"' in line]
    return json.loads(lines[-1])["calls"] if lines else []


def assert_equal_results(actual, expected):
    for read_table in (lambda x: x.instances, lambda x: x.curves(x.instances), lambda x: x.best):
        tables = [read_table(results).reset_index(drop=True) for results in (actual, expected)]
        tables = [table.drop(columns=["instance", "setting"], errors="ignore") for table in tables]
        pd.testing.assert_frame_equal(*tables, check_exact=True, check_like=True)


@pytest.fixture
def run_batches(resolve):
    """Return the final update of each of a study's batches, from one worker with a host."""
    family = get_family("own_code")
    worker = family.create_worker()

    def run(study, stop_step=None, is_inline=True):
        plan = resolve(**study)
        [sweep] = plan.sweeps
        whole = RunBatch(sweep.setting, sweep.list_instances(), range(plan.runs), False, stop_step)
        context, updates = WorkerContext(plan.data[sweep.setting.data], is_inline=is_inline), []
        for batch in family.split_batch(whole, 1, None):
            worker.start_batch(batch, context)
            output = b""
            while not ((update := worker.advance_batch()).outcome or update.failure):
                output += update.output
            worker.end_batch()
            updates.append((update, output + update.output))
        return updates

    yield run
    worker.close()


def test_results_equal_those_of_single_runs_and_resume(write, capsys):
    write({"agent.py": AGENT})
    grid, keys = {"alpha": [0.1, 1], "arms": [2, 3]}, {"total_steps": 50, "runs": 3}
    expected = rx.run(make_study(grid, **keys), "single", **QUIET)
    rx.run(make_study(grid, ["alpha"], 4, **keys | {"runs": 2, "rerun": False}), "batched", **QUIET)
    assert read_calls(capsys) == [4, 4]
    actual = rx.run(make_study(grid, [], 50, **keys), "batched", **QUIET)
    assert read_calls(capsys)[:4] == [1, 1, 1, 1]  # The third run of each instance, then reruns
    assert_equal_results(actual, expected)


@pytest.mark.parametrize("total_steps", [pytest.param(None, marks=pytest.mark.slow), 150])
def test_irregular_runs_are_scored_as_they_are_alone(write, total_steps):
    write({"agent.py": IRREGULAR})
    grid = {"x": [0, 1, 2], "form": ["ties", "long", "own steps", "no steps"]}
    keys = {"runs": 4, "rerun": False, "total_steps": total_steps}
    for overrides in ({}, {"score": "loss", "goal": "min", "horizon": "own"}):
        expected = rx.run(make_study(grid, **keys | overrides), "single", **QUIET)
        actual = rx.run(make_study(grid, ["x"], **keys | overrides), "batched", **QUIET)
        assert_equal_results(actual, expected)


def test_a_nan_marks_only_its_own_run(write, run_batches):
    function = """
        def train_batch(run, *, x):
            yield x
            yield x * 0 / (x - 2)
    """
    write({"agent.py": function})
    with np.errstate(invalid="ignore"):
        [(update, _)] = run_batches(make_study({"x": [1, 2, 3]}, ["x"]))
    assert update.outcome.auc.tolist() == [[0.5], [-np.inf], [1.5]]


def test_a_search_with_step_rungs_selects_as_with_single_runs(write):
    write({"agent.py": AGENT})
    grid = {"alpha": [0.05, 0.1, 0.2, 0.4, 0.7, 1.0]}
    keys = {"total_steps": 100, "runs": 2, "race": {"steps": [30, 100]}}
    expected = rx.run(make_study(grid, **keys), "single", **QUIET)
    assert_equal_results(
        rx.run(make_study(grid, ["alpha"], 5, **keys), "batched", **QUIET), expected
    )


def test_modules_outlive_rounds_and_other_algorithms(write, capsys):
    write({"agent.py": AGENT})
    study = make_study({"alpha": [0.1, 0.2]}, ["alpha"], total_steps=10, runs=3)
    study["functions"]["B"], study["algorithms"]["B"] = (
        study["functions"]["A"],
        {"alpha": [0.3, 0.4]},
    )
    rx.run(study, "results", **QUIET)
    assert read_calls(capsys) == [6, 3]  # The sweep, and then the winner's reruns


def test_a_host_keeps_the_module_and_pauses_at_the_stop_step(write, run_batches):
    write({"agent.py": AGENT})
    study = make_study({"alpha": [0.1, 0.2, 0.3]}, ["alpha"], 4, total_steps=100, runs=2)
    updates = run_batches(study, stop_step=25, is_inline=False)
    assert json.loads(updates[-1][1])["calls"] == [4, 2]
    outcome = updates[0][0].outcome
    assert outcome.is_paused and outcome.arrays["step"].tolist() == [[[10, 20, 30]] * 2] * 2


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return np.ones(3)", "'return' has the shape (3,), but run.seeds has 2 elements"),
        ("return np.ones((5, 2))", "Transpose it"),
        ("yield {'return': 1.0}", "'return' has the shape ()"),
        ("yield {'return': np.ones(2), 'loss': np.ones(3)}", "'loss' has the shape (3,)"),
        ("return {'return': np.ones((2, 5)), 'step': np.arange(4)}", "`step` has the shape (4,)"),
        ("return {'return': np.ones((2, 5)), 'loss': np.ones((2, 4))}", "numbers of rows"),
        ("return [[1, 2], [3]]", "'return' should be an array of numbers"),
        ("return {'return': np.ones(2), 'step': -1}", "`step` should be 0 or more"),
        ("return {'return': np.ones((2, 5)), 'step': [1, 50, 99, 1, 50]}", "restarts"),
        ("return {'reward': np.ones(2)}", "never logged its score"),
        ("pass", "logged no rows"),
        ("run.seed", "has no run.seed. Use run.seeds"),
    ],
)
def test_bad_rows_fail_with_their_cause(write, run_batches, body, expected):
    write({"agent.py": f"import numpy as np\ndef train_batch(run):\n    {body}"})
    [(update, _)] = run_batches(make_study({}, [], runs=2))
    assert expected in update.failure


def test_a_failed_batch_loses_no_other(write):
    write({"agent.py": "def train_batch(run, *, size):\n    return run.seeds[:size] * 0 + size"})
    write({"study.yaml": json.dumps(make_study({"size": [5, 2, 6]}, [], runs=3, rerun=False))})
    with pytest.raises(Exception, match="seeds has 3 elements"):
        rx.run("study.yaml", "results", **QUIET)
    instances = rx.load("results").instances.set_index("size")
    assert instances["auc"].dropna().to_dict() == {5: 5, 6: 6}


@pytest.mark.parametrize(
    ("entry", "grid", "expected"),
    [
        ({"vectorize": ["alfa"]}, {}, "unknown parameter 'alfa'"),
        ({"vectorize": "alpha"}, {"alpha": [1, "x"]}, "alpha has the value 'x'"),
        ({"batch_size": 4}, {}, "`batch_size` needs `vectorize`"),
        ({"vectorize": [], "batch_size": 0}, {}, "batch_size"),
    ],
)
def test_a_bad_entry_is_refused(write, resolve, entry, grid, expected):
    write({"agent.py": AGENT})
    with pytest.raises(InputError, match=expected):
        resolve(functions={"A": {"run": "agent.py:train_batch"} | entry}, algorithms={"A": grid})


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 40))
def test_batches_cover_each_run_once(instance_count, run_count, batch_size):
    instances = [Instance(key, {"x": key, "y": key % 2}) for key in range(instance_count)]
    whole = RunBatch(None, instances, range(3, 3 + run_count))
    batches = split_batch(whole, VectorOptions(vectorize=["x"], batch_size=batch_size), None)
    run_ids = itertools.chain.from_iterable(batch.list_run_ids() for batch in batches)
    assert sorted(run_ids) == whole.list_run_ids()
    assert max(batch.run_count for batch in batches) <= batch_size
    assert all(len({x.parameters["y"] for x in batch.instances}) == 1 for batch in batches)


@pytest.mark.slow
def test_jax_compiles_once_and_padding_is_discarded(write, run_batches):
    pytest.importorskip("jax")
    function = """
        import jax

        @jax.jit
        def compute(seeds, x):
            print("compiling", len(seeds))
            return x + seeds % 1

        def train_batch(run, *, x):
            return compute(run.seeds, x)
    """
    write({"agent.py": function})
    updates = run_batches(make_study({"x": list(range(11))}, ["x"], 4), is_inline=False)
    assert b"".join(output for _, output in updates).split() == [b"compiling", b"4"]
    assert np.concatenate([x.outcome.auc for x, _ in updates]).ravel().tolist() == list(range(11))


@pytest.mark.slow
def test_the_jax_example_learns_to_avoid_the_cliff(tmp_path):
    pytest.importorskip("jax")
    results = rx.run(EXAMPLE, tmp_path, runs=5, wandb="off", figures=False)
    final = results.instances.set_index(["alpha", "epsilon"])["final"]
    # Once it has learned, only an exploratory step down falls, and that costs 99 more.
    assert -1 - 99 * 0.3 / 4 < final[0.5, 0.3] < -1 - 99 * 0.1 / 4 < final[0.5, 0.1] < -1
