"""What `device: cuda` accepts, and how it groups runs. No kernel runs here."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from ray_experiments.core.work import RunBatch
from ray_experiments.families.deep_rl.gpu_ppo import FAMILY, MAX_BATCH_RUNS
from ray_experiments.runner import load_plans

STUDY = {"env": "CartPole-v1", "total_steps": 100_000, "algorithms": {"PPO": {}}}


def plan_batch(run_count=1, device="cuda", **grid):
    [plan] = load_plans(STUDY | {"device": device, "algorithms": {"PPO": grid}})
    [sweep] = plan.sweeps
    return RunBatch(sweep.setting, sweep.list_instances(), range(run_count), stop_step=5000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "needs an NVIDIA GPU"),
        ({"env": ["CartPole-v1", "Taxi-v3"]}, "does not support the environment Taxi-v3"),
        ({"env_kwargs": {"sutton_barto_reward": True}}, "does not support env_kwargs"),
        ({"rollout_actors": 2}, "does not support rollout_actors"),
        ({"algorithms": {"PPO": {}, "PG": {}}}, "supports only PPO, not PG"),
        ({"algorithms": {"PPO": {"size": [64, 256]}}}, "size up to 128, not 256"),
        ({"algorithms": {"PPO": {"n_layers": 4}}}, "n_layers up to 3, not 4"),
        (
            {"algorithms": {"Own": {}}, "commands": {"Own": "echo {seed} {env} {total_steps}"}},
            "resources: {gpus: 1}",
        ),
    ],
)
def test_a_study_is_refused_before_anything_runs(rlsweep, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "study.json").write_text(json.dumps(STUDY | changes))
    process = rlsweep("run", "study.json", "--device", "cuda")
    assert process.status == 2
    assert message in process.err
    assert not (tmp_path / "results").exists()


def test_the_device_is_in_the_key_unless_it_is_the_default():
    on_gpu, on_cpu = plan_batch(), plan_batch(device="cpu")
    assert on_gpu.instances[0].key != on_cpu.instances[0].key
    assert on_cpu.setting.key == load_plans(STUDY)[0].sweeps[0].setting.key
    assert (on_gpu.setting.resources.gpus, on_cpu.setting.resources.gpus) == (1, 0)


def test_runs_with_the_same_arrays_share_a_batch():
    run_batch = plan_batch(100, size=[32, 64], clip=[0.1, 0.2], epochs=[2, 4], anneal=[True, False])
    parts = FAMILY.split_batch(run_batch, 0.3, None)
    assert [part.run_count for part in parts] == [800, 800]
    assert [part.run_count for part in FAMILY.spread_over_gpus(run_batch, 4)] == [400] * 4


@pytest.mark.parametrize("gpu_count", [1, 3])
@pytest.mark.parametrize("run_count", [1, 131, 4099])
def test_batches_cover_each_run_once(run_count, gpu_count):
    run_batch = plan_batch(run_count, size=[8, 128], clip=[0.1, 0.2, 0.3])
    parts = FAMILY.spread_over_gpus(run_batch, gpu_count)
    run_ids = Counter(run_id for part in parts for run_id in part.list_run_ids())
    assert run_ids == Counter(run_batch.list_run_ids())
    assert all(part.run_count <= MAX_BATCH_RUNS and part.stop_step == 5000 for part in parts)


@pytest.mark.slow
def test_a_study_on_the_cpu_never_imports_triton(tmp_path):
    study = STUDY | {"total_steps": 4000}
    code = f"""if True:
        import sys, ray_experiments as rx
        from ray_experiments.core.registry import list_families
        list_families()
        rx.run({study}, {str(tmp_path)!r}, engine="inline", wandb="off", figures=False)
        assert "triton" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
