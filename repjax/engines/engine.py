"""The interface between an engine, which plays tasks, and the drivers that order those tasks."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import contains_tracer
from .._xla.keys import KeyStreams
from ..errors import InputError
from ..metrics.metric import Metrics
from ..protocols import Environment, Policy
from ..protocols.binding import format_told_components

MAX_BLOCK_SIZE = 32
"""The most rounds whose random numbers are drawn at once. It affects only the speed."""

DiagnosticsFn = Callable[[], dict[str, Array]]
"""Computes the policy's diagnostics on demand, since most are needed only at a checkpoint."""

ProgressCallback = Callable[[Array], None]
"""Receives the number of tasks played so far."""

TaskPrior = tuple[Float[Array, " d"], Float[Array, "d r"]]


class LoopBounds(NamedTuple):
    """What is known about a run's loops before it is traced."""

    block_size: int = MAX_BLOCK_SIZE
    task_count: int | None = None
    round_count: int | None = None
    """This and `task_count` are needed only for reverse-mode gradients."""

    @classmethod
    def from_env(cls, env: Environment, include_counts: bool = False) -> "LoopBounds":
        task_count = env.total_tasks
        round_count = env.problem._round_count
        # A task of a few rounds would discard most of a block.
        is_short = not contains_tracer(round_count) and round_count < MAX_BLOCK_SIZE // 4
        block_size = 1 if is_short else MAX_BLOCK_SIZE
        if include_counts and not contains_tracer(task_count, round_count):
            return cls(block_size, int(task_count), int(round_count))
        return cls(block_size)


class Recorder(Protocol):
    """The pytree that accumulates a run's output: `CheckpointRecorder` or `TrajectoryBuffer`."""

    @property
    def task_count(self) -> Int[Array, ""]:
        """The number of finished tasks, and so the index of the next."""

    def record_context(self, index: Int[Array, ""], diagnostics_fn: DiagnosticsFn) -> Self:
        """Record the start of context `index`, after any call of the policy's `tell`."""


class RunState[R: Recorder](NamedTuple):
    """The carry from task to task."""

    env_state: Any
    policy_state: Any
    recorder: R


class Engine[R: Recorder](Protocol):
    """Plays one seed's tasks. Its `policy_state` is opaque to the drivers."""

    @property
    def policy(self) -> Policy: ...

    @property
    def env(self) -> Environment: ...

    @property
    def keys(self) -> KeyStreams: ...

    @property
    def bounds(self) -> LoopBounds: ...

    @property
    def metrics(self) -> Metrics: ...

    @property
    def copy_tile_size(self) -> int:
        """The number of independent copies of the policy that are best played under one `vmap`."""

    def init_policy(self, key: PRNGKeyArray) -> PyTree:
        """Return the policy's state before the first task."""

    def tell_policy(
        self,
        policy_state: PyTree,
        basis: Float[Array, "d r"],
        task_prior: TaskPrior | None,
        key: PRNGKeyArray,
    ) -> PyTree:
        """Return the policy's state after it has received a context's ground truth."""

    def compute_diagnostics(self, policy_state: PyTree) -> dict[str, Array]: ...

    def advance(self, state: RunState[R], end_index: Int[Array, ""]) -> RunState[R]:
        """Play and record at least one task, and none from task `end_index` on."""


type EngineFactory[R: Recorder] = Callable[[Policy, Environment, KeyStreams], Engine[R]]


def start_engine[R: Recorder](
    create_engine: EngineFactory[R], policy: Policy, env: Environment, key: PRNGKeyArray
) -> tuple[Engine[R], PyTree]:
    """Return one seed's engine, whose policy has that seed's arms, and the environment's state."""
    keys = KeyStreams.from_key(key)
    env_state = env.init(keys.env_init)
    if policy._get_capabilities().requires_basis and env.basis(env_state) is None:
        raise InputError(
            f"{format_told_components(policy)} must be told a basis, but "
            f"{type(env._base_env).__name__} has none. Define its `basis` method, or choose "
            "another policy."
        )
    return create_engine(policy._with_arms(env._get_fixed_arms(env_state)), env, keys), env_state


def tell_context(
    engine: Engine[Any], env_state: PyTree, policy_state: PyTree, key_index: ArrayLike
) -> PyTree:
    """Give the current context's ground truth to the policy, if it is `told`."""
    key = jax.random.fold_in(engine.keys.policy_tell, key_index)
    if not engine.policy.told or (basis := engine.env.basis(env_state)) is None:
        return policy_state
    return engine.tell_policy(policy_state, basis, engine.env.task_prior(env_state), key)
