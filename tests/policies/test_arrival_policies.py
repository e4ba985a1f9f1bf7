from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from arrival_rules import Club, compute_hierts_distribution
from scipy.sparse.csgraph import connected_components

import repjax
from repjax.envs import Arms, Arrivals, Gaussian
from repjax.linalg.graph import Graph
from repjax.policies import CLUB, HierTS, LinUCB, Pooled
from repjax.protocols import Problem

KEY = jax.random.key(0)
CLUSTERED = Arms(d=10, K=10, fresh=True, tau=40, N=100, noise=0.3, clusters=3)
LINUCB = LinUCB(lam=1, beta=0.3)
REFERENCES = {
    "independent": (LINUCB, CLUSTERED, 324, 2.6),
    "pooled": (Pooled(LINUCB), CLUSTERED, 853, 29),
    "oracle": (Pooled(LINUCB, oracle=True), CLUSTERED, 41.5, 0.9),
    "club": (CLUB(alpha=0.1, alpha2=0.7), CLUSTERED, 315, 6),
    "hierts": (HierTS(), Gaussian(d=4, tau=10, N=50, K=10, fresh=True, noise=0.5), 18.9, 0.3),
}


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", REFERENCES)
def test_regret_matches_an_independent_simulation(name):
    policy, env, *reference = REFERENCES[name]
    assert_mean(repjax.simulate(policy, Arrivals(env), seeds=256).regret, *reference)


@pytest.mark.parametrize(
    ("arm_norm", "task_norm"), [(1, 1), pytest.param(100, 1e-4, marks=pytest.mark.slow)]
)
def test_club_matches_the_arms_and_clusters_of_the_numpy_reference(arm_norm, task_norm, x64):
    rng = np.random.default_rng(0)
    tau = 37
    d = 3
    rounds = 1500
    thetas = np.eye(d)[np.arange(tau) % 3]
    tasks = rng.integers(tau, size=(2, rounds))
    arm_sets = rng.normal(size=(2, rounds, 4, d)) / d**0.5
    mean_rewards = np.einsum("stkd,std->stk", arm_sets, thetas[tasks])
    rewards = mean_rewards + rng.normal(0, 0.3, (2, rounds, 4))
    problem = Problem(d, d, 40, norm_max=task_norm, K=4, arm_norm=arm_norm, tau=tau, arrivals=True)
    policy = CLUB(alpha=0.3, alpha2=0.6).bind(problem)

    def play_round(state, inputs):
        task, arms, arm_rewards = inputs
        action = policy.act(state, (task, arms), KEY)
        k = jnp.argmax(jnp.all(arms == action, axis=1))
        return policy.step(state, (task, arms), action, arm_rewards[k]), k

    run = jax.jit(jax.vmap(lambda *inputs: jax.lax.scan(play_round, policy.init(KEY), inputs)))
    final_state, arm_indices = run(tasks, arm_norm * arm_sets, arm_norm * task_norm * rewards)
    for seed in range(2):
        club = Club(tau, d, 0.3, 0.6)
        played_indices = np.array(arm_indices[seed])
        history = zip(tasks[seed], arm_sets[seed], rewards[seed], played_indices, strict=True)
        for i, arms, arm_rewards, k in history:
            assert club.scores(i, arms).argmax() == k
            club.learn(i, arms[k], arm_rewards[k])
        labels = np.unique(final_state.cluster_labels[seed], return_inverse=True)[1]
        np.testing.assert_array_equal(labels, club.cluster_labels)
        assert 1 < labels.max() < tau - 1


@pytest.mark.slow
@pytest.mark.optimised
def test_club_recovers_well_separated_clusters_in_either_precision():
    env = Arrivals(replace(CLUSTERED, tau=20, N=500, noise=0.1))
    single, double = (
        repjax.simulate(CLUB(alpha2=1.2), env, seeds=32, dtype=x) for x in ("float32", "float64")
    )
    for run in single, double:
        assert run.cluster_agreement.median() == 1 and run.estimated_clusters.median() == 3
        assert run.estimated_clusters_curve[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("n", "edge_probability"), [(70, 0.06), (33, 0.5)])
def test_a_sparse_graph_is_symmetric_and_connected_with_the_given_edge_probability(
    n, edge_probability
):
    def sample_adjacency(key):
        return jax.vmap(Graph.sample_connected(key, n, edge_probability).get_neighbours)(
            jnp.arange(n)
        )

    graphs = np.array(jax.jit(jax.vmap(sample_adjacency))(jax.random.split(KEY, 50)))
    np.testing.assert_array_equal(graphs, graphs.transpose(0, 2, 1))
    assert all(connected_components(graph)[0] == 1 for graph in graphs)
    if edge_probability == 0.5:  # Conditioning on connectivity is then negligible.
        assert_mean(graphs[:, *np.triu_indices(n, 1)].ravel(), edge_probability)


@pytest.mark.parametrize("scale", [1, pytest.param(1e4, marks=pytest.mark.slow)])
def test_hierts_samples_from_the_distribution_in_its_paper(scale):
    rng = np.random.default_rng(0)
    d = 3
    q = 0.8 * scale
    s = 0.4 * scale
    sigma = 0.5 * scale
    history = rng.integers(4, size=12), rng.normal(size=(12, d)), scale * rng.normal(size=12)
    policy = HierTS(q, s).bind(Problem(d, d, 3, sigma, norm_max=scale, tau=5, arrivals=True))

    @jax.jit
    def sample_actions(task):
        def update_state(state, row):
            task_index, action, reward = row
            return policy.step(state, (task_index, None), action, reward), None

        state = jax.lax.scan(update_state, policy.init(KEY), history)[0]
        return jax.vmap(lambda key: policy.act(state, (task, None), key))(jax.random.split(KEY, n))

    n = 20_000
    for task in 0, 4:  # The last has not arrived yet.
        distribution = compute_hierts_distribution(
            list(zip(*history, strict=True)), task, d, q, s, sigma
        )
        samples = rng.multivariate_normal(*distribution, n)
        expected_actions = samples / np.linalg.norm(samples, axis=1, keepdims=True)
        actual, expected = (
            np.hstack([x, x * x[:, ::-1], x**2])
            for x in (np.array(sample_actions(task)), expected_actions)
        )
        for column in (actual - expected).T:
            assert_mean(column, 0)
