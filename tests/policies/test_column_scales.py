"""Arms whose columns have units that differ by orders of magnitude."""

import jax
import numpy as np
import pytest

from repjax import ImpossibleError, linalg, policies, simulate
from repjax.decisions import optimal_design
from repjax.engines.selection import select_engine
from repjax.envs import Arrivals, Dataset, Parallel
from repjax.linalg.multitask import solve_factored_least_squares
from repjax.protocols import Phase, PhasedPolicy, Problem, Pulls

ARMS = np.array([[9e5, 1, 0.01], [9e5, 1, 0.05], [3e5, 0, 0.03]])
THETA = np.array([1e-6, 0.1, 10])
GAPS = (ARMS @ THETA).max() - ARMS @ THETA


def make_dataset(**parameters):
    return Dataset(**{"tasks": [THETA], "arms": ARMS, "N": 1e6, "noise": 0} | parameters)


def test_a_design_does_not_depend_on_the_units_of_a_column():
    design = jax.jit(optimal_design)
    rng = np.random.default_rng(0)
    np.testing.assert_allclose(design(np.pad(ARMS, ((0, 37), (0, 5))))[:3], 1 / 3, rtol=1e-5)
    for rank in (8, 5):
        coordinates = rng.normal(size=(40, rank))
        arms = coordinates @ rng.normal(size=(rank, 8))
        weights = np.asarray(design(arms * 10 ** rng.uniform(-15, 15, 8)), float)
        inverse = np.linalg.inv(coordinates.T * weights @ coordinates)
        assert np.sum(coordinates @ inverse * coordinates, axis=1).max() <= 1.01 * rank
        np.testing.assert_allclose(weights, design(arms), atol=1e-4)


def test_least_squares_fits_in_any_units_and_returns_the_minimum_norm_solution():
    solve = jax.jit(jax.vmap(linalg.least_squares))
    rng = np.random.default_rng(0)
    counts = np.floor(10 ** rng.uniform(0, 4, (100, 8)))
    for rank, decades in (5, 12), (3, 12), (3, 3):
        unscaled = rng.normal(size=(100, 8, rank)) @ rng.normal(size=(100, rank, 5))
        actions = unscaled * 10 ** rng.uniform(0, decades, (100, 1, 5))
        means = np.einsum("bnd,bd->bn", unscaled, rng.normal(size=(100, 5)))
        thetas = np.asarray(solve(actions, counts * means, counts), float)
        np.testing.assert_allclose(np.einsum("bnd,bd->bn", actions, thetas), means, atol=1e-3)
    expected = np.einsum("bdn,bn->bd", np.linalg.pinv(actions, rcond=1e-10), means)
    errors = np.linalg.norm(thetas - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 1e-3


def test_phased_elimination_pulls_each_arm_once_a_phase_until_it_is_dropped():
    first_accuracy = np.linalg.norm(THETA) * np.linalg.norm(ARMS, axis=1).max()
    expected = sum(gap * np.ceil(np.log2(2 * first_accuracy / gap)) for gap in GAPS if gap > 0)
    run = simulate(policies.PhasedElimination(), make_dataset(), seeds=1)
    assert expected < 50 and run.regret.item() == pytest.approx(expected, rel=1e-4)


class PullEachArm(PhasedPolicy):
    def phases(self):
        return [Phase(lambda task: Pulls(np.full(3, 100.0), self.problem.arms[::-1]))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "engine"),
    [
        (policies.RE(), "tasks"),
        (policies.RE(), "rounds"),
        (policies.Oracle(), "tasks"),
        (policies.SeqRepL(), "tasks"),
        (PullEachArm(), "tasks"),
    ],
)
def test_explore_then_commit_finds_the_best_arm_in_float32(policy, engine):
    # At r = d, each explores all three arms √N times.
    run = simulate(policy, make_dataset(N=1e4), seeds=1, engine=engine)
    assert run.regret.item() == pytest.approx(100 * GAPS.sum(), rel=1e-4)


@pytest.mark.slow
def test_a_delayed_reward_is_not_assigned_to_an_arm_that_differs_only_in_a_small_column():
    policy = policies.RE().bind(Problem(d=3, r=3, N=100, arms=ARMS))
    key = jax.random.key(0)
    state = jax.jit(lambda: policy.begin_task(policy.init(key), key))()
    step = jax.jit(policy.step)
    for arm, reward in zip(ARMS, ARMS @ THETA, strict=True):
        sums = step(state, ARMS, arm, reward).reward_sums
        is_played = np.all(np.isclose(state.arms, arm), axis=1)
        np.testing.assert_allclose(sums, is_played * reward, rtol=1e-6)


@pytest.mark.slow
def test_the_low_rank_fit_keeps_small_columns():
    rng = np.random.default_rng(0)
    scales = np.array([1e6, 1, 1e-2])
    actions = rng.normal(size=(6, 50, 3)) * scales
    thetas = np.outer(rng.normal(size=6), np.array([1, -1, 2]) / scales)
    grams = np.einsum("tni,tnj->tij", actions, actions)
    fit = jax.jit(solve_factored_least_squares, static_argnums=2)
    basis, estimates = fit(grams, np.einsum("tij,tj->ti", grams, thetas), 1)
    np.testing.assert_allclose(estimates, thetas, rtol=1e-2)
    assert abs(thetas[0] @ basis[:, 0]) == pytest.approx(np.linalg.norm(thetas[0]), rel=1e-4)


def make_standardised_dataset(**parameters):
    scales = np.sqrt(np.mean(ARMS**2, axis=0))
    return make_dataset(tasks=[THETA * scales], arms=ARMS / scales, **parameters)


@pytest.mark.parametrize(
    ("policy", "wrap"),
    [
        (policies.LinUCB(), None),
        (policies.LinUCB(lam=1), None),
        (policies.LinTS(prior="learned"), Parallel),
        (policies.E2D(), None),
        (policies.HierTS(), Arrivals),
        (policies.FederatedLinUCB(), Arrivals),
        (policies.Pooled(policies.LinUCB()), Arrivals),
    ],
)
def test_a_policy_that_would_misjudge_the_noise_is_rejected_until_columns_are_rescaled(
    policy, wrap
):
    wrap = wrap or (lambda env: env)
    with pytest.raises(ImpossibleError, match=r"scales from 0\.0342 to 7\.55e\+05\. Divide each"):
        simulate(policy, wrap(make_dataset(N=1000, noise=0.1)))
    assert select_engine(policy, wrap(make_standardised_dataset(noise=0.1)), "auto") == "rounds"


@pytest.mark.slow
def test_linucb_learns_on_rescaled_columns_or_with_lam_in_float64():
    run = simulate(policies.LinUCB(), make_standardised_dataset(N=1000), seeds=1)
    assert run.regret.item() <= GAPS.sum() * 1.001

    # With beta, LinUCB is deterministic without noise, and rescaling makes V safe to invert.
    scales = np.abs(ARMS).max(axis=0)
    arms = ARMS / scales
    gram = np.diag(1e-4 / scales**2)
    sums = np.zeros(3)
    expected = 0
    for _ in range(200):
        inverse = np.linalg.inv(gram)
        index = np.argmax(arms @ inverse @ sums + np.sum(arms @ inverse * arms, axis=1) ** 0.5)
        gram += np.outer(arms[index], arms[index])
        sums += arms[index] * (ARMS[index] @ THETA)
        expected += GAPS[index]
    policy = policies.LinUCB(lam=1e-4, beta=1)
    run = simulate(policy, make_dataset(N=200), seeds=1, dtype="float64")
    assert run.regret.item() == pytest.approx(expected)
