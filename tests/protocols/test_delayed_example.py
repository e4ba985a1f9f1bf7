"""The manual's `Delayed` wrapper, in every order of play."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from repjax import envs, policies, protocols, rollout, simulate

MANUAL = Path(__file__).parents[2] / "docs" / "guide" / "wrappers.md"


@pytest.fixture(scope="module")
def delayed_class():
    source = re.search(r"^class Delayed.*?\n\n\n", MANUAL.read_text("utf-8"), re.S | re.M)[0]
    namespace = {"__name__": __name__, "jax": jax, "jnp": jnp}
    namespace |= {name: getattr(protocols, name) for name in ("Wrapper", "param", "when")}
    exec(source, namespace)
    return namespace["Delayed"]


@pytest.mark.slow
def test_a_delayed_reward_goes_to_the_task_of_its_action(delayed_class):
    env = envs.Arrivals(envs.Arms(d=4, r=4, K=10, N=100, tau=10, noise=0.1, clusters=2))
    delayed = simulate(delayed_class(policies.HierTS(), delay=1), env, seeds=64).regret.mean()
    undelayed = simulate(policies.HierTS(), env, seeds=64).regret.mean()
    # Only in one round of ten does a task act before its last reward has arrived.
    assert delayed.item() == pytest.approx(undelayed.item(), rel=0.15)


@pytest.mark.parametrize(
    ("inner", "env"),
    [
        (policies.HierTS(), envs.Arrivals(envs.Subspace(d=3, N=9, tau=2))),
        (policies.Random(), envs.Arrivals(envs.Arms(d=3, N=9, tau=2))),
        (policies.TabularQ(), envs.WCST(rounds=9)),
        pytest.param(
            policies.MLinGreedy(),
            envs.Parallel(envs.Arms(d=3, N=9, tau=2)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_zero_round_has_the_layout_of_a_round(delayed_class, inner, env):
    class CheckedDelayed(delayed_class):
        def step(self, state, *arguments):
            layouts.append(jax.tree.map(jnp.shape, (arguments, self.make_zero_round())))
            return super().step(state, *arguments)

    layouts = []
    jax.eval_shape(lambda key: rollout(CheckedDelayed(inner), env, key), jax.random.key(0))
    actual, expected = layouts[0]
    assert actual == expected
