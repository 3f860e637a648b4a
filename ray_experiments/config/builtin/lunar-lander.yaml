description: Policy gradient with a neural baseline on the course's lander.
env: rlsweep/CourseLander-v0
runs: 3
iterations: 100
algorithms:
  PG: {batch_size: 40000, learning_rate: 0.005, ep_len: 1000, discount: 0.99, reward_to_go: true,
       nn_baseline: true}
