"""Metrics and stopping rules as a user would write them."""

import jax.numpy as jnp

from repjax.metrics import Metric
from repjax.policies import RE, LinTS
from repjax.protocols import Wrapper


class Violations(Metric):
    floor: float = 0.0

    def measure_round(self, outcome):
        return outcome.action @ outcome.theta < self.floor


class BestMean(Metric):
    """The mean over tasks of the sum over rounds of the best offered arm's mean reward."""

    reduction = "mean"

    def measure_round(self, outcome):
        return (outcome.arms @ outcome.theta).max()


class SquaredRegret(Metric):
    def measure_task(self, outcome):
        return outcome.regret**2


class SquaredCount(Metric):
    def measure_task(self, outcome):
        return outcome.sample_count**2


class RecommendedMean(Metric):
    def measure_task(self, outcome):
        return outcome.recommendation @ outcome.theta


class StoppingRE(RE):
    stops = True


class ConfidentLinTS(LinTS):
    """Stops once the posterior's total variance is at most `variance`."""

    variance: float = 0.1

    def should_stop(self, state):
        _, root = self.posterior(state)
        return jnp.sum(root**2) <= self.variance


class RewardTarget(Wrapper):
    """Stops once the task's rewards sum to `target`."""

    target: float = 3.0

    def init(self, key):
        return self.inner.init(key), 0.0

    def begin_task(self, state, key):
        return self.inner.begin_task(state[0], key), 0.0

    def step(self, state, observation, action, reward):
        inner_state, total = super().step(state, observation, action, reward)
        return inner_state, total + jnp.sum(reward)

    def should_stop(self, state):
        return state[1] >= self.target
