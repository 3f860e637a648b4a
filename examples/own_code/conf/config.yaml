seed: 0
arms: 10
steps: 1000
agent:
  epsilon: 0.1
  step_size: 0.1
