"""Tasks that share one subspace."""

import copy
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .._config.parameters import contains_tracer, param
from .._xla.branching import when
from .._xla.keys import wrap_key_data
from .._xla.normal import sample_normal
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import matvec, normalize_vector
from ..protocols import Context, LinearEnvironment, LinearState
from ..protocols.declarations import get_declared_flag
from ..protocols.linear import get_internal


class TaskDistribution(NamedTuple):
    """What `Subspace` keeps in `Context.internal`."""

    scales: Float[Array, " r"]
    """The standard deviations of α's coordinates before normalization."""
    cluster_labels: Int[Array, " tau"] | None = None
    centre_key: UInt32[Array, " 2"] | None = None


class Subspace(LinearEnvironment):
    """One context of tasks θ = Bα, with B uniformly random for each seed.

    Raises:
        InputError: If a parameter is out of range, if `skew` is given without `clusters`, if
            `clusters` is combined with `reveal_at` or a traced `tau`, or if `reveal_at` lacks 0.
        ImpossibleError: If `r` exceeds `d`, `norm_min` exceeds `norm_max`, `clusters` exceeds
            `tau`, `reveal_at` has other than `r` entries, or `off_subspace` is positive at r = d.

    Examples:
        >>> import repjax
        >>> env = repjax.envs.Subspace(d=4, r=2, N=100, tau=3)
        >>> repjax.simulate(repjax.policies.RE(), env, seeds=8).regret.shape
        (8,)
    """

    open_ended: ClassVar[bool] = True
    _has_isotropic_tasks = True
    _has_constant_options: ClassVar[bool] = True
    """Declares that no method varies an option during a run, so a disabled one can be omitted."""
    _singular_values: ClassVar[dict[str, tuple[float, ...]]] = {"off_subspace": (0, 1)}

    condition: float = param(
        1.0, doc="ratio of the largest to the smallest variance of α's coordinates", low=1, high=1e6
    )
    off_subspace: float = param(0.0, doc="fraction of ‖θ‖² outside span(B)", low=0, high=1)
    reveal_at: tuple[int, ...] | None = param(
        None, doc="for each column of B, the first task of a context that uses it", low=0
    )
    clusters: int | None = param(
        None,
        doc="number of distinct θ among the tasks",
        low=1,
        high=1000,
        static=True,
        kw_only=True,
    )
    skew: float = param(
        0.0,
        doc="cluster j's size is proportional to j^−skew",
        low=0,
        high=100,
        static=True,
        kw_only=True,
    )
    _cluster_sizes: tuple[int, ...] = eqx.field(default=(), static=True, init=False, repr=False)
    _disabled_options: tuple[str, ...] = eqx.field(default=(), static=True, init=False, repr=False)
    """Options known before tracing to be disabled. Omitting them saves a quarter of a program."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # For an unset field, Equinox 0.13 would store an address, which the cache cannot match.
        vars(self).update(clusters=self.clusters, skew=self.skew, _cluster_sizes=())
        if self.clusters is None:
            if self.skew:
                raise InputError(
                    f"skew = {format_value(self.skew)} has no effect. Set clusters too."
                )
            return
        if self.reveal_at is not None or contains_tracer(self.tau):
            raise InputError("With clusters, leave reveal_at out, and give tau as a Python number.")
        if self.clusters > self.tau:
            raise ImpossibleError(
                f"clusters = {self.clusters} is more than the tau = {self.tau} tasks. Raise tau."
            )
        cumulative_weights = np.cumsum(np.arange(1.0, self.clusters + 1) ** -self.skew)
        cluster_ends = self.tau * cumulative_weights / cumulative_weights[-1]
        rounded_ends = np.floor(cluster_ends + 0.5).astype(int)
        vars(self)["_cluster_sizes"] = tuple(np.diff(rounded_ends, prepend=0).tolist())

    def _get_problem_fields(self) -> dict[str, Any]:
        return super()._get_problem_fields() | {"clusters": self.clusters}

    def _get_cluster_labels(self, state: LinearState) -> Int[Array, " tau"] | None:
        return state.context.internal.cluster_labels if self.clusters else None

    def _simplify(self) -> Self:
        if not get_declared_flag(self, "_has_constant_options", ignoring=["open_ended"]):
            return self
        simplified = copy.copy(self)
        vars(simplified)["_disabled_options"] = tuple(
            option for option, is_enabled in self._get_option_flags().items() if not is_enabled
        )
        return simplified

    @property
    def _task_condition(self) -> float:
        return self.condition

    def _get_option_flags(self) -> dict[str, Any]:
        return {
            "condition": self.condition > 1,
            "off_subspace": self.off_subspace > 0,
            "norms": self.norm_max > self.norm_min,
        }

    def _is_enabled(self, option: str) -> Any:
        return option not in self._disabled_options and self._get_option_flags()[option]

    def __check_init__(self) -> None:
        self._check_complement_exists("off_subspace")
        if self.reveal_at is None:
            return
        if len(self.reveal_at) != self.r:
            raise ImpossibleError(
                f"reveal_at = {format_value(self.reveal_at)} must list one task for each of the "
                f"r = {self.r} directions."
            )
        if not contains_tracer(self.reveal_at) and min(self.reveal_at) > 0:
            raise InputError(
                f"reveal_at = {format_value(self.reveal_at)} leaves the first task without a "
                "direction. Begin it with 0."
            )

    def _check_complement_exists(self, parameter: str) -> None:
        """Reject a positive `parameter` if the subspace has no orthogonal complement."""
        value = getattr(self, parameter)
        if self.r == self.d and not contains_tracer(value) and value > 0:
            raise ImpossibleError(
                f"{parameter} = {format_value(value)} needs a direction outside the subspace, but "
                f"r = d = {self.d}. Lower r, or set {parameter} = 0."
            )

    def draw_context(self, key: PRNGKeyArray) -> Context:
        return super().draw_context(key)._replace(internal=self._draw_distribution(key))

    def _complete_context(self, context: Context, key: PRNGKeyArray) -> Context:
        if context.internal is None and self.clusters:
            return context._replace(internal=self._draw_distribution(key))
        return context  # Without clusters nothing is random, and `draw_task` computes it.

    def _compute_scales(self) -> Float[Array, " r"]:
        if "condition" in self._disabled_options:
            return jnp.ones(self.r)
        return _solve_coordinate_scales(self.r, self.condition)

    def _draw_distribution(self, key: PRNGKeyArray) -> TaskDistribution:
        scales = self._compute_scales()
        if not self.clusters:
            return TaskDistribution(scales)
        label_key, centre_key = jax.random.split(jax.random.fold_in(key, 2**31 - 2))
        sorted_labels = np.repeat(np.arange(self.clusters, dtype="int32"), self._cluster_sizes)
        labels = jax.random.permutation(label_key, sorted_labels)
        return TaskDistribution(scales, labels, jax.random.key_data(centre_key))

    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        basis = context.basis
        distribution = context.internal
        scales = self._compute_scales() if distribution is None else distribution.scales
        if self.clusters:
            distribution = get_internal(context)
            label = distribution.cluster_labels[index]
            key = jax.random.fold_in(wrap_key_data(distribution.centre_key), label)
        if self.reveal_at is not None:
            scales = jnp.where(jnp.asarray(self.reveal_at) <= index - context.start, scales, 0)
        alpha = normalize_vector(scales * sample_normal(jax.random.fold_in(key, 0), (self.r,)))

        def draw_norm(_: Float[Array, ""]) -> Float[Array, ""]:
            norm_key = jax.random.fold_in(key, 2)
            return jax.random.uniform(norm_key, (), float, self.norm_min, self.norm_max)

        def add_outside_component(inside: Float[Array, " d"]) -> Float[Array, " d"]:
            outside = norm * sample_orthogonal_direction(jax.random.fold_in(key, 1), basis)
            return jnp.sqrt(1 - self.off_subspace) * inside + jnp.sqrt(self.off_subspace) * outside

        # At norm_min = norm_max, the norm has the mean norm's gradient. At off_subspace = 0, the
        # gradient in it is NaN, not an incorrect 0. `rollout` rejects it, but other callers do not.
        mean_norm = self.norm_min + (self.norm_max - self.norm_min) / 2
        norm = when(self._is_enabled("norms"), draw_norm, jnp.asarray(mean_norm))
        coordinates = (norm + 0 * jnp.sqrt(self.off_subspace)) * alpha
        # XLA would repeat the normalisation for each of θ's d entries: a fifth of SeqRepL's time.
        inside = matvec(basis, lax.optimization_barrier(coordinates))
        return when(self._is_enabled("off_subspace"), add_outside_component, inside)


def sample_orthogonal_direction(
    key: PRNGKeyArray, basis: Float[Array, "d r"]
) -> Float[Array, " d"]:
    """Sample a uniformly random unit vector that is orthogonal to `basis`."""
    vector = sample_normal(key, basis.shape[:1])
    # After one projection, the rounding error can be as large as a short residual.
    for _ in range(2):
        vector = vector - matvec(basis, matvec(basis.T, vector))
    return normalize_vector(vector)


def _solve_coordinate_scales(r: int, condition: ArrayLike) -> Float[Array, " r"]:
    """Return s such that the coordinates of s·z/‖s·z‖ have geometrically decaying variances.

    Normalization reduces the ratio of the variances: at r = 2, to its square root. For normal z
    and v = s², variance i is ∫ vᵢ/(1 + vᵢt) · Πⱼ(1 + vⱼt)^(−½) dt/2. A fixed-point iteration on v
    makes that proportional to its target.
    """
    target = jnp.power(condition, -jnp.linspace(0.0, 1.0, r))
    t = jnp.exp(jnp.linspace(-25.0, 60.0, 171))[:, None]

    def refine_variances(_: int, v: Float[Array, " r"]) -> Float[Array, " r"]:
        weight = jnp.exp(-0.5 * jnp.log1p(v * t).sum(axis=1, keepdims=True))
        v = v * target / jnp.sum(v * t / (1 + v * t) * weight, axis=0)
        return v / v[0]

    return jnp.sqrt(lax.fori_loop(0, 60, refine_variances, target))
