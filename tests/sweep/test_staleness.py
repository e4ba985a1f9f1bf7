"""No cache returns stale results. `.ci/smoke` runs these on other releases of JAX too."""

import dataclasses
import functools
import importlib
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from custom import create_builtin_policy
from jax.extend import core
from jax.interpreters import batching, mlir

import repjax
from repjax import RepjaxWarning, SimulationError, run_sweep, simulate, trace
from repjax._config import builtin_detection
from repjax._config.registry import POLICIES, resolve_name
from repjax._xla import products
from repjax.envs import Dataset, Subspace
from repjax.policies import BOSS, RE, LinTS, Random, SeqRepL
from repjax.priors import Isotropic
from repjax.protocols import Policy
from repjax.simulation import compile_job, disk_cache, executables, trace_cache
from repjax.simulation.program_cache import ProgramCache
from repjax.simulation.seed_program import SeedProgram
from repjax.sweep.execute.local import run_in_process
from repjax.sweep.run import Sweep, run_unsharded
from repjax.sweep.spec import read_spec

pytestmark = pytest.mark.uncached

LINE = Dataset(tasks=[[1.0]], N=10, noise=0)
"""The action +1 has no regret, and -1 has regret 2 in each of 10 rounds."""


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_selected_directory", [tmp_path / "cache"])
    monkeypatch.setattr(executables, "PROGRAM_CACHE", ProgramCache())


def run_single_cell(policy, out, env=LINE):
    results = run_sweep({"seeds": 1, "env": env, "policy": [policy]}, out, progress=False)
    return results.regret.item()


def make_line_policy(action):
    class Fixed(Policy):
        def init(self, key):
            return None

        def act(self, state, observation, key):
            return action(key) * jnp.ones(1)

    return Fixed()


def test_an_environment_is_hashed_by_its_loaded_data_and_not_by_the_current_file(tmp_path):
    file = tmp_path / "tasks.csv"
    envs = []
    for theta in (1, 3):
        file.write_text(f"x\n{theta}\n")
        os.utime(file, (0, 0))
        envs.append(Dataset(tasks=file, N=10, noise=0))
    first, second = (run_single_cell(Random(), tmp_path / "out", env) for env in envs)
    assert second == pytest.approx(3 * first) and first > 0


def test_work_with_a_callback_is_never_reused_and_warns(tmp_path):
    direction = [1]
    shape = jax.ShapeDtypeStruct((), "float32")

    def read_direction(bits):
        return np.full(bits.shape, direction[0], "float32")

    policy = make_line_policy(
        lambda key: jax.pure_callback(
            read_direction, shape, jax.random.bits(key), vmap_method="broadcast_all"
        )
    )
    for direction[0], regret in [(1, 0), (-1, 20)]:
        with pytest.warns(RepjaxWarning, match="Fixed on Dataset calls out of JAX.*never reused"):
            assert run_single_cell(policy, tmp_path / "out") == regret
    assert not list(tmp_path.glob("cache/*"))


def test_a_large_constant_is_hashed_by_its_values_even_if_changed_in_place(tmp_path):
    table = np.ones(2000, "float32")

    def look_up_action(key):
        return jnp.asarray(table)[jax.random.bits(key) % 2000]

    policy = make_line_policy(
        lambda key: jax.lax.cond(jax.random.bernoulli(key), look_up_action, look_up_action, key)
    )
    assert run_single_cell(policy, tmp_path / "out") == 0
    table *= -1
    assert run_single_cell(policy, tmp_path / "out") == 20
    files = set(tmp_path.glob("cache/*"))
    executables.PROGRAM_CACHE.clear()
    assert simulate(policy, LINE, seeds=1).regret.item() == 20
    assert set(tmp_path.glob("cache/*")) == files and len(files) == 2


PLANE = Dataset(tasks=[[1, 0]], r=1, N=10, noise=0)
"""The action scale·e₁ has regret 10(1 − scale)."""
SCALE = 0.0
SCHEDULE = optax.constant_schedule(0.0)


def make_scaled_policy(read):
    class Scaled(Policy):
        def init(self, key):
            return None

        def act(self, state, observation, key):
            return read() * jnp.array([1.0, 0.0])

    return Scaled()


def body_fn(number, value):
    return value + SCALE


@jax.jit
def read_jitted():
    return jnp.float32(SCALE)


@jax.custom_batching.custom_vmap
def read_batched(bits):
    return jnp.float32(0)


@read_batched.def_vmap
def batching_rule(size, batched, bits):
    return jnp.full(size, SCALE, "float32"), True


