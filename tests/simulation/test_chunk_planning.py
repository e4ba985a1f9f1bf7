"""`plan_chunks` is pure, so it can be tested for hardware that this machine does not have."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repjax.envs import Arms, Arrivals, Parallel, Subspace
from repjax.policies import LinTS, SeqRepL
from repjax.simulation import Options, create_job
from repjax.simulation.chunk_planning import plan_chunks
from repjax.simulation.resources import Hardware
from repjax.simulation.trace_cache import Trace

CPU = Hardware(
    is_cpu=True,
    device_count=1,
    worker_count=64,
    memory_budget=2**30,
    max_chunk_size=256,
    shared_chunk_size=256,
)
GPU = Hardware(
    is_cpu=False,
    device_count=1,
    worker_count=1,
    memory_budget=40 * 10**9,
    max_chunk_size=2**18,
    shared_chunk_size=4096,
)
HARDWARE = {
    "64 cores": CPU,
    "64 cores, small budget": CPU._replace(memory_budget=10**7),
    "3 CPU devices": CPU._replace(device_count=3, worker_count=8),
    "GPU": GPU,
    "3 GPUs": GPU._replace(device_count=3, worker_count=3),
    "3 GPUs, small budget": GPU._replace(device_count=3, worker_count=3, memory_budget=10**7),
}
RUNS = {
    "tasks": (SeqRepL(), Subspace()),
    "rounds": (LinTS(), Arms(N=100, fresh=True)),
    "parallel": (LinTS(), Parallel(Subspace(d=4, N=100, tau=10))),
    "arrivals": (LinTS(), Arrivals(Subspace(d=4, N=100, tau=10))),
}
MAX_BATCH_MINOR_STATE_BYTES = 2**16
MIN_BATCH_MINOR_CHUNK_SIZE = 32


@cache
def get_job(run_name):
    policy, env = RUNS[run_name]
    return create_job(policy, [env], Options())


def draw_log_uniform(draw, max_exponent):
    return draw(st.integers(1, 2 ** draw(st.integers(0, max_exponent))))


@st.composite
def draw_job_and_trace(draw):
    job = get_job(draw(st.sampled_from(list(RUNS))))
    seed_count = draw_log_uniform(draw, 20)
    state_bytes = draw_log_uniform(draw, 32)
    prefers_batch_minor = state_bytes <= MAX_BATCH_MINOR_STATE_BYTES and draw(st.booleans())
    trace = Trace("cache key", state_bytes, prefers_batch_minor)
    return job.with_options(Options(seeds=seed_count)), trace


@pytest.mark.parametrize("hardware", HARDWARE.values(), ids=HARDWARE)
@settings(max_examples=200)
@given(job_and_trace=draw_job_and_trace())
def test_chunks_are_powers_of_two_and_fit_the_budget_if_the_minimum_chunk_does(
    hardware, job_and_trace
):
    job, trace = job_and_trace
    plan = plan_chunks(job, trace, hardware)
    assert plan.seeds_per_device.bit_count() == 1
    assert plan.seeds_per_device <= hardware.max_chunk_size
    assert 1 <= plan.device_count <= hardware.device_count
    concurrent_chunk_count = plan.device_count * plan.thread_count
    assert 1 <= concurrent_chunk_count <= hardware.worker_count

    if trace.prefers_batch_minor and hardware.is_cpu:
        min_seed_count = MIN_BATCH_MINOR_CHUNK_SIZE
    else:
        min_seed_count = 1
    if min_seed_count * plan.bytes_per_seed <= hardware.memory_budget:
        assert plan.concurrent_seed_count * plan.bytes_per_seed <= hardware.memory_budget


def test_batch_minor_chunks_on_many_cores_fit_the_budget():
    job = get_job("tasks").with_options(Options(seeds=10_000))
    trace = Trace("cache key", MAX_BATCH_MINOR_STATE_BYTES, prefers_batch_minor=True)
    plan = plan_chunks(job, trace, CPU)
    assert plan.concurrent_seed_count * plan.bytes_per_seed <= CPU.memory_budget


@pytest.mark.parametrize("hardware", HARDWARE.values(), ids=HARDWARE)
def test_seeds_that_exceed_the_budget_run_one_at_a_time(hardware):
    trace = Trace("cache key", state_bytes=hardware.memory_budget)
    assert plan_chunks(get_job("tasks"), trace, hardware).concurrent_seed_count == 1
