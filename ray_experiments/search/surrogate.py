"""A Gaussian process that estimates losses from noisy runs, over a space's unit cube.

Its kernel is Matérn 5/2 with a length scale for each axis, as in Rasmussen and Williams, "Gaussian
Processes for Machine Learning" (2006), whose equations 2.25, 2.26 and 5.9 it uses.
"""

import math

import numpy as np
from scipy import linalg, optimize, special

from ray_experiments.search.space import compute_ranks

MAX_TRAINING_POINTS = 200  # A fit takes time cubic in this.
MAX_FIT_ITERATIONS = 25
# The medians of the log-normal priors, for losses of variance 1. A length scale's prior grows
# with the square root of the axis count, as distances do.
PRIOR_LENGTH_SCALE, PRIOR_SIGNAL_VARIANCE, PRIOR_RESIDUAL_VARIANCE = 0.3, 0.5, 0.3
PRIOR_LOG_STDDEV = 1.0
MEAN_VARIANCE = 1.0  # of the constant term
# The share of one run's residual variance that is seed noise. The rest is the instance's own
# deviation from the smooth function, which further seeds do not average away.
NOISE_SHARE = 0.5
# Hyperparameters and estimates are rounded, so that a machine's rounding errors decide nothing.
LOG_DECIMALS, LOSS_DECIMALS = 1, 6


def normalize_losses(losses: np.ndarray) -> np.ndarray:
    """Combine `losses` of (tasks, instances) into one value each, on a standard normal scale.

    Ranks are used, since returns have heavy tails, and failed runs have infinite losses.
    """
    quantiles = np.array([(compute_ranks(row) - 0.5) / len(row) for row in losses])
    combined = special.ndtri(quantiles).mean(axis=0)
    return (combined - combined.mean()) / (combined.std() or 1)


def select_training_rows(losses: np.ndarray) -> np.ndarray:
    """Return at most MAX_TRAINING_POINTS indices: of the best losses, and evenly of the rest."""
    if len(losses) <= MAX_TRAINING_POINTS:
        return np.arange(len(losses))
    order, half = np.argsort(losses, kind="stable"), MAX_TRAINING_POINTS // 2
    return order[np.r_[:half, np.linspace(half, len(order) - 1, half).astype(int)]]


class GaussianProcess:
    """A posterior over losses, whose hyperparameters maximize their own posterior.

    Args:
        vectors: The observed points, as (points, axes), with NaN for inactive axes.
        losses: From `normalize_losses`. Each is of the mean of `run_counts` runs.
        is_categorical: For each axis. Different values of such an axis are all equally far apart.
        prior_means: What a cheaper measurement predicts of `losses`, or zeros.

    Attributes:
        estimates: The posterior mean loss of each observed point.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        losses: np.ndarray,
        run_counts: np.ndarray,
        is_categorical: np.ndarray,
        prior_means: np.ndarray,
    ) -> None:
        self._is_categorical = is_categorical
        rows = select_training_rows(losses)
        self._vectors, targets = vectors[rows], losses - prior_means
        noise_shares = NOISE_SHARE / run_counts
        residual_shares = 1 - NOISE_SHARE + noise_shares
        distances = self._compute_squared_distances(self._vectors, self._vectors)
        parameters = _fit_hyperparameters(distances, targets[rows], residual_shares[rows])
        self._length_scales, (self._signal_variance, residual) = parameters[:-2], parameters[-2:]
        self._residual_variance = residual
        covariance = self.compute_covariance(self._vectors, self._vectors)
        covariance += np.diag(residual * residual_shares[rows])
        self._cholesky = linalg.cholesky(covariance, lower=True)
        self._weights = linalg.cho_solve((self._cholesky, True), targets[rows])

        # A point outside the training set is predicted, and then updated with its own loss.
        weights = np.empty(len(losses))
        others = np.setdiff1d(np.arange(len(losses)), rows)
        means, variances, _ = self.predict(vectors[others])
        weights[others] = (targets[others] - means) / (
            variances + residual * residual_shares[others]
        )
        weights[rows] = self._weights
        self.estimates = (losses - residual * noise_shares * weights).round(LOSS_DECIMALS)

    def predict(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the posterior mean and variance at new `vectors`, less their prior means.

        The third value is a factor F, such that the posterior covariance is the prior's less FᵀF.
        """
        cross = self.compute_covariance(self._vectors, vectors)
        factor = linalg.solve_triangular(self._cholesky, cross, lower=True)
        variances = self._signal_variance + MEAN_VARIANCE - (factor**2).sum(axis=0)
        return self._weights @ cross, np.maximum(variances, 0), factor

    def select_batch(
        self, vectors: np.ndarray, prior_means: np.ndarray, count: int, exploration: float
    ) -> list[int]:
        """Return the indices of `count` of `vectors`, each with the lowest confidence bound.

        The bound is the mean less `exploration` standard deviations. Each choice lowers the
        variance around it as an observation would, which spreads the batch (Desautels, Krause and
        Burdick, 2014).
        """
        means, variances, factor = self.predict(vectors)
        means += prior_means
        row_count = len(factor)
        factor = np.vstack([factor, np.zeros((count, len(vectors)))])
        chosen: list[int] = []
        for row in range(row_count, row_count + min(count, len(vectors))):
            bounds = means - exploration * np.sqrt(np.maximum(variances, 0))
            index = int(bounds.round(LOSS_DECIMALS).argmin())
            chosen.append(index)
            means[index] = np.inf
            covariance = self.compute_covariance(vectors[[index]], vectors)[0]
            covariance -= factor[:, index] @ factor
            factor[row] = covariance / math.sqrt(abs(variances[index]) + self._residual_variance)
            variances -= factor[row] ** 2
        return chosen

    def compute_covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the prior covariance, as (len(first), len(second))."""
        scaled = np.zeros((len(first), len(second)))
        for axis, length_scale in enumerate(self._length_scales):
            scaled += self._compute_axis_distances(first, second, axis) / length_scale**2
        return self._signal_variance * _compute_matern(scaled)[0] + MEAN_VARIANCE

    def _compute_squared_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        distances = np.empty((first.shape[1], len(first), len(second)))
        for axis in range(len(distances)):
            distances[axis] = self._compute_axis_distances(first, second, axis)
        return distances

    def _compute_axis_distances(
        self, first: np.ndarray, second: np.ndarray, axis: int
    ) -> np.ndarray:
        """Return squared distances on one axis. An inactive number is at its axis's center."""
        inactive = -1 if self._is_categorical[axis] else 0.5
        left, right = (
            np.where(np.isnan(side[:, axis]), inactive, side[:, axis]) for side in (first, second)
        )
        differences = left[:, np.newaxis] - right
        # Two categories are as far apart as the ends of half of a range.
        return 0.25 * (differences != 0) if self._is_categorical[axis] else differences**2


