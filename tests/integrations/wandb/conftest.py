import importlib
import os
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from ray_experiments.core.registry import REGISTRY, load_family

from .stand_in import KEY, StandIn


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test's W&B client knows only the stand-in, and has a home of its own."""
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delenv(name)
    with StandIn() as stand_in:
        (home := tmp_path / "home").mkdir()
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("WANDB_BASE_URL", stand_in.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        threading.Thread(target=stand_in.serve_forever, args=[0.01], daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def assert_recorded():
    """Compares W&B runs with the store: there is one for each algorithm or run, and it is whole."""

    def assert_columns_equal(recorded, expected, columns):
        expected = expected[columns].astype(float).replace([np.inf, -np.inf], np.nan)
        np.testing.assert_array_equal(recorded.reindex(columns=columns).astype(float), expected)

    def check_algorithms(runs, results):
        of_setting = {
            (setting.algorithm, setting.task): key for key, setting in results.settings.items()
        }
        keys = [of_setting[run.config["algorithm"], run.config["task"]] for run in runs]
        assert sorted(keys) == sorted(set(results.instances["setting"]))
        for key, run in zip(keys, runs, strict=True):
            own = results.instances[results.instances["setting"] == key]
            columns = list(own[results.parameters].select_dtypes("number").dropna(axis=1))
            columns += ["runs", "auc", "auc_stderr", "final", "final_stderr", "diverged"]
            assert_columns_equal(run.read_table("instances"), own, columns)
            winners = results.winners[results.winners["setting"] == key]
            assert_columns_equal(run.read_table("winners"), winners, [*columns, "fresh_auc"])
            assert run.summary["best/auc"] == (winners["auc"].iloc[0] if len(winners) else None)

            curves = results.curves(winners, fresh=bool(results.plan.fresh_runs))
            recorded = run.read_table("curves_table")
            assert recorded["winner"].nunique() == len(winners)
            if "run" in curves:  # The store has each run's curve, and W&B their mean.
                y = recorded.columns[2]
                np.testing.assert_allclose(recorded[y], curves.groupby("step")[y].mean())
            else:
                assert_columns_equal(recorded, curves, ["step", "error", "error_stderr"])

    def check_runs(runs, results, fresh):
        expected = results.reruns if fresh else results.runs
        assert len(runs) == len(expected)
        groups = defaultdict(set)
        for key, row in expected.iterrows():
            setting, instance = results.planned[key]
            expected_config = instance.parameters | {"run": row["run"], "task": setting.task}
            [run] = [
                run for run in runs if all(run.config[n] == x for n, x in expected_config.items())
            ]
            curve = results.curves([key], fresh).query("run == @row.run")
            assert_columns_equal(
                pd.DataFrame(run.history), curve, list(curve.columns.drop([*results.labels, "run"]))
            )
            assert (run.summary["auc"], run.summary["final"]) == (row["auc"], row["final"])
            groups[run.group].add(key)
        assert sorted(map(list, groups.values())) == [[key] for key in sorted(set(expected.index))]

    def check(runs, results):
        assert {run.exit_code for run in runs} == {0}
        by_type = defaultdict(list)
        for run in runs:
            by_type[run.job_type].append(run)
        if by_type["algorithm"]:
            assert not by_type["run"] and not by_type["rerun"]
            check_algorithms(by_type["algorithm"], results)
        else:
            check_runs(by_type["run"], results, fresh=False)
            check_runs(by_type["rerun"], results, fresh=True)

    return check


@pytest.fixture
def toy_study(monkeypatch):
    """A study of the toy family, which only this process has registered or can import."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "families")
    importlib.import_module("toy_family")
    yield {"name": "toy", "hill": 2, "runs": 3, "algorithms": {"Climber": {"rate": [0.1, 0.5]}}}
    del REGISTRY["toy"], sys.modules["toy_family"]
    load_family.cache_clear()


@pytest.fixture
def td_study():
    grid = {"alpha": [0.01, 0.1, 1000], "lmbda": [0, 0.9]}
    algorithms = {"TD": grid, "GTD": grid | {"eta": 1}}
    return {"name": "small", "task": "collision", "runs": 3, "steps": 200, "algorithms": algorithms}


@pytest.fixture
def pg_study():
    algorithms = {"PG": {"batch_size": [50], "size": 4}}
    return {"name": "pole", "env": "CartPole-v1", "runs": 3, "iterations": 4} | {
        "algorithms": algorithms
    }


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, "the condition was not met within 60 s"
            time.sleep(0.05)
        return result

    return wait


@pytest.fixture
def find_processes():
    """The live processes whose working directory lies in a directory, as those of W&B do."""

    def find(directory):
        processes = psutil.process_iter(["cwd"])
        return [
            process
            for process in processes
            if (process.info["cwd"] or "").startswith(str(directory))
        ]

    return find
