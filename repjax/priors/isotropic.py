"""A prior that transfers nothing between tasks."""

from jaxtyping import PRNGKeyArray

from .prior import Prior, Proposal


class Isotropic(Prior):
    """N(0, ρ²I/d) in every task: the baseline for the other priors."""

    _starts_at_zero = True

    def propose(self, state: None, key: PRNGKeyArray) -> Proposal:
        return self.isotropic()
