"""PPO: the compiled implementation of proximal policy optimisation."""

import logging
import math
from typing import TYPE_CHECKING, Any

from ray_experiments.algos.common.columns import COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.core.axes import Grid
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl.family import create_family
from ray_experiments.families.deep_rl.spec import (
    AlgorithmSpec,
    CommandSpec,
    EnvNotes,
    count_iterations,
    list_axis_values,
    spell_foreign_flags,
)
from ray_experiments.families.deep_rl.training import TrainingRun
from ray_experiments.families.environments.config import ControlInputs

if TYPE_CHECKING:
    from ray_experiments.algos.common.policy import Policy
    from ray_experiments.algos.common.rollout import Rollout, RolloutRequest
    from ray_experiments.envs.control.catalog import EnvInfo

MAX_OBSERVED_NUMBERS = 10**9  # in a batch, which then takes 8 GB

# The cost model, for `--dry-run` and for sizing trials
RUN_SECONDS = 2e-3  # to set up and store a run
ITERATION_SECONDS = 50e-6  # fixed cost per iteration
CALL_SECONDS = 6e-6  # fixed cost of stepping the environments from Python
COMPILED_STEP_SECONDS = 0.1e-6
SAMPLE_SECONDS = 50e-9  # fixed cost per sample and epoch
WEIGHT_SECONDS = 20e-12  # per weight of one network, in one pass of both over one sample
ADAM_SECONDS = 250e-12  # per weight of one network, in one step of both

log = logging.getLogger(__name__)


class PPOTrainer:
    """Supplies a `PPOLearner` with rollouts, from a local sampler or from rollout actors."""

    def __init__(self, run: TrainingRun) -> None:
        from ray_experiments.algos.ppo.learner import PPOLearner, PPOSampler

        self._run, config = run, PPOConfig(**run.parameters)
        self._sample = run.start_samplers(PPOSampler, run.env, config)
        self._actor_count = min(run.actor_count, config.n_envs)
        total_steps = run.inputs.total_steps or 0
        iterations = run.inputs.iterations or math.ceil(total_steps / config.steps_per_iteration)
        self._learner = PPOLearner(config, run.env, run.seed, iterations)
        if run.checkpoint:
            self._learner.load_state(run.checkpoint)

    def train_iteration(self) -> tuple[dict[str, float], bool]:
        batch_size = self._run.get_next_batch_size(self._learner.config.steps_per_iteration)
        columns = self._learner.iterate(self._collect_rollout, batch_size)
        return columns, self._learner.diverged

    def get_policy(self) -> Policy:
        return self._learner.get_policy()

    def get_state(self) -> Arrays:
        return self._learner.get_state()

    def _collect_rollout(self, request: RolloutRequest) -> Rollout:
        if self._actor_count:
            from ray_experiments.algos.common.rollout import join_rollouts

            return join_rollouts(self._sample(request.split(self._actor_count)))
        [rollout] = self._sample([request])
        return rollout


class BatchSizeCheck:
    """Validates the batch sizes of each of a study's grids, with at most one warning."""

    def __init__(self, env: EnvInfo) -> None:
        self._observation_size = env.observations.size
        self._has_warned = False

    def __call__(self, grid: Grid) -> None:
        batch_sizes = list_axis_values(grid, "batch_size")
        env_counts = list_axis_values(grid, "n_envs")
        max_batch_size = max(*batch_sizes, *env_counts)
        if max_batch_size * self._observation_size > MAX_OBSERVED_NUMBERS:
            raise InputError(
                f"a batch of {max_batch_size:,} steps, with {self._observation_size:,} numbers in "
                f"each observation, holds more than {MAX_OBSERVED_NUMBERS:,} numbers. "
                "Lower batch_size."
            )
        min_batch_size = max(min(batch_sizes), min(env_counts))
        max_minibatch_size = max(list_axis_values(grid, "minibatch_size"))
        if max_minibatch_size > min_batch_size and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"PPO's minibatch_size {max_minibatch_size:,} is larger than a batch of "
                f"{min_batch_size:,} steps. A minibatch is capped at the whole batch."
            )


