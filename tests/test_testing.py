import itertools
import math

import jax
import jax.numpy as jnp
import pytest
from agreement import assert_mean
from custom import FirstAxis, NamedDiagnostics, Reexploring, SmallBallOnly, create_builtin_policy

from repjax import InputError, SimulationError, simulate
from repjax._config import registry
from repjax._xla.seeds_last import rules
from repjax.envs import Arms, Dataset
from repjax.policies import RE, LinUCB, SeqRepL
from repjax.protocols import Environment, Info, Policy, Problem, param
from repjax.protocols.environment import step_with_validation
from repjax.simulation import executables
from repjax.simulation.program_cache import ProgramCache
from repjax.testing import check_policy


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.POLICIES)
def test_builtin_policies_satisfy_the_contract(name):
    assert registry.get_registered_name(type(create_builtin_policy(name))) == name
    check_policy(create_builtin_policy(name))


@pytest.mark.slow
def test_a_custom_subclass_satisfies_the_contract():
    check_policy(Reexploring())


@pytest.mark.slow
def test_a_policy_that_rejects_the_first_default_environment_is_checked_on_another():
    check_policy(SmallBallOnly())
    with pytest.raises(AssertionError, match="outside the unit ball"):
        check_policy(SmallBallOnly(scale=2))


class ArgmaxUCB(Policy):
    """Its first choice is among arms of equal norm, so rounding decides it."""

    def init(self, key):
        return jnp.eye(self.problem.d), jnp.zeros(self.problem.d)

    def act(self, state, observation, key):
        inverse, sums = state
        widths = jnp.sqrt(jnp.sum(observation @ inverse * observation, axis=1))
        return observation[jnp.argmax(observation @ inverse @ sums + widths)]

    def step(self, state, observation, action, reward):
        inverse, sums = state
        gain = inverse @ action
        return inverse - jnp.outer(gain, gain) / (1 + action @ gain), sums + reward * action


@pytest.mark.slow
@pytest.mark.parametrize("d", [5, 12])
@pytest.mark.optimised
def test_ties_that_rounding_decides_are_not_a_violation(d):
    check_policy(ArgmaxUCB(), Arms(d=d, K=20, N=50, tau=2))


@pytest.mark.slow
def test_an_incorrect_rule_of_the_compiler_pass_is_detected(monkeypatch):
    class RandomArm(FirstAxis):
        def act(self, state, observation, key):
            return observation[jnp.argmax(jax.random.uniform(key, (len(observation),)))]

    def find_last_index(x, axis, is_maximum):
        return jnp.full(x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis] - 1)

    monkeypatch.setattr(executables, "PROGRAM_CACHE", ProgramCache())
    monkeypatch.setattr(rules, "find_first_extreme", find_last_index)
    with pytest.raises(AssertionError, match="simulate and rollout give RandomArm different"):
        check_policy(RandomArm(), Arms(d=3, K=5, N=20))


class ChangingDtype(FirstAxis):
    def init(self, key):
        return jnp.int32(0)

    def end_task(self, state, key):
        return state / 2


class GrowingState(FirstAxis):
    def init(self, key):
        return jnp.zeros(1)

    def step(self, state, observation, action, reward):
        return jnp.append(state, reward)


class Impure(FirstAxis):
    def act(self, state, observation, key, calls=itertools.count(1)):  # noqa: B008
        return super().act(state, observation, key) / next(calls)


class PythonBranch(FirstAxis):
    def step(self, state, observation, action, reward):
        return state if reward > 0 else None


class ScalarAction(FirstAxis):
    def act(self, state, observation, key):
        return jnp.zeros(())


