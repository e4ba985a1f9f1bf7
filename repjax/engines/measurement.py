"""Applying metrics to a round or to a task, in each order of play."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._xla.gradient_guards import guard_gradient
from .._xla.rows import update_tree_row
from ..errors import ImpossibleError, InputError
from ..linalg import KahanSum
from ..metrics import Metric, RoundOutcome, TaskOutcome
from ..metrics.metric import Metrics
from ..metrics.outcomes import MissingRecommendationError, OutcomeWithoutRecommendation
from ..protocols import Environment, Info, Policy, Wrapper
from ..protocols.environment import step_with_validation
from ..protocols.observation import is_arm_matrix
from ..protocols.play_order import PlayOrder
from ..protocols.policy import compute_recommendation, get_play_order
from .error_messages import explain_metric_errors

MetricValues = dict[str, Float[Array, "..."]]
"""By each metric's name."""


class TaskTotals(NamedTuple):
    """The sums of each task so far, for a policy that plays all tasks at once."""

    regret: KahanSum
    arrival_counts: Float[Array, " tau"] | None
    """None in parallel, where every task has every round."""

    @classmethod
    def create_if_needed(cls, metrics: Metrics, policy: Policy) -> "TaskTotals | None":
        order = get_play_order(policy)
        if order is PlayOrder.SEQUENCE or not any(metric._measures_tasks for metric in metrics):
            return None
        shape = (policy.problem.tau or 1,)
        return cls(KahanSum.zeros(shape), jnp.zeros(shape) if order is PlayOrder.ARRIVALS else None)

    def add_rounds(self, observation: PyTree, regret: Array, is_played: Any = True) -> "TaskTotals":
        """Add the `regret` of all tasks in parallel, or of the one that has arrived."""

        def add_to_totals(totals: TaskTotals) -> TaskTotals:
            counts = None if totals.arrival_counts is None else totals.arrival_counts + is_played
            sums = totals.regret.add(regret)
            return TaskTotals(
                jax.tree.map(partial(jnp.where, is_played), sums, totals.regret), counts
            )

        if self.arrival_counts is None:
            return add_to_totals(self)
        task_index, _ = observation
        return update_tree_row(self, task_index, add_to_totals)


def measure_round(
    metrics: Metrics,
    policy: Policy,
    env: Environment,
    observation: PyTree,
    action: Array,
    reward: Array,
    info: Info,
) -> MetricValues:
    """Return the values of the metrics that measure rounds. In parallel they are sums of tasks."""
    round_metrics = [metric for metric in metrics if metric._measures_rounds]
    if not round_metrics:
        return {}

    def measure_one_task(observation: PyTree, action: Array, reward: Array, info: Info) -> Any:
        arms = get_offered_arms(policy, observation)
        outcome = RoundOutcome(info.theta, arms, action, reward, info.regret)
        return {x._name: _call_metric(x, "measure_round", outcome, env) for x in round_metrics}

    match get_play_order(policy):
        case PlayOrder.SEQUENCE:
            return measure_one_task(observation, action, reward, info)
        case PlayOrder.ARRIVALS:
            return measure_one_task(observation[1], action, reward, info)
        case PlayOrder.PARALLEL:
            return _sum_over_tasks(measure_one_task, observation, action, reward, info)


