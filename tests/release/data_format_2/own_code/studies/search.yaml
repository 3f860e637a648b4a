name: search
rerun: 2
search: {method: optuna, samples: 34}
functions: {Peak: agents.py:peak}
algorithms: {Peak: {position: {uniform: [-1, 1]}}}
