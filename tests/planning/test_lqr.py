import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

from repjax import InputError
from repjax.planning import fly_drone, lqr

DRONE_DYNAMICS = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[0.0], [1.0]])


def sample_problem(seed, n=4, m=2):
    """Sample a problem that is usually unstable, with a singular Q."""
    rng = np.random.default_rng(seed)
    A, B, C, D = map(rng.standard_normal, [(n, n), (n, m), (n, 2), (m, m)])
    return 0.7 * A, B, C @ C.T, D @ D.T + 0.1 * np.eye(m)


def assert_close_in_max_norm(actual, expected, tolerance):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@given(st.integers(0, 2**32 - 1), st.sampled_from([1e-6, 1, 1e6]))
def test_the_infinite_horizon_solution_matches_scipy(seed, weight):
    A, B, Q, R = sample_problem(seed)
    P = solve_discrete_are(A, B, weight * Q, R)
    actual = lqr(A, B, weight * Q, R)
    assert_close_in_max_norm(actual.P, P, 1e-6)
    assert_close_in_max_norm(actual.K, np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), 1e-6)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_traced_batch_in_float32_matches_scipy_or_is_nan():
    A, B, Q, R = map(np.array, zip(*map(sample_problem, range(200)), strict=True))
    exact_solutions = [solve_discrete_are(*problem) for problem in zip(A, B, Q, R, strict=True)]
    Q[0, 0, 1] += 1
    Q[1] = -Q[1]
    R[2] = -R[2]
    A[3, 0, 0] = np.nan
    A[4] = 2 * np.eye(4)
    B[4] = 0
    A[5] = np.diag([1, 0.5, 0.5, 0.5])
    Q[5] = np.diag([0, 1, 1, 1])
    actual = jax.device_get(jax.jit(jax.vmap(lqr))(A, B, Q, R))
    assert np.isnan(actual.P[:6]).all() and np.isnan(actual.K[:6]).all()
    for P, expected in zip(actual.P[6:], exact_solutions[6:], strict=True):
        assert_close_in_max_norm(P, expected, np.finfo("float32").eps ** 0.5)


def test_an_unstable_mode_with_zero_cost_is_stabilised():
    P, K = lqr(2, 1, 0, 1)
    assert_allclose(P, [[3]])
    assert_allclose(K, [[1.5]])
    assert_allclose(jax.jit(lambda: lqr(2, 1, 0, 1).P)(), [[3]])
    assert lqr(0.5, 1, 0, 1).P == 0
    assert not jax.config.jax_enable_x64


def test_asymmetry_from_rounding_is_accepted_and_larger_asymmetry_is_rejected():
    Q = np.array([[2, 1], [1, 2]])
    regulator = lqr(*DRONE_DYNAMICS, Q + np.array([[0, 1e-7], [0, 0]]), 1)
    assert_close_in_max_norm(regulator.P, solve_discrete_are(*DRONE_DYNAMICS, Q, 1), 1e-6)
    with pytest.raises(InputError, match=r"Q is not symmetric: Q\[0, 1\] = 1, but Q\[1, 0\] = 0"):
        lqr(*DRONE_DYNAMICS, [[2, 1], [0, 2]], 1)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ((2, 0, 1, 1), "not stabilisable.* 2"),
        ((np.diag([1, 0.5]), [0, 1], np.eye(2), 1), "not stabilisable.* 1"),
        ((1, 1, 0, 1), "detectability"),
        ((*DRONE_DYNAMICS, np.diag([0, 1]), 1), "detectability"),
        (([[0, 1], [-1, 0]], [0, 1], np.zeros((2, 2)), 1), "detectability"),
        ((1, 1, -1, 1), "Q has the eigenvalue -1"),
        ((1, 1, 1, 0), "R has the eigenvalue 0"),
        ((np.nan, 1, 1, 1), "A = nan"),
        (([[1, 2]], 1, 1, 1), r"A has shape \(1, 2\)"),
        ((np.eye(2), [[0, 1]], np.eye(2), 1), r"B has shape \(1, 2\)"),
        ((*DRONE_DYNAMICS, 1, 1), r"Q has shape \(\)"),
        ((1, 1, 1, 1, 0), "horizon = 0"),
        ((10, 0, 1, 1, 30), "overflows float32"),
    ],
)
def test_an_invalid_or_unsolvable_problem_is_rejected(problem, message):
    with pytest.raises(InputError, match=message):
        lqr(*problem)


def solve_quadratic_program(A, B, Q, R, terminal, horizon, x):
    """Return the optimal inputs and their cost, from one quadratic programme over all steps."""
    m = B.shape[1]
    state = np.hstack([x[:, None], np.zeros((len(A), horizon * m))])
    quadratic_form = 0
    for u in np.eye(1 + horizon * m)[1:].reshape(horizon, m, -1):
        quadratic_form = quadratic_form + state.T @ Q @ state + u.T @ R @ u
        state = A @ state + B @ u
    quadratic_form = quadratic_form + state.T @ terminal @ state
    inputs = -np.linalg.solve(quadratic_form[1:, 1:], quadratic_form[1:, 0])
    return inputs.reshape(horizon, m), quadratic_form[0, 0] + quadratic_form[0, 1:] @ inputs


@given(st.integers(0, 2**32 - 1))
def test_a_finite_horizon_solves_the_quadratic_programme(seed):
    A, B, Q, R = sample_problem(seed)
    x = np.arange(4.0)
    inputs, cost = solve_quadratic_program(A, B, Q, R, np.eye(4), 5, x)
    P, K = jax.device_get(lqr(A, B, Q, R, 5, terminal=np.eye(4)))
    assert_allclose(x @ P[0] @ x, cost, rtol=1e-4)
    for gain, u in zip(K, inputs, strict=True):
        assert_allclose(-gain @ x, u, atol=1e-4 * np.abs(inputs).max())
        x = A @ x + B @ u


def test_the_drone_reaches_its_target_at_minimum_cost():
    flight = jax.device_get(fly_drone(10, 30, start=(1, -2), mass=2, gamma=3))
    A = DRONE_DYNAMICS[0]
    B = DRONE_DYNAMICS[1] / 2
    Q = np.diag([1, 0])
    forces, cost = solve_quadratic_program(A, B, Q, 3 * np.eye(1), 0 * Q, 30, np.array([-9, -2]))
    assert_close_in_max_norm(flight.forces, forces[:, 0], 1e-5)
    assert_allclose(flight.cost, cost, rtol=1e-5)
    assert_allclose(np.diff(flight.positions), flight.velocities[:-1], atol=1e-5)
    assert_allclose([flight.positions[0], flight.positions[-1]], [1, 10], atol=1e-3)
    with pytest.raises(InputError, match="mass = 0"):
        fly_drone(10, 30, mass=0)


@pytest.mark.slow
def test_the_gradient_of_the_flight_cost_in_gamma_is_the_sum_of_squared_forces():
    def compute_cost_and_effort(gamma, mass):
        flight = fly_drone(10, 30, mass=mass, gamma=gamma)
        return flight.cost, jnp.sum(flight.forces**2)

    gradient_fn = jax.jit(jax.vmap(jax.grad(compute_cost_and_effort, has_aux=True)))
    gradients, effort = gradient_fn(np.r_[1.0, 5], np.r_[2.0, -2])
    assert_allclose(gradients[0], effort[0], rtol=1e-4)
    assert np.isnan(effort[1])
