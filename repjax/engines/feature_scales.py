"""Rejecting a data set whose columns' units would mislead a policy about the size of a reward.

Policies take `norm_max`·`arm_norm` for that size. Where the large entries of θ multiply the small
columns of the arms, it is too large by the ratio of the columns' scales.
"""

import numpy as np

from .._config.parameters import contains_tracer
from ..envs import Dataset
from ..errors import ImpossibleError
from ..protocols import Environment, Policy
from ..protocols.binding import iter_components

_MAX_OVERESTIMATE = 100
"""With columns of one scale, the factor is at most √d, which is at most 64."""


def check_feature_scales(policy: Policy, env: Environment) -> None:
    """Raise ImpossibleError if `policy` relies on a reward scale that `env` overestimates."""
    if not isinstance(env, Dataset) or env._arms is None:
        return
    problem = env.problem
    if contains_tracer(env._thetas, env._arms, problem):
        return
    column_squares = np.mean(np.square(np.asarray(env._arms, float)), axis=0)
    reward_scale = np.sqrt(np.max(np.square(np.asarray(env._thetas, float)) @ column_squares))
    if reward_scale == 0 or problem._reward_scale <= _MAX_OVERESTIMATE * reward_scale:
        return
    for component in iter_components(policy):
        if component._relies_on_reward_scale(problem):
            scales = np.sqrt(column_squares[column_squares > 0])
            raise ImpossibleError(
                f"{type(component).__name__} takes ‖θ‖·‖x‖ = {problem._reward_scale:.3g} for the "
                f"size of a reward, but it is about {reward_scale:.3g}: the columns of arms have "
                f"scales from {scales.min():.3g} to {scales.max():.3g}. Divide each column of arms "
                "by its root mean square, and multiply that column of tasks by the same number, "
                "which changes no reward."
            )
