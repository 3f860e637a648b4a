description: DQN on CartPole with RL Baselines3 Zoo's settings, for which it reports 500.
env: CartPole-v1
total_steps: 50000
runs: 10
evaluation: {every: 2500, episodes: 20}
score: eval_return
select: final
algorithms:
  DQN:
    size: 256
    learning_rate: 0.0023
    batch_size: 64
    buffer_size: 100000
    learning_starts: 1000
    target_update_interval: 10
    train_frequency: 256
    gradient_steps: 128
    exploration_fraction: 0.16
    final_epsilon: 0.04
