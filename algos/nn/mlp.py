"""A float32 multilayer perceptron: its memory layout, initialization, forward and backward passes.

Rows are processed in chunks of CHUNK_ROWS, so that the working arrays stay in the CPU's cache.
Layers are zero-padded to a multiple of LANES. The padding gets no gradient, so it stays zero.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.nn.layer_norm import (
    BIASES,
    SCALES,
    SHIFTS,
    backpropagate_normalization,
    normalize_rows,
)
from ray_experiments.algos.nn.matmul import (
    TILE_ROWS,
    copy_row,
    get_matrix_view,
    multiply,
    transpose,
)
from ray_experiments.algos.nn.simd import (
    LANES,
    Vector,
    clamp,
    create_aligned_zeros,
    full,
    load,
    maximum,
    round_up,
    store,
    sum_lanes,
    where,
)
from ray_experiments.algos.nn.sparse_matmul import (
    create_masks,
    multiply_sparse,
    multiply_transposed_sparse,
)
from ray_experiments.jit import compile_helper, compile_inline, compile_kernel

CHUNK_ROWS = 64  # the maximum number of rows in one pass

# The columns of `MLP.layers`. A layer's matrix lies at START in the flat vector of weights.
START, ROWS, COLUMNS, INPUTS, OUTPUTS = range(5)


class MLP(NamedTuple):
    """A network's weights and working arrays, which `create_mlp` allocates.

    A hidden layer's matrix has a row for each input, and its last row holds the biases. With
    `layer_norm`, the two rows before that hold the scales and the shifts. The output layer is
    narrow, so its matrix has a row for each output instead, and its biases come after it.
    There may be more biases than rows: a Gaussian's log standard deviations are such outputs.
    """

    layers: np.ndarray  # a row for each hidden layer, then one for the output layer
    relu: bool  # otherwise tanh
    layer_norm: bool  # whether each hidden layer is normalized before its activation function
    weights: np.ndarray  # flat
    gradient: np.ndarray  # laid out like the weights
    transposed: np.ndarray  # the hidden layers' matrices, transposed for the backward pass
    activations: np.ndarray  # (layers, CHUNK_ROWS, width): the input of each layer
    activation_gradients: np.ndarray  # of the loss, with respect to `activations`
    normalized: np.ndarray  # for each hidden layer, as `normalize_rows` fills it
    masks: np.ndarray | None  # a working array, if the hidden layers' products skip zeros
    outputs: np.ndarray  # (outputs, CHUNK_ROWS)
    output_gradients: np.ndarray  # of the loss, with respect to `outputs`


def create_mlp(
    inputs: int,
    outputs: int,
    n_layers: int,
    size: int,
    activation: str,
    log_std_count: int = 0,
    layer_norm: bool = False,
    sparse: bool = False,
) -> MLP:
    """Create a network whose weights are all zero, except that `layer_norm`'s scales are one.

    Args:
        inputs, outputs: The widths of its input and of its linear output layer.
        n_layers, size: The number of hidden layers, and the width of each.
        activation: "tanh" or "relu".
        log_std_count: The number of further outputs that have a bias and no weights.
        layer_norm: Whether to normalize each hidden layer before its activation function.
        sparse: Whether products skip the zeros that ReLU leaves. It changes the last bits of layers
            that have more than 64 inputs.
    """
    activations_shape = (n_layers + 1, CHUNK_ROWS, _get_row_stride(round_up(max(inputs, size))))
    layers = []
    start = 0
    for layer in range(n_layers):
        rows = round_up(inputs, TILE_ROWS if layer == 0 else LANES) + (3 if layer_norm else 1)
        columns = _get_row_stride(round_up(size))
        layers.append((start, rows, columns, inputs, size))
        start += rows * columns
        inputs = size
    rows, columns = round_up(outputs, TILE_ROWS), round_up(inputs)
    layers.append((start, rows, columns, inputs, outputs))
    weight_count = start + rows * columns + round_up(outputs + log_std_count)
    network = MLP(
        layers=np.array(layers),
        relu=activation == "relu",
        layer_norm=layer_norm,
        weights=create_aligned_zeros(weight_count),
        gradient=create_aligned_zeros(weight_count),
        transposed=create_aligned_zeros(weight_count),
        activations=create_aligned_zeros(*activations_shape),
        activation_gradients=create_aligned_zeros(*activations_shape),
        normalized=create_aligned_zeros(n_layers * layer_norm, CHUNK_ROWS, round_up(size) + LANES),
        masks=create_masks(activations_shape[2]) if sparse else None,
        outputs=create_aligned_zeros(outputs + log_std_count, CHUNK_ROWS),
        output_gradients=create_aligned_zeros(
            round_up(outputs + log_std_count, TILE_ROWS), CHUNK_ROWS
        ),
    )
    if layer_norm:
        for scales in get_unpadded_views(network, network.weights)[2::4]:
            scales[:] = 1
    return network


def _get_row_stride(width: int) -> int:
    """Return the number of floats to allocate for a row of `width`.

    Rows that are a large power of two apart compete for the same cache sets.
    """
    return width + LANES if width % 128 == 0 else width


def get_unpadded_views(network: MLP, flat: np.ndarray) -> list[np.ndarray]:
    """Return views of each layer's (inputs, outputs) matrix and biases, from first to last.

    `flat` is the network's weights or its gradient. Log standard deviations follow the last biases.
    With `layer_norm`, a hidden layer's scales and shifts follow its biases.
    """
    views = []
    for layer, row in enumerate(network.layers.tolist()):
        stop = row[START] + row[ROWS] * row[COLUMNS]
        matrix = flat[row[START] : stop].reshape(row[ROWS], row[COLUMNS])
        inputs, outputs = row[INPUTS], row[OUTPUTS]
        if layer < len(network.layers) - 1:
            views += [matrix[:inputs, :outputs], matrix[BIASES, :outputs]]
            if network.layer_norm:
                views += [matrix[SCALES, :outputs], matrix[SHIFTS, :outputs]]
        else:
            views += [matrix[:outputs, :inputs].T, flat[stop : stop + len(network.outputs)]]
    return views


def initialize_weights(
    network: MLP, output_gain: float, rng: np.random.Generator, log_std: float = 0.0
) -> None:
    """Set orthogonal weights, with gain √2 in the hidden layers and `output_gain` in the last."""
    views = get_unpadded_views(network, network.weights)
    matrices = [view for view in views if view.ndim == 2]
    for matrix in matrices:
        gain = output_gain if matrix is matrices[-1] else math.sqrt(2)
        wide = matrix if len(matrix) <= len(matrix.T) else matrix.T
        rows = rng.standard_normal(wide.shape)
        _orthonormalize(rows)
        wide[:] = gain * rows
    views[-1][network.layers[-1, OUTPUTS] :] = log_std


def initialize_uniformly(network: MLP, rng: np.random.Generator) -> None:
    """Draw each layer's matrix and biases from ±1 / √inputs, as `torch.nn.Linear` does."""
    for matrix, biases in pairwise(get_unpadded_views(network, network.weights)):
        if matrix.ndim == 2:
            bound = 1 / math.sqrt(len(matrix))
            matrix[:] = rng.uniform(-bound, bound, matrix.shape)
            biases[:] = rng.uniform(-bound, bound, biases.shape)


