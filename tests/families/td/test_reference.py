"""Against results of the Collision paper's own code and features, which are not distributed."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DIRECTORY = Path(
    os.environ.get("RLSWEEP_REFERENCE", Path(__file__).parents[4] / "shared/reference")
)
FEATURES = DIRECTORY / "collision_features.npy"

pytestmark = pytest.mark.skipif(
    not DIRECTORY.is_dir(),
    reason="needs the reference results; RLSWEEP_REFERENCE names their directory",
)


@pytest.mark.parametrize("task", ["collision", "four_rooms", "high_variance_four_rooms"])
def test_exact_cases(task, stored):
    cases = map(json.loads, (DIRECTORY / "exact_cases.jsonl").read_text().splitlines())
    cases = [case for case in cases if case["task"] == task]
    assert len(cases) == 22
    study = {"task": task, "trajectories": DIRECTORY / f"{task}_trajectory.npz"}
    study |= {"features": FEATURES} if task == "collision" else {}
    for case in cases:
        results = stored(study | {"algorithms": {case["algorithm"]: case["parameters"]}})
        instance = results.instances.iloc[0]
        assert (instance["auc"], instance["final"]) == pytest.approx(
            (case["auc"], case["final"]), 1e-9
        )
        weights = results.weights(instance)["weight"]
        np.testing.assert_allclose(weights, np.ravel(case["weights"]), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_winners_of_the_full_grid(stored):
    results = stored({"extends": "collision", "features": FEATURES, "rerun": False})
    winners = results.winners.assign(lmbda_or_zeta=lambda t: t["lmbda"].fillna(t["zeta"]))
    expected = pd.read_csv(DIRECTORY / "collision_best.csv")
    merged = expected.merge(winners, on=["algorithm", "lmbda_or_zeta"])
    assert len(merged) == len(expected) == 132
    np.testing.assert_allclose(merged["auc_y"], merged["auc_x"], rtol=0, atol=0.008)
