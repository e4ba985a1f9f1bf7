"""Statistical comparisons whose tolerance is four standard errors."""

import numpy as np
from scipy import stats


def compute_standard_error(sample):
    sample = np.asarray(sample, float)
    return sample.std(ddof=1) / np.sqrt(sample.size)


def assert_mean(sample, expected, expected_error=0.0):
    error = np.hypot(compute_standard_error(sample), expected_error)
    mean = float(np.mean(np.asarray(sample, float)))
    assert abs(mean - expected) <= 4 * error, (
        f"mean = {mean}, expected = {expected}, standard error = {error}"
    )


def assert_same_distribution(first, second):
    assert_mean(first, float(np.mean(second)), compute_standard_error(second))
    p_value = stats.ks_2samp(np.asarray(first), np.asarray(second)).pvalue
    assert p_value > 2 * stats.norm.sf(4)


def assert_same_results(actual, expected, rtol=1e-9):
    """Assert that two sweeps have the same variables, labels and numbers, up to rounding."""
    assert set(actual.variables) == set(expected.variables)
    for name, values in expected.variables.items():
        assert actual[name].dims == values.dims
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol, 10 * rtol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], values, err_msg=name)
