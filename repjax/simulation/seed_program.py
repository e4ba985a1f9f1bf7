"""One seed's run as a jaxpr, and the program that applies it to a chunk of seeds."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import numpy as np
from jax._src import config
from jax.extend import core
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, PyTree, Real, UInt32

from .._xla.keys import make_replicate_key
from .._xla.seeds_last import has_large_scatter, move_seeds_last
from ..engines import Rollout, run_replicate
from ..engines.engine import LoopBounds, ProgressCallback
from ..metrics.metric import Metrics
from ..protocols import Environment, PhasedPolicy, Policy

ChunkProgressCallback = Callable[[Any, Any], None]
"""Receives a chunk's first replicate, and the number of tasks that the chunk has played."""


class ProgramInputs(Protocol):
    """A pytree of all that goes into one seed's run. Its arrays are the program's arguments."""

    @property
    def policy(self) -> Policy: ...

    @property
    def env(self) -> Environment: ...

    @property
    def engine(self) -> str: ...

    def run_seed(
        self, replicate: UInt32[Array, ""], on_progress: ProgressCallback | None
    ) -> PyTree: ...


class RunInputs(NamedTuple):
    """The `ProgramInputs` of `simulate` and of sweeps."""

    policy: Policy
    env: Environment
    metrics: Metrics
    checkpoints: Real[Any, " checkpoints"]
    seed: UInt32[Array | np.ndarray, ""]
    task_limit: Int[Array | np.ndarray, ""]
    recorded_tasks: Int[Array | np.ndarray, " tasks"]
    engine: str
    block_size: int

    def run_seed(
        self, replicate: UInt32[Array, ""], on_progress: ProgressCallback | None
    ) -> Rollout:
        return run_replicate(
            self.policy,
            self.env,
            self.metrics,
            make_replicate_key(self.seed, replicate),
            self.checkpoints,
            self.engine,
            LoopBounds(self.block_size),
            self.task_limit,
            on_progress,
            self.recorded_tasks,
        )


def list_arrays(inputs: ProgramInputs) -> list[Any]:
    return list(filter(eqx.is_array, jax.tree.leaves(inputs)))


def add_lane_axes(arrays: list[Any], lane_indices: Collection[int], lane_count: int) -> list[Any]:
    """Return `arrays`, with each one at `lane_indices` repeated along a new leading axis."""
    return [
        np.repeat(np.asarray(array)[None], lane_count, axis=0) if index in lane_indices else array
        for index, array in enumerate(arrays)
    ]


def count_bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def is_phase_level(inputs: ProgramInputs) -> bool:
    """Whether the task engine draws whole phases, so that no sum runs over rounds."""
    return inputs.engine == "tasks" and inputs.policy._get_capabilities().has_phases


def is_tiled(inputs: ProgramInputs) -> bool:
    """Whether the task engine plays several tasks at once."""
    policy = inputs.policy
    return is_phase_level(inputs) and isinstance(policy, PhasedPolicy) and policy._tile_size > 1


