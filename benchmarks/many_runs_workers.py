"""Runs that take no time to compute, for `many_runs`. As a program, it is `rlsweep` with them.

`device: cuda` then needs no GPU: its worker returns random logs and policies of the real layout.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from ray_experiments import cli
from ray_experiments.algos.gpu.shapes import LOG_COLUMNS
from ray_experiments.core.registry import REGISTRY
from ray_experiments.core.resolution import Resolution, ResolutionRequest
from ray_experiments.core.setting import Arrays, get_device_resources
from ray_experiments.core.work import RunBatch, RunId, Worker, WorkerContext, WorkerUpdate
from ray_experiments.families.deep_rl import gpu_ppo
from ray_experiments.families.logged_runs import create_batch_outcome

BATCH_SIZE = 512
WEIGHT_COUNT, STATE_BYTES = 4610, 123_000  # of one CartPole run with 2 × 64 units


class RandomWorker(Worker):
    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        self._run_batch = run_batch

    def advance_batch(self) -> WorkerUpdate:
        run_batch = self._run_batch
        run_count, stop_step = run_batch.run_count, run_batch.stop_step
        row_count = math.ceil((stop_step or run_batch.setting.inputs["total_steps"]) / BATCH_SIZE)
        lengths = dict.fromkeys(FAMILY.spec.log_columns, row_count)
        lengths |= {} if stop_step else {"policy": WEIGHT_COUNT}
        rng = np.random.default_rng(abs(run_batch.instances[0].key))
        values = {name: rng.random((run_count, size), np.float32) for name, size in lengths.items()}
        values["Iteration"][:] = np.arange(row_count)
        values["TimestepsSoFar"][:] = BATCH_SIZE * np.arange(1, row_count + 1)
        arrays = {name: (values[name], np.full(run_count, lengths[name])) for name in lengths}
        auc, final = rng.random((2, len(run_batch.instances), len(run_batch.runs)))
        outcome = create_batch_outcome(auc, final, arrays)
        return WorkerUpdate(1.0, outcome=dataclasses.replace(outcome, is_paused=bool(stop_step)))

    def get_run_checkpoints(self, run_batch: RunBatch) -> dict[RunId, Arrays]:
        state = {"state": np.ones(STATE_BYTES, np.uint8), "log": np.ones((20, len(LOG_COLUMNS)))}
        return dict.fromkeys(run_batch.list_run_ids(), state)


class RandomGpuFamily(gpu_ppo.GpuPPOFamily):
    def resolve(self, config: Any, request: ResolutionRequest) -> Resolution:
        resolution = super().resolve(config, request)
        [(name, algorithm)] = resolution.algorithms.items()
        setting = algorithm.setting.model_copy(update={"resources": get_device_resources("cpu")})
        algorithms = {name: dataclasses.replace(algorithm, setting=setting)}
        return dataclasses.replace(resolution, algorithms=algorithms)

    def create_worker(self) -> Worker:
        return RandomWorker()

    def check_local_gpu(self) -> None:
        pass


FAMILY = RandomGpuFamily(gpu_ppo.FAMILY.spec)

if __name__ == "__main__":
    REGISTRY["gpu_ppo"] = REGISTRY["gpu_ppo"]._replace(location=f"{__spec__.name}:FAMILY")
    cli.main()
