"""A Gaussian belief about θ in square-root form, for one seed.

It works inside `jit`, `vmap`, `scan` and `grad`.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ._xla.branching import when
from ._xla.eager import jit_if_eager
from ._xla.normal import sample_normal
from ._xla.rows import put_row
from .linalg import add_compensated, matmul
from .linalg.shapes import check_key, check_shapes

__all__ = ["Gaussian"]

_BUFFER_CAPACITY = 32


class UpdateBuffer(NamedTuple):
    """The rank-one updates of the root since the last flush.

    Each update adds an outer product to the root. Added one by one in float32, they lose 39 % to
    rounding over 10⁶ updates. So a full buffer is flushed: the sum of its updates is added to the
    previous flush's root by Kahan summation. Compensating every update would cost two thirds of the
    speed, and compensating once in 32 costs a tenth.
    """

    root: Float[Array, "d k"]
    """The root at the last flush."""
    compensation: Float[Array, "d k"]
    information: Float[Array, ""]
    """The information at the last flush."""
    left_vectors: Float[Array, "capacity d"]
    right_vectors: Float[Array, "capacity k"]
    entry_count: Int[Array, ""]
    """The number of buffered updates."""


class _GaussianFields(NamedTuple):
    mean: Float[Array, " d"]
    root: Float[Array, "d k"]
    recent: Float[Array, ""]
    """The information in the buffered updates."""
    journal: UpdateBuffer


class Gaussian(_GaussianFields):
    """The distribution N(`mean`, `root` @ `root`.T).

    Its methods are pure and differentiable, and cost O(dk). Construct it with `Gaussian.init`. To
    change the mean or the root directly, call `_replace(mean=…, root=…)`.

    In float32 it is within 1 % of the exact covariance after 10⁶ updates, even when one arm is
    played 98 % of the time.

    Attributes:
        mean: The mean of θ, shape [d].
        root: A square root of the covariance, shape [d, k].
        recent: The part of `information` that is due to the updates in `journal`, a scalar.
        journal: A buffer of the latest updates, which limits rounding error.

    Examples:
        >>> import numpy as np
        >>> from repjax.posterior import Gaussian
        >>> prior = Gaussian.init(mean=np.zeros(2), root=np.eye(2))
        >>> posterior = prior.update(x=np.array([1.0, 0.0]), y=3.0)
        >>> posterior.mean.tolist()
        [1.5, 0.0]
    """

    __slots__ = ()

    def _replace(self, **fields: Any) -> Self:
        # The next flush of the old buffer would restore the old root.
        if "root" in fields and "journal" not in fields:
            reinitialized = self.init(fields.get("mean", self.mean), fields["root"])
            buffer = reinitialized.journal._replace(information=self.information)
            fields = reinitialized._asdict() | {"journal": buffer}
        return super()._replace(**fields)

    @classmethod
    def init(cls, mean: ArrayLike, root: ArrayLike) -> Self:
        """Construct a Gaussian from a mean and any square root of the covariance.

        Differentiable in both arguments.

        Args:
            mean: The mean, shape [d].
            root: A matrix of shape [d, k] with covariance = root @ root.T. With k < d, θ is
                confined to a subspace.

        Returns:
            The Gaussian, with `information` 0.

        Raises:
            InputError: If an argument has another shape.
        """
        mean = jnp.asarray(mean, float)
        root = jnp.asarray(root, float)
        advice = "Give a mean [d] and a root [d, k], such as the covariance's Cholesky factor."
        check_shapes("Gaussian.init", advice, mean=(mean, "d"), root=(root, "d k"))
        d, k = root.shape
        zero = jnp.zeros(())
        left_vectors = jnp.zeros((_BUFFER_CAPACITY, d))
        right_vectors = jnp.zeros((_BUFFER_CAPACITY, k))
        buffer = UpdateBuffer(
            root=lax.stop_gradient(root),
            compensation=jnp.zeros_like(root),
            information=zero,
            left_vectors=left_vectors,
            right_vectors=right_vectors,
            entry_count=jnp.int32(0),
        )
        return cls(mean, root, zero, buffer)

    @property
    def covariance(self) -> Float[Array, "d d"]:
        """The covariance `root` @ `root`.T, shape [d, d]."""
        self._check_shapes("covariance")
        return matmul(self.root, self.root.T)

    @property
    def information(self) -> Float[Array, ""]:
        """The increase in the log-determinant of the precision since `init`, a scalar."""
        return self.journal.information + self.recent

    @jit_if_eager()
    def update(
        self, x: Float[Array, " d"], y: ArrayLike, noise: ArrayLike = 1.0, pulls: ArrayLike = 1.0
    ) -> Self:
        """Condition on the rewards of one action, by Potter's update.

        Differentiable.

        Args:
            x: The action, shape [d].
            y: The mean of the observed rewards, a scalar.
            noise: The standard deviation of one reward, a scalar.
            pulls: The number of pulls of `x`, a scalar. With 0, the distribution does not change.

        Returns:
            The posterior.

        Raises:
            InputError: If an argument has another shape.
        """
        check_shapes(
            "Gaussian.update",
            "It takes one action: for several, call it in a loop or in jax.lax.scan.",
            mean=(self.mean, "d"),
            root=(self.root, "d k"),
            x=(x, "d"),
            y=(y, ""),
            noise=(noise, ""),
            pulls=(pulls, ""),
        )
        x = jnp.asarray(x, float)
        right_vector = matmul(x, self.root)
        noise_variance = jnp.square(noise)
        residual = y - jnp.sum(x * self.mean)
        cross_covariance = matmul(self.root, right_vector)
        signal_variance = pulls * jnp.sum(right_vector * right_vector)
        total_variance = noise_variance + signal_variance
        # If this is 0, then `cross_covariance` or `pulls` is 0, and any divisor gives no change.
        total_variance = jnp.where(total_variance == 0, 1, total_variance)
        gain = pulls / total_variance
        left_vector = cross_covariance * (-gain / (1 + jnp.abs(noise) / jnp.sqrt(total_variance)))
        buffer = _append_update(self.journal, left_vector, right_vector)
        mean = self.mean + cross_covariance * (gain * residual)
        root = self.root + left_vector[:, None] * right_vector
        buffered_information = self.recent + jnp.where(
            signal_variance == 0, 0, jnp.log1p(signal_variance / noise_variance)
        )
        is_full = buffer.entry_count == _BUFFER_CAPACITY
        root, buffered_information, buffer = when(
            is_full, _flush_buffer, (root, buffered_information, buffer)
        )
        return type(self)(mean, root, buffered_information, buffer)

    @jit_if_eager()
    def width(self, x: Float[Array, "*arms d"]) -> Float[Array, "*arms"]:
        """Return the standard deviation of xᵀθ.

        Differentiable where the result is not 0.

        Args:
            x: One action, shape [d], or one action in each row, shape [K, d].

        Returns:
            A scalar for one action, or an array of shape [K].

        Raises:
            InputError: If the last axis of `x` does not have size d.
        """
        self._check_shapes("width", x=(x, "... d"))
        return compute_width(self.root, x)

    @jit_if_eager()
    def sample(self, key: PRNGKeyArray, scale: ArrayLike = 1.0) -> Float[Array, " d"]:
        """Sample θ.

        Differentiable in the mean, the root and `scale`.

        Args:
            key: One PRNG key.
            scale: A scalar that multiplies the sample's offset from the mean.

        Returns:
            The sample, shape [d].

        Raises:
            InputError: If `key` is not one PRNG key, or `scale` is not a scalar.
        """
        check_key("Gaussian.sample", key)
        self._check_shapes("sample", scale=(scale, ""))
        return self.mean + matmul(self.root, sample_normal(key, self.root.shape[1:]) * scale)

    def _check_shapes(self, method_name: str, **arguments: tuple[Any, str]) -> None:
        fields = {"mean": (self.mean, "d"), "root": (self.root, "d k")}
        check_shapes(f"Gaussian.{method_name}", **fields, **arguments)


@jit_if_eager()
def compute_width(root: Float[Array, "d k"], x: Float[Array, "*arms d"]) -> Float[Array, "*arms"]:
    squares = matmul(jnp.asarray(x, float), root) ** 2
    # As a product, the sums of all arms and seeds are one library call.
    return jnp.sqrt(matmul(squares, jnp.ones(squares.shape[-1])))


def _append_update(
    buffer: UpdateBuffer, left_vector: Float[Array, " d"], right_vector: Float[Array, " k"]
) -> UpdateBuffer:
    index = buffer.entry_count
    return buffer._replace(
        left_vectors=put_row(buffer.left_vectors, lax.stop_gradient(left_vector), index),
        right_vectors=put_row(buffer.right_vectors, lax.stop_gradient(right_vector), index),
        entry_count=index + 1,
    )


def _flush_buffer(state: tuple[Array, Array, UpdateBuffer]) -> tuple[Array, Array, UpdateBuffer]:
    uncompensated_root, buffered_information, buffer = state
    update_sum = matmul(buffer.left_vectors.T, buffer.right_vectors)
    root, compensation = add_compensated(buffer.root, buffer.compensation, update_sum)
    empty_buffer = buffer._replace(
        root=root,
        compensation=compensation,
        information=buffer.information + buffered_information,
        entry_count=jnp.int32(0),
    )
    # The gradient flows through the uncompensated updates, so the buffer needs no tangent.
    root = root + (uncompensated_root - lax.stop_gradient(uncompensated_root))
    return root, jnp.zeros_like(buffered_information), empty_buffer
