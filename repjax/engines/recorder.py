"""Cumulative regret, metrics and diagnostics, recorded at checkpoints."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._xla.branching import any_over_seeds, when
from .._xla.rows import put_row, take_row
from ..errors import InputError
from ..linalg import KahanSum, subspace_distance
from ..metrics.metric import Metrics
from ..protocols import Environment
from ..protocols.phase import PHASE_KINDS
from ..protocols.play_order import PlayOrder
from .cluster_agreement import score_clusters
from .curves import Curve
from .engine import DiagnosticsFn
from .measurement import MetricValues
from .switches import SwitchTally

Diagnostics = dict[str, Float[Array, " checkpoints"]]
Basis = Float[Array, "d r"]


class SubspaceErrorCache(NamedTuple):
    """The last subspace error, since the bases change less often than it is recorded."""

    estimate: Float[Array, "d k"]
    basis: Basis
    value: Float[Array, ""]

    def update(self, estimate: Float[Array, "d k"], basis: Basis) -> "SubspaceErrorCache":
        def compute_error(estimate: Float[Array, "d k"]) -> Float[Array, ""]:
            return jnp.where(jnp.all(estimate == 0), jnp.nan, subspace_distance(estimate, basis))

        def recompute_cache(_: SubspaceErrorCache) -> SubspaceErrorCache:
            if estimate.ndim == 2:
                return SubspaceErrorCache(estimate, basis, compute_error(estimate))
            # Each copy of a policy has its own estimate.
            return SubspaceErrorCache(estimate, basis, jax.vmap(compute_error)(estimate).mean())

        # Recomputing gives a seed whose bases are unchanged the value that it had.
        change = jnp.abs(estimate - self.estimate).sum() + jnp.abs(basis - self.basis).sum()
        return when(any_over_seeds(change != 0), recompute_cache, self)


class CheckpointRows(NamedTuple):
    regret: Float[Array, "checkpoints kinds"]
    diagnostics: Diagnostics
    metric_sums: MetricValues


class RoundRecords(NamedTuple):
    """What is recorded within selected tasks."""

    recorded_tasks: Int[Array, " tasks"]
    """Counted from 1."""
    checkpoints: Float[Array, " checkpoints"]
    """Numbers of rounds."""
    curves: Float[Array, "tasks checkpoints components"]
    diagnostics: Diagnostics | None
    """At a prefix of `checkpoints`. Recorded only if the tasks are not played in sequence."""
    metric_curves: MetricValues
    """The same, at all `checkpoints`, for the metrics that measure only rounds."""

    @classmethod
    def create_empty(
        cls, recorded_tasks: Int[Array, " tasks"], checkpoints: Array, component_count: int
    ) -> "RoundRecords":
        shape = recorded_tasks.size, checkpoints.size, component_count
        return cls(recorded_tasks, checkpoints, jnp.full(shape, jnp.nan, float), None, {})


class CheckpointRecorder(NamedTuple):
    """The `Recorder` of `simulate` and `rollout`."""

    checkpoints: Int[Array, " checkpoints"]
    """Ascending numbers of tasks. The row of one that is never reached stays NaN."""
    task_count: Int[Array, ""]
    row_count: Int[Array, ""]
    """The number of checkpoints reached."""
    total_regret: KahanSum
    metric_sums: dict[str, KahanSum]
    switch_tally: SwitchTally | None
    """Present if the policy reports its restarts."""
    rows: CheckpointRows
    subspace_error: SubspaceErrorCache | None
    true_clusters: Int[Array, " tau"] | None
    rounds: RoundRecords | None

    def record_context(
        self, index: Int[Array, ""], diagnostics_fn: DiagnosticsFn
    ) -> "CheckpointRecorder":
        if self.switch_tally is None:
            return self
        tally = self.switch_tally.record_switch(index, self.task_count)
        tally = tally.record_restarts(diagnostics_fn()["restarts"], self.task_count)
        return self._replace(switch_tally=tally)

    def record_task(
        self,
        regret: Float[Array, " kinds"],
        metric_values: MetricValues,
        diagnostics_fn: DiagnosticsFn,
        basis: Basis | None,
    ) -> "CheckpointRecorder":
        """Add one task's values. At a checkpoint, also store the totals and the diagnostics."""
        task_count = self.task_count + 1
        total_regret = self.total_regret.add(regret)
        metric_sums = {name: x.add(metric_values[name]) for name, x in self.metric_sums.items()}
        tally = self.switch_tally
        if tally is not None:
            tally = tally.record_restarts(diagnostics_fn()["restarts"], task_count)
        recorder = self._replace(
            task_count=task_count,
            total_regret=total_regret,
            metric_sums=metric_sums,
            switch_tally=tally,
        )

        def write_row(carry: tuple[CheckpointRows, Any]) -> tuple[CheckpointRows, Any]:
            rows, cache = carry
            current = recorder._replace(subspace_error=cache)
            scalars, cache = current.score_diagnostics(diagnostics_fn(), basis)
            sums = {name: total.value for name, total in metric_sums.items()}
            row = CheckpointRows(total_regret.value, scalars, sums)
            return jax.tree.map(partial(put_row, index=self.row_count), rows, row), cache

        next_row = jnp.minimum(self.row_count, self.checkpoints.size - 1)
        is_checkpoint = task_count == take_row(self.checkpoints, next_row)
        row_count = self.row_count + is_checkpoint.astype("int32")
        rows, cache = when(is_checkpoint, write_row, (self.rows, self.subspace_error))
        return recorder._replace(row_count=row_count, rows=rows, subspace_error=cache)

    def score_diagnostics(
        self, diagnostics: dict[str, Array], basis: Basis | None
    ) -> tuple[dict[str, Array], SubspaceErrorCache | None]:
        """Return the scalars to record, with the policy's estimates scored against the truth."""
        diagnostics = dict(diagnostics)
        estimate = diagnostics.pop("basis", None)
        cache = self.subspace_error
        if cache is not None:
            cache = cache.update(jnp.asarray(estimate, float), jnp.asarray(basis, float))
            diagnostics["subspace_error"] = cache.value
        if jnp.ndim(diagnostics.get("clusters", 0)) == 1:
            diagnostics |= score_clusters(diagnostics.pop("clusters"), self.true_clusters)
        if self.switch_tally is not None:
            diagnostics |= self.switch_tally.compute_diagnostics()
        scalars = {name: jnp.asarray(value, float) for name, value in diagnostics.items()}
        for name, value in scalars.items():
            if value.ndim:
                raise InputError(
                    f'The diagnostic "{name}" has shape {value.shape}. Make it a scalar.'
                )
        return scalars, cache

    # Within the current task.

    @property
    def round_diagnostics(self) -> Diagnostics | None:
        return None if self.rounds is None else self.rounds.diagnostics

    def match_current_task(self, rounds: RoundRecords) -> Bool[Array, " tasks"]:
        """Return which of `rounds.recorded_tasks` is the task being played."""
        return jnp.asarray(rounds.recorded_tasks == self.task_count + 1)

    def update_round_diagnostics(
        self,
        diagnostics: Diagnostics | None,
        first_round: Any,
        round_count: Any,
        diagnostics_fn: DiagnosticsFn,
        basis: Basis | None,
    ) -> Diagnostics | None:
        """Return `diagnostics`, given the values for `round_count` rounds from `first_round`."""
        if not diagnostics or self.rounds is None:
            return diagnostics
        checkpoints = self.rounds.checkpoints[: len(next(iter(diagnostics.values())))]

        def write_remaining(previous: Diagnostics) -> Diagnostics:
            scalars, _ = self.score_diagnostics(diagnostics_fn(), basis)
            return {
                name: jnp.where(checkpoints >= first_round, scalars[name], values)
                for name, values in previous.items()
            }

        is_covered = (checkpoints >= first_round) & (checkpoints < first_round + round_count)
        return when(jnp.any(is_covered), write_remaining, diagnostics)

    def record_rounds(
        self, curve: Curve | None, diagnostics: Diagnostics | None, metric_curves: MetricValues
    ) -> "CheckpointRecorder":
        """Store the current task's series. Its `curve` is stored only if it is a recorded task."""
        if self.rounds is None or curve is None:
            return self
        is_current = self.match_current_task(self.rounds)[:, None, None]
        curves = jnp.where(is_current, curve, self.rounds.curves)
        rounds = self.rounds._replace(
            curves=curves, diagnostics=diagnostics, metric_curves=metric_curves
        )
        return self._replace(rounds=rounds)


