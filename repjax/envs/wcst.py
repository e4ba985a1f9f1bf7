"""The Wisconsin Card Sorting Task."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, param
from ..protocols import Environment, Info, Problem
from ..protocols.linear import MAX_TASKS

RULES = ("shape", "number", "colour")
"""The sorting rules, in the order of a card's columns."""
PILE_COUNT = 4
DECK_SIZE = PILE_COUNT ** len(RULES)

CLINICAL_RULES = tuple(RULES.index(rule) for rule in 2 * ("colour", "shape", "number"))
CLINICAL_CARD_COUNT = 2 * DECK_SIZE
CLINICAL_STREAK_LENGTH = 10
"""The number of consecutive correct sorts that complete a category."""


class SortingState(NamedTuple):
    card: Int[Array, " 3"]
    """The pile that matches under each rule."""
    rule: Int[Array, ""]
    streak_length: Int[Array, ""]
    category_count: Int[Array, ""]
    decks: Int[Array, " 128"] | None
    """Only the clinical schedule uses `streak_length`, `category_count` and `decks`."""


class WCST(Environment):
    """Sort cards onto four piles by a hidden rule that changes. Regret counts wrong sorts.

    The observation is the card A [4, 3], whose columns mark the pile with its shape, its number
    and its colour. An action is a basis vector x of ℝ⁴, and has reward xᵀAb under the rule b. Any
    other action has regret NaN. Each round is a separate task, so `begin_task` does not reveal
    rule changes.

    The clinical test ignores `period`, and ends after 6 categories, 128 cards or `rounds`. Sorts
    after its sixth category have no regret.

    Examples:
        >>> from repjax.envs import WCST
        >>> WCST(rounds=200, period=20).total_tasks
        200
        >>> WCST(schedule="clinical").total_tasks
        128
    """

    _validates_actions = True

    rounds: int = param(
        600, doc="number of cards to sort (clinical: at most 128)", low=1, high=MAX_TASKS
    )
    period: int = param(20, doc="rounds between periodic rule changes", low=1)
    schedule: Literal["periodic", "clinical"] = param(
        "periodic",
        doc="periodic, or clinical: a rule change after 10 consecutive correct sorts",
        static=True,
    )

    @property
    def problem(self) -> Problem:
        return Problem(PILE_COUNT, 1, 1, noise=0.0, K=PILE_COUNT, cards=True)

    @property
    def total_tasks(self) -> Any:
        return _take_minimum(self.rounds, CLINICAL_CARD_COUNT) if self._is_clinical else self.rounds

    def context_end(self, number: ArrayLike) -> Any:
        if self._is_clinical:  # Its rule changes differ between seeds, so `step` applies them.
            return self.total_tasks
        period_end = (number + 1) * _take_minimum(self.period, self.rounds)
        return _take_minimum(period_end, self.rounds)

    def init(self, key: PRNGKeyArray) -> SortingState:
        zero = jnp.int32(0)
        card = jnp.zeros(len(RULES), "int32")
        if not self._is_clinical:
            rule = jax.random.randint(key, (), 0, len(RULES), "int32")
            return SortingState(card, rule, zero, zero, None)
        decks = jnp.argsort(jax.random.uniform(key, (2, DECK_SIZE), "float32")).astype("int32")
        return SortingState(card, jnp.int32(CLINICAL_RULES[0]), zero, zero, decks.ravel())

    def begin_context(
        self, state: SortingState, number: Int[Array, ""], key: PRNGKeyArray
    ) -> SortingState:
        if self._is_clinical:
            return state
        shift = jax.random.randint(key, (), 1, len(RULES), "int32")
        return state._replace(rule=(state.rule + shift) % len(RULES))

    def begin_task(
        self, state: SortingState, index: Int[Array, ""], key: PRNGKeyArray
    ) -> SortingState:
        if state.decks is None:
            card_index = (jax.random.bits(key, (), "uint32") % DECK_SIZE).astype("int32")
        else:
            card_index = state.decks[index]
        strides = jnp.array([PILE_COUNT**2, PILE_COUNT, 1], "int32")
        return state._replace(card=card_index // strides % PILE_COUNT)

    def observe(self, state: SortingState) -> Float[Array, "4 3"]:
        return jax.nn.one_hot(state.card, PILE_COUNT, axis=0)

    def step(
        self, state: SortingState, action: Float[Array, " 4"], key: PRNGKeyArray
    ) -> tuple[SortingState, Float[Array, ""], Info]:
        theta = jax.nn.one_hot(state.card[state.rule], PILE_COUNT)
        is_valid = jnp.all((action == 0) | (action == 1)) & (action.sum() == 1)
        reward = jnp.where(is_valid, jnp.sum(action * theta), jnp.nan)
        if not self._is_clinical:
            return state, reward, Info(1 - reward, theta)
        is_test_running = state.category_count < len(CLINICAL_RULES)
        streak_length = jnp.where(reward == 1, state.streak_length + 1, 0)
        category_count = state.category_count + (streak_length == CLINICAL_STREAK_LENGTH).astype(
            "int32"
        )
        rule = jnp.array(CLINICAL_RULES, "int32").at[category_count].get(mode="clip")
        state = state._replace(
            rule=rule,
            streak_length=streak_length % CLINICAL_STREAK_LENGTH,
            category_count=category_count,
        )
        return state, reward, Info(jnp.where(is_test_running | ~is_valid, 1 - reward, 0), theta)

    def _get_report_labels(self) -> dict[str, Any]:
        parameters = ["schedule"] if self._is_clinical else ["schedule", "period"]
        return {"regret": "wrong sorts", "switch": "rule change", "keys": parameters}

    def _get_fixed_arms(self, state: SortingState) -> Float[Array, "4 4"]:
        return jnp.eye(PILE_COUNT)

    @property
    def _is_clinical(self) -> bool:
        return self.schedule == "clinical"


def _take_minimum(first: Any, second: Any) -> Any:
    """Return the minimum, as a Python number if both arguments are, even during tracing."""
    return jnp.minimum(first, second) if contains_tracer(first, second) else min(first, second)
