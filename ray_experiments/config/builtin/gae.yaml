description: Generalised advantage estimation on Walker2d, from one-step errors to whole returns.
env: Walker2d-v4
runs: 3
iterations: 100
algorithms:
  PG: {batch_size: 4000, learning_rate: 0.01, discount: 0.99, reward_to_go: true, nn_baseline: true,
       gae_lambda: [0, 0.8, 0.95, 1]}
