"""RAGE's rule in float64 NumPy, with a design from SciPy."""

from itertools import combinations

import numpy as np
from scipy import optimize


def list_differences(arms):
    return np.array([first - second for first, second in combinations(arms, 2)])


def compute_variances(arms, weights, directions):
    inverse = np.linalg.pinv(arms.T * np.asarray(weights, float) @ arms, rcond=1e-13)
    return np.sum(directions @ inverse * directions, axis=1)


def compute_min_rho(arms, directions):
    """Minimise the largest variance as a constrained program, whose last unknown is its bound."""
    K = len(arms)
    uniform = np.full(K, 1 / K)
    scale = compute_variances(arms, uniform, directions).max()
    constraints = [
        {"type": "eq", "fun": lambda x: x[:K].sum() - 1},
        {
            "type": "ineq",
            "fun": lambda x: x[K] - compute_variances(arms, x[:K], directions) / scale,
        },
    ]
    solution = optimize.minimize(
        lambda x: x[K],
        np.append(uniform, 1),
        method="SLSQP",
        bounds=[(1e-7, 1)] * K + [(0, None)],
        constraints=constraints,
        options={"maxiter": 500, "ftol": 1e-9},
    )
    weights = solution.x[:K] / solution.x[:K].sum()
    return compute_variances(arms, weights, directions).max()


def compute_log_term(K, level, delta):
    return np.log(2 * K**2 * level**2 / delta)


def compute_phase_length(arms, is_active, level, noise, norm_max, delta):
    """Return the pulls of a phase under an exactly optimal design, before rounding."""
    rho = compute_min_rho(arms, list_differences(arms[is_active]))
    reward_scale = norm_max * np.linalg.norm(arms, axis=1).max()
    log_term = compute_log_term(len(arms), level, delta)
    return 2.2 * 4**level * rho * (noise / reward_scale) ** 2 * log_term


def eliminate_arms(arms, is_active, level, actions, rewards, noise, delta):
    """Return the arms that remain after a phase with these `actions` and `rewards`."""
    estimate = np.linalg.lstsq(actions, rewards, rcond=None)[0]
    inverse = np.linalg.pinv(actions.T @ actions)
    radius = noise * np.sqrt(2 * compute_log_term(len(arms), level, delta))

    def is_beaten(arm):
        differences = arms[is_active] - arm
        widths = np.sqrt(np.sum(differences @ inverse * differences, axis=1))
        return np.any(differences @ estimate > radius * widths)

    return is_active & ~np.array([is_beaten(arm) for arm in arms])
