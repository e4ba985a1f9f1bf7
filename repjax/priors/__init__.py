"""Priors, with which `lints` and `linucb` transfer information from task to task."""

from .._config.docstrings import add_parameter_sections
from .cycles import Cycles
from .hierarchical import Hierarchical
from .isotropic import Isotropic
from .learned import Learned
from .prior import Prior
from .told import Told
from .tracking import Tracking

__all__ = ["Cycles", "Hierarchical", "Isotropic", "Learned", "Prior", "Told", "Tracking"]

add_parameter_sections(globals()[name] for name in __all__)
