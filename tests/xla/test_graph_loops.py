"""Loops that are lowered for CUDA do not wait for the host, and compute what they do on a CPU."""

import re
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir

import repjax
from repjax._xla.branching import when
from repjax._xla.graph_loops import MAX_GRAPH_STEPS
from repjax._xla.loops import bounded_fori_loop
from repjax.envs import Arms, Arrivals, Subspace, Switching
from repjax.policies import CLUB, AdaRepL, AutoRepL, LinTS, LinUCB, SeqRepL
from repjax.simulation import Options, create_job
from repjax.simulation.seed_program import SeedProgram

COUNTED_CONDITION = re.compile(
    r"cond \{\s+(%\w+) = stablehlo.constant[^\n]*\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, \1\b"
    r"[^\n]*\s+stablehlo.return"
)


def count_uncounted_loops(text):
    """Count the loops without a constant trip count, whose condition the host must read."""
    return text.count("stablehlo.while") - len(COUNTED_CONDITION.findall(text))


def lower_function(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@contextmanager
def lower_cpu_loops_as_on_cuda():
    rules = mlir._platform_specific_lowerings
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rules["cpu"], lax.while_p, rules["cuda"][lax.while_p])
        yield


@pytest.mark.parametrize(
    ("policy", "env", "expected_count"),
    [
        # Over tasks, and over blocks of rounds.
        (LinTS(lam=1), Subspace(d=20, r=20, N=2000, tau=1), 2),
        (LinUCB(lam=1), Arms(d=10, K=20, N=2000), 2),
        # Over tiles, and three within a refit: groups of seeds, iterations, and `eigh`'s groups.
        (SeqRepL(), Subspace(), 4),
    ],
    ids=["lints", "linucb", "seqrepl"],
)
def test_no_round_and_no_task_has_a_loop_that_the_host_controls(policy, env, expected_count):
    inputs = create_job(policy, [env], Options(64)).build_inputs()
    program = SeedProgram.from_inputs(inputs)
    cuda_count, cpu_count = (
        count_uncounted_loops(program.lower_chunk(inputs, 64, platform=platform).as_text())
        for platform in ("cuda", "cpu")
    )
    assert cuda_count == expected_count
    assert cpu_count > expected_count + 3


def add_indices(step_count, max_steps):
    return bounded_fori_loop(step_count, lambda index, total: total + index, 0, max_steps)


@pytest.mark.parametrize(
    ("change", "expected_count"),
    [
        (lambda x: x @ x, 0),
        (lambda x: when(x[0, 0] > 0, jnp.sin, x), 0),
        (lambda x: jnp.linalg.eigh(x)[1], 1),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: x @ x, x), 1),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), 2),
    ],
    ids=["product", "branch", "cusolver", "scan", "while"],
)
def test_a_branch_stays_a_loop_if_a_graph_cannot_record_it(change, expected_count):
    text = lower_function(lambda flag, x: when(flag, change, x), True, np.eye(3))
    assert count_uncounted_loops(text) == expected_count


def test_a_long_loop_and_a_constant_one_get_no_branch():
    long_text = lower_function(lambda count: add_indices(count, MAX_GRAPH_STEPS + 1), 3)
    assert count_uncounted_loops(long_text) == 1
    assert "stablehlo.case" not in long_text + lower_function(lambda: add_indices(5, 5))
    assert "stablehlo.case" in lower_function(lambda count: add_indices(count, 5), 3)


def test_each_seed_takes_its_own_number_of_conditional_steps():
    step_counts = np.arange(6, dtype="int32").reshape(2, 3)
    add_for_all_seeds = jax.vmap(jax.vmap(lambda count: add_indices(count, 5)))
    with lower_cpu_loops_as_on_cuda():
        text = lower_function(add_for_all_seeds, step_counts, platform="cpu")
        totals = jax.jit(add_for_all_seeds)(step_counts)
    assert count_uncounted_loops(text) == 0
    np.testing.assert_array_equal(totals, step_counts * (step_counts - 1) // 2)


SMALL_ARMS = Arms(d=4, r=2, K=6, N=75, tau=3)


@pytest.mark.parametrize(
    ("policy", "env"),
    [
        pytest.param(LinUCB(), SMALL_ARMS, id="linucb"),
        pytest.param(SeqRepL(), Subspace(d=6, r=2, N=30, tau=23), id="truncated_seqrepl"),
        *(
            pytest.param(policy, env, id=name, marks=pytest.mark.slow)
            for name, policy, env in [
                ("lazy", LinTS(lazy=0.3), SMALL_ARMS),
                ("adarepl", AdaRepL(), Switching(d=8, r=2, N=2000, noise=0.3)),
                ("autorepl", AutoRepL(), Subspace(d=6, r=2, N=1e4, tau=23)),
                ("club", CLUB(), Arrivals(SMALL_ARMS)),
            ]
        ),
    ],
)
def test_conditional_steps_give_the_same_run(policy, env, x64):
    def run_seeds():
        keys = jax.random.split(jax.random.key(0), 5)
        return jax.jit(jax.vmap(lambda key: repjax.rollout(policy, env, key)))(keys)

    expected = run_seeds()
    with lower_cpu_loops_as_on_cuda():
        actual = run_seeds()
    assert np.isfinite(expected.regret).all()
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-9)
