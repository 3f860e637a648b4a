"""Reading and exporting in pieces, which must give what reading everything at once does."""

import io

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import load
from ray_experiments.analysis.statistics.scores import average_curve_groups, average_curves
from ray_experiments.cli import export
from ray_experiments.storage import parts

AGENT = """
import numpy as np

def train(run, *, level=0, name="loss"):
    for step in range(10, 101, 10):
        yield {"step": step, "return": level * step, name: -level * step}
"""
LEVELS = [3, 1, 4, 9, 5, 2]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_VALUES", 50)
    (tmp_path / "agent.py").write_text(AGENT)
    return {
        "total_steps": 100,
        "runs": 2,
        "rerun": False,
        "functions": {"A": {"run": f"{tmp_path}/agent.py:train", "vectorize": ["level"]}},
        "algorithms": {"A": {"name": ["loss", "error"], "level": LEVELS}},
    }


@pytest.mark.parametrize("cached_bytes", [0, 1000, 10**6])
def test_any_instances_are_read_across_row_groups(cached_bytes, study, stored, monkeypatch):
    monkeypatch.setattr(parts, "MAX_CACHED_BYTES", cached_bytes)
    results, steps = stored(study), np.arange(10, 101, 10)
    rng = np.random.default_rng(0)
    for count in (1, 5, 12, 3):
        chosen = results.instances.sample(count, random_state=rng)
        logs = results.read_run_logs(chosen)
        assert [run.instance for run in logs] == chosen.index.repeat(2).tolist()
        for run, log in logs.items():
            level, name = chosen.loc[run.instance, ["level", "name"]]
            expected = {"step": steps, "return": level * steps, name: -level * steps}
            np.testing.assert_equal(log, expected)


def test_a_mean_curve_decodes_only_its_own_row_groups(study, stored, monkeypatch):
    results, read_row_group, decoded = load(stored(study).folder), pq.ParquetFile.read_row_group, []

    def record_read(file, group, *arguments, **options):
        decoded.append(read_row_group(file, group))
        return read_row_group(file, group, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", record_read)
    [(key, curve)] = results.compute_mean_curves(results.instances.head(1)).items()
    np.testing.assert_equal(curve.mean, LEVELS[0] * curve.x)
    assert decoded
    for table in decoded:
        assert key in table["instance"].to_pylist()
        assert set(table["name"].to_pylist()) != {"loss"}
    assert sum(map(len, decoded)) < len(pq.read_table(results.folder / "curves")) / 4


@pytest.mark.parametrize("race", [{}, {"race": {"steps": [30]}}])
def test_curves_exported_in_chunks_have_every_column(race, study, stored, rlsweep, monkeypatch):
    results = stored(study | race)
    expected = results.curves()
    monkeypatch.setattr(export, "MAX_CHUNK_ROWS", 30)
    exported = pd.read_csv(io.StringIO(rlsweep("export", str(results.folder), "--curves").out))
    assert {"loss", "error"} < set(exported)
    pd.testing.assert_frame_equal(exported, expected.reset_index(drop=True), check_dtype=False)


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 30, 1100]), st.sampled_from([1, 2, 11]))
def test_curves_averaged_together_equal_those_averaged_alone(seed, length, run_count):
    rng = np.random.default_rng(seed)
    axes = [np.arange(length), rng.random(length).cumsum(), np.arange(length) // 2 * 1.0]
    groups = [[]]
    for _ in range(12):
        x, values = axes[rng.integers(3)], rng.normal(size=(run_count, length))
        values[:, : rng.choice([0, 0, 1])] = np.nan
        values[0, -1] = rng.choice([1, 2, 3, np.inf])
        groups.append([(x, y) for y in values])
    np.testing.assert_equal(average_curve_groups(groups), list(map(average_curves, groups)))
