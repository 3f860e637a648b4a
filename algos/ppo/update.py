"""PPO's update: several epochs over a batch, with one Adam step for each minibatch, on

    loss = mean(−min(ratio · A, clip(ratio, 1 ± clip) · A) − entropy · H + value_coef · (V − R)²)

where ratio = π(a | s) / π_old(a | s), A is the advantage, H the policy's entropy, and R the return.
This is equation 9 of Schulman et al. (arXiv 1707.06347), with the sign changed.
"""

import math
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.columns import PPO_UPDATE_COLUMNS
from ray_experiments.algos.nn.adam import apply_adam_step, compute_squared_norm
from ray_experiments.algos.nn.distributions import (
    ENTROPY,
    LOG_PROBABILITY,
    evaluate_categorical,
    evaluate_gaussian,
)
from ray_experiments.algos.nn.mlp import CHUNK_ROWS, MLP, backward, forward, transpose_weights
from ray_experiments.algos.nn.rng import draw_integer, fill_permutation
from ray_experiments.algos.nn.simd import (
    LANES,
    absolute,
    create_aligned_zeros,
    exp,
    load,
    maximum,
    minimum,
    store,
    sum_lanes,
    where,
)
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.envs.control.spaces import ActionSpace
from ray_experiments.jit import compile_helper, compile_kernel

# The rows of `MinibatchChunk.samples`. SAMPLE_WEIGHT is 1 / the minibatch size, or 0 for padding.
OLD_LOG_PROBABILITY, ADVANTAGE, OLD_VALUE, RETURN, SAMPLE_WEIGHT = range(5)

# The entries of `statistics`, which are logged as `PPO_UPDATE_COLUMNS`.
POLICY_LOSS, VALUE_LOSS, MEAN_ENTROPY, APPROX_KL, CLIP_FRACTION = range(5)

KL_MARGIN = 1.5  # times `target_kl`, as in Stable-Baselines3


class MinibatchChunk(NamedTuple):
    """Up to CHUNK_ROWS samples of a minibatch, one in each column."""

    samples: np.ndarray  # (5, CHUNK_ROWS)
    actions: np.ndarray  # (parts of an action, CHUNK_ROWS)
    derivatives: np.ndarray  # (2, the actor's outputs, CHUNK_ROWS), see `nn.distributions`


class TrainingSamples(NamedTuple):
    """The training data of an update, with a row for each step of the batch."""

    observations: np.ndarray
    actions: np.ndarray
    log_probabilities: np.ndarray  # under the policy that chose the actions
    values: np.ndarray  # before the update
    advantages: np.ndarray


class PPOOptimizer(NamedTuple):
    """The settings of an update (see `PPOConfig`), Adam's moments, and working arrays."""

    epochs: int
    minibatch_size: int
    actor_rate: float
    critic_rate: float
    clip: float
    value_clip: float  # infinite if values are not clipped
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    max_kl: float  # infinite if updates never end early
    adam_epsilon: float
    normalize_advantages: bool
    choices: np.ndarray  # `ActionSpace.choices`, which is empty for Gaussian actions
    actor_moments: np.ndarray
    critic_moments: np.ndarray
    skipped_steps: np.ndarray  # one number: the Adam steps that `max_kl` has cut from all updates
    order: np.ndarray  # the batch's rows, as shuffled for the current epoch
    chunk: MinibatchChunk
    statistics: np.ndarray  # PPO_UPDATE_COLUMNS, as means over the last update's minibatches


def create_optimizer(
    config: PPOConfig, actions: ActionSpace, actor: MLP, critic: MLP
) -> PPOOptimizer:
    return PPOOptimizer(
        epochs=config.epochs,
        minibatch_size=config.minibatch_size,
        actor_rate=config.learning_rate,
        critic_rate=config.critic_learning_rate or config.learning_rate,
        clip=config.clip,
        value_clip=config.clip if config.clip_value else math.inf,
        entropy_coef=config.entropy,
        value_coef=config.value_coef,
        max_grad_norm=config.max_grad_norm,
        max_kl=KL_MARGIN * config.target_kl if config.target_kl else math.inf,
        adam_epsilon=config.adam_epsilon,
        normalize_advantages=config.normalize_advantages,
        choices=actions.choices.copy(),
        actor_moments=create_aligned_zeros(2, len(actor.weights)),
        critic_moments=create_aligned_zeros(2, len(critic.weights)),
        skipped_steps=np.zeros(1, np.int64),
        order=np.zeros(config.steps_per_iteration, np.int64),
        chunk=MinibatchChunk(
            samples=create_aligned_zeros(5, CHUNK_ROWS),
            actions=create_aligned_zeros(actions.columns, CHUNK_ROWS),
            derivatives=create_aligned_zeros(2, len(actor.outputs), CHUNK_ROWS),
        ),
        statistics=np.full(len(PPO_UPDATE_COLUMNS), math.nan),
    )


