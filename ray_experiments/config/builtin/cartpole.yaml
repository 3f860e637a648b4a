description: "Policy gradient on CartPole: reward-to-go and normalised advantages, at two batch sizes."
env: CartPole-v0
runs: 3
iterations: 100
algorithms:
  PG:
    - {batch_size: [1000, 5000], n_layers: 1, size: 32, reward_to_go: [false, true],
       normalize_advantages: false}
    - {batch_size: [1000, 5000], n_layers: 1, size: 32, reward_to_go: true}
