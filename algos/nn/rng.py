"""Stateless random numbers for compiled code. Each is a hash of a key and a count."""

import math

import numpy as np

from ray_experiments.jit import compile_helper


@compile_helper
def draw_integer(key: int, count: int) -> np.int64:
    """Return output number `count` of SplitMix64 seeded with `key`, truncated to 53 bits."""
    bits = np.uint64(key) + np.uint64(count + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))


@compile_helper
def draw_uniform(key: int, count: int) -> float:
    """Return a uniform number in [0, 1)."""
    return draw_integer(key, count) / 2.0**53


@compile_helper
def draw_normal(key: int, count: int) -> float:
    """Return a standard normal number, by the Box-Muller transform."""
    radius = math.sqrt(np.float32(-2) * math.log(np.float32(1 - draw_uniform(key, 2 * count))))
    return radius * math.cos(np.float32(2 * math.pi * draw_uniform(key, 2 * count + 1)))


@compile_helper
def fill_normal(out: np.ndarray, key: int) -> None:
    """Fill the rows of `out`, whose length is even, with standard normal numbers."""
    for row in range(len(out)):
        for i in range(0, out.shape[1], 2):  # Each Box-Muller transform gives two numbers.
            count = row * out.shape[1] + i
            radius = math.sqrt(np.float32(-2) * math.log(np.float32(1 - draw_uniform(key, count))))
            angle = np.float32(2 * math.pi * draw_uniform(key, count + 1))
            out[row, i], out[row, i + 1] = radius * math.cos(angle), radius * math.sin(angle)


@compile_helper
def fill_permutation(order: np.ndarray, key: int) -> None:
    """Fill `order` with a random permutation of its indices, by the Fisher-Yates shuffle."""
    for i in range(len(order)):
        other = int(draw_uniform(key, i) * (i + 1))
        order[i] = order[other]
        order[other] = i
