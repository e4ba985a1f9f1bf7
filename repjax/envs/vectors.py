"""Reading a table with one θ or one arm a row, which may be traced, and its statistics."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._config.parameters import contains_tracer
from .._xla.products import matmul
from ..data.columns import resolve_columns
from ..data.sources import InMemoryTable
from ..data.tables import Matrix, Selection, Vectors, read_vectors
from ..errors import InputError, prefix_errors
from ..linalg import normalize_signs, top_eigenvectors
from ..protocols.linear import MAX_D


def read_vector_table(parameter: str, source: Any, selection: Selection) -> Vectors:
    """Read `source` and check its size and scale. Errors are prefixed with `parameter`."""
    with prefix_errors(parameter):
        is_traced = contains_tracer(source)
        table = _select_traced(source, selection) if is_traced else read_vectors(source, selection)
        matrix = table.values
        if matrix.shape[1] > MAX_D:
            raise InputError(
                f"has {matrix.shape[1]} columns. Use {MAX_D} or fewer, one vector a row."
            )
        if is_traced:  # Its values are not known yet.
            return table
        max_entry = np.abs(matrix).max()
        if not 1e-6 <= max_entry <= 1e6:
            raise InputError(
                f"has entries up to {max_entry:g}. Rescale it to between 1e-6 and 1e6."
            )
    return table


def _select_traced(source: Any, selection: Selection) -> Vectors:
    """Return the selected columns of an array that `jit`, `vmap` or `grad` traces."""
    try:
        matrix: Any = jnp.asarray(source)
    except (TypeError, ValueError) as error:
        raise InputError("is not an array of numbers. Give rows of equal length.") from error
    if matrix.ndim != 2 or not matrix.size or jnp.iscomplexobj(matrix):
        raise InputError(
            f"has shape {matrix.shape} and dtype {matrix.dtype}. Give a real array with rows and "
            "columns."
        )
    if selection.lines:
        raise InputError(
            f"is an array, so {selection.lines_parameter} has no effect. Slice the array."
        )
    column_count = matrix.shape[1]
    with prefix_errors(selection.columns_parameter):
        indices = resolve_columns(selection.columns or (), [None] * column_count)
    if indices:
        matrix = matrix[:, np.array(indices)]
    column_numbers: list[str | int] = [index + 1 for index in indices or range(column_count)]
    return Vectors(matrix.astype(float), column_numbers)


def as_leaf(source: Any) -> Any:
    """Return a table as a single pytree leaf, which `jit` accepts as an argument."""
    if isinstance(source, list | tuple):
        return (jnp if contains_tracer(source) else np).asarray(source, float)
    return InMemoryTable.from_table(source) if isinstance(source, pd.DataFrame) else source


def compute_norm_range(thetas: Matrix) -> tuple[Any, Any]:
    """Return the minimum nonzero norm and the maximum norm of the rows."""
    if contains_tracer(thetas):
        # The square root comes last, since its derivative is infinite at 0.
        squared_norms = jnp.sum(thetas**2, axis=1)
        max_squared_norm = squared_norms.max()
        min_squared_norm = jnp.where(squared_norms > 0, squared_norms, max_squared_norm).min()
        return jnp.sqrt(min_squared_norm), jnp.sqrt(max_squared_norm)
    norms = np.linalg.norm(thetas, axis=1)
    return float(norms[norms > 0].min()), float(norms.max())


def compute_spectrum_and_basis(thetas: Matrix, r: int) -> tuple[Any, Any]:
    """Return all the singular values in descending order, and the top r directions [d, r]."""
    if contains_tracer(thetas):
        rows = jnp.asarray(thetas)
        d = rows.shape[1]
        spectrum = jnp.linalg.svd(rows, compute_uv=False)
        # The environment rejects r > d.
        basis = top_eigenvectors(matmul(rows.T, rows), min(r, d))
        return jnp.pad(spectrum, (0, d - spectrum.size)), basis
    eigenvalues, eigenvectors = np.linalg.eigh(thetas.T @ thetas)
    singular_values = np.sqrt(np.maximum(eigenvalues[::-1], 0))
    return singular_values, normalize_signs(eigenvectors[:, ::-1][:, :r])
