"""Retrace(λ) for state values (Munos et al. 2016). Run it with `rlsweep run retrace.yaml`."""

import numpy as np


def Retrace(step, w, z, *, alpha, lmbda):
    z = step.gamma * lmbda * np.minimum(1, step.last_rho) * z + step.x
    return {"w": w + alpha * step.rho * step.td_error(w) * z, "z": z}
