"""Outside `jit`, a call compiles only the first time, and gives the results of a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom import create_builtin_policy
from test_streams import CASES

from repjax import decisions, linalg
from repjax._config import registry
from repjax._xla.eager import jit_if_eager
from repjax.posterior import Gaussian
from repjax.protocols import when, when_rare
from repjax.protocols.arrival import bind_for_problem

MATRIX = jnp.asarray(np.cos(np.arange(12.0) ** 2).reshape(4, 3))
KEY = jax.random.key(0)


def count_compilations(function):
    events = []

    def record_event(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        function()
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    return sum(event.endswith("jaxpr_to_mlir_module_duration") for event in events)


def test_the_counter_detects_a_loop_with_a_new_closure():
    def run_loop():
        return jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, 0)

    run_loop()
    assert count_compilations(run_loop) == 1


def update_past_a_flush():
    posterior = Gaussian.init(jnp.zeros(3), jnp.eye(3))
    for index in range(34):
        posterior = posterior.update(MATRIX[index % 4], 0.1 * index)
    return posterior.mean, posterior.width(MATRIX), posterior.sample(KEY)


KERNEL_CALLS = {
    "Gaussian": update_past_a_flush,
    "when": lambda: when(MATRIX[0, 0] > 0, lambda x: 2 * x, MATRIX),
    "when_rare": lambda: when_rare(MATRIX[0, 0] < 0, lambda x: 2 * x, MATRIX),
    "least_squares": lambda: linalg.least_squares(MATRIX, MATRIX[:, 0]),
    "top_eigenvectors": lambda: linalg.top_eigenvectors(MATRIX @ MATRIX.T, 1, jnp.eye(4, 1)),
    "haar": lambda: linalg.haar(KEY, 4, 2),
    "farthest": lambda: decisions.farthest_in_ellipsoid(MATRIX[:, 0], MATRIX),
    "inverse_gap_weights": lambda: decisions.inverse_gap_weights(MATRIX[:, 0], 3.0),
    "optimal_design": lambda: decisions.optimal_design(MATRIX),
    "directions": lambda: decisions.optimal_design(MATRIX, MATRIX[:2]),
    "compute_whitener": lambda: linalg.compute_whitener(MATRIX, MATRIX[:, 0] ** 2),
    "best_arm": lambda: decisions.best_arm(KEY, MATRIX, MATRIX[:, 0]),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("Gaussian", "when") else pytest.mark.slow)
        for name in KERNEL_CALLS
    ],
)
def test_a_kernel_compiles_once(name):
    KERNEL_CALLS[name]()
    assert count_compilations(KERNEL_CALLS[name]) == 0


def test_eager_updates_give_the_ridge_estimate():
    actions = np.asarray(MATRIX)[np.arange(34) % 4]
    expected = np.linalg.solve(np.eye(3) + actions.T @ actions, actions.T @ (0.1 * np.arange(34)))
    np.testing.assert_allclose(update_past_a_flush()[0], expected, rtol=1e-4)


def test_the_decorator_adds_nothing_to_a_traced_program():
    def double_value(x):
        return 2 * x

    decorated = jit_if_eager()(double_value)
    assert str(jax.make_jaxpr(decorated)(MATRIX)) == str(jax.make_jaxpr(double_value)(MATRIX))


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.POLICIES)
def test_a_policy_compiles_once_in_a_python_loop(name):
    env = CASES[name]
    shared_state = env.begin_context(env.init(KEY), jnp.int32(0), KEY)
    policy = bind_for_problem(create_builtin_policy(name), env.problem)
    policy = policy._with_arms(env._get_fixed_arms(shared_state))
    initial_state = policy.init(KEY)
    if policy.told:
        initial_state = policy.tell(initial_state, env.basis(shared_state), KEY)
    observation = env.observe(env.begin_task(shared_state, jnp.int32(0), KEY))

    def play_two_tasks():
        state = initial_state
        for _ in range(2):
            state = policy.begin_task(state, KEY)
            for _ in range(8):
                action = policy.act(state, observation, KEY)
                state = policy.step(state, observation, action, action.sum(axis=-1))
            state = policy.end_task(state, KEY)

    play_two_tasks()
    assert count_compilations(play_two_tasks) == 0
