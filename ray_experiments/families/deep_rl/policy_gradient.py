"""PG: the policy gradient of Berkeley's CS294-112, with that homework's flags."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ray_experiments.algos.pg.config import PGConfig, check_gae
from ray_experiments.core.axes import Grid
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.families.deep_rl.family import create_family
from ray_experiments.families.deep_rl.spec import (
    AlgorithmSpec,
    CommandSpec,
    EnvNotes,
    SwitchFlag,
    count_iterations,
    list_axis_values,
)
from ray_experiments.families.deep_rl.training import TrainingRun
from ray_experiments.families.environments.config import ControlInputs

if TYPE_CHECKING:
    from ray_experiments.algos.common.policy import Policy

# The cost model, for `--dry-run` and for sizing trials
RUN_SECONDS = 5e-3  # to set up and store a run
SAMPLING_SECONDS = 300e-6  # fixed cost per iteration
GRADIENT_STEP_SECONDS = 450e-6  # fixed cost per Adam step
CALL_SECONDS = 4e-6  # per vectorised step of the concurrent episodes
WEIGHT_SECONDS = 1.2e-10  # per weight, in one pass over one step


class PGTrainer:
    """Collects batches of complete episodes for PG's learner."""

    def __init__(self, run: TrainingRun) -> None:
        from ray_experiments.algos.pg.sampler import EpisodeSampler

        self._run, self._config = run, PGConfig(**run.parameters)
        self._sample = run.start_samplers(
            EpisodeSampler, self._config.ep_len, run.inputs.clips_actions, run.inputs.compiled_task
        )
        # Imported after `start_samplers`, so that rollout actors start while PyTorch loads.
        from ray_experiments.algos.pg.learner import PGLearner

        self._learner = PGLearner(self._config, run.env, run.seed)
        if run.checkpoint:
            self._learner.load_state(run.checkpoint)

    def train_iteration(self) -> tuple[dict[str, float], bool]:
        from ray_experiments.algos.pg.episodes import compute_log_columns
        from ray_experiments.algos.pg.sampler import collect_batch

        run = self._run
        batch = collect_batch(
            self._sample,
            max(1, run.actor_count),
            run.get_next_batch_size(self._config.batch_size),
            self.get_policy(),
            run.seed,
            iteration=len(run.log),
            mean_length=run.log.get_last("EpLenMean") or None,
        )
        self._learner.update(batch, run.log.progress)
        return compute_log_columns(batch), self._learner.diverged

    def get_policy(self) -> Policy:
        return self._learner.get_policy()

    def get_state(self) -> Arrays:
        return self._learner.get_state()


def estimate_seconds(setting: Setting, instance: Instance) -> float:
    config = PGConfig.model_construct(**instance.parameters)
    env = EnvNotes.from_setting(setting)
    episode_steps = min(env.episode_steps, config.ep_len or env.episode_steps)
    # A batch consists of complete episodes, so it exceeds `batch_size`.
    steps = max(config.batch_size + episode_steps / 2, episode_steps)
    gradient_steps = config.gradient_steps + config.nn_baseline
    hidden_weights = config.size * (16 + config.size * max(0, config.n_layers - 1))
    sampling = SAMPLING_SECONDS + steps * env.seconds_per_step + episode_steps * CALL_SECONDS
    learning = gradient_steps * (GRADIENT_STEP_SECONDS + steps * hidden_weights * WEIGHT_SECONDS)
    return RUN_SECONDS + count_iterations(setting, steps) * (sampling + learning)


def check_grid(grid: Grid) -> None:
    """Raise InputError if any instance sets `gae_lambda` without the parameters that it needs."""
    axes = (list_axis_values(grid, name) for name in ("gae_lambda", "nn_baseline", "reward_to_go"))
    for values in itertools.product(*axes):
        check_gae(*values)


def get_input_overrides(inputs: ControlInputs) -> dict[str, Any]:
    from ray_experiments.envs.control.catalog import INEXACT_TASKS

    return {"compiled_task": inputs.is_unmodified and inputs.env in INEXACT_TASKS}


def build_env_catalog() -> Mapping[str, Sequence[Sequence[str]]]:
    from ray_experiments.envs.control.catalog import BATCHED_TASKS

    rows = [
        ("batched", ", ".join(BATCHED_TASKS)),
        ("others", "any Gymnasium id, or module:Name-v0 for one of your own"),
    ]
    return {"Control environments": rows}


# Flags from later years of the course, with advice on their equivalents.
_NORMALISED = "Advantages are normalised by default, and -dna turns that off."
_NO_EVALUATION = "Give --eval_every and --eval_episodes."
_ONE_RATE = "The baseline shares the policy's rate, which is -lr."
_ONE_STEP = "The baseline takes one step on each batch, so leave it out."
_NO_GPU = "Policy gradient runs on the CPU, so leave it out."
FOREIGN_FLAGS = {
    **dict.fromkeys(["-na", "--normalize_advantages"], _NORMALISED),
    **dict.fromkeys(["-dsa", "--dont_standardize_advantages"], "Here it is -dna."),
    **dict.fromkeys(["-eb", "--eval_batch_size"], _NO_EVALUATION),
    **dict.fromkeys(["-blr", "--baseline_learning_rate"], _ONE_RATE),
    **dict.fromkeys(["-bgs", "--baseline_gradient_steps"], _ONE_STEP),
    **dict.fromkeys(["-ngpu", "--no_gpu", "-gpu_id", "--which_gpu"], _NO_GPU),
    "--env_name": "Give the environment by itself, as in `rlsweep pg CartPole-v0`.",
    "--use_reward_to_go": "Here it is -rtg.",
    "--use_baseline": "Here it is -bl.",
    "--layer_size": "Here it is --size.",
    "--num_agent_train_steps_per_iter": "Here it is --gradient_steps.",
    "--video_log_freq": "--render films the trained policy.",
}
SWITCHES = {
    "reward_to_go": SwitchFlag(("--reward_to_go", "-rtg"), "credit only later rewards"),
    "nn_baseline": SwitchFlag(("--nn_baseline", "-bl", "-nn_baseline"), "learn a baseline"),
    "normalize_advantages": SwitchFlag(
        ("--dont_normalize_advantages", "-dna"), "leave advantages raw", value=False
    ),
}

FAMILY = create_family(
    AlgorithmSpec(
        name="PG",
        family_name="pg",
        description="Policy gradient (REINFORCE), which learns from batches of whole episodes.",
        parameters_model=PGConfig,
        create_trainer=PGTrainer,
        later_parameters=("entropy", "activation", "anneal", "normalize_observations"),
        estimate_seconds=estimate_seconds,
        create_grid_check=lambda env: check_grid,
        get_input_overrides=get_input_overrides,
        get_max_actor_count=lambda setting, instance: sys.maxsize,
        clips_mujoco_actions=False,  # The homework does not, and its returns depend on that.
        build_extra_catalog=build_env_catalog,
        command=CommandSpec(study_name="vpg", switches=SWITCHES, foreign_flags=FOREIGN_FLAGS),
        revisions=("last_episode_batch",),
        source_modules=(
            "ray_experiments.algos.common.hyperparameters",
            "ray_experiments.algos.pg.sampler",
            "ray_experiments.algos.pg.learner",
        ),
        libraries=("numpy", "numba", "torch", "gymnasium", "mujoco"),
    )
)
