"""The protocol of a prior."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._config import registry
from ..posterior import Gaussian
from ..protocols.component import Component
from ..protocols.declarations import overrides

Proposal = tuple[Float[Array, " d"], Float[Array, "d k"]]


class Prior(Component):
    """Proposes a Gaussian before each task, and learns from the task after it.

    Like a policy, it is hyperparameters with pure methods over an explicit state, written for one
    seed, and it has `prepare`, `self.problem` and `self.setup`. Only `propose` is required.

    Examples:
        >>> from repjax.priors import Prior
        >>> from repjax.protocols import Problem
        >>> class FirstAxis(Prior):
        ...     def propose(self, state, key):
        ...         mean, root = self.isotropic()
        ...         return mean, root[:, :1]
        >>> prior = FirstAxis().bind(Problem(d=4, r=1, N=10))
        >>> mean, root = prior.propose(None, None)
        >>> root.tolist()
        [[0.5], [0.0], [0.0], [0.0]]
    """

    _builtin_names = registry.PRIORS
    _starts_at_zero: ClassVar[bool] = False
    """Declares that its first proposal may have mean 0, which confines greedy actions to a line."""

    def init(self, key: PRNGKeyArray) -> PyTree:
        """Create the state before the first task.

        Args:
            key: A PRNG key.

        Returns:
            A pytree whose structure, shapes and dtypes the other methods preserve.
        """
        return None

    def tell(self, state: PyTree, mean: Float[Array, " d"], root: Float[Array, "d r"]) -> PyTree:
        """Receive the tasks' true distribution as each context begins. Defining this sets `told`.

        Args:
            state: The current state.
            mean: The mean [d] of θ.
            root: A matrix [d, r] such that root @ root.T is the covariance of θ.

        Returns:
            The next state.
        """
        return state

    @abc.abstractmethod
    def propose(self, state: PyTree, key: PRNGKeyArray) -> Proposal:
        """Return the next task's prior distribution, N(mean, root·rootᵀ).

        Args:
            state: The current state.
            key: A PRNG key.

        Returns:
            The mean [d] and the root [d, k], where k is static. The number of nonzero columns
            counts as the rank.
        """

    def step(
        self, state: PyTree, action: Float[Array, " d"], reward: Float[Array, ""], pulls: Any
    ) -> PyTree:
        """Learn from repeated pulls of one action.

        Args:
            state: The current state.
            action: The action [d] that was played.
            reward: The mean reward of those pulls.
            pulls: The number of those pulls.

        Returns:
            The next state.
        """
        return state

    def learn(self, state: PyTree, posterior: Gaussian) -> PyTree:
        """Learn from a finished task.

        Args:
            state: The state after the task's last reward.
            posterior: The posterior of the task's θ, starting from the proposed prior.

        Returns:
            The next state.
        """
        return state

    def diagnostics(self, state: PyTree) -> dict[str, Array]:
        """Report values to record after a task.

        Args:
            state: The state that `learn` returned.

        Returns:
            Scalars by name: see `Policy.diagnostics`.
        """
        return {}

    @property
    def told(self) -> bool:  # type: ignore[override]
        """Whether the class defines `tell`, and so receives the true distribution."""
        return overrides(self, Prior, "tell")

    def isotropic(self) -> Proposal:
        """Return the distribution N(0, ρ²I/d), where ρ is `norm_max`.

        Returns:
            Its mean [d] and a root [d, d] of its covariance.
        """
        d = self.problem.d
        return jnp.zeros(d), jnp.eye(d) * (self.problem.norm_max / d**0.5)
