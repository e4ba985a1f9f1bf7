import jax
import numpy as np
import pytest

from repjax._xla.products import matmul


@pytest.mark.optimised
@pytest.mark.parametrize(("left_shape", "right_shape"), [((70,), (70, 65)), ((65, 70), (70,))])
def test_a_large_product_with_a_vector_and_its_gradient_match_numpy(left_shape, right_shape):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(3, *left_shape))
    right = rng.normal(size=(3, *right_shape))
    products = jax.jit(jax.vmap(matmul))(left, right)
    np.testing.assert_allclose(products, list(map(np.matmul, left, right)), atol=1e-4)

    gradient = jax.jit(jax.grad(lambda x: matmul(x, right[0]).sum()))(left[0])
    expected = right[0].sum(axis=1) if len(left_shape) == 1 else np.tile(right[0], (65, 1))
    np.testing.assert_allclose(gradient, expected, atol=1e-4)
