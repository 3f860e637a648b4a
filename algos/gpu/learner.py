"""A batch of PPO runs that train together on one GPU. This is the back end's interface.

    learner = BatchLearner("CartPole-v1", instances, seeds, total_steps=100_000)
    while not learner.is_finished:
        learner.advance(20)
        checkpoints = learner.get_checkpoints()
    logs, policies = learner.get_logs(), learner.get_policies()

`shapes.get_shape` says which instances can share a batch.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from ray_experiments.algos.common.batch_size import limit_batch_size
from ray_experiments.algos.gpu.buffers import (
    IS_FINITE,
    create_batch,
    create_parameters,
    create_state,
)
from ray_experiments.algos.gpu.default_rng import draw_default_rng_uniforms
from ray_experiments.algos.gpu.launches import (
    Iteration,
    plan_evaluation,
    plan_initialization,
    plan_iteration,
)
from ray_experiments.algos.gpu.network import (
    IS_INTERPRETED,
    get_layer_indices,
    get_network_spec,
    get_weight_indices,
)
from ray_experiments.algos.gpu.random_numbers import derive_keys
from ray_experiments.algos.gpu.shapes import LOG_COLUMNS, Shape, get_shape
from ray_experiments.algos.gpu.verification import verify_kernels
from ray_experiments.errors import InputError

MIN_COMPUTE_CAPABILITY = (8, 0)
MEMORY_FRACTION = 0.8  # of the free memory. The rest is for evaluation and temporary copies.


class Policies(NamedTuple):
    """Each run's arguments for `Policy`, which takes a normalizer if `normalize_observations`."""

    vectors: np.ndarray  # (runs, weights)
    normalizers: np.ndarray  # (runs, 2, observation size)


def get_device() -> str:
    """The torch device of the kernels: "cuda", or "cpu" under Triton's interpreter.

    Raises:
        InputError: If there is no supported GPU.
    """
    if IS_INTERPRETED:
        return "cpu"
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise InputError(
            f"the GPU back end needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none."
        )
    capability = torch.cuda.get_device_capability()
    if capability < MIN_COMPUTE_CAPABILITY:
        raise InputError(
            "the GPU back end needs compute capability 8.0 or later, and "
            f"{torch.cuda.get_device_name()} has {capability[0]}.{capability[1]}."
        )
    return "cuda"


def get_free_bytes(device: str) -> float:
    """The GPU's free memory, including what PyTorch has cached. The interpreter's is unlimited."""
    if device == "cpu":
        return math.inf
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached_bytes


def compute_launch_size(shape: Shape, run_count: int, max_epochs: int, free_bytes: float) -> int:
    """The number of runs whose working arrays fit in `free_bytes`, beside `run_count` states.

    Raises:
        InputError: If not even one run's do.
    """
    arguments = (shape, get_network_spec(shape), 1, "meta")
    # The state counts twice, because each iteration starts with a copy of it.
    state_bytes = 2 * run_count * sum(tensor.nbytes for tensor in create_state(*arguments))
    run_bytes = sum(tensor.nbytes for tensor in create_batch(*arguments, max_epochs))
    usable_bytes = MEMORY_FRACTION * free_bytes
    if state_bytes + run_bytes > usable_bytes:
        raise InputError(
            f"batch_size {shape.steps_per_iteration:,} with epochs {max_epochs:,} needs "
            f"{state_bytes + run_bytes:,} bytes of GPU memory for {run_count:,} runs, and "
            f"{usable_bytes:,.0f} are available."
        )
    return int(min(run_count, (usable_bytes - state_bytes) / run_bytes))


