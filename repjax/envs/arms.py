"""A finite set of arms."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import param
from .._xla.normal import sample_normal
from ..errors import ImpossibleError
from ..linalg import normalize_vector
from ..protocols.linear import MAX_D, MAX_TASKS
from .subspace import Subspace


class Arms(Subspace):
    """K unit arms for each seed: fixed, or fresh in every round, which is a contextual bandit.

    Raises:
        ImpossibleError: If `arm_kind` is "basis" with `fresh` or with a `K` other than `d`, and
            where `Subspace` raises it.

    Examples:
        >>> from repjax.envs import Arms
        >>> problem = Arms(d=5, K=10, fresh=True).problem
        >>> problem.r, problem.K
        (5, 10)
        >>> Arms(d=3, arm_kind="basis").K
        3
    """

    open_ended: ClassVar[bool] = True
    _has_constant_options = True

    r: int = param(None, doc="dimension of the shared subspace (d)", low=1, high=MAX_D, static=True)
    tau: int = param(1, doc="number of tasks", low=1, high=MAX_TASKS)
    K: int = param(None, doc="number of arms (20, or d basis arms)", low=1, high=10**6, static=True)
    fresh: bool = param(False, doc="draw new arms in every round", static=True)
    arm_kind: Literal["random", "basis"] = param(
        "random", doc="uniform on the sphere, or the axes: a multi-armed bandit", static=True
    )

    def __post_init__(self) -> None:
        self._set_defaults(r=self.d, K=self.d if self.arm_kind == "basis" else 20)
        super().__post_init__()

    def __check_init__(self) -> None:
        if self.arm_kind == "basis" and (self.fresh or self.d != self.K):
            raise ImpossibleError(
                f'arm_kind = "basis" means the d = {self.d} axes, fixed. Leave K and fresh out.'
            )

    def _get_problem_fields(self) -> dict[str, Any]:
        return super()._get_problem_fields() | {"K": self.K, "fresh": self.fresh}

    def draw_arms(self, key: PRNGKeyArray) -> Float[Array, "K d"]:
        if self.arm_kind == "basis":
            return jnp.eye(self.d)
        return jax.vmap(normalize_vector)(sample_normal(key, (self.K, self.d)))
