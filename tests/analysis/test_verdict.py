"""Verdicts on synthetic regret with a known formula, so that each bound is known true or false."""

import json

import numpy as np
import pytest
import xarray as xr

from repjax import InputError, fit_scaling
from repjax.analysis import expected_regret

NARROW = {"N": [1e4, 2e4, 4e4]}
WIDE = {"N": np.logspace(4, 12, 5)}
DECADES = {"N": [1e4, 1e5, 1e6]}
BELOW_ONE = {"noise": [1e-4, 1e-2, 0.5]}
ACROSS_ONE = {"noise": [0.01, 0.1, 1, 10, 100]}
FOUR_AXES = {"d": [12, 24, 48], "r": [2, 3, 6], "N": [1e4, 1e5, 1e6], "tau": [100, 400, 1600]}
THEOREM_REGRET = "2.5*d*sqrt(tau*r*N) + 1.3*tau*r*sqrt(N)"


def make_results(mean_regret, grid, relative_std=0.02, seeds=32, seed=0):
    """Return results whose mean regret is `mean_regret`: an array, or a Python expression."""
    results = xr.Dataset(coords=grid | {"seed": np.arange(seeds), "policy": ["p"]})
    draws = np.random.default_rng(seed).normal(1, relative_std, tuple(results.sizes.values()))
    noise_factor = xr.DataArray(draws, dims=tuple(results.sizes))
    namespace = {"sqrt": np.sqrt, "log": np.log} | {name: results[name] for name in grid}
    mean = eval(mean_regret, namespace) if isinstance(mean_regret, str) else mean_regret
    return results.assign(regret=noise_factor * mean)


def fit_synthetic_regret(mean_regret, grid, bound, **options):
    return fit_scaling(make_results(mean_regret, grid), bound=bound, resamples=20, **options)


@pytest.mark.parametrize(
    ("mean_regret", "grid", "bound", "verdict", "loose_axes"),
    [
        # True bounds, some of them only up to logarithms.
        ("sqrt(N)", NARROW, "sqrt(N)", "consistent", []),
        ("sqrt(N)", WIDE, "sqrt(N)", "consistent", []),
        ("sqrt(N)*log(N)", WIDE, "sqrt(N)", "consistent", []),
        ("sqrt(N)*log(N)**1.9", WIDE, "sqrt(N)", "consistent", []),
        ("sqrt(N)", WIDE, "sqrt(N)*log(N)", "consistent", []),
        ("log(1/noise)", {"noise": [1e-12, 1e-8, 1e-4]}, "1", "consistent", []),
        ("1 + noise**2", ACROSS_ONE, "1 + noise**2", "consistent", []),
        ("noise", {"noise": [0.1, 10], **NARROW}, "noise", "consistent", []),
        ("1 + noise", {"noise": [0, 0.01, 0.1]}, "1*(1 + noise)", "consistent", []),
        (THEOREM_REGRET, FOUR_AXES, None, "consistent", []),
        # False bounds.
        ("sqrt(N)", DECADES, "N**0.3", "inconsistent", []),
        ("d*(d - 1)", {"d": [2, 4, 8]}, "d", "inconsistent", []),
        ("sqrt(N)", WIDE, "N**0.36", "inconsistent", []),
        ("sqrt(N)*log(N)**3", WIDE, "sqrt(N)", "inconsistent", []),
        ("1 + noise**2", BELOW_ONE, "noise", "inconsistent", []),
        ("noise**-0.14", {"noise": [1e-12, 1e-8, 1e-4]}, "1", "inconsistent", []),
        ("1 + noise**2", ACROSS_ONE, "noise", "inconsistent", []),  # The two slopes cancel.
        ("1 + noise", ACROSS_ONE, "noise", "inconsistent", []),
        ("noise**2", ACROSS_ONE, "noise", "inconsistent", ["noise"]),
        ("tau*d*sqrt(N)", FOUR_AXES, None, "inconsistent", ["r"]),
        # Loose bounds.
        ("sqrt(N)", NARROW, "N", "consistent", ["N"]),
        ("sqrt(N)", WIDE, "N**0.64", "consistent", ["N"]),
        ("noise", BELOW_ONE, "sqrt(noise)", "consistent", ["noise"]),
        ("noise", ACROSS_ONE, "1*(1 + noise)", "consistent", ["noise"]),
        (THEOREM_REGRET, FOUR_AXES, "tau**2*d**3*r**2*N", "consistent", ["d", "r", "N", "tau"]),
        # Grids too small for a verdict.
        ("N", {"N": [1e4, 1.2e4, 1.5e4]}, "sqrt(N)", "inconclusive", []),
        ("N", {"N": [1e4, 1e8]}, "sqrt(N)", "inconclusive", []),
        ("1", {"noise": [0.6, 1, 1.8]}, "noise", "inconclusive", []),
        ("1 + noise", {"noise": [0.01, 20, 40]}, "noise", "inconclusive", []),
        ("noise", {"noise": [0.1, 10], **NARROW}, "1*(1 + noise)", "inconclusive", []),
        ("sqrt(N)*log(N)", NARROW, "sqrt(N)", "inconclusive", []),
        ("sqrt(N)", NARROW, "N**0.3", "inconclusive", []),
        # A power under the limit does not pass.
        ("sqrt(N)", NARROW, "N**0.4", "inconclusive", []),
        ("sqrt(N)", DECADES, "N**0.4", "inconclusive", []),
        ("sqrt(N)", WIDE, "N**0.4", "inconclusive", []),
        ("sqrt(N)", WIDE, "N**0.48", "inconclusive", []),
        ("sqrt(N)", {"N": [1e4, 1e6], "d": [2, 4]}, "N**0.4", "inconclusive", []),
        (f"({THEOREM_REGRET})*tau**0.1", FOUR_AXES, None, "inconclusive", []),
        # A lower-order term or a logarithm over the limit does not fail.
        ("d - 1", {"d": [2, 4, 8]}, "d", "inconclusive", []),
        ("d - 1", {"d": [2, 8], **DECADES}, "d", "inconclusive", []),
        ("N - 9000", DECADES, "N", "inconclusive", []),
        ("log(d)", {"d": [12, 24, 48]}, "1", "inconclusive", []),
    ],
)
def test_true_false_and_loose_bounds_get_their_verdicts(
    mean_regret, grid, bound, verdict, loose_axes
):
    fit = fit_synthetic_regret(mean_regret, grid, bound)
    assert (fit.verdict, fit.loose_along) == (verdict, loose_axes)
    assert ("The bound is loose" in repr(fit)) == (verdict == "consistent" and bool(loose_axes))


