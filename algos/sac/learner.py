"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905). An update takes Adam steps on

    critic loss = ½ Σᵢ mean(weight · (Qᵢ(s, a) − target)²)
    actor loss = mean(α · log π(ã | s) − minᵢ Qᵢ(s, ã))
    α's loss = −log α · mean(log π(ã | s) + target_entropy)

in that order, where target = reward + discount · (minᵢ Q_targetᵢ(s′, a′) − α · log π(a′ | s′)). The
actions ã and a′ are samples of the policy, tanh(mean + std · noise). The actor outputs the means,
and then the log standard deviations.
"""

import math
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.off_policy import ADAM_EPSILON, OffPolicyLearner, compile_loop
from ray_experiments.algos.common.policy import MAX_LOG_STD, MIN_LOG_STD, Policy
from ray_experiments.algos.common.replay_buffer import Minibatch
from ray_experiments.algos.nn.adam import (
    apply_adam_step,
    compute_clip_factor,
    compute_squared_norm,
    interpolate_weights,
)
from ray_experiments.algos.nn.distributions import LOG_SQRT_TWO_PI
from ray_experiments.algos.nn.mlp import (
    CHUNK_ROWS,
    INPUTS,
    MLP,
    backward,
    compute_input_gradient,
    compute_tanh,
    forward,
    get_unpadded_views,
    keep_rows,
    load_inputs,
    transpose_weights,
)
from ray_experiments.algos.nn.rng import draw_integer, draw_normal, draw_uniform, fill_normal
from ray_experiments.algos.nn.simd import (
    LANES,
    absolute,
    clamp,
    create_aligned_zeros,
    exp,
    full,
    keep_first_lanes,
    load,
    log,
    maximum,
    minimum,
    round_up,
    store,
    sum_lanes,
    where,
)
from ray_experiments.algos.sac.config import SACConfig
from ray_experiments.jit import compile_helper

SQUASH_EPSILON = 1e-6  # inside the logarithm of tanh's derivative
MAX_UNSQUASHED = 15  # Beyond it, that derivative is negligible, and would make gradients subnormal.

# As in `SACConfig.update_columns`
VALUE_LOSS, MEAN_Q, POLICY_LOSS, ENTROPY, ENTROPY_COEF = range(5)
# The first index of `SACAgent.noise`
CURRENT, NEXT = range(2)
# The rows of `SACAgent.samples`
LOG_PROBABILITY, NEXT_VALUE = range(2)
# The first index of `SACAgent.actions`: ã, 1 − ã², std · noise, and the derivative of minᵢ Qᵢ by ã
ACTION, TANH_DERIVATIVE, DEVIATION, VALUE_GRADIENT = range(4)
# The rows of `SACAgent.log_alpha`
VALUE, GRADIENT = range(2)


class SACAgent(NamedTuple):
    """The networks, Adam's moments, working arrays, and the settings (see `SACConfig`)."""

    actor: MLP
    critics: tuple[MLP, MLP]
    target_critics: tuple[MLP, MLP]
    log_alpha: np.ndarray  # (2, LANES), of which only the first column is used
    actor_moments: np.ndarray
    critic_moments: np.ndarray  # of each critic
    alpha_moments: np.ndarray
    noise: np.ndarray  # (2, action size, the padded batch size), of the latest update
    samples: np.ndarray  # (2, the padded batch size)
    actions: np.ndarray  # (4, action size, CHUNK_ROWS)
    kept_rows: np.ndarray  # (CHUNK_ROWS,)
    learning_rate: float
    max_grad_norm: float  # infinite if gradients are not clipped
    learning_starts: int
    target_update_interval: int
    tau: float
    fixed_alpha: float  # NaN if α is learned
    target_entropy: float
    reward_scale: float


