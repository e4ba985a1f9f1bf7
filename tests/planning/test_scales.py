"""One state's scale must not reduce the accuracy of another state's value."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from repjax import InputError, RepjaxWarning
from repjax.planning import (
    ContextualBandit,
    TabularMDP,
    backward_induction,
    evaluate_policy,
    policy_iteration,
    sample_episodes,
    value_iteration,
)

FOR_EACH_SOLVER = pytest.mark.parametrize("solve", [value_iteration, policy_iteration])
P_WITH_ABSORBING_STATE = [
    [[0.7, 0.3, 0], [0, 0, 1]],
    [[0.5, 0.5, 0], [1, 0, 0]],
    [[0, 0, 1], [0, 0, 1]],
]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_a_penalised_absorbing_state_does_not_affect_the_other_values(transform):
    @transform
    def run_solvers(R):
        mdp = TabularMDP(P_WITH_ABSORBING_STATE, R)
        solutions = value_iteration(mdp, 0.9), policy_iteration(mdp, 0.9)
        return *solutions, evaluate_policy(mdp, [0, 1, 0], discount=0.9)

    for penalty in (-1e6, -1e9, -1e30):
        *solutions, evaluation = run_solvers(np.array([[4, 0], [0.5, 0], [penalty, penalty]]))
        for result in (*solutions, evaluation):
            assert_allclose(result.values, [4 / 0.127, 3.6 / 0.127, 10 * penalty], rtol=1e-5)
        for result in solutions:
            assert result.converged and result.policy[:2].tolist() == [0, 1]


@pytest.mark.parametrize("gap", [1e-7, 1e-8, 1e-12])
def test_a_discount_close_to_one_keeps_full_precision(gap):
    gamma = 1 - gap
    R = [[1, 0], [2, 0], [3, 0]]
    absorbing_mdp = TabularMDP(np.repeat(np.eye(3)[:, None], 2, axis=1), R)
    periodic_mdp = TabularMDP(np.repeat(np.eye(3)[[1, 0, 2], None], 2, axis=1), R)
    for mdp, mean_rewards in ((absorbing_mdp, [1, 2, 3]), (periodic_mdp, [1.5, 1.5, 3])):
        solutions = value_iteration(mdp, gamma), policy_iteration(mdp, gamma)
        for result in (*solutions, evaluate_policy(mdp, [0, 0, 0], discount=gamma)):
            assert_allclose(result.values, np.array(mean_rewards) / (1 - gamma), rtol=2e-7)
        assert all(solution.converged for solution in solutions)


def test_a_million_steps_sum_exactly_and_traced_ones_warn():
    mdp = TabularMDP([[[1]]], [[0.2]])
    assert backward_induction(mdp, 10**6).expected_return == 200_000
    assert evaluate_policy(mdp, [0], horizon=10**6).expected_return == 200_000
    with pytest.warns(RepjaxWarning, match="drift"):
        jax.eval_shape(lambda mdp: backward_induction(mdp, 10**6), mdp)


def test_input_digits_beyond_float32_affect_the_result():
    R = [[1e9 + 1, -np.inf], [-1e9, -np.inf], [0, 0]]
    mdp = TabularMDP(np.repeat(np.eye(3)[[1, 2, 2], None], 2, axis=1), R)
    assert backward_induction(mdp, 2).values[0, 0] == 1


@pytest.mark.slow
@FOR_EACH_SOLVER
def test_rewards_over_twelve_orders_of_magnitude_match_quantecon_state_by_state(solve):
    from quantecon import markov

    rng = np.random.default_rng(0)
    S = 12
    A = 3
    for trial in range(60):
        P = rng.random((S, A, S)) * (rng.random((S, A, S)) < 0.15) + 0.1 * np.eye(S)[:, None]
        P *= np.tri(S)[:, None] if trial % 2 else 1  # Low-value states cannot reach high ones.
        P /= P.sum(axis=2, keepdims=True)
        R = np.logspace(-6, 6, S)[:, None] * rng.normal(size=(S, A))
        R[:, 1:][rng.random((S, A - 1)) < 0.2] = -np.inf
        gamma = (0.5, 0.9, 0.99)[trial % 3]
        # quantecon's linear solver spreads rounding error across states, and its backups do not.
        reference_solver = markov.DiscreteDP(R, P, gamma)
        exact = np.zeros(S)
        for _ in range(5000):
            exact = reference_solver.bellman_operator(exact)
        result = solve(TabularMDP(P, R), gamma)
        assert result.converged
        assert_allclose(result.values, exact, rtol=2e-7)
        assert_array_equal(result.policy, reference_solver.compute_greedy(exact))


def test_minus_infinity_forbids_an_action():
    mdp = TabularMDP(P_WITH_ABSORBING_STATE, [[4, -np.inf], [-np.inf, 0], [1, -np.inf]])
    for result in (value_iteration(mdp, 0.9), policy_iteration(mdp, 0.9)):
        assert result.converged and result.q[0, 1] == -np.inf
        assert_allclose(result.values, [4 / 0.127, 3.6 / 0.127, 10], rtol=1e-6)
    plan = backward_induction(mdp, 2)
    assert_allclose(plan.values[0], [6.8, 4, 2], rtol=1e-6)
    assert_allclose(evaluate_policy(mdp, plan.policy).values, plan.values, rtol=1e-6)
    invalid_calls = {
        "every action of state 1": lambda: TabularMDP(
            P_WITH_ABSORBING_STATE, [[0, 0], [-np.inf] * 2, [0, 0]]
        ),
        r"R\[0, 0\] = inf": lambda: TabularMDP(P_WITH_ABSORBING_STATE, np.full((3, 2), np.inf)),
        "action 0 in state 1": lambda: evaluate_policy(mdp, [0, 0, 0], discount=0.9),
        "action 1 in state 0": lambda: sample_episodes(
            mdp, np.full((3, 2), 0.5), jax.random.key(0), 1, horizon=1
        ),
        "cannot forbid an arm": lambda: ContextualBandit(mdp),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(InputError, match=message):
            call()
