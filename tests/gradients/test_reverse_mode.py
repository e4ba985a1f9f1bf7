"""`jax.grad` through a run, through custom components, and through the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean, compute_standard_error
from hypothesis import given
from hypothesis import strategies as st

import repjax
from repjax import decisions, linalg
from repjax.envs import Arms, Arrivals, Parallel, Subspace, Switching
from repjax.policies import LinTS, LinUCB, SeqRepL
from repjax.posterior import Gaussian
from repjax.protocols import LinearEnvironment, Policy, Wrapper, when

KEY = jax.random.key(0)
slow = pytest.mark.slow
SIZES = {"d": 3, "r": 2, "N": 40, "tau": 3}


def compute_regret(policy, env, key=KEY, **options):
    return repjax.rollout(policy, env, key, **options).regret


def compute_central_difference(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    gradients = [(function(x + h) - function(x - h)) / (2 * step) for h in steps]
    return np.reshape(gradients, x.shape)


class FixedMeanPrior(repjax.priors.Prior):
    mean: jax.Array

    def propose(self, state, key):
        return self.mean, jnp.eye(3)


class GradientDescentBelief(repjax.beliefs.Belief):
    rate: float

    def start(self, mean, root):
        return mean, root, jnp.int32(0)

    def step(self, state, action, reward):
        mean, root, t = state
        root = when(t % 3 == 0, lambda root: root * (1 - self.rate), root)
        return mean + self.rate * (reward - action @ mean) * action, root, t + 1

    def read(self, state):
        return state[:2]


class ShiftedTasks(LinearEnvironment):
    shift: float = 0.0

    def draw_task(self, context, index, key):
        return jax.random.normal(key, (self.d,)) + self.shift


def make_custom_components(x, wrap_env=lambda env: env):
    policy = LinTS(prior=FixedMeanPrior(x[:3]), belief=GradientDescentBelief(x[3]))
    return policy, wrap_env(ShiftedTasks(**SIZES, shift=x[4]))


SETTINGS = {
    "custom components": make_custom_components,
    "many tasks": lambda x: (LinTS(v=x[0]), Subspace(d=2, r=2, N=2, tau=70, noise=x[1])),
    "many rounds": lambda x: (LinTS(v=x[0]), Subspace(d=2, r=2, N=2100, tau=1, noise=x[1])),
    "contexts": lambda x: (LinTS(v=x[0], prior="told"), Switching(d=4, r=2, N=5, lengths=(2, 1))),
    "parallel": lambda x: make_custom_components(x, Parallel),
    "arrivals": lambda x: make_custom_components(x, Arrivals),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "custom components" else slow) for n in SETTINGS]
)
def test_the_gradient_of_the_mean_over_seeds_matches_finite_differences(name, x64):
    def compute_mean_regret(x):
        keys = jax.random.split(KEY)
        return jax.vmap(lambda key: compute_regret(*SETTINGS[name](x), key))(keys).mean()

    x = np.array([0.7, 0.4, -0.2, 0.1, 0.3])
    jitted_mean_regret = jax.jit(compute_mean_regret)
    value, gradient = jax.jit(jax.value_and_grad(compute_mean_regret))(x)
    np.testing.assert_allclose(value, jitted_mean_regret(x), rtol=1e-10)
    np.testing.assert_allclose(
        gradient, compute_central_difference(jitted_mean_regret, x), rtol=1e-4
    )
    assert abs(gradient[0]) > 0.01


@slow
def test_the_task_engine_supports_forward_mode_and_rejects_reverse_mode(x64):
    def compute_loss(x):
        env = Subspace(d=4, r=2, N=400, tau=8, noise=x[0], norm_max=1 + x[1])
        return compute_regret(SeqRepL(), env)

    x = np.array([0.7, 0.4])
    expected = compute_central_difference(jax.jit(compute_loss), x)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(compute_loss))(x), expected, rtol=1e-4)
    with pytest.raises(repjax.InputError, match='engine="rounds"'):
        jax.grad(compute_loss)(x)


@slow
@pytest.mark.optimised
@pytest.mark.parametrize("parameter", ["N", "tau"])
def test_memory_grows_as_the_square_root_of_the_round_count(parameter):
    def measure_temporary_bytes(size):
        env = Subspace(**{"d": 8, "N": 32, "tau": 1} | {parameter: size})
        gradient = jax.jit(jax.grad(lambda v: compute_regret(LinTS(v=v), env)))
        return gradient.lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(10**6) < 11 * measure_temporary_bytes(10**4)


@slow
@pytest.mark.optimised
def test_linucb_on_the_ball_has_the_gradient_of_its_mean():
    """Its first rounds tie, in every direction that it has not played."""
    env = Subspace(d=3, r=3, N=50, tau=1)
    keys = jax.random.split(KEY, 4096)
    seed_gradient = jax.grad(lambda beta, key: compute_regret(LinUCB(beta=beta), env, key))
    gradient = jax.vmap(seed_gradient, (None, 0))
    gradients = jax.jit(gradient)(3.0, keys)
    assert compute_standard_error(gradients) < 0.3
    assert_mean(gradients, 0.8, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_stop_gradient_disables_the_guard_on_a_click(transform):
    class StoppingGradient(Wrapper):
        def step(self, state, observation, action, reward):
            return super().step(state, observation, action, jax.lax.stop_gradient(reward))

    env = Subspace(d=3, r=3, N=5, tau=1, rewards="clicks", norm_min=3, norm_max=3)
    with pytest.raises(repjax.InputError, match=r"a click.*stop_gradient"):
        transform(lambda v: compute_regret(LinTS(v=v), env))(0.3)
    compute_loss = jax.jit(lambda v: compute_regret(StoppingGradient(LinTS(v=v)), env))
    expected = compute_central_difference(compute_loss, np.array(0.3), 1e-3)
    assert transform(compute_loss)(0.3) == pytest.approx(expected, abs=0.01)


@slow
@pytest.mark.optimised
def test_a_diagnostic_gives_a_score_function_estimator_on_arms():
    class Softmax(Policy):
        inverse_temperature: float

        def init(self, key):
            return jnp.zeros(3), jnp.zeros(())

        def act(self, state, arms, key):
            reward_sums, _ = state
            gumbel_noise = jax.random.gumbel(key, (len(arms),))
            scores = self.inverse_temperature * arms @ reward_sums + gumbel_noise
            return jax.lax.stop_gradient(decisions.best_arm(key, arms, scores))

        def step(self, state, arms, action, reward):
            reward_sums, log_probability_sum = state
            weights = self.inverse_temperature * reward_sums
            log_probability = action @ weights - jax.nn.logsumexp(arms @ weights)
            return reward_sums + reward * action, log_probability_sum + log_probability

        def diagnostics(self, state):
            _, log_probability_sum = state
            return {"log_probability": log_probability_sum}

    def run_seed(inverse_temperature, key):
        result = repjax.rollout(Softmax(inverse_temperature), Arms(d=3, K=5, N=10, noise=0.3), key)
        return result.diagnostics["log_probability"][0], result.regret

    keys = jax.random.split(KEY, 40_000)
    gradient_with_regret = jax.jit(jax.vmap(jax.grad(run_seed, has_aux=True), (None, 0)))
    scores, regrets = gradient_with_regret(1.0, keys)
    _, upper_regrets = gradient_with_regret(1.05, keys)
    _, lower_regrets = gradient_with_regret(0.95, keys)
    differences = (upper_regrets - lower_regrets) / 0.1
    assert differences.mean() < -10 * compute_standard_error(differences)
    assert_mean((regrets - regrets.mean()) * scores - differences, 0)


@slow
def test_at_equal_norms_the_gradient_is_that_of_a_narrow_range(x64):
    def compute_loss(norm_max):
        return compute_regret(repjax.policies.Random(), Subspace(**SIZES, norm_max=norm_max))

    assert jax.grad(compute_loss)(1.0) == pytest.approx(compute_loss(1.0) / 2)


def test_a_gaussian_has_the_gradients_of_ridge_regression(x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70, 3))
    y = rng.normal(size=70)

    def compute_online(X, y, lam):
        start = Gaussian.init(jnp.zeros(3), jnp.eye(3) / jnp.sqrt(lam))
        last = jax.lax.scan(lambda state, row: (state.update(*row), None), start, (X, y))[0]
        return last.mean[0] + last.width(jnp.ones(3)) + last.information

    def compute_closed_form(X, y, lam):
        V = lam * jnp.eye(3) + X.T @ X
        ones = jnp.ones(3)
        width = jnp.sqrt(ones @ jnp.linalg.solve(V, ones))
        return jnp.linalg.solve(V, X.T @ y)[0] + width + jnp.linalg.slogdet(V / lam)[1]

    actual_gradients = jax.jit(jax.grad(compute_online, (0, 1, 2)))(X, y, 2.0)
    expected_gradients = jax.jit(jax.grad(compute_closed_form, (0, 1, 2)))(X, y, 2.0)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


KERNELS = {
    "ellipsoid": lambda x: decisions.farthest_in_ellipsoid(x[:, 0], x[:, 1:])[0],
    # Three eigenvalues of x @ x.T are tied at 0.
    "eigenvectors": lambda x: linalg.top_eigenvectors(x @ x.T, 2)[0].sum(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_with_a_custom_derivative_matches_finite_differences(name):
    kernel = jax.jit(KERNELS[name])
    gradient = jax.jit(jax.grad(KERNELS[name]))

    @given(st.integers(0, 10**6), st.sampled_from([1e-3, 1, 1e3]))
    def check_gradient(seed, scale):
        x = scale * np.random.default_rng(seed).normal(size=(6, 3))
        with jax.enable_x64(True):
            expected = compute_central_difference(kernel, x, 1e-6 * scale)
            np.testing.assert_allclose(gradient(x), expected, atol=1e-5 * np.abs(expected).max())

    check_gradient()


def test_a_users_while_loop_keeps_the_jvp_rule_of_jax():
    def multiply_until_ten(x):
        return jax.lax.while_loop(lambda y: y < 10, lambda y: y * x, x)

    assert jax.jacfwd(multiply_until_ten)(2.0) == 4 * 2**3


@pytest.mark.slow
def test_the_argmax_guard_applies_in_an_environment_that_indexes_by_action():
    env = repjax.planning.ContextualBandit(repjax.planning.TabularMDP([[[1], [1]]], [[0, 1]]), N=3)
    with pytest.raises(repjax.InputError, match="argmax"):
        jax.grad(lambda v: compute_regret(LinTS(v=v), env))(0.3)
