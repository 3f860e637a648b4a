"""A multilayer perceptron on tiles: its memory layout, initialisation, forward and backward pass.

Hidden layers are padded with zeros to `width`, a power of two. Padding gets no gradient. A
network's flat weights are one (16, width) matrix, called narrow, and then a (width, width) matrix
for each hidden layer after the first. The narrow matrix packs all the small parameters:

    rows 0-5    the first layer's weights
    rows 6-8    the hidden layers' biases
    rows 9-11   the output layer's weights, transposed
    row 12      the output biases in columns 9-11, and the log standard deviation in column 13

With layer normalisation, a second (16, width) matrix comes last. Its rows 0-2 are the hidden
layers' scales, and its rows 3-5 their shifts.

Inputs, outputs and output gradients are (rows, 16) tiles whose columns match those rows, and input
column 6 is constant 1. One operand then serves the first layer, the output layer and its backward
pass, and one accumulator collects all their gradients.
"""

# Triton extends tuples in unrolled loops, which mypy sees as a change of type.
# mypy: disable-error-code="assignment"

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl

from ray_experiments.algos.gpu.random_numbers import draw_normal
from ray_experiments.algos.gpu.shapes import Shape

FIRST_BIAS = tl.constexpr(6)
FIRST_OUTPUT = tl.constexpr(9)
OUTPUT_BIASES = tl.constexpr(12)
LOG_STD = tl.constexpr(13)
FIRST_SHIFT = tl.constexpr(3)
LAYER_NORM_EPSILON = tl.constexpr(1e-5)
# Triton's interpreter cannot run PTX instructions.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class NetworkSpec:
    """The compile-time constants of the actor and the critic.

    Attributes:
        choice_count: The number of discrete actions, or 0 for one Gaussian action.
        half_precision: Whether products take float16 operands, and not float32 ones, which tensor
            cores truncate to TF32. Accumulators and stored weights are always float32.
    """

    observation_size: int
    choice_count: int
    layer_count: int
    width: int
    relu: bool
    layer_norm: bool
    half_precision: bool

    @property
    def output_count(self) -> int:
        """The actor's."""
        return self.choice_count or 1

    @property
    def first_scale_row(self) -> int:
        """The row at which layer normalisation's parameters start."""
        return 16 + max(self.layer_count - 1, 0) * self.width

    @property
    def weight_count(self) -> int:
        """The padded size of one network."""
        return (self.first_scale_row + (16 if self.layer_norm else 0)) * self.width

    @property
    def dtype(self) -> tl.dtype:
        return tl.float16 if self.half_precision else tl.float32


def get_network_spec(shape: Shape, half_precision: bool = True) -> NetworkSpec:
    task, width = shape.task, shape.width
    layers = (shape.n_layers, width, shape.activation == "relu", shape.layer_norm)
    return NetworkSpec(task.observation_size, task.choice_count, *layers, half_precision)


def get_layer_indices(shape: Shape, is_actor: bool) -> list[list[np.ndarray]]:
    """Each layer's parameters, as indices into a network's flat weights.

    A layer has an (inputs, outputs) matrix and biases, and with `layer_norm` a hidden layer then
    has scales and shifts. A log standard deviation follows the last biases.
    """
    spec = get_network_spec(shape)
    rows = np.arange(spec.weight_count).reshape(-1, spec.width)
    indices, input_count = [], spec.observation_size
    for layer in range(shape.n_layers):
        matrix = rows[16 + (layer - 1) * spec.width :] if layer else rows
        parts = [matrix[:input_count], rows[FIRST_BIAS.value + layer]]
        if shape.layer_norm:
            scale_row = spec.first_scale_row + layer
            parts += [rows[scale_row], rows[scale_row + FIRST_SHIFT.value]]
        indices.append([part[..., : shape.size] for part in parts])
        input_count = shape.size
    outputs = [FIRST_OUTPUT.value + index for index in range(spec.output_count if is_actor else 1)]
    log_stds = [LOG_STD.value] if is_actor and not spec.choice_count else []
    biases = rows[OUTPUT_BIASES.value, outputs + log_stds]
    return [*indices, [rows[outputs, :input_count].T, biases]]


def get_weight_indices(shape: Shape, is_actor: bool) -> list[np.ndarray]:
    """The parts of `get_layer_indices`, in the order of `Policy.vector`."""
    return [part for layer in get_layer_indices(shape, is_actor) for part in layer]


