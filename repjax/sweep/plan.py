"""From a spec's cells to the jobs that compute them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from ..errors import ImpossibleError, InputError, format_value, prefix_errors, suggest_choice
from ..protocols import Environment, Policy
from ..simulation import JobSpec, create_job
from ..simulation.batching import trace_and_group_jobs
from ..simulation.result_schema import RESERVED_NAMES, get_axis_names, get_coordinate_name
from .cell_errors import CellError, to_cell_error
from .component_config import Table, format_assignments
from .spec import Spec

CellIndex = tuple[int, ...]
"""An index into the results: the policy, then each axis."""
EnvIndex = tuple[int, ...]
"""A `CellIndex` without its policy."""


class Candidate(NamedTuple):
    """One combination of the values that tuning tries."""

    values: Table
    job: JobSpec


class PlannedJob(NamedTuple):
    job: JobSpec
    cell_indices: list[CellIndex]
    """One for each of the job's environments."""
    candidates: tuple[Candidate, ...] = ()
    """For a tuned policy, those that can run in these cells. `job` is then a placeholder."""


class Plan(NamedTuple):
    planned_jobs: list[PlannedJob]
    skipped: dict[CellIndex, str]
    """The impossible cells, each with its reason."""
    failed: dict[CellIndex, CellError]
    """The cells in which user code raised during planning."""


class _IndexedEnv(NamedTuple):
    env_index: EnvIndex
    env: Environment


def format_cell_name(spec: Spec, cell_index: CellIndex) -> str:
    label = spec.swept_policies[cell_index[0]].label
    assignments = format_assignments(_get_axis_values(spec, cell_index[1:]))
    return f"{label} at {assignments}" if assignments else label


def make_plan(spec: Spec) -> Plan:
    """Create the jobs of every cell, so that invalid input is rejected before any runs."""
    plan = Plan(planned_jobs=[], skipped={}, failed={})
    env_groups = _group_environments(spec, plan)
    env_count = sum(map(len, env_groups))
    axis_names = get_axis_names(spec.env.component_class)
    for policy_index, swept_policy in enumerate(spec.swept_policies):
        combinations = swept_policy.candidates or [swept_policy.varied]
        policy_builders = [
            cache(partial(swept_policy.config.build, spec.directory, values))
            for values in combinations
        ]
        previous_skipped_count = len(plan.skipped)
        for group in env_groups:
            cell_indices = [(policy_index, *member.env_index) for member in group]
            job_builder = partial(
                create_job,
                envs=[member.env for member in group],
                options=spec.options,
                axis_names=axis_names,
                metrics=spec.metrics,
            )
            with _record_cell_errors(plan, cell_indices), prefix_errors(f"{swept_policy.label}:"):
                feasible = _create_feasible_candidates(combinations, policy_builders, job_builder)
                candidates = feasible if swept_policy.candidates else ()
                plan.planned_jobs.append(PlannedJob(feasible[0].job, cell_indices, candidates))
        is_always_skipped = len(plan.skipped) - previous_skipped_count == env_count
        if is_always_skipped and (env_groups or not plan.failed):
            reasons = [text for index, text in plan.skipped.items() if index[0] == policy_index]
            raise ImpossibleError(f"No cell can run. {reasons[-1]}")
    return plan


def trace_plan(plan: Plan) -> Plan:
    """Return `plan` with every job traced, so that each runs exactly what its hash covers."""
    jobs = [planned.job for planned in plan.planned_jobs if not planned.candidates]
    jobs += [candidate.job for planned in plan.planned_jobs for candidate in planned.candidates]
    traced_jobs = dict(zip(jobs, trace_and_group_jobs(jobs), strict=True))

    def trace_job(planned: PlannedJob) -> PlannedJob:
        candidates = tuple(
            candidate._replace(job=traced_jobs[candidate.job]) for candidate in planned.candidates
        )
        job = candidates[0].job if candidates else traced_jobs[planned.job]
        return planned._replace(job=job, candidates=candidates)

    return plan._replace(planned_jobs=list(map(trace_job, plan.planned_jobs)))