def _compute_matern(squared_distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Matérn 5/2 correlation, and its derivative by `squared_distances`."""
    radius = np.sqrt(5 * squared_distances)
    decay = np.exp(-radius)
    return (1 + radius + radius**2 / 3) * decay, -5 / 6 * (1 + radius) * decay


def _fit_hyperparameters(
    distances: np.ndarray, targets: np.ndarray, residual_shares: np.ndarray
) -> np.ndarray:
    """Return the length scales, the signal variance and the residual variance.

    Args:
        distances: Squared, as (axes, points, points).
    """
    axis_count, point_count = len(distances), len(targets)
    flat_distances = distances.reshape(axis_count, point_count**2)
    length_scales = [PRIOR_LENGTH_SCALE * math.sqrt(axis_count)] * axis_count
    prior = np.log([*length_scales, PRIOR_SIGNAL_VARIANCE, PRIOR_RESIDUAL_VARIANCE])
    identity = np.eye(point_count)

    def compute_loss_and_gradient(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        precisions, (signal, residual) = np.exp(-2 * logarithms[:-2]), np.exp(logarithms[-2:])
        correlation, derivative = _compute_matern(
            (precisions @ flat_distances).reshape(point_count, point_count)
        )
        covariance = signal * correlation + MEAN_VARIANCE + identity * residual * residual_shares
        cholesky = linalg.cho_factor(covariance, check_finite=False)
        inverse = linalg.cho_solve(cholesky, identity, check_finite=False)
        weights = inverse @ targets
        by_covariance = (inverse - np.outer(weights, weights)) / 2
        gradient = np.r_[
            -2 * signal * precisions * (flat_distances @ (by_covariance * derivative).ravel()),
            signal * (by_covariance * correlation).sum(),
            residual * by_covariance.diagonal() @ residual_shares,
        ]
        deviations = (logarithms - prior) / PRIOR_LOG_STDDEV
        loss = (targets @ weights + deviations @ deviations) / 2
        return loss + np.log(cholesky[0].diagonal()).sum(), gradient + deviations / PRIOR_LOG_STDDEV

    solution = optimize.minimize(
        compute_loss_and_gradient,
        prior,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(prior - 5 * PRIOR_LOG_STDDEV, prior + 5 * PRIOR_LOG_STDDEV),
        options={"maxiter": MAX_FIT_ITERATIONS, "ftol": 1e-4},
    )
    return np.exp(solution.x.round(LOG_DECIMALS))
