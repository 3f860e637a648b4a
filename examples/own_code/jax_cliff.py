"""Q-learning on the cliff walk in JAX, with a batch of runs in each call. It needs `jax`."""

from functools import partial

import jax
import jax.numpy as jnp

ROWS, COLUMNS = 4, 12
START, GOAL = (ROWS - 1) * COLUMNS, ROWS * COLUMNS - 1
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
ROW_COUNT = 200


def step_env(state, action):
    """Return the next state, the reward, and whether the episode has ended."""
    row_change, column_change = jnp.array(MOVES)[action]
    row = jnp.clip(state // COLUMNS + row_change, 0, ROWS - 1)
    position = row * COLUMNS + jnp.clip(state % COLUMNS + column_change, 0, COLUMNS - 1)
    has_fallen, is_done = (position > START) & (position < GOAL), position == GOAL
    reward = jnp.where(has_fallen, -100.0, -1.0)
    return jnp.where(has_fallen | is_done, START, position), reward, is_done


def train_one_run(seed, alpha, epsilon, steps_per_row):
    """Return the mean reward in each of ROW_COUNT intervals."""

    def learn_step(carry, random_numbers):
        (q, state), (explore, choice) = carry, random_numbers
        action = jnp.where(explore < epsilon, (choice * len(MOVES)).astype(int), q[state].argmax())
        next_state, reward, is_done = step_env(state, action)
        target = reward + jnp.where(is_done, 0, q[next_state].max())
        return (q.at[state, action].add(alpha * (target - q[state, action])), next_state), reward

    def learn_interval(carry, key):
        carry, rewards = jax.lax.scan(
            learn_step, carry, jax.random.uniform(key, (steps_per_row, 2))
        )
        return carry, rewards.mean()

    initial = jnp.zeros((ROWS * COLUMNS, len(MOVES))), START
    keys = jax.random.split(jax.random.key(seed), ROW_COUNT)
    return jax.lax.scan(learn_interval, initial, keys)[1]


# At module level, so that every batch uses the same compiled code.
@partial(jax.jit, static_argnames="steps_per_row")
def train_batch(seeds, alpha, epsilon, steps_per_row):
    return jax.vmap(partial(train_one_run, steps_per_row=steps_per_row))(seeds, alpha, epsilon)


def q_learning(run, *, alpha=0.5, epsilon=0.1):
    """Q-learning with ε-greedy exploration."""
    steps_per_row = run.total_steps // ROW_COUNT
    return {
        "step": steps_per_row * jnp.arange(1, ROW_COUNT + 1),
        "reward": train_batch(run.seeds, alpha, epsilon, steps_per_row),
    }
