"""The deep-RL worker, which manages a run's environment, samplers, log, scores and checkpoint."""

import dataclasses
import math
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.core.setting import Arrays
from ray_experiments.core.work import Outcome, RunBatch, Worker, WorkerContext, WorkerUpdate
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.probe import preserve_global_generators
from ray_experiments.execution.ray import session
from ray_experiments.families.deep_rl.resolver import check_simulator, load_env_info
from ray_experiments.families.deep_rl.spec import AlgorithmSpec, EnvNotes
from ray_experiments.families.deep_rl.training import (
    IterationLog,
    SampleFunction,
    SupportsPartialIterations,
    TrainingRun,
)
from ray_experiments.families.environments.config import DEFAULT_SCORE, ControlInputs
from ray_experiments.families.environments.evaluation import (
    compute_eval_return,
    compute_evaluation_seeds,
)
from ray_experiments.families.environments.source import EnvSource
from ray_experiments.families.logged_runs import create_run_outcome
from ray_experiments.provenance.startup.sitecustomize import start_post_mortem

if TYPE_CHECKING:
    from ray_experiments.families.deep_rl.actors import RolloutActorPool

# For trainers with partial iterations: the duration of an `advance_batch`, and the bounds of the
# adaptive number of steps between its checks of the clock.
UPDATE_SECONDS = 1.0
INITIAL_STEPS_PER_CALL, MAX_STEPS_PER_CALL = 128, 4096


