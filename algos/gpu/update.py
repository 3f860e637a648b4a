"""One PPO update: one program takes a run through all its epochs and minibatches.

The loss is that of `ppo/update.py`. A minibatch goes through a network in blocks of rows, and its
gradient stays in registers until the last block.
"""

import math

import triton
import triton.language as tl

from ray_experiments.algos.gpu.buffers import (
    ACTION,
    ADVANTAGE,
    FIRST_UPDATE_COLUMN,
    IS_FINITE,
    LOG_PROBABILITY,
    LOG_ROW_SIZE,
    VALUE,
    Batch,
    Parameters,
    State,
)
from ray_experiments.algos.gpu.network import (
    FIRST_OUTPUT,
    LOG_STD,
    OUTPUT_BIASES,
    create_gradients,
    load_network,
    run_backward,
    run_forward,
    select_column,
    store_gradients,
)
from ray_experiments.algos.gpu.random_numbers import INVERSE_RANGE, draw_integer
from ray_experiments.algos.gpu.rollout import LOG_SQRT_TWO_PI
from ray_experiments.algos.gpu.statistics import INFINITY

BETA_1, BETA_2 = tl.constexpr(0.9), tl.constexpr(0.999)
LOG_BETA_1, LOG_BETA_2 = tl.constexpr(math.log(0.9)), tl.constexpr(math.log(0.999))
KL_MARGIN = tl.constexpr(1.5)  # times `target_kl`, as in Stable-Baselines3

# Output gradients are scaled to about this magnitude, which is far from both limits of float16.
GRADIENT_MAGNITUDE = tl.constexpr(16.0)

# A loss function returns a (rows, 16) tile of terms: the derivatives of each row's loss in the
# columns of the outputs and of LOG_STD, and the log's PPO_UPDATE_COLUMNS in these.
POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION = (tl.constexpr(n) for n in range(5))


