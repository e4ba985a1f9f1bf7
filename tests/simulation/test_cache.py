import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom import FirstAxis

import repjax
from repjax._xla import serialization
from repjax._xla.hashing import hash_jaxpr
from repjax.envs import Arms, Dataset, Subspace
from repjax.policies import RE, LinUCB, SeqRepL
from repjax.simulation import Options, create_job, disk_cache, executables, program_cache
from repjax.simulation.machine import get_memory_map_usage
from repjax.simulation.program_cache import ProgramCache
from repjax.simulation.trace_cache import TraceCache
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec

pytestmark = pytest.mark.uncached


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_selected_directory", [])
    monkeypatch.setattr(executables, "PROGRAM_CACHE", ProgramCache())
    return repjax.cache_programs(tmp_path / "cache")


@pytest.mark.slow
def test_a_second_command_neither_traces_nor_compiles_and_gets_the_same_numbers(
    cache_directory, tmp_path
):
    spec_text = 'seeds = 2\npolicy = [{name = "seqrepl"}]\nenv = {name = "subspace", d = 3, r = 1}'
    (tmp_path / "spec.toml").write_text(spec_text)
    env = os.environ | {"REPJAX_CACHE": str(cache_directory), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "repjax", "sweep", "spec.toml", "--out"]
    process_options = {"env": env | {"JAX_LOG_COMPILES": "1"}, "cwd": tmp_path, "text": True}
    logs = [
        subprocess.check_output(
            [*command, output_name], stderr=subprocess.STDOUT, **process_options
        )
        for output_name in "ab"
    ]
    assert all(name in logs[0] and name not in logs[1] for name in ("run_seed", "XLA compilation"))
    first, second = (repjax.load(tmp_path / name) for name in "ab")
    np.testing.assert_array_equal(first.regret, second.regret)
    (cache_key,) = Sweep(read_spec(tmp_path / "spec.toml")).hashes.values()
    assert (tmp_path / f"b/pieces/{cache_key}.0-2.npz").exists()


def test_a_large_constant_is_stored_with_its_program(cache_directory, monkeypatch):
    """It fails on a release of JAX that renames the private setting that embeds constants."""
    table = np.full(5000, -1, "float32")

    class TableLookup(FirstAxis):
        def act(self, state, observation, key):
            return jnp.asarray(table)[jax.random.bits(key, (1,)) % 5000]

    env = Dataset(tasks=[[1.0]], N=10, noise=0)
    assert repjax.simulate(TableLookup(), env, seeds=1).regret.item() == 20
    executables.PROGRAM_CACHE.clear()
    monkeypatch.setattr(executables, "compile_lowered", None)
    assert repjax.simulate(TableLookup(), env, seeds=1).regret.item() == 20


def test_loading_a_program_writes_nothing_to_stderr(capfd):
    parts = serialization.serialize_program(jax.jit(lambda x: 2 * x).lower(1.0).compile())
    assert serialization.deserialize_program(parts)(3.0) == 6
    assert capfd.readouterr().err == ""


def test_simulate_and_a_sweep_share_one_program_for_small_seed_counts(cache_directory):
    env = Subspace(d=6, r=2, N=400, tau=5)
    simulated = repjax.simulate(RE(), env, seeds=3)
    files = set(cache_directory.iterdir())
    swept = repjax.run_sweep({"seeds": 200, "env": env, "policy": [RE()]}, progress=False)
    assert set(cache_directory.iterdir()) == files
    np.testing.assert_array_equal(swept.regret.values.ravel()[:3], simulated.regret)


def test_a_custom_policy_is_cached_by_its_trace(cache_directory):
    def compute_regret(sign):
        class Signed(FirstAxis):
            def act(self, state, observation, key):
                return sign * super().act(state, observation, key)

        executables.PROGRAM_CACHE.clear()
        return repjax.simulate(Signed(), Subspace(d=1, r=1, N=9, tau=1), seeds=1).regret.item()

    positive = compute_regret(1)
    repeated = compute_regret(1)
    negative = compute_regret(-1)
    assert positive == repeated == 18 - negative
    assert len(list(cache_directory.iterdir())) == 2


