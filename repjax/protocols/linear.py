"""Environments with linear rewards, which the task engine can run."""

import abc
import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import contains_tracer, get_parameters, param
from .._xla.gradient_guards import ARGMAX_DISCONTINUITY, guard_gradient
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import haar, matvec, normalize_vector
from . import clicks, noise
from .binding import iter_components
from .capabilities import EnvCapabilities
from .declarations import get_declared_flag, is_declaration_valid, overrides
from .environment import ACTION_TOLERANCE, Environment, Info
from .noise import NoiseKind
from .observation import is_arm_matrix
from .policy import Policy
from .problem import Problem, get_problem
from .pulls import Pulls

MAX_D = 4096
MAX_N = 10**12
MAX_TASKS = 10**7

_ARM_STREAM = 2**31 - 1
"""Folded into a key to draw arms: beyond any counter that the key's other draws use."""


class Context(NamedTuple):
    """What the tasks of one context share.

    Args:
        basis: The orthonormal basis [d, r] of the tasks' subspace.
        start: The index of the context's first task.
        extra: Any other pytree that your `draw_context` draws.
        internal: What a built-in environment draws for itself. Omit it from a new `Context`.
    """

    basis: Float[Array, "d r"]
    start: Int[Array, ""]
    extra: Any = None
    internal: Any = None


def get_internal(context: Context) -> Any:
    """Return `context.internal`, for an environment that cannot draw a task without it."""
    if context.internal is None:
        raise InputError(
            "This Context lacks the environment's own draws, in its field internal. Derive it from "
            "the state's, as in state.context._replace(basis=basis)."
        )
    return context.internal


class LinearState(NamedTuple):
    """The state of a `LinearEnvironment`.

    Args:
        context: What the tasks of the current context share.
        theta: The current task's true parameter [d].
        arms: The available arms [K, d], or None on the unit ball.
    """

    context: Context
    theta: Float[Array, " d"]
    arms: Float[Array, "K d"] | None


