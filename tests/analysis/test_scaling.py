import json

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from repjax import InputError, fit_scaling
from repjax.analysis import expected_regret, mean_interval, paired_difference, regret_over_bound

GRID = {"d": [12, 24, 48], "r": [2, 3, 6], "N": [10**4, 10**5, 10**6], "tau": [100, 400, 1600]}


def compute_theorem_regret(d, r, N, tau):
    return 2.5 * d * np.sqrt(1.0 * tau * r * N) + 1.3 * tau * r * np.sqrt(N)


def compute_no_transfer_regret(d, r, N, tau):
    return 1.3 * tau * d * np.sqrt(N) + 0 * r


def make_results(regret_fn, relative_std=0.0, seeds=50, seed=0, **grid):
    results = xr.Dataset(coords=GRID | grid | {"seed": np.arange(seeds), "policy": ["p"]})
    zeros = xr.DataArray(np.zeros(tuple(results.sizes.values())), dims=tuple(results.sizes))
    noise_factor = zeros + np.random.default_rng(seed).normal(1, relative_std, zeros.shape)
    return results.assign(
        regret=regret_fn(results.d, results.r, results.N, results.tau) * noise_factor
    )


def get_values(estimates):
    return [estimate.value for estimate in estimates.values()]


@pytest.mark.parametrize(
    ("k", "N", "expected"), [(20, 1e4, 2673.96), (3, 1e4, 397.00), (10, 2500, 662.59)]
)
def test_expected_regret_matches_reference_values(k, N, expected):
    assert expected_regret(k, N) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("k", "n"), [(2, 1), (20, 100), (4096, 5000), (3, 10**6), (4096, 10**6)])
def test_expected_regret_matches_numerical_integration(k, n):
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    parallel_component = np.sqrt(n) + nodes

    def compute_mean_gap(probability):
        orthogonal_norm = stats.chi.ppf(probability, k - 1)
        cosines = parallel_component / np.hypot(parallel_component, orthogonal_norm)
        return weights @ (1 - cosines) / weights.sum()

    mean_gap, _ = integrate.quad(compute_mean_gap, 0, 1, epsabs=0, epsrel=1e-5)
    expected = k * n + (10**12 - k * n) * mean_gap
    assert expected_regret(k, 10**12, pulls=n) == pytest.approx(
        expected, rel=3e-3 if n == 1 else 1e-4
    )


@settings(max_examples=10)
@given(
    st.floats(0.5, 4), st.floats(0.5, 4), st.lists(st.floats(-0.15, 0.15), min_size=8, max_size=8)
)
def test_the_free_fit_recovers_any_exponents_near_the_theorems(c1, c2, shifts):
    expected = np.array([[1, 0.5, 0.5, 0.5], [0, 1, 0.5, 1]]) + np.reshape(shifts, (2, 4))

    def compute_regret(d, r, N, tau):
        first_term, second_term = (
            (d / 24) ** d_power
            * (r / 3) ** r_power
            * (N / 1e5) ** N_power
            * (tau / 400) ** tau_power
            for d_power, r_power, N_power, tau_power in expected
        )
        return 3e5 * (c1 * first_term + c2 * second_term)

    fit = fit_scaling(make_results(compute_regret, seeds=2), resamples=2)
    # A term whose constant is 0 has no exponents.
    assume(all(constant.value > 0 for constant in fit.constants.values()))
    exponents = [get_values(fit.exponents[term]) for term in ("first", "second")]
    np.testing.assert_allclose(exponents, expected, atol=1e-4)


def test_noisy_data_give_the_constants_and_exponents_within_their_intervals():
    fit = fit_scaling(make_results(compute_theorem_regret, relative_std=0.1), resamples=200)
    groups = [fit.constants, *fit.exponents.values()]
    estimates = [estimate for group in groups for estimate in group.values()]
    true_values = [2.5, 1.3, 1, 0.5, 0.5, 0.5, 0, 1, 0.5, 1]
    for estimate, true_value in zip(estimates, true_values, strict=True):
        standard_error = (estimate.high - estimate.low) / (2 * 1.96)
        assert 0 < standard_error < 0.1
        assert abs(estimate.value - true_value) < 4 * standard_error
    assert fit.verdict == "consistent"
    assert fit.misfit["worst"] < 4 * 0.1 / 50**0.5
    assert "consistent with" in repr(fit)
    assert "<table" in fit._repr_html_()


