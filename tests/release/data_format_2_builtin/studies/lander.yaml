env: rlsweep/CourseLander-v0
iterations: 2
algorithms:
  PG: {batch_size: 200, n_layers: 1, size: 4}