@triton.jit(do_not_specialize=["run_count", "env_count", "step_count", "epochs", "iteration"])
def shuffle_rows(
    run_indices: tl.tensor,
    shuffle_keys: tl.tensor,
    order: tl.tensor,
    run_count: tl.int32,
    env_count: tl.int32,
    step_count: tl.int32,
    epochs: tl.int32,
    iteration: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `order` with the CPU learner's Fisher-Yates permutations, one thread for each.

    BLOCK must equal the number of threads, so that each thread reads only its own writes.
    """
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = indices // epochs < run_count
    runs, epoch = tl.load(run_indices + indices // epochs, mask, 0), indices % epochs
    keys = draw_integer(tl.load(shuffle_keys + runs) + iteration, epoch)
    permutations = order + indices * env_count * step_count
    for env in range(env_count):
        for step in range(step_count):
            index = tl.cast(env * step_count + step, tl.int32)
            uniform = draw_integer(keys, index).to(tl.float64) * INVERSE_RANGE
            other = (uniform * (index + 1)).to(tl.int32)
            tl.store(permutations + index, tl.load(permutations + other, mask), mask)
            tl.store(permutations + other, step * env_count + env, mask)


@triton.jit
def _compute_policy_terms(
    outputs: tl.tensor, samples: tl.tensor, settings: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    advantage_shift, advantage_scale, clip, entropy_coef, log_std = settings
    columns = tl.arange(0, 16)[None, :]
    actions = select_column(samples, ACTION)
    if spec.choice_count > 0:
        is_choice = (columns >= FIRST_OUTPUT) & (columns < FIRST_OUTPUT + spec.choice_count)
        logits = outputs - tl.max(tl.where(is_choice, outputs, -INFINITY), 1)[:, None]
        weights = tl.where(is_choice, tl.exp(logits), 0.0)
        total = tl.sum(weights, 1)
        probabilities = weights * (1 / total)[:, None]
        log_policy = tl.where(is_choice, logits - tl.log(total)[:, None], 0.0)
        is_chosen = (columns - FIRST_OUTPUT).to(tl.float32) == actions[:, None]
        log_probabilities = tl.sum(tl.where(is_chosen, log_policy, 0.0), 1)
        entropy = -tl.sum(probabilities * log_policy, 1)[:, None]
        log_probability_gradients = is_chosen.to(tl.float32) - probabilities
        entropy_gradients = -probabilities * (log_policy + entropy)
    else:
        precision = tl.exp(-log_std)
        z = (actions - select_column(outputs, FIRST_OUTPUT)) * precision
        log_probabilities = -0.5 * z * z - log_std - LOG_SQRT_TWO_PI
        entropy = 0.5 + log_std + LOG_SQRT_TWO_PI
        log_probability_gradients = tl.where(
            columns == FIRST_OUTPUT,
            (z * precision)[:, None],
            tl.where(columns == LOG_STD, (z * z - 1)[:, None], 0.0),
        )
        entropy_gradients = (columns == LOG_STD).to(tl.float32)

    advantages = (select_column(samples, ADVANTAGE) - advantage_shift) * advantage_scale
    log_ratio = log_probabilities - select_column(samples, LOG_PROBABILITY)
    ratio = tl.exp(log_ratio)
    unclipped = ratio * advantages
    clipped = tl.minimum(tl.maximum(ratio, 1 - clip), 1 + clip) * advantages
    is_clipped = clipped < unclipped  # The surrogate then does not depend on the policy.
    terms = -tl.where(is_clipped, 0.0, unclipped)[:, None] * log_probability_gradients
    terms -= entropy_coef * entropy_gradients
    surrogate = tl.where(is_clipped, clipped, unclipped)
    terms = tl.where(columns == POLICY_LOSS, -surrogate[:, None], terms)
    terms = tl.where(columns == ENTROPY, entropy, terms)
    terms = tl.where(columns == APPROX_KL, (ratio - 1 - log_ratio)[:, None], terms)
    is_beyond_clip = (tl.abs(ratio - 1) > clip).to(tl.float32)
    return tl.where(columns == CLIP_FRACTION, is_beyond_clip[:, None], terms)


@triton.jit
def _compute_value_terms(
    outputs: tl.tensor, samples: tl.tensor, settings: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    clip, value_coef = settings
    columns = tl.arange(0, 16)[None, :]
    advantages = select_column(samples, ADVANTAGE)
    # The target is the old value plus the advantage.
    change = select_column(outputs, FIRST_OUTPUT) - select_column(samples, VALUE)
    error = change - advantages
    clipped_error = tl.minimum(tl.maximum(change, -clip), clip) - advantages
    is_clipped = tl.abs(clipped_error) > tl.abs(error)
    gradients = tl.where(is_clipped, 0.0, 2 * value_coef * error)
    error = tl.where(is_clipped, clipped_error, error)
    terms = tl.where(columns == FIRST_OUTPUT, gradients[:, None], 0.0)
    return tl.where(columns == VALUE_LOSS, (error * error)[:, None], terms)


@triton.jit
def _compute_gradients(
    weights: tl.tensor,
    layer_size: tl.tensor,
    destination: tl.tensor,
    minibatch: tl.tuple,
    compute_terms: tl.constexpr,
    settings: tl.tuple,
    magnitude: tl.tensor,
    spec: tl.constexpr,
    BLOCK: tl.constexpr,
    RELOAD: tl.constexpr,
) -> tl.tuple:
    """Store one network's gradient. Return its squared norm, and the mean of the loss's terms.

    Args:
        minibatch: Pointers to the run's samples and to the minibatch's row indices, and its size.
        settings: Passed to `compute_terms`.
        magnitude: The expected size of a row's output gradient, which sets the loss scale.
    """
    all_samples, order, size = minibatch
    columns = tl.arange(0, 16)
    is_output = (columns >= FIRST_OUTPUT) & (columns < OUTPUT_BIASES)
    loss_scale = GRADIENT_MAGNITUDE / (magnitude + 1e-20)
    network = load_network(weights, layer_size, spec, RELOAD)
    gradients = create_gradients(spec)
    term_sums = tl.full([BLOCK, 16], 0, tl.float32)
    for start in range(0, size, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        rows = tl.load(order + tl.minimum(indices, size - 1))
        samples = tl.load(all_samples + rows[:, None] * 16 + columns[None, :])
        outputs, cache = run_forward(network, samples, spec)
        terms = compute_terms(outputs, samples, settings, spec)
        terms = tl.where(indices[:, None] < size, terms, 0.0)
        term_sums += terms
        output_gradients = tl.where(is_output[None, :], loss_scale * terms, 0.0)
        gradients = run_backward(network, cache, output_gradients, gradients, spec)
    means = tl.sum(term_sums, 0) / size
    bias_gradients = tl.where(columns >= FIRST_OUTPUT, means, 0.0)
    scale = 1 / (loss_scale * size)
    return store_gradients(destination, gradients, scale, bias_gradients, spec), means


@triton.jit
def _compute_advantage_moments(minibatch: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """The mean and the sample standard deviation of the minibatch's advantages."""
    all_samples, order, size = minibatch
    # Deviations from one sample avoid the cancellation in the one-pass formula.
    pivot = tl.load(all_samples + tl.load(order) * 16 + ADVANTAGE)
    sums, squares = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for start in range(0, size, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        rows = tl.load(order + tl.where(indices < size, indices, 0))
        deviations = tl.load(all_samples + rows * 16 + ADVANTAGE) - pivot
        sums += deviations
        squares += deviations * deviations
    total, total_squares = tl.split(tl.sum(tl.join(sums, squares), 0))
    variance = (total_squares - total * (total / size)) / tl.maximum(size - 1, 1)
    return pivot + total / size, tl.sqrt(tl.maximum(variance, 0.0))


@triton.jit
def _apply_adam(
    pointers: tl.tuple,
    gradient_scale: tl.tensor,
    learning_rates: tl.tuple,
    epsilon: tl.tensor,
    step: tl.tensor,
    WEIGHT_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Step number `step` of Adam, counted from 1, for the actor and the critic."""
    weights, gradients, first_moments, second_moments = pointers
    first_correction = 1 / (1 - tl.exp(step * LOG_BETA_1))
    second_correction = 1 / (1 - tl.exp(step * LOG_BETA_2))
    for start in range(0, 2 * WEIGHT_COUNT, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < 2 * WEIGHT_COUNT
        weight = tl.load(weights + offsets, mask)
        gradient = gradient_scale * tl.load(gradients + offsets, mask)
        first = BETA_1 * tl.load(first_moments + offsets, mask) + (1 - BETA_1) * gradient
        second = BETA_2 * tl.load(second_moments + offsets, mask)
        second += (1 - BETA_2) * gradient * gradient
        rate = tl.where(offsets < WEIGHT_COUNT, learning_rates[0], learning_rates[1])
        denominator = tl.sqrt(second * second_correction) + epsilon
        tl.store(weights + offsets, weight - rate * first_correction * first / denominator, mask)
        tl.store(first_moments + offsets, first, mask)
        tl.store(second_moments + offsets, second, mask)


@triton.jit(do_not_specialize=["row_count", "max_epochs"])
def update_networks(
    run_indices: tl.tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
    row_count: tl.int32,
    max_epochs: tl.int32,
    annealing_factor: tl.float32,
    spec: tl.constexpr,
    BLOCK: tl.constexpr,
    RELOAD: tl.constexpr,
    ADAM_BLOCK: tl.constexpr,
) -> None:
    """Update both networks, and fill the log's PPO_UPDATE_COLUMNS and IS_FINITE.

    Args:
        max_epochs: The number of permutations that `batch.order` holds for each run.
        annealing_factor: Multiplies the learning rates of runs that have `anneal`.
    """
    run = tl.load(run_indices + tl.program_id(0))
    offset = run * 2 * spec.weight_count
    position = tl.program_id(0).to(tl.int64)
    weights, gradients = state.weights + offset, batch.gradients + position * 2 * spec.weight_count
    samples = batch.samples + position * row_count * 16
    layer_size, clip = tl.load(parameters.size + run), tl.load(parameters.clip + run)
    value_clip = tl.where(tl.load(parameters.clip_value + run) != 0, clip, INFINITY)
    entropy_coef = tl.load(parameters.entropy + run)
    value_coef = tl.load(parameters.value_coef + run)
    max_grad_norm = tl.load(parameters.max_grad_norm + run)
    normalize_advantages = tl.load(parameters.normalize_advantages + run) != 0
    rate_factor = tl.where(tl.load(parameters.anneal + run) != 0, annealing_factor, 1.0)
    learning_rates = (
        rate_factor * tl.load(parameters.learning_rate + run),
        rate_factor * tl.load(parameters.critic_learning_rate + run),
    )

    minibatch_size = tl.load(parameters.minibatch_size + run)
    minibatch_count = (row_count - 1) // minibatch_size + 1
    adam_steps = tl.load(state.adam_steps + run)
    columns = tl.arange(0, 16)
    statistics = tl.full([16], 0, tl.float32)
    index, stop_index = tl.cast(0, tl.int32), tl.load(parameters.epochs + run) * minibatch_count
    while index < stop_index:
        start = index % minibatch_count * minibatch_size
        size = tl.minimum(minibatch_size, row_count - start)
        order = batch.order + (position * max_epochs + index // minibatch_count) * row_count + start
        minibatch = (samples, order, size)
        mean, std = _compute_advantage_moments(minibatch, 128)
        is_normalized = normalize_advantages & (size > 1)
        shift = tl.where(is_normalized, mean, 0.0)
        scale = tl.where(is_normalized, 1 / (std + 1e-8), 1.0)
        advantage_magnitude = 1 + tl.abs(mean) + std

        log_std = tl.load(weights + OUTPUT_BIASES * spec.width + LOG_STD)  # 0 for discrete actions
        magnitude = tl.where(is_normalized, 1.0, advantage_magnitude) * tl.exp(-log_std)
        actor_squares, actor_means = _compute_gradients(
            weights,
            layer_size,
            gradients,
            minibatch,
            _compute_policy_terms,
            (shift, scale, clip, entropy_coef, log_std),
            magnitude + entropy_coef,
            spec,
            BLOCK,
            RELOAD,
        )
        critic_squares, critic_means = _compute_gradients(
            weights + spec.weight_count,
            layer_size,
            gradients + spec.weight_count,
            minibatch,
            _compute_value_terms,
            (value_clip, value_coef),
            2 * value_coef * advantage_magnitude,
            spec,
            BLOCK,
            RELOAD,
        )
        statistics += actor_means + critic_means
        index += 1

        approx_kl = tl.sum(tl.where(columns == APPROX_KL, actor_means, 0.0), 0)
        norm_ratio = max_grad_norm / (tl.sqrt(actor_squares + critic_squares) + 1e-6)
        tl.debug_barrier()  # Adam assigns weights to threads in another way than the products do.
        if approx_kl > KL_MARGIN * tl.load(parameters.target_kl + run):
            stop_index = index
        else:
            adam_steps += 1
            _apply_adam(
                (weights, gradients, state.first_moments + offset, state.second_moments + offset),
                tl.where(norm_ratio < 1, norm_ratio, 1.0),
                learning_rates,
                tl.load(parameters.adam_epsilon + run),
                adam_steps.to(tl.float32),
                spec.weight_count,
                ADAM_BLOCK,
            )
        tl.debug_barrier()

    tl.store(state.adam_steps + run, adam_steps)
    squares = tl.full([ADAM_BLOCK], 0, tl.float32)
    for start in range(0, 2 * spec.weight_count, ADAM_BLOCK):
        offsets = start + tl.arange(0, ADAM_BLOCK)
        weight = tl.load(weights + offsets, offsets < 2 * spec.weight_count, 0.0)
        squares += weight * weight
    statistics = tl.where(columns <= CLIP_FRACTION, statistics / index, 0.0)
    is_finite = tl.sum(squares, 0) + tl.sum(tl.abs(statistics), 0) < INFINITY
    log_row = state.log_row + run * LOG_ROW_SIZE
    tl.store(log_row + FIRST_UPDATE_COLUMN + columns, statistics, columns <= CLIP_FRACTION)
    tl.store(log_row + IS_FINITE, is_finite.to(tl.float64))
