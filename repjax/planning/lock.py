"""The combination lock, in which a wrong action affects only the final reward."""

from typing import Any

import numpy as np

from .._config.parameters import contains_tracer
from ..errors import InputError, format_value
from .inputs import as_array, as_count
from .mdp import TabularMDP


def combination_lock(horizon: int, code: Any = None) -> TabularMDP:
    """Build an MDP whose only reward requires the sequence of actions `code`.

    An episode starts in state 0, and a wrong action leads to the absorbing state 1. The last
    correct action has reward 1, and all others have reward 0. It has no gradient.

    Args:
        horizon: The number of steps H. Static.
        code: The correct action, 0 or 1, at each step, shape [H]. All 0 by default. May be traced.

    Returns:
        An MDP with 2 states, 2 actions and horizon H.

    Raises:
        InputError: If `horizon` is not a positive integer, or `code` has another shape or a
            concrete entry other than 0 and 1.
    """
    horizon = as_count("horizon", horizon)
    code = np.zeros(horizon) if code is None else as_array("code", code)
    if code.shape != (horizon,):
        raise InputError(f"code has shape {code.shape}. Give {horizon} actions, one for each step.")
    if not contains_tracer(code) and not np.isin(code, (0, 1)).all():
        raise InputError(
            f"code = {format_value(code.tolist())} must contain only the actions 0 and 1."
        )
    is_correct = code[:, None, None] == np.array([0, 1])
    is_wrong = code[:, None, None] == np.array([1, 0])
    in_state_0 = np.array([[1.0], [0.0]])
    # A traced entry other than 0 and 1 leaves a row of zeros in P, which the solvers detect.
    success_probability = in_state_0 * is_correct
    failure_probability = in_state_0 * is_wrong + (1 - in_state_0)
    transitions_to_0 = success_probability[..., None] * np.array([1, 0])
    transitions_to_1 = failure_probability[..., None] * np.array([0, 1])
    is_last_step = np.arange(horizon) == horizon - 1
    P = transitions_to_0 + transitions_to_1
    R = success_probability * is_last_step[:, None, None]
    return TabularMDP(P, R, start=[1, 0])
