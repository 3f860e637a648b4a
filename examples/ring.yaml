task: ring.py
runs: 20
steps: 20000
algorithms:
  TD: &grid {alpha: {log2: [-12, -2]}, lmbda: [0, 0.5]}
  TDRC: *grid
  ETD: *grid
