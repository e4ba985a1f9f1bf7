"""Tasks whose subspace changes at times that policies do not know."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, param
from .._xla.branching import when
from .._xla.gradient_guards import guard_gradient
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import haar, tilt
from ..protocols import Context
from ..protocols.linear import MAX_TASKS, LinearState
from .subspace import Subspace, sample_orthogonal_direction


class Switching(Subspace):
    """A sequence of contexts, each with its own subspace.

    Raises:
        InputError: If `lengths` is combined with `tau` or `contexts`.
        ImpossibleError: If `kappa` is set at d < 2r, if `outlier_rate` is positive at r = d, if
            there are more than 10⁷ tasks in total, and where `Subspace` raises it.

    Examples:
        >>> from repjax.envs import Switching
        >>> env = Switching(d=10, r=2, lengths=[100, 50, 200], kappa=0.5)
        >>> env.total_tasks, int(env.context_end(1))
        (350, 150)
    """

    _has_isotropic_tasks = True
    _has_constant_options = True
    _singular_values: ClassVar = Subspace._singular_values | {"kappa": (1,)}

    tau: int = param(None, doc="number of tasks in each context (400)", low=1, high=MAX_TASKS)
    contexts: int = param(None, doc="number of contexts (4)", low=1, high=MAX_TASKS)
    lengths: tuple[int, ...] | None = param(
        None,
        doc="list of the contexts' task counts, instead of tau and contexts",
        low=1,
        high=MAX_TASKS,
    )
    kappa: float | None = param(
        None,
        doc="sine of each principal angle between consecutive subspaces (independent subspaces)",
        low=0,
        high=1,
    )
    outlier_rate: float = param(
        0.0, doc="probability that a task is orthogonal to its context's subspace", low=0, high=1
    )

    # These inherited fields are not parameters of this class.
    clusters: None = eqx.field(default=None, static=True, init=False, repr=False)
    skew: None = eqx.field(default=None, static=True, init=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.lengths is None:
            self._set_defaults(tau=400, contexts=4)
        elif self.tau is not None or self.contexts is not None:
            parameter = "contexts" if self.tau is None else "tau"
            value = format_value(getattr(self, parameter))
            raise InputError(f"{parameter} = {value} and lengths are both set. Keep one.")
        super().__post_init__()

    def __check_init__(self) -> None:
        if self.kappa is not None and self.d < 2 * self.r:
            raise ImpossibleError(
                f"kappa needs d >= 2r, but d = {self.d} and r = {self.r}. "
                "Raise d, lower r, or leave kappa out."
            )
        self._check_complement_exists("outlier_rate")
        if not contains_tracer(self.total_tasks) and self.total_tasks > MAX_TASKS:
            raise ImpossibleError(
                f"The contexts have {self.total_tasks:,} tasks in total. Lower tau, contexts or "
                f"lengths to at most {MAX_TASKS:,}."
            )

    @property
    def total_tasks(self) -> Any:
        return self.tau * self.contexts if self.lengths is None else sum(self.lengths)

    def context_end(self, number: ArrayLike) -> Any:
        if self.lengths is None:
            return (number + 1) * self.tau
        array_module: Any = jnp if contains_tracer(number, self.lengths) else np
        return array_module.cumsum(array_module.asarray(self.lengths))[number]

    # Declared again for this `draw_task`: its outliers lie outside the subspace.
    _task_condition = Subspace._task_condition

    def _get_option_flags(self) -> dict[str, Any]:
        return super()._get_option_flags() | {"outliers": self.outlier_rate > 0}

    def begin_context(
        self, state: LinearState, number: Int[Array, ""], key: PRNGKeyArray
    ) -> LinearState:
        context = state.context
        if self.kappa is None:
            basis = haar(key, self.d, self.r)
        else:
            basis = tilt(key, context.basis, self.kappa)
        start = jnp.asarray(self.context_end(number - 1), "int32")
        next_context = context._replace(basis=basis, start=start)
        return state._replace(context=when(number > 0, lambda _: next_context, context))

    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        def sample_outlier(theta: Float[Array, " d"]) -> Float[Array, " d"]:
            outside = sample_orthogonal_direction(jax.random.fold_in(key, 3), context.basis)
            is_outlier = jax.random.uniform(jax.random.fold_in(key, 4)) < self.outlier_rate
            theta = jnp.where(is_outlier, jnp.linalg.norm(theta) * outside, theta)
            return guard_gradient(theta, self.outlier_rate, "the toss of a coin")

        return when(
            self._is_enabled("outliers"), sample_outlier, super().draw_task(context, index, key)
        )
