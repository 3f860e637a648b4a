task: collision
runs: 2
steps: 200
sub_sample: 100
rules: {Retrace: retrace.py}
algorithms:
  TD: {alpha: [0.03, 8], lmbda: 0.9}
  Retrace: {alpha: [0.01, 0.1], lmbda: 0.5}
