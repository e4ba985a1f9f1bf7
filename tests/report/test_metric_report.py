"""Tables, figures and reports of metrics other than regret, on synthetic results."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

from repjax import InputError, RepjaxWarning, fit_scaling, report
from repjax.report import tables
from repjax.report.export import export_csv
from repjax.report.figures import generate_figures
from repjax.report.terminal import format_results
from repjax.sweep.store.report_files import REPORT_FILES

METRIC = "_top_arm_gap"
N = np.array([1e4, 1e5, 1e6])


@pytest.fixture
def results():
    """Results of two policies whose metric is 1/√N and 2/√N. The first has the higher regret."""
    rng = np.random.default_rng(0)
    dims = ("policy", "N", "seed")
    gaps = rng.normal(1, 0.05, (2, 3, 40)) * np.outer([1, 2], N**-0.5)[..., None]
    curves = gaps.mean(axis=-1, keepdims=True) * [3, 2, 1]
    variables = {
        "regret": (dims, rng.normal(1, 0.05, (2, 3, 40)) * np.outer([2, 1], N**0.5)[..., None]),
        METRIC: (dims, gaps),
        f"{METRIC}_curve": (("policy", "N", "checkpoint"), curves),
        f"{METRIC}_curve_se": (("policy", "N", "checkpoint"), curves / 100),
    }
    defaults = {"outside_theorem": True, "skipped": False, "reason": "", "engine": "tasks"}
    variables |= {name: (dims[:2], np.full((2, 3), value)) for name, value in defaults.items()}
    coords = {"policy": ["a", "b"], "N": N, "seed": range(40), "task": ("checkpoint", [1, 2, 3])}
    attributes = dict.fromkeys(["dtype", "device", "repjax_version", "jax_version"], "")
    return xr.Dataset(variables, coords, attributes | {"metrics": f'["{METRIC}"]', "spec": "{}"})


def read_page_text(directory):
    return re.sub(r'src="[^"]*"', "", (directory / "report.html").read_text("utf-8"))


def test_comparison_table_ranks_by_the_metric(results):
    table = report.comparison_table(results, metric=METRIC)
    np.testing.assert_allclose(table["mean"], results[METRIC].values.mean(axis=-1))
    assert table["bold"].values.tolist() == [[True] * 3, [False] * 3]
    one_cell = results.isel(N=0)
    assert list(report.comparison_table(one_cell, metric=METRIC)["mean"]) == [METRIC]
    assert r"Policy & \_top\_arm\_gap \\" in report.latex_table(one_cell, metric=METRIC)


def test_nan_seeds_are_omitted_with_a_warning_and_counted(results):
    results[METRIC][0, 0, :10] = np.nan
    results[METRIC][1] = np.nan
    with pytest.warns(RepjaxWarning) as records:
        table = report.comparison_table(results, metric=METRIC)
        latex = report.latex_table(results, metric=METRIC)
    assert "of a is NaN in 10 of 120 runs" in str(records[0].message)
    assert "of b is NaN in every seed" in str(records[1].message)
    defined_values = results[METRIC].values[0, 0, 10:]
    assert table["mean"].iloc[0, 0] == pytest.approx(defined_values.mean())
    assert table["error"].iloc[0, 0] == pytest.approx(stats.sem(defined_values))
    assert table["mean"].loc["b"].isna().all()
    assert "(30 of 40 seeds)" in latex
    assert "(30 of 40 seeds)" in format_results(results)
    assert "undefined" in format_results(results)


@pytest.mark.parametrize("scale", [1e-12, 1e-6, -1e-6, 1e-3, 1, 1e9])
def test_entries_keep_their_significant_digits(results, scale):
    results = results.isel(N=0)
    results[METRIC] = 100 * scale * results[METRIC]
    first, second = results[METRIC].values

    def parse_last_entry(table):
        entry = table.iloc[0, -1].replace(",", "")
        return [float(text) for text in re.findall(r"-?[\d.]+(?:e-\d+)?", entry)]

    mean, error = parse_last_entry(tables.build_mean_table(results, False, METRIC))
    assert abs(mean - second.mean()) < 0.05 * stats.sem(second)
    assert error == pytest.approx(stats.sem(second), rel=0.05, abs=0)
    difference, low, high = parse_last_entry(tables.build_difference_table(results, METRIC))
    assert difference == pytest.approx((second - first).mean(), rel=0.005, abs=0)
    assert low < difference < high
    statistics = parse_last_entry(tables.build_seed_statistics_table(results, METRIC))
    expected = [np.median(second), second.mean(), second.max()]
    assert statistics == pytest.approx(expected, rel=0.005, abs=0)


def test_terminal_has_a_row_per_cell_with_the_paired_difference(results):
    for name, text in zip(["regret", METRIC], format_results(results).split("\n\n"), strict=True):
        header, *rows = (line.replace(",", "").split() for line in text.splitlines())
        assert header == ["N", "policy", name, "minus", "a"]
        assert [(float(row[0]), row[1]) for row in rows] == [(x, y) for x in N for y in "ab"]
        first, second = results[name].values[:, -1]
        expected = [second.mean(), stats.sem(second), (second - first).mean()]
        expected.append(stats.sem(second - first))
        actual = [float(text) for text in rows[-1][2:] if text != "±"]
        assert actual == pytest.approx(expected, rel=0.05)
    assert "minus" not in format_results(results.isel(policy=[0]))


def test_plots_draw_the_metric_and_its_falling_bound(results):
    fit = fit_scaling(results, "b", metric=METRIC, bound="1/sqrt(N)", resamples=20)
    scaling_ax, collapse_ax, curves_ax = Figure().subplots(3)
    report.plot_regret(results, "N", metric=METRIC, fit=fit, ax=scaling_ax)
    np.testing.assert_allclose(scaling_ax.lines[0].get_ydata(), results[METRIC][0].mean("seed"))
    bound_x, bound_y = scaling_ax.lines[-1].get_data()
    np.testing.assert_allclose(bound_y, 2 / np.sqrt(bound_x), rtol=0.02)
    report.plot_collapse(results, metric=METRIC, fit=fit, ax=collapse_ax)
    assert f" {METRIC} = bound" in collapse_ax.get_legend_handles_labels()[1]
    report.plot_curves(results, metric=METRIC, at={"N": 1e4}, ax=curves_ax)
    np.testing.assert_allclose(curves_ax.lines[1].get_ydata(), results[f"{METRIC}_curve"][1, 0])
    assert {ax.get_ylabel() for ax in scaling_ax.figure.axes} == {f"mean {METRIC}"}
    with pytest.raises(InputError, match=f'Pass metric="{METRIC}"'):
        report.plot_regret(results, "N", fit=fit)
    with pytest.raises(InputError, match="has no default bound"):
        report.plot_collapse(results, metric=METRIC)


def test_report_of_a_metric_replaces_that_of_regret_and_never_names_it(results, tmp_path):
    (tmp_path / "figures").mkdir()
    user_files = {"notes.txt", "figures/mine.png"}
    for name in (*REPORT_FILES, *user_files):
        (tmp_path / name).write_text("regret")
    fits = report.write_report(results, tmp_path, metric=METRIC, bound="1/sqrt(N)")
    assert [fit.verdict for fit in fits.values()] == ["consistent"] * 2
    figure_names = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert figure_names == {"scaling", "collapse", "curves", "mine"}
    assert all((tmp_path / name).read_text() == "regret" for name in user_files)
    assert not re.search("regret|theorem", read_page_text(tmp_path), re.IGNORECASE)
    assert json.loads((tmp_path / "fit.json").read_text())["a"]["metric"] == METRIC
    for name in ("table.tex", "exponents.tex"):
        latex = (tmp_path / name).read_text()
        assert r"ean \_top\_arm\_gap" in latex
        assert "regret" not in latex.lower()


@pytest.fixture
def disable_figures(monkeypatch):
    monkeypatch.setattr("repjax.report.page.generate_figures", lambda *_: [])


def test_report_without_a_bound_has_exponents_and_no_verdict(results, tmp_path, disable_figures):
    results.attrs["tests_theorem"] = True
    fits = report.write_report(results, tmp_path, metric=METRIC)
    assert fits["a"].power_law["N"].value == pytest.approx(-0.5, abs=0.01)
    assert not re.search("regret|theorem|is (in)?con", read_page_text(tmp_path), re.IGNORECASE)
    assert "Bound" not in (tmp_path / "exponents.tex").read_text()


def test_report_warns_about_a_policy_that_it_cannot_fit(results, tmp_path, disable_figures):
    results[METRIC][0, -1] = 0
    with pytest.warns(RepjaxWarning, match=f"No fit: a: The mean {METRIC} is 0 at"):
        assert list(report.write_report(results, tmp_path, metric=METRIC, bound="1/N")) == ["b"]
    with pytest.raises(InputError, match="is 0 at"):
        report.write_report(results.sel(policy=["a"]), tmp_path, metric=METRIC, bound="1/N")


def test_default_report_and_export_include_requested_metrics(results, tmp_path):
    report.write_report(results, tmp_path)
    page = read_page_text(tmp_path)
    assert f'alt="The final mean {METRIC} against each parameter' in page
    assert f"<h2>{METRIC} minus that of a</h2>" in page
    export_csv(results, tmp_path / "all.csv")
    exported_values = pd.read_csv(tmp_path / "all.csv")[METRIC]
    np.testing.assert_allclose(exported_values, results[METRIC].values.ravel())


def test_curve_with_one_checkpoint_is_drawn_as_final_values(results):
    cell = results.isel(N=0)
    cell[f"{METRIC}_curve"][:, :-1] = np.nan
    (item,) = generate_figures(cell, None, None, False, METRIC)
    drawn_means = [line.get_xdata()[0] for line in item.figure.axes[0].lines]
    np.testing.assert_allclose(drawn_means, cell[METRIC].values.mean(axis=-1))
