"""Adaptive representation learning."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .. import detection
from .._config.parameters import contains_tracer
from .._xla.gradient_guards import guard_gradient
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import get_machine_epsilon, matmul, orthogonal_complement
from ..linalg.pivoting import pivot_rows, project_rows
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, param, when_rare
from ..protocols.linear import MAX_D, MAX_N
from ..protocols.phase import store_estimate
from ..protocols.schedule import Memory, Schedule, define_c1_field, define_rank_field
from .exploration_fields import (
    define_explore_full_field,
    define_explore_scale_field,
    define_explore_subspace_field,
)
from .seqrepl import SeqRepL, Setup


class AdaSetup(Setup):
    seqrepl: SeqRepL
    xi: Any = None
    """The detector's threshold. It and `repeats` are None if there are no probes."""
    repeats: Any = None


class AdaMemory(Memory):
    pending_gram: Float[Array, "d d"]
    """Σ θ̂θ̂ᵀ over the current consecutive outliers. It is undefined when there are none."""
    consecutive_outliers: Int[Array, ""]
    restart_count: Int[Array, ""]
    probed_count: Int[Array, ""]
    flagged_count: Int[Array, ""]


class Note(NamedTuple):
    estimate: Float[Array, " d"]
    is_outlier: Bool[Array, ""]


class Model(NamedTuple):
    basis: Float[Array, "d r"]
    complement: Float[Array, "d d-r"]
    rounding_error: Float[Array, ""]
    """The largest distance from `basis` that rounding alone may give a task of norm 1."""


