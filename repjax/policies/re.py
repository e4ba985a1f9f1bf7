"""Representation exploration."""

from jaxtyping import Array, Float

from ..protocols import Phase, PhasedPolicy, Problem, Pulls, exploration
from .exploration_fields import define_explore_full_field, define_explore_scale_field


class RE(PhasedPolicy):
    """Algorithm 1: explore all d directions, then commit. It keeps no state between tasks.

    Examples:
        Each of the d axes is pulled √N times.

        >>> import repjax
        >>> env = repjax.envs.Subspace(d=3, r=1, N=10_000)
        >>> [int(count) for count in repjax.policies.RE().prepare(env.problem)]
        [100, 100, 100]
    """

    explore_full: float | None = define_explore_full_field()
    explore_scale: float = define_explore_scale_field()

    def prepare(self, problem: Problem) -> Float[Array, " d"]:
        return exploration(problem, problem.d, self.explore_full, self.explore_scale)

    def phases(self) -> list[Phase]:
        return [Phase(lambda task: Pulls(self.setup))]
