import bayesian
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean, assert_same_distribution, compute_standard_error

import repjax
from repjax import ImpossibleError, InputError, priors, simulate
from repjax._config import registry
from repjax.envs import Arms, Dataset, Gaussian, Subspace, Switching
from repjax.policies import LinTS, LinUCB
from repjax.posterior import Gaussian as Posterior
from repjax.protocols import Problem
from repjax.testing import check_prior

D = 4
RHO = 30.0
NOISE = 12.0
# Each prior, with a factory of its NumPy reference implementation.
PRIORS = {
    "cycles": (priors.Cycles(1.5, 2), lambda: bayesian.Cycles(D, RHO, 2, 1.5)),
    "adats": (priors.Hierarchical(20, 3), lambda: bayesian.Hierarchical(D, 20, 3, False)),
    "metats": (priors.Hierarchical(20, 3, True), lambda: bayesian.Hierarchical(D, 20, 3, True)),
    "learned": (priors.Learned(4), lambda: bayesian.Learned(D, RHO, 4, True)),
    "uncentred": (priors.Learned(4, False), lambda: bayesian.Learned(D, RHO, 4, False)),
    "tracking": (priors.Tracking(0.2, 0.05), lambda: bayesian.Tracking(D, RHO, 0.2, 0.05)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_proposals_match_the_reference_implementation_on_the_same_data(name, x64):
    unbound_prior, make_reference = PRIORS[name]
    prior = unbound_prior.bind(Problem(D, 1, 100, NOISE, RHO, RHO))
    reference = make_reference()
    rng = np.random.default_rng(0)
    key = jax.random.key(0)

    @jax.jit
    def run_task(state, actions, rewards):
        def step_fn(carry, data):
            prior_state, posterior = carry
            return (prior.step(prior_state, *data, 5.0), posterior.update(*data, NOISE, 5.0)), None

        initial_carry = state, Posterior.init(*prior.propose(state, key))
        final_carry, _ = jax.lax.scan(step_fn, initial_carry, (actions, rewards))
        return prior.learn(*final_carry)

    state = prior.init(key)
    for task_index in range(11):
        actions = rng.normal(size=(6, D)) / 2
        rewards = rng.normal(0, RHO if task_index < 8 else 1, 6)
        G = 5 * actions.T @ actions / NOISE**2
        b = 5 * actions.T @ rewards / NOISE**2
        reference.learn(*bayesian.compute_posterior(*reference.propose(rng), G, b), G, b)
        state = run_task(state, actions, rewards)
    if name == "metats":  # It samples its mean from the posterior of μ.
        keys = jax.random.split(key, 4000)
        means, roots = jax.vmap(prior.propose, (None, 0))(state, keys)
        np.testing.assert_allclose(roots[0], 3 * np.eye(D))
        errors = means - np.linalg.solve(reference.precision, reference.h)
        assert_mean(np.sum(errors @ reference.precision * errors, axis=1), D)
    else:
        mean, root = prior.propose(state, key)
        expected_mean, expected_covariance = reference.propose(rng)
        np.testing.assert_allclose(mean, expected_mean, atol=1e-8)
        np.testing.assert_allclose(root @ root.T, expected_covariance, atol=1e-7)


def simulate_reference_regrets(make_reference, K, **options):
    rng = np.random.default_rng(1)
    regrets = []
    for _ in range(150):
        thetas = rng.normal(size=(8, 2)) @ np.linalg.qr(rng.normal(size=(D, 2)))[0].T
        thetas *= RHO / np.linalg.norm(thetas, axis=1, keepdims=True)
        arms = rng.normal(size=(K or 1, D))
        arms = arms / np.linalg.norm(arms, axis=1, keepdims=True) if K else None
        regrets.append(
            bayesian.simulate_regret(
                rng, make_reference(), thetas, arms, 150, NOISE, 0.7, **options
            )
        )
    return regrets


SMALL = {"d": D, "r": 2, "N": 150, "tau": 8, "noise": NOISE, "norm_min": RHO, "norm_max": RHO}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy_class", "name", "K"),
    [
        (LinTS, "learned", None),
        (LinTS, "metats", 6),
        (LinUCB, "cycles", 6),
    ],
)
def test_both_engines_and_the_reference_agree_on_a_lazy_policy(policy_class, name, K):
    prior, make_reference = PRIORS[name]
    policy = policy_class(prior=prior, lazy=0.7)
    env = Arms(K=K, **SMALL) if K else Subspace(**SMALL)
    task_results = simulate(policy, env, seeds=1024)
    round_results = simulate(policy, env, seeds=1024, seed=1, engine="rounds")
    expected = simulate_reference_regrets(make_reference, K, optimistic=policy_class is LinUCB)
    assert (task_results.engine, round_results.engine) == ("tasks", "rounds")
    assert_same_distribution(task_results.regret, round_results.regret)
    assert_same_distribution(task_results.regret, expected)
    assert ("subspace_error" in task_results) == (name == "cycles")


def test_a_lazy_policy_repeats_an_action_until_the_determinant_has_grown(x64):
    policy = LinTS(lam=1, lazy=0.5).bind(Problem(2, 2, 200))
    act = jax.jit(policy.act)
    step = jax.jit(policy.step)
    state = policy.init(jax.random.key(0))
    V = np.eye(2)
    previous_action = None
    determinant_at_switch = 0
    switch_count = 0
    for key in jax.random.split(jax.random.key(1), 200):
        action = np.asarray(act(state, None, key))
        has_switched = not np.array_equal(action, previous_action)
        assert has_switched == (np.linalg.det(V) > 1.5 * determinant_at_switch)
        if has_switched:
            determinant_at_switch = np.linalg.det(V)
            switch_count += 1
        state = step(state, None, action, action[0])
        V = V + np.outer(action, action)
        previous_action = action
    assert 10 < switch_count < 30


@pytest.mark.slow
def test_single_task_regret_matches_reference_values_up_to_the_longest_horizon():
    for N, lazy, expected in (1e4, 0.1, 1.127), (1e4, 1, 1.243), (1e12, 0.1, 1.146):
        results = simulate(LinTS(lam=1, lazy=lazy), Subspace(d=10, r=10, N=N, tau=1), seeds=256)
        assert_mean(results.regret / (10 * N**0.5), expected, 0.015)


TABLES_WITH_ZERO_ARM = {"tasks": [[1.0, 0]], "arms": [[1.0, 0], [0, 1], [0, 0]]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (lambda N: Arms(d=3, r=3, K=4, N=N, tau=1), {2e4: (50, 2), 1e12: (508, 100)}),
        (lambda N: Dataset(**TABLES_WITH_ZERO_ARM, N=N), {2e4: (12.4, 0.3), 1e12: (46, 1)}),
    ],
)
def test_lazy_thompson_sampling_on_arms_matches_reference_values(make_env, expected):
    for N, reference in expected.items():
        assert_mean(simulate(LinTS(lazy=0.1), make_env(N), seeds=1024).regret, *reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "K"), [(None, 100), *((name, 8) for name in ("told", "hierarchical", "learned"))]
)
def test_on_arms_lazy_thompson_sampling_has_at_most_20_percent_more_regret(prior, K):
    env = Arms(d=4, r=2, K=K, N=3000, tau=4)
    eager, lazy = (simulate(LinTS(prior=prior, lazy=c), env, seeds=256).regret for c in (0, 0.1))
    excess = lazy - 1.2 * eager
    assert excess.mean() < 2 * compute_standard_error(excess)


