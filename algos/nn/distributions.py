"""Categorical and Gaussian action distributions, parameterized by an `MLP`'s `outputs`.

`sample_*` replace the noise in `action` with the action for one `row`, and return its
log-probability. The noise is uniform for a categorical part, and standard normal for a Gaussian.

`evaluate_*` return the log-probability of `actions` and the entropy, for LANES rows from `row`.
They write the derivatives of the two with respect to output j to `derivatives[LOG_PROBABILITY, j]`
and `derivatives[ENTROPY, j]`.
"""

import math

import numpy as np

from ray_experiments.algos.nn.simd import Vector, exp, full, load, log, maximum, store, where
from ray_experiments.jit import compile_helper, compile_inline

LOG_PROBABILITY, ENTROPY = range(2)
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


@compile_helper
def evaluate_categorical(
    outputs: np.ndarray, actions: np.ndarray, derivatives: np.ndarray, row: int, choices: np.ndarray
) -> tuple[Vector, Vector]:
    """Evaluate independent categoricals. Part k of an action has `choices[k]` logits."""
    log_probability = entropy = full(0)
    stop = 0
    for part in range(len(choices)):
        start, stop = stop, stop + choices[part]
        largest = load(outputs, (start, row))
        for j in range(start + 1, stop):
            largest = maximum(largest, load(outputs, (j, row)))
        total_weight = weighted_logits = full(0)
        for j in range(start, stop):
            logit = load(outputs, (j, row)) - largest
            weight = exp(logit)
            store(derivatives, (ENTROPY, j, row), weight)  # temporary, for the next loop
            total_weight += weight
            weighted_logits += weight * logit
        log_total = log(total_weight)
        part_entropy = log_total - weighted_logits / total_weight
        entropy += part_entropy
        for j in range(start, stop):
            p = load(derivatives, (ENTROPY, j, row)) / total_weight
            log_p = load(outputs, (j, row)) - largest - log_total
            chosen = load(actions, (part, row)) == j - start
            log_probability += where(chosen, log_p, 0)
            store(derivatives, (LOG_PROBABILITY, j, row), where(chosen, 1, 0) - p)
            store(derivatives, (ENTROPY, j, row), p * (0 - log_p - part_entropy))
    return log_probability, entropy


@compile_helper
def evaluate_gaussian(
    outputs: np.ndarray, actions: np.ndarray, derivatives: np.ndarray, row: int
) -> tuple[Vector, Vector]:
    """Evaluate independent Gaussians. `outputs` holds the means, then the log deviations."""
    log_probability = entropy = full(0)
    parts = len(actions)
    for part in range(parts):
        log_std = outputs[parts + part, 0]  # It is the same in every row.
        precision = math.exp(-log_std)
        z = (load(actions, (part, row)) - load(outputs, (part, row))) * precision
        log_probability -= 0.5 * z * z + (log_std + LOG_SQRT_TWO_PI)
        entropy += 0.5 + log_std + LOG_SQRT_TWO_PI
        store(derivatives, (LOG_PROBABILITY, part, row), z * precision)
        store(derivatives, (LOG_PROBABILITY, parts + part, row), z * z - 1)
        store(derivatives, (ENTROPY, part, row), full(0))
        store(derivatives, (ENTROPY, parts + part, row), full(1))
    return log_probability, entropy


@compile_inline
def sample_categorical(
    outputs: np.ndarray, row: int, action: np.ndarray, choices: np.ndarray
) -> float:
    log_probability = 0.0
    stop = 0
    for part in range(len(choices)):
        start, stop = stop, stop + choices[part]
        largest = outputs[start, row]
        for j in range(start + 1, stop):
            largest = max(largest, outputs[j, row])
        total_weight = 0.0
        for j in range(start, stop):
            total_weight += math.exp(outputs[j, row] - largest)
        remaining = action[part] * total_weight
        chosen = start
        while chosen < stop - 1:
            remaining -= math.exp(outputs[chosen, row] - largest)
            if remaining < 0:
                break
            chosen += 1
        action[part] = chosen - start
        log_probability += outputs[chosen, row] - largest - math.log(total_weight)
    return log_probability


@compile_inline
def sample_gaussian(outputs: np.ndarray, row: int, action: np.ndarray) -> float:
    log_probability = 0.0
    for part in range(len(action)):
        mean, log_std = outputs[part, row], outputs[len(action) + part, row]
        std = math.exp(log_std)
        action[part] = mean + std * action[part]
        z = (action[part] - mean) / std  # of the action as rounded, which the loss will see
        log_probability -= 0.5 * z * z + log_std + LOG_SQRT_TWO_PI
    return log_probability
