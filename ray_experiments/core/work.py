"""The interface of a family's worker, with its input and output records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.core.setting import Arrays, Instance, Setting


class RunId(NamedTuple):
    """Identifies one run.

    Attributes:
        instance: The instance's key.
        run: The run's index, from 0.
        fresh: Whether it is a winner's rerun, on a seed that no sweep uses.
    """

    instance: int
    run: int
    fresh: bool = False

    @property
    def file_stem(self) -> str:
        """The name of the run's files in the store, without a suffix."""
        return f"{self.instance}_{self.run}{'_fresh' if self.fresh else ''}"


@dataclass(frozen=True, repr=False, eq=False)
class RunBatch:
    """The unit of computation and storage: some instances of a setting, on consecutive runs.

    A setting is one algorithm on one task, and an instance is a value for each of its parameters.
    All of `instances` have the same parameter names. `fresh` is as in `RunId`.

    With `stop_step`, the worker pauses each run at its first log row at or after that step, under
    the schedules of its full length. A later batch goes on from the run's checkpoint.
    """

    setting: Setting
    instances: list[Instance]
    runs: range
    fresh: bool = False
    stop_step: int | None = None

    @property
    def first_run(self) -> RunId:
        """The id under which the batch's checkpoint, files and output are stored."""
        return RunId(self.instances[0].key, self.runs.start, self.fresh)

    @property
    def run_count(self) -> int:
        return len(self.instances) * len(self.runs)

    def list_run_ids(self) -> list[RunId]:
        """Return the batch's runs, instance by instance."""
        return [RunId(item.key, run, self.fresh) for item in self.instances for run in self.runs]


@dataclass(frozen=True, repr=False, eq=False)
class WorkerContext:
    """What a worker needs in addition to the run batch. None of it affects a result.

    Attributes:
        data: The arrays that `Setting.data` names, such as a task's matrices or the user's files.
        objects: Pickled objects from the user's script or notebook, if the setting has any.
        checkpoint: The last value of `Worker.get_checkpoint`, if the batch was interrupted.
        checkpoints: Likewise from `Worker.get_run_checkpoints`. Runs may be absent, at different
            steps, or past `RunBatch.stop_step`. The worker may modify or keep the arrays.
        actor_count: The number of rollout actors. With 0, the worker samples in its own process.
        is_inline: Whether the worker is in the user's process, where breakpoints should work.
        thread_count: The number of cores that the worker's threads may use.
        on_row: Takes a log row for `rlsweep status`, if `WorkerUpdate.metrics` lacks or delays it.
    """

    data: Arrays = field(default_factory=dict)
    objects: bytes | None = None
    checkpoint: Arrays | None = None
    checkpoints: dict[RunId, Arrays] = field(default_factory=dict)
    actor_count: int = 0
    is_inline: bool = False
    thread_count: int = 1
    on_row: Callable[[Mapping[str, Any]], None] = lambda row: None


@dataclass(frozen=True, repr=False, eq=False)
class Outcome:
    """A run batch's results.

    Attributes:
        auc, final: Scores, as (instances, runs). A diverged run has the worst infinity.
        arrays: Other results, such as curves and weights. Each has one row per instance.
        metric: The metric that the scores are of. None means `get_default_metric` of the family.
        own_horizon: If `auc` and `final` cover the study's `total_steps`: both scores over each
            run's own length, and its last step divided by `total_steps`, as (3, instances, runs).
        files: A zip archive of the files that the run wrote, if any.
        versions: The versions of the packages used, other than `AlgorithmFamily.libraries`.
        is_paused: Whether the runs stopped at `RunBatch.stop_step`. `arrays` then has their logs so
            far, and of the scores only the infinity of a diverged run is kept.
    """

    auc: np.ndarray
    final: np.ndarray
    arrays: Arrays
    files: bytes | None = None
    versions: dict[str, str] = field(default_factory=dict)
    own_horizon: np.ndarray | None = None
    is_paused: bool = False
    metric: str | None = None


@dataclass(frozen=True, repr=False, eq=False)
class WorkerUpdate:
    """The result of one call of `Worker.advance_batch`. An outcome or a failure ends the batch.

    Attributes:
        progress: The completed fraction of the batch, from 0 to 1. It stays 0 if unknown.
        metrics: New values to report to a user's own Tuner, if any.
        failure: The error message for the user. Raising an exception has the same effect.
        output: Text to store as the run's output. The worker process's own stdout and stderr are
            captured separately.
        is_idle: Whether the worker only waited, and observed no activity from the run.
        inputs: The value of `Observer.take_inputs`, if the worker runs user code.
    """

    progress: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)
    outcome: Outcome | None = None
    failure: str | None = None
    output: bytes = b""
    is_idle: bool = False
    inputs: dict[str, str] = field(default_factory=dict)


class Worker(ABC):
    """Computes a family's run batches sequentially, in a Tune trial or in the inline engine.

    For each batch the calls are `start_batch`, `advance_batch` until the batch ends, and
    `end_batch`. One worker serves many batches, of any settings, so it may cache slow set-up.
    """

    @abstractmethod
    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        """Prepare for `run_batch`, resuming from `context.checkpoint` if there is one."""

    @abstractmethod
    def advance_batch(self) -> WorkerUpdate:
        """Compute the next part of the batch, such as an iteration, ideally within a second."""

    def get_checkpoint(self) -> Arrays:
        """Return the state from which `start_batch` can resume, or {} if there is no new state.

        This is called between calls of `advance_batch`, and after a paused outcome. The arrays may
        be views, since they are encoded before the next call. The array name `share` is reserved:
        the store saves the batch's progress under it.
        """
        return {}

    def get_run_checkpoints(self, run_batch: RunBatch) -> dict[RunId, Arrays]:
        """Return `get_checkpoint` for each run. A worker that trains several overrides this."""
        state = self.get_checkpoint()
        return {run_batch.first_run: state} if state else {}

    def end_batch(self) -> None:  # noqa: B027 - optional
        """Release the batch's resources, whether it finished, failed or was interrupted."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release the resources that are cached between batches."""
