"""The custom batching rules, under a nested `vmap` and in both modes of differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from repjax._xla.branching import any_over_seeds, when, when_rare
from repjax._xla.gradient_guards import guard_gradient
from repjax._xla.keys import make_replicate_key
from repjax._xla.normal import sample_normal
from repjax._xla.rows import put_row, take_row, update_tree_row

KEY = make_replicate_key(0, 0)
RULES = {
    "take": lambda x, i: take_row(x, i),
    "put": lambda x, i: put_row(x, 2 * x[0], i),
    "when": lambda x, i: when(i > 0, jnp.sin, x),
    "rare": lambda x, i: when_rare(i > 0, lambda y: y * x[0], x),
    "any": lambda x, i: jnp.where(any_over_seeds(i > 0) & (i > 0), x, 0),
    "normal": lambda x, i: x + sample_normal(jax.random.fold_in(KEY, i), (3,)),
    "bits": lambda x, i: x + jax.random.uniform(jax.random.fold_in(KEY, i), (3,)),
    "step": lambda x, i: guard_gradient(x * i, 1.0 * i, "a step"),
    "row": lambda x, i: update_tree_row(x, i, jnp.sin),
}


@pytest.mark.parametrize("name", RULES)
def test_a_batching_rule_equals_a_python_loop_under_any_nested_vmap(name):
    rule = RULES[name]
    xs = np.arange(18, dtype="float32").reshape(2, 3, 3)
    indices = np.array([0, 2], "int32")

    @jax.jit
    def compute_variants(xs, indices):
        over_x = jax.vmap(rule, (0, None))
        over_index = jax.vmap(rule, (None, 0))
        looped = jnp.stack([jnp.stack([rule(x, i) for i in indices]) for x in xs])
        return looped, [
            jax.vmap(over_index, (0, None))(xs, indices),
            jax.vmap(over_x, (None, 0), 1)(xs, indices),
            jax.vmap(over_x, (1, None))(jnp.stack([xs, xs], 1), indices[1])[1],
            jax.jacfwd(lambda c: over_x(xs * c[0], indices[1]))(jnp.ones(2))[..., 0],
            jax.jacrev(lambda c: over_x(xs * c[0], indices[1]))(jnp.ones(2))[..., 0],
            jax.jvp(lambda xs: over_x(xs, indices[1]), (xs,), (xs,))[1],
        ]

    looped, (inner, outer, shared, forward, reverse, tangent) = compute_variants(xs, indices)
    np.testing.assert_allclose(inner, looped, rtol=1e-5)
    np.testing.assert_allclose(outer, looped, rtol=1e-5)
    np.testing.assert_allclose(shared, looped[:, 1], rtol=1e-5)
    np.testing.assert_allclose(forward, tangent, rtol=1e-5)
    np.testing.assert_allclose(reverse, tangent, rtol=1e-5)