def test_the_oracles_exact_regret_rejects_a_power_of_n_that_is_too_low():
    regret = xr.DataArray([expected_regret(2, N) for N in WIDE["N"]], dims="N")
    results = make_results(10 * regret, WIDE).assign_coords(tau=10)
    fit = fit_scaling(results, bound="tau*N**0.36", resamples=20)
    assert fit.verdict == "inconsistent"
    assert "0.14, and logarithms explain 0.12" in repr(fit)
    lenient_fit = fit_scaling(results, bound="tau*N**0.36", logs=3, resamples=20)
    assert lenient_fit.verdict == "inconclusive"  # The slope is under the limit, but it persists.


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize(("power", "log_power"), [(0.1, 0), (0, 1), (0.3, 1.5), (-0.2, 2)])
def test_persistent_slope_recovers_a_power_multiplied_by_a_logarithm(power, log_power, scale):
    factor = f"{scale}*d**{power}*log(d)**{log_power}"
    fit = fit_scaling(make_results(f"({THEOREM_REGRET})*{factor}", FOUR_AXES, 0, 1))
    expected = min(power, fit.sides[0].slope.value)  # The fitted constants absorb a part.
    assert fit.sides[0].persistent_slope.value == pytest.approx(expected, abs=1e-4)
    assert all(side.persistent_slope.value < 1e-4 for side in fit.sides[1:])


def test_logs_limits_the_logarithms_but_not_a_lower_order_term():
    assert fit_synthetic_regret("log(N)", WIDE, "1", logs=0).verdict == "inconsistent"
    assert fit_synthetic_regret("d - 1", {"d": [2, 4, 8]}, "d", logs=0).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("mean_regret", "grid", "bound", "advice", "fixed_grid", "fixed_bound"),
    [
        ("sqrt(N)", WIDE, "N**0.4", "0.10 of it persists", WIDE, "N**0.5"),
        ("d - 1", {"d": [2, 4, 8]}, "d", "d further from 1", {"d": [8, 16, 32, 64]}, "d"),
        ("log(N)", NARROW, "1", "a wider range of N", WIDE, "1"),
        (
            "log(N)",
            {"N": [1e4, 1e12], "d": [2, 8]},
            "1",
            "Add a third value of N",
            {"N": [1e4, 1e8, 1e12], "d": [2, 8]},
            "1",
        ),
    ],
)
def test_following_the_advice_resolves_an_inconclusive_verdict(
    mean_regret, grid, bound, advice, fixed_grid, fixed_bound
):
    assert advice in repr(fit_synthetic_regret(mean_regret, grid, bound))
    assert fit_synthetic_regret(mean_regret, fixed_grid, fixed_bound).verdict == "consistent"


