"""The HTML report, and the files that accompany it."""

import base64
import io
import json
import os
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import xarray as xr

from ..analysis import ScalingFit, fit_scaling
from ..analysis.bootstrap import validate_quantile
from ..analysis.bounds import Bound
from ..analysis.metric_selection import (
    REGRET,
    UndefinedMetricWarning,
    get_statistic_name,
    list_requested_metrics,
    select_metric,
)
from ..analysis.parameters import get_table_label
from ..errors import InputError, RepjaxWarning, as_number
from ..sweep.store.assemble import list_tuning_warnings
from ..sweep.store.files import open_atomic
from ..sweep.store.report_files import REPORT_FILES
from . import style, tables
from .cells import find_varied_parameters
from .figures import ReportFigure, generate_figures
from .fonts import with_font_settings
from .latex import format_exponents_table, latex_table
from .scaling import find_policy_axes, group_policies_by_axis
from .scope import should_test_theorem
from .style import Width

_MAX_TABLE_ROWS = 500


class _RenderedFigure(NamedTuple):
    name: str | None
    caption: str
    png: bytes
    pdf: bytes
    is_wide: bool

    @property
    def png_base64(self) -> str:
        return base64.b64encode(self.png).decode()


@with_font_settings
def write_report(
    results: xr.Dataset,
    folder: str | os.PathLike[str],
    *,
    metric: str = "regret",
    bound: str | None = None,
    where: str | None = None,
    width: Width | None = None,
    logs: float = 2,
    quantile: float | None = None,
) -> dict[str, ScalingFit]:
    """Write `report.html`, `table.tex`, `figures/`, and any `fit.json` and `exponents.tex`.

    A figure that would be constant or a duplicate is omitted. That is a parameter's panel if no
    mean varies along it, or if its values correspond one to one to another's; a subspace error or
    a rank that is constant; the phases if one kind incurs all the regret; and a panel on detection
    that is all 0.

    Args:
        results: The results of a sweep.
        folder: The output directory, which is created if necessary. An earlier report in it is
            replaced, whatever its metric.
        metric: The name of the metric or diagnostic to report. The report of regret also shows the
            spec's `metrics`, and any other shows only `metric`.
        bound: The formula to fit, as in `fit_scaling`. If None, the paper's bound is fitted to
            regret, provided that the sweep has SeqRepL or E2TC, or that `where` or `quantile` is
            given. Another metric then gets exponents without a verdict.
        where: The condition that selects the cells to fit, as in `fit_scaling`.
        width: The width of every figure: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.
            If None, a figure of one panel is a column wide and the others a page.
        logs: The number of powers of a logarithm that the bound may hide, as in `fit_scaling`.
        quantile: The quantile of `metric` to fit instead of the mean, as in `fit_scaling`.

    Returns:
        The fits by policy label, which may be none. The figures draw the first.

    Raises:
        InputError: If an option is invalid, if `folder` is not writable, or if `bound` or `where`
            is given and no policy can be fitted.
    """
    output_directory = Path(folder)
    selected_metric = select_metric(results, metric)
    parsed_bound = Bound.from_text(bound, where, metric)
    logs = as_number("logs", logs, 0)
    style.to_inches("page" if width is None else width)  # Validates `width` before any slow step.
    quantile = validate_quantile(quantile, results.sizes["seed"])
    fit_options = {"metric": metric, "logs": logs, "quantile": quantile}
    is_fit_requested = where is not None or quantile is not None
    uses_paper_bound = not parsed_bound.is_custom and (
        is_fit_requested or should_test_theorem(results)
    )
    fits: dict[str, ScalingFit] = {}
    fit_errors: list[str] = []
    if uses_paper_bound or parsed_bound.is_custom:
        fits, fit_errors = _fit_policies(results, bound, where, fit_options)
    _prepare_output_directory(output_directory)

    selected_metric.warn_about_undefined_values(stacklevel=3)
    if not selected_metric.is_regret:
        for message in fit_errors:
            warnings.warn(f"No fit: {message}", RepjaxWarning, stacklevel=3)
    first_fit = next(iter(fits.values()), None)
    # Each table and figure would repeat that warning.
    with warnings.catch_warnings(action="ignore", category=UndefinedMetricWarning):
        files = {"table.tex": latex_table(results, metric=metric).encode()}
        items = list(generate_figures(results, first_fit, width, uses_paper_bound, metric))
    if fits:
        fit_records = {label: fit.to_dict() for label, fit in fits.items()}
        files["fit.json"] = json.dumps(fit_records, indent=2, allow_nan=False).encode() + b"\n"
        files["exponents.tex"] = format_exponents_table(fits.values()).encode()

    figures = [_render_figure(item) for item in items if isinstance(item, ReportFigure)]
    for figure in figures:
        if figure.name is not None:
            files[f"figures/{figure.name}.png"] = figure.png
            files[f"figures/{figure.name}.pdf"] = figure.pdf

    html = _load_template().render(
        bound=parsed_bound,
        statistic=get_statistic_name(metric, quantile),
        fits=list(fits.values()),
        fit_errors=fit_errors,
        figures=figures,
        omitted_figure_summaries=[item for item in items if isinstance(item, str)],
        **_build_results_context(results, metric, uses_paper_bound),
    )
    files["report.html"] = html.encode()
    _replace_report_files(output_directory, files)
    return fits


def _load_template() -> jinja2.Template:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)


