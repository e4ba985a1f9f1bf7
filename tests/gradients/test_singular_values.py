"""A gradient is rejected at a value where one seed's derivative is not finite."""

import jax
import numpy as np
import pytest

from repjax import InputError, rollout
from repjax.envs import Subspace, Switching
from repjax.policies import RE, LinUCB, Random

SIZES = {"d": 4, "r": 2, "N": 4, "tau": 1}


def compute_regret(off_subspace, noise=1.0):
    env = Subspace(**SIZES, off_subspace=off_subspace, noise=noise)
    return rollout(Random(), env, jax.random.key(0)).regret


def test_the_gradient_in_off_subspace_is_rejected_at_0_and_correct_at_the_suggested_value():
    value_and_grad = jax.jit(jax.value_and_grad(compute_regret))
    with pytest.raises(Exception, match=r"at off_subspace = 0,.*such as off_subspace = 0\.01"):
        jax.block_until_ready(value_and_grad(0.0))
    difference = (value_and_grad(0.011)[0] - value_and_grad(0.009)[0]) / 0.002
    assert float(value_and_grad(0.01)[1]) == pytest.approx(float(difference), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "make_run"),
    [
        ("off_subspace", 0, lambda x: (Random(), Subspace(**SIZES, off_subspace=x))),
        ("off_subspace", 1, lambda x: (Random(), Subspace(**SIZES, off_subspace=x))),
        ("kappa", 1, lambda x: (Random(), Switching(**SIZES, kappa=x))),
        ("beta", 0, lambda x: (LinUCB(beta=x), Subspace(**SIZES))),
        ("delta", 1, lambda x: (LinUCB(delta=x), Subspace(**SIZES))),
    ],
)
def test_outside_jit_a_singular_value_raises_input_error(name, value, make_run):
    with pytest.raises(InputError, match=f"no gradient in {name} at {name} = {value},"):
        jax.grad(lambda x: rollout(*make_run(x), jax.random.key(0)).regret)(float(value))


@pytest.mark.slow
def test_a_traced_off_subspace_of_0_allows_gradients_in_other_parameters():
    def compute_regret_of_re(noise, off_subspace):
        env = Subspace(d=3, r=2, N=100, tau=1, noise=noise, off_subspace=off_subspace)
        return rollout(RE(), env, jax.random.key(0)).regret

    actual = jax.jit(jax.jacfwd(compute_regret_of_re))(0.5, 0.0)
    expected = jax.jit(jax.jacfwd(lambda noise: compute_regret_of_re(noise, 0.0)))(0.5)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, equal_nan=False)
