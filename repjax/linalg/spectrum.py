"""The spectrum of rowsᵀ·rows, accurate below the rounding error of that product."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._xla.branching import when_rare
from .._xla.products import matmul
from .reflections import complete_axes
from .vectors import get_machine_epsilon


class Spectrum(NamedTuple):
    eigenvalues: Float[Array, " d"]
    """In descending order."""
    eigenvectors: Float[Array, "d d"]
    """As columns."""


def compute_row_spectrum(rows: Float[Array, "n d"], min_eigenvalue: ArrayLike) -> Spectrum:
    """Return the eigendecomposition of rowsᵀ·rows.

    Eigenvalues above `min_eigenvalue` and above `get_eigenvalue_resolution` are reliable. An SVD
    would be as accurate, but costs more where one pass is enough.
    """

    def decompose_gram(rows: Float[Array, "n d"]) -> Spectrum:
        eigenvalues, eigenvectors = jnp.linalg.eigh(matmul(rows.T, rows))
        return Spectrum(eigenvalues[::-1], eigenvectors[:, ::-1])

    def refine_small_eigenvalues(spectrum: Spectrum) -> Spectrum:
        """Decompose again, with the components of the large eigenvalues removed."""
        eigenvalues, eigenvectors = spectrum
        is_small = eigenvalues < get_machine_epsilon() ** 0.5 * eigenvalues[0]
        deflated_rows = jnp.where(is_small, matmul(rows, eigenvectors), 0)
        refined_values, rotation = decompose_gram(deflated_rows)
        refined_vectors = matmul(eigenvectors, rotation)
        refined_values = jnp.roll(refined_values, jnp.sum(~is_small), -1)
        refined_vectors = jnp.roll(refined_vectors, jnp.sum(~is_small), -1)
        return Spectrum(
            jnp.where(is_small, refined_values, eigenvalues),
            jnp.where(is_small, refined_vectors, eigenvectors),
        )

    spectrum = decompose_gram(rows)
    one_pass_resolution = get_eigenvalue_resolution(rows.shape[1]) / get_machine_epsilon() ** 0.5
    rounding_error = one_pass_resolution * spectrum.eigenvalues[0]
    return when_rare(min_eigenvalue < 4 * rounding_error, refine_small_eigenvalues, spectrum)


def compute_orthogonal_spectrum(columns: Float[Array, "d k"]) -> Spectrum:
    """Return the spectrum of columns·columnsᵀ, for orthogonal columns of descending norm."""
    d, k = columns.shape
    eigenvalues = jnp.pad(jnp.sum(columns**2, axis=0), (0, d - k))
    return Spectrum(eigenvalues, complete_axes(columns, k).T)


def get_eigenvalue_resolution(d: int) -> float:
    """Return the fraction of the largest eigenvalue below which another may be rounding error."""
    return 8 * d**0.5 * get_machine_epsilon() ** 1.5
