env: CartPole-v1
iterations: 12
algorithms:
  PPO: {batch_size: 400, normalize_observations: true, n_layers: 1, size: 4, epochs: 2}
