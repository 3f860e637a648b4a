"""NumPy's `default_rng(seed).random(count)` for an array of seeds at once.

Evaluation episodes start from those numbers, as Gymnasium's do. Creating a generator for each of a
batch's episodes would take longer than the training between two evaluations.
"""

import itertools
from collections.abc import Callable

import numpy as np

LOW_BITS = 2**32 - 1
MULTIPLIER_HIGH, MULTIPLIER_LOW = 0x2360ED051FC65DA4, 0x4385DF649FCCF645  # PCG64's

type Uint128 = tuple[np.ndarray, np.ndarray]  # the high and the low 64 bits


def draw_default_rng_uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """Return (len(seeds), count) numbers in [0, 1), for uint64 `seeds`."""
    state_high, state_low, stream_high, stream_low = _expand_seeds(seeds)
    increment = (stream_high << 1 | stream_low >> 63, stream_low << 1 | 1)
    state = _add(_multiply(_add(increment, (state_high, state_low))), increment)
    columns = []
    for _ in range(count):
        high, low = state = _add(_multiply(state), increment)
        bits, rotation = high ^ low, high >> 58
        columns.append((bits >> rotation | bits << (-rotation & 63)) >> 11)
    return np.stack(columns, axis=1) * 2.0**-53


def _expand_seeds(seeds: np.ndarray) -> list[np.ndarray]:
    """`SeedSequence(seed).generate_state(4, uint64)`."""
    hash_word = _create_hash(0x43B0D7E5, 0x931E8875)
    entropy = (seeds & LOW_BITS, seeds >> 32, 0 * seeds, 0 * seeds)
    pool = [hash_word(word.astype(np.uint32)) for word in entropy]
    for source, target in itertools.permutations(range(4), 2):
        mixed = 0xCA01F9DD * pool[target] - 0x4973F715 * hash_word(pool[source])
        pool[target] = mixed ^ mixed >> 16
    hash_word = _create_hash(0x8B51F9DD, 0x58F38DED)
    words = [hash_word(word).astype(np.uint64) for word in 2 * pool]
    return [low | high << 32 for low, high in zip(words[::2], words[1::2], strict=True)]


def _create_hash(constant: int, multiplier: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return SeedSequence's hash of uint32 words, whose `constant` advances with each call."""

    def hash_word(word: np.ndarray) -> np.ndarray:
        nonlocal constant
        word, constant = word ^ constant, constant * multiplier & LOW_BITS
        word = word * constant
        return word ^ word >> 16

    return hash_word


def _add(first: Uint128, second: Uint128) -> Uint128:
    low = first[1] + second[1]
    return first[0] + second[0] + (low < first[1]), low


def _multiply(state: Uint128) -> Uint128:
    """Return `state` times PCG64's multiplier, modulo 2**128."""
    high, low = state
    upper, lower = low >> 32, low & LOW_BITS
    first = upper * (MULTIPLIER_LOW & LOW_BITS) + (lower * (MULTIPLIER_LOW & LOW_BITS) >> 32)
    second = lower * (MULTIPLIER_LOW >> 32) + (first & LOW_BITS)
    carry = upper * (MULTIPLIER_LOW >> 32) + (first >> 32) + (second >> 32)
    return carry + high * MULTIPLIER_LOW + low * MULTIPLIER_HIGH, low * MULTIPLIER_LOW
