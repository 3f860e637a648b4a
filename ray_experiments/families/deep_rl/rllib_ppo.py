"""RLlibPPO: RLlib's implementation of PPO."""

import importlib.metadata

from pydantic import BaseModel

from ray_experiments.algos.common.hyperparameters import (
    LayerCount,
    LayerSize,
    Positive,
    RepeatCount,
    StepCount,
    UnitInterval,
)
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.families.deep_rl.family import create_family
from ray_experiments.families.deep_rl.spec import AlgorithmSpec, EnvNotes, count_iterations
from ray_experiments.families.deep_rl.training import Trainer, TrainingRun

RUN_SECONDS = 1.0  # to build RLlib's algorithm
SECONDS_PER_STEP = 500e-6  # RLlib's overhead, excluding the simulator


class RLlibParameters(BaseModel):
    """The parameters of RLlibPPO. docs/policy-gradient.md explains them."""

    batch_size: StepCount = 4000
    learning_rate: Positive = 0.0003
    discount: UnitInterval = 0.99
    ep_len: StepCount | None = None
    n_layers: LayerCount = 2
    size: LayerSize = 64
    gae_lambda: UnitInterval = 0.95
    clip: Positive = 0.2
    epochs: RepeatCount = 10
    minibatch_size: StepCount = 128


def create_trainer(run: TrainingRun) -> Trainer:
    from ray_experiments.families.deep_rl.rllib_trainer import RLlibTrainer

    return RLlibTrainer(run)


def estimate_seconds(setting: Setting, instance: Instance) -> float:
    batch_size = instance.parameters["batch_size"]
    seconds_per_step = SECONDS_PER_STEP + EnvNotes.from_setting(setting).seconds_per_step
    return RUN_SECONDS + count_iterations(setting, batch_size) * batch_size * seconds_per_step


FAMILY = create_family(
    AlgorithmSpec(
        name="RLlibPPO",
        family_name="rllib_ppo",
        description="Proximal policy optimisation, as RLlib implements it.",
        parameters_model=RLlibParameters,
        create_trainer=create_trainer,
        estimate_seconds=estimate_seconds,
        get_input_overrides=lambda inputs: {
            "simulator": f"{inputs.simulator}, rllib {importlib.metadata.version('ray')}"
        },
        clips_mujoco_actions=False,  # as with PG
        has_checkpoints=False,
        hashed_names=("ppo", "PPO"),  # its names in release 0.1
        libraries=("numpy", "ray", "torch", "gymnasium", "mujoco"),
        runs_inline=False,  # RLlib uses Ray's object store even without env runners.
    )
)
