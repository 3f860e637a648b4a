env: corridor:Corridor-v0
env_kwargs: {slip: 0.2}
files: [corridor]
runs: 2
iterations: 60
algorithms:
  PG: {batch_size: 8000, learning_rate: 0.003, n_layers: 1, size: 8, reward_to_go: true}
