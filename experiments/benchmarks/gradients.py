"""What `jax.grad` costs, in runs: for a prior at d = 12, and for a network of 1012 parameters."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from measuring import measure_median_seconds
from throughput import simulate_regrets

import repjax
from repjax.envs import Arms, Subspace

D = 12
SEED_COUNT = 256
KEYS = jax.random.split(jax.random.key(0), SEED_COUNT)


class FixedPrior(repjax.priors.Prior):
    mean: Array
    root: Array

    def propose(self, state: None, key: Array) -> tuple[Array, Array]:
        return self.mean, self.root


class SoftmaxState(NamedTuple):
    weighted_action_sum: Array
    """The sum over rounds of reward times action."""
    log_probability: Array
    """The log-probability of all actions so far."""


class SoftmaxPolicy(repjax.protocols.Policy):
    network: eqx.nn.MLP

    def init(self, key: Array) -> SoftmaxState:
        return SoftmaxState(jnp.zeros(D), jnp.zeros(()))

    def act(self, state: SoftmaxState, arms: Array, key: Array) -> Array:
        logits = arms @ self.network(state.weighted_action_sum)
        return arms[jax.random.categorical(key, logits)]

    def step(self, state: SoftmaxState, arms: Array, action: Array, reward: Array) -> SoftmaxState:
        estimate = self.network(state.weighted_action_sum)
        log_probability = action @ estimate - jax.nn.logsumexp(arms @ estimate)
        return SoftmaxState(
            state.weighted_action_sum + reward * action, state.log_probability + log_probability
        )

    def diagnostics(self, state: SoftmaxState) -> dict[str, Array]:
        return {"log_probability": state.log_probability}


def compute_surrogate_loss(policy: Any, env: Any) -> Array:
    """Return the mean regret, plus a score-function term if `policy` reports log-probabilities."""
    runs = jax.vmap(partial(repjax.rollout, policy, env))(KEYS)
    score = runs.diagnostics["log_probability"][:, 0] if runs.diagnostics else 0
    return jnp.mean(runs.regret + (runs.regret - runs.regret.mean()) * score)


def measure_gradient_cost(
    name: str, make_policy: Callable[[Any], Any], weights: Any, env: Any
) -> None:
    def compute_loss(weights: Any) -> Array:
        return compute_surrogate_loss(make_policy(weights), env)

    start = time.perf_counter()
    compute_gradient = jax.jit(jax.grad(compute_loss)).lower(weights).compile()
    compile_seconds = time.perf_counter() - start
    temporary_bytes = compute_gradient.memory_analysis().temp_size_in_bytes
    runs = {
        "grad": partial(compute_gradient, weights),
        "rollout": partial(jax.jit(compute_loss), weights),
        "simulate": partial(simulate_regrets, make_policy(weights), env, SEED_COUNT),
    }
    for run in runs.values():
        jax.block_until_ready(run())
    seconds = measure_median_seconds(runs)
    print(
        f"{name}, tau = {env.tau}, N = {env.N:.0f}: "
        f"{seconds['grad'] / seconds['rollout']:.1f} runs of rollout "
        f"and {seconds['grad'] / seconds['simulate']:.1f} of simulate, "
        f"in {temporary_bytes / 1e6:.0f} MB. "
        f"It compiles in {compile_seconds:.1f} s."
    )


def main() -> None:
    weights, static_fields = eqx.partition(eqx.nn.MLP(D, D, 40, 1, key=KEYS[0]), eqx.is_array)
    prior = FixedPrior(jnp.zeros(D), jnp.eye(D) / D**0.5)
    for tau, N in (10, 100), (100, 10), (1, 10_000):
        ball_env = Subspace(d=D, N=N, tau=tau)
        arms = Arms(d=D, K=10, N=N, tau=tau)
        measure_gradient_cost(
            "prior", lambda prior: repjax.policies.LinTS(prior=prior), prior, ball_env
        )
        measure_gradient_cost(
            "network",
            lambda weights: SoftmaxPolicy(eqx.combine(weights, static_fields)),
            weights,
            arms,
        )


if __name__ == "__main__":
    main()