@compile_kernel
def update_networks(
    actor: MLP,
    critic: MLP,
    samples: TrainingSamples,
    optimizer: PPOOptimizer,
    step: int,
    rate_factor: float,
    key: int,
) -> bool:
    """Update both networks. Return whether their weights and the losses are finite.

    Args:
        step: The number of Adam steps before this update, including skipped ones.
        rate_factor: Multiplies both learning rates.
        key: Seeds the shuffles.
    """
    order, statistics = optimizer.order[: len(samples.advantages)], optimizer.statistics
    for i in range(len(statistics)):
        statistics[i] = 0
    planned_count = optimizer.epochs * len(range(0, len(order), optimizer.minibatch_size))
    step -= optimizer.skipped_steps[0]
    minibatch_count, has_stopped = 0, False
    for epoch in range(optimizer.epochs):
        fill_permutation(order, draw_integer(key, epoch))
        for start in range(0, len(order), optimizer.minibatch_size):
            minibatch = order[start : start + optimizer.minibatch_size]
            previous_kl_sum = statistics[APPROX_KL]
            _accumulate_gradients(actor, critic, samples, optimizer, minibatch)
            minibatch_count += 1
            has_stopped = statistics[APPROX_KL] - previous_kl_sum > optimizer.max_kl
            if has_stopped:
                break
            step += 1
            _apply_gradients(actor, critic, optimizer, step, rate_factor)
        if has_stopped:  # The last minibatch counts in the statistics, but takes no step.
            optimizer.skipped_steps[0] += planned_count - minibatch_count + 1
            for gradient in (actor.gradient, critic.gradient):
                for i in range(len(gradient)):
                    gradient[i] = 0
            break

    finite = math.isfinite(
        compute_squared_norm(actor.weights) + compute_squared_norm(critic.weights)
    )
    for i in range(len(statistics)):
        statistics[i] /= minibatch_count
        finite &= math.isfinite(statistics[i])
    return finite


@compile_helper
def _apply_gradients(
    actor: MLP, critic: MLP, optimizer: PPOOptimizer, step: int, rate_factor: float
) -> None:
    """Clip the gradient of both networks, and take Adam's step number `step`."""
    norm = math.sqrt(compute_squared_norm(actor.gradient) + compute_squared_norm(critic.gradient))
    scale, epsilon = min(1.0, optimizer.max_grad_norm / (norm + 1e-6)), optimizer.adam_epsilon
    rate, moments = rate_factor * optimizer.actor_rate, optimizer.actor_moments
    apply_adam_step(actor.weights, actor.gradient, moments, step, rate, scale, epsilon)
    rate, moments = rate_factor * optimizer.critic_rate, optimizer.critic_moments
    apply_adam_step(critic.weights, critic.gradient, moments, step, rate, scale, epsilon)


@compile_helper
def _accumulate_gradients(
    actor: MLP,
    critic: MLP,
    samples: TrainingSamples,
    optimizer: PPOOptimizer,
    minibatch: np.ndarray,
) -> None:
    """Add the loss's gradient on the `minibatch` rows of `samples` to each network's `gradient`."""
    chunk, statistics = optimizer.chunk, optimizer.statistics
    mean, std = 0.0, 1.0
    if optimizer.normalize_advantages and len(minibatch) > 1:
        mean, std = _compute_mean_and_std(samples.advantages, minibatch)
    transpose_weights(actor)
    transpose_weights(critic)
    for start in range(0, len(minibatch), CHUNK_ROWS):
        # Copy a chunk of the minibatch to where the networks and the loss read it.
        # The last sample is repeated up to a multiple of LANES, with a weight of 0 in the loss.
        row_count = min(CHUNK_ROWS, len(minibatch) - start)
        padded_row_count = (row_count + LANES - 1) // LANES * LANES
        for row in range(padded_row_count):
            sample = minibatch[start + min(row, row_count - 1)]
            for i in range(samples.observations.shape[1]):
                actor.activations[0, row, i] = critic.activations[0, row, i] = samples.observations[
                    sample, i
                ]
            for part in range(len(chunk.actions)):
                chunk.actions[part, row] = samples.actions[sample, part]
            value, advantage = samples.values[sample], samples.advantages[sample]
            chunk.samples[OLD_LOG_PROBABILITY, row] = samples.log_probabilities[sample]
            chunk.samples[ADVANTAGE, row] = (advantage - mean) / std
            chunk.samples[OLD_VALUE, row] = value
            chunk.samples[RETURN, row] = value + advantage
            chunk.samples[SAMPLE_WEIGHT, row] = 1 / len(minibatch) if row < row_count else 0.0

        forward(actor, padded_row_count)
        _differentiate_policy_loss(
            actor.outputs,
            actor.output_gradients,
            chunk,
            row_count,
            optimizer.choices,
            optimizer.clip,
            optimizer.entropy_coef,
            statistics,
        )
        backward(actor, row_count)

        forward(critic, padded_row_count)
        _differentiate_value_loss(
            critic.outputs,
            critic.output_gradients,
            chunk.samples,
            row_count,
            optimizer.value_clip,
            optimizer.value_coef,
            statistics,
        )
        backward(critic, row_count)


