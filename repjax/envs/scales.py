"""Fitting the noise and the norm of a linear model to recorded rewards."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..data.tables import Matrix


class _Fit(NamedTuple):
    loss: float
    """Twice the negative log-likelihood, up to a constant. It is first, so `min` compares it."""
    log_ratio: float
    """log(ρ²/σ²)."""
    noise_variance: float


def fit_scales(tasks: Iterable[tuple[Matrix, Matrix]]) -> dict[str, float]:
    """Return the maximum-likelihood `noise` σ and `norm_max` ρ, under θ ~ N(0, ρ²I/d).

    Each task is a pair of features [n, d] and rewards [n]. Both results are rounded to three
    significant digits, so that they are the same on every machine.
    """
    gains_by_task = []
    squared_projections_by_task = []
    residual_sum_of_squares = 0.0
    reward_count = 0
    for features, rewards in tasks:
        left_vectors, singular_values, _ = np.linalg.svd(features, full_matrices=False)
        task_squares = (rewards @ left_vectors) ** 2
        gains_by_task.append(singular_values**2 / features.shape[1])
        squared_projections_by_task.append(task_squares)
        residual_sum_of_squares += max(float(rewards @ rewards - task_squares.sum()), 0.0)
        reward_count += len(rewards)
    gains = np.concatenate(gains_by_task)
    squared_projections = np.concatenate(squared_projections_by_task)

    def fit_noise(log_ratio: float) -> _Fit:
        """Given ρ²/σ², the optimal σ² has a closed form."""
        relative_variances = 1 + np.exp(log_ratio) * gains
        sum_of_squares = residual_sum_of_squares + np.sum(squared_projections / relative_variances)
        noise_variance = max(sum_of_squares / reward_count, 1e-6)
        loss = reward_count * np.log(noise_variance) + np.log(relative_variances).sum()
        return _Fit(loss, log_ratio, noise_variance)

    coarse_fit = min(map(fit_noise, np.arange(-8, 18, 0.5)))
    fit = min(map(fit_noise, coarse_fit.log_ratio + np.linspace(-0.5, 0.5, 101)))
    squared_scales = {
        "noise": fit.noise_variance,
        "norm_max": fit.noise_variance * np.exp(fit.log_ratio),
    }
    return {name: float(f"{square**0.5:.3g}") for name, square in squared_scales.items()}
