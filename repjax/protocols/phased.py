"""Explore-then-commit policies: written once, run by both engines."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._config.parameters import MAX_INT
from .._xla.branching import when, when_rare
from ..decisions import select_greedy_action
from ..errors import ImpossibleError
from . import stepping
from .capabilities import PolicyCapabilities
from .declarations import is_declaration_valid, overrides
from .phase import Phase, Task
from .policy import Policy, find_overridden_method, infer_told, reject_card_sorting, validate_action
from .problem import Problem
from .stepping import PhasedCarry, PhasedState

_DEFAULT_TILE_SIZE = 8
_PASSIVE_MEMBERS = ("describe", "tile", "stops", "choose_action", "_is_told_inferred")
"""These do not affect the memory, so `holds` and `tile` do not depend on them."""
_ROUND_METHODS = (
    *("init", "tell", "tell_prior", "begin_task", "end_task", "diagnostics"),
    *("act", "step", "hold", "step_held", "should_stop", "recommend"),
)
"""The task engine calls none of these."""


class PhasedPolicy(Policy):
    """A policy that plays a few phases in each task, and then commits to its estimate's action.

    Its state has three lifetimes. The *note* lasts for one task. The *memory* lasts across tasks
    and is cheap to update. The *model* is costly to fit from the memory, and lasts until it is
    stale. Only `phases` is required; by default the note is the estimate θ̂, and there is no memory
    and no model. On the task engine, the time of a task does not depend on N.

    Attributes:
        repeating: Whether the phases start again, until the task ends or a pass plays no round.
        stops: Whether a task ends after its phases. It then only recommends the action to which
            it would have committed.
        told: Whether the engine calls `remember_basis`. Defining that method sets it.

    Examples:
        >>> import repjax
        >>> from repjax.protocols import Phase, Pulls, exploration
        >>> class ExploreThenCommit(PhasedPolicy):
        ...     def phases(self):
        ...         return [Phase(lambda task: Pulls(exploration(self.problem, self.problem.d)))]
        >>> env = repjax.envs.Subspace(d=3, r=1, N=1e10, tau=2)
        >>> repjax.simulate(ExploreThenCommit(), env, seeds=8).attrs["engine"]
        'tasks'
    """

    repeating: ClassVar[bool] = False
    stops: ClassVar[bool] = False
    told: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        infer_told(cls, "remember_basis")

    def bind(self, problem: Problem) -> Self:
        reject_card_sorting(self, problem)
        if problem.arrivals:
            raise ImpossibleError(
                f"{type(self).__name__} plans for a task's exact length, which is random with "
                "arrivals = true. Use parallel = true, or a policy such as linucb or lints."
            )
        if problem.fresh:
            raise ImpossibleError(
                f"{type(self).__name__} pulls the same arms many times, which fresh = true does "
                "not allow. Set fresh = false, or use linucb, lints or e2d."
            )
        return super().bind(problem)

    @abc.abstractmethod
    def phases(self) -> Sequence[Phase]:
        """Declare what a task consists of.

        Returns:
            The phases that precede the commitment, in order.
        """

    def new_note(self, memory: PyTree, model: PyTree, key: PRNGKeyArray) -> PyTree:
        """Create the note as a task begins.

        Args:
            memory: The current memory.
            model: The current model.
            key: A PRNG key.

        Returns:
            The initial note, by default zeros [d].
        """
        return jnp.zeros(self.problem.d)

    def estimate(self, task: Task) -> Float[Array, " d"]:
        """Choose what to commit to.

        Args:
            task: The task after its last phase.

        Returns:
            The θ̂ [d] whose best action is played in all remaining rounds. By default, the note.
        """
        return task.note

    def choose_action(self, task: Task) -> Float[Array, " d"]:
        """Choose the action to commit to, which is also the recommendation.

        Args:
            task: The task after its last phase.

        Returns:
            An action [d]. By default it is the best one for `estimate`.
        """
        return select_greedy_action(self.estimate(task), self.problem.arms)

    def new_memory(self, key: PRNGKeyArray) -> PyTree:
        """Create the memory before the first task.

        Args:
            key: A PRNG key.

        Returns:
            The initial memory, by default None.
        """
        return None

    def remember(self, memory: PyTree, note: PyTree) -> PyTree:
        """Learn from a finished task.

        Args:
            memory: The memory before the task.
            note: The task's final note.

        Returns:
            The next memory.
        """
        return memory

    def remember_basis(
        self, memory: PyTree, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> PyTree:
        """Receive the true basis as each context begins. Called only if `told` is set.

        Args:
            memory: The current memory.
            basis: The context's orthonormal basis [d, r].
            key: A PRNG key.

        Returns:
            The next memory.
        """
        return memory

    def new_model(self) -> PyTree:
        """Create the model before the first fit.

        Returns:
            The initial model, by default None.
        """
        return None

    def stale(self, memory: PyTree) -> ArrayLike:
        """Decide whether to call `fit` before the next task.

        Args:
            memory: The current memory.

        Returns:
            A boolean scalar.
        """
        return False

    def fit(self, memory: PyTree, model: PyTree) -> PyTree:
        """Fit the model. It runs only for the seeds whose model is `stale`.

        Args:
            memory: The current memory.
            model: The previous model, such as for a warm start.

        Returns:
            The new model.
        """
        return model

    def holds(self, memory: PyTree) -> ArrayLike:
        """Declare how many upcoming tasks can be played from `memory`, whatever their rewards.

        The task engine plays up to `tile` of them at once, and then remembers each in order. It
        ignores an inherited `holds` and `tile` in a subclass that overrides any method other than
        `describe` and `choose_action`.

        Args:
            memory: The current memory.

        Returns:
            The number of tasks. By default it is 1 for a policy that learns across tasks.
        """
        return 1 if self._learns_across_tasks else MAX_INT

    @property
    def tile(self) -> int:
        """The number of tasks to play at once. It affects only the speed."""
        return self._default_tile_size

    def describe(self, memory: PyTree, model: PyTree) -> dict[str, Array]:
        """Report values to record after a task.

        Args:
            memory: The memory after the task.
            model: The current model.

        Returns:
            Scalars by name, as `Policy.diagnostics` does.
        """
        return {}

    # The declarations above, where they are valid, and otherwise their defaults.

    def _get_capabilities(self) -> PolicyCapabilities:
        has_phases = not overrides(self, PhasedPolicy, "init")
        return replace(
            super()._get_capabilities(),
            skip_obstacle=find_overridden_method(self, PhasedPolicy, *_ROUND_METHODS),
            has_phases=has_phases,
            can_recommend=has_phases or overrides(self, PhasedPolicy, "recommend"),
            can_stop=bool(self.stops) or overrides(self, PhasedPolicy, "should_stop"),
        )

    @property
    def _learns_across_tasks(self) -> bool:
        return overrides(self, PhasedPolicy, "remember", "stale")

    @property
    def _declares_holds(self) -> bool:
        is_valid = is_declaration_valid(self, "holds", ignoring=_PASSIVE_MEMBERS)
        return is_valid and overrides(self, PhasedPolicy, "holds")

    @property
    def _default_tile_size(self) -> int:
        return 1 if self._learns_across_tasks and not self._declares_holds else _DEFAULT_TILE_SIZE

    @property
    def _tile_size(self) -> int:
        is_valid = is_declaration_valid(self, "tile", ignoring=_PASSIVE_MEMBERS)
        return self.tile if is_valid else self._default_tile_size

    def _count_playable_tasks(self, memory: PyTree) -> ArrayLike:
        return self.holds(memory) if self._declares_holds else PhasedPolicy.holds(self, memory)

    # The steps between tasks, which both engines share.

    def _init_carry(self, key: PRNGKeyArray) -> PhasedCarry:
        memory, model = jax.tree.map(jnp.asarray, (self.new_memory(key), self.new_model()))
        return PhasedCarry(memory, model, refit_count=jnp.int32(0), truncated_count=jnp.int32(0))

    def _refit_if_stale(self, carry: PhasedCarry) -> PhasedCarry:
        is_stale = self.stale(carry.memory)
        model = when_rare(is_stale, lambda model: self.fit(carry.memory, model), carry.model)
        refit_count = carry.refit_count + jnp.asarray(is_stale, "int32")
        return carry._replace(model=model, refit_count=refit_count)

    def _create_task(self, carry: PhasedCarry, key: PRNGKeyArray) -> Task:
        note = self.new_note(carry.memory, carry.model, jax.random.fold_in(key, 0))
        return Task(carry.memory, carry.model, jax.tree.map(jnp.asarray, note), self.problem.N, key)

    def _compute_commitment(self, task: Task) -> Float[Array, " d"]:
        return validate_action(self, "choose_action", self.choose_action(task))

    def _finish_task(self, carry: PhasedCarry, note: PyTree, is_truncated: Array) -> PhasedCarry:
        memory = self.remember(carry.memory, note)
        # Repeating phases always reach the task's end, so theirs is not counted.
        increment = 0 if self.repeating else is_truncated.astype("int32")
        return carry._replace(memory=memory, truncated_count=carry.truncated_count + increment)

    def _store_basis(self, carry: PhasedCarry, basis: Array, key: PRNGKeyArray) -> PhasedCarry:
        return carry._replace(memory=self.remember_basis(carry.memory, basis, key))

    def _describe_carry(self, carry: PhasedCarry) -> dict[str, Array]:
        counters = {"truncated_tasks": carry.truncated_count}
        if overrides(self, PhasedPolicy, "fit"):
            counters["refits"] = carry.refit_count
        return counters | self.describe(carry.memory, carry.model)

    # The round-by-round protocol.

    def init(self, key: PRNGKeyArray) -> PhasedState:
        carry = self._init_carry(key)
        task = self._create_task(carry, key)
        return stepping.init_state(self.phases(), carry, task, self.problem)

    def tell(
        self, state: PhasedState, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> PhasedState:
        return state._replace(carry=self._store_basis(state.carry, basis, key))

    def begin_task(self, state: PhasedState, key: PRNGKeyArray) -> PhasedState:
        carry = self._refit_if_stale(state.carry)
        task = self._create_task(carry, key)
        return self._advance_phases(stepping.reset_state(state, carry, task))

    def act(self, state: PhasedState, observation: Any, key: PRNGKeyArray) -> Float[Array, " d"]:
        return stepping.get_action(state)

    def step(
        self, state: PhasedState, observation: Any, action: Array, reward: Array
    ) -> PhasedState:
        return self.step_held(state, action, reward, 1.0)

    def hold(self, state: PhasedState, action: Float[Array, " d"]) -> Float[Array, ""]:
        # The order of the pulls within a phase changes no reward sum.
        return stepping.count_remaining_pulls(state, self.problem.N)

    def step_held(
        self, state: PhasedState, action: Array, reward: Array, pulls: Any
    ) -> PhasedState:
        state = stepping.record_reward(state, action, reward, pulls)
        state = when(stepping.is_phase_complete(state), self._advance_phases, state)
        return self._finish_task_once(state, state.played_rounds.value >= self.problem.N)

    def should_stop(self, state: PhasedState) -> ArrayLike:
        # Invalid counts have made the rounds NaN, and must go on to make the regret so.
        return bool(self.stops) & ~state.is_in_phase & ~jnp.isnan(state.played_rounds.value)

    def recommend(self, state: PhasedState, observation: Any) -> Float[Array, " d"]:
        return state.committed_action

    def end_task(self, state: PhasedState, key: PRNGKeyArray) -> PhasedState:
        return self._finish_task_once(state, True)  # A wrapper may have withheld some rewards.

    def diagnostics(self, state: PhasedState) -> dict[str, Array]:
        return self._describe_carry(state.carry)

    def _advance_phases(self, state: PhasedState) -> PhasedState:
        return stepping.advance_phases(
            self.phases(), self._compute_commitment, self.problem, self.repeating, state
        )

    def _finish_task_once(self, state: PhasedState, has_ended: ArrayLike) -> PhasedState:
        is_due = state.is_task_open & has_ended
        carry = when(
            is_due,
            lambda carry: self._finish_task(carry, state.note, state.is_truncated),
            state.carry,
        )
        return state._replace(carry=carry, is_task_open=state.is_task_open & ~is_due)
