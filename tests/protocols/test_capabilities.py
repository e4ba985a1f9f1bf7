"""What the engines may assume of a wrapper, for each method it overrides and each inner policy."""

import jax.numpy as jnp
import pytest

from repjax.policies import CLUB, E2TC, RE, LinTS, Oracle, Random
from repjax.protocols import HeldPolicy, Wrapper


class Held(HeldPolicy):
    def init(self, key):
        return None

    def act(self, state, observation, key):
        return jnp.eye(self.problem.d)[0]

    def hold(self, state, action):
        return 2.0

    def step_held(self, state, action, reward, pulls):
        return state


class HeldWithStep(Held):
    def step(self, state, observation, action, reward):
        return state


class HeldWithTell(Held):
    def tell(self, state, basis, key):
        return state


INNER_POLICIES = {
    "plain": Random(),
    "phased": RE(),
    "told": Oracle(),
    "lints": LinTS(),
    "lazy": LinTS(lazy=0.5),
    "held": Held(),
    "held_step": HeldWithStep(),
    "held_tell": HeldWithTell(),
    "parallel": E2TC(),
    "arrivals": CLUB(),
}

# S: can skip rounds. H: holds actions. R: needs ByRounds. P: has phases. B: requires a basis.
# The first row is the inner policy alone, and the others name what its wrapper overrides.
EXPECTED_TABLE = """
overridden      plain  phased  told  lints  lazy  held  held_step  held_tell  parallel  arrivals
(unwrapped)     -      SP      SPB   -      SH    SHR   HR         SHR        SHR       -
(nothing)       -      S       SB    -      SH    SHR   HR         SHR        SHR       -
init            -      S       SB    -      SH    SHR   HR         SHR        SHR       -
tell            -      S       SB    -      SH    SHR   HR         SHR        SHR       -
told            B      SB      SB    B      SHB   SHRB  HRB        SHRB       SHRB      B
act             -      -       B     -      -     -     -          -          -         -
step            -      -       B     -      -     -     -          -          -         -
hold            SHR    SHR     SHRB  SHR    SHR   SHR   SHR        SHR        SHR       SHR
step_held       HR     SHR     SHRB  HR     SHR   SHR   HR         SHR        SHR       HR
act+step        -      -       B     -      -     -     -          -          -         -
act+hold        HR     HR      HRB   HR     HR    HR    HR         HR         HR        HR
act+step_held   HR     HR      HRB   HR     HR    HR    HR         HR         HR        HR
step+hold       HR     HR      HRB   HR     HR    HR    HR         HR         HR        HR
step+step_held  -      -       B     -      -     -     -          -          -         -
hold+step_held  SHR    SHR     SHRB  SHR    SHR   SHR   SHR        SHR        SHR       SHR
"""
HEADER, *ROWS = (line.split() for line in EXPECTED_TABLE.strip().splitlines())


def wrap_policy(inner, overridden):
    if overridden == "(unwrapped)":
        return inner
    names = [] if overridden == "(nothing)" else overridden.split("+")
    members = {name: True if name == "told" else lambda self, *arguments: None for name in names}
    return type("Custom", (Wrapper,), members)(inner)


def format_capabilities(policy):
    capabilities = policy._get_capabilities()
    flags = {
        "S": capabilities.can_skip_rounds,
        "H": capabilities.holds_actions,
        "R": capabilities.needs_repeater,
        "P": capabilities.has_phases,
        "B": capabilities.requires_basis,
    }
    return "".join(letter for letter, is_set in flags.items() if is_set) or "-"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_capabilities_match_the_table(row):
    overridden, *expected = row
    policies = [wrap_policy(INNER_POLICIES[name], overridden) for name in HEADER[1:]]
    assert [format_capabilities(policy) for policy in policies] == expected
