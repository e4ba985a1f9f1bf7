"""Policies and environments as a user would write them."""

import jax.numpy as jnp
from jax import Array

from repjax import InputError
from repjax._config import registry
from repjax.envs import Arrivals, Parallel, Subspace
from repjax.policies import SeqRepL
from repjax.protocols import Context, Phase, PhasedPolicy, Policy, Pulls, param
from repjax.protocols.play_order import PlayOrder
from repjax.protocols.policy import get_play_order


class Reexploring(SeqRepL):
    """SeqRepL that explores the subspace again if its estimate's norm is below `threshold`."""

    threshold: float = 0.9

    def phases(self):
        def plan_pulls(task):
            is_short = jnp.linalg.norm(task.note) < self.threshold
            return Pulls(jnp.where(is_short, self.setup.subspace, 0), task.model.T)

        def update_estimate(task, pulls, sums):
            return task.note + pulls.estimate(sums)

        def is_enabled(task):
            return ~self.exploring(task.memory)

        return [*super().phases(), Phase(plan_pulls, update_estimate, is_enabled)]


class FirstAxis(Policy):
    scale: float = 1.0

    def init(self, key):
        return None

    def act(self, state, observation, key):
        return self.scale * jnp.eye(self.problem.d)[0]


class Delegating(Policy):
    """Delegates to `inner`, without being a `Wrapper`."""

    inner: Policy

    def init(self, key):
        return self.inner.init(key)

    def begin_task(self, state, key):
        return self.inner.begin_task(state, key)

    def act(self, state, observation, key):
        return self.inner.act(state, observation, key)

    def step(self, state, observation, action, reward):
        return self.inner.step(state, observation, action, reward)


class SmallBallOnly(FirstAxis):
    """Accepts only the unit ball with d <= 4."""

    def prepare(self, problem):
        if problem.d > 4 or problem.K:
            raise InputError(f"d = {problem.d} is too large. Use a ball of d <= 4.")


class NamedDiagnostics(FirstAxis):
    """Reports a constant diagnostic under each of `names`."""

    names: tuple[str, ...] = param(("r",), static=True)

    def diagnostics(self, state):
        return dict.fromkeys(self.names, 1.0)


class FixedPulls(PhasedPolicy):
    """Pulls each axis `count` times, with arms of norm `arm_norm`."""

    count: float = 3.0
    arm_norm: float = 1.0

    def phases(self):
        d = self.problem.d
        return [Phase(lambda task: Pulls(jnp.full(d, self.count), self.arm_norm * jnp.eye(d)))]


class FixedTasks(Subspace):
    """Has the basis `span` and the tasks `thetas` in every seed."""

    span: Array = None
    thetas: Array = None

    def draw_context(self, key):
        return Context(self.span, jnp.int32(0))

    def draw_task(self, context, index, key):
        return self.thetas[index]


class GrowingNorm(Subspace):
    """Tasks whose norm rises to 1 over the run, and so depends on tau."""

    def draw_task(self, context, index, key):
        return super().draw_task(context, index, key) * (index + 1) / self.tau


def create_builtin_policy(name, **parameters):
    """Create the built-in policy `name`, with a default for each required parameter."""
    required = {"inner": "lints"} if name == "pooled" else {}
    policy_class = registry.resolve_name(name, registry.POLICIES)
    return policy_class(**required | parameters)


def wrap_in_play_order(policy, env):
    """Wrap `env` in the order of play that `policy` requires."""
    wrappers = {PlayOrder.PARALLEL: Parallel, PlayOrder.ARRIVALS: Arrivals}
    wrapper = wrappers.get(get_play_order(policy))
    return wrapper(env) if wrapper else env
