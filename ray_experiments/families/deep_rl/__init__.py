"""The deep-RL family: built-in algorithms that train a policy in a Gymnasium environment."""
