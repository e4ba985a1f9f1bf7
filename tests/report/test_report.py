"""The files that a report and an export write."""

import errno
import json
import os
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from repjax import InputError, load, report
from repjax.report.export import export_csv
from repjax.sweep.store.report_files import REPORT_FILES


@pytest.fixture(scope="module")
def results(small_sweep):
    return load(small_sweep)


def test_report_is_self_contained_and_escapes_labels(results, tmp_path):
    report.write_report(results, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>x" not in page
    urls = re.findall(r'(?:src|href)="([^"]*)', page)
    assert len(urls) == 7
    assert all(url.startswith("data:image/png;base64,") for url in urls)
    assert page.index("is inconclusive") < page.index("<img")
    assert "r = 2 is larger than d = 1" in page
    names = {"scaling", "collapse", "curves", "phases", "subspace_error", "per_task", "policy_keys"}
    figure_files = {path.name for path in (tmp_path / "figures").iterdir()}
    assert figure_files == {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")}
    assert {f"figures/{name}" for name in figure_files} <= set(REPORT_FILES)
    assert list(json.loads((tmp_path / "fit.json").read_text())) == list(results.policy.values)
    tex = (tmp_path / "exponents.tex").read_text()
    assert r"\textless{}b\textgreater{}x" in tex
    assert r"\$a\_\$" in tex


def test_one_cell_and_one_seed_get_a_report_without_a_fit(results, tmp_path):
    (tmp_path / "fit.json").write_text("stale")
    assert report.write_report(results.sel(d=6, N=400, tau=20, seed=[0]), tmp_path) == {}
    assert "The sweep has one cell" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not (tmp_path / "fit.json").exists()


def test_plots_draw_the_values_of_the_selected_cell(results):
    regret_ax, error_ax, phases_ax = Figure().subplots(3)
    assert report.plot_regret(results, "tau", at={"N": 400}, ax=regret_ax) is regret_ax
    cells = results.sel(policy="seqrepl(c1=2)", d=6, N=400)
    np.testing.assert_allclose(regret_ax.lines[1].get_ydata(), cells.regret.mean("seed"))
    assert regret_ax.get_title() == "d = 6, r = 2, N = 400"

    report.plot_subspace_error(results, at={"N": 400, "tau": 40}, ax=error_ax)
    cycles, errors = error_ax.lines[1].get_data()
    assert list(cycles) == [1, 2, 3]  # Refits come after 4, 12 and 24 tasks, and next after 40.
    np.testing.assert_allclose(errors, cells.subspace_error_curve.sel(tau=40)[[4, 12, 24]])

    report.plot_phases(cells.sel(tau=40), ax=phases_ax)
    total_width = sum(bar.get_width() for bar in phases_ax.patches)
    assert total_width == pytest.approx(cells.regret.sel(tau=40).values.mean())


def test_plot_creates_axes_and_rejects_values_outside_the_sweep(results):
    assert len(report.plot_curves(results).lines) == 4
    with pytest.raises(InputError, match=r"N = 5 was not run. Choose from \[400, 10000\]"):
        report.plot_curves(results, at={"N": 5})
    with pytest.raises(InputError, match='axis = "noise" is not known'):
        report.plot_regret(results, "noise")


@pytest.fixture
def disable_figures(monkeypatch):
    """Figures take most of a report's time."""
    monkeypatch.setattr("repjax.report.page.generate_figures", lambda *_: [])


def test_theorem_appears_only_with_seqrepl_or_on_request(results, tmp_path, disable_figures):
    def get_report_features(results, **options):
        report.write_report(results, tmp_path, **options)
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        is_present = {
            "paper_bound": "d√(τrN)" in page,
            "asterisks": "*</td>" in page,
            "exponents": (tmp_path / "exponents.tex").exists(),
        }
        return {feature for feature in is_present if is_present[feature]}

    flagged_results = results.assign(outside_theorem=results.outside_theorem | (results.tau == 20))
    seqrepl_results = flagged_results.isel(policy=[0])
    re_results = flagged_results.isel(policy=[3])
    all_features = {"paper_bound", "asterisks", "exponents"}
    assert get_report_features(seqrepl_results) == all_features
    assert get_report_features(re_results, where="d > 1") == all_features
    assert get_report_features(seqrepl_results, bound="tau*sqrt(N)") == {"exponents"}
    assert get_report_features(re_results) == set()
    assert not re.search("bound|theorem|exponent", (tmp_path / "report.html").read_text("utf-8"))
    assert report.write_report(re_results, tmp_path) == {}
    assert not (tmp_path / "fit.json").exists()


def test_failed_write_leaves_existing_files_unchanged(results, tmp_path, monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def inject_enospc(function, successful_call_count):
        remaining_calls = iter(range(successful_call_count))

        def call_or_raise(*args, **options):
            if next(remaining_calls, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*args, **options)

        return call_or_raise

    (tmp_path / "figures").mkdir()
    for name in (*REPORT_FILES, "all.csv"):
        (tmp_path / name).write_text("earlier")
    original_files = read_files()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(pd.DataFrame, "to_csv", inject_enospc(pd.DataFrame.to_csv, 1))
        export_csv(results, tmp_path / "all.csv")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", inject_enospc(os.fsync, 3))
        report.write_report(results.sel(d=6, N=400, tau=20, policy=["=1+1"]), tmp_path)
    assert read_files() == original_files


def test_export_follows_a_symlink_and_preserves_the_file_mode(results, tmp_path):
    (tmp_path / "real.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    export_csv(results.isel(policy=[0]), tmp_path / "link.csv")
    assert len(pd.read_csv(tmp_path / "real.csv")) == results.regret[0].size
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o600
