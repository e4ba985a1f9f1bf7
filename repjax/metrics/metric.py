"""The protocol of a metric."""

import re
from typing import Any, ClassVar, Literal

from jax.typing import ArrayLike

from .._config import registry
from ..errors import InputError, as_choice
from ..protocols.binding import Bindable
from ..protocols.declarations import overrides
from .outcomes import RoundOutcome, TaskOutcome

_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class Metric(Bindable):
    """Measures each round, each task or both. It sees the truth, and never changes a run.

    A task's value is the sum of what both methods return. Results have it as they have a
    diagnostic, under the class's name in snake case. Like a policy, a metric is written for one
    seed, and has fields, `prepare`, `self.problem` and `self.setup`.

    Attributes:
        reduction: Whether the results have the "sum" of the tasks' values, or their "mean".

    Raises:
        InputError: If the class defines neither method, or has another `reduction`.

    Examples:
        >>> import repjax
        >>> class Violations(Metric):
        ...     floor: float = 0.0
        ...
        ...     def measure_round(self, outcome):
        ...         return outcome.action @ outcome.theta < self.floor
        >>> env = repjax.envs.Subspace(d=3, r=1, N=10, tau=2)
        >>> metrics = [Violations(floor=2)]
        >>> run = repjax.simulate(repjax.policies.Random(), env, seeds=2, metrics=metrics)
        >>> run.violations.values.tolist()
        [20.0, 20.0]
    """

    reduction: ClassVar[Literal["sum", "mean"]] = "sum"

    _builtin_names = registry.METRICS

    def __check_init__(self) -> None:
        class_name = type(self).__name__
        as_choice(f"{class_name}.reduction", self.reduction, ("sum", "mean"))
        if not (self._measures_rounds or self._measures_tasks):
            raise InputError(f"{class_name} is incomplete. Define measure_round or measure_task.")

    def measure_round(self, outcome: RoundOutcome) -> ArrayLike:
        """Measure one round. Defining this method selects the round engine.

        Args:
            outcome: The round, with its ground truth.

        Returns:
            A finite scalar. A boolean counts as 0 or 1.
        """
        return 0.0

    def measure_task(self, outcome: TaskOutcome) -> ArrayLike:
        """Measure one task, after its last round. Either engine can.

        Args:
            outcome: The task, with its ground truth.

        Returns:
            A finite scalar. A boolean counts as 0 or 1.
        """
        return 0.0

    @property
    def _name(self) -> str:
        return _WORD_BOUNDARY_PATTERN.sub("_", type(self).__name__).lower()

    @property
    def _measures_rounds(self) -> bool:
        return overrides(self, Metric, "measure_round")

    @property
    def _measures_tasks(self) -> bool:
        return overrides(self, Metric, "measure_task")


type Metrics = tuple[Metric, ...]


def as_metrics(values: Any) -> Metrics:
    """Validate the argument `metrics`: instances and names, or one of either."""
    items = values if isinstance(values, list | tuple) else [values]
    metrics = tuple(Metric._from_setting("metrics", item) for item in items)
    names = [metric._name for metric in metrics]
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f'metrics has more than one "{name}", and the results name a metric after its '
                "class. Remove the others, or make each an instance of its own subclass."
            )
    return metrics
