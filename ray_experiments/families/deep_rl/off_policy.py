"""The family of an off-policy algorithm: its run length, its trainer and its costs."""

import functools
import json
import pkgutil
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rich.filesize import decimal

from ray_experiments.algos.common.columns import COLUMNS
from ray_experiments.algos.common.off_policy_config import OffPolicyConfig
from ray_experiments.core.host import estimate_kernel_slowdown, get_memory_limit
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl.family import DeepRLFamily
from ray_experiments.families.deep_rl.ppo import get_input_overrides, is_compiled
from ray_experiments.families.deep_rl.spec import (
    AlgorithmSpec,
    CommandSpec,
    EnvNotes,
    spell_foreign_flags,
)
from ray_experiments.families.deep_rl.training import Trainer, TrainingRun
from ray_experiments.families.environments.config import ControlInputs

LOG_ROWS = 100  # in a run of `total_steps`
ITERATION_STEPS = 1000  # in a run of `iterations`, each of which is a row

# The cost model, for `--dry-run` and for sizing trials
RUN_SECONDS = 10e-3  # to set up, log and store a run
CALL_SECONDS = 12e-6  # fixed cost of stepping the environments from Python
COMPILED_STEP_SECONDS = 0.1e-6
WEIGHT_SECONDS = 12e-12  # per weight of one network, in one pass over one sample
ADAM_PASSES = 16  # Adam's step costs as much as this many samples.

# Stable-Baselines3's and CleanRL's names, with advice on their equivalents.
FLAG_ADVICE = {
    "total_timesteps": "Here it is --total_steps.",
    "num_envs": "Here it is --n_envs.",
    "gamma": "Here it is --discount.",
    "train_freq": "Here it is --train_frequency.",
    "n_steps": "Here it is --n_step.",
    "target_network_frequency": "Here it is --target_update_interval.",
}


def get_run_length(inputs: ControlInputs, config: OffPolicyConfig) -> tuple[int, int]:
    """Return a run's total steps, and the number of rows in its log."""
    if inputs.total_steps:
        return inputs.total_steps, min(LOG_ROWS, config.count_steps_per_env(inputs.total_steps))
    assert inputs.iterations
    return inputs.iterations * max(ITERATION_STEPS, config.n_envs), inputs.iterations