class AdaRepL(PhasedPolicy):
    """Algorithm 5: probes each task, calls SeqRepL, and restarts it after k_c consecutive outliers.

    Raises:
        ImpossibleError: From `bind`, if `n_od` exceeds d − r, or if the probes and the exploration
            do not fit in N rounds.
        InputError: From `bind`, if the noise is 0, or if `xi` or `repeats` would be calibrated
            from traced values.

    Examples:
        >>> import repjax
        >>> env = repjax.envs.Switching(d=20, r=3, N=2000, noise=0.3)
        >>> setup = repjax.policies.AdaRepL(alpha=1e-3, power=0.9).prepare(env.problem)
        >>> round(float(setup.xi), 1), int(setup.repeats)
        (2.3, 4)
    """

    _detects_outliers: ClassVar[bool] = True

    c1: float = define_c1_field()
    rank: int | None = define_rank_field()
    explore_full: float | None = define_explore_full_field()
    explore_subspace: float | None = define_explore_subspace_field()
    explore_scale: float = define_explore_scale_field()
    k_c: int = param(2, doc="number of consecutive outliers that cause a restart", low=1)
    n_od: int | None = param(
        None, doc="number of probes (default: d − r)", low=1, high=MAX_D, static=True
    )
    delta: float = param(1.0, doc="norm of a probe on the ball", low=1e-6, high=1)
    xi: float | None = param(
        None, doc="outlier threshold (default: calibrated from alpha)", low=0, high=1e4
    )
    alpha: float = param(1e-3, doc="false-alarm rate when B̂ = B", low=1e-15, high=0.999)
    repeats: float | None = param(
        None,
        doc="pulls of each probe (default: calibrated from power)",
        low=1,
        high=MAX_N,
        whole=True,
    )
    power: float = param(
        0.9,
        doc="probability of flagging a task of norm norm_min outside B̂",
        low=1e-3,
        high=1 - 1e-9,
    )

    def phases(self) -> list[Phase]:
        seqrepl_re, seqrepl_rt = self.setup.seqrepl.phases()

        def should_use_re(task: Task) -> Bool[Array, ""]:
            return task.note.is_outlier | self.exploring(task.memory)

        def plan_transfer(task: Task) -> Pulls:
            return seqrepl_rt.plan(task._replace(model=task.model.basis))

        # Invoke OD. An outlier is played with RE, and any other task as SeqRepL would.
        od = Phase(
            self._plan_probes,
            self._detect_outlier,
            applies=lambda task: self._should_probe(task.memory),
            kind="probing",
        )
        re = Phase(seqrepl_re.plan, store_estimate, applies=should_use_re)
        rt = Phase(plan_transfer, store_estimate, applies=lambda task: ~should_use_re(task))
        return [od, re, rt] if self._count_probes(self.problem) else [re, rt]

    def _plan_probes(self, task: Task) -> Pulls:
        problem = self.problem
        basis = task.model.basis
        repeats = self.setup.repeats
        probes = detection.probe_arms(task.key, task.model.complement, self._count_probes(problem))
        if problem.arms is None:
            return Pulls(jnp.full(len(probes), repeats), self.delta * probes)

        # A finite set's arms also have components inside the subspace, so measure that too.
        rows = jnp.vstack([basis.T, probes])
        no_forced_pivots = jnp.full(len(rows), -1)
        coordinates, _, gains = project_rows(problem.arms, rows)
        arms = problem.arms[
            pivot_rows(coordinates * gains, forced_pivots=no_forced_pivots).pivot_indices
        ]
        if self.repeats is None:
            # These arms measure less of a task outside the subspace than exact probes would.
            residuals = jax.vmap(detection.compute_residual_sums, (1, None, None))(
                matmul(arms, probes.T), arms, basis
            )
            signal_fraction = jnp.sum((residuals / problem.arm_norm) ** 2) / len(probes)
            divisor = jnp.where(signal_fraction > 1e-4, signal_fraction, 1)
            repeats = jnp.ceil(repeats / divisor - 1e-3)
        return Pulls(jnp.full(len(rows), repeats), arms)

    def _detect_outlier(self, task: Task, pulls: Pulls, reward_sums: Float[Array, " k"]) -> Note:
        problem = self.problem
        repeats = jnp.maximum(pulls.counts.max(), 1)
        if problem.K is not None:
            # The counts differ if the task's end truncated the probes.
            reward_sums = reward_sums * repeats / jnp.maximum(pulls.counts, 1)
            reward_sums = detection.compute_residual_sums(reward_sums, pulls.arms, task.model.basis)
        tolerance = task.model.rounding_error * self._get_probe_norm(problem) * problem.norm_max
        is_outlier = detection.is_outlier(
            reward_sums, repeats, problem.noise, self.setup.xi, tolerance
        )
        return task.note._replace(is_outlier=is_outlier)

    def _get_probe_norm(self, problem: Problem) -> Any:
        return self.delta if problem.K is None else problem.arm_norm

    def new_note(self, memory: AdaMemory, model: Model, key: PRNGKeyArray) -> Note:
        return Note(estimate=jnp.zeros(self.problem.d), is_outlier=jnp.array(False))

    def estimate(self, task: Task) -> Float[Array, " d"]:
        return guard_gradient(task.note.estimate, (self, task.note), "the test for outliers")

    def new_memory(self, key: PRNGKeyArray) -> AdaMemory:
        d = self.problem.d
        zero = jnp.int32(0)
        return AdaMemory.create_initial(
            d,
            pending_gram=jnp.zeros((d, d)),
            consecutive_outliers=zero,
            restart_count=zero,
            probed_count=zero,
            flagged_count=zero,
        )

    def exploring(self, memory: AdaMemory) -> Bool[Array, ""]:
        """Decide whether the inner SeqRepL plays its next task with RE.

        Args:
            memory: The current memory.

        Returns:
            A boolean scalar. An outlier is played with RE whatever its value.
        """
        return self.setup.seqrepl.exploring(memory)

    def remember(self, memory: AdaMemory, note: Note) -> AdaMemory:
        was_probed = self._should_probe(memory)
        # An outlier adds to n_c and to P. Any other task resets n_c, and is passed to SeqRepL.
        consecutive_outliers = jnp.where(note.is_outlier, memory.consecutive_outliers + 1, 0)
        memory = self.setup.seqrepl.remember(memory, note.estimate, counts=~note.is_outlier)
        # At n_c = k_c, restart SeqRepL from P.
        should_restart = consecutive_outliers >= self.k_c

        def record_outlier(grams: tuple[Array, Array]) -> tuple[Array, Array]:
            gram, pending_gram = grams
            pending_gram = jnp.where(consecutive_outliers > 1, pending_gram, 0)
            pending_gram = pending_gram + jnp.outer(note.estimate, note.estimate)
            return jnp.where(should_restart, pending_gram, gram), pending_gram

        gram, pending_gram = when_rare(
            note.is_outlier, record_outlier, (memory.gram, memory.pending_gram)
        )
        return replace(
            Schedule(self.setup.L).restart_if(memory, should_restart),
            gram=gram,
            pending_gram=pending_gram,
            consecutive_outliers=jnp.where(should_restart, 0, consecutive_outliers),
            restart_count=memory.restart_count + should_restart.astype("int32"),
            probed_count=memory.probed_count + was_probed.astype("int32"),
            flagged_count=memory.flagged_count + note.is_outlier.astype("int32"),
        )

    def new_model(self) -> Model:
        basis = self.setup.seqrepl.new_model()
        d, r = basis.shape
        return Model(basis, complement=jnp.zeros((d, d - r)), rounding_error=jnp.zeros(()))

    def stale(self, memory: AdaMemory) -> Bool[Array, ""]:
        return self.setup.seqrepl.stale(memory) & (memory.consecutive_outliers == 0)

    def fit(self, memory: AdaMemory, model: Model) -> Model:
        basis = self.setup.seqrepl.fit(memory, model.basis)
        complement = orthogonal_complement(basis)
        return Model(basis, complement, self._estimate_rounding_error(memory, basis))

    def _estimate_rounding_error(self, memory: AdaMemory, basis: Array) -> Float[Array, ""]:
        """Return `Model.rounding_error`.

        The rounding error of P̂ grows with the square root of its number of terms, and rotates the
        direction with the smallest eigenvalue the most.
        """
        eigenvalues = jnp.sum(basis * matmul(memory.gram, basis), axis=0)
        term_count = memory.cycle.astype(float) * self.setup.L.astype(float)
        amplification = jnp.sqrt(self.problem.d * term_count * eigenvalues[0] / eigenvalues[-1])
        epsilon = get_machine_epsilon()
        return jnp.fmin(8 * epsilon * amplification, 4 * epsilon**0.5)

    def describe(self, memory: AdaMemory, model: Model) -> dict[str, Array]:
        return self.setup.seqrepl.describe(memory, model.basis) | {
            "restarts": memory.restart_count,
            "probed_tasks": memory.probed_count,
            "flagged_tasks": memory.flagged_count,
        }

    def _should_probe(self, memory: Memory) -> Bool[Array, ""]:
        return Schedule(self.setup.L).has_basis(memory) & (self._count_probes(self.problem) > 0)

    def _count_probes(self, problem: Problem) -> int:
        return self.n_od or self._get_codimension(problem)

    def _get_codimension(self, problem: Problem) -> int:
        return problem.d - (self.rank or problem.r)

    def prepare(self, problem: Problem) -> AdaSetup:
        seqrepl = SeqRepL(
            c1=self.c1,
            rank=self.rank,
            explore_full=self.explore_full,
            explore_subspace=self.explore_subspace,
            explore_scale=self.explore_scale,
        )
        setup = AdaSetup(**vars(seqrepl.prepare(problem)), seqrepl=seqrepl.bind(problem))
        n_od = self._count_probes(problem)
        codimension = self._get_codimension(problem)
        if n_od > codimension:
            raise ImpossibleError(
                f"n_od = {n_od} is more than the d - r = {codimension} directions outside the "
                "subspace. Lower it, or leave it out."
            )
        if n_od == 0:
            return setup
        detection.require_noise(problem.noise)
        xi, repeats = self._calibrate_detector(problem, n_od, codimension)
        if not contains_tracer(setup.full, setup.subspace, repeats, problem.N):
            exploration_rounds = max(setup.full.sum(), setup.subspace.sum())
            probe_count = n_od if problem.K is None else n_od + problem.d - codimension
            if probe_count * repeats + exploration_rounds > problem.N:
                raise ImpossibleError(
                    f"{probe_count} probes pulled {format_value(repeats)} times each and "
                    f"{format_value(float(exploration_rounds))} rounds of exploration do not fit "
                    f"in N = {format_value(problem.N)}. Raise N, or lower repeats, power or "
                    "explore_scale."
                )
        return replace(setup, xi=xi, repeats=1.0 * repeats)

    def _calibrate_detector(self, problem: Problem, n_od: int, codimension: int) -> tuple[Any, Any]:
        """Return `xi` and `repeats`, calibrating each that is None."""
        xi = self.xi
        repeats = self.repeats
        is_xi_traced = xi is None and contains_tracer(self.alpha)
        is_repeats_traced = repeats is None and contains_tracer(xi, self.power)
        if is_xi_traced or is_repeats_traced:
            raise InputError("Calibration cannot be traced. Give both xi and repeats.")
        if xi is None:
            xi = detection.calibrate_xi(n_od, self.alpha)
        if repeats is None:
            # Random probes measure this fraction of a task's squared norm, on average.
            measured_fraction = n_od / codimension
            signal = self._get_probe_norm(problem) * problem.norm_min * measured_fraction**0.5
            repeats = detection.calibrate_repeats(n_od, xi, signal, problem.noise, self.power)
        return xi, repeats
