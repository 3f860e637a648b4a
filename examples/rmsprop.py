"""TD(λ) with RMSProp's step size for each feature, passed from Python as in a notebook."""

import numpy as np

import ray_experiments


def RMSPropTD(step, w, z, squares, *, alpha, lmbda, decay=0.99):
    z = step.rho * (step.gamma * lmbda * z + step.x)
    update = step.td_error(w) * z
    squares = decay * squares + (1 - decay) * update**2
    return {"w": w + alpha * update / (np.sqrt(squares) + 1e-8), "z": z, "squares": squares}


grid = {"alpha": {"log2": [-14, -2]}, "lmbda": [0, 0.9]}
STUDY = {
    "name": "rmsprop",
    "task": "collision",
    "rules": {"RMSPropTD": RMSPropTD},
    "algorithms": {"TD": grid, "RMSPropTD": grid | {"decay": [0.99, 0.999]}},
}

if __name__ == "__main__":
    results = ray_experiments.run(STUDY)
    print(results.best[["algorithm", "alpha", "lmbda", "decay", "auc", "fresh_auc"]])