@compile_kernel
def _orthonormalize(rows: np.ndarray) -> None:
    """Apply Gram-Schmidt in place. Unlike LAPACK's, its result is independent of threads."""
    count, length = rows.shape
    for row in range(count):
        for other in range(row + 1):
            dot_product = 0.0
            for i in range(length):
                dot_product += rows[row, i] * rows[other, i]
            # Subtract the projection on each earlier row, and last scale the row to length 1.
            coefficient = dot_product if other < row else 1 - 1 / math.sqrt(dot_product)
            for i in range(length):
                rows[row, i] -= coefficient * rows[other, i]


@compile_inline
def load_inputs(network: MLP, inputs: np.ndarray, first: int, row_count: int) -> None:
    """Copy `row_count` rows of `inputs` from `first` into the network, ignoring extra columns."""
    activations, input_count = network.activations[0], network.layers[0, INPUTS]
    for row in range(row_count):
        copy_row(inputs, first + row, activations, row, input_count)


@compile_helper
def forward(network: MLP, row_count: int) -> None:
    """Compute `outputs[:, :row_count]` from `activations[0, :row_count]`."""
    layers, activations, outputs = network.layers, network.activations, network.outputs
    last = len(layers) - 1
    last_addend = SHIFTS if network.layer_norm else BIASES

    # Each hidden layer computes activation(inputs @ weights + biases).
    for layer in range(last):
        weights = get_matrix_view(network.weights, layers[layer])
        inputs, width = layers[layer, INPUTS], layers[layer, OUTPUTS]
        layer_outputs = activations[layer + 1]
        multiply_sparse(
            activations[layer], weights, layer_outputs, row_count, inputs, width, network.masks
        )
        if network.layer_norm:
            normalize_rows(layer_outputs, weights, network.normalized[layer], row_count, width)
        for column in range(0, width, LANES):
            biases = load(weights, (len(weights) + last_addend, column))
            for row in range(row_count):
                summed = load(layer_outputs, (row, column)) + biases
                store(
                    layer_outputs,
                    (row, column),
                    maximum(summed, 0) if network.relu else compute_tanh(summed),
                )

    # The output layer is narrower than a vector, so each output is a dot product of its own.
    weights = get_matrix_view(network.weights, layers[last])
    first_bias = layers[last, START] + weights.size
    for output in range(len(outputs)):
        bias = network.weights[first_bias + output]
        if output >= layers[last, OUTPUTS]:  # a log standard deviation, which has no weights
            for row in range(0, row_count, LANES):
                store(outputs, (output, row), full(bias))
            continue
        for row in range(0, row_count, 4):  # Four rows at a time share each load of the weights.
            a = b = c = d = full(0)
            for i in range(0, layers[last, INPUTS], LANES):
                weight = load(weights, (output, i))
                a += weight * load(activations, (last, row, i))
                b += weight * load(activations, (last, row + 1, i))
                c += weight * load(activations, (last, row + 2, i))
                d += weight * load(activations, (last, row + 3, i))
            outputs[output, row], outputs[output, row + 1] = (
                sum_lanes(a) + bias,
                sum_lanes(b) + bias,
            )
            outputs[output, row + 2], outputs[output, row + 3] = (
                sum_lanes(c) + bias,
                sum_lanes(d) + bias,
            )


