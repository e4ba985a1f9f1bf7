"""Sweeps in real processes, which are killed, or distributed over devices and Dask workers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import distributed
import numpy as np
import psutil
import pytest
from agreement import assert_same_results
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from repjax import load, run_sweep
from repjax.policies import RE
from repjax.protocols import param
from repjax.sweep.execute import local_cluster
from repjax.sweep.execute.dispatch import Dispatcher
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec
from repjax.sweep.store.result_chunks import ChunkStore
from repjax.sweep.units import Shard, list_pending_units

SPEC = """
seeds = 1001
policy = [{ name = "shifted_policy:Shifted" }]
env = { name = "dataset", tasks = "tasks.npy", order = "resample", tau = [40, 400], N = %s }
"""
POLICY_SOURCE = """
from repjax.policies import RE

class Shifted(RE):
    def estimate(self, task):
        return task.note + 0.1
"""
SAVE_EVERY_CHUNK_SOURCE = """
import repjax.cli
from repjax.sweep.execute import local

assert local.SAVE_INTERVAL_SECONDS > 0  # Fails if the constant is renamed.
local.SAVE_INTERVAL_SECONDS = 0
repjax.cli.main()
"""

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def spec_path(tmp_path_factory):
    """A spec that needs a module and a data file from its own directory."""
    directory = tmp_path_factory.mktemp("spec")
    np.save(directory / "tasks.npy", np.random.default_rng(0).normal(size=(9, 4)))
    (directory / "shifted_policy.py").write_text(POLICY_SOURCE)
    (directory / "spec.toml").write_text(SPEC % list(range(100, 1300, 100)))
    return directory / "spec.toml"


@pytest.fixture(scope="module")
def reference_results(spec_path):
    return run_sweep(spec_path, progress=False)


@contextmanager
def start_command(*arguments, code=SAVE_EVERY_CHUNK_SOURCE, **variables):
    variables["REPJAX_CACHE"] = str(arguments[1].parent / "cache")
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def get_chunk_mtimes(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("pieces/*.npz")}


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_success(process):
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "Traceback" not in stderr, stderr


@slow
def test_a_repeatedly_interrupted_sweep_equals_an_uninterrupted_one(
    spec_path, reference_results, tmp_path
):
    previous_mtimes = {}
    for signal_name, new_chunk_count in [
        ("KILL", 0),
        ("KILL", 1),
        ("TERM", 4),
        ("KILL", 9),
        ("INT", 0),
    ]:
        with start_command("sweep", spec_path, "--out", tmp_path) as process:
            (tmp_path / "plan.nc").unlink(missing_ok=True)
            target_count = len(previous_mtimes) + new_chunk_count
            wait_until(
                lambda n=target_count: (
                    (tmp_path / "plan.nc").exists() and len(get_chunk_mtimes(tmp_path)) >= n
                ),
                process,
            )
            signal_number = getattr(signal, f"SIG{signal_name}")
            process.send_signal(signal_number)
            stderr = process.communicate(timeout=60)[1]
        if signal_name != "KILL":
            assert process.returncode == 128 + signal_number
            assert "Run the same command again" in stderr
        assert previous_mtimes.items() <= get_chunk_mtimes(tmp_path).items()
        assert not (tmp_path / "results.nc").exists()
        previous_mtimes = get_chunk_mtimes(tmp_path)
    with start_command("sweep", spec_path, "--out", tmp_path) as process:
        wait_for_success(process)
    assert previous_mtimes.items() <= get_chunk_mtimes(tmp_path).items()
    seed_ranges = [path.name.split(".")[1].split("-") for path in get_chunk_mtimes(tmp_path)]
    assert (
        sum(int(stop) - int(start) for start, stop in seed_ranges) == reference_results.regret.size
    )
    assert_same_results(load(tmp_path), reference_results, rtol=1e-5)


@slow
def test_three_devices_share_seeds_that_do_not_divide_evenly(
    spec_path, reference_results, tmp_path
):
    code = f"""
from repjax.simulation import CompiledJob

run_chunk = CompiledJob.run_chunk

def run_and_check_chunk(*arguments):
    results = run_chunk(*arguments)
    assert len(results.regret.devices()) == 3
    return results

