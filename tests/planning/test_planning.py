"""Tabular MDPs. Most tests share S states and A actions, and therefore compiled programs."""

import itertools
import runpy
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from repjax import InputError, SimulationError, simulate
from repjax.planning import (
    ContextualBandit,
    TabularMDP,
    backward_induction,
    combination_lock,
    evaluate_policy,
    gridworld,
    key_and_door,
    policy_iteration,
    sample_episodes,
    value_iteration,
)
from repjax.planning.mdp import PreparedMDP
from repjax.policies import E2D, LinTS, LinUCB, Random

S = 5
A = 3
H = 4
EPISODE_COUNT = 20_000
KEY = jax.random.key(0)
FOR_EACH_SOLVER = pytest.mark.parametrize("solve", [value_iteration, policy_iteration])
SEEDS = st.integers(0, 2**32 - 1)


def sample_mdp_arrays(seed, *leading_shape, S=S, sparse=False):
    """Sample P, R and start. Sparse chains are deterministic: periodic, with several classes."""
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.ones(S), (*leading_shape, S, A))
    P = np.eye(S)[P.argmax(axis=-1)] if sparse else P
    return P, rng.normal(size=(*leading_shape, S, A)), rng.dirichlet(np.ones(S))


def compute_policy_values(P, R, policy, discount):
    states = np.arange(len(R))
    return np.linalg.solve(np.eye(len(R)) - discount * P[states, policy], R[states, policy])


def maximize_over_policies(P, R, discount):
    policies = itertools.product(range(A), repeat=S)
    return np.max([compute_policy_values(P, R, policy, discount) for policy in policies], axis=0)


def sum_over_trajectories(P, R, start, policy_fn, discount=1.0):
    """Return J as a sum over all trajectories. `policy_fn` maps a history to probabilities."""

    def compute_value(states, actions):
        h = len(actions)
        s = states[-1]
        if h == len(R):
            return 0.0

        def compute_q(a):
            next_values = [compute_value([*states, t], [*actions, a]) for t in range(S)]
            return R[h, s, a] + discount * P[h, s, a] @ next_values

        return sum(p * compute_q(a) for a, p in enumerate(policy_fn(states, actions)) if p)

    return start @ [compute_value([s], []) for s in range(S)]


@pytest.mark.slow
@pytest.mark.optimised
def test_a_batch_of_random_mdps_matches_quantecon():
    from quantecon import markov

    P, R, start = sample_mdp_arrays(0, 64, S=30)
    P[32:] = sample_mdp_arrays(1, 32, S=30, sparse=True)[0]

    def run_solvers(P, R):
        mdp = TabularMDP(P, R, start)
        plan = backward_induction(mdp, H, discount=0.95)
        return value_iteration(mdp, 0.95), policy_iteration(mdp, 0.95), plan

    *solutions, plans = jax.device_get(jax.jit(jax.vmap(run_solvers))(P, R))
    for i in range(len(P)):
        reference_solver = markov.DiscreteDP(R[i], P[i], 0.95)
        expected = reference_solver.solve("policy_iteration")
        for solution in solutions:
            assert solution.converged[i]
            assert np.abs(solution.values[i] - expected.v).max() <= solution.error[i]
            assert_array_equal(solution.policy[i], expected.sigma)
            assert_allclose(solution.q[i], R[i] + 0.95 * P[i] @ expected.v, rtol=1e-4)
            assert_allclose(solution.expected_return[i], start @ expected.v, rtol=1e-4)
        values, policy = markov.backward_induction(reference_solver, H)
        assert_allclose(plans.values[i], values, atol=1e-5)
        assert_array_equal(plans.policy[i], policy)


@FOR_EACH_SOLVER
@given(SEEDS, st.booleans(), st.sampled_from([0, 0.5, 0.9, 0.99, 0.9999]), st.integers(-6, 6))
def test_the_error_bounds_the_distance_from_the_optimal_values(
    solve, seed, sparse, discount, exponent
):
    P, R, _ = sample_mdp_arrays(seed, sparse=sparse)
    R = R * 10.0**exponent
    exact = maximize_over_policies(P, R, discount)
    solution = solve(TabularMDP(P, R), discount)
    assert np.abs(np.asarray(solution.values) - exact).max() <= solution.error
    assert solution.converged or discount > 0.99
    assert not solution.converged or solution.error <= 3.5e-4 * np.abs(exact).max()
    assert (
        np.max(exact - compute_policy_values(P, R, solution.policy, discount)) <= 2 * solution.error
    )


