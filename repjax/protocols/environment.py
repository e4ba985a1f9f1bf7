"""The round-by-round environment protocol."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import Configured
from .._xla.gradient_guards import ARGMAX_DISCONTINUITY, guard_gradient
from ..linalg.columns import get_column_scales
from .capabilities import EnvCapabilities
from .declarations import get_declared_flag
from .observation import is_arm_matrix
from .policy import Policy
from .problem import Problem

ACTION_TOLERANCE = 1e-4
"""The relative error by which rounding may move a valid action."""


class Info(NamedTuple):
    """The ground truth of one round, which a policy never receives.

    Args:
        regret: The best action's mean reward minus that of the action played.
        theta: The round's true parameter [d], if there is one.
    """

    regret: Float[Array, ""]
    theta: Float[Array, " d"] | None = None


class Environment(Configured):
    """Contexts of tasks of N rounds each, with pure methods over an explicit state.

    `problem`, `total_tasks`, `init` and `step` are required.

    Attributes:
        open_ended: Whether the first tasks are the same for every `tau`, so that a sweep may take
            shorter runs as prefixes of the longest. It counts only on the class that sets it,
            since even a subclass's new default may depend on `tau`.
    """

    open_ended: ClassVar[bool] = False

    # Declarations of the `EnvCapabilities` of these names.
    _validates_actions: ClassVar[bool] = False
    _has_independent_tasks: ClassVar[bool] = False

    _singular_values: ClassVar[Mapping[str, tuple[float, ...]]] = {}
    """For each parameter, the values at which one seed's derivative in it is not finite."""

    @property
    @abc.abstractmethod
    def problem(self) -> Problem:
        """What policies know in advance."""

    @property
    @abc.abstractmethod
    def total_tasks(self) -> Any:
        """The number of tasks in all contexts."""

    def context_end(self, number: ArrayLike) -> Any:
        """Locate the end of a context.

        Args:
            number: The context's index, from 0.

        Returns:
            The index of the first task after that context.
        """
        return self.total_tasks

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> PyTree:
        """Create the state before the first context.

        Args:
            key: A PRNG key.

        Returns:
            A pytree whose structure, shapes and dtypes the other methods preserve.
        """

    def begin_context(self, state: PyTree, number: Int[Array, ""], key: PRNGKeyArray) -> PyTree:
        """Start a context.

        Args:
            state: The current state.
            number: The context's index, from 0.
            key: A PRNG key.

        Returns:
            The next state.
        """
        return state

    def begin_task(self, state: PyTree, index: Int[Array, ""], key: PRNGKeyArray) -> PyTree:
        """Start a task.

        Args:
            state: The current state.
            index: The task's index, from 0 over all contexts.
            key: A PRNG key.

        Returns:
            The next state.
        """
        return state

    def observe(self, state: PyTree) -> PyTree:
        """Return what the policy sees before it acts.

        Args:
            state: The current state.

        Returns:
            The arms [K, d], None on the unit ball, or any pytree that the policy understands.
        """
        return None

    @abc.abstractmethod
    def step(
        self, state: PyTree, action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, ""], Info]:
        """Play one round.

        Args:
            state: The current state.
            action: The policy's action [d].
            key: A PRNG key.

        Returns:
            The next state, the reward, and the round's `Info`.
        """

    def basis(self, state: PyTree) -> Float[Array, "d r"] | None:
        """Return the true basis, for told policies and for `subspace_error`.

        Args:
            state: The current state.

        Returns:
            The current context's orthonormal basis [d, r], or None if it has none.
        """
        return None

    def task_prior(self, state: PyTree) -> tuple[Float[Array, " d"], Float[Array, "d r"]] | None:
        """Return the true distribution of the context's θ, for told policies.

        Args:
            state: The current state.

        Returns:
            The mean [d] and a root [d, r] of the covariance, or None if θ is not Gaussian.
        """
        return None

    # For the engines.

    def _get_capabilities(self) -> EnvCapabilities:
        return EnvCapabilities(
            skip_obstacle=f"{type(self).__name__} is not a LinearEnvironment",
            validates_actions=get_declared_flag(
                self, "_validates_actions", depends_on=("observe", "step")
            ),
            has_independent_tasks=get_declared_flag(
                self, "_has_independent_tasks", depends_on=("begin_task", "context_end")
            ),
            is_open_ended="open_ended" in vars(type(self)) and self.open_ended,
        )

    @property
    def _base_env(self) -> "Environment":
        """The environment in which a single task is played: this one, or the one that it wraps."""
        return self

    def _check_policy(self, policy: Policy) -> None:
        """Reject `policy`, where the environment can name a better alternative than it can."""

    def _check_float32(self, policy: Policy) -> None:
        """Reject what float32 would get wrong, where `problem` does not let `policy` detect it."""

    def _simplify(self) -> Self:
        """Return an equivalent environment that omits its disabled options from the program."""
        return self

    def _get_task_axes(self) -> PyTree:
        """Return the `vmap` axes of the state, which are None for what all tasks share."""
        return 0

    def _with_new_arms(self, state: PyTree, key: PRNGKeyArray) -> PyTree:
        """Return the state for a task that runs beside the others, before `begin_task`."""
        return state

    def _get_fixed_arms(self, state: PyTree) -> Float[Array, "K d"] | None:
        problem = self.problem
        if problem.K is None or problem.fresh:
            return None
        observation = self.observe(state)
        return observation if is_arm_matrix(observation, problem.d) else None

    def _get_cluster_labels(self, state: PyTree) -> Int[Array, " tau"] | None:
        """Return each task's cluster, if `problem.clusters` is set."""
        return None

    # For the results.

    def _get_cell_variables(self) -> dict[str, Any]:
        """Return extra variables of the results, each as its dimensions and its values."""
        return {}

    def _get_report_labels(self) -> dict[str, Any]:
        """Return its names for `regret` and a `switch`, and the `keys` in a figure's title."""
        return {}

    def _describe_tables(self) -> dict[str, Any]:
        """Return what was read from each parameter that names a user's table."""
        return {}

    def _is_outside_theorem(self) -> bool:
        problem = self.problem
        is_too_short = problem.d**2 >= problem.N or problem.r**2 >= self.context_end(0)
        return not problem.cards and bool(is_too_short)


