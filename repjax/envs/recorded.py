"""The base class for recorded rewards, where each round's arms are K of a task's rows."""

import abc
import json
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import param
from ..errors import ImpossibleError
from ..protocols import Environment, Info, Problem
from ..protocols.binding import format_told_components
from ..protocols.linear import MAX_D, MAX_N, MAX_TASKS
from .scales import fit_scales

MAX_K = 1000
_FIT_TASK_COUNT = 400
"""The number of tasks in the sample to which `noise` and `norm_max` are fitted."""
_FIT_ROW_COUNT = 100
"""The maximum number of rows of each task in that sample."""


class RecordedState(NamedTuple):
    task: PyTree
    arms: Float[Array, "K d"]
    rewards: Float[Array, " K"]


class Recorded(Environment):
    """Rewards have variance about 1, and features a root mean square norm of 1."""

    _validates_actions = True
    _has_independent_tasks = True

    d: int = param(
        10, doc="dimension of the features", low=1, high=MAX_D, static=True, kw_only=True
    )
    K: int = param(
        20, doc="number of arms in a round", low=1, high=MAX_K, static=True, kw_only=True
    )
    N: float = param(
        100, doc="number of rounds in a task", low=1, high=MAX_N, whole=True, kw_only=True
    )
    tau: int = param(100, doc="number of tasks", low=1, high=MAX_TASKS, kw_only=True)
    r: int = param(
        None,
        doc="rank that policies assume (3)",
        low=1,
        high=MAX_D,
        static=True,
        kw_only=True,
    )
    noise: float | None = param(
        None, doc="noise that policies assume (fitted)", low=0, high=1e6, kw_only=True
    )
    norm_max: float | None = param(
        None, doc="largest ‖θ‖ that policies assume (fitted)", low=1e-6, high=1e6, kw_only=True
    )

    _features: Any = eqx.field(default=None, repr=False, kw_only=True)
    _problem_scales: Any = eqx.field(default=None, repr=False, kw_only=True)
    """The values of `noise` and `norm_max` for `problem`: given, or else fitted."""
    _read: str = eqx.field(default="", static=True, repr=False, kw_only=True)
    """The summaries of the tables that were read, as JSON."""

    def __check_init__(self) -> None:
        if self.r > self.d:
            raise ImpossibleError(f"r = {self.r} is larger than d = {self.d}. Lower r.")

    def _store_data(self, summaries: dict[str, Any], **arrays: Any) -> None:
        """Set the field `_name` for each of `arrays`, and fit the scales that were not given."""
        self._set_defaults(r=min(3, self.d))
        vars(self).update({f"_{name}": value for name, value in arrays.items()})
        scales = {"noise": self.noise, "norm_max": self.norm_max}
        if None in scales.values():
            rng = np.random.default_rng(0)
            # Looked up once, because Equinox builds a module for each access to a method.
            sample_task_rows = self._sample_task_rows
            samples = [sample_task_rows(rng, _FIT_ROW_COUNT) for _ in range(_FIT_TASK_COUNT)]
            features = self._features
            fitted = fit_scales((features[indices], rewards) for indices, rewards in samples)
            scales = {
                name: fitted[name] if value is None else value for name, value in scales.items()
            }
        vars(self).update(_problem_scales=scales, _read=json.dumps(summaries))

    @property
    def read(self) -> dict[str, Any]:
        """For each table, the `rows` and `columns` that were read, and `counts` of its contents.

        Each entry also has the `noise` and the `norm_max` that policies assume.
        """
        summaries = json.loads(self._read)
        return {name: summary | self._problem_scales for name, summary in summaries.items()}

    @property
    def problem(self) -> Problem:
        d = self._features.shape[1]
        noise = self._problem_scales["noise"]
        norm_min = 1e-6  # No lower bound is known.
        norm_max = self._problem_scales["norm_max"]
        return Problem(d, self.r, self.N, noise, norm_min, norm_max, K=self.K, fresh=True)

    @property
    def total_tasks(self) -> Any:
        return self.tau

    @abc.abstractmethod
    def _draw_task(self, key: PRNGKeyArray) -> PyTree: ...

    @abc.abstractmethod
    def _sample_task_rows(self, rng: np.random.Generator, max_rows: int) -> tuple[Any, Any]:
        """Return up to `max_rows` indices into `_features` for a random task, and their rewards.

        Both are NumPy arrays.
        """

    @abc.abstractmethod
    def _draw_round_rows(
        self, task: PyTree, key: PRNGKeyArray
    ) -> tuple[Int[Array, " K"], Float[Array, " K"]]:
        """Return the indices into `_features` of one round's arms, and their rewards."""

    def init(self, key: PRNGKeyArray) -> RecordedState:
        task = self._draw_task(key)
        return RecordedState(task, jnp.zeros((self.K, self.problem.d)), jnp.zeros(self.K))

    def begin_task(
        self, state: RecordedState, index: Int[Array, ""], key: PRNGKeyArray
    ) -> RecordedState:
        task_key, round_key = jax.random.split(key)
        return self._draw_round(self._draw_task(task_key), round_key)

    def observe(self, state: RecordedState) -> Float[Array, "K d"]:
        return state.arms

    def step(
        self, state: RecordedState, action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[RecordedState, Float[Array, ""], Info]:
        # Among equal arms the first is played, and their order is random.
        distances = jnp.sum((state.arms - action) ** 2, axis=1)
        arm_index = jnp.argmin(distances)
        is_valid = distances[arm_index] <= 1e-10 * jnp.sum(action**2)
        reward = jnp.where(is_valid, state.rewards[arm_index], jnp.nan)
        return self._draw_round(state.task, key), reward, Info(state.rewards.max() - reward)

    def _draw_round(self, task: PyTree, key: PRNGKeyArray) -> RecordedState:
        row_indices, rewards = self._draw_round_rows(task, key)
        arms = jnp.asarray(self._features, float)[row_indices]
        return RecordedState(task, arms, jnp.asarray(rewards, float))

    def _is_outside_theorem(self) -> bool:
        return False  # The theorem does not concern recorded rewards.

    def _describe_tables(self) -> dict[str, Any]:
        return self.read

    def _check_policy(self, policy: Any) -> None:
        policy_name = type(policy).__name__
        env_name = type(self).__name__
        if policy._get_capabilities().has_phases:
            raise ImpossibleError(
                f"{policy_name} pulls the same arms many times, but {env_name} draws new arms in "
                "every round. Use lints, linucb, e2d or random."
            )
        if policy._get_capabilities().requires_basis:
            told_components = format_told_components(policy)
            raise ImpossibleError(
                f"{told_components} must be told the truth, and {env_name} has no true θ or basis. "
                'Use a policy that learns it, such as lints with prior = "learned".'
            )


def sample_without_replacement(key: PRNGKeyArray, n: Int[Array, ""], K: int) -> Int[Array, " K"]:
    """Sample K distinct integers below `n` in random order, in time independent of `n`."""
    positions = jnp.arange(K, dtype="int32")

    def shift_later_samples(step_index: Array, samples: Array) -> Array:
        # Later samples were drawn from a range that excludes this one, so they skip its value.
        position = K - 2 - step_index
        return samples + ((positions > position) & (samples >= samples[position]))

    samples = jax.random.randint(key, (K,), 0, n - positions, "int32")
    return lax.fori_loop(0, K - 1, shift_later_samples, samples)
