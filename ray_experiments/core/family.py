"""The interface of an algorithm family: algorithms that are resolved, run and read in one way.

`AlgorithmFamily` is what every family implements. Each `Supports...` protocol is an optional
capability: callers test for one with `isinstance`, or demand it with `require_capability`. A family
whose runs log rows should subclass `families.logged_runs.LoggedRunFamily`.

In the methods that read results, `keys` are keys of the family's instances, and `fresh` selects the
winners' reruns on new seeds instead of the sweep's runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast, runtime_checkable

import numpy as np

from ray_experiments.core.resolution import ForeignFormat, Resolution, ResolutionRequest
from ray_experiments.core.schema import ConfigModel
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.core.stored import (
    GoalAttainment,
    LogColumns,
    MeanCurve,
    NameSelector,
    RungResult,
    RunRange,
    RunScores,
    StoredStudy,
    Video,
)
from ray_experiments.core.work import RunBatch, RunId, Worker
from ray_experiments.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ray_experiments.analysis.plots.chart import Chart, Page
    from ray_experiments.analysis.statistics.summary import Summary


class AlgorithmFamily[FamilyConfig: ConfigModel](ABC):
    """What the rest of rlsweep requires of every family.

    A family's module is imported whenever a study might use it, so it should import slow
    dependencies inside the methods that need them.

    Attributes:
        config_model: Its config fields, in addition to those of `CommonConfig`.
        task_field: The field that names the task. A list there makes a multi-task study.
        length_fields: The fields that set a run's length. Setting one replaces the others.
        per_task_fields: Other fields that belong to one task, and not to the whole study.
        algorithm_fields: Fields that map names to algorithms. `extends` merges their entries.
        foreign_format: The format of another project's experiment files, if it reads any.
        results_version: Incremented whenever the same inputs come to produce different numbers.
        revisions: The names of its fixes that change only some instances' numbers, oldest first.
            `core/revisions.py` defines them.
        source_modules: The modules of `algos` and `envs` that compute its runs. An edit to these,
            or to a module there that they import, changes its keys.
        libraries: The packages whose versions are recorded with each run.
        runs_inline: Whether its worker can run without Ray.
        winner_group_parameters: An algorithm has one winner for each value of these parameters.
        always_reruns: Whether winners are rerun by default even with few runs or one instance.
    """

    config_model: type[FamilyConfig]
    task_field: ClassVar[str] = "env"
    length_fields: ClassVar[tuple[str, ...]] = ()
    per_task_fields: ClassVar[tuple[str, ...]] = ()
    algorithm_fields: ClassVar[tuple[str, ...]] = ()
    foreign_format: ClassVar[ForeignFormat | None] = None
    results_version: int = 1
    revisions: tuple[str, ...] = ()
    source_modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ("numpy",)
    runs_inline: bool = True
    winner_group_parameters: ClassVar[tuple[str, ...]] = ()
    always_reruns: ClassVar[bool] = False

    @property
    def logs_runs(self) -> bool:
        """Whether each run has a log of its own. See `SupportsRunLogs`."""
        return isinstance(self, SupportsRunLogs)

    # Resolving a config

    @abstractmethod
    def list_algorithms(self, config: FamilyConfig) -> list[str]:
        """Return the names of the algorithms available with `config`, without loading code."""

    @abstractmethod
    def resolve(self, config: FamilyConfig, request: ResolutionRequest) -> Resolution:
        """Load and validate the task and the requested algorithms, or raise InputError."""

    def apply_env_arguments(
        self, raw_config: dict[str, Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Return a task's `raw_config` with one combination of `env_grid` applied."""
        return raw_config | {"env_kwargs": (raw_config.get("env_kwargs") or {}) | arguments}

    def build_catalog(self) -> Mapping[str, Sequence[Sequence[str]]]:
        """Return the rows that `rlsweep list` prints, by heading. Families may share a heading."""
        return {}

    # Running

    def list_run_seeds(self, setting: Setting, study_seed: int, run_count: int) -> set[Hashable]:
        """Identify the random streams of the first `run_count` runs and reruns of `study_seed`."""
        return {study_seed}

    @abstractmethod
    def create_worker(self) -> Worker:
        """Return a new worker for this family's run batches."""

    @abstractmethod
    def estimate_seconds(self, run_batch: RunBatch) -> float | None:
        """Estimate the duration of `run_batch` on one core. Return None if it must be measured."""

    @abstractmethod
    def estimate_disk_bytes(self, run_batch: RunBatch) -> int:
        """Estimate how many bytes `run_batch` adds to the store."""

    @abstractmethod
    def split_batch(
        self, run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
    ) -> list[RunBatch]:
        """Split `run_batch` into batches of about `target_seconds` each, where possible.

        `instances_per_trial` is the user's value, or None if the user set none.
        """

    # Reading results

    @abstractmethod
    def build_curve_table(
        self, study: StoredStudy, keys: list[int], fresh: bool, stride: int | None
    ) -> pd.DataFrame:
        """Return the rows of `export --curves`, indexed by instance key."""

    @abstractmethod
    def compute_mean_curves(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[int, MeanCurve]:
        """Map each key to its measure as a function of steps. Must be fast for a whole grid."""

    @abstractmethod
    def compute_goal_attainment(
        self, study: StoredStudy, keys: list[int], goal: float
    ) -> GoalAttainment:
        """Determine which of the sweep's runs reached `goal`, for `select: {reach: ...}`."""

    def get_log_columns(self, setting: Setting) -> LogColumns:
        """Return the roles of the columns of the curve table and of run logs."""
        return LogColumns(score=setting.measure.name)


@runtime_checkable
class SupportsRunLogs(Protocol):
    """Each run has a log: named columns of equal length."""

    def load_run_logs(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[RunId, Arrays]:
        """Return each completed run's log, in the order of `keys`."""

    def read_partial_log(self, setting: Setting, checkpoint: Mapping[str, np.ndarray]) -> Arrays:
        """Return the log of an unfinished run, or no columns if `checkpoint` has no log."""

    def resumes_runs(self, setting: Setting) -> bool:
        """Return whether a paused run goes on from its checkpoint. If not, it starts over."""

    def count_run_steps(self, study: StoredStudy, keys: list[int]) -> list[int]:
        """Return each completed run's step count, or [] if `Setting.length` describes them all."""

    def is_single_run(self, setting: Setting) -> bool:
        """Return whether each run batch of `setting` has exactly one run."""


@runtime_checkable
class SupportsRescoring(Protocol):
    """Stored runs can be scored by any metric in their logs.

    Attributes:
        diverges_as_a_whole: Whether infinite stored scores make every metric's scores the worst.
    """

    diverges_as_a_whole: bool

    def get_default_metric(self, setting: Setting) -> str:
        """Return the metric of the scores that are stored without `Outcome.metric`."""

    def split_run_ranges(self, run_ranges: list[RunRange], fresh: bool) -> dict[RunId, Arrays]:
        """Return the arrays of each run in `run_ranges`."""

    def create_score_selector(self, settings: Iterable[Setting]) -> NameSelector:
        """Return a selector of the arrays that give the scores and the curve of each measure."""

    def list_logged_metrics(self, setting: Setting, log: Arrays) -> list[str]:
        """Return the values of `score` that a run's arrays can be scored by."""

    def compute_run_scores(
        self, setting: Setting, log: Arrays, stop_step: float | None = None
    ) -> RunScores:
        """Score a run's arrays by `setting.measure`, over the steps up to `stop_step` if given.

        The scores are the worst if the metric has no value there, or one that is not finite.
        """


@runtime_checkable
class SupportsStepRungs(SupportsRescoring, Protocol):
    """The worker pauses runs at `RunBatch.stop_step`."""

    def get_first_score_step(self, setting: Setting) -> int:
        """Return the lowest `stop_step` at which a run is known to have logged its score."""

    def compute_rung_results(
        self, setting: Setting, runs: Sequence[tuple[Arrays, bool]], stop_step: int
    ) -> list[RungResult]:
        """Score runs at `stop_step`, ignoring later rows.

        Each of `runs` is its arrays, and whether it diverged at its last row.
        """

    def truncate_log(self, setting: Setting, log: Arrays, stop_step: int) -> Arrays:
        """Return the log columns, up to the first row at or after `stop_step`."""


@runtime_checkable
class SupportsRolloutActors(Protocol):
    """The worker samples with `WorkerContext.actor_count` Ray actors."""

    def recommend_actor_count(self, run_batch: RunBatch, idle_cpus: int) -> int:
        """Return how many actors would speed up `run_batch`, if the user set no count."""


@runtime_checkable
class SupportsGpuBatches(Protocol):
    """The worker trains all the runs of a batch at once, on one GPU."""

    def check_local_gpu(self) -> None:
        """Raise InputError unless this machine has a suitable GPU, and the libraries to use it."""

    def spread_over_gpus(self, run_batch: RunBatch, gpu_count: int) -> list[RunBatch]:
        """Split `run_batch` so that `gpu_count` GPUs have work, where that saves time."""


@runtime_checkable
class SupportsSimd(Protocol):
    def uses_simd(self, setting: Setting) -> bool:
        """Return whether SIMD code dominates, in which case `estimate_seconds` assumes AVX-512."""


@runtime_checkable
class SupportsMemoryEstimate(Protocol):
    """A run may exhaust the memory. `memory_advice` is a sentence that says how to need less."""

    memory_advice: str

    def estimate_memory_bytes(self, setting: Setting, instance: Instance) -> int:
        """Estimate the peak size of one run's arrays."""


@runtime_checkable
class SupportsCharts(Protocol):
    def build_charts(self, study: StoredStudy, summary: Summary, page: Page) -> Iterator[Chart]:
        """Yield the figures of a single-task study, which replace the default ones."""


@runtime_checkable
class SupportsFixedPoints(Protocol):
    def compute_fixed_points(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> tuple[float, float] | None:
        """Return the errors at the exact TD and emphatic fixed points, if `keys` share them."""


@runtime_checkable
class SupportsWeights(Protocol):
    def build_weight_table(self, study: StoredStudy, keys: list[int]) -> pd.DataFrame:
        """Return the rows of `export --weights`, indexed by instance key."""


@runtime_checkable
class SupportsStateValues(Protocol):
    def build_value_table(self, study: StoredStudy, keys: list[int]) -> pd.DataFrame:
        """Return the rows of `export --values`, indexed by instance key."""


@runtime_checkable
class SupportsPolicies(Protocol):
    def load_policy(self, study: StoredStudy, run_id: RunId) -> Any:
        """Return a run's final policy: a function from an observation to an action."""

    def evaluate_policy(self, study: StoredStudy, run_id: RunId, episodes: int) -> np.ndarray:
        """Return the final policy's returns in `episodes` episodes, on seeds unused in training."""


@runtime_checkable
class SupportsVideo(Protocol):
    def render_video(
        self, study: StoredStudy, key: int, run: int, title: str, max_fps: float
    ) -> Video:
        """Return the video of a run for `rlsweep watch`."""


@runtime_checkable
class SupportsCourseLogs(Protocol):
    def format_course_logs(self, study: StoredStudy, names: Mapping[int, str]) -> dict[Path, str]:
        """Map each file of `export --course-logs` to its text. `names` names instances by key."""


# For each capability that a user can request: what it provides, and which studies have it.
_CAPABILITY_DESCRIPTIONS: dict[object, tuple[str, str]] = {
    SupportsWeights: ("linear weights", "a TD study"),
    SupportsStateValues: ("state values", "a TD study"),
    SupportsPolicies: ("stored policy", "a study of PG, PPO, DQN or SAC"),
    SupportsVideo: ("film", "a study of TD, PG, PPO, DQN or SAC"),
    SupportsCourseLogs: ("log in the course's format", "a study of PG, PPO, DQN or SAC"),
}


def require_capability[Capability](
    family: AlgorithmFamily[Any], protocol: Callable[..., Capability]
) -> Capability:
    """Return `family` as an instance of `protocol`, or raise InputError if it is not one."""
    # `protocol` is annotated as a callable because mypy rejects protocols for `type[Capability]`.
    if not isinstance(family, cast(type, protocol)):
        feature, studies = _CAPABILITY_DESCRIPTIONS[protocol]
        raise InputError(f"this algorithm has no {feature}. That needs {studies}")
    return cast(Capability, family)
