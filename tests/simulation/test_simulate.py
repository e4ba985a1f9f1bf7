import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from custom import FirstAxis, GrowingNorm

import repjax
from repjax import InputError, RepjaxWarning, rollout, simulate
from repjax.engines import select_engine
from repjax.envs import Subspace
from repjax.policies import RE, Random, SeqRepL
from repjax.simulation import Options, compile_job, create_job, resources
from repjax.simulation.chunk_planning import SeedCost, choose_chunk_size
from repjax.simulation.runtime_estimation import warn_if_slow
from repjax.simulation.trace_cache import Trace

ENV = Subspace(d=6, r=2, N=900, tau=30)


@pytest.mark.slow
def test_a_replicate_does_not_depend_on_the_number_of_seeds_or_the_chunks(monkeypatch):
    small_run = simulate(SeqRepL(), ENV, seeds=64)
    monkeypatch.setattr(resources, "CPU_CHUNK", 37)
    large_run = simulate(SeqRepL(), ENV, seeds=1000)
    np.testing.assert_allclose(large_run.regret[:64], small_run.regret, rtol=1e-4)
    np.testing.assert_allclose(large_run.regret_paths, small_run.regret_paths, rtol=1e-4)
    assert large_run.regret_curve[-1] == pytest.approx(large_run.regret.values.mean())
    expected_error = large_run.regret.values.std(ddof=1) / 1000**0.5
    assert large_run.regret_curve_se[-1] == pytest.approx(expected_error)
    np.testing.assert_allclose(large_run.regret_by_phase.sum("phase"), large_run.regret, rtol=1e-6)


def test_seeds_share_no_replicate_and_a_seed_over_32_bits_is_rejected():
    runs = [simulate(SeqRepL(), ENV, seeds=64, seed=seed).regret for seed in (0, 1, 2**32 - 1)]
    assert np.unique(runs).size == 3 * 64
    with pytest.raises(InputError, match="seed = 4294967296 is too large"):
        simulate(SeqRepL(), ENV, seed=2**32)


def test_all_policies_get_the_same_tasks():
    # SeqRepL's first 2r tasks are RE's.
    first, second = (simulate(policy, ENV, seeds=64).regret_paths for policy in (SeqRepL(), RE()))
    np.testing.assert_allclose(first[:, :4], second[:, :4], rtol=1e-5)
    assert not np.allclose(first[:, 4], second[:, 4])


def test_changing_numeric_parameters_does_not_recompile(monkeypatch):
    class CustomSeqRepL(SeqRepL):
        def estimate(self, task):
            return task.note

    with jax.numpy_dtype_promotion("strict"):
        first = simulate(CustomSeqRepL(), ENV, seeds=4)
        monkeypatch.setattr("repjax.simulation.executables.compile_lowered", None)
        other_env = Subspace(d=6, r=2, N=1e12, tau=999, noise=0.1, norm_min=2, norm_max=2)
        second = simulate(CustomSeqRepL(c1=3, explore_scale=2), other_env, seeds=9, seed=5)
    assert first.regret.mean() < second.regret.mean()


def test_rollout_can_be_vmapped_over_seeds_and_hyperparameters():
    def run_seed(key, noise, c1, N):
        env = Subspace(d=6, r=2, N=N, tau=30, noise=noise)
        return rollout(SeqRepL(c1=c1), env, key, checkpoints=[10, 30])

    keys = jax.vmap(lambda i: jax.random.fold_in(jax.random.key(0), i))(jnp.arange(3))
    settings = np.array([[1.0, 0.5], [2.0, 1.5], [900.0, 1000.0]], "float32")
    over_seeds = jax.vmap(run_seed, (0, None, None, None))
    over_settings = jax.vmap(over_seeds, (None, 0, 0, 0))
    runs = jax.jit(over_settings)(keys, *settings)
    for i, (noise, c1, N) in enumerate(settings.T):
        env = Subspace(d=6, r=2, N=N, tau=30, noise=noise)
        expected = simulate(SeqRepL(c1=c1), env, seeds=64).regret_paths[:3, [9, 29]]
        np.testing.assert_allclose(runs.curve[i], expected, rtol=1e-4)
        np.testing.assert_allclose(runs.regret[i], expected[:, 1], rtol=1e-4)


