"""`Learned` with a constant gain, and three correction terms. It has no theorem."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..linalg import join_roots
from ..posterior import Gaussian
from ..protocols import param
from .prior import Prior, Proposal

_MIN_MOMENT_GAIN = 0.02
"""The minimum weight of a task in `State.second_moment`."""
_MIN_NORM_FRACTION = 0.8
"""Below this fraction of the typical ‖θ‖², a posterior indicates that the prior lacks an axis."""


class State(NamedTuple):
    root: Float[Array, "d d"]
    second_moment: Float[Array, "d d"]
    """A long-term average of mmᵀ, where m is a task's posterior mean."""
    task_count: Float[Array, ""]


class Tracking(Prior):
    """Concentrates quickly on the tasks' subspace, and widens when that changes.

    After a task with the posterior N(m, C), Σ moves by the fraction `gain` toward C + mmᵀ plus two
    further terms, and then shrinks by `decay`. One is the square of a long-term average of mmᵀ,
    which prevents a few tasks from removing a direction by chance. The other is isotropic, and
    raises ‖m‖² + tr C to 80 % of the typical ‖θ‖²; it widens the prior after a switch.
    """

    _starts_at_zero = True

    gain: float = param(0.1, doc="weight of the latest task", low=0, high=1)
    decay: float = param(0.03, doc="fraction of the variance removed after a task", low=0, high=0.5)

    def init(self, key: PRNGKeyArray) -> State:
        _, root = self.isotropic()
        return State(root, root**2, jnp.zeros(()))

    def propose(self, state: State, key: PRNGKeyArray) -> Proposal:
        return jnp.zeros(self.problem.d), state.root

    def learn(self, state: State, posterior: Gaussian) -> State:
        problem = self.problem
        mean = posterior.mean
        task_count = state.task_count + 1

        typical_squared_norm = jnp.minimum(problem.norm_min**2, jnp.trace(state.second_moment))
        min_squared_norm = _MIN_NORM_FRACTION * typical_squared_norm
        norm_deficit = min_squared_norm - jnp.sum(mean**2) - jnp.sum(posterior.root**2)
        isotropic_std = jnp.sqrt(jnp.abs(norm_deficit) / problem.d) * (norm_deficit > 0)

        weight = jnp.maximum(2 / (task_count + 4), _MIN_MOMENT_GAIN)
        second_moment = (1 - weight) * state.second_moment + weight * jnp.outer(mean, mean)
        # Used as a root, the average is squared. That preserves variance in the tasks' directions,
        # so that a few tasks cannot remove one by chance, and adds almost none in the others.
        unit_trace_moment = second_moment / jnp.trace(second_moment)
        long_term_root = unit_trace_moment * (problem.norm_max / jnp.linalg.norm(unit_trace_moment))

        target_roots = [posterior.root, mean, long_term_root, isotropic_std * jnp.eye(problem.d)]
        root = join_roots(
            jnp.sqrt(1 - self.gain) * state.root,
            *(jnp.sqrt(self.gain) * target_root for target_root in target_roots),
        )
        return State(jnp.sqrt(1 - self.decay) * root, second_moment, task_count)
