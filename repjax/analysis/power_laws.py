"""Power laws fitted to a metric's mean, in relative error.

`log_axes` [cells, axes] has the logarithms of the axes. A power law is a vector [1 + axes] of
coefficients: the logarithm of its constant, then an exponent for each axis.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from .bootstrap import FloatArray

_MIN_TERM_FRACTION = 0.01
"""A term below this fraction of the metric in every cell is negligible, and has no exponents."""
_MAX_JACOBIAN_SIZE = 2**22
"""The maximum number of derivatives in memory at once."""


def fit_constants(terms: FloatArray, means: FloatArray) -> FloatArray:
    """Return a non-negative constant for each of `terms` [cells, terms], fitted to `means`."""
    fractions = terms / means[:, None]
    scales = fractions.max(axis=0)
    scaled_constants, _ = optimize.nnls(fractions / scales, np.ones_like(means))
    return scaled_constants / scales


def compute_slope_weights(log_axes: FloatArray, axis_index: int) -> FloatArray:
    """Return each cell's weight in a slope along one axis, with the others fixed if possible."""
    centred = log_axes - log_axes.mean(axis=0)
    is_identified = find_identified_parameters(add_intercept(log_axes))
    if is_identified[1 + axis_index]:
        return np.linalg.pinv(centred, 1e-9)[axis_index]
    return np.linalg.pinv(centred[:, [axis_index]])[0]


def fit_power_law(log_axes: FloatArray, log_means: FloatArray) -> FloatArray:
    """Return a power law [1 + axes, ...] for each column of `log_means` [cells, ...], by OLS."""
    centre = log_axes.mean(axis=0)
    mean_response = log_means.mean(axis=0)
    exponents, *_ = np.linalg.lstsq(log_axes - centre, log_means - mean_response, rcond=1e-9)
    log_constant = mean_response - centre @ exponents
    return np.concatenate([[log_constant], exponents])


def fit_power_law_sums(
    log_axes: FloatArray, means: FloatArray, initial_laws: FloatArray, max_steps: int = 200
) -> FloatArray:
    """Return power laws [fits, terms, 1 + axes] whose sum fits each row of `means` [fits, cells].

    Levenberg–Marquardt runs on all rows at once, from `initial_laws` [terms, 1 + axes]. The
    exponents of an axis with one value keep their initial values.
    """
    fit_count = len(means)
    if fit_count > 1 and means.size * initial_laws.size > _MAX_JACOBIAN_SIZE:
        halves = np.array_split(means, 2)
        return np.concatenate(
            [fit_power_law_sums(log_axes, half, initial_laws, max_steps) for half in halves]
        )
    centre = log_axes.mean(axis=0)
    design = add_intercept(log_axes - centre)
    centred_laws = initial_laws.copy()
    centred_laws[:, 0] += initial_laws[:, 1:] @ centre
    # The coefficients of a negligible term are frozen, or the fit would never converge.
    is_free = _find_free_coefficients(design, centred_laws)

    def compute_residuals(laws: FloatArray) -> FloatArray:
        return special.logsumexp(laws @ design.T, axis=1) - np.log(means)

    laws = np.tile(centred_laws, (fit_count, 1, 1))
    damping = np.full((fit_count, 1, 1), 1e-4)
    residuals = compute_residuals(laws)
    for _ in range(max_steps):
        jacobian = _compute_jacobian(design, laws) * is_free
        normal_matrix = jacobian.mT @ jacobian + damping * len(log_axes) * np.eye(initial_laws.size)
        gradient = jacobian.mT @ residuals[..., None]
        step = np.linalg.solve(normal_matrix, gradient).reshape(laws.shape)
        candidate_laws = laws - step
        candidate_residuals = compute_residuals(candidate_laws)
        is_accepted = np.sum(candidate_residuals**2, axis=1) < np.sum(residuals**2, axis=1)
        laws[is_accepted] = candidate_laws[is_accepted]
        residuals[is_accepted] = candidate_residuals[is_accepted]
        damping_factor = np.where(is_accepted, 0.1, 10)[:, None, None]
        damping = np.clip(damping * damping_factor, 1e-13, 1e9)
        if np.abs(step).max() < 1e-8:
            break
    laws[..., 0] -= laws[..., 1:] @ centre
    return laws


def make_initial_laws(
    log_axes: FloatArray,
    terms: FloatArray,
    exponents: FloatArray,
    means: FloatArray,
    constants: FloatArray,
) -> FloatArray:
    """Return the power laws [terms, 1 + axes] of the bound, at which the free fit starts.

    A term whose constant is 0 is made negligible, so that it gets no exponents. If that constant is
    not identified, the 0 was arbitrary, and the term starts large enough to be fitted.
    """
    fractions = np.where(find_identified_constants(terms, means), 1e-12, 0.05)
    fallback_constants = fractions * np.median(means[:, None] / terms, axis=0)
    log_terms = np.log(terms * np.where(constants > 0, constants, fallback_constants))
    log_constants = np.mean(log_terms - log_axes @ exponents.T, axis=0)
    return np.column_stack([log_constants, exponents])


def find_identified_constants(terms: FloatArray, means: FloatArray) -> NDArray[np.bool_]:
    """Return a mask [terms] of the results of `fit_constants` that the grid determines."""
    fractions = terms / means[:, None]
    return find_identified_parameters(fractions / fractions.max(axis=0))


def find_identified_coefficients(log_axes: FloatArray, laws: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the coefficients of `laws` [terms, 1 + axes] that the grid determines."""
    design = add_intercept(log_axes)
    jacobian = _compute_jacobian(design, laws) * _find_free_coefficients(design, laws)
    is_overdetermined = len(log_axes) > np.linalg.matrix_rank(jacobian)
    return find_identified_parameters(jacobian).reshape(laws.shape) & is_overdetermined


def find_identified_parameters(jacobian: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the parameters that cannot change without changing the fit."""
    _, singular_values, right_vectors = np.linalg.svd(jacobian, full_matrices=False)
    row_space = right_vectors[singular_values > 1e-7 * singular_values[0]]
    return np.sum(row_space**2, axis=0) > 1 - 1e-6


def add_intercept(log_axes: FloatArray) -> FloatArray:
    return np.column_stack([np.ones(len(log_axes)), log_axes])


def _compute_term_fractions(design: FloatArray, laws: FloatArray) -> FloatArray:
    """Return each term's fraction [..., terms, cells] of the sum of `laws`."""
    return special.softmax(laws @ design.T, axis=-2)


def _find_free_coefficients(design: FloatArray, laws: FloatArray) -> NDArray[np.bool_]:
    """Return a flat mask of the coefficients of the terms that are not negligible."""
    is_term_free = _compute_term_fractions(design, laws).max(axis=1) >= _MIN_TERM_FRACTION
    return np.repeat(is_term_free, laws.shape[1])


def _compute_jacobian(design: FloatArray, laws: FloatArray) -> FloatArray:
    """Return the derivatives [..., cells, terms * (1 + axes)] of the logarithm of the laws' sum."""
    derivatives = _compute_term_fractions(design, laws).mT[..., None] * design[:, None]
    return derivatives.reshape(*derivatives.shape[:-2], -1)