@triton.jit(do_not_specialize=["row_count", "column_count", "weight_stride"])
def initialize_orthogonal(
    weights: tl.tensor,
    keys: tl.tensor,
    indices: tl.tensor,
    row_count: tl.int32,
    column_count: tl.int32,
    weight_stride: tl.int32,
    gain: tl.float32,
    WIDTH: tl.constexpr,
) -> None:
    """Write random orthonormal rows times `gain` to each run's `weights[indices]`.

    `indices` is (row_count, column_count), with no more rows than columns.
    """
    run = tl.program_id(0).to(tl.int64)
    rows, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = rows * column_count + columns
    mask = (rows < row_count) & (columns < column_count)
    matrix = tl.where(mask, draw_normal(tl.load(keys + run), offsets), 0.0)
    for row in range(row_count):  # the modified Gram-Schmidt process
        vector = tl.sum(tl.where(rows == row, matrix, 0.0), 0)
        vector = (vector / tl.sqrt(tl.sum(vector * vector, 0)))[None, :]
        remainder = matrix - tl.sum(matrix * vector, 1)[:, None] * vector
        matrix = tl.where(rows == row, vector, tl.where(rows > row, remainder, matrix))
    tl.store(weights + run * weight_stride + tl.load(indices + offsets, mask), gain * matrix, mask)


@triton.jit
def select_column(tile: tl.tensor, column: tl.constexpr) -> tl.tensor:
    """Column `column` of a (rows, 16) tile, as a vector."""
    return tl.sum(tl.where(tl.arange(0, 16)[None, :] == column, tile, 0.0), 1)


