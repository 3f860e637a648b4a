description: PPO with and without its normalisations, on four classic tasks.
env: [CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1]
runs: 5
total_steps: 100000
algorithms:
  PPO:
    n_envs: 4
    batch_size: 512
    minibatch_size: 128
    epochs: 4
    learning_rate: [0.0001, 0.0003, 0.001, 0.003, 0.01]
    gae_lambda: [0.8, 0.95]
    entropy: [0, 0.01]
    normalize_advantages: [false, true]
    normalize_observations: [false, true]
    normalize_rewards: [false, true]
