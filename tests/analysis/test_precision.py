"""Users' code runs at the matmul precision of `simulate`. A GPU's default precision is lower."""

import jax
import jax.numpy as jnp
import pytest

from repjax.analysis import task_diversity, trace_linucb, trace_sorting
from repjax.envs import WCST, Subspace
from repjax.policies import LinUCB, Random


class TracingStopped(Exception):
    """Carries the StableHLO of a matmul out of a trace, before anything is compiled."""


def raise_lowered_matmul(*_):
    matrix = jax.ShapeDtypeStruct((3, 3), "float32")
    traced = jax.jit(lambda x: jnp.matmul(x, x)).trace(matrix)
    raise TracingStopped(traced.lower(lowering_platforms=("cuda",)).as_text())


class ProbedSubspace(Subspace):
    def draw_task(self, context, index, key):
        raise_lowered_matmul()


class ProbedRandom(Random):
    def act(self, *arguments):
        raise_lowered_matmul()


@pytest.mark.parametrize(
    "run_analysis",
    [
        lambda: task_diversity(ProbedSubspace(d=3, r=1, tau=4), seeds=1),
        lambda: trace_linucb(LinUCB(), ProbedSubspace(d=3, r=1, N=10, tau=1), seeds=1),
        lambda: trace_sorting(ProbedRandom(), WCST(), seeds=1),
    ],
    ids=["task_diversity", "trace_linucb", "trace_sorting"],
)
def test_user_matmul_is_lowered_at_highest_precision(run_analysis):
    with pytest.raises(TracingStopped, match=r"precision = \[HIGHEST, HIGHEST\]"):
        run_analysis()
