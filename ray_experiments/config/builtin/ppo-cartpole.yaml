description: PPO on CartPole with CleanRL's settings, for which it reports 490 ± 6.
env: CartPole-v1
runs: 10
total_steps: 500000
select: final
algorithms:
  PPO: {n_envs: 4, batch_size: 512, minibatch_size: 128, epochs: 4, learning_rate: 0.00025,
        entropy: 0.01, anneal: true, clip_value: true, value_coef: 0.25}