@compile_helper
def _select_actions(
    agent: SACAgent, observations: np.ndarray, actions: np.ndarray, step: int, key: int
) -> None:
    """Sample actions from the policy, or uniformly before `learning_starts`."""
    actor, action_size = agent.actor, actions.shape[1]
    for first in range(0, len(actions), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(actions) - first)
        if step >= agent.learning_starts:
            load_inputs(actor, observations, first, row_count)
            forward(actor, row_count)
        for row in range(row_count):
            for j in range(action_size):
                count = (first + row) * action_size + j
                if step < agent.learning_starts:
                    actions[first + row, j] = 2 * draw_uniform(key, count) - 1
                    continue
                log_std = min(max(actor.outputs[action_size + j, row], MIN_LOG_STD), MAX_LOG_STD)
                deviation = math.exp(log_std) * draw_normal(key, count)
                actions[first + row, j] = math.tanh(actor.outputs[j, row] + deviation)


@compile_helper
def _ignore_step(agent: SACAgent, step: int) -> None:
    """Do nothing, since SAC's target networks follow the count of updates, not of steps."""


@compile_helper
def _update_agent(
    agent: SACAgent, batch: Minibatch, update_count: int, key: int, sums: np.ndarray
) -> None:
    actor, critics, log_alpha = agent.actor, agent.critics, agent.log_alpha
    is_learned = math.isnan(agent.fixed_alpha)
    alpha = math.exp(log_alpha[VALUE, 0]) if is_learned else agent.fixed_alpha
    sums[ENTROPY_COEF] += alpha
    for index in (CURRENT, NEXT):
        fill_normal(agent.noise[index], draw_integer(key, index))
    rate, max_norm = agent.learning_rate, agent.max_grad_norm

    _compute_next_values(agent, batch, alpha)
    squared_norm = 0.0
    for critic in critics:
        _differentiate_critic_loss(critic, batch, agent.samples, agent.reward_scale, sums)
        if max_norm < math.inf:
            squared_norm += compute_squared_norm(critic.gradient)
    scale = compute_clip_factor(squared_norm, max_norm)
    for index in range(len(critics)):
        critic, moments = critics[index], agent.critic_moments[index]
        apply_adam_step(
            critic.weights, critic.gradient, moments, update_count, rate, scale, ADAM_EPSILON
        )
        if update_count % agent.target_update_interval == 0:
            interpolate_weights(agent.target_critics[index].weights, critic.weights, agent.tau)
        transpose_weights(critic)

    entropy = _differentiate_actor_loss(agent, batch, alpha, sums)
    squared_norm = compute_squared_norm(actor.gradient) if max_norm < math.inf else 0.0
    scale, moments = compute_clip_factor(squared_norm, max_norm), agent.actor_moments
    apply_adam_step(actor.weights, actor.gradient, moments, update_count, rate, scale, ADAM_EPSILON)

    if is_learned:
        log_alpha[GRADIENT, 0] = entropy - agent.target_entropy
        weights, gradient, moments = log_alpha[VALUE], log_alpha[GRADIENT], agent.alpha_moments
        apply_adam_step(weights, gradient, moments, update_count, rate, 1.0, ADAM_EPSILON)


