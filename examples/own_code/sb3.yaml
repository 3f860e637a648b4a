description: Stable-Baselines3's PPO beside the built-in one.
env: CartPole-v1
total_steps: 20000
runs: 3
functions: {SB3: sb3.py:train}
algorithms:
  SB3: {learning_rate: [3e-4, 1e-3], net: [[64, 64]]}
  # The same batches as Stable-Baselines3's defaults, so that the comparison is fair.
  PPO: {learning_rate: [3e-4, 1e-3], n_envs: 1, batch_size: 2048, minibatch_size: 64}
