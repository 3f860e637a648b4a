"""Errors and fixed points, solved from a task's arrays.

`features` is always one run's, (states, features), and `metric` is "rmsve" or "rmspbe".
"""

from collections.abc import Iterable

import numpy as np

from ray_experiments.envs.prediction.model import SolvedSubtask, SolvedTask
from ray_experiments.envs.prediction.task import Task

# Features are often rank-deficient. Singular values below this relative size are rounding.
RANK_TOLERANCE = 1e-12
# Past this many features, a pseudo-inverse takes too long for a figure.
MAX_PSEUDO_INVERSE = 128


def build_residual(
    subtask: SolvedSubtask, features: np.ndarray, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return E and y such that the error of `subtask` at weights w is |Ew − y|."""
    root_d = np.sqrt(subtask.weighting)
    X = features[subtask.region]
    weighted = root_d[:, None] * X
    if metric == "rmsve":
        return weighted, root_d * subtask.true_values
    # The one-step Bellman error r + MXw − Xw, in an orthonormal basis of the features' span.
    M, reward = subtask.target_model
    basis, singular_values, _ = np.linalg.svd(weighted, full_matrices=False)
    rank = np.count_nonzero(
        singular_values > singular_values[0] * max(X.shape) * np.finfo(float).eps
    )
    projection = basis[:, :rank].T * root_d
    return projection @ (X - M @ X), projection @ reward


def error(
    task: Task | SolvedTask, features: np.ndarray, weights: np.ndarray, metric: str = "rmsve"
) -> float:
    """Return the error of `weights`, (subtasks, features) or (features,), averaged by subtask."""
    subtasks = task.solve().subtasks
    weights = np.broadcast_to(weights, (len(subtasks), features.shape[1]))
    errors = []
    for subtask, w in zip(subtasks, weights, strict=True):
        E, y = build_residual(subtask, features, metric)
        errors.append(np.linalg.norm(E @ w - y))
    return float(np.mean(errors))


def best_weights(
    task: Task | SolvedTask, features: np.ndarray, metric: str = "rmsve"
) -> np.ndarray:
    """Return the weights with the least error that `features` allow, (subtasks, features)."""
    residuals = [build_residual(subtask, features, metric) for subtask in task.solve().subtasks]
    return np.array([np.linalg.lstsq(E, y)[0] for E, y in residuals])


def fixed_point(
    task: Task | SolvedTask, features: np.ndarray, lmbda: float, emphatic: bool = False
) -> np.ndarray:
    """Return the weights, (subtasks, features), that TD(λ) or ETD(λ) reaches with small steps.

    They are w = pinv(K(I − M)X) K r, where K = Xᵀ diag(m) (I − λM)⁻¹ and m is the emphasis.
    """
    solutions = []
    for subtask in task.solve().subtasks:
        M, reward = subtask.target_model
        X = features[subtask.region]
        emphasis = _compute_emphasis(subtask, lmbda) if emphatic else subtask.weighting
        K = np.linalg.solve((np.eye(len(M)) - lmbda * M).T, emphasis[:, None] * X).T
        solutions.append(np.linalg.pinv(K @ (X - M @ X), rtol=RANK_TOLERANCE) @ K @ reward)
    return np.array(solutions)


def compute_fixed_point_errors(
    task: SolvedTask, run_features: Iterable[np.ndarray], lmbda: float, metric: str
) -> tuple[float, float]:
    """Return the errors at TD(λ)'s and ETD(λ)'s fixed points, averaged over runs and subtasks.

    It is `error` of `fixed_point`, but solves only once what does not depend on the features.
    """
    run_features = list(run_features)
    td_errors: list[float] = []
    emphatic_errors: list[float] = []
    for subtask in task.subtasks:
        B, c = _build_lambda_model(subtask, lmbda)
        emphases = (subtask.weighting, _compute_emphasis(subtask, lmbda))
        for features in run_features:
            E, y = build_residual(subtask, features, metric)
            X = features[subtask.region]
            BX = B @ X
            for emphasis, errors in zip(emphases, (td_errors, emphatic_errors), strict=True):
                weighted = X.T * emphasis
                w = _solve_singular(weighted @ BX, weighted @ c)
                errors.append(float(np.linalg.norm(E @ w - y)))
    return float(np.mean(td_errors)), float(np.mean(emphatic_errors))


def _compute_emphasis(subtask: SolvedSubtask, lmbda: float) -> np.ndarray:
    """Return ETD(λ)'s weight of each state: m = λd + (1 − λ)(I − Mᵀ)⁻¹ d."""
    M, _ = subtask.target_model
    d = subtask.weighting
    return lmbda * d + (1 - lmbda) * np.linalg.solve(np.eye(len(M)) - M.T, d)


def _build_lambda_model(subtask: SolvedSubtask, lmbda: float) -> tuple[np.ndarray, np.ndarray]:
    """Return B and c such that the expected λ-return of values u exceeds them by c − Bu."""
    M, reward = subtask.target_model
    identity = np.eye(len(M))
    if lmbda == 0:
        return identity - M, reward
    if lmbda == 1:
        return identity, subtask.true_values
    solved = np.linalg.solve(identity - lmbda * M, np.column_stack([identity - M, reward]))
    return solved[:, :-1], solved[:, -1]


def _solve_singular(A: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a solution of Aw = b. All solutions give the same values in weighted states."""
    if len(A) <= MAX_PSEUDO_INVERSE or not A.any():
        return np.linalg.pinv(A, rtol=RANK_TOLERANCE) @ b
    # A tiny addition to the diagonal makes A invertible, which is far quicker to solve.
    shift = RANK_TOLERANCE * np.linalg.norm(A, ord=1)
    return np.linalg.solve(A + shift * np.eye(len(A)), b)
