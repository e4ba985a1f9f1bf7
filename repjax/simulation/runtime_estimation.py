"""How long jobs take, from short trials of their programs."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..engines.selection import find_task_engine_obstacle
from ..errors import RepjaxWarning, format_duration
from ..protocols.play_order import PlayOrder
from ..protocols.policy import get_play_order
from .chunk_planning import has_constant_step_count, has_linear_step_count
from .compilation import CompiledJob, compile_job
from .job import JobSpec
from .program_cache import PROGRAM_CACHE

_WARNING_SECONDS = 600
"""Longer work warns before it starts."""
_FALLBACK_WARNING_SECONDS = 60
"""The same, where "auto" had to select the round engine."""
_MIN_TIMED_SECONDS = 3
"""Work whose size bounds it below this is not timed at all."""
_RELIABLE_TRIAL_SECONDS = 0.25
"""A trial this long is measured accurately enough."""
_MIN_TRIAL_SECONDS = 0.02
"""A shorter trial is lost in the variation of a call's overhead."""
_TRIAL_TIMEOUT_SECONDS = 4
"""After a trial this long, no longer one is made."""
_TIMER_RESOLUTION = 1e-5
_GROWTH_FACTOR = 6
"""The ratio of the lengths of consecutive trials."""
_MAX_TIMED_SETTINGS = 8
"""The most settings of a policy's numeric parameters that are timed for one shape."""


class RuntimeModel(NamedTuple):
    overhead_seconds: float
    """The time of a call that plays no task."""
    task_seconds: dict[int, float]
    """The time of a task, by ascending N."""
    concurrent_seed_count: int

    def predict_call_seconds(self, job: JobSpec) -> float:
        env = job.longest_env
        log_N, log_seconds = np.log(np.array([*self.task_seconds.items()], float)).T
        task_seconds = math.exp(np.interp(math.log(env.problem.N), log_N, log_seconds))
        return self.overhead_seconds + task_seconds * env.total_tasks

    def predict_seconds(self, job: JobSpec, seed_count: int) -> float:
        wave_count = _count_waves(job, seed_count, self.concurrent_seed_count)
        return self.predict_call_seconds(job) * wave_count


class RuntimeEstimate(NamedTuple):
    total_seconds: float
    """An upper bound if the work is short, and infinite once a warning has been given."""
    call_seconds: Mapping[JobSpec, float]
    """The time of one call, for each job that was timed."""


def _count_waves(job: JobSpec, seed_count: int, concurrent_seed_count: int) -> float:
    """Return the successive sets of concurrent calls. A batched job has a share of its group's."""
    if job.batch is None:
        return math.ceil(seed_count / concurrent_seed_count)
    return math.ceil(job.lane_count / concurrent_seed_count) * seed_count / job.lane_count


