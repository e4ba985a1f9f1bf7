"""Russac, Vernade and Cappé, "Weighted Linear Bandits for Non-Stationary Environments", in the
one-matrix form of Wang, Zhao and Zhou, "Revisiting Weighted Strategy for Non-stationary Parametric
Bandits".

With the prior's θ = mean + root·z, a round takes the precision of z from P to γP + (1 − γ)I + ffᵀ,
where f = rootᵀx/σ. In float32, P itself would round away the prior's term beside that of a frequent
arm. So it is stored in the coordinates of a recent posterior, in which it is near I.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._config.parameters import contains_tracer, make_positional
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import get_machine_epsilon, matmul
from ..linalg.roots import compute_inverse_root
from ..posterior import Gaussian
from ..protocols import Problem, param, when
from .belief import Belief, Mean, Root

_REFRAME_PERIOD = 32
"""The maximum number of rounds between changes of coordinates."""
_MAX_CONDITION = 32
"""The coordinates also change before the precision's condition number can exceed this."""


class Posterior(NamedTuple):
    mean: Mean
    root: Root
    information: Float[Array, ""]


class NaturalParameters(NamedTuple):
    """A Gaussian in the coordinates w of a `Frame`."""

    precision_offset: Float[Array, "k k"]
    """The precision minus I."""
    weighted_mean: Float[Array, " k"]
    """The precision times the mean."""


class Frame(NamedTuple):
    """The coordinates w, in which z = z_mean + z_root·w, and θ = base.mean + base.root·w."""

    base: Posterior
    z_mean: Float[Array, " k"]
    z_root: Float[Array, "k k"]
    prior_parameters: NaturalParameters


class Estimate(NamedTuple):
    """The posterior, and its representation in a frame."""

    posterior: Posterior
    frame: Frame
    parameters: NaturalParameters
    condition_bound: Float[Array, ""]
    """An upper bound on the condition number of the precision of w."""


class State(NamedTuple):
    estimate: Estimate
    prior: Posterior
    round_count: Int[Array, ""]


class Discounted(Belief):
    """A round that is s rounds old has weight γˢ. Under `linucb` it is D-LinUCB, as WeightUCB.

    Raises:
        InputError: If `gamma` is outside (0, 1].
        ImpossibleError: From `bind`, if `gamma` and the noise are both too small for the dtype.

    Examples:
        >>> from repjax.beliefs import Discounted
        >>> from repjax.policies import LinUCB
        >>> LinUCB(belief=Discounted(0.99)).belief.gamma
        0.99
    """

    gamma: float = make_positional(param(doc="discount factor, above 0; 1 forgets nothing", high=1))

    def __check_init__(self) -> None:
        if not contains_tracer(self.gamma) and self.gamma <= 0:
            raise InputError(
                f"gamma = {format_value(self.gamma)} is too small. Use more than 0 and up to 1, "
                "such as 0.99 for a memory of about 100 rounds."
            )

    def prepare(self, problem: Problem) -> Any:
        # A round multiplies the precision by at least γ, and leaves at least the prior's.
        min_precision_ratio = self.gamma + (problem.noise / problem._reward_scale) ** 2
        min_representable = 1000 * get_machine_epsilon()
        if not contains_tracer(min_precision_ratio) and min_precision_ratio < min_representable:
            raise ImpossibleError(
                f"gamma = {format_value(self.gamma)} at noise = {format_value(problem.noise)} "
                "forgets more in a round than floating point can represent. Use gamma >= 0.001, "
                "or a window of one round."
            )
        return 1 - self.gamma  # Computed before γ is rounded to float32.

    def start(self, mean: Mean, root: Root) -> State:
        prior = Posterior(mean, root, jnp.zeros(()))
        k = root.shape[1]
        estimate = _create_estimate(prior, jnp.zeros(k), jnp.eye(k), jnp.zeros(()))
        return State(estimate, prior, jnp.int32(0))

    def step(self, state: State, action: Float[Array, " d"], reward: Array) -> State:
        estimate, prior, round_count = state
        frame = estimate.frame
        base = frame.base
        forgetting_rate = self.setup

        features = matmul(action, base.root) / self.noise
        # A round that alone would make the precision ill-conditioned is added by Potter's update,
        # in `reframe_estimate`.
        is_large_update = jnp.sum(features * features) > _MAX_CONDITION / 4
        features = jnp.where(is_large_update, 0, features)
        increments = NaturalParameters(
            features[:, None] * features,
            features * ((reward - jnp.sum(action * base.mean)) / self.noise),
        )
        parameters = jax.tree.map(
            lambda value, prior_value, increment: (
                value + forgetting_rate * (prior_value - value) + increment
            ),
            estimate.parameters,
            frame.prior_parameters,
            increments,
        )

        w_root = compute_inverse_root(parameters.precision_offset)
        root = matmul(base.root, w_root)
        whitened_mean = matmul(parameters.weighted_mean, w_root)
        information = base.information - 2 * jnp.sum(jnp.log(jnp.diagonal(w_root)))
        posterior = Posterior(base.mean + matmul(root, whitened_mean), root, information)
        condition_bound = (estimate.condition_bound + jnp.sum(features * features)) / self.gamma

        def reframe_estimate(_: Estimate) -> Estimate:
            z_root = matmul(frame.z_root, w_root)
            z_mean = frame.z_mean + matmul(z_root, whitened_mean)
            z = Gaussian.init(z_mean, z_root).update(
                matmul(action, prior.root),
                reward - jnp.sum(action * prior.mean),
                self.noise,
                pulls=1.0 * is_large_update,
            )
            return _create_estimate(prior, z.mean, z.root, information + z.information)

        should_reframe = (
            is_large_update
            | (condition_bound > _MAX_CONDITION)
            | (round_count % _REFRAME_PERIOD == _REFRAME_PERIOD - 1)
        )
        next_estimate = Estimate(posterior, frame, parameters, condition_bound)
        next_estimate = when(should_reframe, reframe_estimate, next_estimate)
        return State(next_estimate, prior, round_count + 1)

    def read(self, state: State) -> tuple[Mean, Root]:
        posterior = state.estimate.posterior
        return posterior.mean, posterior.root

    def _compute_information(self, state: State, prior_root: Root) -> Float[Array, ""]:
        return state.estimate.posterior.information


def _create_estimate(
    prior: Posterior, z_mean: Array, z_root: Array, information: Array
) -> Estimate:
    """Return the posterior z ~ N(z_mean, z_root·z_rootᵀ), in the frame in which it is N(0, I)."""
    mean = prior.mean + matmul(prior.root, z_mean)
    posterior = Posterior(mean, matmul(prior.root, z_root), information)
    prior_parameters = NaturalParameters(
        matmul(z_root.T, z_root) - jnp.eye(len(z_root)), -matmul(z_mean, z_root)
    )
    frame = Frame(posterior, z_mean, z_root, prior_parameters)
    parameters = NaturalParameters(jnp.zeros_like(z_root), jnp.zeros_like(z_mean))
    return Estimate(posterior, frame, parameters, jnp.ones(()))
