"""Deep Q-learning (Mnih et al. 2015, doi 10.1038/nature14236). Each update takes an Adam step on

    loss = mean(weight · huber(Q(s, a) − reward − discount · Q_target(s′, a′)))

where a′ maximises Q_target(s′, ·), or with `double` Q(s′, ·) (van Hasselt et al., arXiv
1509.06461). With `dueling`, Q = V + A − mean(A) (Wang et al., arXiv 1511.06581), and the network
outputs the advantages A and then the value V.
"""

import math
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.off_policy import ADAM_EPSILON, OffPolicyLearner, compile_loop
from ray_experiments.algos.common.policy import Policy
from ray_experiments.algos.common.replay_buffer import Minibatch
from ray_experiments.algos.dqn.config import DQNConfig
from ray_experiments.algos.nn.adam import (
    apply_adam_step,
    compute_clip_factor,
    compute_squared_norm,
    interpolate_weights,
)
from ray_experiments.algos.nn.matmul import copy_row
from ray_experiments.algos.nn.mlp import (
    CHUNK_ROWS,
    INPUTS,
    MLP,
    backward,
    forward,
    get_unpadded_views,
    load_inputs,
    transpose_weights,
)
from ray_experiments.algos.nn.rng import draw_uniform
from ray_experiments.algos.nn.simd import (
    LANES,
    Vector,
    absolute,
    create_aligned_zeros,
    full,
    keep_first_lanes,
    load,
    maximum,
    minimum,
    round_up,
    store,
    sum_lanes,
    where,
)
from ray_experiments.jit import compile_helper, compile_inline

VALUE_LOSS, MEAN_Q = range(2)  # as in `DQNConfig.update_columns`
ACTION, TARGET = range(2)  # the rows of `DQNAgent.samples`


MAX_CACHE_BYTES = 2**24


class TargetCache(NamedTuple):
    """The target network's outputs for next observations, which hold until that network changes.

    A row's outputs do not depend on the other rows of a pass, so the cache changes no result. It is
    direct-mapped, by `Minibatch.last_transitions` modulo its length, which is a power of two.
    """

    tags: np.ndarray  # `tag_offset` plus the number of each entry's transition
    outputs: np.ndarray  # (entries, the network's outputs)
    tag_offset: np.ndarray  # one value, which is raised above every tag to clear the cache
    misses: np.ndarray  # a working array of minibatch indices


class DQNAgent(NamedTuple):
    """The networks, Adam's moments, working arrays, and the settings (see `DQNConfig`)."""

    network: MLP
    target_network: MLP
    moments: np.ndarray
    cache: TargetCache
    next_outputs: np.ndarray  # of the target network: (outputs, the padded batch size)
    samples: np.ndarray  # (2, the padded batch size)
    action_count: int
    learning_rate: float
    max_grad_norm: float  # infinite if the gradient is not clipped
    learning_starts: int
    target_update_steps: int  # a multiple of `n_envs`
    tau: float
    initial_epsilon: float
    final_epsilon: float
    exploration_steps: float
    double: bool
    dueling: bool
    huber: bool


@compile_helper
def _select_actions(
    agent: DQNAgent, observations: np.ndarray, actions: np.ndarray, step: int, key: int
) -> None:
    """Select ε-greedy actions, or random ones before `learning_starts`."""
    epsilon = agent.final_epsilon
    if step < agent.learning_starts:
        epsilon = 1.0
    elif step < agent.exploration_steps:
        change = agent.final_epsilon - agent.initial_epsilon
        epsilon = agent.initial_epsilon + change * step / agent.exploration_steps
    network = agent.network
    for first in range(0, len(actions), CHUNK_ROWS):
        row_count, has_outputs = min(CHUNK_ROWS, len(actions) - first), False
        for row in range(row_count):
            action = int(draw_uniform(key, 2 * (first + row)) * agent.action_count)
            if draw_uniform(key, 2 * (first + row) + 1) >= epsilon:
                if not has_outputs:
                    load_inputs(network, observations, first, row_count)
                    forward(network, row_count)
                    has_outputs = True
                action = 0
                for other in range(1, agent.action_count):
                    if network.outputs[other, row] > network.outputs[action, row]:
                        action = other
            actions[first + row, 0] = action


@compile_helper
def _update_target_if_due(agent: DQNAgent, step: int) -> None:
    if step % agent.target_update_steps == 0:
        interpolate_weights(agent.target_network.weights, agent.network.weights, agent.tau)
        agent.cache.tag_offset[0] += step


