"""The comparison table, and its LaTeX."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import repjax
from repjax.analysis import Estimate
from repjax.analysis.bounds import Bound
from repjax.report import comparison_table, latex_table
from repjax.report.escaping import escape_latex
from repjax.report.latex import format_exponents_table
from repjax.report.tables import build_difference_table


def make_results(regret, labels):
    coords = {"policy": labels, "N": 10.0 ** np.arange(2, 2 + regret.shape[1])}
    return xr.Dataset({"regret": (("policy", "N", "seed"), regret)}, coords)


@given(st.integers(0, 99), st.integers(2, 30), st.sampled_from([1e-6, 1, 1e9]))
def test_bold_entries_match_scipy_paired_t_test(seed, seed_count, scale):
    rng = np.random.default_rng(seed)
    shared_noise = 20 * rng.normal(size=seed_count)  # It hides differences from an unpaired test.
    independent_noise = rng.normal(size=(4, 3, seed_count))
    offsets = rng.random((4, 3, 1))
    regret = scale * (100 + shared_noise + independent_noise + offsets)
    table = comparison_table(make_results(regret, list("abcd")))
    np.testing.assert_allclose(table["mean"], regret.mean(axis=2))
    np.testing.assert_allclose(table["error"], stats.sem(regret, axis=2))
    for cell_index, cell_regret in enumerate(regret.transpose(1, 0, 2)):
        best_index = cell_regret.mean(axis=1).argmin()
        expected = [
            index == best_index or stats.ttest_rel(samples, cell_regret[best_index]).pvalue > 0.05
            for index, samples in enumerate(cell_regret)
        ]
        assert list(table["bold"].iloc[:, cell_index]) == expected


def test_missing_cell_is_a_dash_and_one_seed_has_no_standard_error():
    regret = np.array([[[np.nan], [np.nan]], [[2.0], [np.nan]], [[3.0], [np.nan]]])
    results = make_results(regret, list("abc"))
    assert list(comparison_table(results)["bold"].columns) == ["N = 100", "N = 1000"]
    rows = latex_table(results).splitlines()[-5:-2]
    assert rows == [r"a & -- & -- \\", r"b & {\boldmath$2$} & -- \\", r"c & $3$ & -- \\"]


@given(st.text())
def test_escaped_text_is_ascii_with_balanced_braces_and_dollar_signs(text):
    latex = re.sub(r"\\[{}$%&#_]", "", escape_latex(text))
    assert latex.isascii()
    assert not set(latex) & set("%&#_\n")
    assert latex.count("{") == latex.count("}")
    assert latex.count("$") % 2 == 0


def test_rounding_error_is_shown_neither_as_standard_error_nor_as_difference():
    noise = 1e-4 * np.random.default_rng(0).random((2, 1, 50))
    results = make_results(2400 + noise + np.array([0, 2e-4])[:, None, None], ["a", "b"])
    assert latex_table(results).count(r"{\boldmath$2{,}400$}") == 2
    assert build_difference_table(results)["b"].item() == "0"


@pytest.mark.parametrize(
    ("formula", "expected_text", "expected_latex"),
    [
        ("tau/d*sqrt(N)", "(τ/d)·√N", r"\frac{{\tau}}{d}\,\sqrt{N}"),
        ("tau/(d*sqrt(N))", "τ/(d√N)", r"\frac{{\tau}}{d\,\sqrt{N}}"),
        ("sqrt(N)/d/r", "((√N)/d)/r", r"\frac{\frac{\sqrt{N}}{d}}{r}"),
        ("2*(1/3)", "2·(1/3)", r"2\cdot \frac{1}{3}"),
        ("3*2**d", "3·2^d", r"3\cdot {2}^{d}"),
        ("log(N)**2", "(log(N))²", r"{\left(\log\left(N\right)\right)}^{2}"),
    ],
)
def test_typeset_formula_is_unambiguous(formula, expected_text, expected_latex):
    bound = Bound.from_text(formula, None)
    assert bound.format_text() == expected_text
    assert bound.format_latex_terms() == [expected_latex]


def test_symbols_and_greek_letters_keep_their_combining_marks():
    assert escape_latex("a≠b ά ϊ ∉") == r"a$\neq$b $\acute{\alpha}$ $\ddot{\iota}$ $\not{\in}$"


def has_pdflatex_with_booktabs():
    command = ["kpsewhich", "booktabs.sty"]
    return shutil.which("pdflatex") and subprocess.run(command, capture_output=True).stdout


@pytest.mark.skipif(not has_pdflatex_with_booktabs(), reason="needs pdflatex with booktabs")
def test_tables_with_arbitrary_labels_compile_and_fit_the_page(small_sweep, tmp_path):
    characters = "".join(map(chr, [*range(32, 0x500), *range(0x1F00, 0x2300), 0x4E2D, 0x1F600]))
    paragraphs = [
        escape_latex(characters[start : start + 2]) + r"\par"
        for start in range(0, len(characters), 2)
    ]

    labels = [r"\input{x} $a_$ 100%", "[1]", "*", "ε-greedy, λ̂ = ½, x²", "Şöß"]
    labels += ["ε ≠ 0, έψιλον ΐ", "Warm start " * 9, "lints(prior=hierarchical(scale=0.25))" * 2]
    labels += ["没有迁移的基线"]
    regret = np.random.default_rng(0).random((len(labels), 5, 3))
    scales = (1, 1e3, 1e6, 1e3 ** np.arange(5)[:, None])
    regret_tables = "".join(latex_table(make_results(regret * scale, labels)) for scale in scales)
    regret_tables += latex_table(make_results(regret[:2].repeat(4, axis=1), ["re", "rt"]))
    gap_results = make_results(regret, labels)
    gap_results["top_gap"] = 1e-9 * gap_results.regret.where(gap_results.regret < 0.9)
    with pytest.warns(repjax.RepjaxWarning, match="top_gap .* is NaN"):
        regret_tables += latex_table(gap_results, metric="top_gap")

    results = repjax.load(small_sweep).assign_coords(policy=labels[:4])
    bound = "tau*d*sqrt(N)*min(1, noise**2) + 1e-12*norm_max*log(N)"
    fits = [repjax.fit_scaling(results, label, bound=bound, resamples=9) for label in labels[:4]]
    slopes = dict.fromkeys(["d", "r", "N", "tau", "noise", "explore_scale"], Estimate(-1.5, -2, -1))
    wide_fit = dataclasses.replace(
        fits[0], power_law=slopes, residual_slopes=slopes, exponents={}, policy=labels[7]
    )
    exponent_tables = [format_exponents_table(fits), format_exponents_table([wide_fit])]

    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    source = "\n".join([preamble, *paragraphs, regret_tables, *exponent_tables]) + r"\end{document}"
    (tmp_path / "a.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull" not in process.stdout
    assert r"$\epsilon$-{}greedy, $\hat{\lambda}$ = {1/2}, x\textsuperscript{2}" in regret_tables
