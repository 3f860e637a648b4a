env: CartPole-v1
total_steps: 800
runs: 2
rerun: false
algorithms:
  PPO: {batch_size: [200, 280, 320], normalize_observations: [false, true], n_layers: 1, size: 4, epochs: 2}
