"""Every public kernel rejects arguments of the wrong shape while it is traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from repjax import InputError, decisions, detection, linalg
from repjax.linalg.shapes import check_key, check_shapes
from repjax.posterior import Gaussian
from repjax.protocols import Pulls

KEY = jax.eval_shape(jax.random.key, 0)


def make_gaussian():
    return Gaussian.init(jnp.zeros(3), jnp.eye(3))


# Each kernel, with valid shapes of its array arguments. The free axes have sizes 2 and 4.
KERNELS = {
    "best_arm": (decisions.best_arm, {"key": KEY, "arms": (5, 4), "scores": (5,)}),
    "farthest_in_ellipsoid": (decisions.farthest_in_ellipsoid, {"centre": (3,), "root": (3, 2)}),
    "inverse_gap_weights": (decisions.inverse_gap_weights, {"means": (4,), "gamma": ()}),
    "optimal_design": (decisions.optimal_design, {"arms": (4, 2), "directions": (4, 2)}),
    "probe_arms": (
        lambda key, complement: detection.probe_arms(key, complement, 1),
        {"key": KEY, "complement": (4, 2)},
    ),
    "is_outlier": (
        detection.is_outlier,
        {"sums": (4,), "repeats": (), "noise": (), "xi": (), "rounding": ()},
    ),
    "calibrate_repeats": (
        lambda signal, noise: detection.calibrate_repeats(2, 3.0, signal, noise),
        {"signal": (), "noise": ()},
    ),
    "compute_whitener": (linalg.compute_whitener, {"actions": (5, 2), "counts": (5,)}),
    "haar": (lambda key: linalg.haar(key, 3, 2), {"key": KEY}),
    "least_squares": (linalg.least_squares, {"actions": (5, 2), "rewards": (5,), "counts": (5,)}),
    "orthogonal_complement": (linalg.orthogonal_complement, {"basis": (4, 2)}),
    "principal_angles": (linalg.principal_angles, {"first": (3, 2), "second": (3, 2)}),
    "subspace_distance": (linalg.subspace_distance, {"estimate": (3, 2), "basis": (3, 2)}),
    "tilt": (linalg.tilt, {"key": KEY, "basis": (4, 2), "sine": ()}),
    "top_eigenvectors": (
        lambda gram, guess: linalg.top_eigenvectors(gram, 1, guess),
        {"gram": (3, 3), "guess": (3, 1)},
    ),
    "top_singular_vectors": (
        lambda estimates: linalg.top_singular_vectors(estimates, 1),
        {"estimates": (4, 2)},
    ),
    "Gaussian.init": (Gaussian.init, {"mean": (3,), "root": (3, 2)}),
    "Gaussian.update": (
        lambda **arguments: make_gaussian().update(**arguments),
        {"x": (3,), "y": (), "noise": (), "pulls": ()},
    ),
    "Gaussian.sample": (
        lambda **arguments: make_gaussian().sample(**arguments),
        {"key": KEY, "scale": ()},
    ),
    "Pulls.estimate": (
        lambda counts, sums: Pulls(counts).estimate(sums),
        {"counts": (3,), "sums": (3,)},
    ),
}
FREE_SIZES = 2, 4


def generate_wrong_shapes(shape):
    yield (3, *shape)
    yield (*shape, 1)
    if shape:
        yield shape[1:]
    for axis, size in enumerate(shape):
        if size not in FREE_SIZES:
            yield (*shape[:axis], size + 3, *shape[axis + 1 :])


def test_every_public_kernel_that_takes_arrays_has_a_case():
    public_names = {*decisions.__all__, *detection.__all__, *linalg.__all__}
    assert public_names - KERNELS.keys() == {"alarm_probability", "calibrate_xi"}


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrong_shape_is_rejected_with_the_arguments_name(name):
    kernel, shapes = KERNELS[name]
    valid = {
        argument: shape if shape is KEY else jax.ShapeDtypeStruct(shape, "float32")
        for argument, shape in shapes.items()
    }
    jax.eval_shape(kernel, **valid)
    for argument, array in valid.items():
        for shape in generate_wrong_shapes(array.shape):
            invalid = valid | {argument: jax.ShapeDtypeStruct(shape, array.dtype)}
            with pytest.raises(InputError, match=rf"{name}: .*\b{argument}\b"):
                jax.eval_shape(kernel, **invalid)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_gaussian().update(np.eye(3), np.ones(3)), r"x has shape \(3, 3\).*scan"),
        (lambda: make_gaussian().width(np.ones((3, 2))), r"x has shape \(3, 2\)"),
        (lambda: make_gaussian()._replace(mean=np.eye(3)).covariance, "mean has shape"),
        (lambda: decisions.optimal_design(np.ones((0, 3))), "Use K >= 1"),
        (lambda: linalg.principal_angles(np.eye(2, 3), np.eye(2, 3)), "transpose it"),
        (lambda: linalg.orthogonal_complement(np.eye(2, 3)), "transpose it"),
        (lambda: linalg.top_eigenvectors(np.eye(3), 1.5), "r = 1.5 sets a shape"),
        (lambda: linalg.haar(0, 3, 2), "must be one PRNG key"),
        (lambda: detection.probe_arms(jax.random.key(0), np.eye(3, 2), 3), "n_od = 3"),
        (lambda: detection.calibrate_xi(np.array([2, 3])), "n_od = .* must be a number"),
    ],
)
def test_other_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(call)


def test_the_advised_scan_over_rows_is_ridge_regression():
    actions, rewards = np.cos(np.arange(9.0) ** 2).reshape(3, 3), np.arange(3.0)

    def update_posterior(posterior, row):
        return posterior.update(*row), None

    posterior, _ = jax.lax.scan(update_posterior, make_gaussian(), (actions, rewards))
    expected = np.linalg.solve(actions.T @ actions + np.eye(3), actions.T @ rewards)
    np.testing.assert_allclose(posterior.mean, expected, rtol=1e-4)


def test_the_checks_add_no_operation_to_a_program():
    def check_arguments(key, raw_key, arms):
        check_key("kernel", key)
        check_key("kernel", raw_key)
        check_shapes("kernel", arms=(arms, "K d"), noise=(1.0, ""))

    assert not jax.make_jaxpr(check_arguments)(KEY, np.zeros(2, "uint32"), np.eye(3)).eqns
