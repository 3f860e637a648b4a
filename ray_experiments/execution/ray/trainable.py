"""The Tune trainable. Its config is one instance, or a trial that `rlsweep run` dispatches."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import ray
from ray import tune

from ray_experiments.config.trial_config import resolve_trial_config
from ray_experiments.core.family import SupportsRolloutActors
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Resources, get_device_resources
from ray_experiments.core.work import Worker, WorkerContext
from ray_experiments.execution.ray.driver_files import open_checkpoint
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.trial_runner import Trial, TrialRunner
from ray_experiments.provenance.inputs import set_tracked_variables

TRIAL_KEY = "rlsweep_trial"  # the only key of a config that `rlsweep run` dispatches
REPORTS_KEY = "rlsweep_reports"  # in the results of such a trial


class InstanceTrainable(tune.Trainable):
    """Runs an algorithm family's worker in a Tune trial. Each public trainable is a subclass.

    Attributes:
        FAMILY_NAME: The subclass's algorithm family, by its name in the registry.
        DEFAULTS: Values for the fields that a user's config omits.
    """

    FAMILY_NAME: ClassVar[str]
    DEFAULTS: ClassVar[dict[str, Any]] = {}

    _runner: TrialRunner | None = None  # for trials from `rlsweep run`
    _worker: Worker | None = None  # for a user's own config
    _worker_kind = ""
    _is_batch_started = False

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        if trial := config.get(TRIAL_KEY):
            actor_count, resources = trial.actor_count, trial.setting.resources
        else:
            actor_count = cls._count_actors(config)
            default = get_device_resources(config.get("device"))
            resources = Resources(**config["resources"]) if config.get("resources") else default
            RaySession().check_resources(resources.cpus, resources.gpus)
        if actor_count:
            return tune.PlacementGroupFactory([{"CPU": 1}] * actor_count)
        return tune.PlacementGroupFactory([{"CPU": resources.cpus, "GPU": resources.gpus}])

    def setup(self, config: dict[str, Any]) -> None:
        self._trial: Trial | None = config.get(TRIAL_KEY)
        if self._trial:
            # Tune would send the config back with every result, including its run batches.
            self.config: dict[str, Any] = {}
            if self._trial.variables:  # A worker starts with those that Ray was started with.
                set_tracked_variables(ray.get(self._trial.variables))
            self._runner = self._runner or TrialRunner(open_checkpoint=open_checkpoint)
            data, objects = _dereference(self._trial.data), _dereference(self._trial.objects)
            self._runner.start_trial(self._trial, data or {}, objects)
            return
        # Tune has moved into the trial's directory, but paths are relative to the caller's.
        directory = Path(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")).absolute()
        self._run_batch, context = resolve_trial_config(
            self.DEFAULTS | config, self.FAMILY_NAME, directory
        )
        self._context: WorkerContext = dataclasses.replace(
            context, actor_count=self._count_actors(config)
        )

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._end_user_batch()
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if self._trial and self._runner:
            reports = self._runner.run_step()
            return {REPORTS_KEY: reports, "done": self._runner.is_done}
        worker = self._get_started_worker()
        while True:
            update = worker.advance_batch()
            if update.failure is not None:
                raise RuntimeError(update.failure)
            if update.metrics or update.outcome:
                return update.metrics | {"done": update.outcome is not None}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        # A worker returns an empty state if nothing has changed since its last checkpoint.
        state = self._get_started_worker().get_checkpoint() or self._context.checkpoint or {}
        self._context = dataclasses.replace(self._context, checkpoint=state)
        np.savez(Path(checkpoint_dir, "state.npz"), allow_pickle=False, **state)

    def load_checkpoint(self, checkpoint: str) -> None:
        self._end_user_batch()
        with np.load(Path(checkpoint, "state.npz")) as state:
            self._context = dataclasses.replace(self._context, checkpoint=dict(state) or None)

    def cleanup(self) -> None:
        self._end_user_batch()
        if self._worker:
            self._worker.close()
        if self._runner:
            self._runner.close()

    @classmethod
    def _count_actors(cls, config: Mapping[str, Any]) -> int:
        requested_count = int(config.get("rollout_actors") or 0)
        if requested_count and isinstance(get_family(cls.FAMILY_NAME), SupportsRolloutActors):
            return RaySession().limit_actor_count(requested_count)
        return 0

    def _get_started_worker(self) -> Worker:
        kind = self._run_batch.setting.kind  # It differs from FAMILY_NAME with `device: cuda`.
        if self._worker is None or kind != self._worker_kind:
            if self._worker:
                self._worker.close()
            self._worker, self._worker_kind = get_family(kind).create_worker(), kind
        if not self._is_batch_started:
            self._is_batch_started = True
            self._worker.start_batch(self._run_batch, self._context)
        return self._worker

    def _end_user_batch(self) -> None:
        if self._worker and self._is_batch_started:
            self._is_batch_started = False
            self._worker.end_batch()


def _dereference(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value