@compile_helper
def _update_agent(
    agent: DQNAgent, batch: Minibatch, update_count: int, key: int, sums: np.ndarray
) -> None:
    network, samples = agent.network, agent.samples
    batch_size, action_count = len(batch.rows), agent.action_count
    for i in range(batch_size):
        samples[ACTION, i] = batch.inputs[i, network.layers[0, INPUTS]]

    # The targets
    next_outputs = agent.next_outputs
    _compute_target_outputs(agent.target_network, agent.cache, batch, next_outputs)
    for first in range(0, batch_size, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, batch_size - first)
        selector, selector_offset = next_outputs, first
        if agent.double:
            load_inputs(network, batch.next_observations, first, row_count)
            forward(network, row_count)
            selector, selector_offset = network.outputs, 0
        for row in range(0, row_count, LANES):
            next_action, max_output = full(0), load(selector, (0, selector_offset + row))
            for action in range(1, action_count):
                output = load(selector, (action, selector_offset + row))
                next_action = where(output > max_output, action, next_action)
                max_output = maximum(max_output, output)
            i = first + row
            next_value = _compute_value(next_outputs, i, next_action, action_count)
            target = load(batch.rewards, i) + load(batch.discounts, i) * next_value
            store(samples, (TARGET, i), target)

    # The loss and its gradient
    transpose_weights(network)
    for first in range(0, batch_size, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, batch_size - first)
        load_inputs(network, batch.inputs, first, row_count)
        forward(network, row_count)
        for row in range(0, row_count, LANES):
            i = first + row
            weight, taken_action = load(batch.weights, i), load(samples, (ACTION, i))
            value = _compute_value(network.outputs, row, taken_action, action_count)
            error = value - load(samples, (TARGET, i))
            derivative = minimum(maximum(error, -1), 1) if agent.huber else 2 * error
            loss = derivative * (error - 0.5 * derivative) if agent.huber else error * error
            store(batch.td_errors, i, absolute(error))
            sums[VALUE_LOSS] += sum_lanes(weight * loss)
            sums[MEAN_Q] += sum_lanes(keep_first_lanes(value, row_count - row)) / batch_size

            gradient, mean_gradient = weight * derivative, full(0)
            if agent.dueling:
                mean_gradient = gradient / action_count
                store(network.output_gradients, (action_count, row), gradient)
            for action in range(action_count):
                output_gradient = where(taken_action == action, gradient, 0) - mean_gradient
                store(network.output_gradients, (action, row), output_gradient)
        backward(network, row_count)

    scale = compute_clip_factor(compute_squared_norm(network.gradient), agent.max_grad_norm)
    apply_adam_step(
        network.weights,
        network.gradient,
        agent.moments,
        update_count,
        agent.learning_rate,
        scale,
        ADAM_EPSILON,
    )


@compile_helper
def _compute_target_outputs(
    network: MLP, cache: TargetCache, batch: Minibatch, out: np.ndarray
) -> None:
    """Fill `out` with the target `network`'s outputs for the next observations."""
    tags, misses, entry_mask = cache.tags, cache.misses, len(cache.tags) - 1
    miss_count = 0
    for i in range(len(misses)):
        transition = batch.last_transitions[i]
        misses[miss_count] = i
        miss_count += tags[transition & entry_mask] != transition + cache.tag_offset[0]
        for j in range(len(out)):
            out[j, i] = cache.outputs[transition & entry_mask, j]
    inputs, input_count = network.activations[0], network.layers[0, INPUTS]
    for first in range(0, miss_count, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, miss_count - first)
        for row in range(row_count):
            copy_row(batch.next_observations, misses[first + row], inputs, row, input_count)
        forward(network, row_count)
        for row in range(row_count):
            i = misses[first + row]
            transition = batch.last_transitions[i]
            tags[transition & entry_mask] = transition + cache.tag_offset[0]
            for j in range(len(out)):
                out[j, i] = cache.outputs[transition & entry_mask, j] = network.outputs[j, row]


@compile_inline
def _compute_value(outputs: np.ndarray, row: int, actions: Vector, action_count: int) -> Vector:
    """Return Q(s, a) for the LANES rows of `outputs` from `row`, and their `actions`."""
    value = total = full(0)
    for action in range(action_count):
        output = load(outputs, (action, row))
        value = where(actions == action, output, value)
        total += output
    if len(outputs) > action_count:  # dueling
        value += load(outputs, (action_count, row)) - total / action_count
    return value


class DQNLearner(OffPolicyLearner[DQNConfig]):
    """One run of DQN."""

    run_loop = compile_loop(_select_actions, _update_target_if_due, _update_agent)

    def create_agent(self, rng: np.random.Generator) -> DQNAgent:
        config, action_count = self.config, self.env.actions.outputs
        output_count = action_count + config.dueling
        sizes = self.env.observations.size, output_count
        network, target_network = self.create_network(*sizes, rng), self.create_network(*sizes)
        target_network.weights[:] = network.weights
        steps_per_env = max(config.target_update_interval // config.n_envs, 1)
        max_entries = MAX_CACHE_BYTES // (8 + 4 * output_count)
        entries = 2 ** min(config.compute_capacity(self.total_steps), max_entries // 2).bit_length()
        return DQNAgent(
            network=network,
            target_network=target_network,
            moments=create_aligned_zeros(2, len(network.weights)),
            cache=TargetCache(
                tags=np.zeros(entries, np.int64),
                outputs=np.zeros((entries, output_count), np.float32),
                tag_offset=np.ones(1, np.int64),
                misses=np.zeros(config.batch_size, np.int64),
            ),
            next_outputs=create_aligned_zeros(output_count, round_up(config.batch_size)),
            samples=create_aligned_zeros(2, round_up(config.batch_size)),
            action_count=action_count,
            learning_rate=config.learning_rate,
            max_grad_norm=config.max_grad_norm or math.inf,
            learning_starts=config.learning_starts,
            target_update_steps=steps_per_env * config.n_envs,
            tau=config.tau,
            initial_epsilon=config.initial_epsilon,
            final_epsilon=config.final_epsilon,
            exploration_steps=config.exploration_fraction * self.total_steps,
            double=config.double,
            dueling=config.dueling,
            huber=config.loss == "huber",
        )

    def get_agent_arrays(self) -> dict[str, np.ndarray]:
        agent = self.agent
        return {
            "network": agent.network.weights,
            "target_network": agent.target_network.weights,
            "moments": agent.moments,
        }

    @np.errstate(all="ignore")  # The weights of a diverged run are not finite.
    def get_policy(self) -> Policy:
        arrays = get_unpadded_views(self.agent.network, self.agent.network.weights)
        if self.config.dueling:  # V + A − mean(A) is linear, so one layer can output it.
            arrays[-2:] = (
                array[..., -1:] + array[..., :-1] - array[..., :-1].mean(axis=-1, keepdims=True)
                for array in arrays[-2:]
            )
        return self.create_policy(arrays, epsilon=self.config.final_epsilon)