def test_a_bound_that_vanishes_with_the_noise_is_rejected_as_the_noise_falls():
    grid = {"noise": [1e-4, 1e-2, 1], "d": [4, 8], "tau": [10], "N": [1e6]}
    fit = fit_synthetic_regret("tau*sqrt(N)*(d + noise**2*(d - 1)/2)", grid, "noise*tau*d*sqrt(N)")
    assert fit.verdict == "inconsistent"
    assert "as noise falls" in repr(fit)
    assert fit.residual_slopes["noise"].value < 0 < fit.sides[-1].slope.value


@pytest.mark.parametrize("logs", [0, 1, 2])
@pytest.mark.parametrize("endpoints", [[1e4, 1e12], [1e-4, 1e-12]])
def test_limit_equals_slope_of_logarithm_to_the_power_logs(logs, endpoints):
    grid = {"noise": endpoints, "d": [1, 2]}
    fit = fit_scaling(make_results(f"abs(log(noise))**{logs}", grid, 0, 1), bound="1", logs=logs)
    side_from_one, side = fit.sides
    assert (side.start, side.end, side_from_one.limit) == (*endpoints, 0.15)
    assert side.limit == pytest.approx(side.slope.value, abs=1e-9)
    assert not side.may_exceed_limit
    assert not side.is_loose


def test_slope_at_its_limit_is_usually_inconclusive():
    """Each end of a 95 % interval misses with probability 2.5 %, so 9 misses in 60 are rare."""
    verdicts = [
        fit_scaling(
            make_results("N**0.15", NARROW, 0.3, 100, seed), bound="1", resamples=100
        ).verdict
        for seed in range(60)
    ]
    assert verdicts.count("inconclusive") > 60 - 9


def test_inconclusive_verdict_includes_advice():
    noisy_fit = fit_scaling(make_results("N**0.15", NARROW, 0.3), bound="1", resamples=100)
    assert "includes the 0.15 that logarithms explain. Run more seeds." in repr(noisy_fit)
    assert "Add noise = 1" in repr(
        fit_synthetic_regret("1 + noise", {"noise": [0.01, 20, 40]}, "noise")
    )
    assert "too narrow" in repr(fit_synthetic_regret("N", {"N": [10]}, "1"))


def test_loose_bound_is_reported_in_repr_and_json():
    fit = fit_scaling(make_results("sqrt(N)", WIDE, 0, 1), bound="N", logs=1)
    assert "The bound is loose along N" in repr(fit)
    entry = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    assert (entry["loose_along"], entry["logs"]) == (["N"], 1)
    slope = {"value": pytest.approx(-0.5), "low": None, "high": None}
    limit = pytest.approx(np.log(3) / np.log(1e8))
    growth = pytest.approx(0.5)
    side = {"axis": "N", "start": 1e4, "end": 1e12, "limit": limit, "slope": slope}
    side |= {"growth": growth, "persistent_slope": slope, "tolerance": 0.01, "max_decay": None}
    assert entry["sides"] == [side]


def test_the_worst_cell_is_given_as_a_ratio_to_the_fitted_bound():
    regret = np.array([1, 1, 4, 1, 1])
    constant = np.sum(1 / regret) / np.sum(1 / regret**2)  # It minimises Σ(c/regret − 1)².
    fit = fit_scaling(make_results(xr.DataArray(regret, dims="N"), WIDE, 0, 1), bound="1")
    assert fit.regret_over_fitted == pytest.approx({"min": 1 / constant, "max": 4 / constant})
    assert f"to {4 / constant:.2f} times that" in repr(fit)


def test_a_term_whose_constant_is_zero_has_dashes_for_exponents():
    fit = fit_synthetic_regret("tau*sqrt(N)*(3*r - 1)*(1 - 1/sqrt(N))", FOUR_AXES, None)
    assert fit.constants["first"].value == 0
    assert set(fit._make_exponent_table().loc["first term, fitted"]) == {"–"}
    for axis, exponent in fit.exponents["second"].items():
        assert exponent.value == pytest.approx(fit.power_law[axis].value, abs=1e-6)


@pytest.mark.parametrize("seeds", [1, 8])
def test_tiny_exponent_is_formatted_as_zero_but_tiny_constant_is_not(seeds):
    fit = fit_scaling(make_results("2e-7*N**-1e-7", WIDE, 1e-7, seeds), bound="1", resamples=20)
    assert fit._make_exponent_table().loc["one power law", "N"] == "0.00"
    assert "Fitted bound: 0.0000002" in repr(fit)


@pytest.mark.parametrize("logs", [-1, np.nan, np.inf, "2", True, None])
def test_logs_must_be_a_non_negative_number(logs):
    with pytest.raises(InputError, match="logs = "):
        fit_synthetic_regret("N", WIDE, "N", logs=logs)
