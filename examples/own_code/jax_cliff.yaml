description: Exploration costs Q-learning more on the cliff walk than a low step size does.
total_steps: 10000
runs: 100
score: reward
functions:
  QLearning: {run: jax_cliff.py:q_learning, vectorize: [alpha, epsilon], batch_size: 512}
algorithms:
  QLearning:
    alpha: [0.1, 0.25, 0.5, 0.75, 1.0]
    epsilon: [0.01, 0.03, 0.1, 0.3]
