"""Closed forms of the paper's regret bound, and of the mean regret of explore-then-commit."""

import math
from typing import Any

import numpy as np
from scipy import special

from ..errors import InputError, as_integer, as_number

AXES = ("d", "r", "N", "tau")


def bound(d: Any, r: Any, N: Any, tau: Any, constants: tuple[float, float] = (1.0, 1.0)) -> Any:
    """Return the paper's regret bound, c₁·d√(τrN) + c₂·τr√N.

    Args:
        d: The dimension of the tasks. Like `r`, `N` and `tau`, it is a number or an array.
        r: The dimension of their subspace.
        N: The number of rounds in each task.
        tau: The number of tasks.
        constants: The constants c₁ and c₂.

    Returns:
        The bound, with the broadcast shape of `d`, `r`, `N` and `tau`.

    Examples:
        >>> from repjax.analysis import bound
        >>> float(bound(d=10, r=2, N=10_000, tau=50))
        20000.0
    """
    c1, c2 = constants
    sqrt_N = np.sqrt(1.0 * N)
    return c1 * sqrt_N * d * np.sqrt(1.0 * tau * r) + c2 * sqrt_N * tau * r


def expected_regret(
    k: int, N: float, *, pulls: int | None = None, noise: float = 1.0, norm: float = 1.0
) -> float:
    """Return the exact mean regret of one task of explore-then-commit on k orthonormal arms.

    It assumes Gaussian noise and a θ whose direction is uniform in the arms' span. With the default
    `pulls`, it is the regret of RE at k = d and of the oracle at k = r.

    Args:
        k: The number of orthonormal arms that are explored.
        N: The number of rounds. It must be an integer, but may be written as a float such as 1e4.
        pulls: The number of pulls of each arm before the commit. The default is √N.
        noise: The standard deviation of the reward noise.
        norm: The norm of θ.

    Returns:
        The expected cumulative regret over the N rounds.

    Raises:
        InputError: If an argument is out of range, k·`pulls` exceeds `N`, or `pulls` is omitted and
            `N` is not a perfect square.

    Examples:
        >>> from repjax.analysis import expected_regret
        >>> round(expected_regret(20, 10_000), 2)
        2673.96
    """
    k = as_integer("k", k, 1)
    N = as_integer("N", N, 1)
    noise = as_number("noise", noise, 0)
    norm = as_number("norm", norm, 0)
    if pulls is None and math.isqrt(N) ** 2 != N:
        raise InputError(f"N = {N} is not a square, so arms are pulled unequally. Give pulls.")
    pulls_per_arm = math.isqrt(N) if pulls is None else as_integer("pulls", pulls, 1)
    exploration_rounds = k * pulls_per_arm
    if exploration_rounds > N:
        raise InputError(f"k·pulls = {exploration_rounds} is more than N = {N}. Lower pulls.")
    mean_cosine = 1.0  # Of the angle between θ and the committed action.
    if noise > 0:
        signal_to_noise = norm * math.sqrt(pulls_per_arm) / noise
        gamma_ratio = special.poch(k / 2 + 1, -0.5)
        hypergeometric = special.hyp1f1(0.5, k / 2 + 1, -(signal_to_noise**2) / 2)
        mean_cosine = signal_to_noise * gamma_ratio / math.sqrt(2) * hypergeometric
    commit_rounds = N - exploration_rounds
    return float(norm * (exploration_rounds + commit_rounds * (1 - mean_cosine)))
