"""The hash under which a cell's work is stored. It covers the traced program and its inputs."""

from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..._xla.hashing import hash_array, hash_repr
from ...simulation import JobSpec
from ...simulation.result_schema import build_attributes
from ..component_config import format_assignments
from ..plan import CellIndex, Plan
from ..spec import Spec


class _HashedArray(NamedTuple):
    digest: str
    array: Any
    """Retained, so that no other object reuses its `id`."""


class WorkHasher:
    """No hash depends on labels, on the number of seeds or on the paths of data files."""

    def __init__(self) -> None:
        self.non_reusable_names: set[str] = set()
        """The policy and environment pairs that use a callback. Their hashes never recur."""
        self._build_attributes = cache(build_attributes)
        self._arrays_by_id: dict[int, _HashedArray] = {}

    def hash_plan(self, plan: Plan, spec: Spec) -> dict[CellIndex, str]:
        """A tuned cell's hash covers every input of the choice, so it is known before tuning."""
        work_hashes = {}
        for planned in plan.planned_jobs:
            for position, cell_index in enumerate(planned.cell_indices):
                if not planned.candidates:
                    work_hashes[cell_index] = self.hash_cell(planned.job, position)
                    continue
                candidate_hashes = [
                    (format_assignments(candidate.values), self.hash_cell(candidate.job, position))
                    for candidate in planned.candidates
                ]
                criterion = (
                    spec.swept_policies[cell_index[0]].tune_metric,
                    spec.tuning_options.seeds,
                )
                work_hashes[cell_index] = hash_repr((candidate_hashes, criterion))
        return work_hashes

    def hash_cell(self, job: JobSpec, position: int) -> str:
        """Return the hash of the job's work in `job.envs[position]`."""
        trace = job.trace
        assert trace is not None, "Call trace_plan first."
        env = job.envs[position]
        if not trace.is_reusable:
            self.non_reusable_names.add(f"{type(job.policy).__name__} on {type(env).__name__}")
        leaves = jax.tree.leaves((job.bound_policy, env, job.metrics))
        scalars = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        array_hashes = [
            self._hash_array(leaf, job.options.dtype) for leaf in leaves if eqx.is_array(leaf)
        ]
        checkpoints_hash = hash_array(job.cell_checkpoints[position])
        attributes = self._build_attributes(job.options)
        return hash_repr((attributes, trace.cache_key, scalars, array_hashes, checkpoints_hash))

    def _hash_array(self, array: Any, dtype: str) -> str:
        """Hash `array` in the run's `dtype`, so float32 hides most rounding between machines."""
        if id(array) not in self._arrays_by_id:
            converted = np.asarray(array, dtype) if array.dtype == "float64" else array
            self._arrays_by_id[id(array)] = _HashedArray(hash_array(converted), array)
        return self._arrays_by_id[id(array)].digest
