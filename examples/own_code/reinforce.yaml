description: An unchanged script with flags, scored from its TensorBoard events.
env: CartPole-v1
total_steps: 20000
runs: 3
score: charts/episodic_return
commands:
  REINFORCE: python reinforce.py --env-id {env} --seed {seed} --total-timesteps {total_steps} {flags}
algorithms:
  REINFORCE: {learning_rate: [0.003, 0.03], normalize: [true, false]}
