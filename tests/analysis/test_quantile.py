"""Verdicts on a quantile, for distributions whose quantiles are known."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from repjax import InputError, fit_scaling, load
from repjax.analysis.bootstrap import estimate_statistic
from repjax.report import plot_regret, write_report
from repjax.report.tables import build_seed_statistics_table

N = np.array([1e4, 1e5, 1e6, 1e7])


def make_results(regret, **axes):
    return xr.Dataset({"regret": ((*axes, "seed"), regret)}, axes)


def test_constant_equals_quantile_of_the_distribution():
    regret = np.sqrt(N)[:, None] * np.random.default_rng(0).exponential(size=(4, 20_000))
    fit = fit_scaling(make_results(regret, N=N), bound="sqrt(N)", quantile=0.9, resamples=100)
    standard_error = (0.9 / 0.1 / regret.size) ** 0.5
    constant = fit.constants["first"]
    assert fit.verdict == "consistent"
    assert fit.quantile == 0.9
    assert constant.value == pytest.approx(np.log(10), abs=4 * standard_error)
    assert constant.high - constant.low == pytest.approx(2 * 1.96 * standard_error, rel=0.35)
    assert "0.9 quantile of regret is consistent" in repr(fit)


def test_a_bound_can_hold_for_the_mean_and_fail_for_the_tail():
    # A fraction N^(-0.2) of the seeds has regret N^0.7, so the mean is √N and the tail is not.
    is_in_tail = (np.arange(8000) + 0.5) / 8000 < N[:, None] ** -0.2
    results = make_results(np.where(is_in_tail, N[:, None] ** 0.7, 1.0), N=N)
    mean_fit = fit_scaling(results, bound="sqrt(N)")
    tail_fit = fit_scaling(results, bound="sqrt(N)", quantile=0.99)
    assert (mean_fit.verdict, tail_fit.verdict) == ("consistent", "inconsistent")
    assert tail_fit.sides[0].growth == pytest.approx(0.7)
    assert "by 0.20" in repr(tail_fit)


def test_quantile_intervals_have_nominal_coverage():
    draws = xr.DataArray(np.random.default_rng(0).normal(size=(400, 300)), dims=["cell", "seed"])
    intervals = estimate_statistic(draws, 0.9, resamples=200)
    true_quantile = stats.norm.ppf(0.9)
    coverage = ((intervals.low < true_quantile) & (true_quantile < intervals.high)).mean()
    assert abs(coverage - 0.95) < 4 * (0.95 * 0.05 / 400) ** 0.5


@pytest.mark.parametrize(
    ("quantile", "message"),
    [(0.99, "Run 1,000 seeds"), (0.01, "Run 1,000 seeds"), (99, "between 0 and 1")],
)
def test_quantile_without_ten_seeds_beyond_it_is_rejected(quantile, message):
    with pytest.raises(InputError, match=message):
        fit_scaling(make_results(np.ones((4, 999)), N=N), bound="sqrt(N)", quantile=quantile)


def test_bound_without_r_is_tested_at_the_worst_r():
    r = np.array([4, 16])
    regret = (r[:, None] * np.sqrt(N))[..., None] * [1, 1.01]
    results = make_results(regret, r=r, N=N).assign_coords(d=48)
    fit = fit_scaling(results, bound="d*sqrt(N)")
    assert fit.verdict == "consistent"
    assert [side.axis for side in fit.sides] == ["N"]
    assert fit.constants["first"].value == pytest.approx(16 * 1.005 / 48)
    # From r = 4 to 16, (ln r)² grows as r does, so the bound may hide only one logarithm.
    assert fit_scaling(results, bound="sqrt(N)", logs=1).verdict == "inconsistent"


def test_report_names_the_quantile_and_tabulates_the_spread(small_sweep, tmp_path):
    results = load(small_sweep).isel(policy=[0])
    (fit,) = write_report(results, tmp_path, quantile=0.65).values()
    (entry,) = json.loads((tmp_path / "fit.json").read_text()).values()
    page = (tmp_path / "report.html").read_text("utf-8")
    assert entry["quantile"] == 0.65
    assert "Does the 0.65 quantile of regret follow" in page
    ax = plot_regret(results, "tau", at={"d": 6, "N": 1e4}, fit=fit)
    cell = results.sel(d=6, N=1e4)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), cell.regret.quantile(0.65, "seed")[0])
    assert ax.get_ylabel() == "0.65 quantile of regret"
    last_regrets = cell.regret.values[0, -1]
    table_values = build_seed_statistics_table(results).iloc[-1, -1].replace(",", "").split(" / ")
    expected = [np.median(last_regrets), last_regrets.mean(), last_regrets.max()]
    assert list(map(float, table_values)) == pytest.approx(expected, 1e-3)


def test_cli_errors_omit_python_only_advice(run_cli, small_sweep, tmp_path):
    assert "Run 1,000 seeds" in run_cli("report", small_sweep, "--quantile", "0.99").stderr
    noise_kinds = xr.DataArray(["gaussian", "rademacher"], dims="noise_kind", name="noise_kind")
    results = load(small_sweep).drop_vars("noise_kind", errors="ignore")
    results.assign(regret=results.regret.expand_dims(noise_kind=noise_kinds)).to_netcdf("a.nc")
    stderr = run_cli("report", "a.nc", "--bound", "tau*sqrt(N)").stderr
    assert "vary noise_kind" in stderr
    assert "Sweep again" in stderr
    assert "results.sel" not in stderr


def test_results_file_with_a_flipped_bit_is_rejected(small_sweep, tmp_path):
    content = (small_sweep / "results.nc").read_bytes()
    for index in np.random.default_rng(0).integers(len(content) - 64, size=20):
        corrupted = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        (tmp_path / "results.nc").write_bytes(corrupted)
        with pytest.raises(InputError, match="is damaged"):
            load(tmp_path)
