"""Normally distributed tasks with a shared mean, as in the papers on meta-learning a prior."""

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, param
from .._xla.normal import sample_normal
from ..errors import ImpossibleError
from ..linalg import normalize_vector
from ..protocols import Context, LinearEnvironment, Problem
from ..protocols.linear import LinearState, get_internal


class Gaussian(LinearEnvironment):
    """θ ~ N(μ, task_scale²I) for each task, with μ ~ N(0, mean_scale²I) for each seed.

    Its `problem` has r = d, and the root mean square of ‖θ‖ as both `norm_min` and `norm_max`.

    Raises:
        ImpossibleError: If that root mean square is below 1e-6.

    Examples:
        >>> from repjax.envs import Gaussian
        >>> problem = Gaussian(d=4, mean_scale=3, task_scale=4).problem
        >>> problem.r, problem.norm_max
        (4, 10.0)
    """

    open_ended: ClassVar[bool] = True
    _has_isotropic_tasks = True

    # These fields are derived, and are not parameters of this class.
    r: int = eqx.field(default=1, static=True, init=False, repr=False)
    norm_min: None = eqx.field(default=None, init=False, repr=False)  # type: ignore[assignment]
    norm_max: None = eqx.field(default=None, init=False, repr=False)  # type: ignore[assignment]

    mean_scale: float = param(1.0, doc="standard deviation of μ's coordinates", low=0, high=1e6)
    task_scale: float = param(0.1, doc="standard deviation of θ around μ", low=0, high=1e6)
    K: int | None = param(
        None,
        doc="number of random unit arms (the ball; 20 if fresh)",
        low=1,
        high=10**6,
        static=True,
    )
    fresh: bool = param(False, doc="draw new arms in every round", static=True)

    def __post_init__(self) -> None:
        self._set_defaults(K=20 if self.fresh is True else None)
        super().__post_init__()
        object.__setattr__(self, "r", self.d)

    def __check_init__(self) -> None:
        rms_norm = self.problem.norm_max
        if not contains_tracer(rms_norm) and rms_norm < 1e-6:
            raise ImpossibleError(
                f"mean_scale and task_scale give ‖θ‖ = {rms_norm:.3g}, below 1e-6. "
                "Raise one of them."
            )

    @property
    def problem(self) -> Problem:
        rms_norm = (self.d * (self.mean_scale**2 + self.task_scale**2)) ** 0.5
        problem = Problem(
            self.d, self.d, self.N, self.noise, rms_norm, rms_norm, K=self.K, fresh=self.fresh
        )
        return replace(problem, task_scales=(self.mean_scale, self.task_scale))

    def draw_context(self, key: PRNGKeyArray) -> Context:
        return self._complete_context(Context(jnp.eye(self.d), jnp.int32(0)), key)

    def _complete_context(self, context: Context, key: PRNGKeyArray) -> Context:
        if context.internal is not None:
            return context
        return context._replace(internal=self.mean_scale * sample_normal(key, (self.d,)))

    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        return get_internal(context) + self.task_scale * sample_normal(key, (self.d,))

    def draw_arms(self, key: PRNGKeyArray) -> Float[Array, "K d"] | None:
        if self.K is None:
            return None
        return jax.vmap(normalize_vector)(sample_normal(key, (self.K, self.d)))

    def task_prior(self, state: LinearState) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        return get_internal(state.context), self.task_scale * jnp.eye(self.d)
