"""One-line descriptions of well-known control tasks, for reports."""

_LANDING = "Land a spacecraft gently on a pad. Crashing and fuel cost reward, and landing pays."
_DESCRIPTIONS = {
    "CartPole": "Balance a pole on a cart by pushing the cart left or right. Each step pays 1.",
    "Acrobot": "Swing two hanging links above a line. Each step until then costs 1.",
    "MountainCar": "Rock a weak car out of a valley. Each step until then costs 1.",
    "MountainCarContinuous": "Rock a weak car out of a valley. Effort costs, and the top pays 100.",
    "Pendulum": "Swing a pendulum up and hold it there. Angle, speed and effort cost reward.",
    "LunarLander": _LANDING,
    "LunarLanderContinuous": _LANDING,
    "rlsweep/CourseLander": f"{_LANDING} The pad's place varies.",
    "BipedalWalker": "Walk a two-legged robot over rough ground. Distance pays, and falling costs.",
    "InvertedPendulum": "Balance a pole on a cart with a continuous force. Each step pays 1.",
    "HalfCheetah": "Make a flat, two-legged robot run. Speed pays, and effort costs.",
    "Hopper": "Make a one-legged robot hop forward. Speed and staying upright pay.",
    "Walker2d": "Make a flat, two-legged robot walk forward. Speed and staying upright pay.",
    "Ant": "Make a four-legged robot walk forward. Speed and staying upright pay.",
    "Humanoid": "Make a human-shaped robot walk forward. Speed and staying upright pay.",
    "FrozenLake": "Cross a grid of ice without falling into a hole. Reaching the goal pays 1.",
    "CliffWalking": "Walk along a cliff to a goal. Each step costs 1, and falling off costs 100.",
    "Taxi": "Pick a passenger up and deliver them. Each step costs 1, and the delivery pays 20.",
    "Blackjack": "Play a hand against the dealer. A win pays 1, and a loss costs 1.",
}


def get_task_description(env_id: str) -> str:
    """Return the description of any version of the task `env_id`, or "" if it is unknown."""
    return _DESCRIPTIONS.get(env_id.rpartition("-v")[0], "")