@FOR_EACH_SOLVER
@pytest.mark.parametrize(
    ("reward", "discount", "value"), [(1, 0.9, 10), (0, 0.9, 0), (1, 1 - 1e-6, 1e6)]
)
def test_constant_rewards_give_the_geometric_series(solve, reward, discount, value):
    solution = solve(
        TabularMDP(sample_mdp_arrays(0)[0], np.full((S, A), reward)), discount=discount
    )
    assert solution.converged
    assert_allclose(solution.values, value, rtol=1e-6)


@FOR_EACH_SOLVER
def test_reaching_max_iterations_is_not_convergence(solve):
    P = np.zeros((S, A, S))
    R = np.zeros((S, A))
    P[:, 0, 0] = P[:, 1, 0] = R[:, 0] = 1
    P[np.arange(S), 2, np.minimum(np.arange(S) + 1, S - 1)] = 1
    R[-1, 2] = 5  # The best reward is in the last state, and propagates one state per iteration.
    truncated_solution = solve(TabularMDP(P, R), 0.9, max_iterations=2)
    assert not truncated_solution.converged and truncated_solution.iterations == 2
    assert (
        np.abs(truncated_solution.values - maximize_over_policies(P, R, 0.9)).max()
        <= truncated_solution.error
    )
    assert solve(TabularMDP(P, R), 0.9).converged


def test_a_tolerance_that_float32_cannot_reach_is_not_convergence():
    P, R, _ = sample_mdp_arrays(0)
    loose, tight = (value_iteration(TabularMDP(P, R), 0.9, tol=tol) for tol in (1e-2, 1e-10))
    assert loose.converged and not tight.converged
    assert loose.iterations < tight.iterations < 100
    with jax.enable_x64(True):
        exact = value_iteration(TabularMDP(P, R), 0.9, tol=1e-10)
        assert exact.converged
        assert_allclose(exact.values, maximize_over_policies(P, R, 0.9), rtol=2e-10)


@FOR_EACH_SOLVER
def test_a_huge_penalty_on_one_action_does_not_reduce_accuracy(solve):
    P, R, _ = sample_mdp_arrays(0)
    R[:, 0] = -1e30
    solution = solve(TabularMDP(P, R), 0.9)
    assert solution.converged
    assert_allclose(
        solution.values, maximize_over_policies(P[:, [1, 1, 2]], R[:, [1, 1, 2]], 0.9), 1e-4
    )


def test_an_unnormalized_row_is_reported_and_rounding_error_is_accepted():
    P, R, _ = sample_mdp_arrays(0)
    P[3, 1] *= 1 + 1e-7
    assert_allclose(value_iteration(TabularMDP(P, 0 * R + 1), 0.9999).values, 1e4, rtol=1e-6)
    P[3, 1] *= 0.9
    with pytest.raises(InputError, match=r"P at state 3, action 1 sums to 0\.9"):
        TabularMDP(P, R)
    with pytest.raises(InputError, match=r"P at step 1, state 3, action 1 sums to 0\.9"):
        TabularMDP([sample_mdp_arrays(0)[0], P], R)