def measure_runtime(compiled: CompiledJob, negligible_seconds: float = 0) -> RuntimeModel:
    """Time longer tasks, and then more of them, until the trials are reliable.

    They also stop once a call is sure to take under `negligible_seconds`. The model is then an
    upper bound.
    """
    job = compiled.job
    N = int(job.longest_env.problem.N)
    total_tasks = int(job.longest_env.total_tasks)
    overhead_seconds = min(compiled.time_trial(0, N) for _ in range(2))

    def time_tasks(task_count: int, round_count: int) -> float:
        seconds = compiled.time_trial(task_count, round_count) - overhead_seconds
        return max(seconds, _TIMER_RESOLUTION)

    def time_short_task(round_count: int) -> float:
        """Return the mean time of as many tasks as it takes to measure it."""
        task_count = min(_GROWTH_FACTOR, total_tasks)
        while (seconds := time_tasks(task_count, round_count)) < _MIN_TRIAL_SECONDS:
            if task_count == total_tasks:
                break
            task_count = min(_GROWTH_FACTOR * task_count, total_tasks)
        return seconds / task_count

    task_count, step_count = _plan_trials(job, N, total_tasks)
    can_add_tasks = task_count < total_tasks
    trial_seconds: dict[int, float] = {}
    for remaining_steps in range(step_count, -1, -1):
        round_count = round(N / _GROWTH_FACTOR**remaining_steps)
        seconds = trial_seconds[round_count] = time_tasks(task_count, round_count)
        is_reliable = seconds > _RELIABLE_TRIAL_SECONDS
        seconds_at_N = seconds * _GROWTH_FACTOR**remaining_steps
        is_negligible = seconds_at_N * total_tasks / task_count < negligible_seconds
        if is_negligible or (is_reliable and has_linear_step_count(job)):
            break
        history = list(trial_seconds.values())
        seconds_at_N = _extrapolate_seconds(history, remaining_steps)
        previous_prediction = _extrapolate_seconds(history[:-1], remaining_steps + 1)
        # A policy that has so far decided in every round may yet start to hold its actions.
        is_sublinear = seconds_at_N < seconds * (_GROWTH_FACTOR / 2) ** remaining_steps
        is_stable = 2 / 3 < seconds_at_N / previous_prediction < 3 / 2 and is_sublinear
        is_short = seconds_at_N * total_tasks / task_count < _GROWTH_FACTOR * negligible_seconds
        is_conclusive = is_reliable and (is_short or (is_stable and len(history) > 4))
        if len(history) > 2 and (is_conclusive or seconds > _TRIAL_TIMEOUT_SECONDS):
            break

    while task_count < total_tasks and seconds < _RELIABLE_TRIAL_SECONDS:
        growth = seconds / trial_seconds[round_count]
        if seconds_at_N * growth * total_tasks / task_count <= negligible_seconds:
            break
        task_count = min(_GROWTH_FACTOR * task_count, total_tasks)
        seconds = time_tasks(task_count, round_count)

    scale = seconds / task_count / trial_seconds[round_count]
    task_seconds = {n: x * scale for n, x in (trial_seconds | {N: seconds_at_N}).items()}
    if can_add_tasks and task_seconds[N] * total_tasks >= negligible_seconds:
        # A sweep's shorter cells are predicted from these.
        short_lengths = [n for n, x in trial_seconds.items() if n < N and x < _MIN_TRIAL_SECONDS]
        task_seconds |= {n: time_short_task(n) for n in short_lengths}
    return RuntimeModel(overhead_seconds, task_seconds, compiled.plan.concurrent_seed_count)


