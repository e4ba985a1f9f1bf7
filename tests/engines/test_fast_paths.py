"""Each fast path gives the results of its reference implementation."""

import jax
import numpy as np
import pytest

from repjax import linalg, simulate
from repjax._xla import options, products
from repjax.engines import engine
from repjax.envs import Arms, Subspace, Switching
from repjax.policies import AdaRepL, LinTS, SeqRepL
from repjax.simulation import executables, resources, seed_summary


class WithEigh(SeqRepL):
    def fit(self, memory, model):
        return linalg.top_eigenvectors(memory.gram, model.shape[1])


@pytest.mark.parametrize("rank", [2, 3, 5])
@pytest.mark.slow
def test_subspace_iteration_gives_each_seed_the_regret_of_eigh(rank):
    for env_options in ({}, {"N": 500, "noise": 3}, {"condition": 1000}):
        env = Subspace(tau=150, **env_options)
        fast = simulate(SeqRepL(rank=rank), env, seeds=128, dtype="float64")
        reference = simulate(WithEigh(rank=rank), env, seeds=128, dtype="float64")
        np.testing.assert_allclose(fast.regret, reference.regret, rtol=1e-9)
        np.testing.assert_allclose(fast.subspace_error, reference.subspace_error, rtol=1e-8)


@pytest.mark.slow
def test_the_blocks_of_the_round_engine_change_no_result(monkeypatch):
    env = Arms(d=3, K=4, N=150, tau=2, fresh=True)
    block_results = simulate(LinTS(), env, seeds=4, dtype="float64")
    monkeypatch.setattr(engine, "MAX_BLOCK_SIZE", 1)
    unblocked_results = simulate(LinTS(), env, seeds=4, dtype="float64")
    for name in unblocked_results.data_vars:
        np.testing.assert_allclose(
            block_results[name], unblocked_results[name], rtol=1e-9, err_msg=name
        )


@pytest.mark.slow
def test_the_gpu_code_paths_give_the_results_of_the_cpu_code_paths(monkeypatch):
    def simulate_as(backend):
        for module in resources, executables, seed_summary, options:
            monkeypatch.setattr(module, "is_on_cpu", lambda: backend == "cpu")
        multiply = products._multiply_with_sum if backend == "gpu" else products._multiply_with_dot
        monkeypatch.setattr(products, "_multiply_for_platform", multiply)
        jax.clear_caches()
        env = Switching(d=16, r=2, N=2000, noise=0.3, tau=30, contexts=2)
        return simulate(AdaRepL(), env, seeds=100, dtype="float64")

    gpu = simulate_as("gpu")
    cpu = simulate_as("cpu")
    jax.clear_caches()
    for name in cpu.data_vars:
        np.testing.assert_allclose(gpu[name], cpu[name], rtol=1e-8, atol=1e-9, err_msg=name)