@pytest.fixture
def set_scale(tmp_path, monkeypatch):
    def set_scale(scale):
        np.save(tmp_path / "a.npy", scale)
        monkeypatch.setenv("STALENESS_SCALE", str(scale))
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(globals(), "SCHEDULE", optax.constant_schedule(scale))

    monkeypatch.chdir(tmp_path)
    return set_scale


@pytest.fixture
def counts(monkeypatch):
    """The number of traces and of compilations so far."""
    counts = {"traces": 0, "compiles": 0}

    def count_calls(name, function):
        def call_and_count(*args):
            counts[name] += 1
            return function(*args)

        return call_and_count

    monkeypatch.setattr(SeedProgram, "from_inputs", count_calls("traces", SeedProgram.from_inputs))
    compile_lowered = count_calls("compiles", executables.compile_lowered)
    monkeypatch.setattr(executables, "compile_lowered", compile_lowered)
    return counts


READERS = {
    "file": lambda: np.load("a.npy"),
    "joined path": lambda: np.load(os.path.join(os.getcwd(), "a" + ".npy")),
    "variable": lambda: float(os.environ["STALENESS_SCALE"]),
    "schedule": lambda: SCHEDULE(0),
    "loop body": lambda: jax.lax.fori_loop(0, 1, body_fn, 0.0),
    "jitted function": read_jitted,
}
CALLS = {
    "simulate": lambda policy: simulate(policy, PLANE, seeds=1).regret.item(),
    "trace": lambda policy: trace(policy, PLANE).regret.sum().item(),
    "run_sweep": lambda policy: run_single_cell(policy, "out", PLANE),
}


@pytest.mark.parametrize("call", CALLS)
def test_external_state_is_reread_and_an_unchanged_policy_does_not_recompile(
    call, set_scale, counts
):
    def read_all():
        """Each reader has a weight of its own, so the regret shows which of them are stale."""
        return sum(2**n * read() for n, read in enumerate(READERS.values())) / 64

    policy = make_scaled_policy(read_all)
    for scale, current_policy in [
        (0.0, policy),
        (1.0, policy),
        (0.0, make_scaled_policy(read_all)),
    ]:
        set_scale(scale)
        before = counts.copy()
        assert CALLS[call](current_policy) == 10 * (1 - scale * 63 / 64)
        assert counts["traces"] == before["traces"] + 1
    assert counts["compiles"] == before["compiles"]


def test_a_users_batching_rule_is_read_again(set_scale):
    class BatchedReader(type(make_scaled_policy(None))):
        def act(self, state, observation, key):
            return read_batched(jax.random.bits(key)) * jnp.array([1.0, 0.0])

    for scale in (0.0, 1.0):
        set_scale(scale)
        assert run_single_cell(BatchedReader(), "out", PLANE) == 10 * (1 - scale)


def test_programs_that_read_different_fields_have_different_cache_keys():
    """A user's primitive makes the cache key a hash of the lowered text."""
    identity = core.Primitive("identity")
    identity.def_abstract_eval(lambda x: x)
    mlir.register_lowering(identity, lambda context, x: [x])
    batching.defvectorized(identity)

    def simulate_reading(name):
        class Reading(type(make_scaled_policy(None))):
            first: float = 0.0
            second: float = 1.0

            def act(self, state, observation, key):
                return identity.bind(getattr(self, name)) * jnp.array([1.0, 0.0])

        return simulate(Reading(), PLANE, seeds=1).regret.item()

    assert [simulate_reading("first"), simulate_reading("second")] == [10, 0]


def test_a_users_prior_in_a_built_in_is_traced_again(set_scale):
    class Concentrated(Isotropic):
        def propose(self, state, key):
            return jnp.array([2 * SCALE - 1, 0]), 1e-9 * jnp.eye(2)

    env = Dataset(tasks=[[1, 0]], r=1, N=10, noise=1)
    for scale in (0.0, 1.0):
        set_scale(scale)
        regret = simulate(LinTS(prior=Concentrated()), env, seeds=1).regret.item()
        assert regret == pytest.approx(20 * (1 - scale), abs=1e-3)


def test_the_users_jit_caches_are_not_cleared(set_scale):
    traces = []
    function = jax.jit(lambda x: traces.append(1) or x)
    for scale in (0.0, 1.0):
        set_scale(scale)
        function(simulate(make_scaled_policy(read_jitted), PLANE, seeds=1).regret.item())
    assert len(traces) == 1


POLICY_SOURCE = """
import jax.numpy as jnp, numpy as np
from repjax.protocols import Policy
from user_constants import B
class UserPolicy(Policy):
    def init(self, key):
        return None
    def act(self, state, observation, key):
        return {} * jnp.array([1.0, 0.0])
"""


