import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repjax import ImpossibleError, simulate
from repjax.decisions import optimal_design
from repjax.envs import Arms, Dataset, Subspace
from repjax.policies import PhasedElimination
from repjax.protocols import Wrapper

compute_design = jax.jit(optimal_design)


@given(st.integers(0, 99), st.integers(1, 8), st.integers(-12, 12), st.booleans())
def test_the_design_meets_kiefer_and_wolfowitzs_bound(seed, rank, exponent, has_unequal_norms):
    rng = np.random.default_rng(seed)
    coordinates = rng.normal(size=(40, rank))
    if has_unequal_norms:
        coordinates *= rng.uniform(0.01, 1, (40, 1))
    coordinates[::7] = 0
    arms = 10.0**exponent * coordinates @ rng.normal(size=(rank, 8))
    weights = np.asarray(compute_design(arms), float)
    inverse = np.linalg.inv(coordinates.T * weights @ coordinates)
    widths = np.einsum("ki,ij,kj->k", coordinates, inverse, coordinates)
    assert widths.max() <= 1.01 * rank and weights.sum() == pytest.approx(1, abs=1e-4)
    assert weights.min() >= 0 and not weights[::7].any()


def test_the_design_is_zero_for_zero_arms_and_propagates_nan():
    assert not compute_design(np.zeros((40, 8))).any()
    assert np.isnan(compute_design(np.where(np.eye(40, 8), np.nan, 1))).all()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_regret_on_the_axes_matches_the_closed_form(engine):
    # The design is uniform, and at this noise each arm is pulled once a phase.
    env = Dataset(tasks=[[0.8, 0.6, 0.0]], arms=np.eye(3), N=100, noise=1e-3)
    run = simulate(PhasedElimination(), env, seeds=2, engine=engine)
    np.testing.assert_allclose(run.regret, 2 * 0.8 + 4 * 0.2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 1])
def test_tied_and_repeated_arms_terminate_at_a_large_n(noise):
    arms = [[1, 0], [0, 1], [1, 0], [0, 0]]
    env = Dataset(tasks=[[1.0, 1.0]], arms=arms, N=1e12, noise=noise)
    for policy in PhasedElimination(), Wrapper(PhasedElimination()):
        assert simulate(policy, env, seeds=8).regret.max() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "median"),
    [
        ({"d": 5, "K": 20, "N": 1e5}, 8010),
        ({"d": 5, "K": 20, "N": 1e9}, 16_950),
        ({"d": 10, "K": 50, "N": 1e6, "noise": 0.3}, 2660),
    ],
)
def test_median_regret_matches_an_independent_simulation(parameters, median):
    run = simulate(PhasedElimination(), Arms(**parameters), seeds=2048)
    assert run.engine == "tasks" and run.regret.median() == pytest.approx(median, rel=0.1)


def test_the_ball_and_fresh_arms_are_rejected():
    for env in Subspace(), Arms(fresh=True):
        with pytest.raises(ImpossibleError, match="arms"):
            simulate(PhasedElimination(), env)
