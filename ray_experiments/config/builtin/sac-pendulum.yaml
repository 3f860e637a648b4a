description: SAC on Pendulum with RL Baselines3 Zoo's settings, for which it reports −157.
env: Pendulum-v1
total_steps: 20000
runs: 10
evaluation: {every: 1000, episodes: 20}
score: eval_return
select: final
algorithms:
  SAC:
    learning_rate: 0.001
