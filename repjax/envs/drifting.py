"""Tasks whose θ moves from round to round."""

import json
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, get_parameters, param
from .._xla.normal import sample_normal
from ..data.tables import Selection
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import matvec, normalize_vector
from ..protocols import Context, Info, Problem
from ..protocols.linear import MAX_D, MAX_TASKS
from .subspace import Subspace, sample_orthogonal_direction
from .vectors import as_leaf, compute_norm_range, compute_spectrum_and_basis, read_vector_table

_RANDOM_TASK_PARAMETERS = "turn", "norm_min", "norm_max", "condition", "off_subspace", "reveal_at"
"""The parameters of θ's distribution, which conflict with `path`."""


class PathPosition(NamedTuple):
    """Row ⌊tM/N⌋ of a path, by incremental division, since tM overflows and floats round it."""

    row_index: Int[Array, ""]
    remainder: Int[Array, ""]

    def advance_round(self, M: int, N: Int[Array, ""]) -> "PathPosition":
        overflow = self.remainder - N + M % N
        row_index = self.row_index + M // N + (overflow >= 0)
        return PathPosition(row_index, jnp.where(overflow >= 0, overflow, overflow + N))


class Arc(NamedTuple):
    """At the angle φ, θ is start + (cos φ − 1)·radius + sin φ·tangent."""

    start: Float[Array, " d"]
    radius: Float[Array, " d"]
    tangent: Float[Array, " d"]
    round_count: Int[Array, ""]


class DriftState(NamedTuple):
    """A `LinearState` with the next round's θ, and its `Arc` or `PathPosition`."""

    context: Context
    theta: Float[Array, " d"]
    arms: Float[Array, "K d"] | None
    trajectory: Any


