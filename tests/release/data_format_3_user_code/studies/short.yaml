functions: {F: train.py:train}
score: loss
goal: min
algorithms:
  F: {rate: [1, 2]}
