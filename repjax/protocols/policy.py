"""The round-by-round policy protocol."""

import abc
import itertools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._config import registry
from ..errors import ImpossibleError, InputError
from .binding import Bindable
from .capabilities import PolicyCapabilities
from .declarations import find_defining_class, overrides
from .play_order import PlayOrder
from .problem import Problem


class Policy(Bindable):
    """Hyperparameters, with pure methods over an explicit state. Write it for one seed.

    Only `init` and `act` are required. The fields are the constructor's arguments and the keys of
    a spec. Numeric fields are traced unless they are declared with `param(static=True)`.

    Attributes:
        told: Whether the engine calls `tell`, which is the only way for the true basis to reach a
            policy. Defining `tell` sets it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import repjax
        >>> class FirstAxis(Policy):
        ...     def init(self, key):
        ...         return None
        ...
        ...     def act(self, state, observation, key):
        ...         return jnp.eye(self.problem.d)[0]
        >>> env = repjax.envs.Subspace(d=3, r=1, N=10, tau=2)
        >>> repjax.simulate(FirstAxis(), env, seeds=8).regret.shape
        (8,)
    """

    told: ClassVar[bool] = False

    _builtin_names = registry.POLICIES

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        infer_told(cls, "tell")

    def bind(self, problem: Problem) -> Self:
        name = type(self).__name__
        capabilities = self._get_capabilities()
        order = capabilities.play_order
        if order not in (PlayOrder.SEQUENCE, problem._play_order):
            reject_card_sorting(self, problem)
            raise ImpossibleError(
                f"{name} plays tasks {order.description}, and these come "
                f"{problem._play_order.description}. Set {order} = true under [env], or in Python "
                f"use repjax.envs.{order.title()}(env)."
            )
        bound = super().bind(problem)
        if problem.fresh and capabilities.holds_actions:
            raise ImpossibleError(
                f"{name} holds an arm, but fresh arms last one round. Use fixed arms or the unit "
                "ball, or write it as a Policy."
            )
        if not capabilities.needs_repeater and not overrides(self, Policy, "hold"):
            _reject_unrepeated_components(self)
        return bound

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> PyTree:
        """Create the state before the first task.

        Args:
            key: A PRNG key.

        Returns:
            A pytree whose structure, shapes and dtypes the other methods preserve.
        """

    def tell(self, state: PyTree, basis: Float[Array, "d r"], key: PRNGKeyArray) -> PyTree:
        """Receive the true basis as each context begins. Called only if `told` is set.

        Args:
            state: The current state.
            basis: The context's orthonormal basis [d, r].
            key: A PRNG key.

        Returns:
            The next state.
        """
        return state

    def tell_prior(
        self, state: PyTree, mean: Float[Array, " d"], root: Float[Array, "d r"]
    ) -> PyTree:
        """After `tell`, receive the tasks' distribution, if the environment's is Gaussian.

        Args:
            state: The current state.
            mean: The mean [d] of θ.
            root: A matrix [d, r] such that root @ root.T is the covariance of θ.

        Returns:
            The next state.
        """
        return state

    def begin_task(self, state: PyTree, key: PRNGKeyArray) -> PyTree:
        """Prepare for a task of N rounds.

        Args:
            state: The state after the previous task.
            key: A PRNG key.

        Returns:
            The state for the task's first round.
        """
        return state

    @abc.abstractmethod
    def act(self, state: PyTree, observation: PyTree, key: PRNGKeyArray) -> Float[Array, " d"]:
        """Choose this round's action.

        Args:
            state: The current state.
            observation: The arms [K, d], a card [4, 3], or None on the unit ball.
            key: A PRNG key.

        Returns:
            The action [d]: one of the arms, or a point of the unit ball.
        """

    def step(
        self,
        state: PyTree,
        observation: PyTree,
        action: Float[Array, " d"],
        reward: Float[Array, ""],
    ) -> PyTree:
        """Learn from one round.

        Args:
            state: The state that `act` received.
            observation: The observation that `act` received.
            action: The action [d] that was played.
            reward: Its reward.

        Returns:
            The next state.
        """
        return state

    def should_stop(self, state: PyTree) -> ArrayLike:
        """Decide whether the task ends here, in which case nothing more is played or lost in it.

        It is called before each round, or for a policy that holds its actions, before each hold.

        Args:
            state: The state that `act` would receive.

        Returns:
            A boolean scalar. For a policy that plays all tasks at once, it ends all of them.
        """
        return False

    def recommend(self, state: PyTree, observation: PyTree) -> Float[Array, " d"]:
        """Choose the action that the policy believes best, for metrics such as `simple_regret`.

        Args:
            state: The state after the task's last reward, before `end_task`.
            observation: What `act` would receive in a further round.

        Returns:
            An action, as from `act`.

        Raises:
            ImpossibleError: If the policy does not define this method.
        """
        raise ImpossibleError(f"{type(self).__name__} has no `recommend`. Define that method.")

    def end_task(self, state: PyTree, key: PRNGKeyArray) -> PyTree:
        """Learn from a finished task.

        Args:
            state: The state after the task's last reward.
            key: A PRNG key.

        Returns:
            The next state, which `diagnostics` then receives.
        """
        return state

    def diagnostics(self, state: PyTree) -> dict[str, Array]:
        """Report values to record after a task.

        Args:
            state: The state that `end_task` returned.

        Returns:
            Scalars by name. The entry "basis" [d, k] is recorded as `subspace_error`, its distance
            from the true basis; all zeros mean that there is no estimate yet.
        """
        return {}

    def hold(self, state: PyTree, action: Float[Array, " d"]) -> Float[Array, ""]:
        """Choose how long to repeat an action: see `HeldPolicy`.

        Args:
            state: The state that `act` received.
            action: The action [d] that `act` returned.

        Returns:
            The number of rounds, an integer of at least 1. It is truncated at the task's end.
        """
        return jnp.ones(())

    def step_held(
        self, state: PyTree, action: Float[Array, " d"], reward: Float[Array, ""], pulls: Any
    ) -> PyTree:
        """Learn from repeated pulls of one action: see `HeldPolicy`.

        Args:
            state: The state that `act` received.
            action: The action [d] that was repeated.
            reward: The mean reward of those rounds.
            pulls: The number of those rounds.

        Returns:
            The next state.

        Raises:
            InputError: If the policy can learn only from single rounds.
        """
        raise InputError(
            f"{type(self).__name__} cannot learn from many pulls at once. Make it a "
            "repjax.protocols.HeldPolicy, or pass its rewards to `step` one by one."
        )

    def _get_capabilities(self) -> PolicyCapabilities:
        is_told_inferred = "_is_told_inferred" in vars(find_defining_class(type(self), "told"))
        return PolicyCapabilities(
            play_order=PlayOrder.SEQUENCE,
            skip_obstacle=f"{type(self).__name__} is not a PhasedPolicy or a HeldPolicy",
            requires_basis=self.told and not is_told_inferred,
            can_recommend=overrides(self, Policy, "recommend"),
            can_stop=overrides(self, Policy, "should_stop"),
        )

    def _is_holding(self, state: PyTree) -> ArrayLike:
        """Whether `step` has changed `state` within a hold, which the task engine never sees."""
        return False

    def _tell_clusters(self, state: PyTree, clusters: Int[Array, " tau"]) -> PyTree:
        """Receive each task's true cluster. Only an oracle uses it."""
        return state

    @property
    def _action_shape(self) -> tuple[int, ...]:
        problem = self.problem
        if get_play_order(self) is PlayOrder.PARALLEL:
            return problem.tau or 0, problem.d
        return (problem.d,)

    @classmethod
    def _is_valid_value(cls, value: Any) -> bool:
        """A field may also have its policies inside tuples and dicts."""
        leaves = jax.tree.leaves(value, lambda node: isinstance(node, Policy))
        return any(isinstance(leaf, Policy) for leaf in leaves)


