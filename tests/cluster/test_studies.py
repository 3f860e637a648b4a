"""Preparing a study for a cluster."""

import subprocess

import ray_experiments
from ray_experiments import runner
from ray_experiments.cluster import studies
from ray_experiments.storage.store import Store


def build_study(*alphas, **config):
    algorithms = {"TD": {"alpha": list(alphas)}}
    return {"task": "collision", "runs": 2, "steps": 50, "algorithms": algorithms} | config


def compute_fingerprint(config):
    [plan] = runner.load_plans(config)
    return studies.compute_fingerprint(plan)


def test_a_fingerprint_follows_the_request_and_not_the_progress(stored):
    search = build_study(0.1, 0.2, 0.3, search={"method": "random", "samples": 2})
    assert compute_fingerprint(search) == studies.compute_fingerprint(
        stored(search).store.read_plan()
    )
    changes = [{}, {"runs": 3}, {"race": True}, {"rerun": 7}, {"task": ["collision", "baird"]}]
    assert len({compute_fingerprint(search | change) for change in changes}) == len(changes)


def test_a_stored_study_needs_no_cluster(stored, rlsweep, tmp_path):
    directory = stored(build_study(0.1)).folder
    (tmp_path / "down.yaml").write_text("provider: {}")
    result = rlsweep("submit", "down.yaml", directory, "--no-figures", "--wandb", "off")
    assert result.status == 0 and "1 instance" in result.out


def test_a_job_for_a_locked_directory_queues_its_study(stored, rlsweep, tmp_path):
    directory = stored(build_study(0.1)).folder
    (tmp_path / "wider.yaml").write_text(str(build_study(0.1, 0.2)))
    with Store(directory).hold_lock():
        result = rlsweep("slurm", "wider.yaml", "--out", directory, "--print")
    assert result.status == 0, result.err
    # The running job's study is unchanged.
    assert len(ray_experiments.load(directory).planned) == 1

    (tmp_path / "wider.yaml").unlink()
    setup_commands = result.out.partition("\nexec ")[0]
    for _ in range(2):  # Slurm may start a job again.
        subprocess.run(["sh", "-c", setup_commands], check=True)
    assert len(ray_experiments.load(directory).planned) == 2
    assert not list(directory.glob(".queued*"))
