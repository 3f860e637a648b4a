description: PPO on MountainCar with RL Baselines3 Zoo's settings, for which it reports −110.
env: MountainCar-v0
runs: 10
total_steps: 1000000
select: final
algorithms:
  PPO: {n_envs: 16, batch_size: 256, minibatch_size: 64, epochs: 4, gae_lambda: 0.98,
        normalize_observations: true, normalize_rewards: true}
