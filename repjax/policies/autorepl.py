"""Representation learning that estimates the rank and detects switches. Original to repjax."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer
from .._xla.gradient_guards import guard_gradient
from ..detection import require_noise
from ..errors import ImpossibleError, format_value
from ..linalg import get_machine_epsilon, matvec, normalize_vector
from ..linalg.reflections import complete_axes
from ..linalg.secular import add_outer_product
from ..linalg.spectrum import Spectrum, compute_orthogonal_spectrum, get_eigenvalue_resolution
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, param, when, when_rare

_PRECISION_FRACTIONS = (1 / 9, 2 / 9, 6 / 9)
"""The fraction of a measurement's precision that each of its steps contributes."""
_STEP_COUNT = len(_PRECISION_FRACTIONS)
_MAX_FUSED_DIMENSION = 20
"""Up to this d, the arms are best computed inside the sums that read them. At d = 32, XLA no longer
vectorises such a sum."""

Scalar = Float[Array, ""]


class Memory(NamedTuple):
    spectrum: Spectrum
    """That of P, the sum of wwᵀ over wide tasks. Storing P would lose its small eigenvalues to
    rounding."""
    estimate_count: Scalar
    """m, the number of terms in P."""
    variance_sum: Scalar
    """The variance of one coordinate of w, summed over those terms."""
    task_count: Scalar
    """t, the number of tasks since the last restart."""
    pending_outlier: Float[Array, " d"]
    """The last task's w if it was an outlier, and otherwise zeros."""
    cusum: Scalar
    """The cumulative shortfall of the checks' rewards, floored at 0."""
    has_changed: Bool[Array, ""]
    restart_count: Int[Array, ""]


class Model(NamedTuple):
    axes: Float[Array, "d d"]
    """Rows: P's first k eigenvectors, then their complement."""
    eigenvalues: Float[Array, " d"]
    rank: Int[Array, ""]
    """k."""
    energy: Scalar
    """The mean ‖θ‖² within the first k axes."""


class Note(NamedTuple):
    step_index: Int[Array, ""]
    """The first three steps measure k coordinates, and the next three measure the rest."""
    is_wide: Bool[Array, ""]
    """Whether this task measures all d coordinates."""
    raw_coordinates: Float[Array, " d"]
    """z, along the model's axes."""
    shrunk_coordinates: Float[Array, " d"]
    """θ̂, along the model's axes."""
    precision: Scalar
    """H: the coordinates last measured have variance σ²/H. A check sets it to 0."""
    cusum: Scalar
    raw_estimate: Float[Array, " d"]
    """w, which is z along the standard axes."""
    is_outlier: Bool[Array, ""]


class Dither(NamedTuple):
    """The design of one measurement step."""

    is_measured: Bool[Array, " d"]
    center: Float[Array, " d"]
    """The point around which the arms are tilted, along the model's axes."""
    pair_precision: Scalar
    """The H of one pair of pulls."""


