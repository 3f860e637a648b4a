"""Checks one rollout and one update of compiled kernels against the CPU learner.

Row counts are run-time arguments of the kernels, so a small batch exercises the machine code that
a study then uses. Only `compare_with_cpu` imports the CPU learner, with Numba and Gymnasium.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ray_experiments.algos.common.columns import EPISODE_COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.algos.gpu.buffers import (
    Batch,
    create_batch,
    create_parameters,
    create_state,
)
from ray_experiments.algos.gpu.launches import Iteration, plan_iteration
from ray_experiments.algos.gpu.network import (
    NetworkSpec,
    get_layer_indices,
    get_network_spec,
    get_weight_indices,
)
from ray_experiments.algos.gpu.shapes import Shape, get_shape

if TYPE_CHECKING:
    from ray_experiments.algos.common.rollout import RolloutBatch
    from ray_experiments.algos.ppo.learner import PPOLearner

# Every switch is on. Environments and minibatches fill several blocks, the last one partly.
CHECKED_PARAMETERS: dict[str, Any] = {
    "n_envs": 35,
    "batch_size": 35 * 7,
    "ep_len": 4,
    "minibatch_size": 150,
    "epochs": 2,
    "learning_rate": 0.001,
    "critic_learning_rate": 0.0005,
    "entropy": 0.05,
    # By default Adam's first steps are the gradient's sign, which amplifies rounding errors.
    "adam_epsilon": 0.001,
    "target_kl": 10,
    "log_std": -0.5,
    "clip_value": True,
    "normalize_observations": True,
    "normalize_rewards": True,
}
# Rounding can move a sample across a discontinuity: a clip, a relu or the choice of an action.
# That affects one seed, and a faulty kernel affects all, so seeds are tried until enough match.
REQUIRED_MATCHES, MAX_SEEDS = 2, 10
TOLERANCE = 0.01
# A share p of relu units that round across zero changes a gradient by about √p, for every seed.
RELU_TOLERANCE = 0.05
MAX_LISTED_FAILURES = 6
PART_NAMES = ("matrix", "biases", "scales", "shifts")

_verified: set[tuple[str, NetworkSpec]] = set()


class Deviation(NamedTuple):
    """A quantity's relative error, and the largest that rounding explains."""

    error: float
    tolerance: float


class KernelMismatchError(RuntimeError):
    """A compiled GPU kernel disagrees with the CPU learner."""


def verify_kernels(shape: Shape, half_precision: bool, device: str) -> None:
    """Check the kernels for `shape`, unless this process already has.

    Raises:
        KernelMismatchError: If fewer than REQUIRED_MATCHES seeds are within every tolerance.
    """
    spec = get_network_spec(shape, half_precision)
    if (shape.task.name, spec) in _verified:
        return
    mismatches: list[dict[str, Deviation]] = []
    for seed in range(MAX_SEEDS):
        deviations = compare_with_cpu(shape, spec, seed, device)
        if not all(error <= tolerance for error, tolerance in deviations.values()):
            mismatches.append(deviations)
        elif seed + 1 - len(mismatches) == REQUIRED_MATCHES:
            _verified.add((shape.task.name, spec))
            return
    failures = [
        f"{name} by {error:.1%}"
        for name, (error, tolerance) in mismatches[0].items()
        if not error <= tolerance
    ]
    if len(failures) > MAX_LISTED_FAILURES:
        failures[MAX_LISTED_FAILURES:] = [f"and {len(failures) - MAX_LISTED_FAILURES} more"]
    raise KernelMismatchError(
        f"The GPU kernels for {shape.env_id} with n_layers {shape.n_layers}, size {shape.size} "
        f"and {spec.dtype} operands differ from the CPU learner in {', '.join(failures)}. "
        "Train on the CPU, or try another version of Triton."
    )


