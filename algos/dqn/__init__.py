"""Deep Q-learning, compiled with Numba."""
