import jax
import numpy as np
import pytest
from rage_rule import compute_min_rho, compute_variances, list_differences

from repjax.decisions import optimal_design
from repjax.linalg import compute_whitener

compute_design = jax.jit(optimal_design)


def draw_instance(seed, rank=4):
    """Return 8 arms of unequal norms, and the differences of some, padded with rows of zeros."""
    rng = np.random.default_rng(seed)
    arms = rng.normal(size=(8, rank)) * np.exp(rng.normal(size=(8, 1))) @ rng.normal(size=(rank, 4))
    differences = list_differences(arms[: rng.integers(2, 9)])
    directions = np.pad(differences, ((0, 28 - len(differences)), (0, 0)))
    return arms, rng.permutation(directions), 10 ** rng.uniform(-6, 6, 4)


@pytest.mark.parametrize("rank", [4, 2])
@pytest.mark.parametrize("seed", range(8))
def test_a_design_is_within_two_percent_of_scipys_in_any_units(seed, rank):
    arms, directions, units = draw_instance(seed, rank)
    weights = compute_design(arms * units, directions * units)
    assert weights.sum() == pytest.approx(1) and weights.min() > 0
    ratio = compute_variances(arms, weights, directions).max() / compute_min_rho(arms, directions)
    assert 0.999 < ratio < 1.02


def test_a_design_for_one_direction_among_axes_matches_elfvings_theorem():
    direction = np.array([[3.0, -1.0, 0.0, 0.5]])
    arms = np.vstack([np.eye(4), np.zeros((4, 4))])
    weights = compute_design(arms, np.pad(1e-20 * direction, ((0, 27), (0, 0))))
    assert (weights[4:] == 0).all()
    assert 1 <= compute_variances(arms, weights, direction) / np.abs(direction).sum() ** 2 < 1.02


def test_a_seeds_design_does_not_depend_on_the_others_in_a_batch():
    arms, directions, _ = map(np.array, zip(*map(draw_instance, range(4)), strict=True))
    compute_designs = jax.jit(jax.vmap(optimal_design))
    alone = compute_designs(arms[[0] * 4], directions[[0] * 4])
    np.testing.assert_array_equal(compute_designs(arms, directions)[0], alone[0])


def test_directions_that_cannot_be_measured_give_nan_and_none_give_uniform_weights():
    arms, directions, _ = draw_instance(0, rank=2)
    np.testing.assert_allclose(compute_design(arms, 0 * directions), 1 / 8)
    assert np.isnan(compute_design(arms, directions + np.eye(28, 4))).all()
    assert np.isnan(compute_design(arms, directions * np.nan)).all()
    assert np.isnan(compute_design(arms * np.nan, directions)).all()


@pytest.mark.parametrize("rank", [4, 2])
def test_a_whitener_gives_the_norms_of_the_pseudo_inverse(rank):
    for seed in range(20):
        arms, _, units = draw_instance(seed, rank)
        counts = np.floor(10 ** np.random.default_rng(seed).uniform(0, 6, 8)) * (np.arange(8) < 6)
        whitened = arms * units @ np.asarray(compute_whitener(arms * units, counts), float)
        expected = compute_variances(arms, counts, arms)
        np.testing.assert_allclose(np.sum(whitened**2, axis=1), expected, rtol=5e-3)


@pytest.mark.parametrize("rank", [4, 3])
@pytest.mark.parametrize("spread", [1e-2, 1e-4])
def test_nearly_parallel_arms_have_the_design_and_the_norms_of_orthonormal_ones(spread, rank):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        arms = (rng.normal(size=rank) + spread * rng.normal(size=(8, rank))).astype("float32")
        orthonormal, _ = np.linalg.qr(arms.astype(float))
        arms = arms[:, np.arange(4) % rank]
        directions = list_differences(orthonormal)
        weights = compute_design(arms, list_differences(arms))
        rho = compute_variances(orthonormal, weights, directions).max()
        assert rho < 1.03 * compute_min_rho(orthonormal, directions)
        whitened = list_differences(arms) @ compute_whitener(arms, weights)
        assert np.sum(whitened**2, axis=1).max() == pytest.approx(rho, rel=0.02)
