"""Policies. Algorithm numbers are those of Qin, Menara, Oymak, Ching and Pasqualetti,
"Representation Learning for Context-Dependent Decision-Making"."""

from .._config.docstrings import add_parameter_sections
from .adarepl import AdaRepL
from .autorepl import AutoRepL
from .boss import BOSS
from .bress import BRESS
from .club import CLUB
from .dqn import DQN
from .e2d import E2D
from .e2tc import E2TC
from .federated_linucb import FederatedLinUCB
from .hierts import HierTS
from .lints import LinTS
from .linucb import LinUCB
from .mlingreedy import MLinGreedy
from .oracle import Oracle
from .pege import PEGE
from .phased_elimination import PhasedElimination
from .pooled import Pooled
from .rage import RAGE
from .random import Random
from .re import RE
from .rt import RT
from .seqrepl import SeqRepL
from .seqrepl_told import SeqRepLTold
from .tabular_q import TabularQ
from .trace_norm import TraceNorm
from .wcst_rep import WCSTRep

__all__ = [
    "BOSS",
    "BRESS",
    "CLUB",
    "DQN",
    "E2D",
    "E2TC",
    "PEGE",
    "RAGE",
    "RE",
    "RT",
    "AdaRepL",
    "AutoRepL",
    "FederatedLinUCB",
    "HierTS",
    "LinTS",
    "LinUCB",
    "MLinGreedy",
    "Oracle",
    "PhasedElimination",
    "Pooled",
    "Random",
    "SeqRepL",
    "SeqRepLTold",
    "TabularQ",
    "TraceNorm",
    "WCSTRep",
]

add_parameter_sections(globals()[name] for name in __all__)