def check_tune_metrics(spec: Spec, plan: Plan) -> None:
    """Reject a `tune_metric` that a candidate of the traced `plan` does not record."""
    for planned in plan.planned_jobs:
        swept_policy = spec.swept_policies[planned.cell_indices[0][0]]
        name = swept_policy.tune_metric
        for candidate in planned.candidates:
            trace = candidate.job.trace
            if trace is None or trace.diagnostic_names is None:
                continue  # Its cells fail with the error of the trace.
            if name not in (recorded_names := ("regret", *trace.diagnostic_names)):
                raise InputError(
                    f"{swept_policy.label}: tune_metric = {format_value(name)} is not recorded. "
                    f"{suggest_choice(name, recorded_names)} A metric must be in the spec's list "
                    "`metrics`."
                )


def list_recorded_names(spec: Spec) -> list[str]:
    """Return "regret" and every metric and diagnostic, by tracing one job of each policy."""
    jobs = {planned.cell_indices[0][0]: planned.job for planned in make_plan(spec).planned_jobs}
    traces = [job.trace for job in trace_and_group_jobs(list(jobs.values())) if job.trace]
    names = (name for trace in traces for name in trace.diagnostic_names or ())
    return list(dict.fromkeys(["regret", *names]))


def _get_axis_values(spec: Spec, env_index: EnvIndex) -> Table:
    """Return the environment parameters that the axes set at `env_index`."""
    values: Table = {}
    for axis, position in zip(spec.axes.values(), env_index, strict=True):
        values |= axis[position]
    return values


def _create_feasible_candidates(
    combinations: Sequence[Table],
    policy_builders: Sequence[Callable[[], Policy]],
    job_builder: Callable[[Policy], JobSpec],
) -> tuple[Candidate, ...]:
    """Omit the candidates that raise ImpossibleError. If all do, raise the first one's."""
    candidates = []
    errors = []
    for values, policy_builder in zip(combinations, policy_builders, strict=True):
        try:
            candidates.append(Candidate(values, job_builder(policy_builder())))
        except ImpossibleError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    return tuple(candidates)


def _group_environments(spec: Spec, plan: Plan) -> list[list[_IndexedEnv]]:
    """Build the environments, in groups in which each one's tasks are a prefix of the last's."""
    for name in set(map(get_coordinate_name, spec.env.parameters)) & set(RESERVED_NAMES):
        class_name = spec.env.component_class.__name__
        raise InputError(f'[env] {class_name} has a key "{name}", which results use. Rename it.')
    groups: dict[str, list[_IndexedEnv]] = defaultdict(list)
    for env_index in itertools.product(*(range(len(axis)) for axis in spec.axes.values())):
        values = _get_axis_values(spec, env_index)
        cell_indices = [
            (policy_index, *env_index) for policy_index in range(len(spec.swept_policies))
        ]
        with _record_cell_errors(plan, cell_indices), prefix_errors("[env]"):
            env = spec.env.build(spec.directory, values)
            # The sizes of clusters depend on tau, so a shorter run is no prefix of a longer one.
            is_prefix = env._get_capabilities().is_open_ended and not env.problem.clusters
            shared_values = {
                name: value for name, value in values.items() if name != "tau" or not is_prefix
            }
            groups[repr(shared_values)].append(_IndexedEnv(env_index, env))
    return [sorted(group, key=lambda member: member.env.total_tasks) for group in groups.values()]


@contextmanager
def _record_cell_errors(plan: Plan, cell_indices: list[CellIndex]) -> Iterator[None]:
    """Record an exception in `plan` for these cells only. Invalid input still stops the sweep."""
    try:
        yield
    except ImpossibleError as error:
        plan.skipped.update(dict.fromkeys(cell_indices, str(error)))
    except InputError:
        raise
    except Exception as error:
        plan.failed.update(dict.fromkeys(cell_indices, to_cell_error(error)))