@triton.jit
def _get_square_offsets(layer: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    units = tl.arange(0, WIDTH)
    return (16 + (layer - 1) * WIDTH + units[:, None]) * WIDTH + units[None, :]


@triton.jit
def load_network(
    weights: tl.tensor, size: tl.tensor, spec: tl.constexpr, RELOAD: tl.constexpr = False
) -> tl.tuple:
    """Return the matrices (narrow first), the biases (output biases first), `weights` and `size`.

    `size` is a hidden layer's without padding. Item `layer` of the matrices and of the biases
    belongs to hidden layer `layer`, for all but the first layer. With RELOAD or float32 operands,
    square matrices stay pointers, and are loaded for each product. That saves shared memory.
    """
    columns, units = tl.arange(0, 16), tl.arange(0, spec.width)
    matrices = (tl.load(weights + columns[:, None] * spec.width + units[None, :]).to(spec.dtype),)
    biases = (tl.load(weights + OUTPUT_BIASES * spec.width + columns),)
    for layer in tl.static_range(1, tl.constexpr(spec.layer_count)):
        if spec.half_precision and not RELOAD:
            matrices += (tl.load(weights + _get_square_offsets(layer, spec.width)).to(spec.dtype),)
        else:
            matrices += (weights,)
        biases += (tl.load(weights + (FIRST_BIAS + layer) * spec.width + units),)
    return matrices, biases, weights, size


@triton.jit
def _get_matrix(matrices: tl.tuple, layer: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    matrix = matrices[layer]
    if matrix.dtype.is_ptr():
        tl.debug_barrier()  # This stops the compiler from merging or hoisting the load.
        matrix = tl.load(matrix + _get_square_offsets(layer, spec.width)).to(spec.dtype)
    return matrix


@triton.jit
def _load_norm_row(weights: tl.tensor, row: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Row `row` of layer normalisation's matrix, as a (1, width) tile."""
    units = tl.arange(0, spec.width)[None, :]
    return tl.load(weights + (spec.first_scale_row + row) * spec.width + units)


@triton.jit
def _subtract_mean(tile: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Centre each row on its first `size` units. The others must be zero, and stay so."""
    centered = tile - (tl.sum(tile, 1) / size)[:, None]
    return tl.where(tl.arange(0, tile.shape[1])[None, :] < size, centered, 0.0)


@triton.jit
def _add_row_sums(accumulator: tl.tensor, tile: tl.tensor, column: tl.constexpr) -> tl.tensor:
    """Add the sum of `tile`'s rows to column `column` of a (width, 16) accumulator.

    A product with a column of ones is faster than a sum over rows, which spans warps.
    """
    ones = (tl.arange(0, 16)[None, :] == column).to(tile.dtype)
    return tl.dot(tl.trans(tile), tl.broadcast_to(ones, (tile.shape[0], 16)), accumulator)


@triton.jit
def _apply_activation(sums: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.relu:
        # NaN must propagate, because that is how an overflow is detected.
        activations = tl.maximum(sums, 0.0, tl.PropagateNan.ALL)
    elif spec.half_precision and not IS_INTERPRETED:
        activations = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1
        )
    else:
        activations = 1 - 2 / (1 + tl.exp(2 * sums))
    return activations.to(spec.dtype)


@triton.jit
def run_forward(network: tl.tuple, inputs: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Return the outputs, and the cache for `run_backward`. Other columns of tiles are ignored.

    The cache holds the input of every layer, and each normalised layer's standardised sums with the
    inverse of their standard deviation.
    """
    matrices, biases, weights, size = network
    columns = tl.arange(0, 16)[None, :]
    inputs = tl.where(columns < spec.observation_size, inputs, 0.0)
    if spec.layer_count > 0:
        inputs = tl.where(columns == FIRST_BIAS, 1.0, inputs)
    activations, norms = (inputs.to(spec.dtype),), ()
    for layer in tl.static_range(tl.constexpr(spec.layer_count)):
        sums = tl.dot(activations[layer], _get_matrix(matrices, layer, spec))
        if layer > 0:
            sums += biases[layer][None, :]
        if spec.layer_norm:
            centered = _subtract_mean(sums, size)
            variance = tl.sum(centered * centered, 1) / size
            inverse_std = tl.rsqrt(variance + LAYER_NORM_EPSILON)[:, None]
            standardized = centered * inverse_std
            norms += ((standardized.to(spec.dtype), inverse_std),)
            sums = standardized * _load_norm_row(weights, layer, spec)
            sums += _load_norm_row(weights, FIRST_SHIFT + layer, spec)
        activations += (_apply_activation(sums, spec),)
    outputs = tl.dot(activations[spec.layer_count], tl.trans(matrices[0]))
    return outputs + biases[0][None, :], (activations, norms)


@triton.jit
def create_gradients(spec: tl.constexpr) -> tl.tuple:
    """Zero accumulators for a network's matrices. Those of 16 rows are transposed."""
    gradients = (tl.full([spec.width, 16], 0, tl.float32),)
    for _ in tl.static_range(1, tl.constexpr(spec.layer_count)):
        gradients += (tl.full([spec.width, spec.width], 0, tl.float32),)
    if spec.layer_norm:
        gradients += (tl.full([spec.width, 16], 0, tl.float32),)
    return gradients


@triton.jit
def run_backward(
    network: tl.tuple,
    cache: tl.tuple,
    output_gradients: tl.tensor,
    gradients: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """Return `gradients` plus those of these rows. Only output columns may be non-zero."""
    matrices, _, weights, size = network
    activations, norms = cache
    delta = output_gradients.to(spec.dtype)
    narrow = tl.dot(tl.trans(activations[spec.layer_count]), delta, gradients[0])
    squares = ()
    if spec.layer_norm:
        affine = gradients[spec.layer_count]
    if spec.layer_count > 0:
        upstream = tl.dot(delta, matrices[0])
    for layer in tl.static_range(spec.layer_count - 1, -1, -1):
        activation = activations[layer + 1]
        if spec.relu:
            delta = upstream.to(spec.dtype) * (activation > 0).to(spec.dtype)
        else:
            delta = upstream.to(spec.dtype) * (1 - activation * activation)
        if spec.layer_norm:
            standardized, inverse_std = norms[layer]
            affine = _add_row_sums(affine, delta * standardized, layer)
            affine = _add_row_sums(affine, delta, FIRST_SHIFT + layer)
            scaled = delta * _load_norm_row(weights, layer, spec)
            projection = (tl.sum(scaled * standardized, 1) / size)[:, None]
            scaled = _subtract_mean(scaled, size) - projection * standardized
            delta = (inverse_std * scaled).to(spec.dtype)
        if layer == 0:
            narrow = tl.dot(tl.trans(delta), activations[0], narrow)
        else:
            narrow = _add_row_sums(narrow, delta, FIRST_BIAS + layer)
            square = tl.dot(tl.trans(activations[layer]), delta, gradients[layer])
            squares = (square,) + squares  # noqa: RUF005 - Triton cannot unpack into a tuple
            upstream = tl.dot(delta, tl.trans(_get_matrix(matrices, layer, spec)))
    if spec.layer_norm:
        squares += (affine,)
    return (narrow,) + squares  # noqa: RUF005


@triton.jit
def store_gradients(
    destination: tl.tensor,
    gradients: tl.tuple,
    scale: tl.tensor,
    output_bias_gradients: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Store `scale * gradients` and `output_bias_gradients`. Return their squared norm."""
    columns, units = tl.arange(0, 16), tl.arange(0, spec.width)
    tl.store(destination + OUTPUT_BIASES * spec.width + columns, output_bias_gradients)
    narrow = scale * gradients[0]
    offsets = units[:, None] + columns[None, :] * spec.width
    tl.store(destination + offsets, narrow, columns[None, :] < OUTPUT_BIASES)
    squares = tl.sum(narrow * narrow, 1)
    for layer in tl.static_range(1, tl.constexpr(spec.layer_count)):
        gradient = scale * gradients[layer]
        tl.store(destination + _get_square_offsets(layer, spec.width), gradient)
        squares += tl.sum(gradient * gradient, 1)
    if spec.layer_norm:
        affine = scale * gradients[spec.layer_count]
        tl.store(destination + spec.first_scale_row * spec.width + offsets, affine)
        squares += tl.sum(affine * affine, 1)
    return tl.sum(squares, 0) + tl.sum(output_bias_gradients * output_bias_gradients, 0)
