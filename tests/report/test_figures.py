"""The plots, and the selection of a report's figures."""

import io
import itertools
import json
import warnings

import numpy as np
import pytest
from compiling import compile_quickly
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import repjax
from repjax import InputError, report
from repjax.report.figures import generate_figures

CELL_SELECTOR = {"N": 400, "tau": 40}


@pytest.fixture(scope="module")
def results(small_sweep):
    yield repjax.load(small_sweep)
    pyplot.close("all")


@pytest.fixture(scope="module")
def round_engine_results():
    env = {"name": "switching", "d": 4, "r": 1, "N": 200, "tau": [5, 12], "contexts": 1}
    policies = [{"name": "lints", "prior": "learned"}, {"name": "adarepl"}, {"name": "autorepl"}]
    spec = {"seeds": 16, "env": env | {"noise": 0.2}, "policy": policies}
    with compile_quickly():
        return repjax.run_sweep(spec, progress=False)


def collect_report_figures(results):
    """Return the figures by name, and the text that replaces the omitted ones."""
    items = list(generate_figures(results, None, None))
    figures = {item.name: item.figure for item in items if not isinstance(item, str)}
    summary = " ".join(item for item in items if isinstance(item, str))
    return figures, summary


def test_regret_per_task_sums_to_the_total_regret(results):
    ax = report.plot_regret_per_task(results, at=CELL_SELECTOR)
    tasks, regrets = ax.lines[0].get_data()
    assert list(tasks) == list(range(1, 41))
    assert regrets.sum() == pytest.approx(results.regret.sel(d=6, **CELL_SELECTOR)[0].values.mean())
    # Above 100 tasks a point is a mean over several. RE has the same expected regret in each.
    ax = report.plot_regret_per_task(results, at={"N": 400, "tau": 160})
    regrets = ax.lines[2].get_ydata()
    assert regrets == pytest.approx(repjax.analysis.expected_regret(6, 400), rel=0.15)


def test_at_rejects_a_value_of_a_fixed_parameter_that_was_not_run(results):
    with pytest.raises(repjax.InputError, match=r"r = 99 was not run. Choose from \[2\]"):
        report.plot_curves(results, at={"r": 99})


@pytest.mark.parametrize("N", [400, 1e4])
def test_at_selects_on_a_parameter_that_varies_together_with_others(results, N):
    listed_cells = results.sel(d=6).stack(cell=["N", "tau"]).reset_index("cell")
    (line, *_) = report.plot_curves(listed_cells, at={"N": N, "tau": 20, "r": 2}).lines
    expected = results.regret.sel(d=6, N=N, tau=20).isel(policy=0).mean()
    assert np.nanmax(line.get_ydata()) == pytest.approx(expected.item(), rel=1e-5)


def test_within_task_curves_end_at_the_first_and_last_task_regrets(round_engine_results):
    for tau in (5, 12):
        lines = report.plot_within_task(round_engine_results, at={"tau": tau}).lines[:2]
        task_regrets = np.diff(round_engine_results.regret_curve.sel(tau=tau)[0], prepend=0)
        final_values = [np.nanmax(line.get_ydata()) for line in lines]
        assert final_values == pytest.approx(task_regrets[[0, tau - 1]], rel=1e-3)


def test_the_task_engine_has_no_curve_within_a_task(results):
    with pytest.raises(InputError, match='engine = "rounds"'):
        report.plot_within_task(results)


def test_policy_parameter_is_an_axis_on_which_other_policies_are_horizontal(results):
    ax = report.plot_regret(results, "c1", at=CELL_SELECTOR)
    means = results.regret.sel(d=6, **CELL_SELECTOR).mean("seed").values
    assert [line.get_label() for line in ax.lines][::2] == ["seqrepl", "=1+1"]
    np.testing.assert_allclose(ax.lines[0].get_data(), [[1, 2], means[:2]])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [means[2]] * 2)


def test_parameter_remains_an_axis_if_another_policy_tunes_it(results):
    tuned_c1 = results.regret.isel(seed=0).where(results.policy == "=1+1").assign_attrs(tuned=1)
    ax = report.plot_regret(results.assign(tuned_c1=tuned_c1.variable), "c1", at=CELL_SELECTOR)
    assert list(ax.lines[0].get_xdata()) == [1, 2]


def test_all_subspace_errors_are_drawn_and_detection_requires_a_switch(round_engine_results):
    labels = [line.get_label() for line in report.plot_subspace_error(round_engine_results).lines]
    assert labels[:2] == ["adarepl", "autorepl"]
    figures, _ = collect_report_figures(round_engine_results)
    assert "within_task" in figures
    assert "detection" not in figures