def compare_with_cpu(
    shape: Shape, spec: NetworkSpec, seed: int, device: str
) -> dict[str, Deviation]:
    """Run one iteration on both back ends from one state. Return each quantity's relative error."""
    from ray_experiments.algos.common.rollout import Rollout, RolloutRequest
    from ray_experiments.algos.nn.mlp import get_unpadded_views
    from ray_experiments.algos.ppo.config import PPOConfig
    from ray_experiments.algos.ppo.learner import PPOLearner, PPOSampler
    from ray_experiments.envs.control.catalog import describe_env
    from ray_experiments.envs.control.factory import EnvDefinition

    # Every size of one padded width runs the same machine code, and so gets the same verdict.
    network = {"n_layers": shape.n_layers, "size": spec.width - 1, "activation": shape.activation}
    network["layer_norm"] = shape.layer_norm
    config = PPOConfig.model_validate(CHECKED_PARAMETERS | network)
    shape = get_shape(shape.env_id, config.model_dump())
    definition = EnvDefinition(shape.env_id)
    env_info = describe_env(definition)
    learner = PPOLearner(config, env_info, seed, iterations=1)
    # An initial actor ignores its hidden layers, and initial biases are zero. Noise tests both.
    rng = np.random.default_rng(seed)
    for cpu_network in (learner.actor, learner.critic):
        for view in get_unpadded_views(cpu_network, cpu_network.weights):
            view += rng.normal(0, 0.3 / math.sqrt(len(view)), view.shape)

    state = create_state(shape, spec, 1, device)
    batch = create_batch(shape, spec, 1, device, config.epochs)
    initial_weights = pack_weights(shape, learner)
    state.weights[0] = torch.tensor(initial_weights)
    state.episode_keys[0] = torch.tensor(learner.get_state()["episode_keys"])
    state.shuffle_keys[0] = learner._shuffle_key
    parameters = create_parameters(shape, [config.model_dump()], device)
    run_indices = torch.zeros(1, dtype=torch.int64, device=device)
    iteration = Iteration(0, shape.steps_per_env, 1.0)
    for launch in plan_iteration(shape, spec, iteration, run_indices, parameters, state, batch):
        launch.run()

    errors = {}

    def sample(request: RolloutRequest) -> Rollout:
        """Compare the rollouts. Return the GPU's, so that both back ends learn from it."""
        rollout = PPOSampler(definition, env_info, config).sample(request)
        gpu_rollout = read_rollout(shape, batch, 0, shape.steps_per_iteration)
        for name, actual, expected in zip(
            gpu_rollout._fields, gpu_rollout, rollout.batch, strict=True
        ):
            errors[name] = _compute_relative_error(actual, expected)
            expected[:] = actual
        return rollout

    row = learner.iterate(sample)
    log_row = state.log_row[0].tolist()
    for name, value in zip(EPISODE_COLUMNS + PPO_UPDATE_COLUMNS, log_row, strict=False):
        errors[name] = abs(value - row[name]) / max(abs(row[name]), 0.5)
    # Adam's steps hardly depend on the gradient's scale, but its moments do.
    moments = (learner.optimizer.actor_moments[0], learner.optimizer.critic_moments[0])
    layer_errors = _compare_layers(
        shape,
        "weight changes",
        state.weights[0].cpu().numpy() - initial_weights,
        pack_weights(shape, learner) - initial_weights,
    ) | _compare_layers(
        shape,
        "moments",
        state.first_moments[0].cpu().numpy(),
        pack_weights(shape, learner, moments),
    )
    return {name: Deviation(error, TOLERANCE) for name, error in errors.items()} | layer_errors


def _compare_layers(
    shape: Shape, quantity: str, actual: np.ndarray, expected: np.ndarray
) -> dict[str, Deviation]:
    """Compare two arrays in the layout of `State.weights`, one parameter at a time."""
    deviations, tolerance = {}, RELU_TOLERANCE if shape.activation == "relu" else TOLERANCE
    for network, name in enumerate(("actor", "critic")):
        for layer, parts in enumerate(get_layer_indices(shape, is_actor=network == 0)):
            for part, indices in zip(PART_NAMES, parts, strict=False):
                pair = actual[network, indices], expected[network, indices]
                deviation = Deviation(_compute_relative_error(*pair), tolerance)
                deviations[f"{name} layer {layer} {part} {quantity}"] = deviation
    return deviations


def pack_weights(
    shape: Shape, learner: "PPOLearner", arrays: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """A CPU learner's weights, or `arrays` of the same layout, in the layout of `State.weights`."""
    from ray_experiments.algos.nn.mlp import get_unpadded_views

    packed = np.zeros((2, get_network_spec(shape).weight_count), np.float32)
    for index, network in enumerate((learner.actor, learner.critic)):
        views = get_unpadded_views(network, arrays[index] if arrays else network.weights)
        for indices, view in zip(get_weight_indices(shape, index == 0), views, strict=True):
            packed[index, indices] = view
    return packed


def read_rollout(shape: Shape, batch: Batch, run: int, row_count: int) -> "RolloutBatch":
    """One run's last rollout, of `row_count` rows, in the CPU learner's layout and row order."""
    from ray_experiments.algos.common.rollout import RolloutBatch

    arrays = {}
    for name in RolloutBatch._fields:
        rows = getattr(batch, name).flatten(0, 1)[run * row_count : (run + 1) * row_count]
        by_env = rows.unflatten(0, (-1, shape.n_envs)).transpose(0, 1)
        arrays[name] = by_env.flatten(0, 1).cpu().numpy().copy()
    for name in ("observations", "next_observations"):
        arrays[name] = arrays[name][:, : shape.task.observation_size]
    return RolloutBatch(**arrays | {"actions": arrays["actions"][:, None]})


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    difference = np.linalg.norm(actual.astype(float) - expected)
    return float(difference / (np.linalg.norm(expected.astype(float)) + 1e-30))
