"""`Gaussian.update` and policies' `step` in a Python loop, beside the same update in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from measuring import measure_median_seconds

from repjax.policies import LinTS, LinUCB
from repjax.posterior import Gaussian
from repjax.protocols import Policy, Problem

D = 10
ROUND_COUNT = 200


def update_plainly(state: tuple[Array, Array], x: Array, y: Array) -> tuple[Array, Array]:
    """Potter's update with unit noise, as one would write it without `jit`."""
    mean, root = state
    projection = x @ root
    cross_covariance = root @ projection
    variance = 1 + projection @ projection
    mean = mean + cross_covariance * ((y - x @ mean) / variance)
    return mean, root - jnp.outer(cross_covariance / (variance + jnp.sqrt(variance)), projection)


def run_updates(update: Callable[..., Any], state: Any, rounds: list[tuple[Array, Array]]) -> Any:
    for action, reward in rounds:
        state = update(state, action, reward)
    return state


def prepare_policy(policy: Policy, arms: Array) -> tuple[Callable[..., Any], Any]:
    bound = policy.bind(Problem(D, D, ROUND_COUNT, arms=arms))
    state = bound.begin_task(bound.init(jax.random.key(0)), jax.random.key(1))
    return lambda state, action, reward: bound.step(state, arms, action, reward), state


def main() -> None:
    rng = np.random.default_rng(0)
    arms = jnp.asarray(rng.normal(size=(20, D)) / D**0.5)
    rounds = [(arms[t % len(arms)], jnp.asarray(rng.normal())) for t in range(ROUND_COUNT)]
    prior = jnp.zeros(D), jnp.eye(D)
    updates = {
        "plain JAX": (update_plainly, prior),
        "Gaussian.update": (Gaussian.update, Gaussian.init(*prior)),
        "LinTS.step": prepare_policy(LinTS(), arms),
        "LinUCB.step": prepare_policy(LinUCB(), arms),
    }
    runs = {name: partial(run_updates, *update, rounds) for name, update in updates.items()}
    results = {name: run() for name, run in runs.items()}
    np.testing.assert_allclose(results["Gaussian.update"].mean, results["plain JAX"][0], atol=1e-4)
    seconds = measure_median_seconds(runs)
    for name, elapsed in seconds.items():
        ratio = elapsed / seconds["plain JAX"]
        print(f"{name:16} {elapsed / ROUND_COUNT * 1e6:6.0f} µs, {ratio:.2f} times plain JAX")


if __name__ == "__main__":
    main()
