description: Reward-to-go and the baseline, each on and off, at the best pair of the half-cheetah study.
env: HalfCheetah-v4
runs: 3
iterations: 100
select: final
algorithms:
  PG: {batch_size: 50000, learning_rate: 0.02, ep_len: 150, discount: 0.95, size: 32,
       reward_to_go: [false, true], nn_baseline: [false, true]}
