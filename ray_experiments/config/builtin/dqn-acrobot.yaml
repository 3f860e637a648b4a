description: DQN on Acrobot with RL Baselines3 Zoo's settings, for which it reports −77.
env: Acrobot-v1
total_steps: 100000
runs: 10
evaluation: {every: 5000, episodes: 20}
score: eval_return
select: final
algorithms:
  DQN:
    size: 256
    learning_rate: 0.00063
    batch_size: 128
    buffer_size: 50000
    learning_starts: 0
    target_update_interval: 250
    train_frequency: 4
    gradient_steps: 4
    exploration_fraction: 0.12
    final_epsilon: 0.1
