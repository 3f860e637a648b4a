"""DQN: the compiled implementation of deep Q-learning."""

from typing import TYPE_CHECKING

from ray_experiments.algos.dqn.config import DQNConfig
from ray_experiments.families.deep_rl.off_policy import OffPolicyFamily

if TYPE_CHECKING:
    from ray_experiments.envs.control.spaces import ActionSpace


def supports_actions(actions: ActionSpace) -> bool:
    from gymnasium.spaces import Discrete

    return isinstance(actions.space, Discrete)


FAMILY = OffPolicyFamily(
    DQNConfig,
    "ray_experiments.algos.dqn.learner:DQNLearner",
    count_passes=lambda config: 5 if config.double else 4,
    array_count=6,
    name="DQN",
    family_name="dqn",
    description="Deep Q-learning from a replay buffer, with a target network.",
    supports_actions=supports_actions,
    supported_actions="a Discrete action space",
    get_policy_options=lambda parameters: {"epsilon": parameters["final_epsilon"]},
    flag_advice={
        "env_id": "Give the environment by itself, as in `rlsweep dqn CartPole-v1`.",
        "exploration_initial_eps": "Here it is --initial_epsilon.",
        "start_e": "Here it is --initial_epsilon.",
        "exploration_final_eps": "Here it is --final_epsilon.",
        "end_e": "Here it is --final_epsilon.",
    },
)
