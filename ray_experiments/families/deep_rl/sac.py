"""SAC: the compiled implementation of soft actor-critic."""

from typing import TYPE_CHECKING

from ray_experiments.algos.sac.config import SACConfig
from ray_experiments.families.deep_rl.off_policy import OffPolicyFamily

if TYPE_CHECKING:
    from ray_experiments.envs.control.spaces import ActionSpace


def supports_actions(actions: ActionSpace) -> bool:
    from gymnasium.spaces import Box

    return isinstance(actions.space, Box) and actions.space.is_bounded()


FAMILY = OffPolicyFamily(
    SACConfig,
    "ray_experiments.algos.sac.learner:SACLearner",
    count_passes=lambda config: 15,
    array_count=17,
    name="SAC",
    family_name="sac",
    description="Soft actor-critic, with two critics and a squashed Gaussian policy.",
    supports_actions=supports_actions,
    supported_actions="a Box action space with finite bounds",
    get_policy_options=lambda parameters: {"squashed": True},
    default_env="Pendulum-v1",
    flag_advice={
        "env_id": "Give the environment by itself, as in `rlsweep sac Pendulum-v1`.",
        "ent_coef": "Here it is --entropy.",
        "alpha": "Here it is --entropy.",
        "autotune": "Give --entropy auto, which is the default.",
        "policy_lr": "Here --learning_rate applies to every network.",
        "q_lr": "Here --learning_rate applies to every network.",
    },
)
