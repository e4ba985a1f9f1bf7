"""Each patch of JAX takes effect, and leaves code without repjax's marks or keys unaffected."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import random_gamma_p
from jax.interpreters import ad, mlir
from scipy import stats

from repjax._xla.keys import make_replicate_key
from repjax._xla.loops import bounded_fori_loop, bounded_while_loop

SEED_COUNT = 77


def raise_to_power(x, exponent, max_steps):
    return bounded_fori_loop(exponent, lambda _, product: product * x, 1.0, max_steps)


@pytest.mark.parametrize("max_steps", [5, 100], ids=["flat_scan", "nested_scan"])
def test_a_marked_loop_has_a_gradient_in_reverse_mode(max_steps):
    compute_gradient = jax.jit(jax.grad(partial(raise_to_power, max_steps=max_steps)))
    assert compute_gradient(2.0, 3) == 3 * 2.0**2


def test_a_marked_loop_stays_a_while_loop_unless_it_is_differentiated():
    jaxpr = jax.make_jaxpr(partial(raise_to_power, max_steps=5))(2.0, 3)
    assert [equation.primitive for equation in jaxpr.eqns] == [lax.while_p]


@pytest.mark.parametrize(
    "run_loop",
    [lax.while_loop, lambda *arguments: bounded_while_loop(*arguments, None)],
    ids=["jax", "unbounded"],
)
def test_an_unmarked_loop_keeps_the_derivatives_of_jax(run_loop):
    def double_until_ten(x):
        return run_loop(lambda y: y < 10, lambda y: 2 * y, x)

    def compute_jvp(x):
        return jax.jvp(double_until_ten, (x,), (1.0,))

    assert compute_jvp(3.0) == (12, 4)
    assert lax.while_p in [equation.primitive for equation in jax.make_jaxpr(compute_jvp)(3.0).eqns]
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(double_until_ten)(3.0)


def test_only_the_jvp_rule_of_while_is_replaced():
    def is_from_repjax(rule):
        function = getattr(rule, "func", rule)
        return getattr(function, "__module__", "").startswith("repjax")

    patched_primitives = [
        primitive
        for primitive, rule in ad.primitive_jvps.items()
        if is_from_repjax(rule) and not primitive.name.startswith("repjax_")
    ]
    assert patched_primitives == [lax.while_p]


def lower_over_seeds(sample, make_key, platform):
    sample_batch = jax.jit(jax.vmap(lambda index: sample(make_key(index))))
    traced = sample_batch.trace(np.arange(SEED_COUNT))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def sample_gamma(key):
    return jax.random.gamma(key, 2.0, (3,))


@pytest.mark.parametrize(
    ("sample", "platform"),
    [
        (sample_gamma, "cpu"),
        (sample_gamma, "cuda"),
        (lambda key: jax.random.beta(key, 2.0, 3.0, (3,)), "cuda"),
        (lambda key: jax.random.t(key, 4.0, (3,)), "cuda"),
        (lambda key: jax.random.dirichlet(key, jnp.ones(3)), "cuda"),
    ],
)
def test_gamma_variates_from_repjax_keys_are_vectorised(sample, platform):
    text = lower_over_seeds(sample, partial(make_replicate_key, 0), platform)
    # A loop over elements would write each variate into the result, and have a scalar condition.
    assert "dynamic_update_slice" not in text
    assert f"tensor<{3 * SEED_COUNT}xi1>" in text


def test_gamma_variates_from_repjax_keys_have_the_gamma_distribution():
    def sample_pair(index):
        return jax.random.gamma(make_replicate_key(0, index), 0.7, (2,))

    samples = jax.jit(jax.vmap(sample_pair))(np.arange(2000))
    assert stats.kstest(np.ravel(samples), stats.gamma(0.7).cdf).pvalue > 1e-4


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_gamma_variates_from_jax_keys_keep_the_lowering_of_jax(implementation, monkeypatch):
    def lower_gamma():
        make_key = partial(jax.random.key, impl=implementation)
        return lower_over_seeds(sample_gamma, make_key, "cuda")

    patched_text = lower_gamma()
    # Without the platform's entry, JAX uses its platform-independent rule, which is not patched.
    monkeypatch.delitem(mlir._platform_specific_lowerings["cuda"], random_gamma_p)
    assert lower_gamma() == patched_text
