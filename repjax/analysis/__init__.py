"""Closed forms, scaling fits, bootstrap intervals and per-round measurements."""

from .bootstrap import mean_interval
from .card_sorting import trace_sorting
from .clinical import clinical_scores
from .compare import paired_difference, regret_over_bound
from .diversity import task_diversity
from .estimate import Estimate
from .optimism import trace_linucb
from .scaling import fit_scaling
from .scaling_fit import ScalingFit
from .theory import bound, expected_regret

__all__ = [
    "Estimate",
    "ScalingFit",
    "bound",
    "clinical_scores",
    "expected_regret",
    "fit_scaling",
    "mean_interval",
    "paired_difference",
    "regret_over_bound",
    "task_diversity",
    "trace_linucb",
    "trace_sorting",
]
