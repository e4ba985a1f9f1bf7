from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from repjax.protocols.pulls import round_up_product, split_evenly, truncate_counts

jitted_truncate_counts = jax.jit(truncate_counts)


@given(st.integers(1, 4096), st.integers(1, 10**6), st.integers(-1, 1))
def test_the_exploration_length_is_exact_next_to_every_square(d, root, offset):
    N = max(root**2 + offset, 1)
    with localcontext(prec=60):
        expected = (d * Decimal(N).sqrt()).to_integral_value("ROUND_CEILING")
    assert round_up_product(1.0, d, root=float(N)) == expected


def test_a_factor_is_interpreted_as_its_decimal_literal():
    assert 1.1 * 50 > 55 == round_up_product(1.1, 50)


@given(st.integers(0, 500), st.integers(1, 9))
def test_split_evenly_matches_round_robin(rounds, k):
    expected = np.bincount(np.arange(rounds) % k, minlength=k)
    np.testing.assert_array_equal(split_evenly(rounds, k), expected)


@given(st.lists(st.integers(0, 9), min_size=5, max_size=5), st.integers(0, 50))
def test_truncate_counts_matches_round_robin_over_the_remaining_rounds(counts, remaining_rounds):
    pull_order = [arm for cycle in range(9) for arm, count in enumerate(counts) if cycle < count]
    expected = np.bincount(np.array(pull_order[:remaining_rounds], int), minlength=5)
    actual = jitted_truncate_counts(jnp.array(counts, float), float(remaining_rounds))
    np.testing.assert_array_equal(actual, expected)
