"""Beliefs, which update the Gaussian of `lints`, `linucb` and `e2d` within a task."""

from .._config.docstrings import add_parameter_sections
from .belief import Belief
from .discounted import Discounted
from .exact import Exact
from .laplace import Laplace
from .restart import Restart
from .window import Window

__all__ = ["Belief", "Discounted", "Exact", "Laplace", "Restart", "Window"]

add_parameter_sections(globals()[name] for name in __all__)