def test_the_cache_key_depends_on_the_program_and_not_on_traced_values():
    def compute_cache_key(policy, env, engine="auto"):
        job = create_job(policy, [env], Options(engine=engine))
        return TraceCache().get_trace(job.build_inputs()).cache_key

    envs = [Subspace(), Subspace(r=2), Subspace(noise_kind="rademacher"), Arms()]
    policies = [SeqRepL(), SeqRepL(rank=2), LinUCB(), LinUCB(in_subspace=True)]
    cache_keys = {compute_cache_key(RE(), env) for env in envs}
    cache_keys |= {compute_cache_key(policy, envs[0]) for policy in policies}
    assert len(cache_keys) == len(envs) + len(policies)
    assert compute_cache_key(RE(), Subspace(), "rounds") not in cache_keys
    assert compute_cache_key(RE(explore_scale=2), Subspace(N=9, noise=3)) in cache_keys


def test_a_corrupt_or_unwritable_cache_recomputes_the_value(cache_directory, tmp_path):
    assert disk_cache.load_or_compute("a", lambda: 1) == 1
    assert disk_cache.load_or_compute("a", lambda: 2) == 1
    (file,) = cache_directory.iterdir()
    file.write_bytes(file.read_bytes()[:-2] + b"\x07.")
    assert disk_cache.load_or_compute("a", lambda: 3) == 3
    assert disk_cache.load_or_compute("a", lambda: 4) == 3
    repjax.cache_programs(file / "subdirectory")
    assert [disk_cache.load_or_compute("a", lambda n=n: n) for n in (5, 6)] == [5, 6]
    assert repjax.cache_programs(False) is None and repjax.cache_programs() is None


def test_the_disk_cache_evicts_only_its_least_recently_used_entries(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for name in "ab":
        disk_cache.load_or_compute(name, lambda: bytes(1000))
    (cache_directory / "notes.txt").write_bytes(bytes(9000))
    for file in cache_directory.iterdir():
        os.utime(file, (0, 0))
    for name in "ac":
        disk_cache.load_or_compute(name, lambda: bytes(1000))
    is_evicted = [disk_cache.load_or_compute(name, lambda: None) is None for name in "acb"]
    assert is_evicted == [False, False, True]
    assert (cache_directory / "notes.txt").exists()


def test_the_least_recently_used_program_is_evicted():
    programs = ProgramCache(max_executables=2)
    programs.add_executable("a", 1)
    programs.add_executable("b", 2)
    programs.get_executable("a")
    programs.add_executable("c", 3)
    assert [programs.get_executable(name) for name in "abc"] == [1, None, 3]


@pytest.mark.slow
@pytest.mark.skipif(not get_memory_map_usage(), reason="only Linux limits memory maps")
def test_evicting_programs_keeps_the_memory_maps_under_their_limit(monkeypatch):
    def run_and_measure(d):
        repjax.simulate(SeqRepL(), Subspace(d=d, tau=2), seeds=2)
        return get_memory_map_usage()

    monkeypatch.setattr(executables, "PROGRAM_CACHE", ProgramCache())
    first_usage = run_and_measure(4)
    usage_per_program = run_and_measure(5) - first_usage
    limit = first_usage + 1.5 * usage_per_program
    monkeypatch.setattr(program_cache, "MAX_MEMORY_MAP_USAGE", limit)
    assert usage_per_program > 0
    assert max(run_and_measure(d) for d in (6, 7, 8)) < limit + usage_per_program / 2


def test_a_setting_that_only_lowering_reads_changes_the_hash():
    def hash_draw(is_partitionable):
        def draw_bits(key):
            with jax.threefry_partitionable(is_partitionable):
                return jax.random.bits(key, (4,))

        return hash_jaxpr(jax.make_jaxpr(draw_bits)(jax.eval_shape(jax.random.key, 0)))

    assert hash_draw(True) == hash_draw(True) != hash_draw(False)
