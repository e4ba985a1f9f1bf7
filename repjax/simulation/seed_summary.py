"""What is kept of a range of seeds: final values, and the moments of curves."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from .._xla.products import is_on_cpu
from ..engines import Rollout

PATH_COUNT = 64
"""The number of seeds whose whole regret curve is kept."""

LAST_TASK = "regret_last_task"
"""Among a job's moments, this entry concatenates the steps of each cell."""

Floats = NDArray[np.floating]
Variables = dict[str, tuple[tuple[str, ...], Floats]]
"""Each variable's dimensions and values, as xarray takes them."""


class Moments(NamedTuple):
    """The count, the mean and the sum of squared deviations over seeds, ignoring NaN."""

    n: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def from_rows(cls, values: Any, row_mask: Any) -> "Moments":
        """Compute the moments of the rows in `row_mask`, in NumPy's or JAX's arrays."""
        xp = values.__array_namespace__()
        mask = row_mask[:, None] & ~xp.isnan(values)
        n = mask.sum(axis=0).astype(values.dtype)
        mean = xp.where(mask, values, 0).sum(axis=0) / xp.maximum(n, 1)
        return cls(n, mean, (xp.where(mask, values - mean, 0) ** 2).sum(axis=0))

    def merge_with(self, other: "Moments") -> "Moments":
        n = self.n + other.n
        shift = other.mean - self.mean
        fraction = other.n / np.maximum(n, 1)
        squares = self.squares + other.squares + shift**2 * self.n * fraction
        return Moments(n, self.mean + shift * fraction, squares)

    def compute_mean_and_error(self) -> tuple[Floats, Floats]:
        pair_count = np.where(self.n > 1, self.n * (self.n - 1), np.nan)
        return np.where(self.n > 0, self.mean, np.nan), np.sqrt(self.squares / pair_count)


class SeedSummary(NamedTuple):
    """Consecutive seeds of one cell; or of a job's cells, along the second axis of `finals`."""

    seeds: range
    finals: dict[str, Floats]
    """By name, [seeds] or [seeds, kinds]."""
    moments: dict[str, Moments]
    paths: Floats

    def select_cell(self, index: int, rows: NDArray[np.intp]) -> "SeedSummary":
        """Return cell `index` of a job, whose checkpoints are `rows`."""
        moments = dict(self.moments)
        for name in moments.keys() & self.finals.keys():
            moments[name] = Moments(*(column[rows] for column in moments[name]))
        if LAST_TASK in moments:
            step_count = moments["first_task"].n.size
            columns = (column.reshape(-1, step_count)[index] for column in moments[LAST_TASK])
            moments[LAST_TASK] = Moments(*columns)
        finals = {name: values[:, index] for name, values in self.finals.items()}
        return SeedSummary(self.seeds, finals, moments, self.paths[:, rows])

    def to_variables(self) -> Variables:
        variables: Variables = {}
        for name, moments in self.moments.items():
            dims = ("checkpoint",) if name in self.finals else ("step",)
            if name in self.finals:
                variables[name] = ("seed",), self.finals[name].astype(float)
            mean, standard_error = moments.compute_mean_and_error()
            variables[f"{name}_curve"] = dims, mean
            variables[f"{name}_curve_se"] = dims, standard_error
        variables["regret_paths"] = ("path", "checkpoint"), self.paths.astype(float)
        if "regret_by_phase" in self.finals:
            by_phase = self.finals["regret_by_phase"].T.astype(float)
            variables["regret_by_phase"] = ("phase", "seed"), by_phase
        return variables


def summarize_rollouts(
    rollouts: Rollout, seeds: range, final_rows: NDArray[np.intp]
) -> SeedSummary:
    """Reduce a chunk whose first results are those of `seeds`. The others are padding.

    `final_rows` has the index of each cell's last checkpoint.
    """
    seed_count = len(seeds)
    if is_on_cpu():
        unpadded = jax.tree.map(lambda values: np.asarray(values)[:seed_count], rollouts)
        finals, moments, paths = _reduce_rollouts(unpadded, seed_count, final_rows)
    else:  # Copying every seed's curves to the host would take longer than computing them.
        finals, moments, paths = jax.device_get(_reduce_on_device(rollouts, seed_count, final_rows))
    names = ["regret", *rollouts.diagnostics, "regret_by_phase", "first_task", LAST_TASK]
    return SeedSummary(
        seeds,
        {name: finals[name][:seed_count] for name in names if name in finals},
        {name: Moments(*np.array(moments[name], float)) for name in names if name in moments},
        paths[: min(max(PATH_COUNT - seeds.start, 0), seed_count)].copy(),
    )


def _reduce_rollouts(
    rollouts: Any, seed_count: Any, final_rows: Any
) -> tuple[dict[str, Any], dict[str, Moments], Any]:
    xp = rollouts.curve.__array_namespace__()
    chunk_size = len(rollouts.curve)
    series = {"regret": rollouts.curve, **rollouts.diagnostics}
    finals = {name: values[:, final_rows] for name, values in series.items()}
    if rollouts.by_phase is not None:
        finals["regret_by_phase"] = rollouts.by_phase[:, final_rows]
    if rollouts.first_task is not None:
        series["first_task"] = rollouts.first_task[:, 0]
        series[LAST_TASK] = rollouts.first_task[:, 1 : 1 + len(final_rows)].reshape(chunk_size, -1)
    row_mask = xp.arange(chunk_size) < seed_count
    moments = {
        name: Moments.from_rows(values.astype(float), row_mask) for name, values in series.items()
    }
    return finals, moments, rollouts.curve[:PATH_COUNT]


_reduce_on_device = jax.jit(_reduce_rollouts)


def join_summaries(summaries: Iterable[SeedSummary]) -> SeedSummary:
    """Join consecutive ranges. Only one set of moments is in memory, however many there are."""
    parts: list[SeedSummary] = []
    moments: dict[str, Moments] = {}
    for summary in summaries:
        if parts:
            moments = {name: moments[name].merge_with(x) for name, x in summary.moments.items()}
        else:
            moments = summary.moments
        parts.append(summary._replace(moments={}))
    return SeedSummary(
        range(parts[0].seeds.start, parts[-1].seeds.stop),
        {name: np.concatenate([part.finals[name] for part in parts]) for name in parts[0].finals},
        moments,
        np.concatenate([part.paths for part in parts]),
    )