@pytest.mark.parametrize(("width", "expected_inches"), [("column", 3.25), ("page", 6.75), (4, 4)])
def test_eight_long_labels_fit_and_differ_without_colour(results, width, expected_inches):
    labels = [f"policy {index} " + "with a long name " * (index % 4) for index in range(8)]
    eight_policies = results.isel(policy=[0, 1, 2, 3] * 2).assign_coords(policy=labels)
    ax = report.plot_curves(eight_policies, width=width)
    ax.figure.draw_without_rendering()
    assert ax.figure.get_figwidth() == expected_inches
    assert ax.bbox.height / ax.figure.dpi > 1.3
    artists = (ax.title, ax, ax.xaxis.label, ax.get_legend())
    boxes = [artist.get_window_extent() for artist in artists]
    for upper, lower in itertools.pairwise(boxes):
        assert upper.y0 >= lower.y1
    assert all(ax.figure.bbox.containsx(x) for box in boxes for x in (box.x0, box.x1))
    assert len({line.get_marker() for line in ax.lines}) == 8
    assert len({str(line._unscaled_dash_pattern) for line in ax.lines}) == 8


def test_pdf_from_user_supplied_axes_has_no_type_3_font(results, tmp_path):
    with pyplot.rc_context({"pdf.fonttype": 3}):
        report.plot_collapse(results, ax=Figure().subplots()).figure.savefig(tmp_path / "a.pdf")
    content = (tmp_path / "a.pdf").read_bytes()
    assert b"/Type3" not in content
    assert b"/FontFile2" in content
    with pytest.raises(InputError, match=r'width = "colum" is not known[.] Did you mean "column"'):
        report.plot_curves(results, width="colum")


def test_figure_that_is_constant_up_to_rounding_is_replaced_by_a_sentence(results):
    """RE's tasks have equal regret, and a policy given the subspace has only rounding error."""
    constant_results = results.sel(d=6, N=400, policy=["=1+1"]).copy(deep=True)
    rng = np.random.default_rng(0)
    constant_results["subspace_error_curve"][:] = 3e-7 * rng.random(
        constant_results.subspace_error_curve.shape
    )
    constant_results["regret"][:] = 100 + 1e-5 * rng.random(constant_results.regret.shape)
    constant_results["regret_by_phase"].loc[{"phase": "commitment"}] = 1e-6
    figures, summary = collect_report_figures(constant_results)
    assert list(figures) == ["curves", "per_task"]
    assert "does not change with tau" in summary
    assert "subspace error stays at 0 for =1+1" in summary


def test_covarying_parameters_share_one_panel(results):
    covarying_results = results.sel(d=6, N=400, policy=["=1+1"]).assign_coords(r=("tau", [1, 2, 3]))
    figures, _ = collect_report_figures(covarying_results)
    assert [ax.get_xlabel() for ax in figures["scaling"].axes] == ["tasks τ"]


def test_figures_use_the_terminology_that_the_results_declare(results):
    terminology = {"regret": "misses", "keys": ["noise"]}
    cell = results.sel(d=6, **CELL_SELECTOR).assign_attrs(wording=json.dumps(terminology))
    ax = report.plot_curves(cell)
    assert ax.get_ylabel() == "mean cumulative misses"
    assert ax.get_title() == "noise = 1"


def test_count_axes_have_integer_ticks(results, round_engine_results):
    axes = [
        report.plot_curves(results, at={"tau": 20}).xaxis,
        report.plot_subspace_error(results, at={"tau": 20}).xaxis,
        report.plot_over_tasks(round_engine_results, "estimated_rank").yaxis,
        report.plot_diagnostic(round_engine_results, "restarts").xaxis,
    ]
    for axis in axes:
        low, high = axis.get_view_interval()
        ticks = [tick for tick in axis.get_majorticklocs() if low <= tick <= high]
        assert len(ticks) > 1
        assert all(tick == round(tick) for tick in ticks)


@pytest.mark.parametrize(
    "rc_params",
    [
        {"font.family": "cmr10"},
        {"text.usetex": True, "font.family": "serif", "font.serif": ["cmr10"]},
    ],
)
def test_figures_have_every_glyph_under_any_matplotlibrc(results, rc_params, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # No TeX can run.
    cell = results.sel(d=6, N=1e4, tau=20).drop_vars(["regret_by_phase", "subspace_error_curve"])
    with pyplot.rc_context(rc_params):
        original_rc_params = dict(pyplot.rcParams.find_all("text|family"))
        with warnings.catch_warnings(action="ignore"):  # Matplotlib warns about cmr10.
            user_ax = Figure().subplots()
        with warnings.catch_warnings(action="error", category=UserWarning):
            report.write_report(cell.isel(policy=[2]), tmp_path)
            report.plot_curves(cell, ax=user_ax).figure.savefig(io.BytesIO(), format="pdf")
        assert dict(pyplot.rcParams.find_all("text|family")) == original_rc_params
    assert (tmp_path / "figures/curves.pdf").exists()
    texts = [text for text in user_ax.findobj(Text) if text.get_text()]
    assert all("cmr10" not in text.get_fontname() for text in texts)