def test_invalid_input_is_rejected_with_the_argument_name():
    P, R, _ = sample_mdp_arrays(0)
    mdp = TabularMDP(P, R)
    lock = combination_lock(H)
    stack = jax.tree.map(lambda leaf: np.stack([leaf] * 2), mdp)
    invalid_calls = {
        r"P has shape \(3, 5, 5\)": lambda: TabularMDP(P.transpose(1, 0, 2), R),
        r"R has shape \(3, 5\)": lambda: TabularMDP(P, R.T),
        r"R\[0, 0\] = nan": lambda: TabularMDP(P, R * np.nan),
        "finite in float32": lambda: TabularMDP(P, R * 1e60),
        "P is not an array": lambda: TabularMDP([[1], [1, 0]], R),
        "P has 2 steps, but R has 3": lambda: TabularMDP([P] * 2, [R] * 3),
        "start has the probability -1 in entry 1": lambda: TabularMDP(P, R, [2, -1, 0, 0, 0]),
        r"start has shape \(\)": lambda: TabularMDP(P, R, 0),
        "vmap over many MDPs": lambda: backward_induction(stack),
        "mdp is a tuple": lambda: value_iteration((P, R), 0.9),
        "discount = 1 has no finite": lambda: value_iteration(mdp, 1),
        "discount = -0.1 is too small": lambda: policy_iteration(mdp, -0.1),
        "discount = nan": lambda: backward_induction(mdp, H, discount=np.nan),
        "tol = 0": lambda: value_iteration(mdp, 0.9, tol=0),
        "Use backward_induction": lambda: value_iteration(lock, 0.9),
        "horizon is missing, and the": lambda: backward_induction(mdp),
        "horizon = 0": lambda: backward_induction(mdp, 0),
        "horizon cannot be traced": lambda: jax.jit(backward_induction)(mdp, 3),
        "mdp has 4 steps, but horizon = 5": lambda: backward_induction(lock, 5),
        "policy has 3 steps, but mdp has 4": lambda: evaluate_policy(lock, [[0, 0]] * 3),
        r"policy\[1\] = 2 is not an action": lambda: evaluate_policy(lock, [0, 2]),
        "policy at state 0 sums to 2": lambda: evaluate_policy(lock, np.ones((2, 2))),
        "Give integer actions": lambda: evaluate_policy(lock, [0.0, 1.0]),
        "both missing": lambda: evaluate_policy(mdp, [0] * S),
        "an episode must end": lambda: sample_episodes(mdp, [0] * S, KEY, 1, discount=0.9),
        "key must be": lambda: sample_episodes(lock, [0, 0], 0, 1),
        r"policy returned shape \(3,\)": lambda: sample_episodes(lock, lambda _: R[0], KEY, 1),
        "step 2 of episode 0": lambda: sample_episodes(lock, lambda history: history.step, KEY, 1),
        "only the actions 0 and 1": lambda: combination_lock(2, [0, 2]),
        'layout has "x" in row 1': lambda: gridworld("S. xG"),
        'layout has no "K"': lambda: gridworld("SDG"),
        "1 cells in row 1": lambda: gridworld(["S.", "G"]),
        "slip = 2": lambda: gridworld(slip=2),
        "a contextual bandit has 1": lambda: ContextualBandit(lock),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.optimised
def test_invalid_traced_input_gives_nan_without_affecting_the_rest_of_the_batch():
    P, R, start = sample_mdp_arrays(0)
    P, R, start, discount = (np.stack([array] * 9000) for array in (P, R, start, np.array(0.9)))
    P[1, 3, 1] *= 0.9
    P[2, 3, 1] = [2, -1, 0, 0, 0]
    P[3, 3, 1, 0] = R[4, 3, 1] = np.nan
    R[5, 3] = -np.inf
    start[6] *= 2
    discount[7:9] = 1.5, -0.5
    # The batch is large, since `max` ignores NaN only on large arrays.
    is_invalid = np.isin(np.arange(9000), range(1, 9))

    def run_solvers(P, R, start, discount):
        mdp = TabularMDP(P, R, start)
        policy = np.zeros(S, int)
        return (
            value_iteration(mdp, discount),
            policy_iteration(mdp, discount),
            backward_induction(mdp, H, discount=discount),
            evaluate_policy(mdp, policy, discount=discount),
            evaluate_policy(mdp, policy, discount=discount, horizon=H),
            sample_episodes(mdp, policy, KEY, 3, horizon=H, discount=discount),
        )

    *results, samples = jax.device_get(jax.jit(jax.vmap(run_solvers))(P, R, start, discount))
    for returns in [samples.returns, *(result.expected_return for result in results)]:
        assert np.isfinite(returns[~is_invalid]).all() and np.isnan(returns[is_invalid]).all()
    for result in results:
        assert np.isnan(result.values[is_invalid]).all()
    for actions in [samples.actions, *(result.policy for result in results[:3])]:
        assert (actions[~is_invalid] >= 0).all() and (actions[is_invalid] == -1).all()
    for solution in results[:2]:
        assert_array_equal(solution.converged, ~is_invalid)
        assert np.isnan(solution.error[is_invalid]).all()


@pytest.mark.slow
def test_an_invalid_traced_policy_code_or_slip_gives_nan():
    def compute_returns(actions, code, slip):
        lock = combination_lock(2, code)
        sampled_return = sample_episodes(lock, actions, KEY, 1).returns[0]
        grid_return = backward_induction(gridworld("SG", slip=slip), 2).expected_return
        return jnp.array(
            [evaluate_policy(lock, actions).expected_return, sampled_return, grid_return]
        )

    actual = jax.jit(jax.vmap(compute_returns))(
        np.array([[1, 0], [1, 2], [1, 0]]), np.array([[1, 1], [1, 1], [1, 2]]), np.r_[0.4, 1.1, -1]
    )
    assert_allclose(actual[0], [1, 1, 0.7], rtol=1e-6)
    assert np.isnan(actual[1:]).all()


@given(SEEDS)
def test_backward_induction_attains_its_values_and_no_policy_exceeds_them(seed):
    mdp = TabularMDP(*sample_mdp_arrays(seed, H))
    plan = backward_induction(mdp)
    assert_allclose(evaluate_policy(mdp, plan.policy).values, plan.values, atol=1e-5)
    random_policy = np.random.default_rng(seed).integers(A, size=(H, S))
    assert np.all(evaluate_policy(mdp, random_policy).values <= plan.values + 1e-5)


@pytest.mark.parametrize("stationary_index", [0, 1])
def test_either_p_or_r_may_be_stationary_while_the_other_depends_on_the_step(stationary_index):
    arrays = list(sample_mdp_arrays(0, H))
    arrays[stationary_index] = np.stack([arrays[stationary_index][0]] * H)
    step_dependent_plan = backward_induction(TabularMDP(*arrays))
    arrays[stationary_index] = arrays[stationary_index][0]
    assert_allclose(backward_induction(TabularMDP(*arrays)).q, step_dependent_plan.q, atol=1e-6)


def test_evaluation_is_the_sum_over_trajectories_and_rollouts_agree():
    P, R, start = sample_mdp_arrays(1, H)
    policy = np.random.default_rng(0).dirichlet(np.ones(A), (H, S))
    exact = sum_over_trajectories(P, R, start, lambda s, a: policy[len(a), s[-1]], discount=0.8)
    mdp = TabularMDP(P, R, start)
    assert_allclose(evaluate_policy(mdp, policy, discount=0.8).expected_return, exact, rtol=1e-5)
    samples = jax.device_get(sample_episodes(mdp, policy, KEY, EPISODE_COUNT, discount=0.8))
    assert_mean(samples.returns, exact)
    assert_allclose(samples.rewards, R[np.arange(H), samples.states[:, :-1], samples.actions], 1e-6)


@pytest.mark.slow
def test_infinite_horizon_evaluation_solves_the_linear_system_and_rollouts_agree():
    P, R, start = sample_mdp_arrays(2)
    mdp = TabularMDP(P, R, start)
    policy = np.arange(S) % A
    for discount in (0.99999, 0.5):
        exact = compute_policy_values(P, R, policy, discount)
        actual = evaluate_policy(mdp, policy, discount=discount)
        assert_allclose(actual.values, exact, rtol=1e-5)
        assert_allclose(actual.expected_return, start @ exact, rtol=1e-5)
    samples = sample_episodes(mdp, policy, KEY, 5000, horizon=20, discount=0.5)
    assert_mean(samples.returns, start @ exact)


def test_the_return_of_a_history_dependent_policy_is_the_sum_over_trajectories():
    P, R, start = sample_mdp_arrays(3, H)

    def reference_policy_fn(states, actions):
        reward_sum = sum(R[h, states[h], a] for h, a in enumerate(actions))
        return 0.1 + 0.7 * (np.arange(A) == (sum(states) + sum(actions) + (reward_sum > 0)) % A)

    def traced_policy_fn(history):
        index_sum = jnp.maximum(history.states, 0).sum() + jnp.maximum(history.actions, 0).sum()
        return 0.1 + 0.7 * (jnp.arange(A) == (index_sum + (history.rewards.sum() > 0)) % A)

    samples = jax.device_get(
        sample_episodes(TabularMDP(P, R, start), traced_policy_fn, KEY, EPISODE_COUNT)
    )
    assert_mean(samples.returns, sum_over_trajectories(P, R, start, reference_policy_fn))
    for h in range(H):
        rows = zip(samples.states[:2000], samples.actions[:2000], strict=True)
        assert_mean([reference_policy_fn(s[: h + 1], a[:h]).argmax() == a[h] for s, a in rows], 0.8)


@pytest.mark.slow
def test_the_gradient_in_the_rewards_is_the_discounted_occupancy():
    P, R, start = sample_mdp_arrays(0)
    policy = np.full((S, A), 1 / A)

    def compute_return(R):
        return evaluate_policy(TabularMDP(P, R, start), policy, discount=0.9).expected_return

    occupancy = np.linalg.solve(np.eye(S) - 0.9 * P.mean(axis=1).T, start)
    assert_allclose(jax.jit(jax.grad(compute_return))(R), occupancy[:, None] * policy, rtol=1e-4)


def test_changing_numeric_arguments_does_not_recompile(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(PreparedMDP, "from_mdp", chex.assert_max_traces(PreparedMDP.from_mdp, 1))
    for seed, discount in enumerate([0.5, 0.9]):
        value_iteration(
            TabularMDP(*sample_mdp_arrays(seed)), discount, tol=discount, max_iterations=5 + seed
        )


@pytest.mark.parametrize("horizon", [1, H, 40])
def test_the_uniform_policy_opens_the_lock_with_probability_two_to_the_minus_h(horizon):
    code = np.random.default_rng(0).integers(2, size=horizon)
    lock = combination_lock(horizon, code)
    uniform = np.full((2, 2), 0.5)
    assert evaluate_policy(lock, uniform).expected_return == 2.0**-horizon
    if horizon == H:
        assert_mean(sample_episodes(lock, uniform, KEY, EPISODE_COUNT).returns, 2.0**-H)
        plan = backward_induction(lock)
        assert plan.expected_return == 1
        assert_array_equal(plan.policy[:, 0], code)


@FOR_EACH_SOLVER
def test_gridworld_values_decay_geometrically_with_the_distance_to_the_goal(solve):
    distance = np.add.outer(np.arange(4), np.arange(4)).ravel()[::-1]
    solution = solve(gridworld(), 0.9)
    assert solution.converged and solution.iterations < 20  # Its many ties do not cycle.
    assert_allclose(solution.values, 10 * 0.9**distance, rtol=1e-5)


def test_gridworld_transitions_match_the_documentation():
    assert_array_equal(np.asarray(gridworld().P)[[3, 5]].argmax(2), [[2, 3, 3, 7], [4, 6, 1, 9]])
    assert_allclose(np.asarray(gridworld("S. #G", slip=0.2).P)[0, 1], [0.15, 0.85, 0, 0])


def test_the_optimal_path_visits_the_key_before_the_door():
    mdp = key_and_door()
    plan = backward_induction(mdp, 20)
    assert plan.expected_return == 20 - (5 + 8)  # Steps to the key, and from there to the goal.
    next_states = np.asarray(mdp.P).argmax(axis=2)
    states = [2]
    for actions in np.asarray(plan.policy):
        states.append(next_states[states[-1], actions[states[-1]]])
    assert states[5] == 24 + 18 and max(states[:5]) < 24 and states[-1] == 24 + 5


def test_the_contextual_bandit_returns_the_reward_of_its_state():
    P, R, start = sample_mdp_arrays(0)
    env = ContextualBandit(TabularMDP(P[None], R[None], start), noise=0.5)

    def run_round(key, select_action):
        state = env.init(jax.random.fold_in(key, 0))
        return state, *env.step(
            state, select_action(env.observe(state)), jax.random.fold_in(key, 1)
        )

    def run_valid_and_invalid_rounds(key):
        return run_round(key, lambda arms: arms[1]), run_round(key, lambda arms: arms.mean(axis=0))

    keys = jax.random.split(KEY, 4000)
    rounds = jax.device_get(jax.jit(jax.vmap(run_valid_and_invalid_rounds))(keys))
    (state, next_state, reward, info), (*_, invalid_info) = rounds
    assert_allclose(info.regret, R[state].max(axis=1) - R[state, 1], atol=1e-6)
    assert_mean((reward - R[state, 1]) ** 2, 0.25)
    assert_mean(state == 0, start[0])
    assert_mean(state == next_state, start @ start)
    assert np.isnan(invalid_info.regret).all()


@pytest.mark.slow
@pytest.mark.parametrize("policy", [Random(), LinUCB(), LinTS(), E2D()], ids=type)
def test_the_bandit_policies_run_on_the_contextual_bandit(policy):
    P, R, start = sample_mdp_arrays(0)
    env = ContextualBandit(TabularMDP(P, R, start), N=1000, noise=0.5)
    regret = simulate(policy, env, seeds=64).regret
    uniform_regret = 1000 * start @ (R.max(axis=1) - R.mean(axis=1))
    if isinstance(policy, Random):
        assert_mean(regret, uniform_regret)
        invalid_env = eqx.tree_at(lambda env: env.mdp.start, env, env.mdp.start * 2)
        with pytest.raises(SimulationError):
            simulate(policy, invalid_env, seeds=64)
    else:
        assert regret.mean() < uniform_regret / 4


@pytest.mark.slow
def test_q_learning_needs_two_to_the_h_episodes_and_planning_is_linear():
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments/delayed_consequences.py"))
    epsilon_greedy, optimistic = script["LEARNERS"].values()
    # Until the first reward all actions tie, so the count is geometric.
    for horizon in (3, 6):
        assert_mean(
            script["count_episodes_to_open"](horizon, epsilon_greedy, np.arange(512)), 2**horizon
        )
    assert script["count_episodes_to_open"](6, optimistic, np.arange(512)).mean() < 2**6 / 2
    assert script["count_planning_operations"](6) == 2 * script["count_planning_operations"](3)
