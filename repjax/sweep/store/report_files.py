"""The files that a report can write, which are archived with the results that they describe."""

from typing import Literal, get_args

FigureName = Literal[
    "scaling",
    "policy_keys",
    "collapse",
    "curves",
    "per_task",
    "within_task",
    "phases",
    "spectrum",
    "detection",
    "estimated_rank",
    "subspace_error",
    "estimated_clusters",
    "cluster_agreement",
]

REPORT_FILES = (
    *("report.html", "fit.json", "exponents.tex", "table.tex"),
    *(f"figures/{name}.{suffix}" for name in get_args(FigureName) for suffix in ("png", "pdf")),
)
"""Paths relative to the output directory. `write_report` can write no other."""
