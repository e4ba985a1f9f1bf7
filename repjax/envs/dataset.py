"""An environment with user-supplied tasks and arms."""

import json
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, get_parameters, param
from ..data.matching import match_names
from ..data.tables import Matrix, Selection, Vectors
from ..errors import ImpossibleError, InputError, format_value, prefix_errors
from ..protocols import Context, LinearEnvironment, Problem
from ..protocols.linear import MAX_D, MAX_TASKS, get_internal
from ..protocols.problem import compute_rms_norm
from .vectors import as_leaf, compute_norm_range, compute_spectrum_and_basis, read_vector_table


class Dataset(LinearEnvironment):
    """Your own tasks, and optionally arms. The true basis is the tasks' top r singular vectors.

    The dimension d and the range of ‖θ‖ are derived from the tasks. Rewards are simulated.

    Raises:
        InputError: If a table is unreadable or ambiguous, or if the columns of `tasks` and `arms`
            do not match.
        ImpossibleError: If `r` exceeds d, or if `tau` exceeds the number of tasks and `order` is
            not "resample".

    Examples:
        >>> from repjax.envs import Dataset
        >>> env = Dataset(tasks=[[3.0, 0.0], [0.0, 4.0]], r=1)
        >>> env.d, env.tau
        (2, 2)
        >>> env.spectrum.round(3).tolist()
        [4.0, 3.0]
    """

    open_ended: ClassVar[bool] = True

    tasks: Any = param(doc="a CSV or NPY file, or an array, with one θ a row", data=True)
    arms: Any = param(None, doc="a file or an array, with one arm a row (the unit ball)", data=True)
    r: int = param(None, doc="dimension of the subspace (3)", low=1, high=MAX_D, static=True)
    tau: int = param(None, doc="number of tasks to play (all rows)", low=1, high=MAX_TASKS)
    order: Literal["file", "shuffle", "resample"] = param(
        "file",
        doc="task order: file, shuffle for each seed, or resample with replacement",
        static=True,
    )
    columns: tuple[str | int, ...] | None = param(
        None, doc="coordinate columns of tasks, by name or by number from 1", static=True
    )
    lines: tuple[int, ...] | None = param(
        None, doc="first and optionally last line of data in tasks", low=1, static=True
    )
    arm_columns: tuple[str | int, ...] | None = param(
        None, doc="coordinate columns of arms, by name or by number from 1", static=True
    )
    arm_lines: tuple[int, ...] | None = param(
        None, doc="first and optionally last line of data in arms", low=1, static=True
    )

    # These fields are derived from the data, and are not parameters of this class.
    d: int = eqx.field(init=False, static=True, default=0)
    norm_min: None = eqx.field(init=False, default=None)  # type: ignore[assignment]
    norm_max: None = eqx.field(init=False, default=None)  # type: ignore[assignment]
    _norms: Any = eqx.field(default=None, repr=False)
    _arm_norm: Any = eqx.field(default=None, repr=False, kw_only=True)
    _thetas: Any = eqx.field(default=None, repr=False)
    _arms: Any = eqx.field(default=None, repr=False)
    _basis: Any = eqx.field(default=None, repr=False)
    _spectrum: Any = eqx.field(default=None, repr=False)
    _read: str = eqx.field(default="", static=True, repr=False)

    def __post_init__(self) -> None:
        tables = self._read_tables()
        thetas = tables["tasks"].values
        arms = tables["arms"].values if "arms" in tables else None
        task_count, d = thetas.shape
        self._set_defaults(r=min(3, d), tau=task_count)
        for parameter in tables:
            object.__setattr__(self, parameter, as_leaf(getattr(self, parameter)))
        super().__post_init__()
        summaries = {parameter: table.read for parameter, table in tables.items()}
        spectrum, basis = compute_spectrum_and_basis(thetas, self.r)
        derived_fields = {
            "d": d,
            "_norms": compute_norm_range(thetas),
            "_arm_norm": 1.0 if arms is None else compute_rms_norm(arms),
            "_thetas": thetas,
            "_arms": arms,
            "_read": json.dumps(summaries),
            "_basis": basis,
            "_spectrum": spectrum,
        }
        for name, value in derived_fields.items():
            object.__setattr__(self, name, value)

    def _read_tables(self) -> dict[str, Vectors]:
        """Return the table of `tasks`, and that of any `arms` with its columns in their order."""
        parameters = get_parameters(Dataset)

        def coerce_parameter(name: str) -> Any:
            return parameters[name].coerce_value(getattr(self, name))

        def build_selection(prefix: str) -> Selection:
            columns = coerce_parameter(f"{prefix}columns")
            lines = coerce_parameter(f"{prefix}lines")
            return Selection(columns, lines, prefix)

        tasks = read_vector_table("tasks", self.tasks, build_selection(""))
        if self.arms is None:
            if self.arm_columns is not None or self.arm_lines is not None:
                raise InputError("arm_columns and arm_lines have no effect. Give arms too.")
            return {"tasks": tasks}
        arms = read_vector_table("arms", self.arms, build_selection("arm_"))
        if len(arms.columns) != len(tasks.columns):
            raise InputError(
                f"arms has {len(arms.columns)} columns and tasks has {len(tasks.columns)}. "
                "Make them equal, with columns or arm_columns."
            )
        if self.arm_columns is None and _can_match_columns(tasks, arms):
            arms = _reorder_arm_columns(tasks, arms)
        return {"tasks": tasks, "arms": arms}

    def __check_init__(self) -> None:
        task_count = len(self._thetas)
        if self.order != "resample" and not contains_tracer(self.tau) and self.tau > task_count:
            raise ImpossibleError(
                f"tau = {self.tau} is more than the {task_count} tasks. "
                'Lower it, or use order = "resample".'
            )

    @property
    def problem(self) -> Problem:
        K = None if self._arms is None else len(self._arms)
        return Problem(
            self.d, self.r, self.N, self.noise, *self._norms, K=K, arm_norm=self._arm_norm
        )

    @property
    def spectrum(self) -> Matrix:
        """The singular values of the matrix of tasks, in descending order, with shape [d]."""
        return self._spectrum

    @property
    def read(self) -> dict[str, Any]:
        """The number of `rows` and the `columns` that were read, for `tasks` and any `arms`."""
        return json.loads(self._read)

    @property
    def _task_condition(self) -> float:
        squares = self.spectrum**2 / self.spectrum[0] ** 2
        return 1 / squares[: self.r][squares[: self.r] > 1e-24].min()

    def _describe_tables(self) -> dict[str, Any]:
        return self.read

    def _get_cell_variables(self) -> dict[str, Any]:
        return {"spectrum": (("component",), self.spectrum)}

    def draw_context(self, key: PRNGKeyArray) -> Context:
        context = Context(jnp.asarray(self._basis), jnp.int32(0))
        return self._complete_context(context, key)

    def _complete_context(self, context: Context, key: PRNGKeyArray) -> Context:
        if self.order != "shuffle" or context.internal is not None:
            return context
        return context._replace(internal=jax.random.permutation(key, len(self._thetas)))

    def draw_task(
        self, context: Context, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        if self.order == "resample":
            index = jax.random.randint(key, (), 0, len(self._thetas))
        elif self.order == "shuffle":
            index = get_internal(context)[index]
        return jnp.asarray(self._thetas)[index]

    def draw_arms(self, key: PRNGKeyArray) -> Float[Array, "K d"] | None:
        return None if self._arms is None else jnp.asarray(self._arms)


def _reorder_arm_columns(tasks: Vectors, arms: Vectors) -> Vectors:
    """Return `arms` with its columns in the order of the same headers in `tasks`."""
    assignment = f" = {format_value(arms.columns)}" if len(arms.columns) < 20 else ""
    advice = f"Use the same names. Or to pair them in order, set arm_columns{assignment}."
    with prefix_errors("tasks and arms"):
        order = match_names(_get_headers(tasks), _get_headers(arms), "column", advice)
    columns = [arms.columns[index] for index in order]
    return arms._replace(values=arms.values[:, order], columns=columns)


def _get_headers(table: Vectors) -> list[str]:
    return [str(column).strip().casefold() for column in table.columns]


def _can_match_columns(tasks: Vectors, arms: Vectors) -> bool:
    """Return whether both name their columns. 0, 1, 2, … are names if the other table has one."""
    if not all(any(isinstance(name, str) for name in table.columns) for table in (tasks, arms)):
        return False
    if tasks.has_default_header or arms.has_default_header:
        return not set(tasks.columns).isdisjoint(arms.columns)
    return True
