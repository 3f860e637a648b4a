# Optuna over continuous ranges, with a twentieth of the instances of GTD's full grid.
task: collision
search: {method: optuna, samples: 171}
algorithms:
  GTD: {alpha: {log2: [-18, 0]}, lmbda: {uniform: [0, 1]}, eta: {log2: [-6, 8]}}
