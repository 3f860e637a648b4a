"""The algorithm family that runs users' own functions and scripts."""

from collections.abc import Hashable, Sequence

import numpy as np

from ray_experiments.core.resolution import Resolution, ResolutionRequest
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.stored import (
    GoalAttainment,
    LogColumns,
    RungResult,
    RunScores,
    StoredStudy,
)
from ray_experiments.core.work import RunBatch, Worker
from ray_experiments.families.environments.evaluation import get_evaluation_column
from ray_experiments.families.logged_runs import BatchShape, LoggedRunFamily
from ray_experiments.families.user_code import resolver, rungs, stored_scores
from ray_experiments.families.user_code.code_files import LaunchSpec
from ray_experiments.families.user_code.config import UserCodeConfig
from ray_experiments.families.user_code.rows import STEP
from ray_experiments.families.user_code.seeds import compute_run_seed, shrink_seed
from ray_experiments.families.user_code.vectorized import batches
from ray_experiments.families.user_code.worker import UserCodeWorker


class UserCodeFamily(LoggedRunFamily[UserCodeConfig]):
    """Each entry of a study's `functions` and `commands` is an algorithm of this family."""

    config_model = UserCodeConfig
    length_fields = ("total_steps",)
    per_task_fields = ("env_kwargs", "wrappers")
    algorithm_fields = ("functions", "commands")
    results_version = 2
    libraries = ()  # The worker records whichever ones the code imports.
    diverges_as_a_whole = False
    integer_columns = (STEP,)

    def list_algorithms(self, config: UserCodeConfig) -> list[str]:
        return [*config.functions, *config.commands]

    def resolve(self, config: UserCodeConfig, request: ResolutionRequest) -> Resolution:
        return resolver.resolve(config, request, self.results_version)

    def list_run_seeds(self, setting: Setting, study_seed: int, run_count: int) -> set[Hashable]:
        """Return the small seeds that a script can ask for, which are equal if the seeds are."""
        return {
            shrink_seed(compute_run_seed(study_seed, run, fresh))
            for run in range(run_count)
            for fresh in (False, True)
        }

    def create_worker(self) -> Worker:
        return UserCodeWorker()

    def get_max_batch_shape(self, setting: Setting) -> BatchShape:
        options = LaunchSpec(**setting.notes).vector_options
        return BatchShape(options.batch_size, options.batch_size) if options else BatchShape()

    def split_batch(
        self, run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
    ) -> list[RunBatch]:
        if options := LaunchSpec(**run_batch.setting.notes).vector_options:
            return batches.split_batch(run_batch, options, instances_per_trial)
        return super().split_batch(run_batch, target_seconds, instances_per_trial)

    def get_log_columns(self, setting: Setting) -> LogColumns:
        score = stored_scores.get_column_name(setting.measure.name)
        return LogColumns(score, evaluation=get_evaluation_column(setting.inputs))

    def get_default_metric(self, setting: Setting) -> str:
        return str(setting.inputs["score"])

    def is_log_column(self, name: str) -> bool:
        return stored_scores.is_log_column(name)

    def _list_score_arrays(self, setting: Setting, stored_names: list[str]) -> list[str]:
        return stored_scores.list_score_arrays(setting, stored_names)

    def list_logged_metrics(self, setting: Setting, log: Arrays) -> list[str]:
        return stored_scores.list_logged_metrics(setting, log)

    def compute_run_scores(
        self, setting: Setting, log: Arrays, stop_step: float | None = None
    ) -> RunScores:
        log = self._complete_score_column(setting, log)
        return stored_scores.compute_run_scores(setting, log, stop_step)

    def resumes_runs(self, setting: Setting) -> bool:
        return LaunchSpec(**setting.notes).has_checkpoints

    def compute_rung_results(
        self, setting: Setting, runs: Sequence[tuple[Arrays, bool]], stop_step: int
    ) -> list[RungResult]:
        """A run whose score has no steps is never paused, so it has its full scores."""
        logs = [self._complete_score_column(setting, log) for log, _ in runs]
        column = self.get_log_columns(setting).score
        results = rungs.compute_rung_results(setting, logs, column, stop_step)
        for index, log in enumerate(logs):
            if index not in results:
                auc, final, _ = self.compute_run_scores(setting, log)
                last_step = setting.inputs["total_steps"] or log[STEP][-1]
                results[index] = RungResult(auc, final, last_step)
        return [results[index] for index in range(len(logs))]

    def truncate_log(self, setting: Setting, log: Arrays, stop_step: int) -> Arrays:
        return super().truncate_log(setting, self._complete_score_column(setting, log), stop_step)

    def _complete_score_column(self, setting: Setting, arrays: Arrays) -> Arrays:
        arrays = stored_scores.rename_unnamed_score(setting, arrays)
        return super()._complete_score_column(setting, arrays)

    def compute_goal_attainment(
        self, study: StoredStudy, keys: list[int], goal: float
    ) -> GoalAttainment:
        """Return a run's best row decides, even where its log has been thinned."""
        row_of = {key: row for row, key in enumerate(keys)}
        reached = np.zeros((len(keys), study.plan.runs), bool)
        for run_id, arrays in self.load_score_arrays(study, keys, fresh=False).items():
            setting = study.planned[run_id.instance][0]
            lowest, highest = stored_scores.get_score_range(setting, arrays)
            has_reached = highest >= goal if setting.measure.higher_is_better else lowest <= goal
            reached[row_of[run_id.instance], run_id.run] = has_reached
        return GoalAttainment(reached, super().compute_goal_attainment(study, keys, goal).stayed)
