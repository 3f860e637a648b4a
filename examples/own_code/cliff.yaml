description: Sarsa earns more while it learns, but Q-learning finds the shortest path.
env: CliffWalking-v1
runs: 10
functions:
  QLearning: cliff.py:q_learning
  Sarsa: cliff.py:sarsa
algorithms:
  QLearning: {alpha: [0.25, 0.5]}
  Sarsa: {alpha: [0.25, 0.5]}
