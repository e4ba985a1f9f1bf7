"""What a metric sees of a round, and of a task."""

from typing import Any, NamedTuple, NoReturn

from jaxtyping import Array, Float

from ..errors import ImpossibleError


class RoundOutcome(NamedTuple):
    """One round of one task.

    Args:
        theta: The round's true parameter [d], or None if the environment has none.
        arms: The arms [K, d] that were on offer, or None on the unit ball.
        action: The action [d] that was played.
        reward: Its reward, with noise.
        regret: The best action's mean reward minus that of `action`.
    """

    theta: Float[Array, " d"] | None
    arms: Float[Array, "K d"] | None
    action: Float[Array, " d"]
    reward: Float[Array, ""]
    regret: Float[Array, ""]


class TaskOutcome(NamedTuple):
    """One finished task. If its θ or its arms vary, they are those of the round that would follow.

    Args:
        theta: The true parameter [d], or None if the environment has none.
        basis: The context's true basis [d, r], or None if the environment has none.
        arms: The arms [K, d], or None on the unit ball.
        recommendation: The action [d] that the policy's `recommend` returns among them.
        sample_count: The number of rounds that were played, as a float.
        regret: The sum of those rounds' regrets.
        gap: The regret that one round of `recommendation` would have.
    """

    theta: Float[Array, " d"] | None
    basis: Float[Array, "d r"] | None
    arms: Float[Array, "K d"] | None
    recommendation: Any
    sample_count: Float[Array, ""]
    regret: Float[Array, ""]
    gap: Any


class MissingRecommendationError(ImpossibleError):
    """Its handler names the metric and the policy."""


class OutcomeWithoutRecommendation(TaskOutcome):
    """For a policy that has no `recommend`. Only a metric that reads one is rejected."""

    __slots__ = ()

    @property
    def recommendation(self) -> NoReturn:
        raise MissingRecommendationError

    gap = recommendation
