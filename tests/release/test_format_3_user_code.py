"""Release 0.3 hashed `score` and `goal` into the keys of user code. Its runs are still found."""

import shutil
from pathlib import Path

import pytest

from ray_experiments.errors import InputError

DATA = Path(__file__).parent / "data_format_3_user_code"  # from record_format_3_user_code.py
ACCURACY = {"score": "accuracy", "goal": "max"}


@pytest.fixture
def run_again(stored, tmp_path):
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    return lambda name, **changes: stored(
        tmp_path / f"studies/{name}.yaml", tmp_path / "stored" / name, **changes
    )


def test_stored_runs_are_found_and_rescored(run_again, without_ray):
    assert run_again("short").runs["auc"].tolist() == pytest.approx([5.5, 11])
    mean = sum(1 / step for step in range(1, 11)) / 10
    assert run_again("short", **ACCURACY).runs["auc"].tolist() == pytest.approx([mean, 2 * mean])
    assert run_again("short").runs["final"].tolist() == [10, 20]
    assert not without_ray


def test_reuse_keeps_them_after_an_edit(run_again, without_ray, tmp_path):
    path = tmp_path / "studies/train.py"
    path.write_text(path.read_text() + "    print('finished')\n")
    assert run_again("short", reuse=True).runs["final"].tolist() == [10, 20]
    assert not without_ray


def test_an_averaged_log_is_scored_only_by_its_own_metric(run_again, without_ray):
    with pytest.raises(InputError, match="only 'loss' can score them"):
        run_again("long", **ACCURACY)
    assert run_again("long", goal="max").runs["auc"].tolist() == [750.5]
    assert not without_ray