class InvalidHolds(SeqRepL):
    def holds(self, memory):
        return 100

    @property
    def tile(self):
        return 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (GrowingState(), "step changes the state's"),
        (ChangingDtype(), "end_task changes the state's"),
        (NamedDiagnostics(), 'cannot be called "r"'),
        (Impure(), "not pure"),
        (PythonBranch(), "cannot be traced"),
        (ScalarAction(), r"act must return \[d\]"),
        (FirstAxis(scale=2), "outside the unit ball"),
        (InvalidHolds(), "engines disagree"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_violation_is_detected_and_named(policy, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(policy)


class RuleBased(FirstAxis):
    rule: object = param(None, static=True)

    def act(self, state, observation, key):
        return self.rule(observation, self.problem)


class Coins(Environment):
    """Like the manual's example, it does not validate actions."""

    K: int | None = param(3, static=True)

    @property
    def problem(self):
        return Problem(d=3, r=3, N=5.0, K=self.K)

    @property
    def total_tasks(self):
        return 2

    def init(self, key):
        return jax.random.uniform(key, (3,))

    def observe(self, probabilities):
        return self.K and jnp.eye(3)

    def step(self, probabilities, action, key):
        reward = action @ probabilities
        return probabilities, reward, Info(probabilities.max() - reward)


class ChangingArms(Coins):
    """Its arms change in every round, which its problem does not declare."""

    def observe(self, probabilities):
        return jnp.diag(probabilities)

    def step(self, probabilities, action, key):
        return self.init(key), *super().step(probabilities, action, key)[1:]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [LinUCB(lazy=3), RE()], ids=["lazy", "phased"])
def test_undeclared_changing_arms_raise_an_error_that_names_the_declaration(policy):
    with pytest.raises(
        SimulationError, match=r"arms of ChangingArms change.*Problem\(fresh=True\)"
    ):
        simulate(policy, ChangingArms(), seeds=4)


def test_an_action_that_is_not_an_arm_fails_in_a_custom_environment():
    with pytest.raises(SimulationError, match="outside the unit ball or the arms"):
        simulate(RuleBased(rule=lambda arms, _: 5 * arms.sum(0)), Coins(), seeds=1)
    with pytest.raises(AssertionError, match="not one of the arms, so its regret in Coins"):
        check_policy(RuleBased(rule=lambda arms, _: 5 * arms.sum(0)), Coins())


@pytest.mark.parametrize(
    ("K", "action", "is_valid"),
    [
        (3, [0, 1, 0], True),
        (3, [0, 1 - 1e-7, 0], True),
        (3, [0.5, 0.5, 0], False),
        (3, [0, 0, 0], False),
        (None, [0.6, 0.8, 0], True),
        (None, [0, 0, 0], True),
        (None, [0.8, 0.8, 0], False),
    ],
)
def test_validation_accepts_exactly_the_available_actions(K, action, is_valid):
    *_, info = step_with_validation(Coins(K), jnp.ones(3), jnp.array(action, float), None)
    assert jnp.isfinite(info.regret) == is_valid


@pytest.mark.parametrize(
    "rule",
    [
        lambda arms, problem: arms[jnp.argmax(arms @ jnp.full(problem.d, problem.noise))],
        lambda arms, problem: arms[0],
        lambda arms, problem: arms.sum(0),
        lambda arms, problem: jnp.dot(arms, jnp.ones(problem.d)),
        lambda arms, problem: jnp.asarray(arms)[0],
        lambda arms, problem: jnp.ones(problem.K) @ problem.arms,
    ],
)
def test_the_error_for_a_policy_that_needs_arms_says_that_the_ball_has_none(rule):
    with pytest.raises(AssertionError, match=r"has no arms.*check_policy\(policy, repjax.envs.Ar"):
        check_policy(RuleBased(rule=rule))


@pytest.mark.parametrize(
    ("rule", "needs_concrete_value"),
    [
        (lambda arms, problem: jnp.zeros(problem.N), True),
        (lambda arms, problem: arms[: problem.N.astype(int)], True),
        (lambda arms, problem: [0, 1][arms.argmax()], True),
        (lambda arms, problem: {0: 1}[arms.argmax()], True),
        (lambda arms, problem: "arms" + arms, False),
        (lambda arms, problem: arms @ {}, False),
    ],
)
def test_only_a_concretization_error_is_attributed_to_tracing(rule, needs_concrete_value):
    with pytest.raises(AssertionError, match="cannot be traced") as error_info:
        check_policy(RuleBased(rule=rule), Arms(d=5, N=150))
    assert ("uses a traced number" in str(error_info.value)) == needs_concrete_value


def test_the_error_for_poisson_suggests_working_code():
    def build_policy(conversion):
        class Sampling(FirstAxis):
            def act(self, state, observation, key):
                namespace = {"jax": jax, "key": key}
                exec(conversion, namespace)
                return jnp.where(jax.random.poisson(namespace["key"], 1.0) == 0, -1.0, 1.0)[None]

        return Sampling()

    env = Dataset(tasks=[[1.0]], N=100, noise=0)
    with pytest.raises(InputError, match="poisson") as error_info:
        simulate(build_policy(""), env)
    conversion = str(error_info.value).partition("Convert the key first: ")[2]
    assert_mean(simulate(build_policy(conversion), env, seeds=64).regret, 2 * 100 / math.e)
