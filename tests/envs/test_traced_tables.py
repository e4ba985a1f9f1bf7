"""`jax.grad` and `jax.vmap` over an environment's arrays are correct, or raise an InputError."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from repjax import InputError, rollout
from repjax.envs import Dataset, Drifting, Labelled, Ratings
from repjax.policies import LinUCB, Oracle, PhasedElimination, Random
from repjax.protocols import Policy

THETA = np.array([[0.6, 0.8]], "float32")
ARMS = np.array([[1.0, 0], [0, 1], [-0.5, 0.5]], "float32")
ENVIRONMENTS = {
    "tasks": lambda rows, **parameters: Dataset(tasks=rows, N=10, **parameters),
    "path": lambda rows, **parameters: Drifting(path=rows, N=10, **parameters),
}


class FirstAxisPolicy(Policy):
    def init(self, key):
        return None

    def act(self, state, observation, key):
        return jnp.eye(self.problem.d)[0]


def compute_regret(policy, env, engine="rounds"):
    return rollout(policy, env, jax.random.key(0), engine=engine).regret


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_gradient_and_vmap_match_the_closed_form(name):
    """The regret is 10·(‖θ‖ − θ₁), so its gradient is 10·(θ/‖θ‖ − e₁)."""
    scales = np.array([1, 1e-3, 1e3], "float32")
    differentiate = jax.value_and_grad(
        lambda rows: compute_regret(FirstAxisPolicy(), ENVIRONMENTS[name](rows))
    )
    regrets, gradients = jax.jit(jax.vmap(differentiate))(scales[:, None, None] * THETA)
    np.testing.assert_allclose(regrets, 4 * scales, rtol=1e-5)
    np.testing.assert_allclose(gradients, [[[-4, 8]]] * 3, rtol=1e-5)


def test_derived_values_are_equal_when_traced():
    rows = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
    rows[1] = rows[2] = 0

    def derive_values(rows):
        parameters = {"r": 2, "columns": [4, 1, 2]}
        dataset = Dataset(tasks=rows, **parameters)
        drifting = Drifting(path=list(rows), **parameters)
        norms = dataset.problem.norm_min, dataset.problem.norm_max
        return *norms, dataset.spectrum, dataset._basis, drifting.path_length

    for actual, expected in zip(jax.jit(derive_values)(rows), derive_values(rows), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_gradient_through_the_basis_matches_a_finite_difference():
    rng = np.random.default_rng(0)
    tasks, direction = rng.normal(size=(2, 3, 5))

    @jax.jit
    def compute_loss(tasks):
        return compute_regret(Oracle(), Dataset(tasks=tasks, r=2, N=50, noise=0.1))

    with jax.enable_x64():
        step = 1e-6 * direction
        expected = (compute_loss(tasks + step) - compute_loss(tasks - step)) / 2e-6
        actual = np.sum(jax.grad(compute_loss)(tasks) * direction)
        assert actual == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow
def test_vmap_over_arms_equals_separate_runs():
    def compute_loss(arms):
        return compute_regret(LinUCB(), Dataset(tasks=THETA, arms=arms, N=10))

    batch = np.stack([ARMS, 3 * ARMS[::-1]])
    expected = [compute_loss(arms) for arms in batch]
    np.testing.assert_allclose(jax.jit(jax.vmap(compute_loss))(batch), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("policy", "engine"), [(Random(), "rounds"), (PhasedElimination(), "auto")], ids=range(2)
)
def test_a_derivative_in_arms_is_rejected(policy, engine):
    def compute_loss(arms):
        return compute_regret(policy, Dataset(tasks=THETA, arms=arms, N=10), engine)

    with pytest.raises(InputError, match="would not be that of the mean regret"):
        jax.jit(jax.jacfwd(compute_loss))(ARMS)


@pytest.mark.parametrize(
    ("construct_env", "message"),
    [
        (lambda x: Labelled(x, labels=[0, 1, 0]), "features is traced"),
        (lambda x: Labelled(ARMS, labels=x[:, 0]), "labels is traced"),
        (lambda x: Ratings(x, columns=[1, 2]), "ratings is traced"),
        (lambda x: Ratings("ratings.csv", min_rating=x[0, 0]), "min_rating is traced"),
        (lambda x: Dataset(tasks=x[0]), r"tasks has shape \(2,\)"),
        (lambda x: Dataset(tasks=x, r=3), "r = 3 is larger than d = 2"),
        (lambda x: Dataset(tasks=[x[0], x[0, :1]]), "equal length"),
        (lambda x: Drifting(path=x, lines=[2]), "lines has no effect"),
    ],
)
def test_invalid_traced_input_is_rejected(construct_env, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(construct_env, ARMS)