@compile_helper
def keep_rows(network: MLP, rows: np.ndarray, row_count: int) -> None:
    """Move the hidden layers' ascending `rows[:row_count]` to the first rows.

    `backward` can then skip the other rows of the last forward pass, if it does not `accumulate`.
    """
    for planes in (network.activations[1:], network.normalized):
        for layer in range(len(planes)):
            for row in range(row_count):
                source_row = rows[row]
                for column in range(0, planes.shape[2], LANES):
                    store(planes, (layer, row, column), load(planes, (layer, source_row, column)))


@compile_helper
def backward(network: MLP, row_count: int, accumulate: bool = True) -> None:
    """Backpropagate `output_gradients` through the last forward pass, and add to `gradient`.

    `output_gradients` must be zero from `row_count` to the next multiple of LANES, and
    `transpose_weights` must have run since the weights last changed.

    Args:
        accumulate: If false, `gradient` is left unchanged, which halves the cost. That suffices
            for `compute_input_gradient`.
    """
    layers, activations, gradients = (
        network.layers,
        network.activations,
        network.activation_gradients,
    )
    last = len(layers) - 1
    last_addend = SHIFTS if network.layer_norm else BIASES

    # The output layer: the gradients of its biases, its weights and its inputs.
    output_gradients = network.output_gradients
    inputs, outputs = layers[last, INPUTS], layers[last, OUTPUTS]
    if accumulate:
        gradient = get_matrix_view(network.gradient, layers[last])
        for output in range(len(network.outputs)):
            summed = full(0)
            for row in range(0, row_count, LANES):
                summed += load(output_gradients, (output, row))
                if output >= outputs:  # It has only a bias, so its gradient propagates no further.
                    store(output_gradients, (output, row), full(0))
            network.gradient[layers[last, START] + gradient.size + output] += sum_lanes(summed)
        multiply(output_gradients, activations[last], gradient, outputs, row_count, inputs, True)
    weights = get_matrix_view(network.weights, layers[last])
    multiply(output_gradients.T, weights, gradients[last], row_count, outputs, inputs, False)

    # The same for each hidden layer, after the activation function's derivative.
    for layer in range(last - 1, -1, -1):
        gradient = get_matrix_view(network.gradient, layers[layer])
        inputs, width = layers[layer, INPUTS], layers[layer, OUTPUTS]
        hidden, deltas = activations[layer + 1], gradients[layer + 1]
        for column in range(0, width, LANES):
            bias_gradient = load(gradient, (len(gradient) + last_addend, column))
            for row in range(0, row_count, 2):  # Two rows halve the chain of dependent additions.
                first = _backpropagate_activation(hidden, deltas, row, column, network.relu)
                second = _backpropagate_activation(hidden, deltas, row + 1, column, network.relu)
                bias_gradient += first + second
            if accumulate:
                store(gradient, (len(gradient) + last_addend, column), bias_gradient)
        if network.layer_norm:
            weights = get_matrix_view(network.weights, layers[layer])
            backpropagate_normalization(
                deltas, weights, gradient, network.normalized[layer], row_count, width, accumulate
            )
        if accumulate:
            multiply_transposed_sparse(
                activations[layer], deltas, gradient, inputs, row_count, width, network.masks
            )
        if layer > 0:
            transposed = get_matrix_view(network.transposed, layers[layer])
            rows = row_count + row_count % 2
            multiply_sparse(
                deltas, transposed, gradients[layer], rows, width, inputs, network.masks
            )


