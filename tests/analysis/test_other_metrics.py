"""Fits and differences of metrics other than regret, on synthetic power laws."""

import numpy as np
import pytest
import xarray as xr

from repjax import InputError, RepjaxWarning, fit_scaling
from repjax.analysis import paired_difference
from repjax.analysis.bounds import Bound

D = xr.DataArray([4, 8, 16], dims="d")
N = xr.DataArray([1e4, 1e5, 1e6, 1e7], dims="N")


def make_results(mean, relative_std=0.2, seed_count=200):
    """Return one policy's `error` with the given mean, beside a regret with other exponents."""
    noise = np.random.default_rng(0).normal(1, relative_std, (D.size, N.size, seed_count))
    factors = xr.DataArray(noise, {"d": D, "N": N}, ["d", "N", "seed"])
    variables = {"regret": factors * N, "error": factors * mean}
    return xr.Dataset(variables).expand_dims(policy=["a"])


def fit_error(results, **options):
    return fit_scaling(results, metric="error", resamples=50, **options)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_falling_bound_recovers_constant_and_negative_exponent(scale):
    fit = fit_error(make_results(scale * 3 * D / np.sqrt(N)), bound="d/sqrt(N)")
    assert (fit.verdict, fit.loose_along) == ("consistent", [])
    assert fit.constants["first"].value == pytest.approx(3 * scale, rel=4 * 0.2 / 2400**0.5, abs=0)
    for exponents in fit.exponents["first"], fit.power_law:
        assert exponents["d"].value == pytest.approx(1, abs=0.03)
        assert exponents["N"].value == pytest.approx(-0.5, abs=0.01)
    assert "mean error of a is consistent with d/√N" in repr(fit)
    assert "along N it falls at least as fast as the bound" in repr(fit)
    assert "regret" not in repr(fit) + fit._repr_html_()
    printed_constant = float(str(fit.constants["first"]).split()[0])
    assert printed_constant == pytest.approx(3 * scale, rel=0.05, abs=0)


@pytest.mark.parametrize(
    ("mean", "bound", "expected_verdict", "expected_loose_axes"),
    [
        (D / np.sqrt(N), "d/N", "inconsistent", []),
        (D / np.sqrt(N), "d*N**-0.7", "inconsistent", []),
        (D / np.sqrt(N), "1/sqrt(N)/d**2", "inconsistent", []),
        (D + 0 * N, "d/sqrt(N)", "inconsistent", []),
        (D / np.sqrt(N), "d*N**-0.25", "consistent", ["N"]),
        (D / np.sqrt(N), "d", "consistent", ["N"]),
        (D / np.sqrt(N) + 100 * D**2 / N, "d/sqrt(N) + d**2/N", "consistent", []),
        (D / np.sqrt(N) * np.log(N), "d/sqrt(N)", "consistent", []),
        (D / np.sqrt(N) * (1 - 30 / np.sqrt(N)), "d/sqrt(N)", "consistent", []),
        (D * N**-0.4, "d/sqrt(N)", "inconclusive", []),
    ],
)
def test_verdict_on_falling_bound(mean, bound, expected_verdict, expected_loose_axes):
    fit = fit_error(make_results(mean, relative_std=0.02), bound=bound)
    assert (fit.verdict, fit.loose_along) == (expected_verdict, expected_loose_axes)


def test_evidence_is_unchanged_if_metric_and_bound_are_divided_by_n():
    growing = fit_error(make_results(D * N**0.6), bound="d*sqrt(N)")
    falling = fit_error(make_results(D * N**-0.4), bound="d/sqrt(N)")
    for expected, actual in zip(growing.sides, falling.sides, strict=True):
        assert actual.slope == pytest.approx(expected.slope)
        assert actual.persistent_slope == pytest.approx(expected.persistent_slope)
        assert (actual.limit, actual.tolerance) == pytest.approx(
            (expected.limit, expected.tolerance)
        )
    assert falling.sides[1].slope.value == pytest.approx(0.1, abs=0.01)
    assert falling.sides[1].growth == pytest.approx(-0.4, abs=0.01)


@pytest.mark.parametrize(
    ("formula", "expected_text", "expected_latex"),
    [
        ("d/sqrt(N)", "d/√N", r"\frac{d}{\sqrt{N}}"),
        ("d*N**-0.5", "d·N^(−0.5)", r"d\,{N}^{-0.5}"),
        ("N**(-1/3)", "N^((−1)/3)", r"{N}^{\frac{-1}{3}}"),
    ],
)
def test_negative_exponents_are_typeset(formula, expected_text, expected_latex):
    bound = Bound.from_text(formula, None)
    assert (bound.format_text(), bound.format_latex_terms()) == (expected_text, [expected_latex])