class OffPolicyFamily[Config: OffPolicyConfig](DeepRLFamily):
    """The family of an off-policy algorithm, which completes its `AlgorithmSpec`.

    Args:
        learner_location: Its `OffPolicyLearner`, as "module:name".
        count_passes: Returns the cost of an update, in forward passes of one network.
        array_count: The number of arrays in memory that are as large as one network's weights.
        flag_advice: Entries to add to FLAG_ADVICE.
        spec_fields: The other fields of its `AlgorithmSpec`.
    """

    memory_advice = "Lower buffer_size"

    def __init__(
        self,
        parameters_model: type[Config],
        learner_location: str,
        count_passes: Callable[[Config], int],
        array_count: int,
        flag_advice: dict[str, str],
        **spec_fields: Any,
    ) -> None:
        self._parameters_model, self._learner_location = parameters_model, learner_location
        self._count_passes, self._array_count = count_passes, array_count
        spec = AlgorithmSpec(
            parameters_model=parameters_model,
            create_trainer=self._create_trainer,
            log_columns=COLUMNS + parameters_model.update_columns,
            count_log_rows=lambda setting, instance: self._resolve_run(setting, instance)[2],
            estimate_seconds=self._estimate_seconds,
            uses_simd=lambda setting: True,
            get_input_overrides=get_input_overrides,
            needs_independent_envs=True,
            command=CommandSpec(foreign_flags=spell_foreign_flags(FLAG_ADVICE | flag_advice)),
            source_modules=(learner_location.partition(":")[0],),
            **spec_fields,
        )
        super().__init__(spec)

    def estimate_memory_bytes(self, setting: Setting, instance: Instance) -> int:
        config, total_steps, _ = self._resolve_run(setting, instance)
        notes = EnvNotes.from_setting(setting)
        return self._count_bytes(config, total_steps, notes.step_limit, *_get_space_sizes(notes))

    def _create_trainer(self, run: TrainingRun) -> Trainer:
        config, env = self._parameters_model(**run.parameters), run.env
        total_steps, row_count = get_run_length(run.inputs, config)
        sizes = env.observations.size, env.actions.columns
        byte_count = self._count_bytes(config, total_steps, env.step_limit, *sizes)
        if byte_count > get_memory_limit():  # The driver cannot check a cluster or a plain Tuner.
            raise InputError(
                f"this run needs {decimal(byte_count)} of memory, but its machine has "
                f"{decimal(get_memory_limit())}. {self.memory_advice}."
            )
        create_learner = pkgutil.resolve_name(self._learner_location)
        learner = create_learner(config, run.env_definition, env, run.seed, total_steps, row_count)
        run.resources.enter_context(closing(learner))
        if run.checkpoint:
            learner.load_state(run.checkpoint)
        return learner

    def _estimate_seconds(self, setting: Setting, instance: Instance) -> float:
        config, total_steps, _ = self._resolve_run(setting, instance)
        notes = EnvNotes.from_setting(setting)
        pass_seconds = _count_weights(config, *_get_space_sizes(notes)) * WEIGHT_SECONDS
        if is_compiled(setting):
            step_seconds = COMPILED_STEP_SECONDS
        else:
            step_seconds = notes.seconds_per_step + CALL_SECONDS / config.n_envs
            step_seconds /= estimate_kernel_slowdown()  # The caller scales the whole estimate.
        step_seconds += pass_seconds * max(1, 4 / config.n_envs)  # A tile has four rows.
        learning_steps = max(0, total_steps - config.learning_starts)
        rounds = learning_steps / (config.n_envs * config.train_frequency)
        passes = self._count_passes(config) * (config.batch_size + ADAM_PASSES)
        update_seconds = config.gradient_steps * passes * pass_seconds
        return RUN_SECONDS + total_steps * step_seconds + rounds * update_seconds

    def _count_bytes(
        self,
        config: Config,
        total_steps: int,
        step_limit: int | None,
        observation_size: int,
        action_size: int,
    ) -> int:
        """Estimate the size of the full replay buffer, the minibatch and the networks."""
        row_count = config.compute_capacity(total_steps) + config.n_envs
        truncation_count = total_steps // (config.ep_len or step_limit or total_steps)
        float_count = (
            row_count * (observation_size + action_size + (6 if config.prioritized else 3))
            + min(row_count, truncation_count) * observation_size
            + config.batch_size * 2 * (observation_size + 2 * action_size + 16)
            + self._array_count * _count_weights(config, observation_size, action_size)
        )
        return 4 * float_count

    def _resolve_run(self, setting: Setting, instance: Instance) -> tuple[Config, int, int]:
        """Return an instance's config, its total steps, and the number of rows in its log."""
        config = self._parameters_model(**instance.parameters)
        return config, *get_run_length(ControlInputs.model_validate(setting.inputs), config)


def _get_space_sizes(notes: EnvNotes) -> tuple[int, int]:
    """Return the number of floats in an observation and in an action. A custom space counts 1."""
    observation, action = (
        _count_floats(json.dumps(space)) if space else 1
        for space in (notes.observation_space, notes.action_space)
    )
    return observation, action if (notes.action_space or {}).get("type") == "Box" else 1


@functools.cache
def _count_floats(serialized_space: str) -> int:
    from ray_experiments.envs.control.spaces import ObservationSpace, deserialize_space

    return ObservationSpace(deserialize_space(json.loads(serialized_space))).size


def _count_weights(config: OffPolicyConfig, observation_size: int, action_size: int) -> int:
    """Estimate the number of weights in one network."""
    outer_width = observation_size + action_size + 8
    if config.n_layers == 0:
        return 16 * outer_width
    return config.size * (outer_width + config.size * (config.n_layers - 1))