def step_with_validation(
    env: Environment, state: PyTree, action: Float[Array, " d"], key: PRNGKeyArray
) -> tuple[PyTree, Float[Array, ""], Info]:
    """Call `env.step`, and give an action that is not available a regret of NaN."""
    next_state, reward, info = env.step(state, action, key)
    if env.problem.K is not None:  # Looking up the action would drop its gradient guard.
        reward, regret = guard_gradient((reward, info.regret), action, ARGMAX_DISCONTINUITY)
        info = info._replace(regret=regret)
    if not env._get_capabilities().validates_actions:
        is_valid = _is_action_valid(action, env.observe(state), env.problem)
        if is_valid is not None:
            info = info._replace(regret=jnp.where(is_valid, info.regret, jnp.nan))
    return next_state, reward, info


def _is_action_valid(
    action: Float[Array, " d"], observation: PyTree, problem: Problem
) -> Bool[Array, ""] | None:
    """Return None if only the environment knows which actions `observation` allows."""
    arms: Any = problem.arms if observation is None else observation
    if arms is None and problem.K is None:
        return jnp.linalg.norm(action) <= 1 + ACTION_TOLERANCE
    if is_arm_matrix(arms, problem.d) and len(arms) == problem.K:
        arms = jnp.asarray(arms, float)
        tolerances = ACTION_TOLERANCE * get_column_scales(arms)
        return jnp.any(jnp.all(jnp.abs(arms - action) <= tolerances, axis=1))
    return None