@pytest.fixture
def write_spec(tmp_path):
    def write_spec(name, scale, imported_scale=0, seeds=2):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        (directory / "user_policy.py").write_text(POLICY_SOURCE.format(scale))
        (directory / "user_constants.py").write_text(f"B = {imported_scale}")
        env = 'name = "dataset", tasks = "tasks.npy", r = 1, N = 10, noise = 0'
        np.save(directory / "tasks.npy", [[1.0, 0.0]])
        text = f'seeds = {seeds}\nenv = {{{env}}}\npolicy = [{{name = "user_policy:UserPolicy"}}]'
        (directory / "spec.toml").write_text(text)
        return directory / "spec.toml"

    yield write_spec
    for name in ("user_policy", "user_constants"):
        sys.modules.pop(name, None)


def run_distinct_regrets(spec, out=None):
    return set(run_sweep(spec, out, progress=False).regret.values.flat)


def test_each_spec_imports_the_modules_in_its_directory(write_spec):
    specs = [write_spec("first", 0), write_spec("second", 1), write_spec("third", "B", 0)]
    specs += [write_spec("fourth", "B", 1), specs[0]]
    assert [run_distinct_regrets(spec) for spec in specs] == [{10}, {0}, {10}, {0}, {10}]


@pytest.mark.slow
def test_an_edited_module_is_reloaded_and_provenance_has_the_source_that_ran(
    write_spec, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(write_spec("one", 1).parent)
    module = importlib.import_module("user_policy")
    for scale, imported_scale, regret in [(0, 0, 10), (1, 0, 0), ("B", 0.5, 5), ("B", 0.2, 8)]:
        results = run_sweep(
            write_spec("one", scale, imported_scale), tmp_path / "out", progress=False
        )
        provenance_directory = tmp_path / "out/provenance" / results.attrs["sweep_id"]
        np.testing.assert_allclose(results.regret, regret, rtol=1e-5)
        assert (provenance_directory / "user_policy.py").read_text() == POLICY_SOURCE.format(scale)
        assert (provenance_directory / "user_constants.py").read_text() == f"B = {imported_scale}"
    assert importlib.reload(module).B == 0.2


def test_provenance_has_the_source_of_an_object_whose_file_has_changed(write_spec, tmp_path):
    policy = resolve_name("user_policy:UserPolicy", POLICIES, write_spec("one", 0).parent)()
    write_spec("one", 1)
    assert run_single_cell(policy, tmp_path / "out", PLANE) == 10
    assert next(
        tmp_path.glob("out/provenance/*/user_policy.py")
    ).read_text() == POLICY_SOURCE.format(0)


@pytest.mark.slow
def test_more_seeds_are_not_added_to_those_of_another_file(write_spec, set_scale):
    for scale, seeds in [(0.0, 2), (1.0, 600)]:
        set_scale(scale)
        assert run_distinct_regrets(write_spec("one", 'np.load("a.npy")', seeds=seeds), "out") == {
            10 * (1 - scale)
        }
    set_scale(0.0)
    code = "import repjax; print(*set(repjax.run_sweep('one/spec.toml', 'out').regret.values.flat))"
    assert float(subprocess.check_output([sys.executable, "-c", code])) == 10


def test_a_file_that_changes_during_a_sweep_changes_neither_its_hash_nor_its_program(set_scale):
    def change_file_and_run(units, on_progress):
        set_scale(1.0)
        return run_in_process(units, on_progress)

    set_scale(0.0)
    spec = read_spec({"seeds": 1, "env": PLANE, "policy": [make_scaled_policy(READERS["file"])]})
    assert run_unsharded(spec, "out", change_file_and_run, False).regret.item() == 10


def test_a_job_that_reads_something_else_on_a_worker_is_rejected(set_scale):
    set_scale(0.0)
    job = (
        Sweep(read_spec({"env": PLANE, "policy": [make_scaled_policy(read_jitted)]}))
        .plan.planned_jobs[0]
        .job
    )
    worker_job = dataclasses.replace(job, trace=pickle.loads(pickle.dumps(job.trace)))
    set_scale(1.0)
    with pytest.raises(SimulationError, match="Scaled on Dataset computes something else here"):
        compile_job(worker_job)


def wrap_negated(function):
    return functools.wraps(function)(lambda *args, **kwargs: -function(*args, **kwargs))


def test_a_patch_with_functools_wraps_is_detected_and_leaves_no_stale_results(
    tmp_path, monkeypatch
):
    env = Subspace(d=1, r=1, N=10, tau=1, noise=0)
    with monkeypatch.context() as patch:
        patch.setattr(RE, "estimate", wrap_negated(RE.estimate))
        assert run_single_cell(RE(), tmp_path / "out", env) > 10
    executables.PROGRAM_CACHE.clear()
    assert run_single_cell(RE(), tmp_path / "out", env) < 10


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (repjax.linalg, "haar", wrap_negated(repjax.linalg.haar)),
        (repjax.linalg, "haar", repjax.linalg.normalize_signs),
        (repjax.linalg.normalize_signs, "__code__", repjax.linalg.haar.__code__),
        (RE, "tile", 3),
        (RE, "__hash__", lambda self: 0),
    ],
)
def test_any_patch_starts_a_new_generation(owner, name, value, monkeypatch):
    detector = builtin_detection.PatchDetector()
    monkeypatch.setattr(owner, name, value)
    assert detector.get_current().generation is not detector.generation