def _build_metric_context(
    results: xr.Dataset, metric: str, uses_paper_bound: bool
) -> dict[str, Any]:
    """Return the template variables for the tables of one metric."""
    selected_metric = select_metric(results, metric)
    is_bold = tables.flatten_cells(results, tables.compare_policies(selected_metric)["bold"]).T
    parameter_column_count = len(find_varied_parameters(results))
    return {
        "name": metric,
        "title": "Regret" if selected_metric.is_regret else metric,
        "means": tables.build_mean_table(results, uses_paper_bound, metric),
        "bold_mask": np.pad(is_bold, [(0, 0), (parameter_column_count, 0)]),
        "has_cells_outside_theorem": uses_paper_bound and results.outside_theorem.any(),
        "seed_statistics": tables.build_seed_statistics_table(results, metric),
        "differences": tables.build_difference_table(results, metric),
        "undefined_value_warnings": selected_metric.describe_undefined_values(),
    }


def _build_results_context(
    results: xr.Dataset, metric: str, uses_paper_bound: bool
) -> dict[str, Any]:
    """Return the template variables for the tables, the warnings and the run's metadata."""
    additional_metrics = list_requested_metrics(results) if metric == REGRET else []
    return {
        "metrics": [
            _build_metric_context(results, metric, uses_paper_bound),
            *(
                _build_metric_context(results, name, uses_paper_bound=False)
                for name in additional_metrics
            ),
        ],
        "baseline_label": results.policy.values[0],
        "tuned_values": tables.build_tuning_table(results),
        "tuning_edge_warnings": list_tuning_warnings(results),
        "max_rows": _MAX_TABLE_ROWS,
        "missing_reason_counts": Counter(filter(None, results.reason.values.flat)).most_common(10),
        "seed_count": results.sizes["seed"],
        "engines": sorted(set(results.engine.values.ravel()) - {""}),
        "attrs": results.attrs,
        "data_summaries": json.loads(results.attrs.get("data_read", "[]")),
    }


def _prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory` and its `figures/`, and check that it is writable."""
    try:
        (output_directory / "figures").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output_directory).close()
    except OSError as error:
        raise InputError(
            f'"{output_directory}" cannot be written to ({error.strerror}). Specify another '
            "directory, on the command line with --out DIR."
        ) from error


def _replace_report_files(output_directory: Path, files: dict[str, bytes]) -> None:
    """Write `files`, and change no file of an earlier report until all of them are on disk."""
    if unlisted_names := sorted(files.keys() - set(REPORT_FILES)):
        raise RuntimeError(f"Add {unlisted_names} to REPORT_FILES, so that a sweep archives them.")
    with ExitStack() as stack:
        for name, content in files.items():
            file = stack.enter_context(open_atomic((output_directory / name).resolve()))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    for stale_name in set(REPORT_FILES) - set(files):  # It would describe other results.
        (output_directory / stale_name).unlink(missing_ok=True)


def _fit_policies(
    results: xr.Dataset, bound: str | None, where: str | None, fit_options: dict[str, Any]
) -> tuple[dict[str, ScalingFit], list[str]]:
    """Return the successful fits by label, and the error messages of the others.

    A policy that lacks the metric is skipped. If `bound` or `where` is given and no fit succeeds,
    raise the first error.
    """
    metric = fit_options["metric"]
    is_explicit = bound is not None or where is not None
    if not (find_varied_parameters(results) or is_explicit):
        if metric != REGRET:
            return {}, []
        return {}, ["The sweep has one cell. Vary d, r, N or tau to test the bound."]
    fits: dict[str, ScalingFit] = {}
    errors: dict[str, str] = {}

    def try_fit(label: str) -> None:
        try:
            fits[label] = fit_scaling(results, label, bound=bound, where=where, **fit_options)
        except InputError as error:
            errors[label] = str(error)

    labels = list(map(str, results.policy.values))
    selected_metric = select_metric(results, metric)
    has_result = tables.flatten_cells(results, selected_metric.has_result).any(axis=1)
    has_value = tables.flatten_cells(results, selected_metric.values.count("seed")).any(axis=1)
    swept_indices = (
        _find_policies_swept_in_bound(results, Bound.from_text(bound, where, metric))
        if is_explicit
        else set()
    )
    for policy_index, label in enumerate(labels):
        if has_result[policy_index] and not has_value[policy_index]:
            continue
        table_label = get_table_label(label)
        # The table's lists are then axes of the bound, so that one fit covers all of its policies.
        should_fit_table = policy_index in swept_indices and table_label not in labels
        if should_fit_table and table_label not in fits and table_label not in errors:
            try_fit(table_label)
        if not (should_fit_table and table_label in fits):
            try_fit(label)
    if fits:
        return fits, [f"{label}: {message}" for label, message in errors.items()]
    if is_explicit:
        raise InputError(next(iter(errors.values())))
    return {}, list(dict.fromkeys(errors.values()))


def _find_policies_swept_in_bound(results: xr.Dataset, bound: Bound) -> set[int]:
    """Return the indices of the policies whose table lists several values of a name in `bound`."""
    swept_indices: set[int] = set()
    for parameter in set(bound.names) & set(find_policy_axes(results)):
        for indices in group_policies_by_axis(results, parameter).values():
            if len(indices) > 1:
                swept_indices.update(indices)
    return swept_indices


def _render_figure(item: ReportFigure) -> _RenderedFigure:
    png = io.BytesIO()
    item.figure.savefig(png, format="png", dpi=250)
    item.figure.set_layout_engine("none")  # A second layout would take as long as the drawing.
    pdf = io.BytesIO()
    if item.name is not None:
        item.figure.savefig(pdf, format="pdf")
    is_wide = item.figure.get_figwidth() > 5
    return _RenderedFigure(item.name, item.caption, png.getvalue(), pdf.getvalue(), is_wide)