class LinearEnvironment(Environment):
    """The reward of an action x, in the unit ball or among arms, is xᵀθ plus noise, or a click.

    A subclass defines `draw_task`. Any other action has regret NaN. The task engine applies unless
    the subclass overrides `begin_task`, `observe` or `step`.
    """

    _validates_actions = True
    _has_independent_tasks = True
    _has_isotropic_tasks: ClassVar[bool] = False
    """Declares that θ is constant in a task, and that no direction is more likely than another."""

    d: int = param(20, doc="dimension of actions and tasks", low=1, high=MAX_D, static=True)
    r: int = param(3, doc="dimension of the shared subspace", low=1, high=MAX_D, static=True)
    N: float = param(10_000, doc="rounds in a task", low=1, high=MAX_N, whole=True)
    tau: int = param(400, doc="tasks in a context", low=1, high=MAX_TASKS)
    noise: float = param(1.0, doc="standard deviation of a reward", low=0, high=1e6)
    noise_kind: NoiseKind = param("gaussian", doc="distribution of the noise", static=True)
    norm_min: float = param(1.0, doc="smallest ‖θ‖", low=1e-6, high=1e6)
    norm_max: float = param(1.0, doc="largest ‖θ‖", low=1e-6, high=1e6)
    rewards: Literal["linear", "clicks"] | None = param(
        None,
        doc="a click, with probability sigmoid(xᵀθ), has reward ½, and a miss −½ (linear)",
        static=True,
        kw_only=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._has_clicks:
            default_noise = get_parameters(type(self))["noise"].default
            clicks.check_noise(self.noise, default_noise, self.noise_kind)
            object.__setattr__(self, "noise", clicks.NOISE)

    def __check_init__(self) -> None:
        if self.r > self.d:
            raise ImpossibleError(
                f"r = {self.r} is larger than d = {self.d}. A subspace needs 1 <= r <= d."
            )
        problem = self.problem
        if contains_tracer(problem.norm_min, problem.norm_max):
            return
        if problem.norm_min > problem.norm_max:
            raise ImpossibleError(
                f"norm_min = {format_value(problem.norm_min)} is larger than norm_max = "
                f"{format_value(problem.norm_max)}. Set both, with norm_min <= norm_max."
            )

    @abc.abstractmethod
    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        """Draw one task.

        Args:
            context: What the tasks of the current context share.
            index: The task's index, from 0 over all contexts.
            key: A PRNG key.

        Returns:
            The task's θ [d].
        """

    def draw_context(self, key: PRNGKeyArray) -> Context:
        """Draw the first context.

        Args:
            key: A PRNG key.

        Returns:
            A `Context`, by default with a uniformly random basis.
        """
        return Context(haar(key, self.d, self.r), jnp.int32(0))

    def draw_arms(self, key: PRNGKeyArray) -> Float[Array, "K d"] | None:
        """Draw the arms: once for each seed, or in every round if `problem.fresh` is set.

        Args:
            key: A PRNG key.

        Returns:
            The arms [K, d], where K is `problem.K`, or None for the unit ball.
        """
        return None

    @property
    def problem(self) -> Problem:
        return get_problem(**self._get_problem_fields())

    @property
    def total_tasks(self) -> Any:
        return self.tau

    def init(self, key: PRNGKeyArray) -> LinearState:
        return LinearState(
            self._complete_context(self.draw_context(key), key),
            jnp.zeros(self.d),
            self.draw_arms(jax.random.fold_in(key, _ARM_STREAM)),
        )

    def begin_task(
        self, state: LinearState, index: Int[Array, ""], key: PRNGKeyArray
    ) -> LinearState:
        return state._replace(theta=self.draw_task(state.context, index, key))

    def observe(self, state: LinearState) -> Float[Array, "K d"] | None:
        return state.arms

    def basis(self, state: LinearState) -> Float[Array, "d r"]:
        return state.context.basis

    def step(
        self, state: LinearState, action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[LinearState, Float[Array, ""], Info]:
        mean = jnp.sum(action * state.theta)
        regret = compute_regret(self._with_observed_arms(state), action)
        if self._has_clicks:
            reward = clicks.sample_reward(mean, key)
            regret = clicks.compute_click_regret(mean, regret)
        else:
            reward = mean + self.noise * noise.sample_noise(self.noise_kind, key)
        return self._with_new_arms(state, key), reward, Info(regret, state.theta)

    @property
    def _has_clicks(self) -> bool:
        return self.rewards == "clicks"

    def _get_problem_fields(self) -> dict[str, Any]:
        names = "d", "r", "N", "noise", "norm_min", "norm_max"
        return {name: getattr(self, name) for name in names}

    def _complete_context(self, context: Context, key: PRNGKeyArray) -> Context:
        """Add the `internal` draws that a subclass's `draw_context` may have omitted."""
        return context

    def _with_observed_arms(self, state: LinearState) -> LinearState:
        """Return `state` with the arms that `observe` returns, among which regret is measured."""
        if not overrides(self, LinearEnvironment, "observe"):
            return state
        observation = self.observe(state)
        if not is_arm_matrix(observation, self.d):
            return state
        arms = jnp.asarray(observation, float)
        if len(arms) != self.problem.K:
            raise InputError(
                f"{type(self).__name__}.observe returns {len(arms)} arms, but its problem has "
                f"K = {self.problem.K}. Return K arms, repeating some if need be, or override "
                f"problem to give K = {len(arms)}. Return other information in a tuple or a dict."
            )
        return state._replace(arms=arms)

    def _with_new_arms(self, state: LinearState, key: PRNGKeyArray) -> LinearState:
        if not self.problem.fresh:
            return state
        return state._replace(arms=self.draw_arms(jax.random.fold_in(key, _ARM_STREAM)))

    # Capabilities and checks.

    def _get_capabilities(self) -> EnvCapabilities:
        has_isotropic_tasks = get_declared_flag(
            self, "_has_isotropic_tasks", ignoring=["open_ended"]
        )
        return replace(
            super()._get_capabilities(),
            skip_obstacle=self._find_skip_obstacle(),
            is_isotropic=has_isotropic_tasks and self.noise_kind == "gaussian",
        )

    def _find_skip_obstacle(self) -> str | None:
        """Return why `_pull_arms` would not have the distribution of repeated `step`s, if so."""
        if self._has_clicks:
            return "sums of clicks cannot be drawn at once"
        if self.noise_kind not in noise.SUMMABLE_KINDS:
            return f"sums of {self.noise_kind} noise cannot be drawn at once"
        if overrides(self, LinearEnvironment, "begin_task", "observe", "step"):
            return f"{type(self).__name__} overrides a round-by-round method"
        return None

    def _get_task_axes(self) -> PyTree:
        if overrides(self, LinearEnvironment, "init", "begin_context", "begin_task", "step"):
            return 0
        shared: Any = None
        batched: Any = 0
        return LinearState(shared, batched, batched if self.problem.fresh else shared)

    @property
    def _task_condition(self) -> float:
        """The ratio of the largest to the smallest variance of the tasks in their subspace.

        It is infinite if unknown, and it is a declaration that depends on `draw_task`.
        """
        return math.inf

    def _check_policy(self, policy: Policy) -> None:
        # A subclass with its own `step` may implement clicks in its own way.
        if self._has_clicks or not self._get_capabilities().validates_actions:
            return
        for component in iter_components(policy):
            if component._needs_clicks:
                raise ImpossibleError(
                    f"{type(component).__name__} learns from clicks, but these rewards are xᵀθ "
                    'plus noise. Set rewards = "clicks", or choose another belief.'
                )

    def _check_float32(self, policy: Policy) -> None:
        problem = self.problem
        is_noise_low = problem.noise < 1e-2 * problem._reward_scale
        if not (is_noise_low and any(x._detects_outliers for x in iter_components(policy))):
            return
        is_known = is_declaration_valid(self, "_task_condition", depends_on=["draw_task"])
        condition = self._task_condition if is_known else math.inf
        max_condition = 10 if self.N > 1e9 else 1000
        if condition > max_condition:
            cause = (
                f"condition = {condition:.3g}" if condition < math.inf else "A draw_task of yours"
            )
            raise ImpossibleError(
                f"{cause} at noise = {format_value(problem.noise)} may give directions that a "
                'detector can see, but float32 cannot represent. Use dtype = "float64".'
            )

    def _is_outside_theorem(self) -> bool:
        return self._has_clicks or super()._is_outside_theorem()

    # Many rounds at once, for the task engine.

    def _step_held(
        self, state: LinearState, action: Float[Array, " d"], pulls: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return the reward sum and the total regret of `pulls` rounds of `action`."""
        plan = Pulls(pulls[None], action[None])
        reward_sums, _ = self._pull_arms(state, plan, key, is_near_optimal=False)
        return reward_sums[0], pulls * compute_regret(state, action)

    def _pull_arms(
        self, state: LinearState, pulls: Pulls, key: PRNGKeyArray, is_near_optimal: bool
    ) -> tuple[Float[Array, " k"], Float[Array, ""]]:
        """Return each arm's reward sum and the total regret, distributed as from repeated `step`s.

        If an arm `is_near_optimal`, its regret needs the slower form that avoids cancellation.
        """
        counts, arms, *_ = pulls
        means = state.theta if arms is None else matvec(arms, state.theta)
        noise_sums = noise.sample_noise_sums(self.noise_kind, key, counts)
        reward_sums = counts * means + self.noise * noise_sums
        if state.arms is not None:
            regrets = jnp.maximum(matvec(state.arms, state.theta).max() - means, 0)
        elif arms is None:
            regrets = jnp.linalg.norm(state.theta) - means
        elif is_near_optimal:
            regrets = jax.vmap(partial(compute_regret, state))(arms)
        else:
            is_in_ball = jnp.sum(arms**2, axis=1) <= 1 + ACTION_TOLERANCE
            regrets = jnp.where(is_in_ball, jnp.linalg.norm(state.theta) - means, jnp.nan)
        return reward_sums, jnp.sum(counts * regrets)


def compute_regret(state: LinearState, action: Float[Array, " d"]) -> Float[Array, ""]:
    """Return one round's regret. On the ball it is ‖θ‖ − xᵀθ, without that form's cancellation."""
    theta = state.theta
    epsilon = jnp.finfo(action.dtype).eps
    if state.arms is not None:
        # Identifying the action by its mean reward is cheaper than comparing it with each arm,
        # and makes the best arm's regret exactly 0.
        means = matvec(state.arms, theta)
        tolerance = (8 + theta.size**0.5) * epsilon * jnp.sum(jnp.abs(action * theta))
        is_played = jnp.abs(means - jnp.sum(action * theta)) <= tolerance
        regret = means.max() - jnp.where(is_played, means, -jnp.inf).max()
        return guard_gradient(
            jnp.where(jnp.isinf(regret), jnp.nan, regret), action, ARGMAX_DISCONTINUITY
        )
    norm_deficit = 1 - jnp.sum(action**2)
    is_rounding_error = jnp.abs(norm_deficit) <= 8 * epsilon
    rounding_error = jax.lax.stop_gradient(jnp.where(is_rounding_error, norm_deficit, 0))
    deficit_regret = 0.5 * jnp.linalg.norm(theta) * (norm_deficit - rounding_error)
    is_in_ball = norm_deficit >= -ACTION_TOLERANCE
    return jnp.where(is_in_ball, compute_unit_regret(theta, action) + deficit_regret, jnp.nan)


def compute_unit_regret(theta: Float[Array, " d"], action: Float[Array, " d"]) -> Float[Array, ""]:
    """Return one round's regret on the ball for `action`, which must have norm 1."""
    return 0.5 * jnp.linalg.norm(theta) * jnp.sum((normalize_vector(theta) - action) ** 2)
