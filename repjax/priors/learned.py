"""A mean and a covariance, learned from the tasks. It has no theorem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..errors import ImpossibleError, format_value
from ..linalg import join_roots
from ..posterior import Gaussian
from ..protocols import param
from .calibrated import Calibration
from .prior import Prior, Proposal


class State(NamedTuple):
    """The state of online expectation–maximisation."""

    mean: Float[Array, " d"]
    root: Float[Array, "d d"]
    """Unlike the covariance itself, a root stays positive semidefinite under rounding."""
    task_count: Float[Array, ""]


class Learned(Prior):
    """Fits a Gaussian to the tasks, with no step size. It does not need the rank.

    Given `pace` or `patience`, it takes steps of online expectation–maximisation instead.

    Raises:
        ImpossibleError: If `patience` is less than `pace`.

    Examples:
        >>> from repjax.policies import LinTS
        >>> from repjax.priors import Learned
        >>> LinTS(prior="learned").prior == Learned()
        True
        >>> policy = LinTS(prior=Learned(pace=4), lazy=0.3)
    """

    _starts_at_zero = True

    pace: float | None = param(
        None, doc="the step size after task s is pace/(s + patience) (10)", low=0, high=1e6
    )
    centred: bool = param(True, doc="learn the mean as well as the covariance", static=True)
    patience: float | None = param(
        None, doc="offset that reduces the first step sizes (2·pace)", low=0, high=1e9, kw_only=True
    )

    def __check_init__(self) -> None:
        pace = self._effective_pace
        patience = self.patience
        if patience is not None and not contains_tracer(pace, patience) and patience < pace:
            raise ImpossibleError(
                f"patience = {format_value(patience)} is less than pace = {format_value(pace)}. "
                "Raise patience, or lower pace."
            )

    def init(self, key: PRNGKeyArray) -> Any:
        if self._is_calibrated:
            return Calibration.create_isotropic(self.problem.d)
        return State(*self.isotropic(), jnp.zeros(()))

    def propose(self, state: Any, key: PRNGKeyArray) -> Proposal:
        return state.mean * self._state_unit, state.root * self._state_unit

    def learn(self, state: Any, posterior: Gaussian) -> Any:
        if self._is_calibrated:
            return state.record_task(
                posterior.mean / self._state_unit, posterior.root / self._state_unit, self.centred
            )
        task_count = state.task_count + 1
        residual = posterior.mean - state.mean
        pace = self._effective_pace
        patience = 2 * pace if self.patience is None else self.patience
        gain = pace / (task_count + patience)
        mean_gain = gain if self.centred else 0
        root = join_roots(
            jnp.sqrt(1 - gain) * state.root,
            jnp.sqrt(gain) * posterior.root,
            jnp.sqrt(gain * (1 - mean_gain)) * residual,
        )
        return State(state.mean + mean_gain * residual, root, task_count)

    @property
    def _is_calibrated(self) -> bool:
        return self.pace is None and self.patience is None

    @property
    def _effective_pace(self) -> float:
        return 10.0 if self.pace is None else self.pace

    @property
    def _state_unit(self) -> Any:
        """The unit of θ in which the state has its mean and its root."""
        return self.problem.norm_max / self.problem.d**0.5 if self._is_calibrated else 1.0
