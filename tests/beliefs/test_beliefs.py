import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_same_distribution

from repjax import InputError, simulate
from repjax._config.parameters import as_arrays
from repjax.beliefs import Belief, Exact
from repjax.envs import Arms, Subspace
from repjax.policies import E2D, LinTS, LinUCB
from repjax.posterior import Gaussian
from repjax.priors import Learned
from repjax.protocols import Problem
from repjax.sweep.spec import read_spec


class MinimalBelief(Belief):
    """The exact posterior, with only the three required methods."""

    def start(self, mean, root):
        assert len(mean) == self.problem.d
        return mean, root, jnp.eye(root.shape[1]), jnp.zeros(root.shape[1])

    def step(self, state, action, reward):
        mean, root, precision, weighted_mean = state
        features = action @ root / self.noise
        residual = (reward - action @ mean) / self.noise
        return (
            mean,
            root,
            precision + jnp.outer(features, features),
            weighted_mean + residual * features,
        )

    def read(self, state):
        mean, root, precision, weighted_mean = state
        root_z = jnp.linalg.inv(jnp.linalg.cholesky(precision)).T
        return mean + root @ root_z @ root_z.T @ weighted_mean, root @ root_z


class ExactSubclass(Exact):
    pass


class InflatingBelief(Exact):
    def step(self, state, action, reward):
        return super().step(state._replace(root=1.01 * state.root), action, reward)


KEY = jax.random.key(0)


@jax.jit
def compute_scores(policy, basis, arms, rewards):
    def step_fn(state, data):
        return policy.step(state, None, *data), None

    state = policy.begin_task(policy.tell(policy.init(KEY), basis, KEY), KEY)
    state, _ = jax.lax.scan(step_fn, state, (arms, rewards))
    return policy.scores(state, arms)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("parameters", [{}, {"in_subspace": True, "lam": 2}, {"prior": "told"}])
def test_a_minimal_belief_gives_linucb_the_exact_scores(parameters, scale):
    rng = np.random.default_rng(0)
    arms = rng.normal(size=(50, 4)) / 2
    rewards = scale * rng.normal(size=50)
    basis = np.linalg.qr(rng.normal(size=(4, 2)))[0].astype("float32")

    problem = Problem(4, 2, 50, scale / 2, scale, scale)
    policies = (
        as_arrays(LinUCB(belief=belief, **parameters).bind(problem))
        for belief in ("exact", MinimalBelief())
    )
    exact, minimal = (compute_scores(policy, basis, arms, rewards) for policy in policies)
    np.testing.assert_allclose(minimal, exact, atol=2e-3 * scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy_class", "belief", "parameters"),
    [
        (LinTS, MinimalBelief(), {"prior": "learned"}),
        (LinUCB, MinimalBelief(), {"prior": "learned"}),
        (E2D, MinimalBelief(), {"prior": "cycles"}),
        (LinTS, ExactSubclass(), {"lazy": 0.5}),
    ],
)
def test_a_custom_exact_belief_matches_the_built_in_under_each_policy(
    policy_class, belief, parameters
):
    env = Arms(d=3, r=1, K=5, N=40, tau=6, noise=0.3)
    results = simulate(policy_class(belief=belief, **parameters), env, seeds=256)
    assert_same_distribution(
        results.regret, simulate(policy_class(**parameters), env, seeds=256, seed=1).regret
    )


def test_updates_use_a_root_that_was_set_with_replace(x64):
    X = np.random.default_rng(0).normal(size=(100, 3))
    C = np.eye(3)
    for x in X:
        C = np.linalg.inv(np.linalg.inv(1.01**2 * C) + np.outer(x, x))
    belief = InflatingBelief().bind(Problem(3, 3, 100))
    initial_state = belief.start(jnp.zeros(3), jnp.eye(3))
    final_state = jax.lax.scan(
        lambda state, x: (belief.step(state, x, 0.0), None), initial_state, X
    )[0]
    np.testing.assert_allclose(final_state.covariance, C, rtol=1e-9)

    def update_posterior(state, x):
        return state.update(x, 0.0), None

    reset_state = final_state._replace(root=jnp.eye(3))
    assert isinstance(reset_state, Gaussian) and reset_state.information == final_state.information
    covariance = jax.lax.scan(update_posterior, reset_state, X)[0].covariance
    np.testing.assert_allclose(covariance, np.linalg.inv(np.eye(3) + X.T @ X), rtol=1e-9)


def test_a_spec_accepts_beliefs_and_omits_the_default_from_labels():
    beliefs = ["exact", {"name": MinimalBelief}, ExactSubclass()]
    tables = [LinTS(), {"name": "linucb"}, {"name": "lints", "belief": beliefs, "label": "x"}]
    labels = [
        policy.label for policy in read_spec({"env": Subspace(), "policy": tables}).swept_policies
    ]
    assert labels[:3] == ["lints", "linucb", "x(belief=exact)"] and len(labels) == 5


class WrongShapeBelief(MinimalBelief):
    def read(self, state):
        return state[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinTS(belief="exakt"), 'belief: .*Did you mean "exact"'),
        (lambda: LinTS(belief=Learned()), "is not a belief"),
        (lambda: LinTS(belief=MinimalBelief(), lazy=0.1), "MinimalBelief has no step_held"),
        (lambda: LinUCB(belief=InflatingBelief(), lazy=0.1), "InflatingBelief has no step_held"),
        (
            lambda: simulate(LinTS(belief=WrongShapeBelief()), Subspace()),
            r"WrongShapeBelief.read returned \(20,\)",
        ),
    ],
)
def test_invalid_beliefs_are_rejected_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()
