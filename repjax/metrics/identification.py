"""The metrics of pure exploration: how good a recommendation is, and how many rounds it took."""

from typing import ClassVar, Literal

from jaxtyping import Array, Float

from ..errors import ImpossibleError
from ..protocols import Problem
from .metric import Metric
from .outcomes import TaskOutcome


class SimpleRegret(Metric):
    """The mean over tasks of the recommendation's gap to the best action."""

    reduction: ClassVar[Literal["sum", "mean"]] = "mean"

    def measure_task(self, outcome: TaskOutcome) -> Float[Array, ""]:
        return outcome.gap


class IdentificationError(Metric):
    """The fraction of tasks whose recommendation is not a best arm.

    Raises:
        ImpossibleError: From `bind`, on the unit ball.
    """

    reduction: ClassVar[Literal["sum", "mean"]] = "mean"

    def prepare(self, problem: Problem) -> None:
        if problem.K is None and not problem.cards:
            raise ImpossibleError(
                "identification_error needs finite arms: on the unit ball, no recommendation is "
                'exactly the best. Use simple_regret, or the environment "arms" or "dataset".'
            )

    def measure_task(self, outcome: TaskOutcome) -> Float[Array, ""]:
        return (outcome.gap > 0) + 0 * outcome.gap  # Propagates NaN, and the gradient's guard.


class SampleCount(Metric):
    """The number of rounds in all tasks, which is less than τN only for a policy that stops."""

    def measure_task(self, outcome: TaskOutcome) -> Float[Array, ""]:
        return outcome.sample_count
