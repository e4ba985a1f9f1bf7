import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean, assert_same_distribution
from arrival_rules import DisLinUCB

import repjax
from repjax.envs import Arms, Arrivals, Subspace
from repjax.policies import FederatedLinUCB, LinUCB, Pooled
from repjax.protocols import Problem

KEY = jax.random.key(0)
REFERENCE_ENV = Arms(d=8, K=10, fresh=True, tau=20, N=100, clusters=1, noise=0.3)
SMALL_ENV = Arms(d=3, K=5, fresh=True, tau=4, N=40, clusters=2, noise=0.3)
UNREACHED_THRESHOLD = 1e30
TAU = 5
D = 3
N = 80
SIGMA = 0.3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def play_rounds(policy, tasks, arm_sets, thetas, noises):
    """Return each round's action, reward, recommendation and message count."""

    def play_round(state, inputs):
        task_index, arms, theta, noise = inputs
        observation = task_index, arms
        action = policy.act(state, observation, KEY)
        reward = action @ theta + noise
        recommendation = policy.recommend(state, observation)
        state = policy.step(state, observation, action, reward)
        return state, (action, reward, recommendation, policy.diagnostics(state)["message_count"])

    run = jax.jit(lambda *inputs: jax.lax.scan(play_round, policy.init(KEY), inputs)[1])
    return jax.tree.map(np.asarray, run(tasks, arm_sets, thetas, noises))


@pytest.mark.parametrize(
    ("parameters", "K"),
    [
        ({}, 4),
        slow({"threshold": 2, "lam": 0.5, "beta": 0.4}, 4),
        slow({"threshold": 5, "lam": 2, "delta": 0.3}, 4),
        slow({}, None),
    ],
)
def test_each_round_matches_the_numpy_reference(parameters, K, x64):
    rng = np.random.default_rng(0)
    norm_max = 1.5
    tasks = rng.integers(TAU, size=TAU * N)
    thetas = rng.normal(0.5, 0.2, (TAU, D))[tasks]
    arm_sets = K and rng.normal(size=(TAU * N, K, D)) / D**0.5
    problem = Problem(D, D, N, SIGMA, norm_max=norm_max, K=K, tau=TAU, arrivals=True)
    policy = FederatedLinUCB(**parameters).bind(problem)
    history = play_rounds(policy, tasks, arm_sets, thetas, rng.normal(0, SIGMA, TAU * N))

    defaults = {"threshold": N / (D * math.log(TAU * N)), "lam": D * (SIGMA / norm_max) ** 2}
    settings = defaults | parameters
    prior_radius = settings["lam"] ** 0.5 * norm_max
    reference = DisLinUCB(TAU, D, **settings, sigma=SIGMA, prior_radius=prior_radius)
    sphere = rng.normal(size=(5000, D))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    for t, (action, reward, recommendation, message_count) in enumerate(zip(*history, strict=True)):
        candidates = arm_sets[t] if K else sphere
        [score] = reference.compute_scores(tasks[t], action[None])
        assert score >= reference.compute_scores(tasks[t], candidates).max() - 1e-9
        estimate = reference.compute_estimate(tasks[t])
        assert recommendation @ estimate >= (candidates @ estimate).max() - 1e-9
        reference.add_round(tasks[t], action, reward)
        assert message_count == reference.message_count
    assert 5 < reference.message_count / (2 * TAU) < N


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"lam": 1, "beta": 0.3}])
@pytest.mark.parametrize("fresh", [True, False])
def test_extreme_thresholds_equal_pooled_and_independent_linucb_in_each_seed(parameters, fresh):
    env = Arrivals(replace(SMALL_ENV, fresh=fresh))
    linucb = LinUCB(**parameters)
    limits = (0, Pooled(linucb), 2 * 4 * 4 * 40), (UNREACHED_THRESHOLD, linucb, 0)
    for threshold, equivalent_policy, message_count in limits:
        actual, expected = (
            repjax.simulate(policy, env, seeds=8, dtype="float64")
            for policy in (FederatedLinUCB(threshold, **parameters), equivalent_policy)
        )
        np.testing.assert_allclose(actual.regret, expected.regret, rtol=1e-9)
        np.testing.assert_array_equal(actual.message_count, message_count)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("threshold", "regret", "message_count"),
    [
        (0, (12.0, 0.4), (80_000, 0)),
        (1, (14.1, 0.4), (1126, 7)),
        (10, (22.4, 0.6), (278, 2)),
        (UNREACHED_THRESHOLD, (139.1, 1.4), (0, 0)),
    ],
)
def test_regret_and_messages_match_an_independent_simulation(threshold, regret, message_count):
    policy = FederatedLinUCB(threshold, lam=1, beta=0.3)
    run = repjax.simulate(policy, Arrivals(REFERENCE_ENV), seeds=256)
    assert_mean(run.regret, *regret)
    assert_mean(run.message_count, *message_count)


