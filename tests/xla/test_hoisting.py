from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from repjax._xla.hoisting import hoist_loop_invariants


def run_step(carry, t):
    """It has equations of each stage, and invariant, swapped, promoted and overwritten leaves."""
    draw = jax.random.normal(jax.random.fold_in(carry["key"], t), (3,))
    scaled = draw * jnp.linalg.norm(carry["fixed"])
    updates = {
        "a": carry["b"],
        "b": carry["a"] + scaled,
        "n": carry["n"] + 0.5,
        "last": t,
        "set": 2.0,
    }
    return carry | updates, (carry["a"].sum(), scaled[0], 1.0)


@pytest.mark.parametrize(("block_size", "step_count"), [(1, 1), (8, 8), (8, 3)])
def test_a_hoisted_loop_equals_scan(block_size, step_count):
    def run_both_loops(key):
        initial_carry = {
            "key": key,
            "fixed": jax.random.normal(key, (4,)),
            "n": 0,
            "last": jnp.int32(0),
        }
        initial_carry |= {"a": jnp.zeros(3), "b": jnp.ones(3), "set": 0.0}
        loop, carry = hoist_loop_invariants(run_step, initial_carry, block_size)
        hoisted = loop.run(carry, 5, lambda n, _: n < step_count)
        scanned = jax.lax.scan(run_step, initial_carry, 5 + jnp.arange(step_count))
        return [(carry | {"key": None}, outputs) for carry, outputs in (hoisted, scanned)]

    keys = jax.random.split(jax.random.key(0), 3)
    (carry, outputs), (expected_carry, expected_outputs) = jax.jit(jax.vmap(run_both_loops))(keys)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), carry, expected_carry)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        padded = np.pad(expected, ((0, 0), (0, block_size - step_count)))
        np.testing.assert_allclose(actual, padded, atol=1e-5)


def test_invariant_and_index_only_equations_are_hoisted_out_of_the_loop():
    def run_loop(x):
        loop, carry = hoist_loop_invariants(
            lambda c, t: (c + jnp.sin(1.0 * t) * jnp.cos(x), None), 0.0, 4
        )
        return loop.run(carry, 0, lambda n, _: n < x)

    equations = jax.make_jaxpr(run_loop)(3.0).eqns
    (loop_equation,) = [equation for equation in equations if equation.primitive is jax.lax.while_p]
    assert (
        "sin" not in str(loop_equation)
        and "cos" not in str(loop_equation)
        and "add" in str(loop_equation)
    )
