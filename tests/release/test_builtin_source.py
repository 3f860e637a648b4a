"""An edit to the source of a built-in algorithm or environment changes the keys that it affects."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ray_experiments
from ray_experiments import InputError
from ray_experiments.core import builtin_source
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.runner import load_plans

CONTROL_STUDY = {"env": "CartPole-v1", "iterations": 1, "algorithms": {"PG": {}, "PPO": {}}}
TD_STUDY = {"task": "collision", "runs": 1, "steps": 100, "algorithms": {"TD": {"alpha": 0.01}}}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A copy of the tracked source, whose files are digested in place of the imported ones."""
    for name in builtin_source.TRACKED_PACKAGES:
        source = builtin_source.PACKAGE_DIRECTORY / name
        shutil.copytree(source, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(builtin_source, "PACKAGE_DIRECTORY", tmp_path / "clone")
    yield tmp_path / "clone"
    builtin_source.get_imported_edits.cache_clear()


def get_keys_in_new_process():
    builtin_source.get_imported_edits.cache_clear()
    sweeps = [sweep for study in (CONTROL_STUDY, TD_STUDY) for sweep in load_plans(study)[0].sweeps]
    return {sweep.setting.algorithm: sweep.setting.key for sweep in sweeps}


def append_text(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("family_name", REGISTRY)
def test_the_manifest_is_up_to_date(family_name):
    assert not builtin_source.find_edits(family_name), (
        "These files differ from the manifest. If the golden numbers in tests/release still hold, "
        "run `python -m ray_experiments.core.builtin_source`. If they do not, first raise the "
        "family's results_version or add a revision."
    )
    for module in get_family(family_name).source_modules:
        path = module.removeprefix("ray_experiments.").replace(".", "/") + ".py"
        assert path in builtin_source.MANIFEST[family_name]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("algos/ppo/update.py", {"PPO"}),
        ("algos/pg/episodes.py", {"PG"}),
        ("algos/td/kernels.py", {"TD"}),
        ("algos/td/rules.py", set()),
        ("envs/control/classic/cartpole.py", {"PG", "PPO"}),
        ("envs/control/lander.py", {"PG", "PPO"}),
    ],
)
def test_an_edit_changes_the_keys_of_the_algorithms_that_import_the_file(clone, path, expected):
    before = get_keys_in_new_process()
    append_text(clone / path, "\nSCALE = 2\n")
    after = get_keys_in_new_process()
    assert {name for name in before if before[name] != after[name]} == expected


def test_comments_docstrings_and_layout_change_no_key(clone):
    before = get_keys_in_new_process()
    path = clone / "algos/ppo/update.py"
    text = path.read_text().replace('"""', '"""Reworded. ', 1).replace("\n\n\n", "\n# Note.\n")
    path.write_text(text)
    assert get_keys_in_new_process() == before


def test_a_module_that_an_edit_imports_is_tracked(clone):
    append_text(clone / "algos/ppo/update.py", "\nfrom .penalty import SCALE\n")
    keys = set()
    for scale in (1, 2):
        (clone / "algos/ppo/penalty.py").write_text(f"SCALE = {scale}")
        keys.add(get_keys_in_new_process()["PPO"])
    assert len(keys) == 2


def test_an_edit_after_the_import_is_rejected(clone):
    get_keys_in_new_process()
    append_text(clone / "algos/td/driver.py", "\nSCALE = 2\n")
    with pytest.raises(InputError, match="Restart Python"):
        load_plans(TD_STUDY)


def test_a_worker_rejects_a_study_that_was_planned_with_other_source(clone, stored, tmp_path):
    stored(TD_STUDY)
    append_text(clone / "algos/td/driver.py", "\nSCALE = 2\n")
    builtin_source.get_imported_edits.cache_clear()
    with pytest.raises(RuntimeError, match=r"other code in algos/td/driver\.py"):
        stored(tmp_path / "results", tmp_path / "other_results")


@pytest.mark.slow
def test_an_edited_clone_computes_its_runs_again(tmp_path):
    package = shutil.copytree(Path(ray_experiments.__file__).parent, tmp_path / "ray_experiments")
    study = CONTROL_STUDY | {"algorithms": {"PPO": {"batch_size": 400}}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    command = [sys.executable, "-m", "ray_experiments", "run", "study.yaml", "--out", "results"]
    command += ["--engine", "inline", "--wandb", "off", "--no-figures"]

    def run_study():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )
        return ray_experiments.load(tmp_path / "results").curves()["ValueLoss"], process.stderr

    before, _ = run_study()
    # An edit to compiled code would do too, but compiling it takes many seconds.
    edit = "\ninitialize_weights = lambda network, *arguments: None\n"
    append_text(package / "algos/ppo/learner.py", edit)
    after, notice = run_study()
    assert "PPO is computed again, because of changes to algos/ppo/learner.py" in notice
    assert before.tolist() != after.tolist()


def test_reuse_after_an_edit_keeps_no_run_that_a_revision_changes(
    clone, stored, without_ray, tmp_path
):
    data = Path(__file__).parent / "data_format_2_builtin"
    directory = shutil.copytree(data / "stored/ppo", tmp_path / "ppo")
    append_text(clone / "algos/ppo/update.py", "\nSCALE = 2\n")
    builtin_source.get_imported_edits.cache_clear()
    results = stored(data / "studies/ppo.yaml", directory, reuse=True)
    assert (len(results.runs), len(without_ray)) == (12, 8)
