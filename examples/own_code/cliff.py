"""Q-learning and Sarsa on the cliff walk of Sutton and Barto's Example 6.6."""

import numpy as np


def q_learning(run, *, alpha=0.5, epsilon=0.1, episodes=500):
    """Learns the values of the greedy policy, whatever it does to explore."""
    yield from learn(run, alpha, epsilon, episodes, on_policy=False)


def sarsa(run, *, alpha=0.5, epsilon=0.1, episodes=500):
    """Learns the values of the policy that it follows, exploration included."""
    yield from learn(run, alpha, epsilon, episodes, on_policy=True)


def learn(run, alpha, epsilon, episodes, on_policy):
    env = run.make_env()
    q = np.zeros((env.observation_space.n, env.action_space.n))

    def choose(state):
        if run.rng.random() < epsilon:
            return int(run.rng.integers(env.action_space.n))
        return int(q[state].argmax())

    for _ in range(episodes):
        state, _ = env.reset()
        action, total, done = choose(state), 0, False
        while not done:
            next_state, reward, terminated, truncated, _ = env.step(action)
            next_action = choose(next_state)
            next_value = q[next_state, next_action] if on_policy else q[next_state].max()
            target = reward if terminated else reward + next_value
            q[state, action] += alpha * (target - q[state, action])
            state, action = next_state, next_action
            total, done = total + reward, terminated or truncated
        yield {"return": total}

    yield {"greedy_return": greedy_return(env, q)}
    np.save(run.folder / "q.npy", q)


def greedy_return(env, q, most_steps=100):
    """The return of one episode without exploration."""
    state, _ = env.reset()
    total = 0
    for _ in range(most_steps):
        state, reward, terminated, _, _ = env.step(int(q[state].argmax()))
        total += reward
        if terminated:
            break
    return total
