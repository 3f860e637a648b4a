"""The kernels compile for A100 (sm_80) and H100 (sm_90). This needs no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ray_experiments.algos.gpu.buffers import create_batch, create_parameters, create_state
from ray_experiments.algos.gpu.launches import (
    COMPILER_OPTIONS,
    Iteration,
    plan_evaluation,
    plan_initialization,
    plan_iteration,
)
from ray_experiments.algos.gpu.network import get_network_spec
from ray_experiments.algos.gpu.shapes import get_shape
from ray_experiments.algos.ppo.config import PPOConfig

# The limit for sm_80 is that of sm_86 and sm_89, which have less shared memory than an A100.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def plan_launches(env_id, half_precision=True, **parameters):
    instance = PPOConfig(**parameters).model_dump()
    shape = get_shape(env_id, instance)
    spec = get_network_spec(shape, half_precision)
    buffers = create_parameters(shape, [instance], "cpu"), create_state(shape, spec, 1, "cpu")
    batch, run_indices = create_batch(shape, spec, 1, "cpu", 2), torch.zeros(1, dtype=torch.int64)
    launches = plan_iteration(shape, spec, Iteration(0, 2, 1.0), run_indices, *buffers, batch)
    launches.append(plan_evaluation(shape, *buffers, torch.zeros(4), torch.zeros(1, 1).double()))
    launches += plan_initialization(shape, buffers[1].weights, np.zeros(1, np.int64))
    return {launch.kernel.__name__: launch for launch in launches}


@pytest.fixture
def compile_launch(monkeypatch):
    """Compiles a launch through a stub driver, and returns its PTX."""

    def compile_for(launch, capability):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        options = COMPILER_OPTIONS | launch.options | {"grid": launch.grid}
        kernel = launch.kernel.warmup(*launch.arguments, **options)
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= MAX_SHARED_BYTES[capability]
        return kernel.asm["ptx"]

    return compile_for


@pytest.mark.parametrize(("name", "capability"), [("collect_rollout", 80), ("update_networks", 90)])
def test_main_kernels_compile_to_tensor_core_code(compile_launch, name, capability):
    assert "mma" in compile_launch(plan_launches("CartPole-v1", size=16)[name], capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("env_id", "parameters"),
    [
        ("CartPole-v1", {}),
        ("Acrobot-v1", {"n_layers": 0}),
        ("MountainCar-v0", {"n_layers": 1, "size": 20, "activation": "relu"}),
        ("MountainCarContinuous-v0", {"size": 100}),
        ("CartPole-v1", {"size": 50, "layer_norm": True}),
        ("Acrobot-v1", {"n_layers": 3, "size": 128, "layer_norm": True}),
        ("Acrobot-v1", {"size": 128, "layer_norm": True}),
        ("Pendulum-v1", {"n_layers": 3, "size": 128}),
        ("Pendulum-v1", {"n_layers": 3, "size": 128, "half_precision": False}),
    ],
    ids=str,
)
def test_every_kernel_compiles(compile_launch, env_id, parameters, capability):
    for launch in plan_launches(env_id, **parameters).values():
        compile_launch(launch, capability)