@pytest.mark.parametrize("checkpoints", [[], [0], [5, 5], [9, 3], [31], [1.5]])
def test_rollout_rejects_unreachable_checkpoints(checkpoints):
    with pytest.raises(InputError, match="ascending integers from 1 to 30"):
        rollout(RE(), ENV, jax.random.key(0), checkpoints=checkpoints)


def test_dtype_overrides_the_global_x64_setting(x64):
    single = simulate(RE(), ENV, seeds=64).regret.values
    assert np.all(single == single.astype("float32"))
    with jax.enable_x64(False):
        double = simulate(RE(), ENV, seeds=64, dtype="float64").regret.values
    assert np.all(double != double.astype("float32"))


def test_auto_selects_the_task_engine_only_where_it_is_exact():
    class Clipped(Subspace):
        def step(self, state, action, key):
            state, reward, info = super().step(state, action, key)
            return state, jnp.clip(reward, -1, 1), info

    class ScaledAction(RE):
        def act(self, state, observation, key):
            return 0.5 * super().act(state, observation, key)

    assert select_engine(RE(), GrowingNorm(), "auto") == "tasks"
    for policy, env in [(RE(), Clipped()), (ScaledAction(), ENV), (Random(), ENV)]:
        assert select_engine(policy, env, "auto") == "rounds"
        with pytest.raises(InputError, match="would not be exact"):
            select_engine(policy, env, "tasks")


def test_a_slow_fallback_to_the_round_engine_warns_with_the_duration():
    compiled = compile_job(create_job(RE(), [Subspace(noise_kind="uniform")], Options()))
    with pytest.warns(RepjaxWarning, match=r"uniform noise.*about [\d.]+ (minutes|hours)"):
        warn_if_slow(compiled, [(compiled.job, 10**5)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(RE, ENV), "not an instance"),
        (lambda: simulate(ENV, RE()), "not an instance"),
        (lambda: simulate(RE(), ENV, seeds=0), "seeds = 0 is too small"),
        (lambda: simulate(RE(), ENV, dtype="float16"), "dtype"),
        (lambda: simulate(Random(), Subspace(N=1e8)), "Use N <= 16777216"),
        (lambda: rollout(RE(), ENV, jax.random.key(0, impl="rbg")), "Threefry"),
        (lambda: rollout(RE(), ENV, 0), "Threefry"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_traced_shape_is_explained():
    class Wide(FirstAxis):
        width: int = 3

        def init(self, key):
            return jnp.zeros(self.width)

    with pytest.raises(InputError, match=r"param\(static=True\)"):
        simulate(Wide(), ENV, seeds=1)


def test_large_states_get_small_chunks_and_oversized_ones_are_rejected():
    chunk_size, worker_count = choose_chunk_size(
        10**6, SeedCost(50 * 2**20), resources.detect_hardware()
    )
    assert 1 < chunk_size * worker_count <= resources.CPU_BUDGET // (50 * 2**20)
    job = create_job(RE(), [ENV], Options())
    # The working memory is several copies of the state's 1,000,000 GB.
    with pytest.raises(InputError, match=r"One seed would need about \d+,000,000\.0 GB"):
        compile_job(replace(job, trace=Trace("huge", state_bytes=10**15)))


def test_a_run_can_be_saved_with_xarray(tmp_path):
    results = simulate(SeqRepL(), ENV, seeds=64)
    results.to_netcdf(tmp_path / "run.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "run.nc"), results)


@pytest.mark.slow
def test_importing_changes_no_jax_setting():
    code = (
        "import jax; before = dict(jax.config.values); import repjax;"
        "[getattr(repjax, name) for name in repjax.__all__];"
        "assert all(jax.config.values[k] == v for k, v in before.items())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert set(repjax.__all__) <= set(dir(repjax))
