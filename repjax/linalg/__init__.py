"""Linear algebra for one seed. Every kernel works inside `jit`, `vmap` and `scan`.

A basis is a matrix with orthonormal columns. Products run at full precision on every device.
"""

from .._xla.products import matmul as matmul
from .pivoting import least_squares
from .roots import join_roots as join_roots
from .subspaces import (
    haar,
    orthogonal_complement,
    principal_angles,
    subspace_distance,
    tilt,
    top_eigenvectors,
    top_singular_vectors,
)
from .subspaces import normalize_signs as normalize_signs
from .vectors import KahanSum as KahanSum
from .vectors import add_compensated as add_compensated
from .vectors import get_machine_epsilon as get_machine_epsilon
from .vectors import matvec as matvec
from .vectors import normalize_vector as normalize_vector
from .whitening import compute_whitener

__all__ = [
    "compute_whitener",
    "haar",
    "least_squares",
    "orthogonal_complement",
    "principal_angles",
    "subspace_distance",
    "tilt",
    "top_eigenvectors",
    "top_singular_vectors",
]