W3 = Arms(d=20, r=3, K=10, fresh=True, N=200, tau=100, noise=0.5)
W4 = Gaussian(d=8, K=20, fresh=True, N=200, tau=20)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("prior", "env", "lazy", "expected"),
    [
        ("cycles", Subspace(), 0.3, (269_800, 500)),
        (priors.Learned(pace=10, centred=False), W3, 0, (1716, 8)),
        (priors.Hierarchical(1, 0.1), W4, 0, (176, 2)),
        ("told", W4, 0, (64, 1)),
    ],
)
def test_transfer_regret_matches_reference_values(prior, env, lazy, expected):
    results = simulate(LinTS(prior=prior, lazy=lazy), env, seeds=128 if env is W4 else 32)
    assert_mean(results.regret, *expected)


@pytest.mark.slow
def test_float32_agrees_with_float64_at_the_longest_horizon():
    policy = LinTS(prior="learned", lazy=1)
    env = Subspace(d=5, r=2, N=1e12, tau=30)
    runs = [simulate(policy, env, seeds=128, dtype=dtype) for dtype in ("float32", "float64")]
    assert_same_distribution(*(run.regret for run in runs))


@pytest.mark.slow
def test_tracking_has_less_regret_than_learned_across_switches():
    env = Switching(d=10, r=2, N=2000, noise=0.3, tau=200, contexts=3)
    learned, tracking = (
        simulate(LinTS(prior=prior, lazy=1), env, seeds=8) for prior in ("learned", "tracking")
    )
    difference = learned.regret - tracking.regret
    assert difference.mean() > 4 * compute_standard_error(difference)


@pytest.mark.parametrize("name", ["learned", "tracking"])
def test_the_covariance_stays_positive_and_finite_over_ten_thousand_tasks(name):
    prior = LinTS(prior=name).prior.bind(Problem(3, 1, 1e12))
    axes = jnp.linalg.qr(jax.random.normal(jax.random.key(0), (3, 3)))[0]

    def run_task(state, key):
        posterior = Posterior.init(*prior.propose(state, key))
        for action, reward in zip(
            axes, [jax.random.rademacher(key, dtype=float), 0.0, 0.0], strict=True
        ):
            posterior = posterior.update(action, reward, 1.0, 1e8)
        return prior.learn(state, posterior), None

    keys = jax.random.split(jax.random.key(1), 10_000)
    state, _ = jax.lax.scan(run_task, prior.init(keys[0]), keys)
    _, root = prior.propose(state, keys[0])
    singular_values = np.linalg.svd(np.asarray(root, float), compute_uv=False)
    assert 0.5 < singular_values[0] < 2
    assert 0 < singular_values[-1] < 1e-3