class BatchLearner:
    """Runs of PPO that have one `Shape` and one length.

    Args:
        env_id: A key of `shapes.TASKS`.
        instances: Each run's parameters: all the fields of a `PPOConfig`, as `model_dump` returns.
        seeds: Each run's seed, in [0, 2**64).
        iterations, total_steps: The length of a run. Give exactly one.
        checkpoints: Items of `get_checkpoints`, by the index of the run that continues from each.
            They may come from any batches and iterations.
        verify: Whether to check compiled kernels against the CPU learner before their first use.

    Attributes:
        iteration_count: The number of iterations in a run.
        diverged: For each run, whether a weight or loss is not finite. Such a run has stopped.
        row_counts: For each run, the number of its completed iterations.

    Raises:
        InputError: If an instance is not supported, or there is no suitable GPU.
        KernelMismatchError: If the kernels disagree with the CPU learner.
    """

    def __init__(
        self,
        env_id: str,
        instances: Sequence[Mapping[str, Any]],
        seeds: Sequence[int],
        *,
        iterations: int | None = None,
        total_steps: int | None = None,
        checkpoints: Mapping[int, Mapping[str, np.ndarray]] | None = None,
        verify: bool = True,
    ) -> None:
        if len(instances) != len(seeds):
            raise ValueError(f"There are {len(instances)} instances but {len(seeds)} seeds.")
        if (iterations is None) == (total_steps is None):
            raise ValueError("Give exactly one of iterations and total_steps.")
        shapes = {get_shape(env_id, instance) for instance in instances}
        if len(shapes) != 1:
            raise ValueError(f"A batch needs exactly one shape, not {len(shapes)}: {shapes}")
        [self.shape] = shapes
        self.run_count = len(seeds)
        self._device, self._total_steps, self._verify = get_device(), total_steps, verify
        self.iteration_count = iterations or math.ceil(
            (total_steps or 0) / self.shape.steps_per_iteration
        )
        max_epochs = max(instance["epochs"] for instance in instances)
        free_bytes = get_free_bytes(self._device)
        self._launch_size = compute_launch_size(self.shape, self.run_count, max_epochs, free_bytes)
        if verify:
            verify_kernels(self.shape, half_precision=True, device=self._device)

        spec = get_network_spec(self.shape)
        arguments = (self.shape, spec, self.run_count, self._device)
        self._parameters = create_parameters(self.shape, instances, self._device)
        self._state, self._backup = create_state(*arguments), create_state(*arguments)
        self._batch = create_batch(self.shape, spec, self._launch_size, self._device, max_epochs)
        self._log = np.full((self.run_count, self.iteration_count, len(LOG_COLUMNS)), math.nan)
        self.row_counts = np.zeros(self.run_count, int)
        self._initialize_state(seeds)
        if checkpoints:
            self._restore_checkpoints(checkpoints)
        self.diverged = self._state.log_row[:, IS_FINITE.value].cpu().numpy() == 0

    @property
    def iteration(self) -> int:
        """The number of iterations that every run has completed, unless it has diverged."""
        return int(self.row_counts.min(initial=self.iteration_count, where=~self.diverged))

    @property
    def is_finished(self) -> bool:
        return self.iteration == self.iteration_count

    def advance(self, iterations: int = 1) -> None:
        """Train for `iterations` more iterations, or to the end. Runs that are ahead wait."""
        for _ in range(iterations):
            if self.is_finished:
                break
            self._run_iteration()

    def evaluate(self, episode_seeds: ArrayLike) -> np.ndarray:
        """The (runs, episodes) returns of the most likely actions. They are NaN if a run diverged.

        `episode_seeds` is (episodes,) or (runs, episodes). Each episode starts as Gymnasium's
        `reset(seed=seed)` does, and `ep_len` applies. Evaluation does not affect training.
        """
        seeds = np.asarray(episode_seeds, np.uint64)
        seeds = np.broadcast_to(seeds, (self.run_count, seeds.shape[-1]))
        unique_seeds, inverse = np.unique(seeds, return_inverse=True)
        uniform = draw_default_rng_uniforms(unique_seeds, 4)[inverse.ravel()]
        starts = torch.tensor(uniform, dtype=torch.float32, device=self._device)
        returns = torch.zeros(seeds.shape, dtype=torch.float64, device=self._device)
        plan_evaluation(self.shape, self._parameters, self._state, starts, returns).run()
        return np.where(self.diverged[:, None], math.nan, returns.cpu().numpy())

    def log_evaluation(self, run_mask: np.ndarray, values: np.ndarray) -> None:
        """Set `eval_return` to `values` in the latest row of each run that `run_mask` selects."""
        self._log[run_mask, self.row_counts[run_mask] - 1, -1] = values[run_mask]

    def get_logs(self) -> dict[str, np.ndarray]:
        """A (runs, iterations) array for each of LOG_COLUMNS. NaN follows a run's end.

        `Time` is a run's share of the wall-clock time of its batch.
        """
        log = self._log[:, : self.row_counts.max()]
        return dict(zip(LOG_COLUMNS, log.transpose(2, 0, 1), strict=True))

    def get_policies(self) -> Policies:
        indices = np.concatenate([part.ravel() for part in get_weight_indices(self.shape, True)])
        vectors = self._state.weights[:, 0, indices].cpu().numpy()
        statistics = self._state.observation_statistics.cpu().numpy()
        _, means, variances = statistics[..., : self.shape.task.observation_size].swapaxes(0, 1)
        normalizers = np.stack([means, 1 / np.sqrt(variances + 1e-8)], axis=1)
        return Policies(vectors, normalizers.astype(np.float32))

    def get_state(self) -> dict[str, np.ndarray]:
        """A copy of each field of `State`."""
        fields = self._state._asdict().items()
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in fields}

    def get_checkpoints(self) -> list[dict[str, np.ndarray]]:
        """For each run, the bytes of its `state`, and its `log` as (rows, LOG_COLUMNS)."""
        states = torch.cat(self._get_state_bytes(), dim=1).cpu().numpy()
        return [
            {"state": state, "log": log[:row_count]}
            for state, log, row_count in zip(states, self._log, self.row_counts, strict=True)
        ]

    def _get_state_bytes(self) -> list[torch.Tensor]:
        """A (runs, bytes) view of each field of `State`."""
        return [tensor.view(self.run_count, -1).view(torch.uint8) for tensor in self._state]

    def _restore_checkpoints(self, checkpoints: Mapping[int, Mapping[str, np.ndarray]]) -> None:
        views = self._get_state_bytes()
        states = np.stack([checkpoint["state"] for checkpoint in checkpoints.values()])
        fields = torch.tensor(states, device=self._device).split([v.shape[1] for v in views], dim=1)
        for view, field in zip(views, fields, strict=True):
            view[list(checkpoints)] = field
        for run, checkpoint in checkpoints.items():
            self.row_counts[run] = len(checkpoint["log"])
            self._log[run, : self.row_counts[run]] = checkpoint["log"]

    def _initialize_state(self, seeds: Sequence[int]) -> None:
        """Derive each run's keys from its seed, and draw the CPU learner's initial distribution."""
        shape, state = self.shape, self._state
        weight_keys, shuffle_keys, episode_keys = derive_keys(np.array(seeds, np.uint64), 3).T
        state.shuffle_keys.copy_(torch.tensor(shuffle_keys))
        state.episode_keys.copy_(torch.tensor(derive_keys(episode_keys, shape.n_envs)))
        for launch in plan_initialization(shape, state.weights, weight_keys):
            launch.run()
        for layer in get_layer_indices(shape, is_actor=True)[:-1] if shape.layer_norm else ():
            state.weights[:, :, layer[2]] = 1  # the scales
        if not shape.task.choice_count:
            log_std_index = get_weight_indices(shape, is_actor=True)[-1][-1]
            state.weights[:, 0, log_std_index] = self._parameters.log_std

    def _run_iteration(self) -> None:
        """Run one iteration in float16, and repeat it in float32 for runs that were not finite."""
        started, shape, index = time.perf_counter(), self.shape, self.iteration
        steps_done = index * shape.steps_per_iteration
        batch_size = limit_batch_size(shape.steps_per_iteration, steps_done, self._total_steps)
        iteration = Iteration(
            index,
            steps_per_env=math.ceil(batch_size / shape.n_envs),
            annealing_factor=1 - index / self.iteration_count,
        )
        is_active = ~self.diverged & (self.row_counts == index)
        for backup, tensor in zip(self._backup, self._state, strict=True):
            backup.copy_(tensor)
        rows = self._launch_iteration(iteration, is_active, half_precision=True)
        is_repeated = is_active & (rows[:, IS_FINITE.value] == 0)
        if is_repeated.any():
            if self._verify:
                verify_kernels(shape, half_precision=False, device=self._device)
            mask = torch.tensor(is_repeated, device=self._device)
            for backup, tensor in zip(self._backup, self._state, strict=True):
                torch.where(mask.view(-1, *[1] * (tensor.ndim - 1)), backup, tensor, out=tensor)
            rows = self._launch_iteration(iteration, is_repeated, half_precision=False)
        self.diverged = rows[:, IS_FINITE.value] == 0

        log_row = np.empty((self.run_count, len(LOG_COLUMNS)))
        time_column, step_count = LOG_COLUMNS.index("Time"), iteration.steps_per_env * shape.n_envs
        log_row[:, :time_column] = rows[:, :time_column]
        seconds = (time.perf_counter() - started) / is_active.sum()
        log_row[:, time_column:] = seconds, index, step_count, steps_done + step_count, math.nan
        if index:
            log_row[:, time_column] += self._log[:, index - 1, time_column]
        self._log[is_active, index] = log_row[is_active]
        self.row_counts += is_active

    def _launch_iteration(
        self, iteration: Iteration, run_mask: np.ndarray, half_precision: bool
    ) -> np.ndarray:
        """Advance the runs that `run_mask` selects. Return every run's `State.log_row`."""
        spec = get_network_spec(self.shape, half_precision)
        run_indices = torch.from_numpy(np.flatnonzero(run_mask)).to(self._device)
        for indices in run_indices.split(self._launch_size):
            # A copy is aligned, so Triton compiles no second version of a kernel for it.
            buffers = (indices.clone(), self._parameters, self._state, self._batch)
            for launch in plan_iteration(self.shape, spec, iteration, *buffers):
                launch.run()
        return self._state.log_row.cpu().numpy()
