name: own-code
runs: 1
functions: {Walk: "walk.py:train"}
commands: {Script: "python script.py {seed} {scale}"}
algorithms:
  Walk: {drift: [0.5, 1]}
  Script: {scale: 2}
