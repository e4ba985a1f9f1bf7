"""Rewards that are clicks: an action is clicked with probability sigmoid(xᵀθ).

A click has reward ½ and a miss −½, so the mean is 0 where xᵀθ is, as linear policies assume.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from .._xla.gradient_guards import guard_gradient
from ..errors import ImpossibleError, format_value

NOISE = 0.5
"""The largest standard deviation of a click, which policies receive as `problem.noise`."""


def sample_reward(logit: Float[Array, ""], key: PRNGKeyArray) -> Float[Array, ""]:
    is_clicked = jax.random.uniform(key) < jax.nn.sigmoid(logit)
    reward = jnp.where(is_clicked, NOISE, -NOISE) + 0 * logit  # Propagates NaN.
    return guard_gradient(reward, logit, "a click")


def compute_click_regret(logit: Float[Array, ""], logit_gap: Float[Array, ""]) -> Float[Array, ""]:
    """Return sigmoid(logit + logit_gap) − sigmoid(logit), without that form's cancellation."""
    return jax.nn.sigmoid(logit + logit_gap) * jax.nn.sigmoid(-logit) * -jnp.expm1(-logit_gap)


def check_noise(noise: Any, default_noise: float, noise_kind: str) -> None:
    """Reject a `noise` or a `noise_kind` that was set explicitly."""
    if noise_kind != "gaussian":
        name, value = "noise_kind", noise_kind
    elif not contains_tracer(noise) and noise not in (default_noise, NOISE):
        name, value = "noise", noise
    else:
        return
    raise ImpossibleError(
        f'{name} = {format_value(value)} has no effect with rewards = "clicks", whose only noise '
        f"is the click itself. Leave {name} out."
    )
