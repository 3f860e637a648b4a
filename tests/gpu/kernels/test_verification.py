"""The check against the CPU learner accepts the kernels, and rejects faulty copies of them."""

import importlib
import uuid
from pathlib import Path

import pytest

from ray_experiments.algos import gpu
from ray_experiments.algos.gpu import launches, verification
from ray_experiments.algos.gpu.dynamics import get_dynamics
from ray_experiments.algos.gpu.learner import get_device
from ray_experiments.algos.gpu.network import get_network_spec
from ray_experiments.algos.gpu.shapes import TASKS, get_shape
from ray_experiments.algos.ppo.config import PPOConfig

ONE_STEP = {"batch_size": 9, "epochs": 1, "n_layers": 1, "size": 4}
# The correct source, its faulty replacement, and the network that has the fault
FAULTS = {
    "derivative of tanh": (
        "(1 - activation * activation)",
        "(1 - 0.8 * activation * activation)",
        {},
    ),
    "derivative of relu": ("(activation > 0)", "(activation > 0.02)", {"activation": "relu"}),
    "one lost row": ("indices[:, None] < size,", "indices[:, None] < size - 1,", {}),
    "bias gradient": ("(narrow, delta, FIRST_BIAS", "(narrow, delta + delta, FIRST_BIAS", {}),
    "entropy gradient": ("terms -= entropy_coef *", "terms += entropy_coef *", {}),
    "advantage decay": ("decay * advantages", "discount * advantages", {}),
    "Adam's step": ("adam_steps.to(tl.float32)", "adam_steps.to(tl.float32) + 1", {}),
    "layer norm": ("- projection * standardized", "", {"layer_norm": True}),
}


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param(env_id, marks=() if env_id == "Pendulum-v1" else pytest.mark.slow)
        for env_id in TASKS
    ],
)
def test_an_iteration_matches_the_cpu_learner(env_id):
    shape = get_shape(env_id, PPOConfig(n_layers=1, size=16).model_dump())
    deviations = verification.compare_with_cpu(shape, get_network_spec(shape), 0, get_device())
    assert all(error < verification.TOLERANCE for error, _ in deviations.values()), deviations


@pytest.mark.slow
def test_kernels_are_verified_once_and_a_mismatch_is_an_error(create_learner, monkeypatch):
    monkeypatch.setattr(verification, "_verified", set())
    create_learner("MountainCar-v0", ONE_STEP, verify=True)
    # This step function reads the discrete action as a force.
    monkeypatch.setattr(launches, "get_dynamics", lambda _: get_dynamics("MountainCarContinuous"))
    create_learner("MountainCar-v0", ONE_STEP, verify=True)
    with pytest.raises(verification.KernelMismatchError, match=r"CPU learner in .*rewards by"):
        create_learner("MountainCar-v0", ONE_STEP | {"activation": "relu"}, verify=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_rejected(fault, tmp_path, monkeypatch):
    correct, faulty, network = FAULTS[fault]
    package = tmp_path / f"faulty_{uuid.uuid4().hex}"
    package.mkdir()
    sources = {path.name: path.read_text() for path in Path(gpu.__file__).parent.glob("*.py")}
    assert sum(source.count(correct) for source in sources.values()) == 1
    for name, source in sources.items():
        source = source.replace(gpu.__name__, package.name).replace(correct, faulty)
        (package / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module(f"{package.name}.verification")
    if get_device() == "cpu":  # The interpreter is slow, so one match is enough to pass.
        copy.REQUIRED_MATCHES, copy.MAX_SEEDS = 1, 2
    shape = copy.get_shape("CartPole-v1", PPOConfig(size=16, **network).model_dump())
    with pytest.raises(copy.KernelMismatchError):
        copy.verify_kernels(shape, half_precision=True, device=get_device())


@pytest.mark.slow
@pytest.mark.skipif(get_device() == "cpu", reason="It measures the rounding of tensor cores.")
@pytest.mark.parametrize("half_precision", [True, False])
@pytest.mark.parametrize(
    ("env_id", "network"),
    [
        ("CartPole-v1", {"activation": "relu", "size": 32}),
        ("Acrobot-v1", {"layer_norm": True, "activation": "relu", "size": 50}),
        ("MountainCar-v0", {"size": 128}),
        ("MountainCarContinuous-v0", {"layer_norm": True, "size": 3}),
        ("Pendulum-v1", {"n_layers": 0}),
    ],
    ids=str,
)
def test_correct_kernels_are_accepted(env_id, network, half_precision):
    shape = get_shape(env_id, PPOConfig(**network).model_dump())
    verification.verify_kernels(shape, half_precision, get_device())