@pytest.mark.slow
def test_a_lazy_replicate_does_not_depend_on_the_others_in_its_chunk():
    policy = LinTS(prior="learned", lazy=0.2)
    env = Subspace(d=3, r=1, N=1e6, tau=4)
    small_chunk, large_chunk = (
        simulate(policy, env, seeds=count, dtype="float64").regret for count in (2, 64)
    )
    np.testing.assert_allclose(small_chunk, large_chunk[:2], rtol=1e-6)


def test_gaussian_environment_draws_tasks_from_its_task_prior():
    env = Gaussian(d=3, mean_scale=20, task_scale=5)
    env_states = jax.vmap(env.init)(jax.random.split(jax.random.key(0), 2000))
    keys = jax.random.split(jax.random.key(1), 2000)
    thetas = jax.vmap(env.begin_task, (0, None, 0))(env_states, 0, keys).theta
    means, roots = jax.vmap(env.task_prior)(env_states)
    assert_mean(np.ravel(means) ** 2, 400)
    assert_mean(np.ravel(thetas - means) ** 2, 25)
    assert_mean(np.sum(thetas**2, axis=1), env.problem.norm_max**2)
    np.testing.assert_allclose(roots[0], 5 * np.eye(3))
    assert (env.problem.r, env.problem.K, Gaussian(fresh=True).problem.K) == (3, None, 20)


class PullIgnoringPrior(priors.Prior):
    """A faulty prior that counts calls of `step` instead of pulls."""

    def init(self, key):
        return jnp.ones(())

    def propose(self, state, key):
        return jnp.zeros(self.problem.d), jnp.eye(self.problem.d) * state**-0.1

    def step(self, state, action, reward, pulls):
        return state + 1


@pytest.mark.slow
def test_check_prior_detects_a_step_that_ignores_pulls():
    with pytest.raises(AssertionError, match="3 pulls at once"):
        check_prior(PullIgnoringPrior(), Arms(d=2, K=3, N=5, tau=2, fresh=True))
    check_prior(priors.Hierarchical(sampled=True), Gaussian(d=2, N=20, tau=3))


@pytest.mark.parametrize("name", registry.PRIORS)
def test_each_prior_preserves_the_structure_of_its_state(name):
    policy = LinUCB(prior=name, lazy=1)
    assert registry.get_registered_name(type(policy.prior)) == name
    repjax.testing._check_methods(policy, Gaussian(d=3, K=4))


class WrongShapePrior(priors.Prior):
    def propose(self, state, key):
        return jnp.zeros(self.problem.d), jnp.ones(self.problem.d)


class NoBasisEnv(Subspace):
    def basis(self, state):
        return None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinTS(prior="lerned"), 'prior: .*Did you mean "learned"'),
        (lambda: LinTS(prior=priors.Learned), "not a prior. Pass an instance"),
        (lambda: LinTS(prior="told", lam=1), "lam = 1 and prior"),
        (lambda: LinUCB(prior="told", in_subspace=True), "in_subspace = true and prior"),
        (lambda: LinUCB(prior="told", eps=0.1), "eps = 0.1 and prior"),
        (lambda: LinTS(lazy=-1), "lazy = -1 is too small"),
        (lambda: simulate(LinTS(lazy=0.1), W3), "lazy = 0.1 plays one arm .* fresh = true"),
        (lambda: simulate(LinTS(lazy=1e-9), Subspace(N=1e12)), "too many decisions"),
        (lambda: simulate(LinTS(lazy=1), Subspace(N=1e12, noise=0.01)), 'dtype = "float64"'),
        (lambda: simulate(LinTS(prior=WrongShapePrior()), W3), r"\(20,\) and \(20,\).* \(20, k\)"),
        (lambda: simulate(LinTS(prior="told"), NoBasisEnv()), "Told must be told a basis"),
        (lambda: simulate(LinTS(prior=priors.Cycles(rank=21)), W3), "rank = 21 is larger"),
        (lambda: simulate(LinTS(prior=priors.Hierarchical(0, 0)), W3), "both 0"),
    ],
)
def test_invalid_parameters_are_rejected_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_task_engine_rejects_a_subclass_that_overrides_step():
    class ClippingLinTS(LinTS):
        def step(self, state, observation, action, reward):
            return super().step(state, observation, action, jnp.clip(reward, -1, 1))

    with pytest.raises(ImpossibleError, match="overrides a round-by-round method"):
        simulate(ClippingLinTS(lazy=1), Subspace(), engine="tasks")


def test_v_is_the_fourth_positional_argument_of_lints():
    assert LinTS(1, False, 0, 0.5).v == 0.5
