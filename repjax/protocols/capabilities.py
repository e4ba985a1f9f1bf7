"""All that an engine may assume about a policy or an environment.

Each base class refines its parent's answer in `_get_capabilities`. `declarations.py` has the rule
by which a subclass loses a capability.
"""

from dataclasses import dataclass

from .play_order import PlayOrder


@dataclass(frozen=True, kw_only=True)
class PolicyCapabilities:
    play_order: PlayOrder
    """The order that the policy is written for. In the others, a SEQUENCE policy is copied."""
    skip_obstacle: str | None
    """Why it must see every round, for an error message. None if `can_skip_rounds`."""
    holds_actions: bool = False
    """Whether its rule is to repeat each action as often as `hold` says."""
    needs_repeater: bool = False
    """Whether `act` and `step` leave that repetition to the caller, which `ByRounds` then does.
    If not, its `step_held` also accepts 0 pulls."""
    has_phases: bool = False
    """Whether its state is a `PhasedState`, whose kind of phase attributes each round's regret."""
    requires_basis: bool = False
    """Whether it sets `told` explicitly. One that only defines `tell` also runs without a basis."""
    can_recommend: bool = False
    can_stop: bool = False
    """Whether `should_stop` may end a task before N rounds."""

    @property
    def can_skip_rounds(self) -> bool:
        """Whether the mean reward of repeated pulls can replace the individual calls of `step`."""
        return self.skip_obstacle is None


@dataclass(frozen=True, kw_only=True)
class EnvCapabilities:
    skip_obstacle: str | None
    """Why the reward sum of repeated pulls cannot be drawn at once. None if it can."""
    validates_actions: bool
    """Whether `step` gives an invalid action a regret of NaN. Otherwise the engine checks it."""
    has_independent_tasks: bool
    """Whether no task depends on earlier ones, so that tasks can be played in any order."""
    is_open_ended: bool
    """Whether the first tasks are the same for every `tau`."""
    is_isotropic: bool = False
    """Whether θ is constant within a task and isotropically distributed, with Gaussian noise."""
