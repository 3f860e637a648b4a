"""The TD algorithm family. Each method delegates to another module of this package."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ray_experiments.core.family import AlgorithmFamily
from ray_experiments.core.resolution import ForeignFormat, Resolution, ResolutionRequest
from ray_experiments.core.setting import Setting
from ray_experiments.core.stored import GoalAttainment, LogColumns, MeanCurve, StoredStudy, Video
from ray_experiments.core.work import RunBatch, Worker
from ray_experiments.errors import InputError
from ray_experiments.families.td import authors, resolver
from ray_experiments.families.td.config import TDConfig
from ray_experiments.families.td.setting import (
    RESULTS_VERSION,
    estimate_disk_bytes,
    estimate_seconds,
    split_batch,
)

if TYPE_CHECKING:
    import pandas as pd

    from ray_experiments.analysis.plots.chart import Chart, Page
    from ray_experiments.analysis.statistics.summary import Summary


class TDFamily(AlgorithmFamily[TDConfig]):
    """Linear TD rules on a finite task. The instances of a run batch share its trajectories.

    Modules that need Numba, pandas or Matplotlib are imported on first use.
    """

    config_model = TDConfig
    task_field = "task"
    length_fields = ("steps",)
    per_task_fields = ("features", "trajectories")
    algorithm_fields = ("rules",)
    foreign_format: ClassVar[ForeignFormat] = authors
    results_version = RESULTS_VERSION
    # Keys already hash a rule's trace and a task's arrays, so their source is not listed.
    source_modules = ("ray_experiments.algos.td.driver",)
    libraries = ("numpy", "numba")
    winner_group_parameters = ("lmbda", "zeta")
    always_reruns = True

    def list_algorithms(self, config: TDConfig) -> list[str]:
        return resolver.list_rule_names(config)

    def resolve(self, config: TDConfig, request: ResolutionRequest) -> Resolution:
        return resolver.resolve_study(config, request)

    def apply_env_arguments(
        self, raw_config: dict[str, Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        task = raw_config["task"]
        if not isinstance(task, Mapping) or "env" not in task:
            raise InputError(
                "env_grid gives arguments to a Gymnasium environment, so in a TD study each task "
                "must be a mapping with `env`"
            )
        return raw_config | {"task": super().apply_env_arguments(dict(task), arguments)}

    def build_catalog(self) -> Mapping[str, Sequence[Sequence[str]]]:
        return resolver.build_catalog()

    def create_worker(self) -> Worker:
        from ray_experiments.families.td.worker import TDWorker

        return TDWorker()

    def estimate_seconds(self, run_batch: RunBatch) -> float:
        return estimate_seconds(run_batch)

    def uses_simd(self, setting: Setting) -> bool:
        return True

    def estimate_disk_bytes(self, run_batch: RunBatch) -> int:
        return estimate_disk_bytes(run_batch)

    def split_batch(
        self, run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
    ) -> list[RunBatch]:
        return split_batch(run_batch, target_seconds, instances_per_trial)

    def build_curve_table(
        self, study: StoredStudy, keys: list[int], fresh: bool, stride: int | None
    ) -> pd.DataFrame:
        from ray_experiments.families.td import results

        return results.build_curve_table(study, keys, fresh, stride)

    def compute_mean_curves(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[int, MeanCurve]:
        from ray_experiments.families.td import results

        return results.compute_mean_curves(study, keys, fresh)

    def compute_goal_attainment(
        self, study: StoredStudy, keys: list[int], goal: float
    ) -> GoalAttainment:
        """Count a run as reaching `goal` if its final error is no higher."""
        _, final = study.scores(keys)
        return GoalAttainment(final <= goal)

    def get_log_columns(self, setting: Setting) -> LogColumns:
        return LogColumns(score="error")

    def compute_fixed_points(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> tuple[float, float] | None:
        from ray_experiments.families.td import results

        return results.compute_fixed_points(study, keys, fresh)

    def build_weight_table(self, study: StoredStudy, keys: list[int]) -> pd.DataFrame:
        from ray_experiments.families.td import results

        return results.build_weight_table(study, keys)

    def build_value_table(self, study: StoredStudy, keys: list[int]) -> pd.DataFrame:
        from ray_experiments.families.td import results

        return results.build_value_table(study, keys)

    def build_charts(self, study: StoredStudy, summary: Summary, page: Page) -> Iterator[Chart]:
        from ray_experiments.families.td import figures

        return figures.build_charts(study, summary, page)

    def render_video(
        self, study: StoredStudy, key: int, run: int, title: str, max_fps: float
    ) -> Video:
        from ray_experiments.families.td import figures

        return figures.render_video(study, key, run, title)
