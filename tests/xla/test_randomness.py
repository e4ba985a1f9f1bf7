import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from jax.extend.random import threefry2x32_p
from scipy import stats

from repjax._xla.keys import KeyStreams, make_replicate_key, wrap_key_data
from repjax._xla.normal import sample_normal
from repjax._xla.threefry import hash_threefry
from repjax.protocols import noise

FOUR_SIGMA = 2 * stats.norm.sf(4)


def test_hash_threefry_equals_the_jax_primitive():
    first, second, counter = np.random.default_rng(0).integers(2**32, size=(3, 999), dtype="uint32")
    expected = threefry2x32_p.bind(first, second, 0 * counter, counter)
    np.testing.assert_array_equal(jax.jit(hash_threefry)(first, second, counter), expected)


def test_a_replicates_key_has_the_data_that_jax_derives():
    seed = np.uint32(2**32 - 1)
    replicates = jnp.arange(7, dtype="uint32")
    actual = jax.vmap(lambda i: make_replicate_key(seed, i))(replicates)
    expected = jax.vmap(lambda i: jax.random.fold_in(jax.random.key(seed), i))(replicates)
    np.testing.assert_array_equal(jax.random.key_data(actual), jax.random.key_data(expected))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sample_normal_equals_jax_random_normal_for_jax_keys(dtype):
    with jax.enable_x64(dtype == "float64"):
        key = jax.random.key(3)
        actual = sample_normal(key, (2, 5))
        expected = jax.random.normal(key, (2, 5))
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.optimised
def test_normal_draws_equal_the_box_muller_transform_of_the_hash():
    data = np.array([5, 7], "uint32")
    count = 100_000
    words = threefry2x32_p.bind(*data, np.zeros(count, "uint32"), np.arange(count, dtype="uint32"))
    high, low = map(np.asarray, words)
    radius = np.sqrt(-2 * np.log((high // 2 + 0.5) / 2**31))
    angle = (low.view("int32") + 0.5) * np.pi / 2**32
    expected = radius * [(1 - 2.0 * (high % 2)) * np.cos(angle), np.sin(angle)]
    actual = jax.jit(sample_normal, static_argnums=1)(wrap_key_data(data), (2, count))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_draws_are_normal_into_their_tails_and_independent(dtype):
    with jax.enable_x64(dtype == "float64"):
        keys = jax.random.split(make_replicate_key(0, 0), 10**6)
        draws = np.asarray(jax.jit(jax.vmap(lambda key: sample_normal(key, (3,))))(keys))
    assert draws.dtype == dtype
    bin_edges = np.linspace(-4.5, 4.5, 37)
    expected = np.diff(stats.norm.cdf(bin_edges), prepend=0, append=1) * draws.size
    observed = np.bincount(np.searchsorted(bin_edges, draws.ravel()), minlength=bin_edges.size + 1)
    assert stats.chisquare(observed, expected).pvalue > FOUR_SIGMA
    for power, mean in (1, 0), (2, 1):  # Columns 0 and 2 come from one hash.
        assert_mean((draws[:, 0] * draws[:, 2]).astype(float) ** power, mean)


@pytest.mark.slow
@pytest.mark.parametrize("make_root_key", [lambda i: make_replicate_key(0, i), jax.random.key])
def test_neighbouring_seeds_streams_tasks_and_subkeys_share_no_key_and_no_correlation(
    make_root_key,
):
    def derive_seed_keys(seed):
        def derive_task_keys(stream, task):
            return jax.random.split(jax.random.fold_in(stream, task), 4)

        streams = jnp.stack(KeyStreams.from_key(make_root_key(seed)))
        over_tasks = jax.vmap(derive_task_keys, (None, 0))
        return jax.vmap(over_tasks, (0, None))(streams, jnp.arange(128))

    def sample_uniform(key, shape):
        return 12**0.5 * (jax.random.uniform(key, shape) - 0.5)

    keys = jax.jit(jax.vmap(derive_seed_keys))(jnp.arange(256, dtype="uint32"))
    data = np.array(jax.random.key_data(keys), order="C").view("uint64")
    assert np.unique(data).size == keys.size
    for draw in sample_normal, sample_uniform:
        samples = jax.jit(jax.vmap(lambda key, draw=draw: draw(key, ())))(keys.ravel())
        draws = np.asarray(samples, float).reshape(keys.shape)
        for axis in range(draws.ndim):
            sequence = np.moveaxis(draws, axis, 0)
            for lag in 1, 2:
                assert_mean(sequence[lag:] * sequence[:-lag], 0)
                assert_mean((sequence[lag:] ** 2 - 1) * (sequence[:-lag] ** 2 - 1), 0)


def test_a_long_chain_of_splits_gives_uniform_uncorrelated_draws():
    def split_and_draw(key, _):
        key, subkey = jax.random.split(key)
        return key, jax.random.uniform(subkey)

    _, samples = jax.lax.scan(split_and_draw, make_replicate_key(0, 0), length=200_000)
    draws = np.asarray(samples, float)
    assert stats.kstest(draws, "uniform").pvalue > FOUR_SIGMA
    assert_mean((draws[1:] - 0.5) * (draws[:-1] - 0.5), 0)


@pytest.mark.parametrize(
    ("kind", "kurtosis"), [("gaussian", 3), ("rademacher", 1), ("uniform", 1.8)]
)
def test_each_noise_has_variance_one_and_the_expected_kurtosis(kind, kurtosis):
    keys = jax.random.split(jax.random.key(0), 100_000)
    draws = np.asarray(jax.vmap(lambda key: noise.sample_noise(kind, key))(keys), float)
    assert_mean(draws, 0)
    assert_mean(draws**2, 1)
    assert_mean(draws**4, kurtosis)


sample_sign_sums = jax.jit(
    lambda n: noise.sample_noise_sums("rademacher", jax.random.key(1), jnp.full(400_000, n))
)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 7, 32, 33, 64, 65, 66, 1001, 10**6, 10**9, 10**12])
def test_sums_of_signs_are_binomial_in_float32(n):
    heads = (np.asarray(sample_sign_sums(float(n)), float) + n) / 2
    assert np.all(heads == np.round(heads))
    bin_edges = np.unique(np.floor(n / 2 + np.linspace(-3.5, 3.5, 41) * n**0.5 / 2))
    bin_edges = bin_edges[(bin_edges >= 0) & (bin_edges < n)]
    expected = np.diff(stats.binom.cdf(bin_edges, n, 0.5), prepend=0, append=1) * heads.size
    observed = np.bincount(np.searchsorted(bin_edges, heads), minlength=bin_edges.size + 1)
    assert stats.chisquare(observed, expected).pvalue > FOUR_SIGMA


def test_no_pulls_sum_to_zero_and_nan_pulls_to_nan():
    sums = jax.jit(noise.sample_noise_sums, static_argnums=0)(
        "rademacher", jax.random.key(1), np.repeat([0, np.nan], 500)
    )
    np.testing.assert_array_equal(sums, np.repeat([0, np.nan], 500))
