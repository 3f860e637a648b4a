description: Several gradient steps on each batch of HalfCheetah, plain and clipped.
env: HalfCheetah-v4
runs: 3
iterations: 100
algorithms:
  PG:
    - {gradient_steps: [1, 4, 16], <<: &shared {batch_size: 5000, learning_rate: 0.005, ep_len: 150,
       discount: 0.95, size: 32, reward_to_go: true, nn_baseline: true}}
    - {gradient_steps: [4, 16], clip: 0.2, <<: *shared}
