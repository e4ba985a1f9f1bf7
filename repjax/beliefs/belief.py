"""The protocol of a belief."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._config import registry
from ..errors import InputError
from ..linalg import get_machine_epsilon
from ..protocols.component import Component
from ..protocols.declarations import get_declared_flag, is_declaration_valid, overrides

Mean = Float[Array, " d"]
Root = Float[Array, "d k"]

_REQUIRED_METHODS = ("start", "step", "read")
"""Every declaration of a belief depends on these methods."""


class Belief(Component):
    """Defines how the rewards of one task update the Gaussian that its prior proposed.

    Like a policy, it is hyperparameters with pure methods over an explicit state, written for one
    seed. It has `prepare`, `self.problem`, `self.setup` and `self.noise`.

    Examples:
        >>> from repjax.beliefs import Belief
        >>> from repjax.policies import LinTS
        >>> class GradientDescent(Belief):
        ...     def start(self, mean, root):
        ...         return mean, root
        ...
        ...     def step(self, state, action, reward):
        ...         mean, root = state
        ...         return mean + 0.1 * (reward - action @ mean) * action, 0.99 * root
        ...
        ...     def read(self, state):
        ...         return state
        >>> policy = LinTS(belief=GradientDescent())
    """

    _builtin_names = registry.BELIEFS
    _has_exact_state: ClassVar[bool] = False
    """Declares that its state is a `Gaussian` that only `Gaussian.update` changes."""

    @abc.abstractmethod
    def start(self, mean: Mean, root: Root) -> PyTree:
        """Create the state for a task whose prior is N(mean, root @ root.T).

        Args:
            mean: The prior's mean [d].
            root: A root [d, k] of the prior's covariance.

        Returns:
            A pytree whose structure, shapes and dtypes `step` preserves.
        """

    @abc.abstractmethod
    def step(self, state: PyTree, action: Float[Array, " d"], reward: Float[Array, ""]) -> PyTree:
        """Learn from one round.

        Args:
            state: The current state.
            action: The action [d] that was played.
            reward: Its reward.

        Returns:
            The next state.
        """

    @abc.abstractmethod
    def read(self, state: PyTree) -> tuple[Mean, Root]:
        """Return the current distribution of θ.

        Args:
            state: The current state.

        Returns:
            The mean [d], and a root [d, k] of the covariance.
        """

    def step_held(
        self, state: PyTree, action: Float[Array, " d"], reward: Float[Array, ""], pulls: Any
    ) -> PyTree:
        """Learn from repeated pulls of one action, as `pulls` calls of `step` would.

        A policy with `lazy` requires this method.

        Args:
            state: The current state.
            action: The action [d] that was repeated.
            reward: The mean reward of those pulls.
            pulls: The number of those pulls.

        Returns:
            The next state.

        Raises:
            InputError: If the belief can learn only from single rounds.
        """
        raise InputError(f"{type(self).__name__} has no step_held. Pass it one round at a time.")

    @property
    def _is_exact(self) -> bool:
        return get_declared_flag(self, "_has_exact_state", depends_on=_REQUIRED_METHODS)

    @property
    def _supports_step_held(self) -> bool:
        is_valid = is_declaration_valid(self, "step_held", depends_on=_REQUIRED_METHODS)
        return is_valid and overrides(self, Belief, "step_held")

    def _call_step_held(self, state: PyTree, action: Array, reward: Array, pulls: Any) -> PyTree:
        """Call `step_held`, unless it is inherited from a class with another `step`."""
        if self._supports_step_held:
            return self.step_held(state, action, reward, pulls)
        return Belief.step_held(self, state, action, reward, pulls)

    def _get_information(self, state: PyTree, prior_root: Root) -> Float[Array, ""]:
        """Call `_compute_information`, unless it is inherited from a class with another state."""
        if is_declaration_valid(self, "_compute_information", depends_on=_REQUIRED_METHODS):
            return self._compute_information(state, prior_root)
        return Belief._compute_information(self, state, prior_root)

    def _compute_information(self, state: PyTree, prior_root: Root) -> Float[Array, ""]:
        """Return the growth of ln det V. Directions that the prior's root lacks cancel."""
        min_std = 16 * get_machine_epsilon() * jnp.maximum(jnp.linalg.norm(prior_root), 1e-15)
        prior_log_det = _compute_log_det(prior_root, min_std)
        _, root = self.read(state)
        return prior_log_det - _compute_log_det(root, min_std)


def _compute_log_det(root: Root, min_std: Float[Array, ""]) -> Float[Array, ""]:
    """Return ln det(root·rootᵀ + least²·I), by QR: the product would round min_std² away."""
    upper = jnp.linalg.qr(jnp.vstack([root.T, min_std * jnp.eye(len(root))]), mode="r")
    return 2 * jnp.sum(jnp.log(jnp.abs(jnp.diagonal(upper))))
