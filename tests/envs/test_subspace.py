import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from scipy import stats

from repjax import InputError
from repjax._config.parameters import as_arrays
from repjax.envs import Subspace
from repjax.policies import RT, SeqRepL


@jax.jit
def draw_basis_and_thetas(env):
    state = env.init(jax.random.key(0))
    keys = jax.random.split(jax.random.key(1), 50_000)
    return env.basis(state), jax.vmap(lambda key: env.begin_task(state, 0, key).theta)(keys)


def draw_alphas_and_norms(**parameters):
    basis, thetas = draw_basis_and_thetas(as_arrays(Subspace(d=6, r=3, **parameters)))
    return np.asarray(thetas @ basis, float), np.linalg.norm(thetas, axis=1)


def test_default_tasks_are_uniform_on_the_subspaces_sphere():
    alphas, norms = draw_alphas_and_norms()
    np.testing.assert_allclose([norms, np.linalg.norm(alphas, axis=1)], 1, atol=1e-5)
    assert stats.kstest(alphas[:, 0], stats.uniform(-1, 2).cdf).pvalue > 1e-4  # Archimedes.


def test_norms_are_uniform_on_their_range():
    _, norms = draw_alphas_and_norms(norm_min=0.5, norm_max=2)
    assert stats.kstest(norms, stats.uniform(0.5, 1.5).cdf).pvalue > 1e-4


@pytest.mark.parametrize("condition", [4, 100])
def test_condition_is_the_ratio_of_the_variances_after_normalising(condition):
    alphas, norms = draw_alphas_and_norms(condition=condition)
    variances = condition ** -np.array([0, 0.5, 1])
    for coordinate, variance in zip(alphas.T, variances / variances.sum(), strict=True):
        assert_mean(coordinate**2, variance)
    np.testing.assert_allclose(norms, 1, atol=1e-5)


def test_off_subspace_is_each_tasks_fraction_of_squared_norm_outside_the_subspace():
    alphas, norms = draw_alphas_and_norms(off_subspace=0.2, norm_max=3)
    np.testing.assert_allclose(1 - np.sum(alphas**2, axis=1) / norms**2, 0.2, atol=1e-5)


def test_reward_is_the_inner_product_and_regret_is_the_gap():
    env = Subspace(d=2, r=1, noise=0)
    state = env.init(jax.random.key(0))._replace(theta=jnp.array([3.0, 4.0]))
    _, reward, info = env.step(state, jnp.array([0.5, 0.0]), jax.random.key(0))
    assert (reward, info.regret) == (pytest.approx(1.5), pytest.approx(3.5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Subspace(r=30), "r = 30 is larger than d = 20"),
        (lambda: Subspace(N=2.5), "N = 2.5 must be an integer"),
        (lambda: Subspace(N=1e13), "N = 10000000000000 is too large"),
        (lambda: Subspace(d=True), "d = true must be a number"),
        (lambda: Subspace(tau="9"), "without quotes"),
        (lambda: Subspace(noise=float("nan")), "noise = nan must be a finite"),
        (lambda: Subspace(noise=-1), "noise = -1 is too small. Use 0 or more"),
        (lambda: Subspace(noise_kind="gausian"), 'Did you mean "gaussian"'),
        (lambda: Subspace(norm_min=2), "norm_min = 2 is larger than norm_max = 1"),
        (lambda: Subspace(d=3, off_subspace=0.1), "but r = d = 3"),
        (lambda: SeqRepL(c1=0), "c1 = 0 is too small"),
        (lambda: SeqRepL(rank=21).bind(Subspace().problem), "rank = 21 is larger than d = 20"),
        (lambda: RT(eps=2).bind(Subspace().problem), "eps = 2 is farther"),
        (lambda: SeqRepL().init(jax.random.key(0)), "policy.bind"),
    ],
)
def test_an_invalid_value_is_reported_with_its_fix(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_equal_numbers_make_equal_environments():
    assert Subspace(N=1e4, d=np.int64(20), noise=1) == Subspace(N=10_000, d=20.0, noise=1.0)
