"""Algorithm 4: the test of whether a task is outside a subspace, and its calibration.

Each of n orthonormal probes outside the subspace is pulled `repeats` times. With Y the reward sums
over σ√repeats, ‖Y‖² is χ² with n degrees of freedom for a task inside, and noncentral χ² for one
outside. Both distributions assume Gaussian noise.
"""

import math
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load lazily, which saves most runs a second or two.
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ._config.parameters import contains_tracer
from ._xla.gradient_guards import guard_gradient
from .errors import ImpossibleError, InputError, as_integer, as_number
from .linalg import haar, matmul, matvec, orthogonal_complement
from .linalg.shapes import check_key, check_shapes

__all__ = ["alarm_probability", "calibrate_repeats", "calibrate_xi", "is_outlier", "probe_arms"]


def probe_arms(
    key: PRNGKeyArray, complement: Float[Array, "d m"], n_od: int
) -> Float[Array, "n_od d"]:
    """Sample orthonormal probes in the span of `complement`.

    At n_od = m every basis gives the test the same distribution, so the columns of `complement`
    are returned. Differentiable in `complement`.

    Args:
        key: One PRNG key.
        complement: Orthonormal columns, shape [d, m] with m ≤ d.
        n_od: The number of probes, from 1 to m. Static.

    Returns:
        One probe in each row, shape [n_od, d].

    Raises:
        InputError: If `key` is not one PRNG key, `complement` has another shape, or `n_od` is out
            of range.
    """
    check_key("probe_arms", key)
    check_shapes("probe_arms", complement=(complement, "d m"))
    d, m = complement.shape
    if not (isinstance(n_od, Integral) and min(m, 1) <= n_od <= m <= d):
        raise InputError(
            f"probe_arms: n_od = {n_od} does not fit complement of shape {(d, m)}. Pass a "
            "complement [d, m] and a Python int with 1 <= n_od <= m <= d."
        )
    return complement.T if n_od == m else matmul(complement, haar(key, m, n_od)).T


def is_outlier(
    sums: Float[Array, " n_od"],
    repeats: ArrayLike,
    noise: ArrayLike,
    xi: ArrayLike,
    rounding: ArrayLike = 0.0,
) -> Bool[Array, ""]:
    """Return whether |‖Y‖ − √n_od| > xi, where Y = sums / (noise·√repeats).

    It works inside `jit` and `vmap`. It has no gradient: differentiating through it raises
    `InputError`.

    Args:
        sums: The reward sum of each probe, shape [n_od].
        repeats: The number of pulls of each probe, a scalar.
        noise: The standard deviation of one reward, a scalar.
        xi: The threshold, a scalar, as from `calibrate_xi`.
        rounding: A scalar upper bound on ‖probes·θ‖ for an inlier, due to rounding error alone.
            With 0, a noise below about 10⁻⁵‖θ‖ causes false alarms in float32.

    Returns:
        A boolean scalar, which is true if `sums` contains NaN.

    Raises:
        InputError: If an argument has another shape.
    """
    check_shapes(
        "is_outlier",
        sums=(sums, "n_od"),
        repeats=(repeats, ""),
        noise=(noise, ""),
        xi=(xi, ""),
        rounding=(rounding, ""),
    )
    sum_std = noise * jnp.sqrt(1.0 * repeats)
    centre = math.sqrt(sums.size)
    statistic = jnp.linalg.norm(sums) / sum_std
    rounding_allowance = rounding * repeats / sum_std
    is_above_lower_limit = centre - xi <= statistic
    is_below_upper_limit = statistic**2 <= (centre + xi) ** 2 + rounding_allowance**2
    is_inlier = is_above_lower_limit & is_below_upper_limit
    return guard_gradient(~is_inlier, (statistic, xi), "the test for outliers")


