"""One seed's whole run, as a pure function."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real

from .._config.parameters import MAX_INT, as_arrays, contains_tracer, get_integer_values
from .._xla.branching import any_over_seeds, mean_over_seeds
from .._xla.gradient_guards import guard_gradient, reject_reverse_mode
from ..errors import InputError, format_value
from ..metrics.metric import Metric, Metrics, as_metrics
from ..protocols import Environment, Policy
from ..protocols.arrival import bind_for_problem
from ..protocols.binding import iter_components
from ..protocols.phase import PROBING
from ..protocols.play_order import PlayOrder
from .curves import STEP_COUNT, compute_step_checkpoints, count_regret_components
from .engine import EngineFactory, LoopBounds, ProgressCallback, RunState, start_engine
from .error_messages import explain_tracing_errors
from .measurement import MetricValues
from .multi_task import play_multi_task, start_shared_context
from .recorder import CheckpointRecorder, Diagnostics, RoundRecords, init_recorder
from .selection import create_engine, select_engine
from .sequence import play_sequence
from .singularities import guard_singularities

_REVERSE_MODE_MESSAGE = (
    'jax.grad and jax.vjp need engine="rounds", with N and tau as Python numbers. Otherwise use '
    "jax.jacfwd or jax.jvp."
)


class Rollout(NamedTuple):
    """The result of one seed.

    Attributes:
        regret: The cumulative regret after the last task.
        curve: The cumulative regret at each checkpoint.
        by_phase: `curve` split into probing, exploration and commitment; None without phases.
        diagnostics: The policy's diagnostics and the metrics at each checkpoint, by name.
        first_task: On the round engine, the cumulative regret after every ⌈N/64⌉ rounds of the
            first task, padded with NaN. Otherwise None.
    """

    regret: Float[Array, ""]
    curve: Float[Array, " checkpoints"]
    by_phase: Float[Array, "checkpoints 3"] | None
    diagnostics: Diagnostics
    first_task: Float[Array, " 64"] | None


def rollout(
    policy: Policy,
    env: Environment,
    key: PRNGKeyArray,
    *,
    checkpoints: ArrayLike | list[int] | None = None,
    engine: str = "auto",
    metrics: Sequence[Metric | str] = (),
) -> Rollout:
    """Run one seed as a pure function, which can go inside `jit`, `vmap` and `grad`.

    Floats have JAX's current precision. An invalid action makes the regret NaN, which the caller
    must check.

    Args:
        policy: The policy, which need not be bound.
        env: The environment.
        key: A PRNG key. `jax.random.fold_in(jax.random.key(seed), i)` gives replicate i of
            `simulate`.
        checkpoints: Ascending numbers of tasks, or of rounds if the tasks are played in parallel
            or arrive at random. By default, only the last.
        engine: "auto", "tasks" or "rounds". `jax.grad` needs "rounds".
        metrics: What to measure besides the regret, as in `simulate`. Their values are among the
            `diagnostics`, and the caller must check them for NaN too.

    Returns:
        A named tuple of `regret`, `curve`, `by_phase`, `diagnostics` and `first_task`.

    Raises:
        InputError: If an argument is invalid, if the policy cannot be traced, or if a gradient
            would not be that of the mean regret.
        ImpossibleError: If the policy, the environment and the engine do not fit together.

    Examples:
        >>> import jax
        >>> import repjax
        >>> env = repjax.envs.Subspace(d=3, r=1, N=100, tau=4)
        >>> run = repjax.rollout(repjax.policies.RE(), env, jax.random.key(0), checkpoints=[2, 4])
        >>> bool(run.curve[0] < run.curve[1] == run.regret)
        True
    """
    metrics = as_metrics(metrics)
    engine = select_engine(policy, env, engine, metrics)
    horizon, checkpoint_dtype = get_horizon(env)
    if checkpoints is None:
        checkpoints = [horizon]
    elif not contains_tracer(checkpoints, horizon):
        _check_checkpoints(np.asarray(checkpoints), horizon)
    bounds = LoopBounds.from_env(env, include_counts=engine == "rounds")
    components = list(iter_components(policy))
    owners = [*components, env._base_env]
    integer_values = [get_integer_values(owner) for owner in owners]
    bound_metrics = tuple(metric.bind(env.problem) for metric in metrics)
    bound_policy, env = as_arrays((bind_for_problem(policy, env.problem), env))
    with explain_tracing_errors(policy, env):
        checkpoints = jnp.asarray(checkpoints, checkpoint_dtype)
        result = run_replicate(
            bound_policy, env, as_arrays(bound_metrics), key, checkpoints, engine, bounds
        )

    result = guard_gradient(result, integer_values, "an integer parameter, such as N")
    result = guard_singularities(result, owners)
    if env.problem.K is None:
        is_isotropic = env._base_env._get_capabilities().is_isotropic
        for component in components:
            if step := component._find_discontinuity(is_isotropic):
                result = jax.tree.map(lambda x, step=step: guard_gradient(x, x, step), result)
    return result if bounds.task_count else reject_reverse_mode(result, _REVERSE_MODE_MESSAGE)


def get_horizon(env: Environment) -> tuple[Any, Any]:
    """Return the last checkpoint and its dtype. It counts tasks in sequence, and else rounds."""
    problem = env.problem
    if problem._play_order is PlayOrder.SEQUENCE:
        return env.total_tasks, "int32"
    return problem._round_count, float


def _check_checkpoints(checkpoints: np.ndarray, horizon: Any) -> None:
    is_integer_list = checkpoints.ndim == 1 and checkpoints.size and checkpoints.dtype.kind in "iu"
    is_ascending = is_integer_list and np.all(np.diff(checkpoints, prepend=0) > 0)
    if not (is_ascending and checkpoints[-1] <= horizon):
        raise InputError(
            f"checkpoints = {format_value(checkpoints.tolist())} must be ascending integers "
            f"from 1 to {int(horizon)}."
        )


class _RunRequest(NamedTuple):
    """What either driver is to play and record."""

    create_engine: EngineFactory[CheckpointRecorder]
    policy: Policy
    env: Environment
    key: PRNGKeyArray
    checkpoints: Real[Array, " checkpoints"]
    step_checkpoints: Float[Array, " 64"] | None
    recorded_tasks: Int[Array, "*tasks"]
    task_limit: ArrayLike
    on_progress: ProgressCallback | None


class _RunOutput(NamedTuple):
    regret: Float[Array, ""]
    regret_by_phase: Float[Array, "checkpoints kinds"]
    diagnostics: Diagnostics
    metric_sums: MetricValues
    task_counts: Any
    """The number of tasks in each of those sums."""
    task_curves: Float[Array, "*tasks 64"] | None


@jax.default_matmul_precision("highest")
def run_replicate(
    bound_policy: Policy,
    env: Environment,
    bound_metrics: Metrics,
    key: PRNGKeyArray,
    checkpoints: Real[Array, " checkpoints"],
    engine: str,
    bounds: LoopBounds,
    task_limit: ArrayLike = MAX_INT,
    on_progress: ProgressCallback | None = None,
    recorded_tasks: ArrayLike = 1,
) -> Rollout:
    """`rollout`, for arguments that have been validated and converted to arrays.

    It plays at most `task_limit` tasks. `first_task` has a row for each of `recorded_tasks`, which
    count from 1.
    """
    play_order = env.problem._play_order
    step_checkpoints = None
    if engine == "rounds" and play_order is not PlayOrder.ARRIVALS:
        step_checkpoints = compute_step_checkpoints(jnp.asarray(bound_policy.problem._round_count))
    request = _RunRequest(
        create_engine=partial(create_engine, engine, bounds, bound_metrics),
        policy=bound_policy,
        env=env,
        key=key,
        checkpoints=checkpoints,
        step_checkpoints=step_checkpoints,
        recorded_tasks=jnp.asarray(recorded_tasks, "int32"),
        task_limit=task_limit,
        on_progress=on_progress,
    )
    run_driver = _run_sequence if play_order is PlayOrder.SEQUENCE else _run_multi_task
    regret, by_phase, diagnostics, metric_sums, task_counts, task_curves = run_driver(request)

    has_phases = bound_policy._get_capabilities().has_phases
    if has_phases and "restarts" in diagnostics:
        probing = by_phase[:, PROBING]
        probing_share = jnp.where(probing == 0, 0, probing / by_phase.sum(axis=1))
        diagnostics = diagnostics | {"probing_share": probing_share}
    for metric in bound_metrics:
        if metric._name in diagnostics:
            raise InputError(
                f'The metric and a diagnostic of the policy are both called "{metric._name}". '
                f"Rename the class {type(metric).__name__}, or the diagnostic."
            )
        total = metric_sums[metric._name]
        value = total / jnp.asarray(task_counts, float) if metric.reduction == "mean" else total
        diagnostics = diagnostics | {metric._name: value}
    if task_curves is not None:
        task_curves = task_curves.reshape(*request.recorded_tasks.shape, STEP_COUNT)
    return Rollout(
        regret=regret,
        curve=by_phase.sum(axis=1),
        by_phase=by_phase if has_phases else None,
        diagnostics=diagnostics,
        first_task=task_curves,
    )


def _run_sequence(request: _RunRequest) -> _RunOutput:
    on_progress: Any = request.on_progress

    def report_progress(previous: CheckpointRecorder, current: CheckpointRecorder) -> None:
        task_count = mean_over_seeds(current.task_count.astype(float))
        has_new_row = any_over_seeds(current.row_count > previous.row_count)
        lax.cond(has_new_row, on_progress, lambda _: None, task_count)

    engine, env_state = start_engine(
        request.create_engine, request.policy, request.env, request.key
    )
    policy_state = engine.init_policy(engine.keys.policy_init)
    diagnostics_fn = partial(engine.compute_diagnostics, policy_state)
    recorder = init_recorder(
        request.checkpoints, diagnostics_fn, request.env, env_state, engine.metrics
    )
    if request.step_checkpoints is not None:
        rounds = RoundRecords.create_empty(
            request.recorded_tasks.ravel(),
            request.step_checkpoints,
            count_regret_components(request.policy),
        )
        recorder = recorder._replace(rounds=rounds)
    recorder = play_sequence(
        engine,
        RunState(env_state, policy_state, recorder),
        request.task_limit,
        on_advance=None if on_progress is None else report_progress,
    )
    return _RunOutput(
        regret=recorder.total_regret.value.sum(),
        regret_by_phase=recorder.rows.regret,
        diagnostics=recorder.rows.diagnostics,
        metric_sums=recorder.rows.metric_sums,
        task_counts=request.checkpoints,
        task_curves=None if recorder.rounds is None else recorder.rounds.curves.sum(axis=-1),
    )


def _run_multi_task(request: _RunRequest) -> _RunOutput:
    """One curve serves the caller's checkpoints, the last round, and any step checkpoints."""
    checkpoint_count = request.checkpoints.size
    segments = [request.checkpoints, jnp.asarray(request.policy.problem._round_count)[None]]
    if request.step_checkpoints is not None:
        segments.append(request.step_checkpoints)
    engine, shared_state = start_shared_context(
        request.create_engine, request.policy, request.env, request.key
    )
    output = play_multi_task(
        engine,
        shared_state,
        task_count=request.env.total_tasks,
        checkpoints=jnp.concatenate(segments),
        diagnostic_count=checkpoint_count,
        copy_limit=request.task_limit,
        on_progress=request.on_progress,
    )
    task_curves = None
    if request.step_checkpoints is not None:
        rows = jnp.where(request.recorded_tasks == 1, 0, 1)
        task_curves = output.first_and_last_curves[rows, -STEP_COUNT:]
    return _RunOutput(
        regret=output.curve[checkpoint_count].sum(),
        regret_by_phase=output.curve[:checkpoint_count],
        diagnostics=output.diagnostics,
        metric_sums=output.metric_sums,
        task_counts=request.env.total_tasks,
        task_curves=task_curves,
    )
