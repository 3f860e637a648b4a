# Policy gradient against PPO at equal environment steps, each at its best learning rate.
env: CartPole-v1
runs: 3
total_steps: 30000
algorithms:
  PG: {batch_size: 1000, learning_rate: [0.003, 0.01, 0.03], discount: 0.99, reward_to_go: true}
  PPO: {batch_size: 1000, learning_rate: [0.0003, 0.001, 0.003], anneal: [false, true]}
