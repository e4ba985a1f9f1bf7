"""Planning with a known model: tabular MDPs and linear-quadratic control.

Every function is for one problem, and works inside `jit` and `vmap`. Invalid concrete input raises
an InputError. Invalid traced input cannot raise, and gives NaN values and the action −1.
"""

from .._config.docstrings import add_parameter_sections
from .bandit import ContextualBandit
from .discounted import policy_iteration, value_iteration
from .drone import fly_drone
from .episodes import sample_episodes
from .evaluation import evaluate_policy
from .grids import gridworld, key_and_door
from .induction import backward_induction
from .lock import combination_lock
from .mdp import TabularMDP
from .regulator import lqr

__all__ = [
    "ContextualBandit",
    "TabularMDP",
    "backward_induction",
    "combination_lock",
    "evaluate_policy",
    "fly_drone",
    "gridworld",
    "key_and_door",
    "lqr",
    "policy_iteration",
    "sample_episodes",
    "value_iteration",
]

add_parameter_sections(globals()[name] for name in __all__)