class Drifting(Subspace):
    """Within each task, θ follows a given path, or rotates at a constant rate in the subspace.

    Regret is against each round's best action.

    Raises:
        InputError: If `path` is unreadable, if it is combined with `turn` or another parameter of
            θ's distribution, or if `columns` or `lines` is given without it.
        ImpossibleError: If `d` differs from the number of columns of `path`, or if `turn` is
            positive and `r` is 1.

    Examples:
        >>> from repjax.envs import Drifting
        >>> env = Drifting(path=[[3.0, 0.0], [0.0, 4.0]], N=100)
        >>> env.d, env.path_length
        (2, 5.0)
    """

    open_ended: ClassVar[bool] = True
    _validates_actions = True
    _has_independent_tasks = True
    _has_constant_options = True

    d: int = param(None, doc="dimension (the path's, or 20)", low=1, high=MAX_D, static=True)
    r: int = param(None, doc="dimension of the shared subspace (d)", low=1, high=MAX_D, static=True)
    tau: int = param(1, doc="number of tasks", low=1, high=MAX_TASKS)
    norm_min: float = param(None, doc="smallest ‖θ‖, without a path (1)", low=1e-6, high=1e6)
    norm_max: float = param(None, doc="largest ‖θ‖, without a path (1)", low=1e-6, high=1e6)
    path: Any = param(None, doc="a file or an array of M rows; round t has row ⌊tM/N⌋", data=True)
    turn: float = param(
        None, doc="rotation per task in radians, without a path (π/2)", low=0, high=1e4
    )
    K: int | None = param(
        None, doc="number of unit arms (the ball; 20 if fresh)", low=1, high=10**6, static=True
    )
    fresh: bool = param(False, doc="draw new arms in every round", static=True)
    columns: tuple[str | int, ...] | None = param(
        None, doc="coordinate columns of path, by name or by number from 1", static=True
    )
    lines: tuple[int, ...] | None = param(
        None, doc="first and optionally last line of data in path", low=1, static=True
    )

    # These inherited fields are not parameters of this class.
    clusters: None = eqx.field(default=None, static=True, init=False, repr=False)
    skew: None = eqx.field(default=None, static=True, init=False, repr=False)  # type: ignore[assignment]

    _rows: Any = eqx.field(default=None, kw_only=True, repr=False)
    _norms: Any = eqx.field(default=None, kw_only=True, repr=False)
    _basis: Any = eqx.field(default=None, kw_only=True, repr=False)
    _read: str = eqx.field(default="{}", kw_only=True, static=True, repr=False)
    """The summary of the table that was read, as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is not None:
            self._read_path()
        elif self.columns or self.lines:
            raise InputError("columns and lines have no effect. Give path too.")
        else:
            vars(self).update(_rows=None, _norms=None, _basis=None, _read="{}")
            self._set_defaults(d=20, turn=math.pi / 2, norm_min=1.0, norm_max=1.0)
        self._set_defaults(r=self.d, K=20 if self.fresh else None)

    def _read_path(self) -> None:
        for parameter in _RANDOM_TASK_PARAMETERS:
            value = getattr(self, parameter)
            if contains_tracer(value) or value != get_parameters(Drifting)[parameter].default:
                raise InputError(
                    f"{parameter} = {format_value(value)} and path both determine θ. Keep one."
                )
        table = read_vector_table("path", self.path, Selection(self.columns, self.lines))
        rows, columns, *_ = table
        self._set_defaults(d=len(columns))
        if self.d != len(columns):
            raise ImpossibleError(
                f"d = {self.d}, but path has {len(columns)} columns. Leave d out."
            )
        vars(self).update(
            path=as_leaf(self.path),
            _rows=rows,
            _norms=compute_norm_range(rows),
            _read=json.dumps({"path": table.read}),
        )
        _, basis = compute_spectrum_and_basis(rows, self.r or self.d)
        vars(self).update(_basis=basis)

    def __check_init__(self) -> None:
        if self.r == 1 and not contains_tracer(self.turn) and self.turn:
            raise ImpossibleError(
                f"turn = {format_value(self.turn)} needs a plane of rotation, but r = 1. Raise r, "
                "or give a path."
            )

    @property
    def problem(self) -> Problem:
        norms = self._norms or (self.norm_min, self.norm_max)
        return Problem(self.d, self.r, self.N, self.noise, *norms, K=self.K, fresh=self.fresh)

    @property
    def path_length(self) -> Any:
        """The distance that θ travels in one task: Σ‖θₜ₊₁ − θₜ‖, or the mean length of its arc."""
        if self.path is None:
            radius = (self.norm_min + self.norm_max) / 2 * (1 - self.off_subspace) ** 0.5
            return self.turn * radius * (self.N > 1)
        M = len(self._rows)
        visited_count = int(min(M, self.N))
        visited_rows = self._rows[np.arange(visited_count) * M // visited_count]
        if contains_tracer(visited_rows):
            squares = jnp.sum(jnp.diff(visited_rows, axis=0) ** 2, axis=1)
            # A step of length 0 would make the gradient NaN.
            return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))).sum()
        return float(np.linalg.norm(np.diff(visited_rows, axis=0), axis=1).sum())

    def draw_context(self, key: PRNGKeyArray) -> Context:
        if self.path is None:
            return super().draw_context(key)
        return Context(jnp.asarray(self._basis, float), jnp.int32(0))

    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        # This is θ in the task's first round.
        if self.path is None:
            return super().draw_task(context, index, key)
        return self._get_path_row(0)

    def draw_arms(self, key: PRNGKeyArray) -> Float[Array, "K d"] | None:
        if self.K is None:
            return None
        return jax.vmap(normalize_vector)(sample_normal(key, (self.K, self.d)))

    def init(self, key: PRNGKeyArray) -> Any:
        state = super().init(key)
        zero = jnp.int32(0)
        if self.path is None:
            return DriftState(*state, Arc(state.theta, state.theta, state.theta, zero))
        return DriftState(*state, PathPosition(zero, zero))

    def begin_task(self, state: Any, index: Int[Array, ""], key: PRNGKeyArray) -> Any:
        state = super().begin_task(state, index, key)
        zero = jnp.int32(0)
        if self.path is not None:
            return state._replace(trajectory=PathPosition(zero, zero))
        basis = state.context.basis
        alpha = matvec(basis.T, state.theta)
        tangent_key = jax.random.fold_in(key, 3)
        direction = sample_orthogonal_direction(tangent_key, normalize_vector(alpha)[:, None])
        tangent = jnp.linalg.norm(alpha) * matvec(basis, direction)
        return state._replace(trajectory=Arc(state.theta, matvec(basis, alpha), tangent, zero))

    def step(
        self, state: Any, action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[Any, Float[Array, ""], Info]:
        next_state: Any
        next_state, reward, info = super().step(state, action, key)
        trajectory = state.trajectory
        if self.path is None:
            round_count = trajectory.round_count + 1
            trajectory = trajectory._replace(round_count=round_count)
            angle = self.turn * (round_count.astype(float) / jnp.maximum(self.N - 1, 1))
            radial_shift = (jnp.cos(angle) - 1) * trajectory.radius
            tangential_shift = jnp.sin(angle) * trajectory.tangent
            theta = trajectory.start + (radial_shift + tangential_shift)
        else:
            N = jnp.asarray(self.N).astype("int32")
            trajectory = trajectory.advance_round(len(self._rows), N)
            theta = self._get_path_row(trajectory.row_index)
        return next_state._replace(theta=theta, trajectory=trajectory), reward, info

    def _get_path_row(self, row_index: Any) -> Float[Array, " d"]:
        return jnp.asarray(self._rows, float).at[row_index].get(mode="clip")

    def _get_option_flags(self) -> dict[str, Any]:
        return super()._get_option_flags() if self.path is None else {}

    # Declared again for this `draw_task`: a detector is for switches, and this class has none.
    _task_condition = Subspace._task_condition

    def _find_skip_obstacle(self) -> str:
        return "θ drifts from round to round"

    def _is_outside_theorem(self) -> bool:
        return self.path_length > 0 or super()._is_outside_theorem()

    def _get_cell_variables(self) -> dict[str, Any]:
        return {"path_length": ((), np.array(self.path_length))}

    def _describe_tables(self) -> dict[str, Any]:
        return json.loads(self._read)