def test_no_transfer_regret_is_inconsistent_regardless_of_label():
    results = make_results(compute_no_transfer_regret, relative_std=0.05).assign_coords(
        policy=["seqrepl"]
    )
    fit = fit_scaling(results, "seqrepl", resamples=20)
    assert fit.verdict == "inconsistent"
    np.testing.assert_allclose(get_values(fit.power_law), [1, 0, 0.5, 1], atol=0.01)


@pytest.mark.parametrize("regret_fn", [compute_theorem_regret, compute_no_transfer_regret])
@pytest.mark.parametrize("axis", ["d", "N", "tau"])
def test_single_axis_that_cannot_reject_no_transfer_is_inconclusive(regret_fn, axis):
    fixed_axes = {name: values[1] for name, values in GRID.items() if name != axis}
    fit = fit_scaling(make_results(regret_fn, **fixed_axes), resamples=5)
    entry = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    assert entry["verdict"] == "inconclusive"
    assert all(entry["exponents"]["first"][name] is None for name in fixed_axes)
    assert (entry["constants"]["first"] is None) == (axis == "N")


def test_collinear_axes_have_no_exponents():
    d = np.array([10, 20, 40, 80])
    results = make_results(compute_theorem_regret, d=("cell", d), N=("cell", 100 * d**2))
    fit = fit_scaling(results, resamples=5)
    assert fit.exponents["first"]["d"] is None
    assert fit.power_law["N"] is None
    assert fit.exponents["second"]["tau"].value == pytest.approx(1, abs=1e-4)


def test_a_term_that_is_absent_has_no_exponents():
    fit = fit_scaling(
        make_results(lambda d, r, N, tau: tau * r * N**0.5 + 0 * d, 0.01), resamples=5
    )
    assert set(fit.exponents["first"].values()) == {None}
    assert fit.exponents["second"]["r"].value == pytest.approx(1, abs=0.01)


def test_missing_cells_and_cells_outside_the_theorem_are_excluded():
    results = make_results(compute_theorem_regret, seeds=1)
    results["outside_theorem"] = results.tau == 100
    results["regret"] = results.regret.where(results.tau > 100, 1.0).where(results.d > 12)
    fit = fit_scaling(results)
    assert (fit.cells, fit.cells_left_out) == (36, 45)
    assert fit.to_dict()["constants"]["first"] == {
        "value": pytest.approx(2.5),
        "low": None,
        "high": None,
    }


def test_fit_rejects_unknown_policy_and_unmodelled_axis():
    with pytest.raises(InputError, match='policy = "q" is not known'):
        fit_scaling(make_results(compute_theorem_regret), "q")
    with pytest.raises(InputError, match=r"results.sel\(noise="):
        fit_scaling(make_results(compute_theorem_regret, noise=[1, 2]))


def test_mean_intervals_have_nominal_coverage():
    draws = xr.DataArray(np.random.default_rng(0).normal(size=(2000, 400)), dims=("cell", "seed"))
    intervals = mean_interval(draws, resamples=4000)
    coverage = float(((intervals.low < 0) & (intervals.high > 0)).mean())
    assert abs(coverage - 0.95) < 4 * (0.95 * 0.05 / 2000) ** 0.5


def test_paired_difference_cancels_shared_variation():
    shared_regret = np.random.default_rng(0).normal(0, 1000, 100)
    results = xr.Dataset(
        {"regret": (("policy", "seed"), [shared_regret + 2, shared_regret])}, {"policy": ["a", "b"]}
    )
    np.testing.assert_allclose(paired_difference(results, "a", "b").to_dataarray(), 2)


def test_regret_over_bound_lies_between_the_two_constants():
    ratio = regret_over_bound(make_results(compute_theorem_regret)).value
    assert 1.3 < ratio.min() < ratio.max() < 2.5
    first_term = 12 * (100 * 2) ** 0.5
    second_term = 100 * 2
    expected = (2.5 * first_term + 1.3 * second_term) / (first_term + second_term)
    assert ratio.sel(d=12, r=2, N=10**4, tau=100).item() == pytest.approx(expected)
