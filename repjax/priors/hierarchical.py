"""A prior for tasks that are normally distributed around an unknown mean μ.

Under Thompson sampling this is AdaTS (Basu, Kveton, Zaheer and Szepesvári, "No Regrets for Learning
the Prior in Bandits"), and with `sampled` MetaTS (Kveton et al., "Meta-Thompson Sampling").

The usual recursion for μ's precision, Λ += G − G(Σ₀⁻¹ + G)⁻¹G, suffers cancellation at large N. The
same posterior follows from a smoothing step from θ to μ, which only adds covariances, as roots.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..errors import InputError
from ..linalg import join_roots, matmul
from ..posterior import Gaussian
from ..protocols import Problem, param
from .prior import Prior, Proposal


class Scales(NamedTuple):
    mean_scale: float
    task_scale: float


class State(NamedTuple):
    mean: Float[Array, " d"]
    joint_root: Float[Array, "2*d 2*d"]
    """The lower triangular root of the covariance of the next θ and μ."""
    marginal: Gaussian | None
    """If `sampled`: the posterior of θ with μ marginalized out instead of sampled."""


class Hierarchical(Prior):
    """θ ~ N(μ, task_scale²I), with μ ~ N(0, mean_scale²I) learned exactly: AdaTS, or MetaTS.

    By default the scales are the environment's if it has them, and otherwise ρ/√(2d).

    Raises:
        InputError: From `bind`, if `mean_scale` and `task_scale` are both 0.
    """

    _starts_at_zero = True

    _singular_values: ClassVar = {"mean_scale": (0,), "task_scale": (0,)}

    mean_scale: float | None = param(
        None, doc="standard deviation of μ's coordinates", low=0, high=1e6
    )
    task_scale: float | None = param(None, doc="standard deviation of θ around μ", low=0, high=1e6)
    sampled: bool = param(False, doc="sample μ once per task, as MetaTS does", static=True)

    def prepare(self, problem: Problem) -> Scales:
        defaults = Scales(
            *(problem.task_scales or (problem.norm_max / (2 * problem.d) ** 0.5,) * 2)
        )
        scales = Scales(
            defaults.mean_scale if self.mean_scale is None else self.mean_scale,
            defaults.task_scale if self.task_scale is None else self.task_scale,
        )
        if not contains_tracer(scales) and not any(scales):
            raise InputError("mean_scale and task_scale are both 0, so θ is 0. Raise one of them.")
        return scales

    def init(self, key: PRNGKeyArray) -> State:
        d = self.problem.d
        return self._create_state(jnp.zeros(d), self.setup.mean_scale * jnp.eye(d))

    def propose(self, state: State, key: PRNGKeyArray) -> Proposal:
        d = self.problem.d
        if not self.sampled:
            return state.mean, state.joint_root[:d, :d]
        sampled_mean = state.mean + matmul(state.joint_root[d:], jax.random.normal(key, (2 * d,)))
        return sampled_mean, self.setup.task_scale * jnp.eye(d)

    def step(
        self, state: State, action: Float[Array, " d"], reward: Float[Array, ""], pulls: Any
    ) -> State:
        if state.marginal is None:
            return state
        return state._replace(marginal=state.marginal.update(action, reward, self.noise, pulls))

    def learn(self, state: State, posterior: Gaussian) -> State:
        d = self.problem.d
        theta = state.marginal or posterior
        # The smoother maps the shift of θ's mean (column 0) and θ's root to those of μ.
        theta_columns = jnp.column_stack([theta.mean - state.mean, theta.root])
        cross_root = state.joint_root[d:, :d]
        whitened_columns = solve_triangular(state.joint_root[:d, :d], theta_columns, lower=True)
        mu_columns = matmul(cross_root, whitened_columns)
        root = join_roots(state.joint_root[d:, d:], mu_columns[:, 1:])
        return self._create_state(state.mean + mu_columns[:, 0], root)

    def _create_state(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> State:
        """Return the state in which μ ~ N(mean, root·rootᵀ)."""
        d = self.problem.d
        task_root = self.setup.task_scale * jnp.eye(2 * d, d)
        joint_root = join_roots(task_root, jnp.vstack([root, root]))
        marginal = Gaussian.init(mean, joint_root[:d, :d]) if self.sampled else None
        return State(mean, joint_root, marginal)