@compile_inline
def compute_input_gradient(network: MLP, row: int, index: int) -> np.float32:
    """Return the gradient with respect to input `index` in `row`, after `backward`."""
    layers, gradients = network.layers, network.activation_gradients
    if len(layers) == 1:  # The output layer has already computed it.
        return gradients[0, row, index]
    weights = get_matrix_view(network.weights, layers[0])
    summed = full(0)
    for column in range(0, layers[0, OUTPUTS], LANES):
        summed += load(weights, (index, column)) * load(gradients, (1, row, column))
    return sum_lanes(summed)


@compile_helper
def transpose_weights(network: MLP) -> None:
    """Update `transposed` from the weights, for each hidden layer after the first."""
    layers = network.layers
    for layer in range(1, len(layers) - 1):
        width = layers[layer, OUTPUTS]
        weights = get_matrix_view(network.weights, layers[layer])
        transpose(weights, get_matrix_view(network.transposed, layers[layer]), width, width)


@compile_helper
def _backpropagate_activation(
    activations: np.ndarray, gradients: np.ndarray, row: int, column: int, relu: bool
) -> Vector:
    """Multiply a vector of `gradients` by the activation's derivative in place, and return it."""
    activation, gradient = load(activations, (row, column)), load(gradients, (row, column))
    # LLVM would turn `where(activation > 0, gradient, 0)` into a masked store, which can be slow.
    gradient = gradient * (where(activation > 0, 1, 0) if relu else 1 - activation * activation)
    store(gradients, (row, column), gradient)
    return gradient


@compile_helper
def compute_tanh(x: Vector) -> Vector:
    """Approximate tanh by a rational function, fitted on [−9, 9] with a relative error of 2e-8."""
    x = clamp(x, 9)  # Beyond 9, tanh is 1 in single precision.
    s = x * x
    numerator = 1281274.25 + s * (
        171485.494 + s * (4483.17369 + s * (26.4727457 + s * 0.0171944755))
    )
    denominator = 1281274.25 + s * (598576.76 + s * (33172.4553 + s * (421.672292 + s)))
    return x * numerator / denominator
