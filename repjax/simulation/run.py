"""`simulate`."""

import json
from collections.abc import Sequence

import xarray as xr

from .._config.options import Options
from ..metrics.metric import Metric, as_metrics
from ..protocols import Environment, Policy
from . import result_schema
from .compilation import compile_job
from .execution import run_chunks
from .job import JobSpec, create_job
from .machine import limit_blas_threads, require_memory
from .resources import get_device_name
from .runtime_estimation import warn_if_slow
from .seed_summary import SeedSummary, join_summaries
from .trace_cache import TraceCache

BYTES_PER_SEED = 256
"""A generous estimate of what the results keep of one seed in one cell."""


def simulate(
    policy: Policy,
    env: Environment,
    *,
    seeds: int = 1024,
    seed: int = 0,
    engine: str = "auto",
    dtype: str = "float32",
    metrics: Sequence[Metric | str] = (),
) -> xr.Dataset:
    """Run replicates of a policy in an environment, on all CPU cores or all GPUs.

    Replicate i depends only on `seed` and i, and has the same tasks under every policy. A run that
    is expected to take long warns before it starts.

    Args:
        policy: The policy, such as `repjax.policies.SeqRepL()`.
        env: The environment, such as `repjax.envs.Subspace()`.
        seeds: The number of replicates.
        seed: The base seed, from which every replicate's key is derived.
        engine: "tasks", "rounds", or "auto" for the task engine whenever that is exact.
        dtype: "float32" or "float64".
        metrics: What to measure besides the regret: instances of `repjax.metrics.Metric`, or names
            such as "simple_regret".

    Returns:
        A dataset with each replicate's final `regret` [seed], the mean `regret_curve` [checkpoint]
        with its standard error `regret_curve_se`, and the same for each metric and diagnostic.

    Raises:
        InputError: If an argument is invalid, the policy cannot be traced, or memory is too small.
        ImpossibleError: If the policy, the environment and the engine do not fit together.
        SimulationError: If a replicate's regret or metric is not finite.

    Examples:
        >>> import repjax
        >>> env = repjax.envs.Subspace(d=3, r=1, N=100, tau=4)
        >>> results = repjax.simulate(repjax.policies.RE(), env, seeds=16)
        >>> results.regret.shape, results.attrs["engine"]
        ((16,), 'tasks')
    """
    options = Options(seeds, seed, engine, dtype)
    job = create_job(policy, [env], options, metrics=as_metrics(metrics))
    require_memory(options.seeds * BYTES_PER_SEED, "The results", "Use fewer seeds.")
    traces = TraceCache()
    compiled = compile_job(job, traces)
    with limit_blas_threads():
        warn_if_slow(compiled, [(compiled.job, options.seeds)])
        (summary,) = job.split_summary(join_summaries(run_chunks(compiled, range(options.seeds))))
    return _build_results(job, env, summary, traces.patch_detector.source_hash)


def _build_results(
    job: JobSpec, env: Environment, summary: SeedSummary, source_hash: str
) -> xr.Dataset:
    variables = summary.to_variables()
    is_outside_theorem = env._is_outside_theorem() or result_schema.has_truncated_tasks(variables)
    results = result_schema.build_dataset(
        variables
        | result_schema.build_cell_variables(env)
        | {"outside_theorem": ((), is_outside_theorem)}
    )
    attributes = result_schema.build_attributes(job.options, source_hash) | {
        "policy": json.dumps(result_schema.to_spec_table(job.policy), default=repr),
        "env": json.dumps(result_schema.to_spec_table(env), default=repr),
        "engine": job.engine,
        "device": get_device_name(),
    }
    attributes |= result_schema.build_metric_attributes(job.metrics)
    return results.assign_attrs(attributes | result_schema.build_report_attributes([env]))
