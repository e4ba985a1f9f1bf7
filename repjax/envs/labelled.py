"""Labelled examples: a task is one class against another."""

import functools
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from .._config.parameters import make_positional, param
from ..data.labels import encode_labels, read_labels
from ..data.matching import NO_ROW_NAMES, match_rows
from ..data.sources import Source, as_field, open_source
from ..data.tables import Matrix, Selection, Vectors, read_vectors
from ..errors import ImpossibleError, InputError, format_brief, format_value, prefix_errors
from ..linalg import normalize_signs
from ..protocols.linear import MAX_D
from .recorded import Recorded, sample_without_replacement


class Examples(NamedTuple):
    components: Matrix
    """Each example's principal components, with the rows sorted by class."""
    class_sizes: NDArray[np.intp]
    table_summary: dict[str, Any]
    variance_fractions: Matrix
    """Each input column's fraction of the total variance."""


class Labelled(Recorded):
    """Labelled examples, in which a task is one class against another.

    A round offers K examples of the two classes. The reward is 1 for the first class and −1 for
    the second. Classes with fewer than K/2 examples are excluded.

    Raises:
        InputError: If a table is unreadable or ambiguous, if the labels do not match the rows of
            `features`, or if one column dominates the variance and `standardise` is not set.
        ImpossibleError: If `d` exceeds the number of features, or if fewer than two classes have
            K/2 examples.

    Examples:
        >>> from repjax.envs import Labelled
        >>> features = [[0.5, 1.0], [1.5, 0.5], [2.0, 3.5], [3.5, 2.0]]
        >>> env = Labelled(features, labels=["cat", "cat", "dog", "dog"], K=2)
        >>> env.d
        2
        >>> env.read["features"]["counts"]
        {'classes_played': 2, 'classes_too_small': 0}
    """

    open_ended: ClassVar[bool] = True

    features: Any = make_positional(
        param(doc="a file or an array, with one example a row", data=True)
    )
    labels: Any = param(None, doc="a file or an array, with each example's class", data=True)
    d: int = param(
        None,
        doc="number of principal components (all)",
        low=1,
        high=MAX_D,
        static=True,
        kw_only=True,
    )
    label_column: str | int | None = param(
        None, doc="column of classes in labels, or in features if labels is unset", static=True
    )
    columns: tuple[str | int, ...] | None = param(
        None, doc="columns of features to use, by name or by number from 1", static=True
    )
    lines: tuple[int, ...] | None = param(
        None, doc="first and optionally last line of data in features", low=1, static=True
    )
    standardise: bool | None = param(
        None, doc="scale each column to mean 0 and standard deviation 1", static=True, kw_only=True
    )

    # For each played class, its first row in `_features` and its number of rows.
    _starts: Any = eqx.field(default=None, repr=False)
    _counts: Any = eqx.field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels is None and self.label_column is None:
            raise InputError("labels is missing. Give it, or a column of features as label_column.")
        table_parameters = ["features"] if self.labels is None else ["features", "labels"]
        sources = []
        for parameter in table_parameters:
            with prefix_errors(parameter):
                field = as_field(getattr(self, parameter))
                object.__setattr__(self, parameter, field)
                with open_source(field) as source:
                    sources.append(source)
        examples = _load_examples(
            self.features,
            self.labels,
            Selection(self.columns, self.lines),
            self.label_column,
            self.standardise,
            cache_key=tuple(sources),
        )
        if self.standardise is None:
            _reject_dominant_column(examples)
        example_count, max_d = examples.components.shape
        self._set_defaults(d=max_d)
        if self.d > max_d:
            raise ImpossibleError(f"d = {self.d} is more than the {max_d} features. Lower it.")
        class_sizes = examples.class_sizes
        is_played = 2 * class_sizes >= self.K
        if is_played.sum() < 2:
            min_class_size = (self.K + 1) // 2
            raise ImpossibleError(
                f"K = {self.K} needs two classes of {min_class_size} examples or more, and the "
                f"labels have {is_played.sum()}. Lower K, or check the labels."
            )
        top_components = examples.components[:, : self.d]
        rms_norm = np.sqrt(np.sum(top_components**2) / example_count)
        class_starts = np.cumsum(class_sizes) - class_sizes
        class_counts = {
            "classes_played": int(is_played.sum()),
            "classes_too_small": int(np.sum(~is_played)),
        }
        self._store_data(
            {"features": examples.table_summary | {"counts": class_counts}},
            features=top_components / rms_norm,
            starts=class_starts[is_played],
            counts=class_sizes[is_played],
        )

    def _draw_task(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        class_pair = sample_without_replacement(key, jnp.int32(len(self._starts)), 2)
        starts = jnp.asarray(self._starts, "int32")[class_pair]
        counts = jnp.asarray(self._counts, "int32")[class_pair]
        return starts, counts

    def _sample_task_rows(self, rng: np.random.Generator, max_rows: int) -> tuple[Any, Any]:
        class_pair = rng.choice(len(self._starts), 2, replace=False)
        example_count = self._counts[class_pair].sum()
        example_indices = rng.choice(example_count, min(example_count, max_rows), replace=False)
        return _to_rows_and_rewards(
            example_indices, self._starts[class_pair], self._counts[class_pair]
        )

    def _draw_round_rows(
        self, task: tuple[Array, Array], key: PRNGKeyArray
    ) -> tuple[Int[Array, " K"], Float[Array, " K"]]:
        starts, counts = task
        example_indices = sample_without_replacement(key, counts.sum(dtype="int32"), self.K)
        return _to_rows_and_rewards(example_indices, starts, counts)


def _to_rows_and_rewards(example_indices: Any, starts: Any, counts: Any) -> tuple[Any, Any]:
    """Return the feature rows and the rewards for a pair of classes, in NumPy or in JAX.

    `example_indices` enumerates the examples of the positive class, then those of the negative.
    """
    is_positive = example_indices < counts[0]
    rows = example_indices + is_positive * starts[0] + ~is_positive * (starts[1] - counts[0])
    return rows, 2.0 * is_positive - 1


def _reject_dominant_column(examples: Examples) -> None:
    fractions = examples.variance_fractions
    *other_fractions, max_fraction = np.sort(fractions[fractions > 0])
    if other_fractions and max_fraction > 0.5 and max_fraction > 100 * np.median(other_fractions):
        column = format_brief(examples.table_summary["columns"][fractions.argmax()])
        raise InputError(
            f"features has {max_fraction:.1%} of its variance in column {column}, so the others "
            "have almost no effect. Set standardise = true to give every column the same scale, "
            "or standardise = false to keep their scales."
        )


def _reject_label_leakage(table: Vectors, class_indices: Any) -> None:
    """Reject an integer column whose values correspond one to one with the classes."""
    _, first_rows = np.unique(class_indices, return_index=True)
    if not 1 < len(first_rows) < len(class_indices):
        return
    class_values = table.values[first_rows]
    is_unique = np.all(np.diff(np.sort(class_values, axis=0), axis=0) > 0, axis=0)
    is_integer = np.all(class_values % 1 == 0, axis=0)
    leaking_indices = [
        index
        for index in np.flatnonzero(is_unique & is_integer)
        if np.array_equal(table.values[:, index], class_values[class_indices, index])
    ]
    if 0 < len(leaking_indices) < len(table.columns):
        other_columns = [
            name for index, name in enumerate(table.columns) if index not in leaking_indices
        ]
        assignment = f" = {format_value(other_columns)}" if len(other_columns) < 20 else ""
        column = format_brief(table.columns[leaking_indices[0]])
        raise InputError(
            f"features has the classes in column {column}, which would leak the labels. Choose "
            f"the features with columns{assignment}."
        )


@functools.lru_cache(maxsize=2)
def _load_examples(
    features: Any,
    labels: Any,
    selection: Selection,
    label_column: str | int | None,
    standardise: bool | None,
    cache_key: tuple[Source, ...],
) -> Examples:
    """Cached for the cells of a sweep. `cache_key` invalidates the entry when a file changes."""
    has_inline_labels = labels is None or (labels == features and label_column is not None)
    if has_inline_labels:
        selection = selection._replace(label_column=label_column)
    with prefix_errors("features"):
        table = read_vectors(features, selection)
        if min(table.values.shape) > MAX_D:
            raise InputError(f"has {table.values.shape[1]} columns. Use {MAX_D} or fewer.")
        if not np.ptp(table.values, axis=0).any():
            raise InputError("are the same in every row. Give examples that differ.")
    labels_parameter = "features" if has_inline_labels else "labels"
    with prefix_errors(labels_parameter), open_source(labels or features) as source:
        if has_inline_labels:
            raw_labels = table.labels
            label_row_names = NO_ROW_NAMES
        else:
            raw_labels, label_row_names = read_labels(source, len(table.values), label_column)
        _, class_indices = encode_labels(raw_labels)
    with prefix_errors("features and labels"):
        advice = "Use the same names. To pair them in order, give the labels as a NumPy array."
        class_indices = class_indices[match_rows(table.row_names, label_row_names, advice)]
    if selection.columns is None:
        _reject_label_leakage(table, class_indices)
    components, variance_fractions = _compute_principal_components(table.values, standardise)
    class_order = np.argsort(class_indices, kind="stable")
    class_sizes = np.bincount(class_indices)
    return Examples(components[class_order], class_sizes, table.read, variance_fractions)


def _compute_principal_components(
    values: Matrix, standardise: bool | None
) -> tuple[Matrix, Matrix]:
    """Return each row's principal components, and each column's fraction of the variance."""
    centred = values - values.mean(axis=0)
    centred /= np.abs(centred).max()
    # Rounding errors give a centred constant column a small nonzero variance.
    is_varying = np.ptp(values, axis=0) > 0
    if standardise:
        centred = centred / np.where(is_varying, centred.std(axis=0), np.inf)
    variances = np.where(is_varying, centred.var(axis=0), 0)
    if centred.shape[1] > MAX_D:
        _, _, right_vectors = np.linalg.svd(centred, full_matrices=False)
        axes = normalize_signs(right_vectors.T)
    else:
        _, eigenvectors = np.linalg.eigh(centred.T @ centred)
        axes = normalize_signs(eigenvectors[:, ::-1])
    return centred @ axes, variances / variances.sum()
