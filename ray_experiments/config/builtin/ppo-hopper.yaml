description: PPO on Hopper with CleanRL's settings, for which it reports 2,383 ± 272.
env: Hopper-v4
runs: 5
total_steps: 1000000
select: final
algorithms:
  PPO: {n_envs: 1, batch_size: 2048, minibatch_size: 64, epochs: 10, learning_rate: 0.0003,
        anneal: true, clip_value: true, value_coef: 0.25, normalize_observations: true,
        normalize_rewards: true}
