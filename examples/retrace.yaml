# Retrace beside the eleven. If `rlsweep run collision` has been run, only Retrace is computed.
extends: collision
rules: {Retrace: retrace.py}
algorithms:
  Retrace: {alpha: {log2: [-18, 0]}, lmbda: [0, 0.5, 0.9, 1]}
