name: files
total_steps: 40
runs: 3
files: [offset.txt]
functions: {Climb: agents.py:climb}
commands:
  Script: python script.py {seed} {rate} {folder}
algorithms:
  Climb: {rate: [0.2, 0.6]}
  Script: {rate: 0.1}
