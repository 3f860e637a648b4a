"""Gymnasium's five classic control tasks, with one source for Numba and Triton.

Each task's module has three pure functions of one episode's `State`:

    start(uniform)       maps four uniform numbers in [0, 1) to an initial state
    observe(state)       returns the observation, as a tuple
    step(state, action)  returns the next state, the reward and whether the episode terminated

`batch.py` compiles them with Numba, on float64 scalars. `algos/gpu/dynamics.py` compiles them with
Triton, on float32 vectors of environments. They may therefore use only arithmetic, comparisons,
`&`, `|`, their module's constants and functions, and `operations.py`. They may not branch.
Continuous actions are clipped to their bounds.
"""