CompiledJob.run_chunk = run_and_check_chunk
{SAVE_EVERY_CHUNK_SOURCE}"""
    devices = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    with start_command("sweep", spec_path, "--out", tmp_path, code=code, **devices) as process:
        wait_for_success(process)
    assert_same_results(load(tmp_path), reference_results, rtol=1e-4)


@slow
def test_two_local_workers_listen_on_loopback_and_survive_a_kill(
    spec_path, reference_results, tmp_path
):
    with start_command("sweep", spec_path, "--out", tmp_path, "--workers", 2) as process:
        wait_until(lambda: get_chunk_mtimes(tmp_path), process)
        client = psutil.Process(process.pid)
        processes = [client, *client.children(recursive=True)]
        sockets = [
            connection
            for member in processes
            for connection in member.net_connections()
            if connection.status == "LISTEN"
        ]
        workers = [member for member in processes if "--multiprocessing-fork" in member.cmdline()]
        workers[0].kill()
        assert len(get_chunk_mtimes(tmp_path)) < reference_results.engine.size
        wait_for_success(process)
    assert len(workers) == 2 and {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    assert_same_results(load(tmp_path), reference_results, rtol=1e-4)


@slow
def test_a_running_cluster_needs_no_shared_files_and_accepts_a_local_class(
    spec_path, reference_results
):
    class Shifted(RE):
        shift: float = 9.0
        sign: int = param(-1, static=True)

        def estimate(self, task):
            return self.sign * task.note + self.shift

    tasks = np.load(spec_path.parent / "tasks.npy")
    policy = Shifted(shift=0.1, sign=1)
    env = {"name": "dataset", "tasks": tasks, "order": "resample", "tau": 40, "N": 100}
    network_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **network_options) as cluster:
        remote_options = {"scheduler": cluster.scheduler_address, "progress": False}
        assert_same_results(run_sweep(spec_path, **remote_options), reference_results, rtol=1e-4)
        results = run_sweep({"seeds": 1001, "env": env, "policy": [policy]}, **remote_options)
    np.testing.assert_allclose(
        results.regret, reference_results.regret.sel(tau=40, N=100), rtol=1e-4
    )


@slow
def test_local_workers_keep_float64_and_restore_the_environment_variables():
    spec = {"seeds": 2, "dtype": "float64", "env": {"name": "subspace"}, "policy": [RE()]}
    before = dict(os.environ)
    results = run_sweep(spec, workers=1, progress=False)
    assert dict(os.environ) == before
    assert_same_results(results, run_sweep(spec, progress=False), rtol=1e-12)


def list_units(seeds, shard=None, **env):
    spec = {"seeds": seeds, "env": {"name": "subspace", **env}, "policy": [RE()]}
    sweep = Sweep(read_spec(spec))
    return list_pending_units(sweep.plan, sweep.hashes, ChunkStore(None), shard or Shard())


def dispatch_units(units, workers):
    dispatcher = Dispatcher(units)
    units_by_worker = {worker: [] for worker in workers}
    while dispatcher:
        for worker in workers:
            units_by_worker[worker] += filter(
                None, [dispatcher.take_slice(worker, core_equivalents=1, concurrent_seed_count=256)]
            )
    return units_by_worker.values()


def test_a_shape_stays_on_one_worker_unless_its_work_outweighs_compiling():
    short_assignment = dispatch_units(list_units(256, d=[4, 5], N=[100, 200, 300]), "abc")
    assert sorted(
        sorted({unit.job.envs[0].d for unit in worker_units}) for worker_units in short_assignment
    ) == [[], [4], [5]]
    long_assignment = dispatch_units(list_units(10**6 + 1, d=4), "abc")
    seed_ranges = sorted(
        (unit.seeds.start, unit.seeds.stop)
        for worker_units in long_assignment
        for unit in worker_units
    )
    assert all(long_assignment)
    assert [start for start, _ in seed_ranges] == [
        0,
        *(stop for _, stop in seed_ranges[:-1]),
    ]
    assert seed_ranges[-1][1] == 10**6 + 1


@pytest.mark.parametrize(("seeds", "shard_count"), [(1, 7), (1000, 2), (10**6 + 1, 5)])
def test_shards_contain_each_seed_of_each_cell_once(seeds, shard_count):
    counts = np.zeros((2, 2, seeds), int)
    for number in range(shard_count):
        for unit in list_units(seeds, Shard(number, shard_count), d=[4, 40], tau=[10, 100]):
            for cell_index in unit.cell_indices:
                counts[cell_index[1:]][unit.seeds.start : unit.seeds.stop] += 1
    assert (counts == 1).all()


FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
LEGACY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("user_variables", "total_fraction"),
    [({}, 0.75), ({FRACTION_VARIABLE: "0.6"}, 0.6), ({LEGACY_FRACTION_VARIABLE: ".9"}, 0.9)],
)
def test_the_workers_on_a_gpu_share_the_users_fraction_of_it(
    user_variables, total_fraction, monkeypatch
):
    """The fractions are read by jaxlib's own parser of these variables."""
    monkeypatch.setattr(local_cluster.resources, "is_on_cpu", lambda: False)
    environment = {"CUDA_VISIBLE_DEVICES": "4,7"} | user_variables
    fractions = {"4": 0, "7": 0}
    for worker_index in range(6):
        with mock.patch.dict(os.environ, environment, clear=True):
            os.environ.update(local_cluster.get_worker_variables(worker_index, 6))
            gpu = os.environ["CUDA_VISIBLE_DEVICES"]
            fractions[gpu] += generate_pjrt_gpu_plugin_options()["memory_fraction"]
    assert fractions == pytest.approx({"4": total_fraction, "7": total_fraction})
