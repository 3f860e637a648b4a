# A Gymnasium environment that exposes its transitions. The target leans down and right.
task:
  env: FrozenLake-v1
  env_kwargs: {is_slippery: false}
  target: [0.1, 0.4, 0.4, 0.1]
  behaviour: uniform
  discount: 0.95
runs: 20
algorithms:
  TD: &grid {alpha: {log2: [-10, -1]}, lmbda: [0, 0.8]}
  Vtrace: *grid
