"""PPO with `device: cuda`: what it accepts, and which runs train together.

It is a family of its own, so its keys, source files and libraries are separate from the CPU's.
"""

import dataclasses
import importlib.util
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ray_experiments.algos.gpu.shapes import LOG_COLUMNS, TASKS, Shape, get_shape
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.core.axes import Grid
from ray_experiments.core.resolution import Resolution, ResolutionRequest
from ray_experiments.core.setting import Arrays, Setting, get_device_resources
from ray_experiments.core.work import RunBatch, Worker
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl import ppo
from ray_experiments.families.deep_rl.family import DeepRLFamily
from ray_experiments.families.deep_rl.spec import count_iterations, list_axis_values
from ray_experiments.families.environments.config import DeepRLConfig
from ray_experiments.families.environments.evaluation import EVAL_RETURN
from ray_experiments.families.logged_runs import BatchShape

if TYPE_CHECKING:
    from ray_experiments.envs.control.catalog import EnvInfo

# These bound the memory that a batch's checkpoints and outcome take in the worker and the driver.
MAX_BATCH_BYTES, MAX_BATCH_RUNS = 2**28 + 2**26, 4096
MIN_RUNS_PER_GPU = 128  # about one for each multiprocessor. Fewer runs finish no sooner.
LIMITED_PARAMETERS = ("n_layers", "size", "n_envs", "batch_size", "epochs")


class GpuPPOFamily(DeepRLFamily):
    """Trains all the runs of a batch at once, on one GPU."""

    def resolve(self, config: DeepRLConfig, request: ResolutionRequest) -> Resolution:
        if not isinstance(config.env, str) or config.env not in TASKS:
            name = getattr(config.env, "__name__", config.env)
            raise InputError(
                f"device cuda does not support the environment {name}. "
                f"It supports {', '.join(TASKS)}"
            )
        for field in ("env_kwargs", "wrappers", "rollout_actors"):
            if getattr(config, field):
                raise InputError(f"device cuda does not support {field}")
        # With "cuda", the base class would forward to this family again.
        resolution = super().resolve(config.model_copy(update={"device": "cpu"}), request)
        [(name, algorithm)] = resolution.algorithms.items()
        if not ppo.is_compiled(algorithm.setting):
            raise InputError(f"device cuda supports only Gymnasium's own {config.env}")
        setting = algorithm.setting.model_copy(
            update={"resources": get_device_resources(config.device)}
        )
        algorithms = {name: dataclasses.replace(algorithm, setting=setting)}
        return dataclasses.replace(resolution, algorithms=algorithms)

    def build_catalog(self) -> Mapping[str, Sequence[Sequence[str]]]:
        return {}  # The CPU's family lists PPO.

    def create_worker(self) -> Worker:
        from ray_experiments.families.deep_rl.gpu_worker import GpuWorker

        return GpuWorker(self)

    def check_local_gpu(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise InputError(
                "device cuda needs an NVIDIA GPU and Triton, which is not installed. "
                "It comes with PyTorch's CUDA build for Linux"
            )
        from ray_experiments.algos.gpu.learner import get_device

        get_device()

    def get_max_batch_shape(self, setting: Setting) -> BatchShape:
        return BatchShape(MAX_BATCH_RUNS, MAX_BATCH_RUNS)

    def split_batch(
        self, run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
    ) -> list[RunBatch]:
        """Ignore `target_seconds`, since a GPU trains many runs almost as quickly as one."""
        return _split_by_shape(run_batch, MAX_BATCH_RUNS, instances_per_trial or MAX_BATCH_RUNS)

    def spread_over_gpus(self, run_batch: RunBatch, gpu_count: int) -> list[RunBatch]:
        share = max(math.ceil(run_batch.run_count / gpu_count), MIN_RUNS_PER_GPU)
        return _split_by_shape(run_batch, min(share, MAX_BATCH_RUNS), MAX_BATCH_RUNS)

    def read_partial_log(self, setting: Setting, checkpoint: Mapping[str, np.ndarray]) -> Arrays:
        columns = dict(zip(LOG_COLUMNS, checkpoint["log"].T, strict=True))
        if "evaluation" not in setting.inputs:
            del columns[EVAL_RETURN]
        return super().read_partial_log(setting, columns)


def _split_by_shape(run_batch: RunBatch, max_runs: int, max_instances: int) -> list[RunBatch]:
    """Split `run_batch` into batches of one shape, and those into parts of about equal size."""
    setting, runs = run_batch.setting, run_batch.runs
    groups = defaultdict(list)
    for instance in run_batch.instances:
        parameters = PPOConfig(**instance.parameters).model_dump()
        shape = get_shape(setting.inputs["env"], parameters)
        # A run in which no episode ends fails its batch, so those at risk are kept apart.
        step_limit = parameters["ep_len"] or shape.task.step_limit
        groups[shape, step_limit > _count_steps_per_env(setting, shape)].append(instance)
    parts = []
    for (shape, _), instances in groups.items():
        iteration_count = count_iterations(setting, shape.steps_per_iteration)
        fitting_runs = MAX_BATCH_BYTES // shape.estimate_checkpoint_bytes(iteration_count)
        limit = max(1, min(max_runs, fitting_runs))
        run_count = _compute_part_size(len(runs), limit)
        instance_count = _compute_part_size(len(instances), min(limit // run_count, max_instances))
        parts += [
            dataclasses.replace(
                run_batch, instances=list(part), runs=runs[start : start + run_count]
            )
            for part in itertools.batched(instances, instance_count, strict=False)
            for start in range(0, len(runs), run_count)
        ]
    return parts


def _compute_part_size(count: int, limit: int) -> int:
    """Return the size that divides `count` most evenly into the fewest parts of at most `limit`."""
    return math.ceil(count / math.ceil(count / limit))


def _count_steps_per_env(setting: Setting, shape: Shape) -> int:
    """Return the least number of steps that each environment of a run takes."""
    if total_steps := setting.inputs["total_steps"]:
        return math.ceil(total_steps / shape.n_envs)
    return int(setting.inputs["iterations"] * shape.steps_per_env)


def _create_grid_check(env: EnvInfo) -> Callable[[Grid], None]:
    check_batch_sizes = ppo.BatchSizeCheck(env)

    def check_grid(grid: Grid) -> None:
        check_batch_sizes(grid)
        largest = {name: max(list_axis_values(grid, name)) for name in LIMITED_PARAMETERS}
        get_shape(next(iter(TASKS)), PPOConfig(**largest).model_dump())  # All tasks' limits agree.

    return check_grid


FAMILY = GpuPPOFamily(
    dataclasses.replace(
        ppo.FAMILY.spec,
        family_name="gpu_ppo",
        estimate_seconds=lambda setting, instance: None,
        uses_simd=lambda setting: False,
        create_grid_check=_create_grid_check,
        get_max_actor_count=None,
        results_version=1,
        revisions=(),
        source_modules=("ray_experiments.algos.gpu.learner",),
        libraries=("numpy", "torch", "triton"),
    )
)
