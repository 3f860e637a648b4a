name: tasks
env: [near, distant]
runs: 3
functions: {Peak: agents.py:peak}
algorithms: {Peak: {position: [0.3, 0.5, 0.7]}}
