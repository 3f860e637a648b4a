description: PPO, DQN and SAC on the five classic control tasks, each with three learning rates.
env:
  - {env: CartPole-v1, total_steps: 100000}
  - {env: Acrobot-v1, total_steps: 100000}
  - {env: MountainCar-v0, total_steps: 100000}
  - {env: Pendulum-v1, total_steps: 20000}
  - {env: MountainCarContinuous-v0, total_steps: 20000}
runs: 3
rerun: 10
evaluation: {every: 2000, episodes: 10}
score: eval_return
algorithms:
  PPO: {learning_rate: [0.0003, 0.001, 0.003], n_envs: 4, batch_size: 512, minibatch_size: 64}
  DQN: {learning_rate: [0.0003, 0.001, 0.003], batch_size: 64, target_update_interval: 250, double: true}
  SAC: {learning_rate: [0.0003, 0.001, 0.003], batch_size: 128, size: 64}