def measure_final_state(
    metrics: Metrics,
    policy: Policy,
    env: Any,
    env_state: PyTree,
    policy_state: PyTree,
    key: PRNGKeyArray,
    round_count: Float[Array, ""],
    regret: Float[Array, ""],
    totals: TaskTotals | None,
) -> MetricValues:
    """Return the values of the metrics that measure tasks, summed over those that have just ended.

    Only the environment knows an action's regret, so it plays the recommendation in one more round,
    whose state is discarded. Given `totals`, the policy has played all tasks at once.
    """
    if not any(metric._measures_tasks for metric in metrics):
        return {}
    base_env = env._base_env

    def recommend_action(observation: PyTree) -> Array:
        if policy._get_capabilities().can_recommend:
            return compute_recommendation(policy, policy_state, observation)
        return jnp.zeros(policy._action_shape)

    def measure_one_task(state: PyTree, action: Array, round_count: Array, regret: Array) -> Any:
        _, _, info = step_with_validation(base_env, state, action, key)
        arms = get_offered_arms(policy, base_env.observe(state))
        basis = base_env.basis(state)
        outcome = TaskOutcome(info.theta, basis, arms, action, round_count, regret, info.regret)
        return measure_task(metrics, policy, base_env, outcome)

    if totals is None:
        action = recommend_action(env.observe(env_state))
        return measure_one_task(env_state, action, round_count, regret)

    if totals.arrival_counts is None:
        task_states = env_state
        actions = recommend_action(env.observe(env_state))
        round_counts = jnp.broadcast_to(round_count, len(actions))
    else:
        task_states = env_state.task_states
        round_counts = totals.arrival_counts
        task_indices: Int[Array, " tau"] = jnp.arange(len(round_counts), dtype="int32")
        actions = jax.vmap(
            lambda index: recommend_action(env.observe(env_state._replace(task_index=index)))
        )(task_indices)
    arguments = task_states, actions, round_counts, totals.regret.value
    return _sum_over_tasks(
        measure_one_task, *arguments, in_axes=(base_env._get_task_axes(), 0, 0, 0)
    )


def measure_task(
    metrics: Metrics, policy: Policy, env: Environment, outcome: TaskOutcome
) -> MetricValues:
    """Return the values for one task's `outcome`, of the metrics that measure tasks."""
    if not policy._get_capabilities().can_recommend:
        outcome = OutcomeWithoutRecommendation(*outcome)
    values = {}
    for metric in (metric for metric in metrics if metric._measures_tasks):
        try:
            values[metric._name] = _call_metric(metric, "measure_task", outcome, env)
        except MissingRecommendationError:
            raise ImpossibleError(
                f"The metric {metric._name} needs a recommendation, but "
                f"{_find_innermost_name(policy)} has no `recommend`. Define that method, or leave "
                "out the policy or the metric."
            ) from None
    return values


def check_recommendation(metrics: Metrics, policy: Policy, env: Environment) -> None:
    """Reject a metric that reads a recommendation if `policy` has none, without tracing a run."""
    if not metrics or policy._get_capabilities().can_recommend:
        return
    problem = env.problem

    def measure_placeholder() -> MetricValues:
        zero = jnp.zeros(())
        vector = jnp.zeros(problem.d)
        arms = None if problem.K is None else jnp.zeros((problem.K, problem.d))
        basis = jnp.zeros((problem.d, problem.r))
        outcome = TaskOutcome(vector, basis, arms, vector, zero, zero, zero)
        return measure_task(metrics, policy, env._base_env, outcome)

    jax.eval_shape(measure_placeholder)


def get_offered_arms(policy: Policy, observation: PyTree) -> Float[Array, "K d"] | None:
    """Return the arms of one task's `observation`, or else the fixed arms, if there are any."""
    problem = policy.problem
    if problem.K is not None and is_arm_matrix(observation, problem.d):
        return jnp.asarray(observation, float)
    return problem.arms


def _call_metric(metric: Metric, method: str, outcome: Any, env: Environment) -> Float[Array, ""]:
    with explain_metric_errors(metric, outcome, env):
        value = getattr(metric, method)(outcome)
    if not isinstance(value, bool | int | float) and getattr(value, "shape", None) != ():
        description = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise InputError(
            f"{type(metric).__name__}.{method} returned {description}. Return a scalar."
        )
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.asarray(value, float)
    discontinuity = f"the boolean or the integer that {type(metric).__name__} returns"
    return guard_gradient(jnp.asarray(value, float), (metric, tuple(outcome)), discontinuity)


def _sum_over_tasks(
    measure_one_task: Callable[..., MetricValues], *arguments: Any, in_axes: Any = 0
) -> MetricValues:
    return jax.tree.map(jnp.sum, jax.vmap(measure_one_task, in_axes)(*arguments))


def _find_innermost_name(policy: Policy) -> str:
    """Name the policy from which any wrappers would take the recommendation."""
    while isinstance(policy, Wrapper):
        policy = policy.inner
    return type(policy).__name__
