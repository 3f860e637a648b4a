functions: {F: train.py:train}
score: loss
goal: min
algorithms:
  F: {steps: 1500}