class AutoRepL(PhasedPolicy):
    """Dithers around its estimate, infers the rank from the noise level, and needs no probes.

    Raises:
        ImpossibleError: From `bind`, on a finite set of arms, or if N < 4d.
        InputError: From `bind`, if the noise is 0.
    """

    repeating: ClassVar[bool] = True
    _detects_outliers: ClassVar[bool] = True

    transfer: bool = param(True, doc="whether to learn across tasks", static=True)
    dither: bool = param(True, doc="whether to explore near θ̂, not along the axes", static=True)
    in_subspace: bool = param(False, doc="whether it receives the true basis", static=True)

    @property
    def told(self) -> bool:  # type: ignore[override]
        """Whether it receives the true basis, which is the value of `in_subspace`."""
        return self.in_subspace

    def prepare(self, problem: Problem) -> None:
        if problem.K is not None:
            raise ImpossibleError(
                f"AutoRepL tilts its actions, which K = {problem.K} arms do not allow. Use the "
                "unit ball."
            )
        require_noise(problem.noise)
        if not contains_tracer(problem.N) and 4 * problem.d > problem.N:
            raise ImpossibleError(
                f"N = {format_value(problem.N)} is too short to measure d = {problem.d} "
                "directions. Use N >= 4d."
            )

    def new_note(self, memory: Memory, model: Model, key: PRNGKeyArray) -> Note:
        k = model.rank.astype(float)
        zeros = jnp.zeros(self.problem.d)
        is_wide_due = (k == 0) | (memory.estimate_count**2 <= 2 * k * (memory.task_count + 1))
        is_wide = (is_wide_due | jnp.any(memory.pending_outlier != 0)) & (not self.in_subspace)
        return Note(
            step_index=jnp.where(k == 0, _STEP_COUNT, 0).astype("int32"),
            is_wide=is_wide,
            raw_coordinates=zeros,
            shrunk_coordinates=zeros,
            precision=jnp.zeros(()),
            cusum=memory.cusum,
            raw_estimate=zeros,
            is_outlier=jnp.array(False),
        )

    def phases(self) -> list[Phase]:
        def should_measure(task: Task) -> Bool[Array, ""]:
            return task.note.step_index < jnp.where(task.note.is_wide, 2 * _STEP_COUNT, _STEP_COUNT)

        def should_check(task: Task) -> Bool[Array, ""]:
            note = task.note
            return (note.step_index == _STEP_COUNT) & ~note.is_wide & (note.precision > 0)

        measurement = Phase(self._plan_measurement, self._absorb_measurement, should_measure)
        check = Phase(self._plan_check, self._absorb_check, should_check, kind="commitment")
        return [measurement, check] if self.transfer and not self.in_subspace else [measurement]

    def estimate(self, task: Task) -> Float[Array, " d"]:
        estimate = matvec(task.model.axes.T, task.note.shrunk_coordinates)
        return guard_gradient(
            estimate, (self, task.note), "the tests and rounded lengths of AutoRepL"
        )

    def _compute_dither(self, task: Task) -> Dither:
        center = task.note.shrunk_coordinates if self.dither else jnp.zeros(self.problem.d)
        pair_precision = 2 * self._tilt**2 / (jnp.sum(center**2) + self._tilt**2)
        is_measured = _get_subspace_mask(task.model) == (task.note.step_index < _STEP_COUNT)
        return Dither(is_measured, center, pair_precision)

    def _compute_tilted_norms(self, center: Float[Array, " d"]) -> Float[Array, "2 d"]:
        """Return the norms of `center` plus and minus the tilt along each axis.

        They have a lower bound, since rounding error dominates the direction of a vector near zero.
        """
        tilted = jnp.stack([center + self._tilt, center - self._tilt])
        squared_norms = jnp.sum(center**2) - center**2 + tilted**2
        return jnp.sqrt(jnp.maximum(squared_norms, (self._tilt / 4) ** 2))

    def _plan_measurement(self, task: Task) -> Pulls:
        is_measured, center, pair_precision = self._compute_dither(task)
        axes = task.model.axes
        step_precision = (
            self._target_precision
            * jnp.array(_PRECISION_FRACTIONS)[task.note.step_index % _STEP_COUNT]
        )
        max_pulls = task.left // jnp.maximum(2 * is_measured.sum(dtype=float), 1)
        required_pulls = jnp.ceil(step_precision / pair_precision)
        counts = jnp.where(is_measured, jnp.minimum(required_pulls, max_pulls), 0)
        # Unlike a concatenation of the axes and their negatives, this can be fused.
        tilts = self._tilt * jnp.repeat(jnp.array([1.0, -1.0]), len(axes))
        arms = matvec(axes.T, center) + tilts[:, None] * jnp.tile(axes, (2, 1))
        arms = arms * (1 / self._compute_tilted_norms(center).reshape(-1, 1))
        if len(axes) > _MAX_FUSED_DIMENSION:
            arms = lax.optimization_barrier(arms)
        return Pulls(jnp.tile(counts, 2), arms)

    def _absorb_measurement(
        self, task: Task, pulls: Pulls, reward_sums: Float[Array, " 2*d"]
    ) -> Note:
        note = task.note
        model = task.model
        is_measured, center, pair_precision = self._compute_dither(task)
        plus_sums, minus_sums = self._compute_tilted_norms(center) * reward_sums.reshape(2, -1)
        previous_precision = jnp.where(note.step_index % _STEP_COUNT == 0, 0, note.precision)
        precision = previous_precision + pair_precision * pulls.counts.max()
        previous_sum = previous_precision * note.raw_coordinates
        weighted_sum = previous_sum + pair_precision * (plus_sums - minus_sums) / (2 * self._tilt)
        z = jnp.where(is_measured & (precision > 0), weighted_sum / precision, note.raw_coordinates)

        # James–Stein. Under noise alone, the statistic has `measured_count` degrees of freedom.
        measured_count = is_measured.sum(dtype=float)
        chi_squared = precision * jnp.sum(jnp.where(is_measured, z**2, 0)) / self.problem.noise**2
        shrinkage = jnp.fmax(1 - jnp.maximum(measured_count - 2, 0) / chi_squared, 1e-3)

        # The error of the axes inflates a task's component outside them by 1 + `leverage`.
        leverage = jnp.sum(jnp.where(is_measured, 0, z**2 / model.eigenvalues))
        can_test = (model.rank > 0) & (task.memory.estimate_count > 2 * model.rank.astype(float))
        threshold = (jnp.sqrt(measured_count) + 3) ** 2 + self._compute_rounding_margin(precision)
        return note._replace(
            step_index=note.step_index + 1,
            raw_coordinates=z,
            shrunk_coordinates=jnp.where(is_measured, shrinkage * z, note.shrunk_coordinates),
            precision=precision,
            raw_estimate=matvec(model.axes.T, z),
            is_outlier=can_test & (chi_squared / (1 + leverage) > threshold),
        )

    def _plan_check(self, task: Task) -> Pulls:
        return Pulls((task.left // 8)[None], normalize_vector(self.estimate(task))[None])

    def _absorb_check(self, task: Task, pulls: Pulls, reward_sums: Float[Array, " 1"]) -> Note:
        """Make the task wide if θ̂'s reward is below `norm_min`, or has been low in many tasks."""
        problem = self.problem
        k = task.model.rank.astype(float)
        n = jnp.maximum(pulls.counts[0], 1)
        mean_reward = reward_sums[0] / n
        expected_gap = k * problem.noise**2 / (2 * self._nominal_norm * task.note.precision)
        norm_estimate = mean_reward + expected_gap
        threshold = problem.norm_min - 3 * problem.noise / jnp.sqrt(n) - self._reward_rounding_error
        is_below_norm_min = norm_estimate < threshold
        # The first k axes contain all of ‖θ‖² before a switch, and about k/d of it afterwards.
        shortfall = (1 + k / problem.d) / 2 - norm_estimate**2 / task.model.energy
        cusum = jnp.maximum(task.note.cusum + shortfall, 0)
        return task.note._replace(
            is_wide=is_below_norm_min | (cusum > 1.5), cusum=cusum, precision=jnp.zeros(())
        )

    def new_memory(self, key: PRNGKeyArray) -> Memory:
        d = self.problem.d
        zero = jnp.zeros(())
        return Memory(
            spectrum=Spectrum(jnp.zeros(d), jnp.eye(d)),
            estimate_count=zero,
            variance_sum=zero,
            task_count=zero,
            pending_outlier=jnp.zeros(d),
            cusum=zero,
            has_changed=jnp.array(False),
            restart_count=jnp.int32(0),
        )

    def remember(self, memory: Memory, note: Note) -> Memory:
        def record_wide_task(memory: Memory) -> Memory:
            variance = self.problem.noise**2 / note.precision
            should_restart = note.is_outlier & jnp.any(memory.pending_outlier != 0)
            is_added = should_restart | ~note.is_outlier
            outliers = memory.pending_outlier[:, None]
            spectrum = when(
                should_restart, lambda _: compute_orthogonal_spectrum(outliers), memory.spectrum
            )
            spectrum = when(is_added, lambda x: add_outer_product(x, note.raw_estimate), spectrum)
            estimate_count = jnp.where(should_restart, 1, memory.estimate_count) + is_added
            previous_variance_sum = jnp.where(should_restart, variance, memory.variance_sum)
            return Memory(
                spectrum=spectrum,
                estimate_count=estimate_count,
                variance_sum=previous_variance_sum + is_added * variance,
                task_count=jnp.where(should_restart, 2, memory.task_count),
                pending_outlier=jnp.where(is_added, 0, note.raw_estimate),
                cusum=jnp.zeros(()),
                has_changed=is_added,
                restart_count=memory.restart_count + should_restart.astype("int32"),
            )

        memory = memory._replace(
            task_count=memory.task_count + 1, cusum=note.cusum, has_changed=jnp.array(False)
        )
        has_wide_estimate = (note.step_index > _STEP_COUNT) & (note.precision > 0)
        return when_rare(self.transfer and has_wide_estimate, record_wide_task, memory)

    def remember_basis(
        self, memory: Memory, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> Memory:
        if not self.in_subspace:
            return memory
        r = basis.shape[1]
        # Unequal eigenvalues, so that the axes do not depend on rounding error.
        scaled_basis = self._nominal_norm * basis * jnp.linspace(2.0, 1.0, r)
        spectrum = compute_orthogonal_spectrum(scaled_basis)
        return memory._replace(spectrum=spectrum, has_changed=jnp.array(True))

    def new_model(self) -> Model:
        d = self.problem.d
        return Model(jnp.eye(d), eigenvalues=jnp.ones(d), rank=jnp.int32(0), energy=jnp.ones(()))

    def stale(self, memory: Memory) -> Bool[Array, ""]:
        return memory.has_changed

    def fit(self, memory: Memory, model: Model) -> Model:
        d = self.problem.d
        m = jnp.maximum(memory.estimate_count, 1)
        # The upper edge of the spectrum of noise alone (Marchenko and Pastur).
        noise_edge = memory.variance_sum * (1 + jnp.sqrt(d / m)) ** 2
        eigenvalues, eigenvectors = memory.spectrum
        is_signal = eigenvalues > noise_edge + get_eigenvalue_resolution(d) * eigenvalues[0]
        rank = is_signal.sum(dtype="int32")
        # Unlike the other eigenvectors, this complement does not depend on rounding error.
        axes = complete_axes(eigenvectors, rank)
        energy = jnp.sum(jnp.where(is_signal, eigenvalues - memory.variance_sum, 0)) / m
        return Model(axes, eigenvalues, rank, energy)

    def describe(self, memory: Memory, model: Model) -> dict[str, Any]:
        basis = jnp.where(_get_subspace_mask(model), model.axes.T, 0)
        return {"basis": basis, "estimated_rank": model.rank, "restarts": memory.restart_count}

    def _compute_rounding_margin(self, precision: Scalar) -> Scalar:
        """Return the χ² of a component too small for P to resolve, which indicates no switch."""
        resolution = get_eigenvalue_resolution(self.problem.d)
        return precision * 16 * resolution * (self._nominal_norm / self.problem.noise) ** 2

    @property
    def _reward_rounding_error(self) -> Scalar:
        """The amount by which rounding alone may lower the mean reward of the best action."""
        return 2 * get_machine_epsilon() * self.problem.d**0.5 * self.problem.norm_max

    @property
    def _nominal_norm(self) -> Scalar:
        """ρ."""
        return (self.problem.norm_min + self.problem.norm_max) / 2

    @property
    def _target_precision(self) -> Scalar:
        """The H that balances exploration and commitment. Without dither, H costs twice as much."""
        problem = self.problem
        N = problem.N
        optimum = 0.8 * problem.noise * jnp.sqrt(N if self.dither else N / 2) / self._nominal_norm
        return jnp.minimum(optimum, N / problem.d)

    @property
    def _tilt(self) -> Scalar:
        """A small tilt costs less regret but more rounds, so it grows with dH/N."""
        problem = self.problem
        return self._nominal_norm * (0.5 + 2 * problem.d * self._target_precision / problem.N)


def _get_subspace_mask(model: Model) -> Bool[Array, " d"]:
    return jnp.arange(len(model.axes), dtype="int32") < model.rank
