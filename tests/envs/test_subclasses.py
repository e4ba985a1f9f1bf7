"""Built-in environments whose `observe` or `draw_context` a user overrides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom import create_builtin_policy, wrap_in_play_order

from repjax import InputError, rollout, simulate
from repjax._config import registry
from repjax.envs import WCST, Arms, Gaussian, Subspace
from repjax.policies import LinUCB, Random
from repjax.protocols import Context, Wrapper

KEY = jax.random.key(0)
SIZES = {"d": 4, "K": 10, "N": 100}
CARD_POLICIES = "wcst_rep", "tabular_q", "dqn"


class RepeatedArm(Arms):
    def observe(self, state):
        return jnp.broadcast_to(state.arms[0], state.arms.shape)


class MaskedArms(Arms):
    def observe(self, state):
        return state.arms, jnp.arange(self.K) < 5


class MaskedCard(WCST):
    def observe(self, state):
        return super().observe(state), jnp.ones(4, bool)


def trace_rollout(policy, env):
    return jax.eval_shape(lambda key: rollout(policy, env, key), KEY)


def test_regret_is_measured_among_the_observed_arms():
    assert not simulate(Random(), RepeatedArm(**SIZES), seeds=4).regret.any()


@pytest.mark.parametrize("base", [Arms, Subspace])
def test_an_observation_with_other_than_k_arms_is_rejected(base):
    class ThreeArms(base):
        def observe(self, state):
            return jnp.eye(3, self.d)

    with pytest.raises(InputError, match="observe returns 3 arms, but its problem has K = "):
        trace_rollout(Random(), ThreeArms(d=4, N=100))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("linucb", "re") else pytest.mark.slow)
        for name in registry.POLICIES
        if name not in ("e2tc", "autorepl")  # They take no arms.
    ],
)
def test_every_built_in_rejects_an_observation_with_a_mask(name):
    policy = create_builtin_policy(name)
    env = MaskedCard() if name in CARD_POLICIES else MaskedArms(d=4, K=10, N=1000, r=2, tau=4)
    with pytest.raises(InputError, match="from the environment's observe"):
        trace_rollout(policy, wrap_in_play_order(policy, env))


@pytest.mark.slow
def test_a_custom_policy_can_read_a_mask_and_repeated_arms_can_replace_one():
    class FirstFiveArms(Arms):
        def observe(self, state):
            return jnp.tile(state.arms[:5], (2, 1))

    class UnmaskingWrapper(Wrapper):
        def act(self, state, observation, key):
            arms, mask = observation
            return super().act(state, jnp.where(mask[:, None], arms, arms[0]), key)

    assert trace_rollout(UnmaskingWrapper(LinUCB()), MaskedArms(**SIZES)).regret.shape == ()
    regret = simulate(LinUCB(), FirstFiveArms(**SIZES, noise=0), seeds=4).regret
    # Without noise, d = 4 pulls determine θ, and a gap is at most 2.
    assert (regret <= 4 * 2).all()


@pytest.mark.parametrize("extra", [None, 7.0])
@pytest.mark.parametrize(
    ("base", "parameters"),
    [
        (Subspace, {"r": 2, "condition": 9.0}),
        (Subspace, {"r": 2, "clusters": 2}),
        (Gaussian, {}),
    ],
)
def test_a_custom_context_preserves_its_extra_and_the_task_distribution(base, parameters, extra):
    class CustomContextEnv(base):
        def draw_context(self, key):
            return Context(super().draw_context(key).basis, jnp.int32(0), extra)

    def begin_first_task(env_class):
        env = env_class(d=4, tau=4, **parameters)
        return env.begin_task(env.init(KEY), jnp.int32(0), KEY)

    begin_both = jax.jit(lambda: (begin_first_task(CustomContextEnv), begin_first_task(base)))
    state, expected = begin_both()
    assert state.context.extra == extra
    np.testing.assert_allclose(state.theta, expected.theta, rtol=1e-5)


def test_a_context_without_cluster_labels_is_rejected():
    env = Subspace(d=4, tau=4, clusters=2)
    with pytest.raises(InputError, match=r"state\.context\._replace"):
        env.draw_task(Context(np.eye(4, 3), 0), 0, KEY)