class SeedProgram(NamedTuple):
    jaxpr: core.Jaxpr
    result_structure: Any
    state_bytes: int
    """The size of the policy's and the environment's states."""

    @classmethod
    def from_inputs(
        cls, inputs: ProgramInputs, on_progress: ChunkProgressCallback | None = None
    ) -> "SeedProgram":
        """Trace one seed. No method of the policy or the environment runs after this."""
        leaves, structure = jax.tree.flatten(inputs)
        state_bytes = 0

        def run_seed(arrays: list[Array], first_replicate: Array, replicate: Array) -> PyTree:
            nonlocal state_bytes
            tracers = iter(arrays)
            traced_leaves = [next(tracers) if eqx.is_array(leaf) else leaf for leaf in leaves]
            traced_inputs = jax.tree.unflatten(structure, traced_leaves)
            callback = on_progress and partial(jax.debug.callback, on_progress, first_replicate)
            result = traced_inputs.run_seed(replicate, callback)
            state_bytes = count_bytes(jax.eval_shape(lambda: _init_states(traced_inputs)))
            return result

        zero = np.zeros((), "uint32")
        jaxpr, shapes = jax.make_jaxpr(run_seed, return_shape=True)(list_arrays(inputs), zero, zero)
        return cls(jaxpr, jax.tree.structure(shapes), state_bytes)

    @property
    def diagnostic_names(self) -> tuple[str, ...]:
        result = self.result_structure.unflatten(self.jaxpr.outvars)
        return tuple(result.diagnostics) if isinstance(result, Rollout) else ()

    def is_faster_batch_minor(self, inputs: ProgramInputs) -> bool:
        """Whether a CPU runs it faster with the seeds on the last axis, as its vector lanes.

        Beyond these sizes one seed fills the lanes, and enough seeds to fill them overflow the
        cache. The rule ignores the chunk, on which not even a replicate's rounding may depend.
        """
        problem = inputs.policy.problem
        max_d = 32 if is_phase_level(inputs) and not is_tiled(inputs) else 64
        is_small = problem.d <= max_d and problem.d * (problem.K or 1) <= 5000
        max_state_bytes = 2**17 if problem.arrivals else 2**16  # A round reads one task's part.
        is_small &= self.state_bytes <= max_state_bytes
        return is_small and not has_large_scatter(self.jaxpr)

    def vectorise(self, lane_indices: Collection[int] = ()) -> Callable[[list[Array], Array], Any]:
        """Return the function of `list_arrays(inputs)` and replicate indices that runs those seeds.

        The arrays at `lane_indices` have a leading axis, with a value for each seed.
        """

        def run_chunk(arrays: list[Array], replicates: UInt32[Array, " seeds"]) -> PyTree:
            first_replicate = replicates[0]

            def run_seed(arrays: list[Array], replicate: Array) -> list[Array]:
                return core.jaxpr_as_fun(self.jaxpr)(*arrays, first_replicate, replicate)

            axes = [0 if index in lane_indices else None for index in range(len(arrays))]
            return self.result_structure.unflatten(
                jax.vmap(run_seed, (axes, 0))(arrays, replicates)
            )

        return run_chunk

    def lower_chunk(
        self,
        inputs: ProgramInputs,
        chunk_size: int,
        mesh: Mesh | None = None,
        platform: str | None = None,
        batch_minor: bool = False,
        keep_unused: bool = False,
        lane_indices: Collection[int] = (),
    ) -> jax.stages.Lowered:
        """Lower `vectorise(lane_indices)` for `chunk_size` seeds.

        With `batch_minor`, its intermediate arrays have the seeds on their last axis. With
        `keep_unused`, its text shows every argument, and so which of them it reads.
        """
        arrays = list_arrays(inputs)
        run_chunk = self.vectorise(lane_indices)
        function: Any = move_seeds_last(run_chunk) if batch_minor else run_chunk
        if mesh is not None:  # Each device runs its own loops, so none waits for another's seeds.
            sharded = PartitionSpec("seeds")
            array_specs = [
                sharded if index in lane_indices else PartitionSpec()
                for index in range(len(arrays))
            ]
            function = jax.shard_map(
                function,
                mesh=mesh,
                in_specs=(array_specs, sharded),
                out_specs=sharded,
                check_vma=False,
            )
        # JAX would keep a large constant outside the program, where it can be neither hashed
        # nor stored. The public setting would affect every thread, so a test guards this name.
        with config.embedded_constants_max_bytes(-1):
            jitted = jax.jit(function, keep_unused=keep_unused)
            traced = jitted.trace(
                add_lane_axes(arrays, lane_indices, chunk_size), np.zeros(chunk_size, "uint32")
            )
            return traced.lower(lowering_platforms=(platform,) if platform else None)


def _init_states(inputs: ProgramInputs) -> PyTree:
    key = make_replicate_key(0, 0)
    env_state = inputs.env.init(key)
    return inputs.policy._with_arms(inputs.env._get_fixed_arms(env_state)).init(key), env_state
