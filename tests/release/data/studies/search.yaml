task: ring.py
runs: 2
steps: 20
search: {method: optuna, samples: 32}
rules: {Retrace: retrace.py}
algorithms:
  Retrace: {alpha: {log2: [-8, 0]}, lmbda: {uniform: [0, 1]}}
