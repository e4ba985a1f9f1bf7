import jax.numpy as jnp
import numpy as np
import pytest

from repjax import ImpossibleError, SimulationError, simulate, trace
from repjax.envs import Arms, Dataset
from repjax.protocols import HeldPolicy
from repjax.testing import check_policy


class Doubling(HeldPolicy):
    """Alternates between +1 and -1, for 1, 2, 4, … rounds. It counts decisions, and not rounds."""

    first_hold: float = 1.0

    def init(self, key):
        return {"decisions": 0.0, "reward_sum": 0.0}

    def act(self, state, observation, key):
        return jnp.where(state["decisions"] % 2 == 0, 1.0, -1.0) * jnp.eye(self.problem.d)[0]

    def hold(self, state, action):
        return jnp.ldexp(self.first_hold, jnp.int32(state["decisions"]))

    def step_held(self, state, action, reward, pulls):
        return {
            "decisions": state["decisions"] + 1,
            "reward_sum": state["reward_sum"] + pulls * reward,
        }

    def diagnostics(self, state):
        return state


def make_1d_env(N):
    return Dataset(tasks=[[1.0]], N=N, noise=0)


@pytest.mark.parametrize(("engine", "N"), [("rounds", 20), ("tasks", 20), ("tasks", 10**12)])
def test_both_engines_give_the_closed_form(engine, N):
    holds = np.diff(np.minimum(2.0 ** np.arange(50) - 1, N))
    results = simulate(Doubling(), make_1d_env(N), seeds=2, engine=engine)
    np.testing.assert_allclose(results.regret, 2 * holds[1::2].sum(), rtol=1e-6)
    np.testing.assert_allclose(results.reward_sum, holds[::2].sum() - holds[1::2].sum(), rtol=1e-5)
    assert (results.decisions == np.count_nonzero(holds)).all()


def test_a_trace_shows_the_holds_and_the_policys_own_state():
    trajectory = trace(Doubling(), make_1d_env(8), watch=lambda state: state)
    assert trajectory.action.values.ravel().tolist() == [1, -1, -1, 1, 1, 1, 1, -1]
    assert trajectory.decisions.values.ravel().tolist() == [0, 1, 1, 2, 2, 2, 2, 3]


@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_a_hold_that_is_not_a_positive_integer_is_an_error(engine):
    for first_hold in (0, 1.5, np.nan):
        policy = Doubling()
        vars(policy)["first_hold"] = float(first_hold)
        with pytest.raises(SimulationError, match="count of pulls"):
            simulate(policy, make_1d_env(20), seeds=2, engine=engine)


def test_a_custom_step_is_called_in_every_round_of_a_hold():
    class Stepping(Doubling):
        def step(self, state, observation, action, reward):
            return state | {"reward_sum": state["reward_sum"] + 1}

    results = simulate(Stepping(3), make_1d_env(20), seeds=2)
    assert results.engine == "rounds" and (results.reward_sum == 20).all()


def test_fresh_arms_are_rejected():
    with pytest.raises(ImpossibleError, match="Doubling holds an arm"):
        simulate(Doubling(), Arms(fresh=True))


@pytest.mark.slow
def test_a_held_policy_passes_check_policy():
    check_policy(Doubling())
