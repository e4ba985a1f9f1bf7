import jax
import jax.numpy as jnp
import numpy as np
import pseudocode
import pytest
import scipy.linalg
from agreement import assert_mean, assert_same_distribution
from custom import FixedTasks

from repjax import InputError
from repjax.analysis import task_diversity
from repjax.engines.switches import SwitchTally
from repjax.envs import Subspace, Switching
from repjax.simulation.result_schema import build_cell_variables
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec


@jax.jit
def begin_two_contexts(env, key):
    first = env.begin_context(env.init(key), jnp.int32(0), jax.random.fold_in(key, 0))
    return first, env.begin_context(first, jnp.int32(1), jax.random.fold_in(key, 1))


def draw_alphas(env, state, indices):
    keys = jax.random.split(jax.random.key(5), len(indices))
    draw_thetas = jax.jit(jax.vmap(lambda index, key: env.begin_task(state, index, key).theta))
    return np.asarray(draw_thetas(jnp.array(indices), keys) @ env.basis(state))


@pytest.mark.parametrize("kappa", [0.0, 0.25, 1.0])
def test_kappa_is_the_sine_of_every_angle_between_consecutive_subspaces(x64, kappa):
    env = Switching(d=6, r=3, kappa=kappa)
    bases = [np.asarray(env.basis(state)) for state in begin_two_contexts(env, jax.random.key(0))]
    np.testing.assert_allclose(np.sin(scipy.linalg.subspace_angles(*bases)), kappa, atol=1e-7)


def test_without_kappa_consecutive_subspaces_are_independent():
    env = Switching(d=6, r=2)
    keys = jax.random.split(jax.random.key(0), 5000)
    states = jax.jit(jax.vmap(lambda key: begin_two_contexts(env, key)))(keys)
    first, second = map(env.basis, states)
    assert_mean(np.sum((first.mT @ second) ** 2, axis=(1, 2)), 2 * 2 / 6)


def test_outliers_occur_at_outlier_rate_and_are_orthogonal_to_the_subspace():
    env = Switching(d=6, r=2, outlier_rate=0.1)
    state = jax.jit(env.init)(jax.random.key(0))
    alpha_norms = np.linalg.norm(draw_alphas(env, state, np.arange(20_000)), axis=1)
    np.testing.assert_allclose(alpha_norms, alpha_norms > 0.5, atol=1e-5)
    assert_mean(alpha_norms < 0.5, 0.1)


def test_reveal_at_counts_tasks_from_the_start_of_each_context():
    env = Switching(d=6, r=3, lengths=[7, 9], reveal_at=[0, 2, 5])
    _, state = begin_two_contexts(env, jax.random.key(0))
    alphas = draw_alphas(env, state, np.arange(7, 14))
    assert (np.abs(alphas) > 1e-5).sum(axis=1).tolist() == [1, 1, 2, 2, 2, 3, 3]
    np.testing.assert_allclose(np.linalg.norm(alphas, axis=1), 1, atol=1e-5)


def test_diversity_is_the_rth_singular_value_of_each_window():
    basis, thetas = pseudocode.draw_context(np.random.default_rng(0), 5, 2, 12)
    diversity = task_diversity(
        FixedTasks(d=5, r=2, tau=12, span=basis, thetas=thetas), L=3, seeds=1
    )[0]
    windows = [thetas[i : i + 3].T @ thetas[i : i + 3] for i in range(10)]
    np.testing.assert_allclose(diversity[2:], np.linalg.svdvals(windows)[:, 1], atol=1e-5)
    assert diversity[:2].isnull().all()


def test_diversity_is_zero_before_a_direction_is_revealed_and_undefined_across_a_switch():
    diversity = task_diversity(Switching(d=5, r=2, lengths=[9, 5], reveal_at=[0, 5]), seeds=2000)
    is_defined = diversity.notnull().all("seed")
    assert diversity.task[is_defined].values.tolist() == [4, 5, 6, 7, 8, 9, 13, 14]
    assert diversity.sel(task=[4, 5, 14]).max() < 1e-10
    rng = np.random.default_rng(0)
    expected = [
        np.linalg.svdvals(pseudocode.draw_context(rng, 5, 2, 4)[1])[1] ** 2 for _ in range(2000)
    ]
    assert_same_distribution(diversity.sel(task=9), expected)


def test_restarts_are_scored_against_the_switches():
    tally = SwitchTally.zeros()
    restart_count = 0
    for task in range(40):
        if task % 10 == 0:
            tally = tally.record_switch(jnp.int32(task // 10), jnp.int32(task))
        # A false alarm, a detection, a false alarm, and after one missed switch a detection.
        restart_count += task + 1 in (4, 12, 15, 37)
        tally = tally.record_restarts(restart_count, jnp.int32(task + 1))
    expected = {"detection_delay": (2 + 7) / 2, "false_alarms": 2, "missed_switches": 1}
    assert tally.compute_diagnostics() == expected


def test_checkpoints_mark_the_switches():
    variables = build_cell_variables(Switching(lengths=[333, 1001, 7]))
    checkpoints = variables["task"][1]
    is_switch = variables["switch"][1] == 1
    assert checkpoints[is_switch].tolist() == [333, 1334]
    assert checkpoints[-1] == 1341
    assert "switch" not in build_cell_variables(Subspace())


@pytest.mark.parametrize(
    ("lengths", "label"), [([3, 4], "[3, 4]"), ([[3, 4], [5]], ["[3, 4]", "[5]"])]
)
def test_a_flat_list_of_lengths_is_one_value_and_a_nested_one_an_axis(lengths, label):
    spec = read_spec({"env": {"name": "switching", "lengths": lengths}, "policy": {"name": "re"}})
    results = Sweep(spec).layout
    assert results.lengths.values.tolist() == label and "tau" not in results.coords


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"d": 5, "kappa": 0.5}, "kappa needs d >= 2r"),
        ({"kappa": 1.5}, "kappa = 1.5 is too large"),
        ({"d": 3, "outlier_rate": 0.1}, "but r = d = 3"),
        ({"lengths": [3, 0]}, "lengths = 0 is too small"),
        ({"lengths": 3}, "must be a list"),
        ({"lengths": [3], "contexts": 2}, "contexts = 2 and lengths are both set"),
        ({"tau": 10**7, "contexts": 10**7}, "tasks in total"),
        ({"reveal_at": [0, 5]}, "one task for each of the r = 3"),
        ({"reveal_at": [1, 2, 3]}, "Begin it with 0"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(InputError, match=message):
        Switching(**parameters)
