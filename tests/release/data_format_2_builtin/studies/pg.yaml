env: CartPole-v1
total_steps: 400
runs: 4
rerun: 2
algorithms:
  PG: {batch_size: [20, 120, 1000], n_layers: 1, size: 4, learning_rate: 0.03}