def test_without_a_bound_there_are_exponents_and_no_verdict():
    results = make_results(D / np.sqrt(N)).assign(outside_theorem=N < 1e9)
    fit = fit_error(results)
    log_means = np.log(results.error.mean("seed")).mean(["policy", "d"])
    assert fit.power_law["N"].value == pytest.approx(np.polyfit(np.log(N), log_means, 1)[0])
    assert (fit.verdict, fit.cells) == (None, 12)
    expected_keys = {"metric", "power_law", "misfit", "cells", "cells_left_out", "seeds"}
    assert fit.to_dict().keys() == expected_keys
    assert "regret" not in repr(fit) + fit._repr_html_()
    assert fit_error(results, where="d > 4").cells == 8
    with pytest.raises(InputError, match="No numeric key varies"):
        fit_error(results.isel(d=0, N=0))


def test_quantile_of_a_metric_is_fitted():
    results = make_results(D / np.sqrt(N))
    fit = fit_error(results, bound="d/sqrt(N)", quantile=0.9)
    assert fit.constants["first"].value == pytest.approx(1 + 0.2 * 1.2816, abs=0.03)
    assert "0.9 quantile of error" in repr(fit)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("eror", 'metric = "eror" .* store: regret, error. Did you mean "error"'),
        ("simple_regret", r'error. A built-in .* metrics = \["simple_regret"\]'),
        ("simple_regert", r'Did you mean "simple_regret"\? A built-in'),
        ("N", 'metric = "N" is not in the results'),
        (["error"], "is not in the results"),
    ],
)
def test_unknown_metric_is_rejected(metric, message):
    with pytest.raises(InputError, match=message):
        fit_scaling(make_results(D / N), metric=metric)


@pytest.mark.parametrize(
    ("seed_values", "message"),
    [
        ([0] * 200, 'mean error is 0 at policy = "a", d = 4, N = 10000000.* more seeds'),
        ([-2] * 200, "mean error is -2 at .* `where`"),
        ([1] + [0] * 199, "of the bootstrap resamples, most often at .* d = 4, N = 10000000"),
        ([np.nan] * 3 + [1] * 197, "NaN or infinite in 3 of the 200 seeds at .* d = 4"),
        ([np.nan] * 200, "NaN or infinite in 200 of the 200 seeds"),
        ([np.inf] + [1] * 199, "NaN or infinite in 1 of"),
    ],
)
def test_cell_without_a_logarithm_is_rejected_unless_excluded(seed_values, message):
    results = make_results(D / np.sqrt(N))
    results.error[0, 0, -1] = seed_values
    with pytest.raises(InputError, match=message):
        fit_error(results, bound="d/sqrt(N)")
    assert fit_error(results, bound="d/sqrt(N)", where="N < 1e7").cells == 9


def test_skipped_cell_is_left_out():
    results = make_results(D / np.sqrt(N))
    fit = fit_error(results.where(results.d > 4), bound="d/sqrt(N)")
    assert (fit.cells, fit.cells_left_out) == (8, 4)


def make_paired_results(delays):
    dims = ("policy", "seed")
    variables = {"regret": (dims, np.ones_like(delays)), "delay": (dims, delays)}
    return xr.Dataset(variables, {"policy": ["a", "b"]})


def test_paired_difference_uses_the_seeds_defined_for_both_policies():
    results = make_paired_results([[3, np.nan, 9, 50], [1, 2, 5, np.nan]])
    with pytest.warns(RepjaxWarning, match="delay of [ab] is NaN in 1 of 4 runs"):
        difference = paired_difference(results, "a", "b", metric="delay")
    assert (difference.value, difference.low, difference.high) == (3, 2, 4)


def test_policy_that_lacks_the_diagnostic_is_rejected():
    results = make_paired_results([[1, 2], [np.nan, np.nan]])
    message = 'metric = "delay" is NaN in every seed of b: .* from: regret'
    with pytest.raises(InputError, match=message):
        paired_difference(results, "a", "b", metric="delay")
    with pytest.raises(InputError, match=message):
        fit_scaling(results, "b", metric="delay")