def _plan_trials(job: JobSpec, N: int, total_tasks: int) -> tuple[int, int]:
    """Return the tasks in the first trials, and how often their length grows until it is `N`."""
    # A policy that plays all tasks cannot stop after some, and fits most often in its first rounds.
    match get_play_order(job.bound_policy):
        case PlayOrder.SEQUENCE:
            task_count, min_rounds = 1, 256
        case PlayOrder.PARALLEL:
            task_count, min_rounds = total_tasks, max(256, 10**5 // total_tasks)
        case PlayOrder.ARRIVALS:
            task_count, min_rounds = total_tasks, max(_GROWTH_FACTOR, 4096 // total_tasks)
    if has_constant_step_count(job):
        return task_count, 0
    return task_count, max(math.ceil(math.log(N / min_rounds, _GROWTH_FACTOR)), 0)


def _extrapolate_seconds(history: list[float], step_count: int) -> float:
    """Return the time of a trial after N has grown `step_count` more times.

    Each step adds a multiple of what the last one added: 1 for a logarithm, and more for a power.
    Steps are taken in pairs, since a count of phases rises unevenly.
    """
    *_, fourth_last, third_last, second_last, last = [_TIMER_RESOLUTION] * 4 + history
    ratio = (last - third_last) / max(second_last - fourth_last, _TIMER_RESOLUTION)
    growth = min(max(ratio, 1), _GROWTH_FACTOR)
    last_increment = max(last - third_last, 0) * growth / (1 + growth)
    return last + sum(last_increment * growth**step for step in range(1, step_count + 1))


def build_runtime_models(
    jobs: Sequence[JobSpec], negligible_seconds: float = 0
) -> dict[JobSpec, RuntimeModel]:
    """Return a model for each of `jobs`, which have one shape.

    A parameter such as `lazy` can change a program's cost. So a few settings are timed, each on
    its longest tasks, and every other setting takes the model of the nearest.
    """
    settings = {
        job: tuple(x for x in jax.tree.leaves(job.policy) if isinstance(x, int | float))
        for job in jobs
    }
    ranks = {setting: rank for rank, setting in enumerate(sorted(set(settings.values())))}
    groups_per_rank = min((_MAX_TIMED_SETTINGS - 1) / max(len(ranks) - 1, 1), 1)
    groups = {job: round(ranks[settings[job]] * groups_per_rank) for job in jobs}
    longest_jobs = {groups[job]: job for job in sorted(jobs, key=lambda job: job.length_key)}
    with jobs[0].options.use_precision():
        models = {
            group: _get_or_measure(job, settings[job], negligible_seconds)
            for group, job in longest_jobs.items()
        }
    return {job: models[groups[job]] for job in jobs}


def _get_or_measure(job: JobSpec, setting: Hashable, negligible_seconds: float) -> RuntimeModel:
    """Work that an earlier trial has shown to be negligible is not timed again."""
    compiled = compile_job(job)
    env = job.longest_env
    sizes = compiled.plan.chunk_size, env.problem.N, env.total_tasks
    cache_key = job.shape_key, setting, job.options.dtype, sizes
    model = PROGRAM_CACHE.runtime_models.get(cache_key)
    if model is None or model.predict_call_seconds(job) >= negligible_seconds:
        model = measure_runtime(compiled, negligible_seconds)
        PROGRAM_CACHE.runtime_models[cache_key] = model
    return model


def warn_if_slow(
    longest: CompiledJob,
    workload: Sequence[tuple[JobSpec, int]],
    previous_seconds: float = 0,
    wait_until_idle: Callable[[], object] | None = None,
) -> RuntimeEstimate:
    """Warn if jobs of one shape will take long.

    Args:
        longest: The job of `workload` with the greatest `length_key`, compiled.
        workload: Each job, with the number of seeds to run.
        previous_seconds: The estimate for earlier work, which is added.
        wait_until_idle: Blocks while other work is running. A trial queues behind such work, so
            the jobs are timed again after it, before any warning.
    """
    plan = longest.plan
    call_count = sum(
        _count_waves(job, seeds, plan.concurrent_seed_count) for job, seeds in workload
    )
    max_seconds = call_count * plan.max_call_seconds
    if max_seconds < _MIN_TIMED_SECONDS:
        return RuntimeEstimate(previous_seconds + max_seconds, {})

    negligible_seconds = _FALLBACK_WARNING_SECONDS / 6 / call_count
    models = build_runtime_models([job for job, _ in workload], negligible_seconds)
    call_seconds = {job: model.predict_call_seconds(job) for job, model in models.items()}
    seconds = sum(models[job].predict_seconds(job, seeds) for job, seeds in workload)
    total_seconds = previous_seconds + seconds
    job = longest.job
    is_fallback = job.engine == "rounds" and job.options.engine == "auto"
    is_slow = total_seconds > _WARNING_SECONDS or (
        is_fallback and seconds > _FALLBACK_WARNING_SECONDS
    )
    if previous_seconds == math.inf or not is_slow:
        return RuntimeEstimate(total_seconds, call_seconds)
    if wait_until_idle:
        wait_until_idle()
        return warn_if_slow(longest, workload, previous_seconds)

    obstacle = find_task_engine_obstacle(job.policy, job.longest_env, job.metrics)
    cause = f"runs round by round, because {obstacle}, and " if is_fallback else ""
    duration = format_duration(total_seconds) + (" or more" if previous_seconds else "")
    warnings.warn(
        f"This {cause}may take about {duration}. Lower seeds, N or tau to shorten it.",
        RepjaxWarning,
        stacklevel=3,
    )
    return RuntimeEstimate(math.inf, call_seconds)