def compute_residual_sums(
    sums: Float[Array, " k"], arms: Any, basis: Float[Array, "d r"]
) -> Float[Array, " k-r"]:
    """Return the component of `sums` that no θ in the span of `basis` explains.

    `sums` are the reward sums of `arms` [k, d], each pulled equally often. For an inlier the result
    has the distribution of the sums of k − r probes outside the subspace.
    """
    return matvec(orthogonal_complement(matmul(arms, basis)).T, sums)


def alarm_probability(n_od: int, xi: float, noncentrality: float = 0.0) -> float:
    """Return the probability that `is_outlier` is true.

    It runs in SciPy, so it cannot be traced and has no gradient. All arguments are scalars.

    Args:
        n_od: The number of probes, at least 1.
        xi: The threshold, at least 0.
        noncentrality: repeats·‖probes·θ‖²/σ², which is 0 for an inlier.

    Returns:
        The probability.

    Raises:
        InputError: If an argument is not a number in its range.
    """
    n_od = as_integer("n_od", n_od, 1)
    xi = as_number("xi", xi, 0)
    noncentrality = as_number("noncentrality", noncentrality, 0)
    centre = math.sqrt(n_od)
    lower_tail = scipy.stats.ncx2.cdf(max(centre - xi, 0) ** 2, n_od, noncentrality)
    upper_tail = scipy.stats.ncx2.sf((centre + xi) ** 2, n_od, noncentrality)
    return float(lower_tail + upper_tail)


def require_noise(noise: Any) -> None:
    if not contains_tracer(noise) and as_number("noise", np.asarray(noise).item(), 0) == 0:
        raise ImpossibleError("noise = 0 makes the test for outliers undefined. Use noise > 0.")


def calibrate_xi(n_od: int, alpha: float = 1e-3) -> float:
    """Return the threshold at which `is_outlier` has the false-alarm probability `alpha`.

    It runs in SciPy, so it cannot be traced and has no gradient. Both arguments are scalars.

    Args:
        n_od: The number of probes, at least 1.
        alpha: The probability of an alarm for an inlier, from 10⁻¹⁵ to 0.999.

    Returns:
        The threshold `xi`.

    Raises:
        InputError: If an argument is not a number in its range.

    Examples:
        >>> from repjax.detection import alarm_probability, calibrate_xi
        >>> xi = calibrate_xi(n_od=7, alpha=0.05)
        >>> round(alarm_probability(7, xi), 6)
        0.05
    """
    alpha = as_number("alpha", alpha, 1e-15, 0.999)
    return scipy.optimize.brentq(lambda xi: alarm_probability(n_od, xi) - alpha, 0, 10)


def calibrate_repeats(n_od: int, xi: float, signal: Any, noise: Any, power: float = 0.9) -> Any:
    """Return the minimum number of pulls of each probe that detects an outlier with `power`.

    All arguments are scalars. The result is rounded up, so it has no useful gradient.

    Args:
        n_od: The number of probes, at least 1.
        xi: The threshold, at least 0.
        signal: ‖probes·θ‖ for the outlier to detect, positive. May be traced.
        noise: The standard deviation of one reward, positive. May be traced.
        power: The required probability of an alarm, from 10⁻³ to 1 − 10⁻⁹.

    Returns:
        The number of pulls: a Python int, or a float scalar if it depends on a traced argument.

    Raises:
        InputError: If an argument is not a scalar in its range.
        ImpossibleError: If `noise` is 0.
    """
    check_shapes("calibrate_repeats", signal=(signal, ""), noise=(noise, ""))
    power = as_number("power", power, 1e-3, 1 - 1e-9)
    if not contains_tracer(signal):
        as_number("signal", signal, 1e-100)
    require_noise(noise)
    if alarm_probability(n_od, xi) >= power:
        return 1
    max_noncentrality = (math.sqrt(n_od) + xi + 8) ** 2
    required_noncentrality = scipy.optimize.brentq(
        lambda noncentrality: alarm_probability(n_od, xi, noncentrality) - power,
        0,
        max_noncentrality,
    )
    repeats = required_noncentrality * (noise / signal) ** 2
    return jnp.ceil(repeats) if contains_tracer(repeats) else max(math.ceil(repeats), 1)
