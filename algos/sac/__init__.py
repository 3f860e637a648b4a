"""Soft actor-critic, compiled with Numba."""
