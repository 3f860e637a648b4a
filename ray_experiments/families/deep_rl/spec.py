"""The specification of a deep-RL algorithm, from which its family, command and trainable follow."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from ray_experiments.algos.common.columns import COLUMNS
from ray_experiments.core.axes import Grid, Range
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.families.deep_rl.training import Trainer, TrainingRun
from ray_experiments.families.environments.config import ControlInputs

if TYPE_CHECKING:
    from ray_experiments.envs.control.catalog import EnvInfo
    from ray_experiments.envs.control.spaces import ActionSpace


class SwitchFlag(NamedTuple):
    """A flag that takes no value. It sets a boolean parameter to `value`, or else `not value`."""

    flags: tuple[str, ...]
    help: str
    value: bool = True


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    """How an algorithm's command differs from the default, which has a flag for each parameter.

    Attributes:
        study_name: The default of `--exp_name`. None means the command's name.
        switches: By parameter name, the switches that replace that parameter's flag.
        foreign_flags: Maps other tools' flags to advice, which the error message includes.
    """

    study_name: str | None = None
    switches: Mapping[str, SwitchFlag] = field(default_factory=dict)
    foreign_flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """One deep-RL algorithm. The first five fields are required.

    Its module is imported for every study that has `env`, so it should import Numba, PyTorch and
    Gymnasium only inside functions.

    Attributes:
        name: The algorithm's name in study files.
        family_name: Its name in the registry, which results directories store.
        description: One sentence, for the report.
        parameters_model: Its parameters. They must include `ep_len`, `n_layers` and `size`, and
            unless `count_log_rows` is set, `batch_size` as the steps per iteration.
        create_trainer: Returns the trainer of a run, restored from `run.checkpoint` if that is set.
        later_parameters: Parameters that are omitted from keys while they have their defaults.
        log_columns: `COLUMNS`, followed by any other columns that the trainer returns.
        count_log_rows: Returns the number of rows in a run's log, for estimates of its size.
        get_policy_options: Returns further arguments of `Policy`, given an instance's parameters.
        supports_actions: Whether it can train on a task with this action space.
        supported_actions: Describes those action spaces in messages, as in "discrete actions".
        estimate_seconds: Estimates one run's duration on one core. By default it is measured.
        uses_simd: As `SupportsSimd.uses_simd`.
        create_grid_check: Returns the function that validates each of a study's grids.
        get_input_overrides: Returns the fields of `ControlInputs` that the algorithm changes.
        get_max_actor_count: Returns the most rollout actors that can speed up an instance. None
            means that the trainer does not use rollout actors.
        needs_independent_envs: Whether a run interleaves the steps of several environments. If
            those share random generators, it then uses no actors and no checkpoints.
        clips_mujoco_actions: Whether it always clips Box actions. If not, its trainer clips them
            if `ControlInputs.clips_actions`, which excludes Gymnasium's MuJoCo tasks.
        has_checkpoints: Whether `Trainer.get_state` returns a state.
        hashed_names: The family name and algorithm name in keys, if they have since been renamed.
        build_extra_catalog: Returns additional sections for `rlsweep list`.
        default_env: The task of its trainable, if the config has no `env`.
        command: The customisations of its command.
        results_version, revisions, source_modules, libraries, runs_inline: As in `AlgorithmFamily`.
    """

    name: str
    family_name: str
    description: str
    parameters_model: type[BaseModel]
    create_trainer: Callable[[TrainingRun], Trainer]
    later_parameters: tuple[str, ...] = ()
    log_columns: tuple[str, ...] = COLUMNS
    count_log_rows: Callable[[Setting, Instance], int] = lambda setting, instance: count_iterations(
        setting, instance.parameters["batch_size"]
    )
    get_policy_options: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda parameters: {}
    supports_actions: Callable[[ActionSpace], bool] = lambda actions: True
    supported_actions: str = "another action space"
    estimate_seconds: Callable[[Setting, Instance], float | None] = lambda setting, instance: None
    uses_simd: Callable[[Setting], bool] = lambda setting: False
    create_grid_check: Callable[[EnvInfo], Callable[[Grid], None]] = lambda env: lambda grid: None
    get_input_overrides: Callable[[ControlInputs], dict[str, Any]] = lambda inputs: {}
    get_max_actor_count: Callable[[Setting, Instance], int] | None = None
    needs_independent_envs: bool = False
    clips_mujoco_actions: bool = True
    has_checkpoints: bool = True
    hashed_names: tuple[str, str] | None = None
    build_extra_catalog: Callable[[], Mapping[str, Sequence[Sequence[str]]]] = dict
    default_env: str = "CartPole-v1"
    command: CommandSpec = field(default_factory=CommandSpec)
    results_version: int = 1
    revisions: tuple[str, ...] = ()
    source_modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ("numpy", "numba", "gymnasium", "mujoco")
    runs_inline: bool = True


class EnvNotes(BaseModel):
    """`EnvInfo` as JSON in `Setting.notes`, so that the environment is probed only once.

    The spaces are None if they are of a custom type, or if release 0.1 stored the setting.
    """

    observation_space: dict[str, Any] | None = None
    action_space: dict[str, Any] | None = None
    step_limit: int | None
    seconds_per_step: float
    simulator: str
    episode_steps: float = 1.0
    gymnasium_mujoco: bool = False
    repeatable: bool = True
    independent: bool = True

    @classmethod
    def from_setting(cls, setting: Setting) -> EnvNotes:
        return cls.model_validate(setting.notes["environment"])


def spell_foreign_flags(advice_by_name: Mapping[str, str]) -> dict[str, str]:
    """Return `CommandSpec.foreign_flags`, with each name spelled with underscores and hyphens."""
    return {
        f"--{spelling}": advice
        for name, advice in advice_by_name.items()
        for spelling in (name, name.replace("_", "-"))
    }


def count_iterations(setting: Setting, steps_per_iteration: float) -> int:
    """Return the number of iterations in a run of `setting`."""
    inputs = ControlInputs.model_validate(setting.inputs)
    return inputs.iterations or math.ceil((inputs.total_steps or 0) / steps_per_iteration)


def list_axis_values(grid: Grid, name: str) -> list[Any]:
    """Return the listed values of the parameter `name`, or the two bounds of its range."""
    axis = grid[name]
    return [axis.low, axis.high] if isinstance(axis, Range) else list(axis)
