"""Tests of GPU behaviour that need no GPU, mostly on programs that are lowered for CUDA."""

import os
import re
from types import SimpleNamespace

import distributed
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from repjax._xla import products
from repjax._xla.keys import make_replicate_key
from repjax.linalg import haar
from repjax.linalg.multitask import solve_factored_least_squares
from repjax.simulation.resources import create_thread_pool
from repjax.sweep.execute import local_cluster


def lower_for_cuda(run_seed):
    run_batch = jax.jit(jax.vmap(lambda i: run_seed(make_replicate_key(0, i))))
    return run_batch.trace(np.arange(77)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "compute_basis",
    [
        lambda key: haar(key, 20, 3),
        lambda key: haar(key, 50, 40),
        lambda key: solve_factored_least_squares(jnp.ones((5, 4, 4)), haar(key, 5, 4), 2),
    ],
)
def test_no_q_factor_is_formed_by_a_per_seed_library_call(compute_basis):
    assert not re.search("orgqr|householder", lower_for_cuda(compute_basis), re.IGNORECASE)


def test_the_default_device_applies_in_pool_threads(monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "local_devices", lambda backend: [SimpleNamespace(platform="gpu")])
    assert not products.is_on_cpu()
    with jax.default_device(cpu), create_thread_pool(1) as pool:
        assert products.is_on_cpu() and pool.submit(products.is_on_cpu).result()


def test_a_cluster_client_starts_jax_without_preallocating_gpu_memory(monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    observed_values = []
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: observed_values.append(os.environ.get(name)))
    local_cluster.init_jax_without_preallocation()
    assert observed_values == ["false"] and name not in os.environ


@pytest.mark.slow
def test_each_worker_has_its_environment_variables_before_it_imports_anything(monkeypatch):
    def read_initial_variable():
        with open("/proc/self/environ") as variables:
            return re.search("REPJAX_SHARE=(.)", variables.read())[1]

    if not os.path.exists("/proc/self/environ"):
        pytest.skip("needs /proc")
    monkeypatch.setattr(
        local_cluster, "get_worker_variables", lambda index, count: {"REPJAX_SHARE": str(index)}
    )
    with (
        local_cluster.start_local_workers(2) as workers,
        distributed.Client(workers.scheduler_address, set_as_default=False) as client,
    ):
        assert sorted(client.run(read_initial_variable).values()) == ["0", "1"]
    assert "REPJAX_SHARE" not in os.environ
