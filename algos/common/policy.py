"""A trained policy as plain arrays, which acts without PyTorch.

The compiled forward pass computes each row alone, in a fixed order and without fast-math, so a
row's bits do not depend on the other rows. BLAS does not guarantee that.
"""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ray_experiments.algos.common.hyperparameters import Activation
from ray_experiments.algos.common.normalization import MAX_NORMALIZED, NO_NORMALIZER
from ray_experiments.algos.nn.layer_norm import EPSILON as LAYER_NORM_EPSILON
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError
from ray_experiments.jit import njit

MIN_LOG_STD, MAX_LOG_STD = -20.0, 2.0  # of a squashed Gaussian


def get_layer_widths(inputs: int, n_layers: int, size: int, outputs: int) -> tuple[int, ...]:
    """Return the width of each layer of a network, from its input to its output."""
    return (inputs, *[size] * n_layers, outputs)


@dataclass(frozen=True, eq=False)
class Policy:
    """A network that gives logits, action values or a Gaussian. Call it with an observation to act.

    Attributes:
        vector: Each layer's (inputs, outputs) matrix and then its biases, and with `layer_norm` a
            hidden layer's scales and shifts. For a Gaussian that is not `squashed`, the log
            standard deviations come last.
        observations, actions: The environment's spaces.
        n_layers, size: The number of hidden layers, and of units in each.
        activation: The hidden layers' activation function.
        normalizer: (2, inputs): the mean of each input, and 1 / its standard deviation. The network
            sees `(input - mean) * scale`, clipped to ±10. None: it sees the inputs as they are.
        clip: Whether the Box actions that it returns are clipped to the space.
        layer_norm: Whether each hidden layer is normalized before its activation function.
        squashed: Whether the outputs are a Gaussian's means and then its log standard deviations,
            and tanh maps a sample into the Box's bounds.
        epsilon: If not None, the outputs are action values, and sampling is ε-greedy.
    """

    vector: np.ndarray
    observations: ObservationSpace
    actions: ActionSpace
    n_layers: int
    size: int
    activation: Activation = "tanh"
    normalizer: np.ndarray | None = None
    clip: bool = True
    layer_norm: bool = False
    squashed: bool = False
    epsilon: float | None = None

    def __post_init__(self) -> None:
        # Writable copies: Numba would compile again for a read-only array.
        object.__setattr__(self, "vector", np.array(self.vector, np.float32))
        if self.normalizer is not None:
            normalizer = np.array(self.normalizer, np.float32).reshape(2, self.observations.size)
            object.__setattr__(self, "normalizer", normalizer)
        expected = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))
        if self.layer_norm:
            expected += 2 * self.n_layers * self.size
        if not self.actions.discrete and not self.squashed:
            expected += self.actions.outputs
        if self.vector.shape != (expected,):
            raise InputError(
                f"A policy of widths {self.widths} has {expected} weights, not {self.vector.size}."
            )

    def __reduce__(self) -> tuple[type, tuple]:
        """Unpickle through `__init__`, since arrays that arrive through Ray are read-only."""
        return Policy, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def widths(self) -> tuple[int, ...]:
        outputs = self.actions.outputs * (2 if self.squashed else 1)
        return get_layer_widths(self.observations.size, self.n_layers, self.size, outputs)

    @property
    def kernel_arguments(self) -> tuple[np.ndarray, np.ndarray, bool, np.ndarray, np.ndarray]:
        """The weights, widths, relu, normalizer and choices, as compiled code takes them."""
        normalizer = NO_NORMALIZER if self.normalizer is None else self.normalizer
        relu = self.activation == "relu"
        return self.vector, np.array(self.widths), relu, normalizer, self.actions.choices.copy()

    def compute_outputs(self, observations: ArrayLike) -> np.ndarray:
        """Return the network's outputs, (n, outputs), for flat `observations` (n, inputs)."""
        rows = np.array(observations, np.float32, order="C")
        if rows.shape[1:] != (self.observations.size,):
            raise InputError(
                f"This policy observes {self.observations.size} numbers, "
                f"not shape {rows.shape[1:]}."
            )
        weights, widths, relu, normalizer, _ = self.kernel_arguments
        return forward_rows(weights, widths, relu, normalizer, rows, self.layer_norm)

    def __call__(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """Return the most likely action, or with `rng` a sampled one, in the environment's format.

        `observation` is in the environment's format, or flattened by `gymnasium.spaces.flatten`.
        """
        outputs = self.compute_outputs([self._flatten(observation)])
        if rng is not None:
            outputs = self._add_noise(outputs, rng)
        return self.actions.from_row(self.select_greedy_actions(outputs)[0], self.clip)

    def select_greedy_actions(self, outputs: np.ndarray) -> np.ndarray:
        """Return the most likely actions, as `ActionSpace` rows, for the network's `outputs`."""
        if self.squashed:
            center, radius = get_center_and_radius(self.actions)
            return center + radius * np.tanh(outputs[:, : self.actions.outputs])
        if not self.actions.discrete:
            return outputs
        logits_by_choice = np.split(outputs, np.cumsum(self.actions.choices)[:-1], axis=1)
        return np.stack([logits.argmax(axis=1) for logits in logits_by_choice], axis=1)

    def _add_noise(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return outputs whose greedy action is a sample of the policy for `outputs`."""
        if self.epsilon is not None:
            return rng.random(outputs.shape) if rng.random() < self.epsilon else outputs
        if self.actions.discrete:
            return outputs + rng.gumbel(size=outputs.shape)  # the Gumbel-max trick
        count = self.actions.outputs
        if self.squashed:
            means, log_stds = outputs[:, :count], outputs[:, count:].clip(MIN_LOG_STD, MAX_LOG_STD)
        else:
            means, log_stds = outputs, self.vector[-count:]
        return means + np.exp(log_stds) * rng.standard_normal(means.shape, np.float32)

    def _flatten(self, observation: Any) -> np.ndarray:
        size = self.observations.size
        if isinstance(observation, np.ndarray) and observation.shape == (size,) and size > 1:
            return observation
        try:
            return self.observations.flatten(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"This policy observes {size} numbers, from a "
                f"{type(self.observations.space).__name__} space: {error}"
            ) from error


def get_center_and_radius(actions: ActionSpace) -> np.ndarray:
    """Return (2, columns) float32: the offset and the factor that map [−1, 1] to a bounded Box."""
    space: Any = actions.space
    low, high = space.low.ravel() / 2, space.high.ravel() / 2
    return np.array([high + low, high - low], np.float32)


@njit(error_model="numpy", inline="always")
def _compute_tanh(x: np.float32) -> np.float32:
    """Evaluate Lambert's continued fraction x / (1 + x² / (3 + x² / (5 + …))), which vectorises."""
    limit = np.float32(9)  # beyond it, tanh is 1 in single precision
    x = limit if x > limit else x
    x = -limit if x < -limit else x
    numerator, denominator = np.float32(27), np.float32(1)
    for odd in range(25, 0, -2):
        numerator, denominator = np.float32(odd) * numerator + x * x * denominator, numerator
    return x * denominator / numerator


@njit(error_model="numpy", inline="always")
def _forward_row(
    weights: np.ndarray, widths: np.ndarray, relu: bool, layer_norm: bool, activations: np.ndarray
) -> None:
    """Fill `activations[1:]`, one row per layer, from the input in `activations[0]`.

    `weights` is laid out as `Policy.vector` is, and `activations` is (len(widths), max(widths)).
    """
    # `offset` is the start of the next input's weights. Indices are unsigned, since checking
    # for negative ones would stop the loops from being vectorised.
    offset = np.uint64(0)
    for layer in range(len(widths) - 1):
        inputs, outputs = widths[layer], np.uint64(widths[layer + 1])
        next_layer = np.uint64(layer + 1)
        for j in range(outputs):
            activations[next_layer, j] = 0
        for i in range(0, inputs - 3, 4):  # four inputs at a time, to load and store less
            a, b, c, d = (
                activations[layer, i],
                activations[layer, i + 1],
                activations[layer, i + 2],
                activations[layer, i + 3],
            )
            offset_b = offset + outputs
            offset_c = offset_b + outputs
            offset_d = offset_c + outputs
            for j in range(outputs):
                first = a * weights[offset + j] + b * weights[offset_b + j]
                activations[next_layer, j] += first + (
                    c * weights[offset_c + j] + d * weights[offset_d + j]
                )
            offset = offset_d + outputs
        for i in range(inputs - inputs % 4, inputs + 1):  # the rest, then the biases
            a = activations[layer, i] if i < inputs else np.float32(1)
            for j in range(outputs):
                activations[next_layer, j] += a * weights[offset + j]
            offset += outputs
        if layer == len(widths) - 2:  # the last layer is linear
            break
        if layer_norm:
            mean = variance = 0.0
            for j in range(outputs):
                mean += activations[next_layer, j] / outputs
            for j in range(outputs):
                variance += (activations[next_layer, j] - mean) ** 2 / outputs
            inverse_std = 1 / np.sqrt(variance + LAYER_NORM_EPSILON)
            for j in range(outputs):
                scale, shift = weights[offset + j], weights[offset + outputs + j]
                normalized = (activations[next_layer, j] - mean) * inverse_std
                activations[next_layer, j] = scale * normalized + shift
            offset += outputs + outputs
        if relu:
            for j in range(outputs):
                activations[next_layer, j] = (
                    np.float32(0) if activations[next_layer, j] < 0 else activations[next_layer, j]
                )
        else:
            for j in range(outputs):
                activations[next_layer, j] = _compute_tanh(activations[next_layer, j])


@njit(error_model="numpy", inline="always")
def _normalize(value: np.float32, mean: np.float32, scale: np.float32) -> np.float32:
    """Standardize and clip one component of an observation. `scale` is 1 / its deviation."""
    limit = np.float32(MAX_NORMALIZED)
    value = (value - mean) * scale
    value = limit if value > limit else value
    return -limit if value < -limit else value


@njit(error_model="numpy")
def forward_rows(
    weights: np.ndarray,
    widths: np.ndarray,
    relu: bool,
    normalizer: np.ndarray,
    observations: np.ndarray,
    layer_norm: bool = False,
) -> np.ndarray:
    """Return the network's outputs, (n, outputs), for `observations` (n, inputs).

    `normalizer` is (2, inputs), the means and then the scales, or (2, 0) for raw observations.
    """
    activations = np.empty((len(widths), widths.max()), np.float32)
    outputs = np.empty((len(observations), widths[-1]), np.float32)
    for row in range(len(observations)):
        for i in range(widths[0]):
            activations[0, i] = observations[row, i]
        for i in range(normalizer.shape[1]):
            activations[0, i] = _normalize(activations[0, i], normalizer[0, i], normalizer[1, i])
        _forward_row(weights, widths, relu, layer_norm, activations)
        for j in range(widths[-1]):
            outputs[row, j] = activations[-1, j]
    return outputs