def test_the_default_threshold_is_finite_in_a_single_round():
    policy = FederatedLinUCB().bind(Problem(1, 1, 1, noise=0.1, tau=1, arrivals=True))
    state = jax.jit(lambda: policy.step(policy.init(KEY), (0, None), jnp.ones(1), 1.0))()
    assert policy.diagnostics(state)["message_count"] == 2  # ln 101 > 1/ln 2.


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "env",
    [replace(SMALL_ENV, N=5000, clusters=1), Subspace(d=3, r=3, N=200, tau=4, clusters=1)],
    ids=["arms", "ball"],
)
def test_float32_and_float64_agree_in_distribution(env):
    single, double = (
        repjax.simulate(FederatedLinUCB(), Arrivals(env), seeds=64, dtype=dtype)
        for dtype in ("float32", "float64")
    )
    assert_same_distribution(single.regret, double.regret)
    assert_same_distribution(single.message_count, double.message_count)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("threshold", [1e6, UNREACHED_THRESHOLD])
def test_a_client_is_accurate_in_float32_after_two_million_rounds_of_mostly_one_arm(threshold):
    rng = np.random.default_rng(0)
    round_count = 2 * 10**6
    arms = np.linalg.qr(rng.normal(size=(D, D)))[0]
    actions = arms[rng.choice(D, round_count, p=[0.98, 0.01, 0.01])]
    rewards = actions @ np.array([0.6, 0, 0.8]) + rng.normal(size=round_count)
    problem = Problem(D, D, round_count, tau=1, arrivals=True)
    policy = FederatedLinUCB(threshold, lam=1).bind(problem)

    def add_round(state, inputs):
        return policy.step(state, (0, None), *inputs), None

    run = jax.jit(lambda *inputs: jax.lax.scan(add_round, policy.init(KEY), inputs)[0])
    state = run(actions, rewards)
    client = jax.tree.map(lambda leaf: np.asarray(leaf[0], float), state.clients)
    V = np.eye(D) + actions.T @ actions
    root = client.root.value
    np.testing.assert_allclose(root.T @ V @ root, np.eye(D), atol=0.01)
    error = client.mean - np.linalg.solve(V, rewards @ actions)
    assert error @ V @ error < 0.1**2
    information = state.shared.information + client.log_det_ratio.value
    assert information == pytest.approx(np.linalg.slogdet(V)[1], abs=0.01)
    assert (state.sync_count > 0) == (threshold < UNREACHED_THRESHOLD)


@pytest.mark.slow
@pytest.mark.parametrize(("arm_norm", "task_norm"), [(1e-4, 1e-4), (1e4, 1e4), (1e5, 1e-5)])
def test_float32_choices_and_messages_do_not_depend_on_units(arm_norm, task_norm):
    rng = np.random.default_rng(0)
    tasks = rng.integers(TAU, size=TAU * N)
    arm_sets = rng.normal(size=(TAU * N, 4, D)) / D**0.5
    thetas = np.full((TAU * N, D), D**-0.5)
    noises = rng.normal(0, SIGMA, TAU * N)

    def play_in_units(arm_norm, task_norm):
        scale = arm_norm * task_norm
        fields = {"norm_max": task_norm, "arm_norm": arm_norm, "tau": TAU, "arrivals": True}
        policy = FederatedLinUCB().bind(Problem(D, D, N, SIGMA * scale, K=4, **fields))
        actions, _, _, message_counts = play_rounds(
            policy, tasks, arm_norm * arm_sets, task_norm * thetas, scale * noises
        )
        return np.column_stack([actions / arm_norm, message_counts])

    np.testing.assert_allclose(play_in_units(arm_norm, task_norm), play_in_units(1, 1), rtol=1e-5)


def test_the_gradient_of_the_message_count_is_rejected():
    def count_messages(threshold):
        policy = FederatedLinUCB(threshold).bind(Problem(D, D, N, tau=TAU, arrivals=True))
        state = policy.step(policy.init(KEY), (0, None), jnp.eye(D)[0], 1.0)
        return policy.diagnostics(state)["message_count"]

    with pytest.raises(repjax.InputError, match="synchronisations"):
        jax.make_jaxpr(jax.grad(count_messages))(1.0)
