description: DQN on MountainCar with RL Baselines3 Zoo's settings, for which it reports −101.
env: MountainCar-v0
total_steps: 120000
runs: 10
evaluation: {every: 6000, episodes: 20}
score: eval_return
select: final
algorithms:
  DQN:
    size: 256
    learning_rate: 0.004
    batch_size: 128
    buffer_size: 10000
    learning_starts: 1000
    discount: 0.98
    target_update_interval: 600
    train_frequency: 16
    gradient_steps: 8
    exploration_fraction: 0.2
    final_epsilon: 0.07
