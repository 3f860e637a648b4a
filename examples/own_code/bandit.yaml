description: A Hydra script, scored from the JSON lines that it prints.
runs: 5
score: regret
goal: min
files: [conf]
commands:
  EpsilonGreedy: python bandit.py seed={seed} {overrides}
algorithms:
  EpsilonGreedy: {agent.epsilon: [0.1, 0.3, 1]}
