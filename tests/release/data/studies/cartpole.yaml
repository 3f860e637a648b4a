env: CartPole-v1
runs: 2
iterations: 4
algorithms:
  PG: {batch_size: 200, learning_rate: [0.01, 0.03], n_layers: 1, size: 8, nn_baseline: true}
