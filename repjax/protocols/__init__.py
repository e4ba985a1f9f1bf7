"""What a policy or an environment of your own implements."""

from .._config.docstrings import add_parameter_sections
from .._config.parameters import param
from .._xla.branching import when, when_rare
from .arrival import ArrivalPolicy
from .environment import Environment, Info
from .held import HeldPolicy
from .linear import Context, LinearEnvironment, LinearState
from .parallel import ParallelPolicy
from .phase import Phase, Task
from .phased import PhasedPolicy
from .policy import Policy
from .problem import Problem
from .pulls import Pulls, exploration
from .wrapper import ByRounds, Wrapper

__all__ = [
    "ArrivalPolicy",
    "ByRounds",
    "Context",
    "Environment",
    "HeldPolicy",
    "Info",
    "LinearEnvironment",
    "LinearState",
    "ParallelPolicy",
    "Phase",
    "PhasedPolicy",
    "Policy",
    "Problem",
    "Pulls",
    "Task",
    "Wrapper",
    "exploration",
    "param",
    "when",
    "when_rare",
]

add_parameter_sections(globals()[name] for name in __all__)
