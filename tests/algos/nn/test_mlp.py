import ast
import importlib
from itertools import batched
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import algos, jit
from ray_experiments.algos.common.policy import Policy
from ray_experiments.algos.nn.matmul import TILE_DEPTH, multiply
from ray_experiments.algos.nn.mlp import (
    CHUNK_ROWS,
    backward,
    compute_input_gradient,
    compute_tanh,
    create_mlp,
    forward,
    get_unpadded_views,
    transpose_weights,
)
from ray_experiments.algos.nn.simd import load, round_up, store
from ray_experiments.algos.nn.sparse_matmul import (
    BLOCK,
    create_masks,
    multiply_sparse,
    multiply_transposed_sparse,
)
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace

ALGOS_DIRECTORY = Path(algos.__file__).parent
COMPILED_MODULES = [
    f"{package}.{path.stem}"
    for package in ("nn", "common", "ppo", "dqn", "sac")
    for path in sorted((ALGOS_DIRECTORY / package).glob("*.py"))
    if "@compile_" in path.read_text()
]


@numba.njit
def apply_tanh(numbers):
    for i in range(0, len(numbers), 16):
        store(numbers, i, compute_tanh(load(numbers, i)))


@numba.njit
def compute_product(a, b, out, rows, depth, columns, add, tile_depth=TILE_DEPTH):
    multiply(a, b, out, rows, depth, columns, add, tile_depth)


def test_tanh_is_accurate_to_a_few_last_bits():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 7998), np.linspace(0, 10, 8000)])
    numbers = np.float32([*sizes, *-sizes, 0, -0.0, np.inf, -np.inf])
    expected = np.tanh(numbers.astype(float))
    apply_tanh(numbers)
    np.testing.assert_allclose(numbers, expected, rtol=5e-7)


@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 140), st.booleans())
def test_products_are_right_and_each_row_is_computed_alone(rows, depth, columns, add):
    rng = np.random.default_rng(rows)
    a = rng.standard_normal((round_up(rows, 4), depth), np.float32)
    b = rng.standard_normal((depth, round_up(columns)), np.float32)
    start = rng.standard_normal((len(a), b.shape[1]), np.float32)
    out, rolled = start.copy(), np.roll(start, 1, axis=0)
    compute_product(a, b, out, rows, depth, columns, add)
    expected = a.astype(float) @ b + (start if add else 0)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-4)
    compute_product(np.roll(a, 1, axis=0), b, rolled, rows, depth, columns, add)
    np.testing.assert_array_equal(rolled, np.roll(out, 1, axis=0))


@numba.njit
def compute_sparse_products(a, b, c, product, transposed_product, rows, depth, columns, masks):
    multiply_sparse(a, b, product, rows, depth, columns, masks)
    multiply_transposed_sparse(a, c, transposed_product, depth, rows, columns, masks)


@given(st.integers(1, CHUNK_ROWS), st.integers(1, 300), st.integers(1, 140), st.floats(0, 1))
def test_skipping_zeros_changes_no_bit_of_a_product(rows, depth, columns, density):
    rng = np.random.default_rng(rows)
    a = np.zeros((CHUNK_ROWS, round_up(depth)), np.float32)
    a[:, :depth] = rng.standard_normal((len(a), depth)) * (rng.random((len(a), depth)) < density)
    b, c, start = rng.standard_normal((3, max(a.shape), round_up(columns)), np.float32)
    products, expected = np.array([[start, start]] * 2)
    sizes = rows, depth, columns
    compute_sparse_products(a, b, c, *products, *sizes, create_masks(depth))
    compute_product(a, b, expected[0], *sizes, False, BLOCK)
    compute_product(a.T.copy(), c, expected[1], depth, rows, columns, True, BLOCK)
    np.testing.assert_array_equal(products[0, :rows], expected[0, :rows])
    np.testing.assert_array_equal(products[1, :depth], expected[1, :depth])


@numba.njit
def run_both_passes(network, row_count, input_gradients):
    transpose_weights(network)
    forward(network, row_count)
    for accumulate in (True, False):  # The second pass must not add to the gradient.
        backward(network, row_count, accumulate)
    for row, index in np.ndindex(input_gradients.shape):
        input_gradients[row, index] = compute_input_gradient(network, row, index)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(
    ("input_size", "n_layers", "size", "row_count"),
    [(5, 0, 1, 7), (1, 1, 9, 1), (19, 2, 37, 33), (4, 3, 128, CHUNK_ROWS)],
)
def test_outputs_and_gradients_match_pytorch(
    input_size, n_layers, size, row_count, activation, layer_norm
):
    rng = np.random.default_rng(0)
    network = create_mlp(input_size, 3, n_layers, size, activation, layer_norm=layer_norm)
    views = get_unpadded_views(network, network.weights)
    for view in views:
        view[:] = rng.normal(0, 1 / np.sqrt(len(view)), view.shape)
    inputs = rng.standard_normal((row_count, input_size), np.float32)
    output_gradients = rng.standard_normal((row_count, 3), np.float32)
    network.activations[0, :row_count, :input_size] = inputs
    network.output_gradients[:3, :row_count] = output_gradients.T
    input_gradients = np.full_like(inputs, np.nan)
    run_both_passes(network, row_count, input_gradients)

    tensors = [torch.tensor(array.astype(float), requires_grad=True) for array in (inputs, *views)]
    hidden, *parameters = tensors
    for matrix, biases, *affine in batched(parameters[:-2], 4 if layer_norm else 2, strict=True):
        hidden = hidden @ matrix + biases
        if layer_norm:
            hidden = torch.nn.functional.layer_norm(hidden, (size,), *affine)
        hidden = getattr(torch, activation)(hidden)
    outputs = hidden @ parameters[-2] + parameters[-1]
    policy = Policy(
        np.concatenate(views, axis=None),
        ObservationSpace(spaces.Box(-1, 1, (input_size,))),
        ActionSpace(spaces.Discrete(3)),
        n_layers,
        size,
        activation,
        layer_norm=layer_norm,
    )
    for actual in (network.outputs[:, :row_count].T, policy.compute_outputs(inputs)):
        np.testing.assert_allclose(actual, outputs.detach(), rtol=1e-4, atol=1e-5)

    outputs.backward(torch.tensor(output_gradients))
    gradients = [input_gradients, *get_unpadded_views(network, network.gradient)]
    for actual, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(actual, tensor.grad, rtol=1e-4, atol=1e-4)
    assert input_gradients.any()
    assert np.count_nonzero(network.gradient) == sum(map(np.count_nonzero, gradients[1:]))


@pytest.mark.parametrize("name", COMPILED_MODULES)
def test_the_disk_cache_tracks_every_module_that_compiled_code_imports_from(name):
    """An imported constant names no module, so its value must be hashed instead."""
    module = importlib.import_module(f"{algos.__name__}.{name}")
    tracked = jit._find_used_modules(module.__name__)
    constants = jit._describe_constants(module.__name__)
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ray_experiments"):
            for alias in node.names:
                is_tracked = {node.module, f"{node.module}.{alias.name}"} & tracked
                assert is_tracked or alias.name in constants
