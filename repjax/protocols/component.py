"""The base class of priors and beliefs."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._xla.eager import jit_if_eager
from ..errors import InputError
from .binding import Bindable
from .problem import Problem

MIN_LAM = 1e-8
"""The smallest σ² with which a policy updates, as a fraction of the squared reward scale."""


def is_noise_floored(problem: Problem) -> bool:
    """Whether policies update with the floor of σ instead of `problem.noise`."""
    return bool(problem.noise < MIN_LAM**0.5 * problem._reward_scale)


@jit_if_eager()
def _apply_noise_floor(noise: Any, norm_max: Any, arm_norm: Any) -> Float[Array, ""]:
    return jnp.maximum(noise, MIN_LAM**0.5 * (norm_max * arm_norm))


class Component(Bindable):
    """A prior or a belief. A regression policy has one of each."""

    @property
    def noise(self) -> Float[Array, ""]:
        """The σ with which to update: `problem.noise`, with a floor against division by zero."""
        problem = self.problem
        return _apply_noise_floor(problem.noise, problem.norm_max, problem.arm_norm)

    def _validate_gaussian(
        self, method: str, result: Any
    ) -> tuple[Float[Array, " d"], Float[Array, "d k"]]:
        """Return the `result` of `method` as a mean and a root, or raise InputError."""
        d = self.problem.d
        arrays = result if isinstance(result, tuple | list) else [result]
        shapes = [getattr(array, "shape", type(array).__name__) for array in arrays]
        match shapes:
            case [(mean_size,), (row_count, rank)] if mean_size == row_count == d and rank > 0:
                return jnp.asarray(arrays[0], float), jnp.asarray(arrays[1], float)
        raise InputError(
            f"{type(self).__name__}.{method} returned {' and '.join(map(str, shapes))}. Return a "
            f"mean of shape ({d},) and a root of shape ({d}, k), such as the Cholesky factor of "
            "the covariance."
        )
