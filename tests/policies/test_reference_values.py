"""Full runs against closed forms, and against an independent NumPy simulation of workload W1."""

import numpy as np
import pytest
from agreement import assert_mean

from repjax import simulate
from repjax.analysis import expected_regret
from repjax.envs import Subspace
from repjax.policies import RE, RT, Oracle, Random, SeqRepL

W1 = Subspace(d=20, r=3, N=10_000, tau=400)


@pytest.mark.parametrize(
    ("policy", "mean", "error"),
    [(SeqRepL(), 337_866, 98), (RE(), 1_069_499, 79), (Oracle(), 158_820, 43)],
    ids=["seqrepl", "re", "oracle"],
)
@pytest.mark.optimised
def test_w1_matches_the_reference_means(policy, mean, error):
    assert_mean(simulate(policy, W1, seeds=4096).regret, mean, error)


@pytest.mark.parametrize(("policy", "k"), [(RE(), 20), (Oracle(), 3)], ids=["re", "oracle"])
@pytest.mark.parametrize("N", [10**4, 10**12])
@pytest.mark.optimised
def test_float32_matches_the_exact_expectation(policy, k, N):
    run = simulate(policy, Subspace(N=N), seeds=4096)
    assert_mean(run.regret, 400 * expected_regret(k, N))
    assert_mean(run.regret_by_phase.sel(phase="exploration"), 400 * k * N**0.5)


@pytest.mark.optimised
def test_noise_norm_and_lengths_match_the_closed_form():
    env = Subspace(noise=3, norm_min=2, norm_max=2)
    run = simulate(Oracle(explore_subspace=60, explore_scale=2.5), env, seeds=4096)
    assert_mean(run.regret, 400 * expected_regret(3, 10**4, pulls=50, noise=3, norm=2))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_million_tasks_sum_without_drift_in_float32():
    # In one dimension RE's regret is 200·0.7 for each negative task, and 0 for the others.
    env = Subspace(d=1, r=1, tau=10**6, noise=0, norm_min=0.7, norm_max=0.7)
    negative_count = simulate(RE(), env, seeds=2).regret.values / 140
    np.testing.assert_allclose(negative_count, np.round(negative_count), atol=0.1)
    np.testing.assert_allclose(negative_count, 500_000, atol=4 * 500)


@pytest.mark.optimised
def test_seqrepls_subspace_error_falls_as_the_root_of_the_cycle():
    run = simulate(SeqRepL(), Subspace(tau=4000), seeds=4096)
    assert set(run.refits.values) == {36}  # Cycle n is refitted after 6n + 3n(n − 1) tasks.
    # For many estimates, E‖B̂ᵀB⊥‖² = r(d − r)·v(λ + v)/(mλ²), with λ = 1/r and v = 1/√N.
    expected = 3 * 17 * 0.01 * (1 / 3 + 0.01) * 9 / (6 * 36)
    assert float((run.subspace_error**2).mean()) == pytest.approx(expected, rel=4 * 3 / (6 * 36))


def test_without_noise_rts_subspace_error_and_regret_follow_from_eps():
    run = simulate(RT(eps=0.3), Subspace(noise=0, tau=50), seeds=256)
    np.testing.assert_allclose(run.subspace_error, 0.3, rtol=1e-4)
    gap = 1 - np.sqrt(1 - 0.3**2 / 3)
    np.testing.assert_allclose(
        run.regret_by_phase.sel(phase="commitment"), 50 * 9700 * gap, rtol=1e-4
    )


def test_randoms_mean_regret_per_round_is_the_task_norm():
    run = simulate(Random(), Subspace(d=4, N=50, tau=6), seeds=2048)
    assert_mean(run.regret, 300)
    assert_mean((run.regret - 300) ** 2, 300 / 4)
    assert run.attrs["engine"] == "rounds" and "regret_by_phase" not in run