@compile_helper
def _sample_policy(
    outputs: np.ndarray,
    noise: np.ndarray,
    first: int,
    row_count: int,
    actions: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Fill `actions` and LOG_PROBABILITY for the `row_count` samples from `first`."""
    action_size = len(noise)
    for row in range(0, row_count, LANES):
        log_probability = full(0)
        for j in range(action_size):
            log_std = load(outputs, (action_size + j, row))
            log_std = minimum(maximum(log_std, MIN_LOG_STD), MAX_LOG_STD)
            z = load(noise, (j, first + row))
            deviation = exp(log_std) * z
            unsquashed = load(outputs, (j, row)) + deviation
            # This form of 1 − tanh² keeps its precision where tanh is close to ±1.
            decay = exp(-2 * absolute(clamp(unsquashed, MAX_UNSQUASHED)))
            tanh_derivative = 4 * decay / ((1 + decay) * (1 + decay))
            log_probability -= 0.5 * z * z + log_std + LOG_SQRT_TWO_PI
            log_probability -= log(tanh_derivative + SQUASH_EPSILON)
            store(actions, (ACTION, j, row), compute_tanh(unsquashed))
            store(actions, (TANH_DERIVATIVE, j, row), tanh_derivative)
            store(actions, (DEVIATION, j, row), deviation)
        store(samples, (LOG_PROBABILITY, first + row), log_probability)


@compile_helper
def _compute_next_values(agent: SACAgent, batch: Minibatch, alpha: float) -> None:
    """Fill NEXT_VALUE with minᵢ Q_targetᵢ(s′, a′) − α · log π(a′ | s′)."""
    actor, actions, samples = agent.actor, agent.actions, agent.samples
    batch_size, inputs = len(batch.rows), batch.next_observations
    observation_size = actor.layers[0, INPUTS]
    for first in range(0, batch_size, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, batch_size - first)
        load_inputs(actor, inputs, first, row_count)
        forward(actor, row_count)
        _sample_policy(actor.outputs, agent.noise[NEXT], first, row_count, actions, samples)
        for j in range(actions.shape[1]):
            for row in range(row_count):
                inputs[first + row, observation_size + j] = actions[ACTION, j, row]
    for i in range(0, batch_size, LANES):
        store(samples, (NEXT_VALUE, i), full(math.inf))
        store(batch.td_errors, i, full(0))
    for critic in agent.target_critics:
        for first in range(0, batch_size, CHUNK_ROWS):
            row_count = min(CHUNK_ROWS, batch_size - first)
            load_inputs(critic, inputs, first, row_count)
            forward(critic, row_count)
            for row in range(0, row_count, LANES):
                i = first + row
                value = load(critic.outputs, (0, row)) - alpha * load(samples, (LOG_PROBABILITY, i))
                store(samples, (NEXT_VALUE, i), minimum(value, load(samples, (NEXT_VALUE, i))))


@compile_helper
def _differentiate_critic_loss(
    critic: MLP, batch: Minibatch, samples: np.ndarray, reward_scale: float, sums: np.ndarray
) -> None:
    """Add one critic's half of the loss to its `gradient`, to `td_errors` and to `sums`."""
    batch_size = len(batch.rows)
    transpose_weights(critic)
    for first in range(0, batch_size, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, batch_size - first)
        load_inputs(critic, batch.inputs, first, row_count)
        forward(critic, row_count)
        for row in range(0, row_count, LANES):
            i = first + row
            target = reward_scale * load(batch.rewards, i)
            target += load(batch.discounts, i) * load(samples, (NEXT_VALUE, i))
            value, weight = load(critic.outputs, (0, row)), load(batch.weights, i)
            error = value - target
            store(critic.output_gradients, (0, row), weight * error)
            store(batch.td_errors, i, load(batch.td_errors, i) + 0.5 * absolute(error))
            sums[VALUE_LOSS] += 0.5 * sum_lanes(weight * error * error)
            sums[MEAN_Q] += 0.5 * sum_lanes(keep_first_lanes(value, row_count - row)) / batch_size
        backward(critic, row_count, np.bool_(True))


@compile_helper
def _differentiate_actor_loss(
    agent: SACAgent, batch: Minibatch, alpha: float, sums: np.ndarray
) -> float:
    """Add to the actor's `gradient` and to `sums`. Return the entropy, −mean(log π(ã | s))."""
    actor, critics, actions, samples = agent.actor, agent.critics, agent.actions, agent.samples
    batch_size, action_size, kept_rows = len(batch.rows), actions.shape[1], agent.kept_rows
    observation_size = actor.layers[0, INPUTS]
    first_values, second_values = critics[0].outputs, critics[1].outputs
    entropy = 0.0
    transpose_weights(actor)
    for first in range(0, batch_size, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, batch_size - first)
        load_inputs(actor, batch.inputs, first, row_count)
        forward(actor, row_count)
        _sample_policy(actor.outputs, agent.noise[CURRENT], first, row_count, actions, samples)
        for critic in critics:
            load_inputs(critic, batch.inputs, first, row_count)
            for j in range(action_size):
                for row in range(row_count):
                    critic.activations[0, row, observation_size + j] = actions[ACTION, j, row]
            forward(critic, row_count)

        # Each critic backpropagates only the rows in which its value is the minimum.
        for index in range(len(critics)):
            critic, kept_count = critics[index], 0
            for row in range(row_count):
                kept_rows[kept_count] = row
                kept_count += (second_values[0, row] < first_values[0, row]) == index
            keep_rows(critic, kept_rows, kept_count)
            for row in range(0, kept_count, LANES):
                store(
                    critic.output_gradients, (0, row), keep_first_lanes(full(1), kept_count - row)
                )
            backward(critic, kept_count, np.bool_(False))
            for j in range(action_size):
                for row in range(kept_count):
                    derivative = compute_input_gradient(critic, row, observation_size + j)
                    actions[VALUE_GRADIENT, j, kept_rows[row]] = derivative

        for row in range(0, row_count, LANES):
            weight = keep_first_lanes(full(1 / batch_size), row_count - row)
            log_probability = load(samples, (LOG_PROBABILITY, first + row))
            value = minimum(load(first_values, (0, row)), load(second_values, (0, row)))
            sums[POLICY_LOSS] += sum_lanes(weight * (alpha * log_probability - value))
            entropy -= sum_lanes(weight * log_probability)
            for j in range(action_size):
                action = load(actions, (ACTION, j, row))
                tanh_derivative = load(actions, (TANH_DERIVATIVE, j, row))
                gradient = 2 * alpha * action / (tanh_derivative + SQUASH_EPSILON)
                gradient -= load(actions, (VALUE_GRADIENT, j, row))
                gradient = weight * gradient * tanh_derivative
                store(actor.output_gradients, (j, row), gradient)
                gradient = gradient * load(actions, (DEVIATION, j, row)) - alpha * weight
                log_std = load(actor.outputs, (action_size + j, row))
                gradient = where(
                    log_std < MIN_LOG_STD, 0, where(log_std > MAX_LOG_STD, 0, gradient)
                )
                store(actor.output_gradients, (action_size + j, row), gradient)
        backward(actor, row_count, np.bool_(True))
    sums[ENTROPY] += entropy
    return entropy


class SACLearner(OffPolicyLearner[SACConfig]):
    """One run of SAC."""

    run_loop = compile_loop(_select_actions, _ignore_step, _update_agent)

    def create_agent(self, rng: np.random.Generator) -> SACAgent:
        config = self.config
        observation_size, action_size = self.env.observations.size, self.env.actions.columns
        actor = self.create_network(observation_size, 2 * action_size, rng)
        sizes = observation_size + action_size, 1
        critics = self.create_network(*sizes, rng), self.create_network(*sizes, rng)
        target_critics = self.create_network(*sizes), self.create_network(*sizes)
        for target_critic, critic in zip(target_critics, critics, strict=True):
            target_critic.weights[:] = critic.weights
        target_entropy = -action_size if config.target_entropy is None else config.target_entropy
        return SACAgent(
            actor=actor,
            critics=critics,
            target_critics=target_critics,
            log_alpha=create_aligned_zeros(2, LANES),
            actor_moments=create_aligned_zeros(2, len(actor.weights)),
            critic_moments=create_aligned_zeros(2, 2, len(critics[0].weights)),
            alpha_moments=create_aligned_zeros(2, LANES),
            noise=create_aligned_zeros(2, action_size, round_up(config.batch_size)),
            samples=create_aligned_zeros(2, round_up(config.batch_size)),
            actions=create_aligned_zeros(4, action_size, CHUNK_ROWS),
            kept_rows=np.zeros(CHUNK_ROWS, np.int64),
            learning_rate=config.learning_rate,
            max_grad_norm=config.max_grad_norm or math.inf,
            learning_starts=config.learning_starts,
            target_update_interval=config.target_update_interval,
            tau=config.tau,
            fixed_alpha=math.nan if config.entropy == "auto" else config.entropy,
            target_entropy=float(target_entropy),
            reward_scale=config.reward_scale,
        )

    def get_agent_arrays(self) -> dict[str, np.ndarray]:
        agent = self.agent
        return {
            "actor": agent.actor.weights,
            **{f"critic_{index}": agent.critics[index].weights for index in range(2)},
            **{f"target_critic_{index}": agent.target_critics[index].weights for index in range(2)},
            "log_alpha": agent.log_alpha,
            "actor_moments": agent.actor_moments,
            "critic_moments": agent.critic_moments,
            "alpha_moments": agent.alpha_moments,
        }

    def get_policy(self) -> Policy:
        actor = self.agent.actor
        return self.create_policy(get_unpadded_views(actor, actor.weights), squashed=True)
