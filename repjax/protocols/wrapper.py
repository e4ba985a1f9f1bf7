"""Policies that modify another policy."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from .._config.parameters import make_positional, param
from .._xla.branching import when
from .._xla.keys import wrap_key_data
from ..decisions import is_same_action
from ..linalg import KahanSum
from ..linalg.columns import get_column_scales, get_gains
from .capabilities import PolicyCapabilities
from .declarations import overrides
from .held import Hold, compute_hold_length
from .play_order import PlayOrder
from .policy import Policy, compute_action, find_overridden_method, get_play_order
from .problem import Problem

WrapperState = tuple[PyTree, PyTree]
"""The inner policy's state, and the wrapper's."""

_NEXT_DECISION = 2**31 - 2
"""Folded into a key to derive the next: beyond any counter that the key's other draws use."""


class Wrapper(Policy):
    """A policy that delegates every method to `inner`, as a base for one that changes a few.

    Its state is the pair (the inner policy's state, the wrapper's state). Each inherited method
    acts on the first and passes the second through, which is None by default. It skips rounds if
    `inner` does, unless it overrides `act` or `step`. In that case `bind` puts `ByRounds` around
    an inner policy that holds its actions.
    """

    inner: Policy = make_positional(param(doc="the policy that it wraps"))

    def bind(self, problem: Problem) -> Self:
        wrapper = copy.copy(self)
        inner_holds_actions = self.inner._get_capabilities().holds_actions
        if inner_holds_actions and not self._get_capabilities().holds_actions:
            vars(wrapper)["inner"] = self._add_repeater()
        return super(Wrapper, wrapper).bind(problem)

    @property
    def told(self) -> bool:  # type: ignore[override]
        return self.inner.told

    def init(self, key: PRNGKeyArray) -> WrapperState:
        return self.inner.init(key), None

    def tell(
        self, state: WrapperState, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> WrapperState:
        if not self.inner.told:
            return state
        return self.inner.tell(state[0], basis, key), state[1]

    def tell_prior(
        self, state: WrapperState, mean: Float[Array, " d"], root: Float[Array, "d r"]
    ) -> WrapperState:
        if not self.inner.told:
            return state
        return self.inner.tell_prior(state[0], mean, root), state[1]

    def begin_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self.inner.begin_task(state[0], key), state[1]

    def act(
        self, state: WrapperState, observation: PyTree, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        return self.inner.act(state[0], observation, key)

    def step(
        self, state: WrapperState, observation: PyTree, action: Array, reward: Array
    ) -> WrapperState:
        if overrides(self, Wrapper, "step_held") and not overrides(self, Wrapper, "step"):
            return self.step_held(state, action, reward, 1.0)
        return self.inner.step(state[0], observation, action, reward), state[1]

    def hold(self, state: WrapperState, action: Float[Array, " d"]) -> Float[Array, ""]:
        return self.inner.hold(state[0], action)

    def step_held(
        self, state: WrapperState, action: Array, reward: Array, pulls: Any
    ) -> WrapperState:
        return self.inner.step_held(state[0], action, reward, pulls), state[1]

    def should_stop(self, state: WrapperState) -> ArrayLike:
        return self.inner.should_stop(state[0])

    def recommend(self, state: WrapperState, observation: PyTree) -> Float[Array, " d"]:
        return self.inner.recommend(state[0], observation)

    def end_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self.inner.end_task(state[0], key), state[1]

    def diagnostics(self, state: WrapperState) -> dict[str, Array]:
        return self.inner.diagnostics(state[0])

    def make_zero_round(self) -> tuple[PyTree, Array, Array]:
        """Create a placeholder for one round, from which to build a buffer.

        Returns:
            Zeros in the layout of `step`'s (observation, action, reward). The observation is that
            of the built-in environments.
        """
        problem = self.problem
        action = jnp.zeros(self._action_shape)
        batch_shape = action.shape[:-1]
        observation: PyTree = None
        if problem.cards:
            observation = jnp.zeros((4, 3))
        elif problem.K is not None:
            observation = jnp.zeros((*batch_shape, problem.K, problem.d))
        if get_play_order(self) is PlayOrder.ARRIVALS:
            observation = jnp.int32(0), observation
        return observation, action, jnp.zeros(batch_shape)

    def _add_repeater(self) -> Policy:
        """Return `inner` in a form whose `act` and `step` repeat its actions."""
        return ByRounds(self.inner)

    def _get_capabilities(self) -> PolicyCapabilities:
        defaults = super()._get_capabilities()
        inner = self.inner._get_capabilities()
        defines = partial(overrides, self, Wrapper)
        if defines("hold"):
            holds_actions = True
        elif defines("step"):
            holds_actions = False
        else:
            holds_actions = defines("step_held") or (inner.holds_actions and not defines("act"))
        inner_obstacle = None if defines("hold") else inner.skip_obstacle
        return replace(
            defaults,
            play_order=inner.play_order,
            skip_obstacle=find_overridden_method(self, Wrapper, "act", "step") or inner_obstacle,
            holds_actions=holds_actions,
            needs_repeater=holds_actions and (inner.needs_repeater or defines("hold", "step_held")),
            requires_basis=(self.told and inner.requires_basis)
            or (defines("told") and defaults.requires_basis),
            can_recommend=defines("recommend") or inner.can_recommend,
            can_stop=defines("should_stop") or inner.can_stop,
        )

    def _is_holding(self, state: WrapperState) -> ArrayLike:
        return self.inner._is_holding(state[0])

    def _tell_clusters(self, state: WrapperState, clusters: Int[Array, " tau"]) -> WrapperState:
        return self.inner._tell_clusters(state[0], clusters), state[1]


class RepeaterState(NamedTuple):
    hold: Hold
    pulls: Float[Array, ""]
    """The number of rounds of this hold so far."""
    reward_sum: KahanSum
    key_data: UInt32[Array, " 2"]
    """The key for the next decision."""


class ByRounds(Wrapper):
    """Plays a held policy through `act` and `step` alone, for a loop of your own.

    It repeats each action, and calls the inner `step_held` when the hold or the task ends. The
    reward of any other action is passed on at once, so rewards may be delayed. To allow that,
    decisions use the key of `init` or `begin_task`. A policy that does not hold its actions is
    played unchanged.
    """

    _is_synchronous: bool = eqx.field(default=False, static=True, kw_only=True, repr=False)
    """Whether `step` always gets the action that `act` has just returned, as from an engine."""

    def init(self, key: PRNGKeyArray) -> WrapperState:
        return self.inner.init(key), self._init_repeater(key)

    def begin_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self.inner.begin_task(state[0], key), self._init_repeater(key)

    def act(
        self, state: WrapperState, observation: PyTree, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        inner_state, repeater = state
        if repeater is None:
            return super().act(state, observation, key)
        if not self._is_synchronous:
            key = wrap_key_data(repeater.key_data)
        new_action = compute_action(self.inner, inner_state, observation, key)
        is_invalid = jnp.isnan(compute_hold_length(self.inner, inner_state, new_action))
        return repeater.hold.continue_or_start(jnp.where(is_invalid, jnp.nan, new_action)).action

    def step(
        self, state: WrapperState, observation: PyTree, action: Array, reward: Array
    ) -> WrapperState:
        inner_state, repeater = state
        if repeater is None:
            return super().step(state, observation, action, reward)
        key = wrap_key_data(repeater.key_data)
        action = jnp.asarray(action, float)
        new_action = action if self._is_synchronous else self.act(state, observation, key)
        new_length = compute_hold_length(self.inner, inner_state, new_action)
        hold = repeater.hold.continue_or_start(new_action, new_length)

        is_held_action = self._is_synchronous or self._is_same_action(action, hold.action)
        hold = hold._replace(remaining_rounds=hold.remaining_rounds - is_held_action)
        pulls = repeater.pulls + is_held_action
        reward_sum = repeater.reward_sum.add(is_held_action * reward)
        has_ended = hold.remaining_rounds == 0

        if self.inner._get_capabilities().can_skip_rounds:
            update = jax.tree.map(
                partial(jnp.where, is_held_action),
                (hold.action, reward_sum.value / pulls, pulls),
                (action, reward, 1.0),
            )
            is_due = has_ended | jnp.logical_not(is_held_action)
            inner_state = when(is_due, lambda x: self.inner.step_held(x, *update), inner_state)
        else:
            inner_state = self.inner.step(inner_state, observation, action, reward)

        pulls, reward_sum = jax.tree.map(lambda x: jnp.where(has_ended, 0, x), (pulls, reward_sum))
        key_data = repeater.key_data if self._is_synchronous else _derive_next_key_data(key)
        return inner_state, RepeaterState(hold, pulls, reward_sum, key_data)

    def recommend(self, state: WrapperState, observation: PyTree) -> Float[Array, " d"]:
        return self.inner.recommend(self._flush_hold(state), observation)

    def end_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self.inner.end_task(self._flush_hold(state), key), self._init_repeater(key)

    def _flush_hold(self, state: WrapperState) -> PyTree:
        """Return the inner state, after it has received the rewards of an unfinished hold."""
        inner_state, repeater = state
        if repeater is None or not self.inner._get_capabilities().can_skip_rounds:
            return inner_state
        pulls = repeater.pulls
        update = repeater.hold.action, repeater.reward_sum.value / pulls, pulls
        return when(pulls > 0, lambda x: self.inner.step_held(x, *update), inner_state)

    def _get_capabilities(self) -> PolicyCapabilities:
        inner = self.inner._get_capabilities()
        can_recommend = inner.can_recommend or overrides(self, ByRounds, "recommend")
        return replace(super()._get_capabilities(), can_recommend=can_recommend)

    def _add_repeater(self) -> Policy:
        return self.inner

    def _is_same_action(self, action: Array, held_action: Array) -> Bool[Array, ""]:
        arms = self.inner.problem.arms
        gains = 1.0 if arms is None else get_gains(get_column_scales(arms), max_ratio=4)
        return jnp.all(is_same_action(action * gains, held_action * gains))

    def _init_repeater(self, key: PRNGKeyArray) -> RepeaterState | None:
        if not self.inner._get_capabilities().holds_actions:
            return None
        hold = Hold.create_empty(self.inner)
        return RepeaterState(
            hold,
            pulls=jnp.zeros(()),
            reward_sum=KahanSum.zeros(hold.action.shape[:-1]),
            key_data=_derive_next_key_data(key),
        )


def _derive_next_key_data(key: PRNGKeyArray) -> UInt32[Array, " 2"]:
    return jax.random.key_data(jax.random.fold_in(key, _NEXT_DECISION))


def wrap_for_round_engine(bound_policy: Policy) -> Policy:
    """Return a policy whose `act` and `step` alone play `bound_policy` correctly."""
    if not bound_policy._get_capabilities().needs_repeater:
        return bound_policy
    repeater = ByRounds(bound_policy, _is_synchronous=True)
    vars(repeater)["_binding"] = bound_policy._binding
    return repeater
