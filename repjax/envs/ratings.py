"""Recorded ratings: a task is a user, and the features come from other users."""

import functools
import warnings
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import svds

from .._config.parameters import contains_tracer, make_positional, param
from ..data.adjacency_lists import pad_lists
from ..data.ratings import RatingOptions, RatingTable, from_sparse, read_ratings
from ..data.sources import Source, as_field, open_source
from ..data.tables import Matrix
from ..errors import (
    ImpossibleError,
    InputError,
    RepjaxWarning,
    as_number,
    format_brief,
    format_value,
    prefix_errors,
)
from ..linalg import normalize_signs
from .recorded import Recorded, sample_without_replacement

MAX_D = 256
_RANK_MULTIPLE = 32
"""The factorisation's rank is rounded up to a multiple of this, so a sweep over d can reuse it."""


class Factors(NamedTuple):
    is_held_out: NDArray[np.bool_]
    """For each user, whether the factorisation excludes their ratings, so they can be played."""
    features: Matrix
    """One row for each item."""
    mean_squares: Matrix
    """The mean square of each feature, over the ratings that were factorised."""
    rewards: Matrix
    """All the ratings, centred and scaled."""


class Ratings(Recorded):
    """A task is a user. A round offers K of the items that they rated, and pays the rating.

    With implicit feedback, a round offers one of the user's items, whose reward is 1, among K − 1
    other items, whose reward is 0. Half of the users are never played. The features, and the mean
    and standard deviation that normalise the rewards, come from their ratings alone.

    Raises:
        InputError: If the table is unreadable or ambiguous, or has too few users or distinct
            ratings to learn features from.
        ImpossibleError: If `d` or `K` is larger than the table allows, if `min_rating` drops every
            row, or if `layout` conflicts with `offer`, `columns` or `min_rating`.

    Examples:
        >>> import pandas as pd
        >>> from repjax.envs import Ratings
        >>> rows = [(user, item, 1 + (user + item) % 5) for user in range(4) for item in range(3)]
        >>> table = pd.DataFrame(rows, columns=["user", "item", "rating"])
        >>> env = Ratings(table, d=2, K=2)
        >>> len(env.played_users)
        2
        >>> env.features["0"].shape
        (2,)
    """

    open_ended: ClassVar[bool] = True

    ratings: Any = make_positional(
        param(doc="a file, an array or a DataFrame of user, item and rating", data=True)
    )
    d: int = param(
        10, doc="number of features of an item", low=1, high=MAX_D, static=True, kw_only=True
    )
    columns: tuple[str | int, ...] | None = param(
        None, doc="user, item and rating columns, by name or by number from 1", static=True
    )
    first_line: int | None = param(None, doc="the file's first line of data", low=1, static=True)
    repeated: Literal["error", "last", "mean"] = param(
        "error", doc="for a repeated pair: error, or use its last or mean rating", static=True
    )
    split: int = param(
        0, doc="seed that selects the users who are never played", low=0, static=True
    )
    intercept: bool = param(
        False, doc="append a constant feature to the d features", static=True, kw_only=True
    )
    missing: tuple[float | str, ...] | None = eqx.field(
        default=None,
        static=True,
        kw_only=True,
        metadata={"doc": 'a code for "not rated", or a list of them', "variadic": True},
    )
    offer: Literal["rated", "one_positive"] = param(
        "rated",
        doc="K rated items, or one_positive: one of the user's and K − 1 others",
        static=True,
        kw_only=True,
    )
    min_rating: float | None = param(
        None, doc="rows with a lower rating are dropped", static=True, kw_only=True
    )
    layout: Literal["rows", "lists"] = param(
        "rows",
        doc="rows of pairs, or lists: a user and then their items on each line",
        static=True,
        kw_only=True,
    )

    # For each played user, their first index in `_rated` and `_rewards`, and their rating count.
    _starts: Any = eqx.field(default=None, repr=False)
    _counts: Any = eqx.field(default=None, repr=False)
    # For each rating, its item index and its reward.
    _rated: Any = eqx.field(default=None, repr=False)
    _rewards: Any = eqx.field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for value in self.missing or ():
            if not isinstance(value, str):
                as_number("missing", value)
        if contains_tracer(self.min_rating):
            raise InputError(
                "min_rating is traced by jit, vmap or grad, but it decides which rows are read. "
                "Give a Python number."
            )
        if self.layout == "lists":
            self._check_list_parameters()
        with prefix_errors("ratings"):
            object.__setattr__(self, "ratings", as_field(self._convert_ratings()))
        table, factors = self._load_table_and_factors()
        if table.is_order_assumed:
            _warn_assumed_column_order(self.ratings, table)
        max_d = factors.mean_squares.size
        if self.d > max_d:
            raise ImpossibleError(
                f"d = {self.d} is more than the {max_d} features that the ratings of half the "
                "users give. Lower it."
            )
        rating_counts = np.diff(table.user_offsets)
        max_arm_counts = rating_counts
        if self._is_implicit:
            max_arm_counts = len(table.items) - rating_counts + 1
        is_played = factors.is_held_out & (max_arm_counts >= self.K)
        if not is_played.any():
            raise ImpossibleError(
                f"K = {self.K} is more than any played user can be offered, which is at most "
                f"{max_arm_counts[factors.is_held_out].max()}. Lower it."
            )
        unit = "items" if self._is_implicit else "ratings"
        counts = {
            "users": len(table.users),
            "items": len(table.items),
            "users_for_features": int(np.sum(~factors.is_held_out)),
            "users_played": int(is_played.sum()),
            f"users_with_fewer_than_K_{unit}": int(np.sum(max_arm_counts < self.K)),
        }
        features = _compute_item_features(
            self._source, self._rating_options, self.split, self.d, self.intercept
        )
        self._store_data(
            {"ratings": {"rows": table.row_count, "columns": table.columns, "counts": counts}},
            features=features,
            starts=table.user_offsets[:-1][is_played],
            counts=rating_counts[is_played],
            rated=table.item_indices,
            rewards=factors.rewards,
        )

    def _convert_ratings(self) -> Any:
        """Return `ratings`, converted to a DataFrame if it is a sparse array or adjacency lists."""
        if sparse.issparse(self.ratings):
            return from_sparse(self.ratings, is_implicit=not self._rating_options.has_ratings)
        is_nested_list = self.layout == "lists" and isinstance(self.ratings, list | tuple)
        if is_nested_list and not contains_tracer(self.ratings):
            return pad_lists(self.ratings)
        return self.ratings

    def _check_list_parameters(self) -> None:
        if not self._is_implicit:
            raise ImpossibleError('layout = "lists" has no ratings. Set offer = "one_positive".')
        for name in ("columns", "min_rating"):
            if getattr(self, name) is not None:
                raise ImpossibleError(f'{name} has no effect under layout = "lists". Remove it.')
        if sparse.issparse(self.ratings):
            raise InputError('ratings is a sparse array. Remove layout = "lists".')

    @property
    def features(self) -> dict[str, Matrix]:
        """Each item's feature vector by item id, with shape [d], or [d + 1] with `intercept`.

        The first d entries are zero for an item that no user in the unplayed half rated.
        """
        table, _ = self._load_table_and_factors()
        return dict(zip(table.items, np.asarray(self._features), strict=True))

    @property
    def played_users(self) -> list[str]:
        """The ids of the users from whom tasks are drawn."""
        table, _ = self._load_table_and_factors()
        user_indices = np.searchsorted(table.user_offsets, self._starts)
        return [table.users[index] for index in user_indices]

    @property
    def _is_implicit(self) -> bool:
        return self.offer == "one_positive"

    @property
    def _rating_options(self) -> RatingOptions:
        return RatingOptions(
            self.columns,
            self.first_line,
            self.repeated,
            self.missing,
            self._is_implicit,
            self.min_rating,
            self.layout,
        )

    @property
    def _source(self) -> Source:
        with open_source(self.ratings) as source:
            return source

    def _load_table_and_factors(self) -> tuple[RatingTable, Factors]:
        options = self._rating_options
        with prefix_errors("ratings"), open_source(self.ratings) as source:
            table = read_ratings(source, options)
            return table, _compute_factors(source, options, self.split, _round_up_rank(self.d))

    def _draw_task(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        user_index = jax.random.randint(key, (), 0, len(self._starts), "int32")
        start = jnp.asarray(self._starts, "int32")[user_index]
        count = jnp.asarray(self._counts, "int32")[user_index]
        return start, count

    def _sample_task_rows(self, rng: np.random.Generator, max_rows: int) -> tuple[Any, Any]:
        user_index = rng.integers(len(self._starts))
        start = self._starts[user_index]
        count = self._counts[user_index]
        if not self._is_implicit:
            rating_indices = start + rng.choice(count, min(count, max_rows), replace=False)
            return self._rated[rating_indices], self._rewards[rating_indices]
        user_items = self._rated[start : start + count]
        if self.K > 1:
            negative_ranks = rng.integers(len(self._features) - count, size=max_rows)
        else:
            negative_ranks = np.zeros(max_rows, int)
        preceding_counts = np.searchsorted(user_items - np.arange(count), negative_ranks, "right")
        negative_items = negative_ranks + preceding_counts
        is_positive = rng.random(max_rows) < 1 / self.K
        positive_items = rng.choice(user_items, max_rows)
        return np.where(is_positive, positive_items, negative_items), 1.0 * is_positive

    def _draw_round_rows(
        self, task: tuple[Array, Array], key: PRNGKeyArray
    ) -> tuple[Int[Array, " K"], Float[Array, " K"]]:
        if self._is_implicit:
            item_count = len(self._features)
            return _draw_one_positive(key, jnp.asarray(self._rated), task, item_count, self.K)
        start, count = task
        rating_indices = start + sample_without_replacement(key, count, self.K)
        return jnp.asarray(self._rated)[rating_indices], jnp.asarray(self._rewards)[rating_indices]


def _draw_one_positive(
    key: PRNGKeyArray, rated_items: Array, task: tuple[Array, Array], item_count: int, K: int
) -> tuple[Int[Array, " K"], Float[Array, " K"]]:
    """Return K items and their rewards: one of the user's, at a random index, and K − 1 others.

    The user's items are `rated_items[start : start + count]`, in ascending order.
    """
    start, count = task
    positive_key, rotation_key, negative_key = jax.random.split(key, 3)
    # A negative item is drawn by its rank among the items that are not the user's.
    if K > 1:
        negative_ranks = sample_without_replacement(negative_key, item_count - count, K - 1)
    else:
        negative_ranks = jnp.zeros(0, "int32")
    step_count = 32 - jax.lax.clz(count)

    def step_binary_search(step: Array, preceding_counts: Array) -> Array:
        """Set one bit of the number of the user's items that precede each negative item."""
        probe = preceding_counts + (jnp.int32(1) << (step_count - 1 - step)) - 1
        is_in_range = probe < count
        negatives_before_probe = rated_items[start + jnp.minimum(probe, count - 1)] - probe
        is_preceding = is_in_range & (negatives_before_probe <= negative_ranks)
        return jnp.where(is_preceding, probe + 1, preceding_counts)

    preceding_counts = jax.lax.fori_loop(
        jnp.int32(0), step_count, step_binary_search, jnp.zeros_like(negative_ranks)
    )
    negative_items = negative_ranks + preceding_counts
    positive_item = rated_items[start + jax.random.randint(positive_key, (), 0, count, "int32")]
    arm_indices = jnp.arange(K, dtype="int32")
    rotation = jax.random.randint(rotation_key, (), 0, K, "int32")
    order = (arm_indices + rotation) % K
    return jnp.append(positive_item, negative_items)[order], 1.0 * (order == 0)


def _warn_assumed_column_order(path: str, table: RatingTable) -> None:
    user_column, item_column, *rating_columns = table.columns
    swapped_columns = [item_column, user_column, *rating_columns]
    warnings.warn(
        f'ratings "{path}" has no header, so column {user_column} is read as '
        f"{len(table.users):,} users, such as {format_brief(table.users[0])}, and column "
        f"{item_column} as {len(table.items):,} items, such as {format_brief(table.items[0])}. "
        f"columns = {format_value(swapped_columns)} swaps them, and columns = "
        f"{format_value(table.columns)} confirms them.",
        RepjaxWarning,
        stacklevel=2,
    )


def _round_up_rank(d: int) -> int:
    return -(-d // _RANK_MULTIPLE) * _RANK_MULTIPLE


@functools.lru_cache(maxsize=16)
def _compute_item_features(
    source: Source, options: RatingOptions, split: int, d: int, intercept: bool
) -> Matrix:
    """Return the top d factors, normalised. Cached, so that the cells of a sweep share one copy."""
    factors = _compute_factors(source, options, split, _round_up_rank(d))
    features = factors.features[:, :d] / np.sqrt(factors.mean_squares[:d].sum())
    if not intercept:
        return features
    # The constant is as large as the average feature, and the mean square norm stays 1.
    return np.column_stack([features * d**0.5, np.ones(len(features))]) / (d + 1) ** 0.5


@functools.lru_cache(maxsize=4)
def _compute_factors(source: Source, options: RatingOptions, split: int, rank: int) -> Factors:
    """Compute a truncated SVD of the ratings of half the users, who are chosen by `split`."""
    table = read_ratings(source, options)
    user_count = len(table.users)
    rating_counts = np.diff(table.user_offsets)
    is_held_out = np.random.default_rng(split).permutation(user_count) >= user_count // 2
    is_training = np.repeat(~is_held_out, rating_counts)
    if not is_training.any() or not (options.is_implicit or np.ptp(table.values[is_training])):
        raise InputError(
            "has too little data to learn features from: the ratings of half the users must "
            "differ. Give more users, and ratings of more than one value."
        )
    rewards = table.values
    if not options.is_implicit:
        rewards = (rewards - rewards[is_training].mean()) / rewards[is_training].std()
    # Items that only held-out users rated get no column, so they cannot even change the rounding.
    training_items, column_indices, item_frequencies = np.unique(
        table.item_indices[is_training], return_inverse=True, return_counts=True
    )
    row_offsets = np.cumsum([0, *rating_counts[~is_held_out]])
    shape = (len(row_offsets) - 1, len(training_items))
    matrix = sparse.csr_array((rewards[is_training], column_indices, row_offsets), shape)
    if min(shape) <= rank + 1:
        _, singular_values, right_vectors = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        initial_vector = np.random.default_rng(0).normal(size=min(shape))
        _, singular_values, right_vectors = svds(matrix, rank, v0=initial_vector)
    order = np.argsort(-singular_values)[:rank]
    features = np.zeros((len(table.items), order.size))
    features[training_items] = normalize_signs(right_vectors[order].T) * singular_values[order]
    mean_squares = item_frequencies @ features[training_items] ** 2 / item_frequencies.sum()
    return Factors(is_held_out, features, mean_squares, rewards)
