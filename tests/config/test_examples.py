import runpy
from pathlib import Path

import numpy as np
import pytest

from ray_experiments import best_weights, error, get_task, run
from ray_experiments.runner import load_plans

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_retrace_is_vtrace_without_a_cap(stored):
    study = {"extends": EXAMPLES / "retrace.yaml", "algorithms": ["Retrace", "Vtrace"], "runs": 2}
    auc = stored(study).instances.pivot(index=["alpha", "lmbda"], columns="algorithm", values="auc")
    both = auc.dropna().query("Vtrace < 1")
    assert len(both) > 50
    np.testing.assert_allclose(both["Retrace"], both["Vtrace"])
    assert len(load_plans(EXAMPLES / "retrace.yaml")[0].sweeps) == 12


def test_rmsprop_learns_and_its_parameter_is_an_axis(stored):
    results = stored(runpy.run_path(EXAMPLES / "rmsprop.py")["STUDY"] | {"runs": 4})
    own = results.instances.query("algorithm == 'RMSPropTD'")
    assert own.groupby("decay")["auc"].min().is_unique
    assert own["final"].min() < 0.2


def test_an_own_mdp_from_python_or_from_its_file_approaches_the_minimum_error(
    stored, without_ray, monkeypatch, tmp_path
):
    results, task = stored(EXAMPLES / "ring.yaml"), get_task(EXAMPLES / "ring.py")
    min_error = error(task, task.features, best_weights(task, task.features))
    assert min_error < results.instances["final"].min() < 1.1 * min_error
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / "ring.py", run_name="__main__")
    without_ray.clear()
    for same in ("ring.npz", task):
        stored({"extends": EXAMPLES / "ring.yaml", "task": same})
    assert not without_ray


def test_frozen_lake_is_learned(stored):
    results = stored(EXAMPLES / "frozen_lake.yaml")
    first_error = results.plan.sweeps[0].setting.measure.before_learning
    assert results.best["fresh_final"].iloc[0] < first_error / 3


def test_an_own_environment_is_learned(stored):
    results = stored(EXAMPLES / "corridor.yaml")
    assert results.best["final"].item() > -13  # Always going right takes about 10 steps.


@pytest.mark.slow
def test_fifteen_swept_parameters(stored):
    names = [f"knob_{index}" for index in range(15)]
    update = f"w + ({'+'.join(names)}) * step.td_error(w) * step.x"
    source = f"lambda step, w, *, {', '.join(names)}: dict(w={update})"
    study = {"task": "boyan", "runs": 1, "steps": 20, "rules": {"Knobs": eval(source)}}
    results = stored(study | {"algorithms": {"Knobs": dict.fromkeys(names, (0, 0.01))}})
    assert len(results.instances) == 2**15
    assert results.best[names].iloc[0].tolist() == [0.01] * 15


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_ppo_and_pg_both_learn(tmp_path):
    curves = run(EXAMPLES / "ppo.yaml", tmp_path, wandb="off").curves()
    assert (
        curves.query("TimestepsSoFar > 25000").groupby("algorithm")["AverageReturn"].mean() > 100
    ).all()
