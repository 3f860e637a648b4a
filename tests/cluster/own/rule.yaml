name: it's $(my) "rule"; ünïcode
task: collision
runs: 3
steps: 500
rules: {Damped: rule.py}
algorithms:
  Damped: {alpha: [0.01, 0.1], damping: [0, 0.5]}
  TD: {alpha: [0.01, 0.1], lmbda: 0.5}
