"""One phase of a task, as a phased policy declares it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..decisions import is_same_action, select_greedy_action
from ..errors import InputError, as_choice
from ..linalg.pivoting import find_span, pivot_rows, project_rows
from .problem import Problem
from .pulls import Pulls, truncate_counts

PhaseKind = Literal["probing", "exploration", "commitment"]
PHASE_KINDS: tuple[str, ...] = get_args(PhaseKind)
PROBING, EXPLORATION, COMMITMENT = range(len(PHASE_KINDS))


class Task(NamedTuple):
    """What a `PhasedPolicy` knows within a task.

    Args:
        memory: What it has kept from earlier tasks.
        model: Its last fit to that memory.
        note: What it has learned in this task so far.
        left: The number of rounds that remain.
        key: A PRNG key for the current phase.
    """

    memory: Any
    model: Any
    note: Any
    left: Float[Array, ""]
    key: PRNGKeyArray


def _estimate_theta(
    task: Task, pulls: Pulls, reward_sums: Float[Array, " k"]
) -> Float[Array, " d"]:
    return pulls.estimate(reward_sums)


def store_estimate(task: Task, pulls: Pulls, reward_sums: Float[Array, " k"]) -> Any:
    """An `absorb` that stores the least-squares θ̂ in the note's field `estimate`."""
    return task.note._replace(estimate=pulls.estimate(reward_sums))


@dataclasses.dataclass(frozen=True)
class Phase:
    """Pull some arms, then update the note from each arm's reward sum.

    Args:
        plan: Maps the `Task` to its `Pulls`, whose number of arms is static. Pulls that do not fit
            in the remaining rounds are dropped.
        absorb: Maps the `Task`, the `Pulls` that happened and their reward sums [k] to the new
            note. The default returns the least-squares θ̂.
        applies: Maps the `Task` to whether this phase runs. By default it always does.
        kind: "probing", "exploration" or "commitment": where `regret_by_phase` counts its regret.

    Raises:
        InputError: If `kind` is none of these.
    """

    plan: Callable[[Task], Pulls]
    absorb: Callable[[Task, Pulls, Float[Array, " k"]], Any] = _estimate_theta
    applies: Callable[[Task], ArrayLike] = lambda task: True
    kind: PhaseKind = "exploration"

    def __post_init__(self) -> None:
        as_choice("kind", self.kind, PHASE_KINDS)


def derive_phase_task(task: Task, phase_index: int) -> Task:
    """Return `task` with the key of phase `phase_index`, which is the same on both engines."""
    return task._replace(key=jax.random.fold_in(task.key, phase_index + 1))


def derive_next_pass_key(key: PRNGKeyArray, phase_count: int) -> PRNGKeyArray:
    """Return the task's key for the next pass over its phases."""
    return jax.random.fold_in(key, phase_count + 2)


def plan_pulls(phase: Phase, task: Task, problem: Problem) -> tuple[Pulls, Bool[Array, ""]]:
    """Return the pulls that will happen, and whether the task's end truncates them.

    On a finite set, a planned row that is an arm is played itself. Each other row is replaced by
    an arm: the best one for it in a commitment phase, and otherwise a well-conditioned choice.
    A count that is negative or not an integer becomes NaN, which propagates to the regret.
    """
    counts, arms, is_orthonormal, *_ = phase.plan(task)
    counts = jnp.asarray(counts, float)
    d = problem.d
    shape = (d, d) if arms is None else jnp.shape(arms)
    if counts.ndim != 1 or shape != (counts.size, d):
        raise InputError(
            f"A phase planned counts of shape {counts.shape} and arms of shape {shape}. "
            f"Give Pulls(counts [k], arms [k, {d}]), with one arm a row."
        )
    counts = jnp.where((counts >= 0) & (counts == jnp.floor(counts)), counts, jnp.nan)
    rows = None if arms is None else jnp.asarray(arms, float)
    pulls = Pulls(counts, rows, is_orthonormal or arms is None, on_ball=problem.K is None)
    if problem.K is not None and (arms is None or arms is not problem.arms):
        pulls = _substitute_arms(pulls, problem, phase.kind)
    return pulls._replace(counts=truncate_counts(counts, task.left)), counts.sum() > task.left


def get_fixed_arms(problem: Problem) -> Float[Array, "K d"]:
    """Return `problem.arms`, which a phased policy needs on a finite set."""
    if problem.arms is None:
        raise InputError(
            "A phased policy must know the arms. Return them alone from the environment's observe, "
            f"as an array of shape {(problem.K, problem.d)}, or in a loop of your own bind the "
            "policy to Problem(..., arms=arms)."
        )
    return problem.arms


def _substitute_arms(pulls: Pulls, problem: Problem, kind: PhaseKind) -> Pulls:
    """Replace each planned row by one of `problem.arms`, and keep the rows in `span`."""
    rows = jnp.eye(problem.d) if pulls.arms is None else pulls.arms
    arms = get_fixed_arms(problem)
    # The nearest, since two arms may both equal a row to within rounding.
    nearest = jnp.argmin(jnp.sum((rows[:, None] - arms) ** 2, axis=-1), axis=1)
    is_arm = is_same_action(rows, arms[nearest])
    is_pulled = pulls.counts != 0
    span = jnp.where(is_pulled[:, None], rows, 0)
    if kind == "commitment":
        greedy_arms = jax.vmap(select_greedy_action, (0, None))(rows, arms)
        played_arms = jnp.where(is_arm[:, None], arms[nearest], greedy_arms)
        return pulls._replace(arms=played_arms, span=span)
    # Each substitute has the largest component orthogonal to the arms that precede it.
    order = jnp.argsort(jnp.where(is_pulled, jnp.where(is_arm, 0, 1), 2), stable=True)
    coordinates, _, gains = project_rows(arms, span if pulls.orthonormal else find_span(span))
    forced_pivots = jnp.where(is_arm, nearest, -1)[order]
    indices = pivot_rows(coordinates * gains, forced_pivots=forced_pivots).pivot_indices[
        jnp.argsort(order)
    ]
    return pulls._replace(arms=arms[indices] + 0 * span.sum(), span=span)  # Propagates NaN.
