"""Registers this package's environments, so `gymnasium.make("ray_experiments.gym:ID")` works."""

from ray_experiments.envs.control import factory as factory
