"""Metrics, which measure a run against the truth, besides its regret."""

from .._config.docstrings import add_parameter_sections
from .identification import IdentificationError, SampleCount, SimpleRegret
from .metric import Metric
from .outcomes import RoundOutcome, TaskOutcome

__all__ = [
    "IdentificationError",
    "Metric",
    "RoundOutcome",
    "SampleCount",
    "SimpleRegret",
    "TaskOutcome",
]

add_parameter_sections(globals()[name] for name in __all__)
