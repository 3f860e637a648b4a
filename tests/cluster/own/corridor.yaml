name: corridor
env: corridor:Corridor-v0
runs: 2
iterations: 30
rollout_actors: 2
algorithms:
  PG: {batch_size: 60, learning_rate: 0.02, size: 8, reward_to_go: true}
