"""Choosing each tuned cell's candidate by the mean of its `tune_metric` on separate seeds.

The trials are ordinary units, so they are stored, resumed and sent to workers like any other.
A `position` is the index of a cell within its unit.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import SimulationError
from .cell_errors import CellError
from .component_config import Table, format_assignments, format_inline
from .plan import Candidate, Plan, PlannedJob
from .spec import Spec, SweptPolicy
from .store.result_chunks import ChunkStore, TuningChoice
from .store.work_hash import WorkHasher
from .units import Shard, WorkUnit, list_pending_units

_TIE_RTOL = 1e-6
"""Means within this relative tolerance are a tie."""


class Tuner:
    def __init__(self, spec: Spec, hasher: WorkHasher, store: ChunkStore) -> None:
        self._spec = spec
        self._hasher = hasher
        self._store = store
        self.choices: dict[str, TuningChoice] = {}
        """By work hash."""

    def list_trials(self, units: list[WorkUnit]) -> list[WorkUnit]:
        """Return the units that must run before the candidates of `units` can be chosen."""
        trials: dict[Any, WorkUnit] = {}
        for unit in units:
            if not unit.candidates:
                continue
            self._load_stored_choices(unit)
            positions = [
                position
                for position, work_hash in enumerate(unit.work_hashes)
                if work_hash not in self.choices
            ]
            if not positions:
                continue
            for candidate in unit.candidates:
                for trial in self._list_candidate_trials(unit, candidate, positions):
                    trials[*trial.work_hashes, trial.seeds] = trial
        return list(trials.values())

    def resolve_units(
        self, units: list[WorkUnit], errors_by_hash: dict[str, CellError]
    ) -> Iterator[WorkUnit]:
        """Yield `units` with the best candidate's job in each tuned cell.

        A cell in which a trial failed is omitted, and added to `errors_by_hash`.
        """
        for unit in units:
            if not unit.candidates:
                yield unit
                continue
            positions_by_candidate = defaultdict(list)
            for position, work_hash in enumerate(unit.work_hashes):
                if work_hash not in self.choices:
                    self._record_trial_errors(unit, position, errors_by_hash)
                if work_hash in errors_by_hash:
                    continue
                try:
                    choice = self.choices.get(work_hash) or self._choose_candidate(unit, position)
                except SimulationError as error:
                    errors_by_hash[work_hash] = error
                    continue
                self.choices[work_hash] = choice
                positions_by_candidate[choice["number"]].append(position)
            for candidate_index, positions in positions_by_candidate.items():
                yield WorkUnit(
                    job=unit.candidates[candidate_index].job.select_cells(positions),
                    seeds=unit.seeds,
                    work_hashes=[unit.work_hashes[position] for position in positions],
                    cell_indices=[unit.cell_indices[position] for position in positions],
                )

    def _load_stored_choices(self, unit: WorkUnit) -> None:
        """Additional seeds of a cell reuse the choice of its stored seeds."""
        for work_hash in unit.work_hashes:
            if chunks := self._store.read_chunks(work_hash, self._spec.options.seeds):
                self.choices[work_hash] = chunks[0].choice or {}

    def _list_candidate_trials(
        self, unit: WorkUnit, candidate: Candidate, positions: list[int]
    ) -> list[WorkUnit]:
        job = candidate.job.select_cells(positions).with_options(self._spec.tuning_options)
        trial_hashes = {
            unit.cell_indices[position]: self._hash_trial(candidate, position)
            for position in positions
        }
        plan = Plan([PlannedJob(job, list(trial_hashes))], skipped={}, failed={})
        return list_pending_units(plan, trial_hashes, self._store, Shard())

    def _record_trial_errors(
        self, unit: WorkUnit, position: int, errors_by_hash: dict[str, CellError]
    ) -> None:
        for candidate in unit.candidates:
            if error := errors_by_hash.get(self._hash_trial(candidate, position)):
                message = f"Tuning {format_assignments(candidate.values)}: {error}"
                errors_by_hash[unit.work_hashes[position]] = type(error)(message)

    def _hash_trial(self, candidate: Candidate, position: int) -> str:
        job = candidate.job.with_options(self._spec.tuning_options)
        return self._hasher.hash_cell(job, position)

    def _get_swept_policy(self, unit: WorkUnit, position: int) -> SweptPolicy:
        policy_index = unit.cell_indices[position][0]
        return self._spec.swept_policies[policy_index]

    def _read_trial_mean(self, unit: WorkUnit, candidate: Candidate, position: int) -> float:
        name = self._get_swept_policy(unit, position).tune_metric
        trial_hash = self._hash_trial(candidate, position)
        chunks = self._store.read_chunks(trial_hash, self._spec.tuning_options.seeds)
        mean = np.concatenate([chunk.summary.finals[name] for chunk in chunks]).mean(dtype=float)
        if not np.isfinite(mean):
            raise SimulationError(
                f"Tuning {format_assignments(candidate.values)}: the mean of {name} is {mean}. "
                "Choose a tune_metric that every seed has."
            )
        return mean

    def _choose_candidate(self, unit: WorkUnit, position: int) -> TuningChoice:
        swept_policy = self._get_swept_policy(unit, position)
        means = np.array(
            [self._read_trial_mean(unit, candidate, position) for candidate in unit.candidates]
        )
        is_best = np.isclose(means, means.min(), rtol=_TIE_RTOL, atol=0)
        tied_values = {
            int(index): _get_stored_values(unit.candidates[index], swept_policy)
            for index in np.flatnonzero(is_best)
        }
        best_index = min(tied_values, key=lambda index: _get_sort_key(tied_values[index]))
        best = unit.candidates[best_index]
        best_values = tied_values[best_index]
        tied_names = [
            name
            for name, value in best_values.items()
            if any(values.get(name) != value for values in tied_values.values())
        ]
        edge_names = _find_edge_parameters(best, unit.candidates, swept_policy)
        choice = {
            "number": best_index,
            "values": best_values,
            "edge": [name for name in edge_names if name not in tied_names],
            "engine": best.job.engine,
        }
        if tied_names:
            choice["tie"] = tied_names
        return choice


def _get_sort_key(values: Table) -> list[Any]:
    """Order candidates independently of the order of their lists in the spec."""
    return sorted((name, isinstance(value, str), value) for name, value in values.items())


def _get_stored_values(candidate: Candidate, swept_policy: SweptPolicy) -> Table:
    """Return the candidate's values for JSON, with the nested parameters that tuning varies."""
    all_parameters = list(map(swept_policy.get_numeric_parameters, swept_policy.candidates))
    values: Table = {name: format_inline(value) for name, value in candidate.values.items()}
    for name, parameter in swept_policy.get_numeric_parameters(candidate.values).items():
        is_varied = any(other.get(name, parameter) != parameter for other in all_parameters)
        if name in candidate.values or is_varied:
            values[name] = parameter.value
    return values


def _find_edge_parameters(
    best: Candidate, candidates: tuple[Candidate, ...], swept_policy: SweptPolicy
) -> Iterator[str]:
    """Yield the parameters at their least or greatest tried value, if the limits extend past it."""
    all_parameters = [swept_policy.get_numeric_parameters(other.values) for other in candidates]
    for name, (value, limits) in swept_policy.get_numeric_parameters(best.values).items():
        tried_values = {other[name].value for other in all_parameters if name in other}
        if len(tried_values) <= 1:
            continue
        is_lower_edge = limits.low < value == min(tried_values)
        is_upper_edge = limits.high > value == max(tried_values)
        if is_lower_edge or is_upper_edge:
            yield name