@compile_helper
def _compute_mean_and_std(advantages: np.ndarray, minibatch: np.ndarray) -> tuple[float, float]:
    """Return the sample mean, and the sample standard deviation plus 1e-8."""
    summed = 0.0
    for sample in minibatch:
        summed += advantages[sample]
    mean = summed / len(minibatch)
    squares = 0.0
    for sample in minibatch:
        deviation = advantages[sample] - mean
        squares += deviation * deviation
    return mean, math.sqrt(squares / (len(minibatch) - 1)) + 1e-8


@compile_helper
def _differentiate_policy_loss(
    outputs: np.ndarray,
    output_gradients: np.ndarray,
    chunk: MinibatchChunk,
    row_count: int,
    choices: np.ndarray,
    clip: float,
    entropy_coef: float,
    statistics: np.ndarray,
) -> None:
    """Fill the actor's `output_gradients`, and add to the logged `statistics`.

    `choices` has the number of choices in each part of an action, and is empty for Gaussians.
    """
    samples, derivatives = chunk.samples, chunk.derivatives
    for row in range(0, row_count, LANES):
        if len(choices):
            log_probability, entropy = evaluate_categorical(
                outputs, chunk.actions, derivatives, row, choices
            )
        else:
            log_probability, entropy = evaluate_gaussian(outputs, chunk.actions, derivatives, row)
        weight, advantage = load(samples, (SAMPLE_WEIGHT, row)), load(samples, (ADVANTAGE, row))
        log_ratio = log_probability - load(samples, (OLD_LOG_PROBABILITY, row))
        ratio = exp(log_ratio)
        unclipped = ratio * advantage
        clipped = minimum(maximum(ratio, 1 - clip), 1 + clip) * advantage

        # Where the clipped term is the smaller, the surrogate does not depend on the policy.
        surrogate_gradient = where(clipped < unclipped, 0, unclipped)
        for j in range(len(outputs)):
            objective_gradient = surrogate_gradient * load(derivatives, (LOG_PROBABILITY, j, row))
            objective_gradient += entropy_coef * load(derivatives, (ENTROPY, j, row))
            store(output_gradients, (j, row), 0 - weight * objective_gradient)

        statistics[POLICY_LOSS] -= sum_lanes(weight * minimum(unclipped, clipped))
        statistics[MEAN_ENTROPY] += sum_lanes(weight * entropy)
        statistics[APPROX_KL] += sum_lanes(weight * (ratio - 1 - log_ratio))
        statistics[CLIP_FRACTION] += sum_lanes(where(absolute(ratio - 1) > clip, weight, 0))


@compile_helper
def _differentiate_value_loss(
    outputs: np.ndarray,
    output_gradients: np.ndarray,
    samples: np.ndarray,
    row_count: int,
    clip: float,
    value_coef: float,
    statistics: np.ndarray,
) -> None:
    """Fill the critic's `output_gradients`, and add to the logged `statistics`.

    A sample's loss is the larger of two squared errors: its value's, and that of its value kept
    within `clip` of the old one. An infinite `clip` turns that off.
    """
    for row in range(0, row_count, LANES):
        value, old_value = load(outputs, (0, row)), load(samples, (OLD_VALUE, row))
        weight, target = load(samples, (SAMPLE_WEIGHT, row)), load(samples, (RETURN, row))
        residual = value - target
        clipped_residual = minimum(maximum(value, old_value - clip), old_value + clip) - target
        unclipped, clipped = residual * residual, clipped_residual * clipped_residual
        store(
            output_gradients,
            (0, row),
            where(clipped > unclipped, 0, 2 * value_coef * weight * residual),
        )
        statistics[VALUE_LOSS] += sum_lanes(weight * maximum(unclipped, clipped))
