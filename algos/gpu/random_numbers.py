"""The counter-based random numbers of `nn/rng.py`, for Triton kernels.

Given the same keys, both back ends draw the same initial states, action noise and shuffles.
"""

import math

import numpy as np
import triton
import triton.language as tl

RANGE = tl.constexpr(2**53)
INVERSE_RANGE = tl.constexpr(2.0**-53)
TWO_PI = tl.constexpr(2 * math.pi)


def derive_keys(keys: np.ndarray, count: int) -> np.ndarray:
    """(len(keys), count) new int64 keys: on the host, `draw_integer` for each counter in order."""
    increments = np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    bits = keys.astype(np.uint64)[:, None] + increments
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).astype(np.int64)


@triton.jit
def draw_integer(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Output number `counter` of SplitMix64 with the seed `key`, as an int64 in [0, 2**53)."""
    increment = (tl.cast(counter, tl.int64) + 1).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    bits = key.to(tl.uint64, bitcast=True) + increment
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).to(tl.int64, bitcast=True)


@triton.jit
def draw_uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """A float32 in [0, 1]."""
    return draw_integer(key, counter).to(tl.float32) * INVERSE_RANGE


@triton.jit
def draw_normal(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """A standard normal float32, by the Box-Muller transform."""
    positive = (-draw_integer(key, 2 * counter) + RANGE).to(tl.float32) * INVERSE_RANGE
    return tl.sqrt(-2 * tl.log(positive)) * tl.cos(draw_uniform(key, 2 * counter + 1) * TWO_PI)
