task: collision
runs: 3
steps: 300
sub_sample: 50
rules: {Retrace: retrace.py}
algorithms:
  TD: {alpha: [0.03, 8], lmbda: [0, 0.9]}
  Retrace: {alpha: [0.01, 0.1], lmbda: 0.5}
