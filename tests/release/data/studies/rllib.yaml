env: CartPole-v1
total_steps: 600
algorithms:
  PG: {batch_size: 200, n_layers: 1, size: 8}
  PPO: {batch_size: 200, n_layers: 1, size: 8, epochs: 2}
