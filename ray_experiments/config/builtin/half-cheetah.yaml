description: Batch size against learning rate on HalfCheetah.
env: HalfCheetah-v4
runs: 3
iterations: 100
rollout_actors: 2
select: final
algorithms:
  PG: {batch_size: [10000, 30000, 50000], learning_rate: [0.005, 0.01, 0.02], ep_len: 150,
       discount: 0.9, size: 32, reward_to_go: true, nn_baseline: true}
