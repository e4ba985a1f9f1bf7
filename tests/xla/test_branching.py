import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repjax._xla.branching import MIN_GROUP_SIZE, when, when_rare


def make_nested_vmap(branch):
    def apply_branch(flag, x, scale):
        return branch(flag, lambda pair: (pair[0] * scale, pair[1] + 1), (x, jnp.int32(0)))

    return jax.jit(jax.vmap(jax.vmap(apply_branch, in_axes=(0, 0, None))))


BRANCHES = {branch: make_nested_vmap(branch) for branch in (when, when_rare)}


@pytest.mark.parametrize("branch", BRANCHES)
@given(st.lists(st.booleans(), min_size=22, max_size=22))
def test_a_branch_equals_where_under_nested_vmaps(branch, flags):
    flags = np.reshape(flags, (2, 11))
    x = np.arange(22.0).reshape(2, 11)
    scale = np.array([2.0, 3.0])
    scaled, count = BRANCHES[branch](flags, x, scale)
    np.testing.assert_array_equal(scaled, np.where(flags, x * scale[:, None], x))
    np.testing.assert_array_equal(count, flags)


def count_changed_rows(branch, flags, in_axes=0):
    row_counts = []

    def change(x):
        def record_row_count(rows):
            row_counts.append(rows.size)
            return rows

        return jax.pure_callback(
            record_row_count, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims"
        )

    run = jax.vmap(lambda flag, x: branch(flag, change, x), in_axes=(in_axes, 0))
    jax.block_until_ready(run(flags, jnp.zeros(100)))
    return sum(row_counts)


def test_a_rare_change_runs_only_for_flagged_seeds():
    assert 5 <= count_changed_rows(when_rare, np.arange(100) % 20 == 0) < 5 + MIN_GROUP_SIZE


@pytest.mark.parametrize("branch", BRANCHES)
def test_change_does_not_run_if_no_flag_is_set(branch):
    assert count_changed_rows(branch, np.zeros(100, bool)) == 0
    assert count_changed_rows(branch, jnp.array(False), None) == 0
    assert count_changed_rows(branch, jnp.array(True), None) == 100
