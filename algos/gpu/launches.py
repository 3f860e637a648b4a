"""The order of the kernel launches, with their grids, block sizes and warp counts."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from ray_experiments.algos.gpu.advantages import compute_advantages, compute_values
from ray_experiments.algos.gpu.buffers import Batch, Parameters, State
from ray_experiments.algos.gpu.dynamics import get_dynamics
from ray_experiments.algos.gpu.network import (
    NetworkSpec,
    get_layer_indices,
    get_network_spec,
    initialize_orthogonal,
)
from ray_experiments.algos.gpu.random_numbers import derive_keys
from ray_experiments.algos.gpu.rollout import collect_rollout, evaluate_greedy
from ray_experiments.algos.gpu.shapes import Shape
from ray_experiments.algos.gpu.statistics import summarize_rollout
from ray_experiments.algos.gpu.update import shuffle_rows, update_networks
from ray_experiments.errors import InputError

COMPILER_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}


class Launch(NamedTuple):
    """One call of a kernel. `options` holds its block sizes and compiler options."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, int]

    def run(self) -> Any:
        """Compile the kernel if necessary and enqueue it. Return Triton's compiled kernel."""
        try:
            return self.kernel[self.grid](*self.arguments, **COMPILER_OPTIONS | self.options)
        except triton.OutOfResources as error:
            raise InputError(
                f"{torch.cuda.get_device_name()} has too little {error.name} for this n_layers and "
                f"size: {error.required:,} is required, and its limit is {error.limit:,}."
            ) from error


class Iteration(NamedTuple):
    """What varies between the iterations of a batch. `update_networks` defines the last field."""

    number: int
    steps_per_env: int
    annealing_factor: float


def get_rollout_options(spec: NetworkSpec) -> dict[str, int]:
    """The fewest warps whose registers hold the actor."""
    warps = (1 if spec.width <= 64 else 4) * (1 if spec.half_precision else 2)
    return {"BLOCK": 16, "num_warps": warps}


def get_update_options(spec: NetworkSpec) -> dict[str, int]:
    """Block sizes that need at most 99 KiB of shared memory, which every supported GPU has."""
    is_wide = spec.width > 64
    warps = 8 if is_wide else 4
    block = 32 if is_wide and spec.layer_count > 2 else 64
    block = block if spec.half_precision else 16
    return {"BLOCK": block, "RELOAD": is_wide, "ADAM_BLOCK": 512 * warps, "num_warps": warps}


def plan_initialization(shape: Shape, weights: torch.Tensor, keys: np.ndarray) -> list[Launch]:
    """The launches that draw each run's orthogonal matrices, with the CPU learner's gains."""
    spec, launches = get_network_spec(shape), []
    matrix_keys = iter(derive_keys(keys, 2 * (shape.n_layers + 1)).T)
    options = {"WIDTH": spec.width, "num_warps": 4 if spec.width <= 64 else 8}
    for network, output_gain in enumerate((0.01, 1.0)):
        matrices = [layer[0] for layer in get_layer_indices(shape, is_actor=network == 0)]
        gains = [math.sqrt(2)] * shape.n_layers + [output_gain]
        for matrix, gain in zip(matrices, gains, strict=True):
            indices = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
            arrays = (next(matrix_keys).copy(), indices.ravel() + network * spec.weight_count)
            tensors = (torch.tensor(array, device=weights.device) for array in arrays)
            arguments = (weights, *tensors, *indices.shape, weights.stride(0), gain)
            launches.append(Launch(initialize_orthogonal, (len(keys),), arguments, options))
    return launches


def plan_iteration(
    shape: Shape,
    spec: NetworkSpec,
    iteration: Iteration,
    run_indices: torch.Tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
) -> list[Launch]:
    """The launches, in order, that advance the runs at `run_indices` by one iteration.

    Options depend only on `spec`, and no program reads another run's data, so a run's results do
    not depend on its batch.
    """
    buffers = (run_indices, parameters, state, batch)
    run_count, sizes = len(run_indices), (shape.n_envs, iteration.steps_per_env)
    row_count = shape.n_envs * iteration.steps_per_env
    rollout_options, update_options = get_rollout_options(spec), get_update_options(spec)
    keys_and_order = (state.shuffle_keys, batch.order)
    max_epochs = batch.order.shape[1]
    return [
        Launch(
            shuffle_rows,
            (triton.cdiv(run_count * max_epochs, 32),),
            (run_indices, *keys_and_order, run_count, *sizes, max_epochs, iteration.number),
            {"BLOCK": 32, "num_warps": 1},
        ),
        Launch(
            collect_rollout,
            (run_count, triton.cdiv(shape.n_envs, rollout_options["BLOCK"])),
            (*buffers, *sizes, *get_dynamics(shape.task.name), spec),
            rollout_options,
        ),
        # Values use the observation statistics that the policy used, so they precede the summary.
        Launch(
            compute_values,
            (run_count,),
            (*buffers, row_count, spec),
            {"BLOCK": update_options["BLOCK"], "num_warps": 4},
        ),
        Launch(
            summarize_rollout, (run_count,), (*buffers, row_count), {"BLOCK": 128, "num_warps": 4}
        ),
        Launch(
            compute_advantages,
            (run_count, triton.cdiv(shape.n_envs, 32)),
            (*buffers, *sizes),
            {"BLOCK": 32, "num_warps": 1},
        ),
        Launch(
            update_networks,
            (run_count,),
            (*buffers, row_count, max_epochs, iteration.annealing_factor, spec),
            update_options,
        ),
    ]


def plan_evaluation(
    shape: Shape, parameters: Parameters, state: State, uniform: torch.Tensor, returns: torch.Tensor
) -> Launch:
    """The launch that fills (runs, episodes) `returns`. Its float32 operands cannot overflow."""
    spec = get_network_spec(shape, half_precision=False)
    options = get_rollout_options(spec)
    run_count, episode_count = returns.shape
    return Launch(
        evaluate_greedy,
        (run_count, triton.cdiv(episode_count, options["BLOCK"])),
        (parameters, state, uniform, returns, episode_count, *get_dynamics(shape.task.name), spec),
        options,
    )
