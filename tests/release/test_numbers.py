"""Keys and scores on built-in tasks are those of the first release."""

import json
from pathlib import Path

import pytest

from ray_experiments.runner import load_plans

DATA = Path(__file__).parent / "data"
KEYS = json.loads((DATA / "keys.json").read_text())
GOLDEN = json.loads((DATA / "golden.json").read_text())
# Newer libraries round an update's last bits differently, and HalfCheetah's contacts amplify that
# to 2% by the third iteration. These are the numbers of release 0.2's code under PyTorch 2.16.
for name, numbers in json.loads((DATA / "golden_pinned_libraries.json").read_text()).items():
    GOLDEN[name] |= numbers


@pytest.mark.parametrize("name", KEYS)
def test_built_in_studies_keep_their_keys(name):
    [plan] = load_plans(name)
    sweeps = {sweep.setting.algorithm: sweep for sweep in plan.sweeps}
    for algorithm, (setting_key, instance_key, parameters) in KEYS[name].items():
        first = sweeps[algorithm].list_instances()[0]
        assert sweeps[algorithm].setting.key == setting_key
        assert (first.key, first.parameters) == (instance_key, parameters)


@pytest.mark.slow_except(
    "collision",
    "discrete",
    "gae",
    "clipping",
    "lander",
    "inverted_pendulum",
    "half_cheetah",
    "hopper",
)
@pytest.mark.parametrize("name", GOLDEN)
def test_scores_are_the_releases(name, stored):
    golden = GOLDEN[name]
    results = stored(golden["study"])
    # Other CPUs round differently: TD computes in float64, and policy gradient in float32.
    tolerance = 1e-9 if "task" in golden["study"] else 1e-4
    assert results.runs.index.tolist() == golden["instance"]
    for score in ("auc", "final"):
        assert results.runs[score].tolist() == pytest.approx(golden[score], rel=tolerance)
    if "returns" in golden:
        returns = results.curves()["AverageReturn"].tolist()
        assert returns == pytest.approx(golden["returns"], rel=tolerance)