def is_compiled(setting: Setting) -> bool:
    """Return whether entire rollouts run in compiled code."""
    return bool(setting.inputs.get("compiled_task"))


def estimate_seconds(setting: Setting, instance: Instance) -> float:
    config = PPOConfig(**instance.parameters)
    steps = config.steps_per_iteration
    if is_compiled(setting):
        sampling = steps * COMPILED_STEP_SECONDS
    else:
        sampling = steps * EnvNotes.from_setting(setting).seconds_per_step
        sampling += config.steps_per_env * CALL_SECONDS
    weights = config.size * (8 + config.size * max(0, config.n_layers - 1))
    passes = 1 + 3 * config.epochs  # A backward pass costs two forward ones.
    per_sample = config.epochs * SAMPLE_SECONDS + passes * weights * WEIGHT_SECONDS
    adam = config.epochs * math.ceil(steps / config.minibatch_size) * weights * ADAM_SECONDS
    iteration_seconds = ITERATION_SECONDS + sampling + steps * per_sample + adam
    return RUN_SECONDS + count_iterations(setting, steps) * iteration_seconds


def get_max_actor_count(setting: Setting, instance: Instance) -> int:
    if is_compiled(setting) or not EnvNotes.from_setting(setting).independent:
        return 0
    return instance.parameters["n_envs"]


def get_input_overrides(inputs: ControlInputs) -> dict[str, Any]:
    from ray_experiments.envs.control.catalog import BATCHED_TASKS

    is_batched = inputs.is_unmodified and inputs.env in BATCHED_TASKS
    return {"compiled_task": is_batched and BATCHED_TASKS[inputs.env].compiled}


# Stable-Baselines3's and CleanRL's names, with advice on their equivalents.
_ADVICE = {
    "env_id": "Give the environment by itself, as in `rlsweep ppo CartPole-v1`.",
    "total_timesteps": "Here it is --total_steps.",
    "num_envs": "Here it is --n_envs.",
    "n_steps": "Give --batch_size, which counts the steps of all environments.",
    "num_steps": "Give --batch_size, which counts the steps of all environments.",
    "num_minibatches": "Give --minibatch_size.",
    "n_epochs": "Here it is --epochs.",
    "update_epochs": "Here it is --epochs.",
    "gamma": "Here it is --discount.",
    "clip_range": "Here it is --clip.",
    "clip_coef": "Here it is --clip.",
    "clip_vloss": "Here it is --clip_value.",
    "ent_coef": "Here it is --entropy.",
    "vf_coef": "Here it is --value_coef. CleanRL's 0.5 equals 0.25 here.",
    "anneal_lr": "Here it is --anneal.",
    "norm_adv": "Here it is --normalize_advantages.",
}

FAMILY = create_family(
    AlgorithmSpec(
        name="PPO",
        family_name="compiled_ppo",  # "ppo" is hashed in the keys of RLlib's stored results.
        description="Proximal policy optimisation, with a separate actor and critic.",
        parameters_model=PPOConfig,
        create_trainer=PPOTrainer,
        later_parameters=("layer_norm", "adam_epsilon", "target_kl"),
        log_columns=COLUMNS + PPO_UPDATE_COLUMNS,
        estimate_seconds=estimate_seconds,
        uses_simd=is_compiled,
        create_grid_check=BatchSizeCheck,
        get_input_overrides=get_input_overrides,
        get_max_actor_count=get_max_actor_count,
        needs_independent_envs=True,
        command=CommandSpec(foreign_flags=spell_foreign_flags(_ADVICE)),
        revisions=("sampled_observations", "last_fixed_batch"),
        source_modules=(
            "ray_experiments.algos.common.hyperparameters",
            "ray_experiments.algos.ppo.learner",
        ),
    )
)