def test_a_patch_that_reads_a_global_is_traced_at_every_call(set_scale, monkeypatch):
    monkeypatch.setattr(Random, "act", lambda self, *args: SCALE * jnp.array([1.0, 0.0]))
    for scale in (0.0, 1.0):
        set_scale(scale)
        assert simulate(Random(), PLANE, seeds=1).regret.item() == 10 * (1 - scale)


@pytest.mark.slow
def test_a_patch_before_the_first_run_bypasses_the_disk_cache(tmp_path):
    code = (
        "import repjax as r; env = r.envs.Subspace(d=1, r=1, N=10, tau=1, noise=0); {}"
        "print(r.run_sweep(dict(seeds=1, env=env, policy=[r.policies.RE()]), 'out').regret.item())"
    )
    patch = "r.policies.RE.estimate = lambda self, task: -task.note;"
    process_options = {
        "env": os.environ | {"REPJAX_CACHE": str(tmp_path / "cache")},
        "cwd": tmp_path,
    }
    unpatched, patched = (
        float(subprocess.check_output([sys.executable, "-c", code.format(text)], **process_options))
        for text in ("", patch)
    )
    assert unpatched < 10 < patched


def test_built_ins_are_traced_once_in_a_process(counts, monkeypatch):
    monkeypatch.setattr(trace_cache.PROGRAM_CACHE, "builtin_traces", {})
    for N in (400, 900):
        env = Subspace(d=3, r=1, N=N, tau=5)
        simulate(RE(), env, seeds=1)
        run_single_cell(RE(explore_scale=2), None, env)
        trace(Random(), PLANE, replicate=N)
    assert counts == {"traces": 2, "compiles": 2}


def test_the_work_hash_is_independent_of_the_tracing_device(monkeypatch):
    def get_work_hashes(backend):
        device = SimpleNamespace(platform=backend)
        monkeypatch.setattr(products, "get_local_devices", lambda: [device])
        monkeypatch.setattr(trace_cache.PROGRAM_CACHE, "builtin_traces", {})
        jax.clear_caches()
        return Sweep(read_spec({"env": Subspace(d=6, r=2), "policy": [SeqRepL(), BOSS()]})).hashes

    assert get_work_hashes("cpu") == get_work_hashes("gpu")


def test_a_user_class_with_a_builtin_module_name_is_not_builtin():
    methods = {"__module__": RE.__module__, "estimate": wrap_negated(RE.estimate)}
    user_class = type("RE", (RE,), methods)
    builtin_hashes, user_hashes = (
        Sweep(read_spec({"env": LINE, "policy": [policy_class()]})).hashes
        for policy_class in (RE, user_class)
    )
    assert builtin_detection.is_builtin(RE)
    assert not builtin_detection.is_builtin(user_class)
    assert builtin_hashes != user_hashes


def test_builtin_classes_are_detected():
    assert trace_cache.has_only_builtins([create_builtin_policy(name) for name in POLICIES])
    assert trace_cache.has_only_builtins(LINE)
    assert trace_cache.has_only_builtins(LinTS(prior="learned").bind(LINE.problem))
    assert not trace_cache.has_only_builtins(make_line_policy(None))


@pytest.mark.slow
def test_results_are_equal_with_jaxs_cache_alone_and_with_both_caches(tmp_path):
    code = (
        "import repjax as r; env = r.envs.Subspace(d=3, r=1, N=400, tau=5);"
        "print(r.simulate(r.policies.RE(), env, seeds=1).regret.item())"
    )
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    both_caches = jax_cache | {"REPJAX_CACHE": str(tmp_path / "repjax")}
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
        for variables in (jax_cache, both_caches, both_caches)
    }
    assert len(outputs) == 1