def infer_told(policy_class: Any, method: str) -> None:
    """Set `told` on a class that defines `method`, which receives the basis, unless it sets it."""
    if "told" not in vars(find_defining_class(policy_class, "told", method)):
        policy_class.told = True
        policy_class._is_told_inferred = True


def get_play_order(policy: Policy) -> PlayOrder:
    return policy._get_capabilities().play_order


def find_overridden_method(policy: Policy, base: type, *methods: str) -> str | None:
    """Return a `skip_obstacle` if `policy` overrides `methods`, which the task engine omits."""
    if overrides(policy, base, *methods):
        return f"{type(policy).__name__} overrides a round-by-round method"
    return None


def compute_action(policy: Policy, state: PyTree, observation: PyTree, key: PRNGKeyArray) -> Array:
    """Call `policy.act`, and check the shape of its result."""
    return validate_action(policy, "act", policy.act(state, observation, key))


def compute_recommendation(policy: Policy, state: PyTree, observation: PyTree) -> Array:
    """Call `policy.recommend`, and check the shape of its result."""
    return validate_action(policy, "recommend", policy.recommend(state, observation))


def compute_should_stop(policy: Policy, state: PyTree) -> Bool[Array, ""]:
    """Call `policy.should_stop`, and check its result. A hold is never interrupted."""
    flag: Any = policy.should_stop(state)
    if flag is None or jnp.shape(flag) != () or jnp.result_type(flag) != jnp.bool_:
        description = "None" if flag is None else jax.typeof(flag).str_short()
        raise InputError(
            f"{type(policy).__name__}.should_stop returned {description}. Return one boolean, "
            "such as a comparison."
        )
    return jnp.asarray(flag) & jnp.logical_not(policy._is_holding(state))


def validate_action(policy: Policy, method: str, action: Any) -> Array:
    """Return the `action` that `method` returned as floats, if it has the right shape."""
    expected_shape = policy._action_shape
    if jnp.shape(action) != expected_shape:
        message = (
            f"{type(policy).__name__}.{method} returned shape {jnp.shape(action)}. "
            f"An action has shape {expected_shape}."
        )
        if jnp.ndim(action) == 2 and len(expected_shape) == 1:
            message += " To act in all tasks at once, subclass repjax.protocols.ParallelPolicy."
        raise InputError(message)
    return jnp.asarray(action, float)


def reject_card_sorting(policy: Policy, problem: Problem) -> None:
    """Reject card sorting, for a policy that assumes a constant θ within a task."""
    if problem.cards:
        raise ImpossibleError(
            f"{type(policy).__name__} cannot sort cards: it estimates one θ for many rounds, and "
            'in "wcst" each card has its own. Use wcst_rep, tabular_q, dqn or random.'
        )


def _reject_unrepeated_components(policy: Policy) -> None:
    """Reject a `policy` that would call a held policy's `act` in every round."""
    for inner in itertools.chain(*policy._get_components().values()):
        if isinstance(inner, Policy) and inner._get_capabilities().needs_repeater:
            name = type(policy).__name__
            inner_name = type(inner).__name__
            raise InputError(
                f"{name} contains {inner_name}, whose actions would not be held. Make {name} a "
                f"repjax.protocols.Wrapper, or give it repjax.protocols.ByRounds({inner_name}(…))."
            )
