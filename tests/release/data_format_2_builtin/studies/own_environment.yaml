env: corridor:Corridor-v0
env_kwargs: {slip: 0.2}
files: [corridor]
iterations: 2
algorithms:
  PG: {batch_size: 200, n_layers: 1, size: 4}
  PPO: {batch_size: 800, n_layers: 1, size: 4, epochs: 2}
