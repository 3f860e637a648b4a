description: The smallest batch, and for it the largest learning rate, that balances the pendulum.
env: InvertedPendulum-v4
runs: 3
iterations: 100
rollout_actors: 2
select: {reach: 1000, prefer: {batch_size: min, learning_rate: max}}
algorithms:
  PG:
    batch_size: [100, 200, 500, 1000, 2000, 5000]
    learning_rate: [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1]
    ep_len: 1000
    discount: 0.9
    reward_to_go: true
