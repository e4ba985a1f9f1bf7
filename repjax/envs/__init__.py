"""Environments."""

from .._config.docstrings import add_parameter_sections
from .arms import Arms
from .arrivals import Arrivals
from .dataset import Dataset
from .drifting import Drifting
from .gaussian import Gaussian
from .labelled import Labelled
from .parallel import Parallel
from .ratings import Ratings
from .subspace import Subspace
from .switching import Switching
from .wcst import WCST

__all__ = [
    "WCST",
    "Arms",
    "Arrivals",
    "Dataset",
    "Drifting",
    "Gaussian",
    "Labelled",
    "Parallel",
    "Ratings",
    "Subspace",
    "Switching",
]

add_parameter_sections(globals()[name] for name in __all__)