def init_recorder(
    checkpoints: Int[Array, " checkpoints"],
    diagnostics_fn: DiagnosticsFn,
    env: Environment,
    env_state: PyTree,
    metrics: Metrics,
) -> CheckpointRecorder:
    """Allocate a row at each of `checkpoints`, for the regret, each diagnostic and each metric."""
    diagnostic_shapes = jax.eval_shape(lambda: diagnostics_fn())
    basis = env.basis(env_state)
    subspace_error = None
    if "basis" in diagnostic_shapes and basis is not None:
        subspace_error = SubspaceErrorCache(
            estimate=jnp.zeros(diagnostic_shapes["basis"].shape),
            basis=jnp.zeros(basis.shape),
            value=jnp.full((), jnp.nan, float),
        )
    has_arrivals = env.problem._play_order is PlayOrder.ARRIVALS
    nan_column = jnp.full(checkpoints.shape, jnp.nan, float)
    metric_names = [metric._name for metric in metrics]
    recorder = CheckpointRecorder(
        checkpoints=checkpoints,
        task_count=jnp.int32(0),
        row_count=jnp.int32(0),
        total_regret=KahanSum.zeros((len(PHASE_KINDS),)),
        metric_sums=dict.fromkeys(metric_names, KahanSum.zeros(())),
        switch_tally=SwitchTally.zeros() if "restarts" in diagnostic_shapes else None,
        rows=CheckpointRows(
            jnp.stack([nan_column] * len(PHASE_KINDS), axis=1),
            {},
            dict.fromkeys(metric_names, nan_column),
        ),
        subspace_error=subspace_error,
        true_clusters=env._get_cluster_labels(env_state) if has_arrivals else None,
        rounds=None,
    )
    names = jax.eval_shape(lambda: recorder.score_diagnostics(diagnostics_fn(), basis)[0])
    return recorder._replace(
        rows=recorder.rows._replace(diagnostics=dict.fromkeys(names, nan_column))
    )