class DeepRLWorker(Worker):
    """Computes one run at a time, with up to one iteration of its trainer per `advance_batch`.

    Attributes:
        run, trainer: Those of the current run.
    """

    def __init__(self, spec: AlgorithmSpec) -> None:
        self._spec = spec
        self._resources = ExitStack()
        self._actors: RolloutActorPool | None = None
        self._env_infos: dict[str, EnvInfo] = {}  # by setting key

    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        setting, self._stop_step = run_batch.setting, run_batch.stop_step or math.inf
        inputs, self._measure = ControlInputs.model_validate(setting.inputs), setting.measure
        self._source = EnvSource(inputs, context.data, context.objects, setting.directory)
        if setting.key not in self._env_infos:
            notes = EnvNotes.from_setting(setting)
            check_simulator(notes.simulator, inputs.simulator, self._source)
            self._env_infos[setting.key] = load_env_info(notes, lambda: self._source, play=True)
        env = self._env_infos[setting.key]
        # Whether the run gives the same numbers with rollout actors and after a resume
        self._is_splittable = (
            env.independent if self._spec.needs_independent_envs else env.repeatable
        )
        if context.is_inline:
            self._resources.enter_context(preserve_global_generators())
        definition, self._take_inputs = self._resources.enter_context(self._source.open_observed())
        checkpoint = context.checkpoint if self._is_splittable else None
        self.run = TrainingRun(
            inputs=inputs,
            parameters=run_batch.instances[0].parameters,
            seed=inputs.get_run_seed(run_batch.runs.start, run_batch.fresh),
            env_definition=definition,
            env=env,
            # Without a running session, actors would start one that listens on the network.
            actor_count=context.actor_count if self._is_splittable and session.is_running() else 0,
            checkpoint=checkpoint or None,
            log=IterationLog(inputs, self._spec.log_columns, checkpoint),
            resources=self._resources,
            start_samplers=self._start_samplers,
        )
        self.trainer = self._spec.create_trainer(self.run)
        self._has_partial_iterations = isinstance(self.trainer, SupportsPartialIterations)
        self._requested_step = 0  # the latest argument of `train_until`
        self._steps_per_call = INITIAL_STEPS_PER_CALL
        self._row_seconds = 0.0  # spent on training since the last row

    def advance_batch(self) -> WorkerUpdate:
        try:
            update = self._pause_if_due() or self._train_and_log()
        except OSError as error:  # The driver needs `inputs` to diagnose a missing file.
            start_post_mortem(error)
            update = WorkerUpdate(failure=traceback.format_exc())
        inputs = self._take_inputs()
        if self._actors:
            inputs |= self._actors.take_inputs()
        return dataclasses.replace(update, inputs=inputs) if inputs else update

    def get_checkpoint(self) -> Arrays:
        state = self.trainer.get_state() if self._is_splittable else {}
        return state | self.run.log.to_arrays() if state else {}

    def end_batch(self) -> None:
        self._resources.close()
        # The next run must not allocate its replay buffer beside this one's.
        vars(self).pop("trainer", None)

    def close(self) -> None:
        self._resize_actor_pool(0)

    def _pause_if_due(self) -> WorkerUpdate | None:
        log = self.run.log
        if log.get_last("TimestepsSoFar") < self._stop_step:
            return None
        outcome = create_run_outcome(math.nan, math.nan, log.to_arrays())
        return WorkerUpdate(log.progress, outcome=dataclasses.replace(outcome, is_paused=True))

    def _train_and_log(self) -> WorkerUpdate:
        if self._has_partial_iterations and (update := self._train_within_iteration()):
            return update
        log, start_time = self.run.log, time.perf_counter()
        columns, diverged = self.trainer.train_iteration()
        row = log.add_row(columns, self._row_seconds + time.perf_counter() - start_time)
        self._row_seconds, step = 0.0, int(row["TimestepsSoFar"])
        if self.run.inputs.evaluation:
            if not diverged and (step >= self._get_next_evaluation_step() or log.progress == 1):
                self._evaluate_policy(step)
            row = log.get_latest_values() | row
        scores = log.compute_scores(self._measure.name)
        if diverged or (log.progress == 1 and not math.isfinite(scores["auc"])):
            scores = dict.fromkeys(scores, self._measure.worst_score)
        metrics = row | scores | {"diverged": diverged}
        if log.progress < 1 and not diverged:
            return WorkerUpdate(log.progress, metrics)
        if not diverged and math.isnan(log.compute_scores()["auc"]):
            failure = f"no episode ended in {step:,} steps. Train for longer, or set ep_len"
            return WorkerUpdate(log.progress, metrics, failure=failure)
        return WorkerUpdate(1.0, metrics, self._build_outcome(scores, diverged))

    def _train_within_iteration(self) -> WorkerUpdate | None:
        """Train for about UPDATE_SECONDS, or to an evaluation before the iteration's end.

        Return None if only the iteration's last steps remain.
        """
        trainer, log = cast(SupportsPartialIterations, self.trainer), self.run.log
        deadline = time.perf_counter() + UPDATE_SECONDS
        evaluation_step = self._get_next_evaluation_step()
        while (start_time := time.perf_counter()) < deadline:
            last_step = max(self._requested_step, int(log.get_last("TimestepsSoFar")))
            step = int(min(last_step + self._steps_per_call, evaluation_step))
            if step >= trainer.next_row_step:
                return None
            trainer.train_until(step)
            self._requested_step, seconds = step, time.perf_counter() - start_time
            self._row_seconds += seconds
            growth = 2 if seconds < UPDATE_SECONDS / 4 else 0.5
            self._steps_per_call = min(math.ceil(self._steps_per_call * growth), MAX_STEPS_PER_CALL)
            if step == evaluation_step:
                self._evaluate_policy(step)
                metrics = log.get_latest_values() | log.compute_scores(self._measure.name)
                return WorkerUpdate(
                    log.progress, metrics | {"TimestepsSoFar": step, "diverged": False}
                )
        return WorkerUpdate(log.progress)

    def _get_next_evaluation_step(self) -> float:
        schedule, steps = self.run.inputs.evaluation, self.run.log.evaluation_steps
        return schedule.get_next_step(steps[-1] if steps else 0) if schedule else math.inf

    def _evaluate_policy(self, step: int) -> None:
        run = self.run
        assert run.inputs.evaluation is not None
        index, episode_count = len(run.log.evaluation_steps), run.inputs.evaluation.episodes
        seeds = compute_evaluation_seeds(run.seed, index, episode_count)
        clip = self._spec.clips_mujoco_actions or not run.env.gymnasium_mujoco
        policy = dataclasses.replace(self.trainer.get_policy(), clip=clip)
        returns = compute_greedy_returns(
            policy, run.env_definition, seeds, run.parameters["ep_len"]
        )
        run.log.add_evaluation(step, compute_eval_return(returns))

    def _build_outcome(self, scores: dict[str, float], diverged: bool) -> Outcome:
        policy, metric = self.trainer.get_policy(), self._measure.name
        arrays = self.run.log.to_arrays() | {"policy": policy.vector}
        if policy.normalizer is not None:
            arrays["normalizer"] = policy.normalizer.ravel()
        # Infinite stored scores mean that the whole run diverged, and not only this metric.
        if not diverged and math.isinf(scores["auc"]):
            metric, scores = DEFAULT_SCORE, self.run.log.compute_scores()
        outcome = create_run_outcome(scores["auc"], scores["final"], arrays)
        return dataclasses.replace(outcome, metric=metric)

    def _start_samplers(
        self, create_sampler: Callable[..., Any], *arguments: Any
    ) -> SampleFunction:
        self._resize_actor_pool(self.run.actor_count)
        if self._actors:
            self._actors.start_samplers(self._source, create_sampler, *arguments)
            return self._actors.sample
        sampler = create_sampler(self.run.env_definition, *arguments)
        self._resources.callback(sampler.close)
        return lambda requests: [sampler.sample(request) for request in requests]

    def _resize_actor_pool(self, actor_count: int) -> None:
        """Reuse the pool if it has `actor_count` actors, since actors take seconds to start."""
        if self._actors and len(self._actors.handles) != actor_count:
            self._actors.close()
            self._actors = None
        if actor_count and not self._actors:
            from ray_experiments.families.deep_rl.actors import RolloutActorPool

            self._actors = RolloutActorPool(actor_count)
